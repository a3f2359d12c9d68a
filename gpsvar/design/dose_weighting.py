"""Weights for a dose, f(T) / f(T | X), capped and then rebalanced."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from gpsvar.data.errors import InputError, check_flag, check_number, check_option, counted
from gpsvar.data.notes import Note, Severity
from gpsvar.data.sample import Sample
from gpsvar.description.design import DensityRatioWeights
from gpsvar.design.doses import DoseDesign
from gpsvar.design.entropy_balancing import origin_free, tilt
from gpsvar.inference.influence import WeightFactor
from gpsvar.numerics.arrays import BoolArray, FloatArray, blocks
from gpsvar.numerics.dose_distribution import on_scale
from gpsvar.numerics.doses import above_heap
from gpsvar.numerics.error_shapes import NORMAL, ErrorShape, Residuals
from gpsvar.numerics.kernels import kernel_density, reference_bandwidth
from gpsvar.numerics.matrices import origins, side_by_side, squares
from gpsvar.numerics.moments import mean_and_sd, quantile
from gpsvar.stages import DoseFit, DoseWeighting


def dose_weights(
    fit: DoseFit,
    *,
    density: str,
    cap: Literal["auto"] | float | None,
    rebalance: bool,
    within: BoolArray | None = None,
) -> tuple[FloatArray, int, tuple[str, ...]]:
    """Weights that make the dose independent of the covariates, times the sampling weights; the rows capped; and notes.

    `within` marks the rows in a range of doses. They are then the target population, and only they get
    a weight. Among them f(T | X) is the full density divided by that row's chance of falling in the range.
    """
    sample = fit.sample
    log_ratio, errors = _log_ratio(fit, density)
    if within is not None and not within.all():
        least = 1 / len(sample) if density == "kernel" else 1e-300  # the row itself fell in the range
        chance = np.maximum(chance_within(fit, within, errors), least)
        log_ratio = log_ratio[within] + np.log(chance / np.average(within, weights=sample.weights))
        sample = sample.take(within)

    # Far in a normal tail the ratio overflows. This limit leaves room to square and sum the weights.
    ratio, capped, notes = np.exp(np.minimum(log_ratio, 300)), 0, []
    if cap is not None:
        if cap == "auto":
            limit, rule = np.sqrt(len(ratio)) * quantile(ratio, 0.5, sample.weights), "√n times their median"
        else:
            limit, rule = quantile(ratio, cap, sample.weights), f"their {cap:g} quantile"
        if capped := int(np.count_nonzero(ratio > limit)):
            notes.append(f"The weights of {counted(capped)} were capped at {limit:.3g}, {rule}.")
        ratio = np.minimum(ratio, limit)
    elif log_ratio.max() > 300:
        raise InputError(
            f"The normal GPS is zero at the doses of {counted(np.sum(log_ratio > 300))}, which makes a weight "
            'infinite. Use density="kernel", a cap, or a dose_range that leaves them out.'
        )
    weights = ratio * sample.weights
    if rebalance:
        moments = _Moments(sample, fit.heap)
        weights, maximum = tilt(moments, weights, 1 / len(sample), moments.target)
        if notes:
            notes[0] += f" After rebalancing, the largest is {np.max(weights / sample.weights):.3g}."
        if not maximum.converged:
            notes.append(Note("Rebalancing did not converge: check the balance table.", Severity.IMBALANCE))
    return weights, capped, tuple(notes)


def chance_within(fit: DoseFit, within: BoolArray, errors: ErrorShape) -> FloatArray:
    """The chance of a dose in the range, for each of the rows `within` it."""
    dose = fit.sample.treatment
    low, high = dose[within].min(), dose[within].max()
    # The range ends halfway to the nearest dose left out, which matters where doses are rounded.
    below, above = dose[dose < low].max(initial=-np.inf), dose[dose > high].min(initial=np.inf)
    start = np.nextafter(below, np.inf) if below == fit.heap else (low + below) / 2
    return fit.chance_between(start, (high + above) / 2, errors)[within]


def _log_ratio(fit: DoseFit, density: str) -> tuple[FloatArray, ErrorShape]:
    """Each row's log of f(T) / f(T | X), and the shape of the errors in it. The ratio is the same on any scale."""
    sample = fit.sample
    above = above_heap(sample.treatment, fit.heap)
    rows = slice(None) if fit.heap is None else above
    residual, weights = fit.standardized(sample.treatment)[rows], sample.weights[rows]
    errors: ErrorShape = Residuals(residual, weights) if density == "kernel" else NORMAL
    log_ratio = _log_density(on_scale(sample.treatment[rows], log=fit.log), weights) + np.log(fit.sd[rows])
    log_ratio -= _log_density(residual, weights) if density == "kernel" else NORMAL.log_density(residual)
    if fit.heap is None:
        return log_ratio, errors
    share = np.average(above, weights=sample.weights)
    both = np.log(np.where(above, share / fit.height(errors), (1 - share) / fit.heap_chance))
    both[above] += log_ratio
    return both, errors


