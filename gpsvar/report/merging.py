"""One set of facts and notes from those of several imputed data sets."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from gpsvar.report.summary import number

# A number that stands alone, and is neither part of a name nor an arm's.
NUMBER = re.compile(r"(?<![\w.])(-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?)(?!\w|\.\d| arm\b)")
OPENING = 8  # the words by which near-copies are known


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
    words = NUMBER.sub("#", note[start:]).split()[:OPENING]
    return note[:start], *(word.removesuffix("s") for word in words)


def _quoted(versions: Mapping[int, str], count: int) -> str:
    place, note = next(iter(versions.items()))
    share = f"all {count}" if len(versions) == count else f"{len(versions)} of the {count}"
    if len(set(versions.values())) > 1:
        return f"{note} (From data set {place}; the like holds in {share}.)"
    return note if len(versions) == count else f"{note} (In {share} data sets.)"


def _value(text: str) -> float:
    return float(text.replace(",", ""))
