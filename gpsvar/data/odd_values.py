"""Notes that name a wild value, or a row on which an estimate hangs.

They change no number. They tell the user where to look.
"""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from gpsvar.data.errors import counted, listed
from gpsvar.data.notes import Note, Severity
from gpsvar.data.outcome import Outcome
from gpsvar.data.panel import Panel
from gpsvar.data.sample import Sample
from gpsvar.numerics.arrays import BoolArray, FloatArray
from gpsvar.numerics.matrices import is_sparse
from gpsvar.numerics.moments import mean_and_sd
from gpsvar.numerics.outliers import tame_range

MOST_NAMED = 3
HEAVY_SHARE = 0.25  # of a variance, for one row
ENOUGH_ROWS = 50  # with fewer, some row always supplies much (test_no_row_of_a_small_normal_sample_is_named_as_heavy)


def wild_notes(sample: Sample, outcome: Outcome) -> list[str]:
    """A note on the values that lie far from all the others in their column, the furthest first."""
    found = []
    for name, x, seen in _checked_columns(sample, outcome):
        values = x if seen.all() else x[seen]
        low, high = _tame_or_common(values)
        wild = seen & ((x < low) | (x > high))
        if wild.any():
            stretch = np.ptp(values) / (high - low)
            found.append((stretch, _describe(sample, name, x, wild)))
    if not found:
        return []

    named = "; ".join(text for _, text in sorted(found, reverse=True)[:MOST_NAMED])
    more = f"; and in {counted(len(found) - MOST_NAMED, 'more column')}" if len(found) > MOST_NAMED else ""
    text = f"Some values lie far from all the others, so check that they are real: {named}{more}."
    return [Note(text, Severity.WILD)]


def _checked_columns(sample: Sample, outcome: Outcome) -> Iterator[tuple[str, FloatArray, BoolArray]]:
    """The outcome, the treatment and the covariates: each one's name, its values, and the rows that have one."""
    for name, x in outcome.amounts.items():
        yield name, x, outcome.observed
    everyone = np.ones(len(sample), dtype=bool)
    yield sample.name, sample.treatment, everyone
    for name, x in _covariate_columns(sample, outcome):
        yield name, x, everyone if sample.panel is None else _past_its_start(sample.panel, x)


def _past_its_start(panel: Panel, x: FloatArray) -> BoolArray:
    """The rows from the first period in which a column is not all zero. Before that a lag has no value of its own."""
    return panel.period >= panel.period[x != 0].min(initial=panel.count - 1)


def _tame_or_common(x: FloatArray) -> tuple[float, float]:
    """The tame range, in which one code counts as one value however many rows have it."""
    low, high = x.min(), x.max()
    least, most = tame_range(x)
    at_ends = np.count_nonzero(x == low) + np.count_nonzero(x == high)
    if not 2 < at_ends <= len(x) / 2:
        return least, most
    ends_once = np.r_[x[(x > low) & (x < high)], low, high]
    bottom, top = tame_range(ends_once)
    return max(least, bottom), min(most, top)


def _describe(sample: Sample, name: str, x: FloatArray, wild: BoolArray) -> str:
    rows = f"{'row' if wild.sum() == 1 else 'rows'} {listed(sample.index[wild], 3)}"
    return f"{name} is {listed(np.unique(x[wild].round(9)).tolist(), 3)} in {rows}"


def heavy_row_notes(sample: Sample, weights: FloatArray, outcome: Outcome, row: int, share: float) -> list[str]:
    """A note if the row at this position in the frame supplies much of the variance, with its likeliest cause.

    That is the column in which it lies the most standard deviations from the mean.
    """
    if share < HEAVY_SHARE or len(sample) < ENOUGH_ROWS or row not in sample.rows:
        return []
    i = np.searchsorted(sample.rows, row)

    columns = [("weight", weights * sample.weight_scale), *outcome.amounts.items()]
    if outcome.trials_name is not None:
        columns.append((outcome.trials_name, outcome.person_time))
    suspects = []
    for name, x in chain(columns, _covariate_columns(sample, outcome)):
        mean, sd = mean_and_sd(x, sample.weights)
        suspects.append((abs(x[i] - mean) / (sd or 1), name, x[i]))
    _, name, value = max(suspects)

    label = listed([sample.index[i]])
    text = f"Row {label} alone supplies {share:.0%} of the variance. What sets it apart is its {name}, {value:.4g}."
    return [Note(text, Severity.HEAVY_ROW, share)]


def heavy_person_notes(sample: Sample, person: int, share: float) -> list[str]:
    """The same for long data, given the person's position among the sample's `people`."""
    panel = sample.layout
    if share < HEAVY_SHARE or panel.n_people < ENOUGH_ROWS:
        return []
    who = panel.name_of(panel.person[panel.period == 0][person])
    text = f"One person, {who}, supplies {share:.0%} of the variance. Check their weights and their outcome."
    return [Note(text, Severity.HEAVY_ROW, share)]


def _covariate_columns(sample: Sample, outcome: Outcome) -> Iterator[tuple[str, FloatArray]]:
    """The covariates of both models, each once, but for sparse levels and flags."""
    places = {}
    for matrix in (outcome.covariates, sample.covariates):
        if matrix is not None:
            for j in np.flatnonzero(matrix.plain | ~is_sparse(matrix.values)):
                places[matrix.columns[j].name] = matrix, j
    for name, (matrix, j) in places.items():
        yield name, matrix.values[:, j]