def _log_density(x: FloatArray, weights: FloatArray) -> FloatArray:
    return np.log(kernel_density(x, weights, 0.9 * reference_bandwidth(x, weights)))


class _Moments:
    """The dose, the covariates and their products with the dose: of unit spread, and at their `target` when balanced.

    Being above a heap counts as a second dose, or the tilt would move the other rows' imbalance onto the heap.
    """

    def __init__(self, sample: Sample, heap: float | None) -> None:
        self.x, weights = origin_free(sample), sample.weights
        n, k = self.x.shape
        above = above_heap(sample.treatment, heap)
        self.doses = []
        for dose in [sample.treatment] if above.all() else [sample.treatment, above.astype(float)]:
            center, spread = mean_and_sd(dose, weights)
            self.doses.append((dose[:, None] - center) / spread)
        self.shape, mean = (n, k + (k + 1) * len(self.doses)), weights @ self.x / weights.sum()
        self.center, self.scale = origins(self.x, mean), np.ones(self.shape[1])
        target = np.pad(mean - self.center, (0, self.shape[1] - k))
        variances = sum(squares(self[rows], weights[rows]) for rows in blocks(n)) / weights.sum() - target**2
        self.scale = np.where(variances > 0, variances, np.inf) ** -0.5
        self.target = target * self.scale

    def __getitem__(self, rows: slice) -> Any:
        x = self.x[rows] - self.center
        block = side_by_side(x, *(part for dose in self.doses for part in (x * dose[rows], dose[rows])))
        block *= self.scale
        return block


# Weighting on the generalized propensity score.


@dataclass(eq=False, repr=False, kw_only=True)
class DoseWeights(DoseDesign):
    """Weights for a dose, from a GPS model's ``weight``."""

    density: str
    cap: Literal["auto"] | float | None
    rebalance: bool

    def _build(self) -> DoseWeighting:
        check_option("density", self.density, ("kernel", "normal"))
        check_flag("rebalance", self.rebalance)
        if isinstance(self.cap, str):
            check_option("cap", self.cap, ("auto",))
        elif self.cap is not None:
            check_number("cap, a quantile of the weights,", self.cap, 0.5, 1, closed=True)
        eligible, keep, span, trimmed = self._trim()
        weights, self._capped, notes = dose_weights(
            eligible, density=self.density, cap=self.cap, rebalance=self.rebalance, within=keep
        )
        fit = eligible.take(keep)
        return DoseWeighting(fit.sample, (WeightFactor(weights),), fit.sample.weights, (*notes, *trimmed), fit, span)

    @property
    def _name(self) -> str:
        return "rebalanced GPS weights" if self.rebalance else "GPS weights"

    @property
    def _doubly_robust(self) -> bool:
        return True

    def _describe_method(self, used: DoseWeighting) -> DensityRatioWeights:
        return DensityRatioWeights(self.density, self.cap, self._capped, self.rebalance)

    def _facts(self) -> dict[str, Any]:
        weights = self._weighting.weights
        return {"Density": self.density, "Largest weight / mean": float(weights.max() / weights.mean())}
