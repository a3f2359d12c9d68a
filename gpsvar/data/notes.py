"""Sentences for summaries, which know how much they matter."""

from collections.abc import Hashable
from enum import IntEnum, auto
from typing import Any


class Severity(IntEnum):
    """The gravest comes first. Those before `PLAIN` say that the number may be wrong."""

    UNTRUSTED = auto()
    WILD = auto()
    HEAVY_ROW = auto()
    OVERLAP = auto()  # or follow-up
    IMBALANCE = auto()
    NO_COUNTERPART = auto()
    NO_ESTIMATE = auto()
    CAUTION = auto()  # few clusters, no events in an arm, or a model that does not hold
    SMALL = auto()  # few effective rows
    PLAIN = auto()  # any string that is not a Note. Most count rows that were left out or filled
    DESCRIPTION = auto()
    ROUTINE = auto()  # a fact, under its label


class Note(str):
    """A sentence with its severity. Of several like it, the one of the largest `size` is the worst."""

    severity: Severity
    size: float
    body: str  # the sentence without its subgroup
    where: tuple[Hashable, Any] | None  # the column and the level of that subgroup

    def __new__(cls, text: str, severity: Severity = Severity.PLAIN, size: float = 0) -> Note:
        note = super().__new__(cls, text)
        note.severity = severity
        note.size = size
        note.body = str(text)
        note.where = None
        return note

    def within(self, by: Hashable, level: Any, text: str | None = None) -> Note:
        """As it is said of one subgroup."""
        note = Note(text or f"Where {by} is {level}: {self}", self.severity, self.size)
        note.body = self.body
        note.where = (by, level)
        return note

    def followed_by(self, words: str) -> Note:
        """The same note, with more words at its end."""
        note = Note(f"{self} {words}", self.severity, self.size)
        note.body = f"{self.body} {words}"
        note.where = self.where
        return note


def as_note(text: str) -> Note:
    return text if isinstance(text, Note) else Note(text)


def fact(label: str, words: str) -> Note:
    """A routine note, which a result's summary lists among its facts."""
    return Note(f"{label}: {words}", Severity.ROUTINE)
