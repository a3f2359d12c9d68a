"""The summary of a result: its answer first, and only the gravest of its notes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from gpsvar.data.errors import check_option, counted
from gpsvar.data.notes import Note, Severity, as_note
from gpsvar.report.formats import LIMITS, capital, confidence, interval_format, p_equals
from gpsvar.report.merging import alike, over_subgroups
from gpsvar.report.summary import Summary

MOST_NOTES, MOST_ANSWERS = 5, 12
LOG_ERROR = ". A ratio's std_err is that of its log"  # for a caption


class Glance(Summary):
    """`notes` has every note, the gravest first, whichever are printed."""

    def __init__(
        self,
        title: str,
        answer: Sequence[str],
        facts: Mapping[str, Any],
        tables: Mapping[str, pd.DataFrame],
        notes: Iterable[str],
        shown: str,
    ) -> None:
        check_option("notes", shown, ("gravest", "all"))
        every = sorted(map(as_note, dict.fromkeys(notes)), key=lambda note: note.severity)
        stated, listed = _routine_facts([note for note in every if note.severity is Severity.ROUTINE])
        super().__init__(title, _beside_estimator(facts, stated), tables, every)
        rest = [note for note in every if note not in listed]
        self._answer = list(answer)
        self._printed, self._footer = (list(rest), []) if shown == "all" else _gravest(rest)


def answers(
    rows: pd.DataFrame, measure: str, alpha: float, openings: Sequence[str] = ("",), end: str = ""
) -> list[str]:
    """A sentence for each row, such as "Risk ratio 0.77 (95% CI 0.64 to 0.91), p = 0.003"."""
    show, lines = interval_format(rows[LIMITS].to_numpy(float), float("ratio" in measure)), []
    for opening, (estimate, lower, upper, p) in zip(openings, rows[[*LIMITS, "pvalue"]].to_numpy(float), strict=True):
        words = f"{measure} {show(estimate)} ({confidence(alpha)} CI {show(lower)} to {show(upper)}){end}"
        words = f"no estimate of the {measure}" if np.isnan(estimate) else f"{words}, {p_equals(p)}"
        lines.append(f"{opening}: {words}" if opening else capital(words))
    return lines


def abridged(lines: list[str]) -> list[str]:
    if len(lines) <= MOST_ANSWERS:
        return lines
    return [*lines[: MOST_ANSWERS - 1], f"The table has {len(lines) - MOST_ANSWERS + 1} more."]


def _gravest(notes: Sequence[Note]) -> tuple[list[str], list[str]]:
    """The notes to print, and a line on the rest."""
    groups = alike(notes)
    chosen = [group for group in groups if group[0].severity is not Severity.ROUTINE][:MOST_NOTES]
    printed = [over_subgroups(group) for group in chosen]
    if more := len(groups) - len(chosen):
        return printed, [f'{counted(more, "more note")}: see summary(notes="all").']
    shortened = any(len({note.body for note in group}) > 1 for group in chosen)
    return printed, ['For each subgroup\'s own figures, see summary(notes="all").'] if shortened else []


def _routine_facts(notes: Sequence[Note]) -> tuple[dict[str, str], set[Note]]:
    """The facts, and the notes that they say in full. What differs between subgroups gives way to what does not."""
    by_label = defaultdict[str, list[Note]](list)
    for note in notes:
        by_label[note.body.partition(": ")[0]].append(note)
    facts, listed = {}, set()
    for label, own in by_label.items():
        common = [note for note in own if note.where is None]
        sentences: Sequence[str] = common or [over_subgroups(group) for group in alike(own)]
        facts[label] = "; ".join(text.replace(f"{label}: ", "", 1).removesuffix(".") for text in sentences)
        listed.update(common)
    return facts, listed


def _beside_estimator(facts: Mapping[str, Any], added: Mapping[str, str]) -> dict[str, Any]:
    items, place = list(facts.items()), list(facts).index("Estimator") + 1
    return dict([*items[:place], *added.items(), *items[place:]])
