"""Notes that name a wild value, or a row on which an estimate hangs."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from gpsvar.data.errors import counted, listed
from gpsvar.data.notes import Note, Severity
from gpsvar.data.outcome import Outcome
from gpsvar.data.sample import Sample
from gpsvar.numerics.arrays import BoolArray, FloatArray
from gpsvar.numerics.matrices import is_sparse
from gpsvar.numerics.moments import mean_and_sd
from gpsvar.numerics.outliers import tame_range

MOST_NAMED = 3
MUCH = 0.25  # of a variance, for one row
ENOUGH_ROWS = 50  # with fewer, some row always supplies much


def _columns(sample: Sample, outcome: Outcome) -> Iterator[tuple[str, FloatArray]]:
    """The covariates of both models, but for sparse levels and flags."""
    matrices = [matrix for matrix in (outcome.covariates, sample.covariates) if matrix is not None]
    places = {m.columns[j].name: (m, j) for m in matrices for j in np.flatnonzero(m.plain | ~is_sparse(m.values))}
    yield from ((name, matrix.values[:, j]) for name, (matrix, j) in places.items())


def wild_notes(sample: Sample, outcome: Outcome) -> list[str]:
    """A note on the values that lie far from all the others in their column, the furthest first."""
    everyone, found = np.ones(len(sample), dtype=bool), []
    columns = ((name, x, everyone) for name, x in chain([(sample.name, sample.treatment)], _columns(sample, outcome)))
    for name, x, seen in chain(((name, x, outcome.observed) for name, x in outcome.amounts.items()), columns):
        values = x if seen.all() else x[seen]
        low, high = _tame_or_common(values)
        if (wild := seen & ((x < low) | (x > high))).any():
            found.append((np.ptp(values) / (high - low), _describe(sample, name, x, wild)))
    if not found:
        return []
    named = [text for _, text in sorted(found, reverse=True)[:MOST_NAMED]]
    more = f"; and in {counted(len(found) - MOST_NAMED, 'more column')}" if len(found) > MOST_NAMED else ""
    return [
        Note(
            f"Some values lie far from all the others, so check that they are real: {'; '.join(named)}{more}.",
            Severity.WILD,
        )
    ]


def _tame_or_common(x: FloatArray) -> tuple[float, float]:
    """The tame range, in which one code counts as one value however many rows have it."""
    low, high = x.min(), x.max()
    if not 2 < np.count_nonzero(x == low) + np.count_nonzero(x == high) <= len(x) / 2:
        return tame_range(x)
    inner = x[(x > low) & (x < high)]
    (least, most), (bottom, top) = tame_range(x), tame_range(np.r_[inner, low, high])
    return max(least, bottom), min(most, top)


def _describe(sample: Sample, name: str, x: FloatArray, wild: BoolArray) -> str:
    rows = f"{'row' if wild.sum() == 1 else 'rows'} {listed(sample.index[wild], 3)}"
    return f"{name} is {listed(np.unique(x[wild].round(9)).tolist(), 3)} in {rows}"


def heavy_row_notes(sample: Sample, weights: FloatArray, outcome: Outcome, row: int, share: float) -> list[str]:
    """A note if the row at this position in the frame supplies much of the variance, with its likeliest cause."""
    if share < MUCH or len(sample) < ENOUGH_ROWS or row not in sample.rows:
        return []
    i, suspects = np.searchsorted(sample.rows, row), []
    for name, x in chain(
        [("weight", weights * sample.weight_scale), *outcome.amounts.items()],
        [] if outcome.trials_name is None else [(outcome.trials_name, outcome.person_time)],
        _columns(sample, outcome),
    ):
        mean, sd = mean_and_sd(x, sample.weights)
        suspects.append((abs(x[i] - mean) / (sd or 1), name, x[i]))
    _, name, value = max(suspects)
    label = listed([sample.index[i]])
    return [
        Note(
            f"Row {label} alone supplies {share:.0%} of the variance. What sets it apart is its {name}, {value:.4g}.",
            Severity.HEAVY_ROW,
            share,
        )
    ]
