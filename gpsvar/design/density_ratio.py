"""Weights for a dose, f(T) / f(T | X), capped and then rebalanced."""

from typing import Literal

import numpy as np
from scipy import special

from gpsvar.data.errors import InputError, counted
from gpsvar.data.records import Sample
from gpsvar.design.origins import origin_free
from gpsvar.numerics.arrays import BoolArray, FloatArray, blocks
from gpsvar.numerics.entropy import tilt
from gpsvar.numerics.kernels import kernel_density, reference_bandwidth
from gpsvar.numerics.moments import mean_and_sd, quantile
from gpsvar.stages import DoseFit


def dose_weights(
    fit: DoseFit,
    *,
    density: str,
    cap: Literal["auto"] | float | None,
    rebalance: bool,
    within: BoolArray | None = None,
) -> tuple[FloatArray, tuple[str, ...]]:
    """Weights that make the dose independent of the covariates, times the sampling weights; and notes.

    `within` marks the rows in a range of doses. They are then the target population, and only they get
    a weight. Among them f(T | X) is the full density divided by that row's chance of falling in the range.
    """
    sample = fit.sample
    residual = (sample.treatment - fit.mean) / fit.sd
    log_ratio = _log_density(sample.treatment, sample.weights) + np.log(fit.sd)
    if density == "kernel":
        log_ratio -= _log_density(residual, sample.weights)
    else:
        log_ratio += (residual**2 + np.log(2 * np.pi)) / 2
    if within is not None and not within.all():
        chance = _chance_within(fit, within, residual if density == "kernel" else None)
        log_ratio = log_ratio[within] + np.log(chance / np.average(within, weights=sample.weights))
        sample = sample.take(within)

    # Far in a normal tail the ratio overflows. This limit leaves room to square and sum the weights.
    ratio, notes = np.exp(np.minimum(log_ratio, 300)), []
    if cap is not None:
        if cap == "auto":
            limit, rule = np.sqrt(len(ratio)) * quantile(ratio, 0.5, sample.weights), "√n times their median"
        else:
            limit, rule = quantile(ratio, cap, sample.weights), f"their {cap:g} quantile"
        if capped := np.count_nonzero(ratio > limit):
            notes.append(f"The weights of {counted(capped)} were capped at {limit:.3g}, {rule}.")
        ratio = np.minimum(ratio, limit)
    elif log_ratio.max() > 300:
        raise InputError(
            f"The normal GPS is zero at the doses of {counted(np.sum(log_ratio > 300))}, which makes a weight "
            'infinite. Use density="kernel", a cap, or a dose_range that leaves them out.'
        )
    weights = ratio * sample.weights
    if rebalance:
        weights, maximum = tilt(_Moments(sample), weights, 1 / len(sample))
        if not maximum.converged:
            notes.append("Rebalancing did not converge: check the balance table.")
    return weights, tuple(notes)


def _log_density(x: FloatArray, weights: FloatArray) -> FloatArray:
    return np.log(kernel_density(x, weights, 0.9 * reference_bandwidth(x, weights)))


def _chance_within(fit: DoseFit, within: BoolArray, residual: FloatArray | None) -> FloatArray:
    """Each kept row's chance of a dose in the range, if errors are like `residual`, or else normal."""
    dose = fit.sample.treatment
    low, high = dose[within].min(), dose[within].max()
    # The range ends halfway to the nearest dose left out, which matters where doses are heaped.
    ends = [low + dose[dose < low].max(initial=-np.inf), high + dose[dose > high].min(initial=np.inf)]
    lower, upper = ((end / 2 - fit.mean[within]) / fit.sd[within] for end in ends)
    if residual is None:
        side = np.where(lower > 0, -1, 1)  # the near tail keeps its precision
        return np.maximum(np.abs(special.ndtr(side * upper) - special.ndtr(side * lower)), 1e-300)
    shares = np.linspace(0, 1, 1001)
    errors = quantile(residual, shares, fit.sample.weights)
    chance = np.interp(upper, errors, shares) - np.interp(lower, errors, shares)
    return np.maximum(chance, 1 / len(dose))  # the row itself fell in the range


class _Moments:
    """The dose, the covariates and their products with the dose: of unit spread, and zero when balanced."""

    def __init__(self, sample: Sample) -> None:
        self.x, weights = origin_free(sample), sample.weights
        n, k = self.x.shape
        self.shape = (n, 2 * k + 1)
        center, spread = mean_and_sd(sample.treatment, weights)
        self.dose = (sample.treatment - center) / spread
        self.center, self.scale = weights @ self.x / weights.sum(), np.ones(2 * k + 1)
        squares = np.sum([weights[rows] @ self[rows] ** 2 for rows in blocks(n)], axis=0)
        self.scale = np.sqrt(weights.sum() / np.where(squares > 0, squares, np.inf))

    def __getitem__(self, rows: slice) -> FloatArray:
        dose, k = self.dose[rows, None], len(self.center)
        block = np.empty((len(dose), 2 * k + 1), order="F")
        np.subtract(self.x[rows], self.center, out=block[:, :k])
        np.multiply(block[:, :k], dose, out=block[:, k:-1])
        block[:, -1:] = dose
        block *= self.scale
        return block
