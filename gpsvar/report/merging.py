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
    if len({tuple(own[::2]) for own in pieces}) != 1:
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


def _topic(note: str, by: Hashable | None) -> Hashable:
    """The subgroup that a note is about, and its opening words but for their numbers and plurals."""
    subgroup = re.match(rf"(Where|There is no estimate where) {re.escape(str(by))} is .*?[:.] ", note)
    start = subgroup.end() if subgroup else 0
    return note[:start], _opening(note[start:])


def _opening(text: str) -> tuple[str, ...]:
    return tuple(word.removesuffix("s") for word in NUMBER.sub("#", text).split()[:OPENING])


def alike(notes: Sequence[Note]) -> list[list[Note]]:
    """The notes in their order, with those together that say the like of different subgroups."""
    groups, seen = defaultdict[Hashable, list[Note]](list), Counter[Hashable]()
    for note in notes:
        topic = note.severity, note.where is None, _opening(note.body)
        seen[topic, note.where] += 1  # one subgroup's notes are never copies of each other
        groups[topic, seen[topic, note.where]].append(note)
    return list(groups.values())


def over_subgroups(notes: Sequence[Note]) -> str:
    """One note that names the subgroups. It has a range if one number differs, and else quotes the worst."""
    worst, bodies = max(notes, key=lambda note: note.size), [note.body for note in notes]
    if len(notes) == 1 or worst.where is None:
        return worst
    pieces = [NUMBER.split(body) for body in bodies]
    differing = sum(len(set(column)) > 1 for column in zip_longest(*pieces))
    names_rows = worst.severity in (Severity.WILD, Severity.HEAVY_ROW)  # whose labels make no range
    if not differing or (differing == 1 and len({tuple(own[::2]) for own in pieces}) == 1 and not names_rows):
        return f"Where {worst.where[0]} is {_levels(notes)}: {ranged(bodies)}"
    others = [note for note in notes if note is not worst]
    return f"{worst} The like holds where {worst.where[0]} is {_levels(others)}."


def _levels(notes: Sequence[Note]) -> str:
    *first, last = names = [str(note.where[1]) for note in notes if note.where]
    if len(names) > MOST_NAMED:
        first, last = names[: MOST_NAMED - 1], f"one of {len(names) - MOST_NAMED + 1} more"
    return f"{', '.join(first)} or {last}" if first else last


def _quoted(versions: Mapping[int, str], count: int) -> str:
    place, text = next(iter(versions.items()))
    note = as_note(text)
    share = f"all {count}" if len(versions) == count else f"{len(versions)} of the {count}"
    if len(set(versions.values())) > 1:
        return note.followed_by(f"(From data set {place}; the like holds in {share}.)")
    return note if len(versions) == count else note.followed_by(f"(In {share} data sets.)")


def _value(text: str) -> float:
    return float(text.replace(",", ""))


def same_levels(frames: Sequence[Any]) -> Sequence[Any]:
    """Tables that can be stacked. A level that only some have, as models of one arm do, is blank in the others."""
    deepest_first = sorted(frames, key=lambda frame: -frame.index.nlevels)
    names = list(dict.fromkeys(name for frame in deepest_first for name in frame.index.names[:-1]))
    if all(frame.index.names[:-1] == names for frame in frames):
        return frames
    names.append(frames[0].index.names[-1])
    indexes = (frame.index.to_frame().reindex(columns=names, fill_value="") for frame in frames)
    return [frame.set_axis(pd.MultiIndex.from_frame(index)) for frame, index in zip(frames, indexes, strict=True)]
