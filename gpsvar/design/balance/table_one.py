"""A paper's Table 1: who is in each arm, or each quarter of the dose, before and after a design."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gpsvar.data.labels import GivenLabels, Labels, arm_names, check_distinct, treatment_name
from gpsvar.data.sample import Sample
from gpsvar.data.variables import Variable, is_yes_or_no
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray
from gpsvar.numerics.doses import quarters
from gpsvar.numerics.moments import describe, effective_sample_size, mean_and_sd, quantile
from gpsvar.report.formats import count_cell, figure, mean_cells, median_cells, range_names
from gpsvar.report.summary import INDENT, PaperTable, Summary

SKEWED = 1.0  # the absolute skewness beyond which a median is shown. Bulmer (1979) calls that highly skewed
STAGES = ("Before", "After")
MEAN, MEDIAN, COUNT, MISSING = "mean (SD)", "median (IQR)", "n (%)", "Missing"


@dataclass(frozen=True, eq=False)
class ColumnRows:
    """The rows behind one column."""

    rows: IntArray  # among the sample's
    weights: FloatArray  # all positive
    counted: bool  # whether a count of its rows goes with its percentages

    def of(self, values: Any, present: BoolArray) -> tuple[Any, FloatArray]:
        """Its values that are present, and their weights."""
        own = present[self.rows]
        return values[self.rows[own]], self.weights[own]


@dataclass(frozen=True)
class Line:
    """A row of the table."""

    variable: str
    detail: str  # the statistic or the level
    text: str  # as it is printed
    cells: Sequence[str] = ()  # one for each group, before and then after. A heading has none


class TableOne(PaperTable):
    """The characteristics of each arm, or each quarter of the dose, from a design's ``table_one``.

    It prints whole, and leaves by ``summary_frame()``, ``as_html()`` or ``as_latex()``.
    """

    def __init__(
        self,
        sample: Sample,
        weights: FloatArray,
        variables: Sequence[Variable],
        imbalance: FloatArray,
        *,
        design: str,
        labels: GivenLabels,
        notes: Sequence[str],
    ) -> None:
        """`imbalance` has the figures before and after for each column of the variables' matrix."""
        words = Labels(labels, sample.frame, sample.names | {variable.name: variable.levels for variable in variables})
        measure = "SMD" if sample.levels else "Correlation"
        names, members = _arms(sample, words) if sample.levels else _quarters(sample)
        check_distinct([*names, measure])
        groups = _groups(members, sample.weights, weights)
        sizes = list(_sizes(groups))
        self._lines = sizes + [line for v in variables for line in _lines(v, groups, sample.weights, words)]

        filled = [line for line in self._lines if line.cells]
        measured = [["", ""]] * len(sizes) + [[figure(value, 3) for value in pair] for pair in imbalance]
        cells = [
            [*line.cells[: len(names)], before, *line.cells[len(names) :], after]
            for line, (before, after) in zip(filled, measured, strict=True)
        ]
        self._frame = pd.DataFrame(
            cells,
            index=pd.MultiIndex.from_tuples([(line.variable, line.detail) for line in filled], names=["variable", ""]),
            columns=pd.MultiIndex.from_product([STAGES, [*names, measure]]),
        )

        self._title = f"Characteristics by {treatment_name(sample, words)}"
        self._design = design
        self._notes = [*_footnotes(sample, variables, groups), *notes]

    def summary_frame(self) -> pd.DataFrame:
        """The cells as text, by variable and by statistic or level, under `Before` and `After`."""
        return self._frame.copy()

    def summary(self) -> Summary:
        """The table with its headings and footnotes."""
        rows = iter(self._frame.to_numpy().tolist())
        blank = [""] * self._frame.shape[1]
        table = pd.DataFrame(
            [next(rows) if line.cells else blank for line in self._lines],
            index=[line.text for line in self._lines],
            columns=[f"{stage}: {name}" for stage, name in self._frame.columns],
        )
        return Summary(self._title, {"Design": self._design}, {"": table}, self._notes)


def _arms(sample: Sample, words: Labels) -> tuple[list[str], list[BoolArray]]:
    return arm_names(sample, words), [sample.treatment == arm for arm in sample.levels]


def _quarters(sample: Sample) -> tuple[list[str], list[BoolArray]]:
    dose, group = sample.treatment, quarters(sample.treatment, sample.weights)
    members = [group == k for k in range(group.max() + 1)]
    return range_names(np.array([[dose[own].min(), dose[own].max()] for own in members])), members


