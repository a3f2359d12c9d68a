"""Rows that share a dose, such as the people of one county, often share other causes of the outcome too.

Errors that take such rows as independent are far too small (Moulton 1990). The sign of it is that the mean residuals
at neighbouring doses scatter more than their rows explain. A merely rounded dose leaves them on a smooth curve.
"""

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
LEAST_VALUES, LEAST_ON_A_GRID = 10, 30  # on a shorter scale, any pattern could be the dose's own effect
LEVEL, LEVEL_ON_A_GRID = 0.01, 1e-4  # a grid suggests rounding, and so takes more evidence
LEAST_INFLATION = 1.25  # of a variance. It takes a 95% interval's coverage to 92%
NEIGHBOURS = 5  # a cubic through four of them predicts the fifth
OVERLAP = 2.6  # what sharing values adds to the variance of a sum of such squares
RESAMPLED = 2  # the variance that the copies in a bootstrap sample give, which must not pass for clustering
LARGEST = 9  # of one square, so that a jump or a corner in the dose's effect does not pass for clustering


def check_shared_doses(sample: Sample, outcome: Outcome, tests: int) -> None:
    """Refuse if the residuals cluster within the dose's values, beyond what the sample's own clusters cover.

    The level is shared among a number of such `tests`.
    """
    weights = sample.weights * outcome.person_time * outcome.observed
    rows = np.flatnonzero(weights)
    if len(np.unique(sample.treatment[rows])) > (1 - LEAST_SHARED / 2) * len(rows):
        return
    value, values = pd.factorize(sample.treatment[rows], sort=True)
    # A cell is the rows of one cluster at one dose.
    cell, cells = np.arange(len(rows)), value
    if sample.clusters is not None:
        cell, cells = pd.factorize(sample.clusters[rows] * len(values) + value)
    cell_value, on_a_grid = cells % len(values), _on_a_grid(values)
    least = LEAST_ON_A_GRID if on_a_grid else LEAST_VALUES

    def enough(shared: BoolArray) -> bool:
        return bool(shared.sum() >= least and shared[value].mean() >= LEAST_SHARED)

    if not enough(np.bincount(cell_value) > 1):
        return
    totals = np.bincount(cell, (weights * _residuals(sample, outcome, weights))[rows])
    alike = pd.factorize(cell_value << 32 | totals.astype(np.float32).view(np.uint32))[0]
    copies = np.bincount(alike)[alike]
    if not enough(shared := np.bincount(cell_value, 1 / copies) > 1.5):  # a value needs two cells that differ
        return
    mass = np.bincount(value, weights[rows])[shared]
    sums, squares, copied = (
        np.bincount(cell_value, terms)[shared] for terms in (totals, totals**2, copies * totals**2)
    )
    # Far more copies than a resample has are a discrete outcome's own, though on a grid they may hide a resample too.
    if (by_copies := copied.sum() / squares.sum()) < 2 * RESAMPLED or on_a_grid:
        squares *= min(by_copies, RESAMPLED)
    # A curve may be smooth in the dose, or only in its rank, as along a ladder of doubling doses.
    spacings = values[shared], np.arange(len(mass), dtype=float)
    sizes = np.bincount(cell_value, np.bincount(cell, weights[rows]) ** 2)[shared]
    scatters = [_scatter(at, mass, sums, squares, sizes) for at in spacings]
    inflation, df = min(each.mean() for each in scatters), len(scatters[0]) / OVERLAP
    level = (LEVEL_ON_A_GRID if on_a_grid else LEVEL) / tests
    if inflation > LEAST_INFLATION and special.chdtrc(df, df * inflation) < level:
        unit = "rows" if sample.clusters is None else "clusters"
        raise InputError(
            f"Errors need independent {unit}, but those that share a value of {sample.name!r} share more: "
            f"{counted(shared[value].sum())} have {counted(len(mass), 'value')}, whose mean outcomes scatter with at "
            f"least {inflation:.1f} times the variance that this allows. Give the GPS model as cluster= the "
            "column of the unit at which the dose was measured or assigned, such as the county."
        )


def _on_a_grid(values: FloatArray) -> bool:
    """Whether most gaps are the least, or grow steadily, as those of brackets and of a drug's strengths do.

    Between measured values, a gap is typically three times as long as the next, or a third.
    """
    if len(gaps := np.diff(values)) < 2:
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
