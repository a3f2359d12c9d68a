"""Stabilized weights for a dose: f(T) / f(T | X) (Robins, Hernán and Brumback 2000), capped and then rebalanced.

f(T) is a kernel density of the dose. f(T | X) is the GPS, with errors that are normal or have the kernel density of
the standardized residuals. At a heap, both are chances.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from gpsvar.data.errors import InputError, check_flag, check_number, check_option, counted
from gpsvar.data.notes import Note, Severity
from gpsvar.description.design import DensityRatioWeights
from gpsvar.design.design import Adjustment
from gpsvar.design.doses import DoseDesign, DosePopulation
from gpsvar.design.entropy_balancing import balance_dose
from gpsvar.inference.influence import WeightFactor
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.dose_distribution import on_scale
from gpsvar.numerics.doses import above_heap
from gpsvar.numerics.error_shapes import NORMAL, ErrorShape, Residuals
from gpsvar.numerics.kernels import kernel_density, reference_bandwidth
from gpsvar.numerics.moments import quantile
from gpsvar.stages import DoseFit, DoseWeighting

# Far in a normal tail the ratio overflows. This limit on its log leaves room to square and sum the weights.
MOST_LOG_RATIO = 300


@dataclass(eq=False, repr=False, kw_only=True)
class DoseWeights(DoseDesign):
    """Weights for a dose, from a GPS model's ``weight``."""

    density: str
    cap: Literal["auto"] | float | None
    rebalance: bool

    def adjust(self, population: DosePopulation) -> Adjustment[DoseWeighting]:
        """Weight each row by the density of its dose over its GPS."""
        self._check_options()
        sample, notes = population.sample, []

        log_ratio = _log_ratio_in_range(population, self.density)
        ratio = np.exp(np.minimum(log_ratio, MOST_LOG_RATIO))

        capped = 0
        if self.cap is None:
            _check_finite(log_ratio)
        else:
            limit, rule = _limit(ratio, self.cap, sample.weights)
            capped = int(np.count_nonzero(ratio > limit))
            ratio = np.minimum(ratio, limit)
            if capped:
                notes.append(f"The weights of {counted(capped)} were capped at {limit:.3g}, {rule}.")

        weights = ratio * sample.weights
        if self.rebalance:
            weights, converged = balance_dose(sample, weights, population.fit.heap)
            if capped:
                notes[0] += f" After rebalancing, the largest is {np.max(weights / sample.weights):.3g}."
            if not converged:
                notes.append(Note("Rebalancing did not converge: check the balance table.", Severity.IMBALANCE))

        return Adjustment(
            "rebalanced GPS weights" if self.rebalance else "GPS weights",
            population.weighting([WeightFactor(weights)], notes),
            method=DensityRatioWeights(self.density, self.cap, capped, self.rebalance),
            doubly_robust=True,
            facts={"Density": self.density, "Largest weight / mean": float(weights.max() / weights.mean())},
        )

    def _check_options(self) -> None:
        check_option("density", self.density, ("kernel", "normal"))
        check_flag("rebalance", self.rebalance)
        if isinstance(self.cap, str):
            check_option("cap", self.cap, ("auto",))
        elif self.cap is not None:
            check_number("cap, a quantile of the weights,", self.cap, 0.5, 1, closed=True)


def _log_ratio_in_range(population: DosePopulation, density: str) -> FloatArray:
    """The log of f(T) / f(T | X) among the rows in range, where each density is divided by its chance of the range."""
    everyone, within = population.eligible.sample, population.within
    log_ratio, errors = _log_ratio(population.eligible, density)
    if within.all():
        return log_ratio

    least = 1 / len(everyone) if density == "kernel" else 1e-300  # the row itself fell in the range
    chance = np.maximum(population.chance_of_range(errors), least)
    return log_ratio[within] + np.log(chance / np.average(within, weights=everyone.weights))


def _log_ratio(fit: DoseFit, density: str) -> tuple[FloatArray, ErrorShape]:
    """Each row's log of f(T) / f(T | X), and the shape of the errors in it. The ratio is the same on any scale."""
    sample = fit.sample
    above = above_heap(sample.treatment, fit.heap)
    rows = slice(None) if fit.heap is None else above
    dose = on_scale(sample.treatment[rows], log=fit.log)
    residual = fit.standardized(sample.treatment)[rows]
    weights = sample.weights[rows]

    # f(T | X) is the density of the standardized residual, over the standard deviation.
    errors: ErrorShape = Residuals(residual, weights) if density == "kernel" else NORMAL
    log_ratio = _log_kernel_density(dose, weights) + np.log(fit.sd[rows])
    log_ratio -= _log_kernel_density(residual, weights) if density == "kernel" else NORMAL.log_density(residual)
    if fit.heap is None:
        return log_ratio, errors

    share_above = np.average(above, weights=sample.weights)
    with_heap = np.log(np.where(above, share_above / fit.height(errors), (1 - share_above) / fit.heap_chance))
    with_heap[above] += log_ratio
    return with_heap, errors


def _log_kernel_density(x: FloatArray, weights: FloatArray) -> FloatArray:
    """At each value, with Silverman's (1986) rule of thumb for the bandwidth."""
    return np.log(kernel_density(x, weights, 0.9 * reference_bandwidth(x, weights)))


def _limit(ratio: FloatArray, cap: Literal["auto"] | float, weights: FloatArray) -> tuple[FloatArray, str]:
    """Where the ratios are capped, and words for that. "auto" is Ionides' (2008) rule, with the median for the mean."""
    if cap == "auto":
        return np.sqrt(len(ratio)) * quantile(ratio, 0.5, weights), "√n times their median"
    return quantile(ratio, cap, weights), f"their {cap:g} quantile"


def _check_finite(log_ratio: FloatArray) -> None:
    infinite = np.count_nonzero(log_ratio > MOST_LOG_RATIO)
    if infinite:
        raise InputError(
            f"The normal GPS is zero at the doses of {counted(infinite)}, which makes a weight "
            'infinite. Use density="kernel", a cap, or a dose_range that leaves them out.'
        )