def _groups(members: Sequence[BoolArray], before: FloatArray, after: FloatArray) -> list[ColumnRows]:
    """Rows are counted after a design only if it just chooses among them, as pairs do."""
    first = [np.flatnonzero(own) for own in members]
    used = [np.flatnonzero(own & (after > 0)) for own in members]
    chosen = all(_even(after[rows] / before[rows]) for rows in used)
    return [
        *(ColumnRows(rows, before[rows], True) for rows in first),
        *(ColumnRows(rows, after[rows], chosen) for rows in used),
    ]


def _even(weights: FloatArray) -> bool:
    return bool(np.allclose(weights, weights[:1], rtol=1e-9, atol=0))


def _sizes(groups: Sequence[ColumnRows]) -> Iterator[Line]:
    yield Line("Rows", "n", "Rows, n", [f"{len(group.rows):,}" for group in groups])
    if not all(_even(group.weights) for group in groups):
        sizes = [effective_sample_size(group.weights) if len(group.rows) else 0 for group in groups]
        yield Line("Rows", "effective size", "Effective size", [f"{size:,.0f}" for size in sizes])


def _lines(variable: Variable, groups: Sequence[ColumnRows], weights: FloatArray, words: Labels) -> Iterator[Line]:
    name, present = words.term(variable.name, variable.factor.expression.columns), variable.present
    if not variable.levels:
        statistic, texts = _number_cells(variable, groups, weights)
        yield Line(name, statistic, f"{name}, {statistic}", texts)
    else:
        if len(variable.levels) != 2:
            yield Line(name, COUNT, f"{name}, {COUNT}")
        counts = _count_cells(variable.values, len(variable.levels), present, groups)
        for k in variable.shown:
            level, texts = words.level(variable.name, variable.levels[k]), counts[k]
            if len(variable.levels) != 2:
                yield Line(name, level, INDENT + level, texts)
            elif is_yes_or_no(variable.levels) and (variable.name, variable.levels[k]) not in words:
                yield Line(name, COUNT, f"{name}, {COUNT}", texts)
            else:
                yield Line(name, level, f"{name}: {level}, {COUNT}", texts)
    if not present.all():
        taken = MISSING in [words.level(variable.name, level) for level in variable.levels]
        gaps = "No value" if taken else MISSING
        yield Line(name, gaps, f"{INDENT}{gaps}, {COUNT}", _count_cells(~present, 2, np.ones_like(present), groups)[1])


def _count_cells(codes: Any, levels: int, present: BoolArray, groups: Sequence[ColumnRows]) -> list[list[str]]:
    """For each level, a cell for each group."""

    def column(group: ColumnRows) -> list[str]:
        x, w = group.of(codes, present)
        percents = 100 * np.bincount(x, w, levels) / w.sum() if len(x) else np.full(levels, np.nan)
        counts = np.bincount(x, minlength=levels).tolist()
        return [count_cell(*pair, counted=group.counted) for pair in zip(counts, percents, strict=True)]

    return list(map(list, zip(*map(column, groups), strict=True)))


def _number_cells(variable: Variable, groups: Sequence[ColumnRows], weights: FloatArray) -> tuple[str, list[str]]:
    """The statistic and the digits are chosen once, from all the rows before the design."""
    x, w = variable.values[variable.present], weights[variable.present]
    mean, sd = mean_and_sd(x, w)
    width = float(np.ptp(quantile(x, [0.25, 0.75], w)))
    parts = [group.of(variable.values, variable.present) for group in groups]
    if width > 0 and abs(np.average(((x - mean) / sd) ** 3, weights=w)) > SKEWED:
        numbers = [quantile(own, [0.5, 0.25, 0.75], u) if len(own) else np.full(3, np.nan) for own, u in parts]
        return MEDIAN, median_cells(np.array(numbers), width)
    return MEAN, mean_cells(np.array([_mean_and_sd(*part) for part in parts]), float(sd) if np.ptp(x) else 0)


def _mean_and_sd(x: FloatArray, weights: FloatArray) -> Any:
    return describe(x, weights, np.array(False)) if len(x) > 1 else (x[0] if len(x) else np.nan, np.nan)


def _footnotes(sample: Sample, variables: Sequence[Variable], groups: Sequence[ColumnRows]) -> Iterator[str]:
    if not sample.levels:
        yield "Each column is a range of the dose. The correlation is that of the variable with the dose itself."
    elif sample.several_arms:
        yield "SMD is the standardized difference in means, the largest over all pairs of arms."
    else:
        yield "SMD is the standardized difference in means, the first arm less the second."
    if not _even(sample.weights):
        yield "Counts are of rows. All other figures carry the sampling weights."
    if not groups[-1].counted:
        yield "After the design the figures are weighted, so a percentage has no count."
    if not all(variable.present.all() for variable in variables):
        yield "A variable with missing values is described among the rows that have it."
