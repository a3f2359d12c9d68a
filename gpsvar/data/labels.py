"""The words that a table or a plot shows for variables, their levels and the arms."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from gpsvar.data.columns import categorize, clean, find
from gpsvar.data.errors import InputError, listed, suggestion
from gpsvar.data.formula.expression import subject
from gpsvar.data.formula.parsing import quote
from gpsvar.data.outcome import Outcome
from gpsvar.data.sample import Sample
from gpsvar.numerics.families import LOGIT

type GivenLabels = Mapping[Hashable, str] | None
type Vocabulary = Mapping[Hashable, Sequence[Any]]  # terms, arms and factors, each with any levels


def read_labels(given: GivenLabels) -> dict[Hashable, str]:
    """The option as a dict of text, whatever its keys."""
    if given is not None and not hasattr(given, "items"):
        raise InputError(f'labels= takes a dict such as {{"age": "Age, years"}}, not a {type(given).__name__}.')
    labels = {} if given is None else dict(given.items())
    for key, label in labels.items():
        if not isinstance(label, str):
            raise InputError(
                f"A label is text, but that of {key!r} is a {type(label).__name__}. "
                'For a level, use a pair as the key: {("sex", 1): "Female"}.'
            )
    return labels


class Labels:
    """The option `labels`, checked. A key is a name, or a pair of a name and one of its levels."""

    def __init__(self, given: GivenLabels, frame: pd.DataFrame, names: Vocabulary) -> None:
        self._given = read_labels(given)
        for key in self._given:
            _check_key(key, frame, names)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._given

    def of(self, name: Hashable) -> str:
        return self._given.get(name, str(name))

    def level(self, name: Hashable, level: Any) -> str:
        return self._given.get((name, level), str(level))

    def group(self, name: Hashable, level: Any) -> str:
        """Such as "Sex = Female"."""
        return f"{self.of(name)} = {self.level(name, level)}"

    def term(self, name: Hashable, columns: Iterable[Hashable]) -> str:
        """A term's own label, or else its code with the labels of its columns: ``log(Weight)``."""
        known = {quote(column): self.of(column) for column in columns if column in self}
        if name in self or not known:
            return self.of(name)
        return re.sub(rf"(?<![\w.])({'|'.join(map(re.escape, known))})(?![\w(])", lambda m: known[m[0]], str(name))


def quantity(outcome: Outcome) -> str:
    """What the mean of an outcome is called."""
    return "rate" if outcome.is_rate else "risk" if outcome.family is LOGIT else "mean"


def treatment_name(sample: Sample, labels: Labels) -> str:
    return labels.of(sample.name if sample.name in labels or sample.response is None else subject(sample.response))


def labelled_arms(sample: Sample, labels: Labels) -> dict[Any, str]:
    """An arm's label is found by its name, such as "treated", or by the treatment's column and its value there."""
    column, found = None if sample.response is None else subject(sample.response), {}
    for arm, name in sample.levels.items():
        if name in labels:
            found[name] = labels.of(name)
        if column in sample.frame.columns:
            value = sample.frame[column].iloc[sample.rows[np.argmax(sample.treatment == arm)]]
            if (column, value) in labels:
                found[name] = labels.level(column, value)
    return found


def arm_names(sample: Sample, labels: Labels, *, capital: bool = False) -> list[str]:
    """With `capital`, two arms that have no labels are "Treated" and "Control"."""
    given, plain = labelled_arms(sample, labels), str.capitalize if capital and not sample.several_arms else str
    return [given.get(name, plain(name)) for name in sample.levels.values()]


def check_distinct(headings: Sequence[str]) -> None:
    if len(set(headings)) < len(headings):
        raise InputError(f"Arms and groups need different names, not {listed(headings, 20)}. Rename them in labels=.")


def _check_key(key: Hashable, frame: pd.DataFrame, names: Vocabulary) -> None:
    """Any column or value of the data may have a label, so that one dict serves every table and plot."""
    name, *level = key if isinstance(key, tuple) and len(key) == 2 else (key,)
    if name not in names and name not in frame.columns:
        owner = next((own for own, levels in names.items() if name in levels), None)
        hint = suggestion(name, [*frame, *names]) if owner is None else f"For that level, write {(owner, name)!r}."
        raise InputError(f"labels= has {name!r}, which is no column of the data, term or arm. {hint}")
    if level and level[0] not in names.get(name, ()):
        levels = categorize(clean(find(frame, name))).categories.tolist() if name in frame.columns else names[name]
        if level[0] not in levels:
            hint = f"Its levels are {listed(levels, 20)}." if levels else "Give it a label without a level."
            raise InputError(f"labels= has {key!r}, but {name!r} has no level {level[0]!r}. {hint}")
