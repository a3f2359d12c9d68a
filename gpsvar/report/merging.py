"""One set of facts and notes from those of several imputed data sets or subgroups."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import pandas as pd

from gpsvar.data.notes import Note, Severity, as_note
from gpsvar.report.formats import number

# A number that stands alone, and is neither part of a name nor an arm's.
NUMBER = re.compile(r"(?<![\w.])(-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?)(?!\w|\.\d| arm\b)")
OPENING = 8  # the words by which near-copies are known
MOST_NAMED = 12  # subgroups in one note


def merged_facts(facts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Each fact once, with a range for any number in it that differs."""
    known = {label: [own[label] for own in facts if own.get(label) is not None] for label in facts[0]}
    return {label: ranged([number(value) for value in values]) or None for label, values in known.items()}


def ranged(texts: Sequence[str]) -> str:
    """Texts that differ only in their numbers as one, and any others side by side."""
    pieces = [NUMBER.split(text) for text in texts]
    if not _same_words(pieces):
        return "; ".join(dict.fromkeys(texts))
    columns = [list(dict.fromkeys(column)) for column in zip(*pieces, strict=True)]
    return "".join(
        column[0] if len(column) == 1 else f"{min(column, key=_value)} to {max(column, key=_value)}"
        for column in columns
    )


def merged_notes(notes: Sequence[Sequence[str]], by: Hashable | None) -> list[str]:
    """Each note once. One that is not the same in every data set is quoted from the first that has it."""
    found = defaultdict[Hashable, dict[int, str]](dict)
    for place, own in enumerate(notes, 1):
        seen = Counter[Hashable]()  # one data set's notes are never copies of each other
        for note in dict.fromkeys(own):
            topic = _topic(note, by)
            seen[topic] += 1
            found[topic, seen[topic]][place] = note
    return [_quoted(versions, len(notes)) for versions in found.values()]


def alike(notes: Sequence[Note]) -> list[list[Note]]:
    """The notes in their order, with those together that say the like of different subgroups."""
    groups = defaultdict[Hashable, list[Note]](list)
    seen = Counter[Hashable]()
    for note in notes:
        topic = note.severity, note.where is None, _opening(note.body)
        seen[topic, note.where] += 1  # one subgroup's notes are never copies of each other
        groups[topic, seen[topic, note.where]].append(note)
    return list(groups.values())


def over_subgroups(notes: Sequence[Note]) -> str:
    """One note that names the subgroups. It has a range if one number differs, and else quotes the worst."""
    worst = max(notes, key=lambda note: note.size)
    if len(notes) == 1 or worst.where is None:
        return worst

    bodies = [note.body for note in notes]
    pieces = [NUMBER.split(body) for body in bodies]
    differing = sum(len(set(column)) > 1 for column in zip_longest(*pieces))
    names_rows = worst.severity in (Severity.WILD, Severity.HEAVY_ROW)  # whose labels make no range
    if not differing or (differing == 1 and _same_words(pieces) and not names_rows):
        return f"Where {worst.where[0]} is {_levels(notes)}: {ranged(bodies)}"
    others = [note for note in notes if note is not worst]
    return f"{worst} The like holds where {worst.where[0]} is {_levels(others)}."


def same_levels(frames: Sequence[Any]) -> Sequence[Any]:
    """Tables that can be stacked. A level that only some have, as models of one arm do, is blank in the others."""
    deepest_first = sorted(frames, key=lambda frame: -frame.index.nlevels)
    names = list(dict.fromkeys(name for frame in deepest_first for name in frame.index.names[:-1]))
    if all(frame.index.names[:-1] == names for frame in frames):
        return frames
    names.append(frames[0].index.names[-1])
    indexes = (frame.index.to_frame().reindex(columns=names, fill_value="") for frame in frames)
    return [frame.set_axis(pd.MultiIndex.from_frame(index)) for frame, index in zip(frames, indexes, strict=True)]


def _same_words(pieces: Sequence[list[str]]) -> bool:
    """Whether texts that were split at their numbers have the same words between those."""
    return len({tuple(text[::2]) for text in pieces}) == 1


def _topic(note: str, by: Hashable | None) -> Hashable:
    """The subgroup that a note is about, and its opening words but for their numbers and plurals."""
    subgroup = re.match(rf"(Where|There is no estimate where) {re.escape(str(by))} is .*?[:.] ", note)
    start = subgroup.end() if subgroup else 0
    return note[:start], _opening(note[start:])


def _opening(text: str) -> tuple[str, ...]:
    """The first words of a text, without their numbers and plurals."""
    return tuple(word.removesuffix("s") for word in NUMBER.sub("#", text).split()[:OPENING])


def _levels(notes: Sequence[Note]) -> str:
    """The subgroups of some notes, as in "a, b or c"."""
    *first, last = names = [str(note.where[1]) for note in notes if note.where]
    if len(names) > MOST_NAMED:
        first, last = names[: MOST_NAMED - 1], f"one of {len(names) - MOST_NAMED + 1} more"
    return f"{', '.join(first)} or {last}" if first else last


def _quoted(versions: Mapping[int, str], count: int) -> str:
    """The first version of a note, with how many of the `count` data sets have it or its like."""
    place, text = next(iter(versions.items()))
    note = as_note(text)
    share = f"all {count}" if len(versions) == count else f"{len(versions)} of the {count}"
    if len(set(versions.values())) > 1:
        return note.followed_by(f"(From data set {place}; the like holds in {share}.)")
    return note if len(versions) == count else note.followed_by(f"(In {share} data sets.)")


def _value(text: str) -> float:
    return float(text.replace(",", ""))
