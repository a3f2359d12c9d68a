"""The flow of rows from the data to a design."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from gpsvar.data.labels import GivenLabels, Labels, arm_names, check_distinct, treatment_name
from gpsvar.data.rows import Loss
from gpsvar.data.sample import Sample, input_arms
from gpsvar.numerics.arrays import BoolArray
from gpsvar.report.plots.flow import draw_flow
from gpsvar.report.summary import INDENT, PaperTable, Summary

ALL, NO_ARM, LEFT_OUT = "all", "no arm", "Left out: "


class Flow(PaperTable):
    """The rows in each arm from the data to the design, with each loss and its reason, from a design's ``flow``.

    It prints whole, and leaves by ``summary_frame()``, ``as_html()``, ``as_latex()`` or ``plot()``.
    """

    def __init__(
        self, sample: Sample, stages: Mapping[str, Sequence[Loss]], *, design: str, labels: GivenLabels
    ) -> None:
        """Each stage comes with the losses on the way to it. A row is lost only once."""
        words = Labels(labels, sample.frame, sample.names)
        arms = input_arms(sample)
        names = arm_names(sample, words)
        members = [arms == arm for arm in sample.levels]
        unplaced = bool(names) and bool((arms < 0).any())
        if unplaced:
            names.append(NO_ARM)
            members.append(arms < 0)
        check_distinct([*names, ALL])

        def counts(rows: BoolArray) -> list[int]:
            return [int(np.sum(rows & own)) for own in (*members, True)]

        left = np.ones(len(sample.frame), dtype=bool)
        steps = []  # the words of each, whether it is a loss, and its counts
        for stage, losses in stages.items():
            for loss in losses:
                lost = np.zeros_like(left)
                lost[loss.rows] = left[loss.rows]
                left &= ~lost
                if lost.any():
                    column = "" if loss.column is None else f" {words.of(loss.column)}"
                    steps.append((loss.reason + column, True, counts(lost)))
            steps.append((stage, False, counts(left)))

        texts, is_loss, numbers = zip(*steps, strict=True)
        self._steps = pd.DataFrame(list(numbers), list(texts), [*names, ALL])
        self._lost = np.array(is_loss)
        self._title = f"Flow of rows for {treatment_name(sample, words)}"
        self._design = design
        self._notes = ["A row is counted once, under the first reason that applies."] if sum(is_loss) > 1 else []
        if unplaced:
            self._notes.append("A row has no arm if its treatment is missing, or cannot be placed in one.")

    def summary_frame(self) -> pd.DataFrame:
        """The counts. Each stage is the one before it, less the rows "Left out" between them."""
        return self._named(LEFT_OUT)

    def summary(self) -> Summary:
        """The counts, with their footnotes."""
        return Summary(self._title, {"Design": self._design}, {"": self._named(INDENT + LEFT_OUT)}, self._notes)

    def plot(self, *, ax: Any = None) -> Figure:
        """A diagram with a box for each stage, and the losses beside the arrows."""
        return draw_flow(self._steps, self._lost, ax)

    def _named(self, lead: str) -> pd.DataFrame:
        names = [lead + text if lost else text for text, lost in zip(self._steps.index, self._lost, strict=True)]
        return self._steps.set_axis(names).copy()
