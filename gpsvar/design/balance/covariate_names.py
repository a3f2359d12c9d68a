"""What the rows of a balance table stand for, so that they can be shown once each and in a reader's words."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import pandas as pd

from gpsvar.data.formula.expression import subject
from gpsvar.data.formula.factor import Factor, Flag
from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.labels import Labels, Vocabulary
from gpsvar.data.sample import Sample
from gpsvar.data.variables import is_yes_or_no, telling_level


@dataclass(frozen=True)
class LabelPart:
    """One factor of a row's product."""

    subject: Hashable
    columns: tuple[Hashable, ...]
    level: Any = None
    implied: bool = False  # the level goes without saying, as a yes does, unless it has a label
    suffix: str = ""

    def words(self, labels: Labels) -> str:
        named = self.level is not None and (not self.implied or (self.subject, self.level) in labels)
        level = f": {labels.level(self.subject, self.level)}" if named else ""
        return f"{labels.term(self.subject, self.columns)}{level}{self.suffix}"


@dataclass(frozen=True, eq=False)
class CovariateNames:
    """The names of a balance table's rows."""

    shown: Mapping[str, tuple[LabelPart, ...]]  # every row but those that mirror another, as no does yes
    frame: pd.DataFrame
    vocabulary: Vocabulary

    @classmethod
    def of(cls, covariates: Matrix, sample: Sample) -> Self:
        shown, terms, vocabulary = {}, covariates.terms, sample.names
        for column, highest in zip(covariates.columns, covariates.values.max(axis=0).tolist(), strict=True):
            name, pieces = column.name, tuple(_piece(*part) for part in column.parts)
            factor = column.parts[0][0] if len(pieces) == 1 and not column.marks_gaps else None
            if factor and factor.levels is None and factor.expression.bare and not column.plain:
                pieces = (replace(pieces[0], level=highest, implied=True),)  # the higher of two numbers
            elif factor and len(levels := _levels(factor)) == 2 and pieces[0].level != levels[telling_level(levels)]:
                if column.complement is not None:
                    name, pieces = column.complement, (_piece(factor, 0),)
                elif len(terms[column.term]) == factor.width:  # with gaps, each level has a column
                    continue
            shown[name] = pieces
            vocabulary |= {name: (), **{subject(own.expression): _levels(own) for own, _ in column.parts}}
        return cls(shown, sample.frame, vocabulary)

    @classmethod
    def joined(cls, parts: Sequence[CovariateNames]) -> Self:
        """Those of several tables, whose rows may differ."""
        shown = {name: pieces for part in parts for name, pieces in part.shown.items()}
        return cls(shown, parts[0].frame, {name: own for part in parts for name, own in part.vocabulary.items()})

    def words(self, names: Sequence[str], labels: Labels) -> Iterator[str]:
        for name in names:
            pieces = self.shown[name]
            own = name in labels and name != pieces[0].subject
            yield labels.of(name) if own else " \N{MULTIPLICATION SIGN} ".join(piece.words(labels) for piece in pieces)


def _levels(factor: Factor) -> tuple[Any, ...]:
    """Without that of the gaps."""
    return (factor.levels or ())[: -1 if factor.fills else None]


def _piece(factor: Factor, part: Any) -> LabelPart:
    name, columns, levels = subject(factor.expression), factor.expression.columns, _levels(factor)
    if isinstance(factor, Flag) or factor.marks_gaps(part):
        return LabelPart(name, columns, suffix=", missing")
    if factor.levels is not None:
        return LabelPart(name, columns, levels[part], is_yes_or_no(levels) and part == telling_level(levels))
    return LabelPart(name, columns, suffix=f"[{part}]" if factor.width > 1 else "")
