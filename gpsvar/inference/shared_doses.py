"""Rows that share a dose, such as the people of one county, often share other causes of the outcome too.

Errors that take such rows as independent are far too small (Moulton 1990). The sign of it is that the mean residuals
at neighbouring doses scatter more than their rows explain. A merely rounded dose leaves them on a smooth curve.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

from gpsvar.data.errors import InputError, counted
from gpsvar.data.outcome import Outcome
from gpsvar.data.sample import Sample
from gpsvar.numerics.arrays import BoolArray, FloatArray, over
from gpsvar.numerics.families import GAUSSIAN
from gpsvar.numerics.glm import fit_glm
from gpsvar.numerics.linalg import product
from gpsvar.numerics.matrices import side_by_side
from gpsvar.numerics.standardized import Standardized

LEAST_SHARED = 0.25  # of the rows
# On a shorter scale, any pattern could be the dose's own effect
# (test_years_of_school_pass_though_each_degree_is_a_jump).
LEAST_VALUES, LEAST_ON_A_GRID = 10, 30
# A grid suggests rounding, and so takes more evidence (test_two_jumps_on_a_long_grid_pass).
LEVEL, LEVEL_ON_A_GRID = 0.01, 1e-4
# Of a variance. It takes a 95% interval's coverage to 92% (test_clustering_that_is_sure_but_slight_passes).
LEAST_INFLATION = 1.25
NEIGHBOURS = 5  # a cubic through four of them predicts the fifth
OVERLAP = 2.6  # what sharing values adds to the variance of a sum of such squares
# The variance that the copies in a bootstrap sample give, which must not pass for clustering
# (test_the_copies_in_a_bootstrap_sample_pass).
RESAMPLED = 2
# The most for one square, so that a jump or a corner in the dose's effect does not pass for clustering. Needed by
# test_a_rounded_dose_passes_whatever_its_curve.
LARGEST = 9


def check_shared_doses(sample: Sample, outcome: Outcome, tests: int) -> None:
    """Refuse if the residuals cluster within the dose's values, beyond what the sample's own clusters cover.

    The level is shared among a number of such `tests`.
    """
    found = _clustering(sample, outcome)
    if found is None:
        return
    level = (LEVEL_ON_A_GRID if found.on_a_grid else LEVEL) / tests
    if found.inflation > LEAST_INFLATION and found.pvalue < level:
        unit = "rows" if sample.clusters is None else "clusters"
        raise InputError(
            f"Errors need independent {unit}, but those that share a value of {sample.name!r} share more: "
            f"{counted(found.rows)} have {counted(found.values, 'value')}, whose mean outcomes scatter with at "
            f"least {found.inflation:.1f} times the variance that this allows. Give the GPS model as cluster= the "
            "column of the unit at which the dose was measured or assigned, such as the county."
        )


class _Clustering(NamedTuple):
    """How far the mean residuals at the shared values of the dose scatter."""

    inflation: float  # their variance, over that which the rows or clusters explain
    pvalue: float
    rows: int
    values: int
    on_a_grid: bool


def _clustering(sample: Sample, outcome: Outcome) -> _Clustering | None:
    """None if too few values are shared for a test."""
    all_weights = outcome.weighted(sample.weights)
    rows = np.flatnonzero(all_weights)
    if len(np.unique(sample.treatment[rows])) > (1 - LEAST_SHARED / 2) * len(rows):
        return None
    weights = all_weights[rows]
    value, values = pd.factorize(sample.treatment[rows], sort=True)
    on_a_grid = _on_a_grid(values)

    def enough(shared: BoolArray) -> bool:
        least = LEAST_ON_A_GRID if on_a_grid else LEAST_VALUES
        return bool(shared.sum() >= least and shared[value].mean() >= LEAST_SHARED)

    # A cell is the rows of one cluster at one dose.
    if sample.clusters is None:
        cell, cell_value = np.arange(len(rows)), value
    else:
        cell, cells = pd.factorize(sample.clusters[rows] * len(values) + value)
        cell_value = cells % len(values)
    if not enough(np.bincount(cell_value) > 1):
        return None

    # Cells with the same dose and the same residual are copies, and a shared value needs two cells that differ.
    totals = np.bincount(cell, weights * _residuals(sample, outcome, all_weights)[rows])
    alike, _ = pd.factorize(cell_value << 32 | totals.astype(np.float32).view(np.uint32))
    copies = np.bincount(alike)[alike]
    shared = np.bincount(cell_value, 1 / copies) > 1.5
    if not enough(shared):
        return None

    def by_value(terms: FloatArray) -> FloatArray:
        return np.bincount(cell_value, terms)[shared]

    mass = np.bincount(value, weights)[shared]
    sums = by_value(totals)
    squares = by_value(totals**2)
    sizes = by_value(np.bincount(cell, weights) ** 2)
    # Far more copies than a resample has are a discrete outcome's own, though on a grid they may hide a resample too.
    by_copies = by_value(copies * totals**2).sum() / squares.sum()
    if by_copies < 2 * RESAMPLED or on_a_grid:
        squares *= min(by_copies, RESAMPLED)

    # A curve may be smooth in the dose, or only in its rank, as along a ladder of doubling doses.
    by_dose = _scatter(values[shared], mass, sums, squares, sizes)
    by_rank = _scatter(np.arange(len(mass), dtype=float), mass, sums, squares, sizes)
    inflation = min(by_dose.mean(), by_rank.mean())
    df = len(by_dose) / OVERLAP
    return _Clustering(inflation, special.chdtrc(df, df * inflation), shared[value].sum(), len(mass), on_a_grid)


def _on_a_grid(values: FloatArray) -> bool:
    """Whether most gaps are the least, or grow steadily, as those of brackets and of a drug's strengths do.

    Between measured values, a gap is typically three times as long as the next, or a third.
    """
    gaps = np.diff(values)
    if len(gaps) < 2:
        return True
    growth = np.diff(np.log(gaps))
    return bool(np.median(gaps) < 1.5 * gaps.min() or np.median(np.abs(growth - np.median(growth))) < np.log(1.5))


def _residuals(sample: Sample, outcome: Outcome, weights: FloatArray) -> FloatArray:
    """From lines in the dose and the covariates. An outcome model's spline could take up the clusters themselves."""
    x = Standardized(side_by_side(np.ones(len(sample)), sample.treatment, sample.covariates.values))
    residuals = outcome.values - product(x, fit_glm(x, outcome.values, weights, GAUSSIAN).coef)
    return residuals * (np.abs(residuals) > 1e-9 * np.abs(outcome.values).max())


def _scatter(at: FloatArray, *by_value: FloatArray) -> FloatArray:
    """The squares of the mean residuals' standardized divided differences, which average 1 for independent rows.

    A value with no event has almost no variance of its own, so half of each is pooled with its neighbours'.
    """
    at, mass, sums, squares, sizes = (sliding_window_view(each, NEIGHBOURS) for each in (at, *by_value))
    gaps = (at[:, :, None] - at[:, None]) / np.ptp(at, axis=1)[:, None, None]
    contrasts = 1 / np.prod(gaps + np.eye(NEIGHBOURS), axis=2) / mass
    pooled = sizes * (squares.sum(axis=1) / sizes.sum(axis=1))[:, None]
    variances = np.sum(contrasts**2 * (squares + pooled) / 2, axis=1)
    return over(np.sum(contrasts * sums, axis=1) ** 2, variances).clip(0, LARGEST)
