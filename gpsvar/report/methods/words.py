"""Small turns of phrase."""

from collections.abc import Iterable
from typing import Any

from gpsvar.data.errors import counted
from gpsvar.description.treatment import Origin
from gpsvar.report.formats import abridged


def series(items: Iterable[Any]) -> str:
    """a, b and c."""
    *first, last = abridged(items) or [""]
    return f"{', '.join(first)} and {last}" if first else last


def rows(count: Any) -> str:
    return counted(int(count), "observation")


def person_periods(count: Any) -> str:
    return counted(int(count), "person-period")


def people(count: Any) -> str:
    return "1 person" if count == 1 else f"{int(count):,} people"


def span(values: Iterable[float], form: str) -> str:
    """One number, or the least and the greatest of several."""
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(format(value, form) for value in (ordered[0], ordered[-1])))


def within(limits: Iterable[float | None]) -> str:
    low, high = limits
    if low is None or high is None:
        return f"of at most {high:g}" if low is None else f"of at least {low:g}"
    return f"between {low:g} and {high:g}"


def cross_fitted(origin: Origin) -> str:
    return f"the learner {origin.learner} with {origin.folds}-fold cross-fitting"
