"""Errors and warnings about what the caller passed."""

import difflib
import importlib
import inspect
import numbers
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any


class InputError(ValueError):
    """The data or an option cannot be used. The message gives the rule, what broke it and the remedy."""


class NoColumnError(InputError):
    """A name that is not among the data's columns."""


class GpsvarWarning(UserWarning):
    """Something was left out, or a fit cannot be trusted."""


def caller() -> tuple[FrameType, int]:
    """The nearest frame outside this package, and how many calls above the asker it is."""
    frame: Any = inspect.currentframe()
    depth = 0
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "gpsvar":
        frame, depth = frame.f_back, depth + 1
    return frame, depth


_quiet = ContextVar("quiet", default=False)


@contextmanager
def quietly() -> Iterator[None]:
    """Repeat a step without its warnings. Python's warning filters would silence other threads too."""
    token = _quiet.set(True)
    try:
        yield
    finally:
        _quiet.reset(token)


def warn(message: str) -> str:
    """Warn at the caller's own line, and hand the message back for the summary."""
    if not _quiet.get():
        warnings.warn(message, GpsvarWarning, stacklevel=caller()[1])
    return message


def listed(values: Iterable[Any], limit: int = 6) -> str:
    """Values as they read in a message: 'a', 'b' and 3 more."""
    shown = [_as_quoted(value) for value in values]
    more = f" and {len(shown) - limit:,} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + more


def _as_quoted(value: Any) -> str:
    if isinstance(value, str):
        return repr(str(value))  # numpy's strings have a repr of their own
    return f"{value:g}" if isinstance(value, float) else str(value)


def counted(number: Any, noun: str = "row") -> str:
    """A count with its noun: '1 row', '1,200 rows'."""
    return f"{int(number):,} {noun}{'' if number == 1 else 's'}"


def suggestion(name: Any, choices: Iterable[Any]) -> str:
    """A sentence that offers the nearest valid name, or else lists them."""
    names = {str(choice).casefold(): str(choice) for choice in choices}
    nearest = difflib.get_close_matches(str(name).casefold(), names, n=1, cutoff=0.5)
    return f"Did you mean {names[nearest[0]]!r}?" if nearest else f"Choose from {listed(names.values(), 12)}."


def check_option(name: str, value: Any, choices: Iterable[str]) -> None:
    """Refuse a value that is not one of an option's choices."""
    choices = list(choices)
    if not (isinstance(value, str) and value in choices):
        raise InputError(f"{name} must be one of {listed(choices)}, not {value!r}. {suggestion(value, choices)}")


def check_flag(name: str, value: Any) -> None:
    """Refuse anything but True or False: the text "False" would count as true."""
    if value not in (True, False):
        raise InputError(f"{name} must be True or False, not {value!r}.")


def check_number(name: str, value: Any, low: float, high: float = float("inf"), *, closed: bool = False) -> float:
    """Refuse what is not a number between the limits, which count only if `closed`."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number and low == -high:
        raise InputError(f"{name} must be one number, not {value!r}.")
    is_within = is_number and (low <= value <= high if closed else low < value < high)
    if not is_within:
        span = f"from {low:g} to {high:g}" if closed else f"above {low:g} and below {high:g}"
        raise InputError(f"{name} must be a number {span.removesuffix(' and below inf')}, not {value!r}.")
    return float(value)


def check_count(name: str, value: Any, least: int) -> None:
    """Refuse what is not a whole number of at least `least`."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def require(module: str, *, extra: str) -> Any:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {error.name}. Install gpsvar with its {extra!r} extra: in a clone, pip install '.[{extra}]'."
        ) from None


def check_converged(converged: bool) -> None:
    """Refuse to build on a fit that failed."""
    if not converged:
        raise InputError(
            "The treatment model did not converge, so it cannot be made into a design. "
            "Simplify its formulas, or look for outliers and rare levels."
        )
