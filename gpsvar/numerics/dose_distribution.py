"""Each row's distribution of the dose, in the dose's own units."""

from dataclasses import KW_ONLY, dataclass

import numpy as np
from scipy import special

from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.error_shapes import NORMAL, ErrorShape, Mixture, Residuals

TAIL = float(special.ndtr(-3))  # a normal dose's chance of lying three standard deviations out, on one side


def on_scale(dose: FloatArray | float, *, log: bool) -> FloatArray:
    """The dose as it is modelled. The log of one that is not positive is minus infinity."""
    if not log:
        return np.asarray(dose)
    with np.errstate(divide="ignore"):
        return np.log(np.maximum(dose, 0))


@dataclass(frozen=True, eq=False)
class DoseDistribution:
    """The dose, or its log, is mean + sd·error.

    With a heap, a row is there with its `heap_chance`. Otherwise it follows that distribution, cut off at the heap.
    Every method takes one dose for all rows, or one for each.
    """

    mean: FloatArray
    sd: FloatArray
    _: KW_ONLY
    log: bool = False
    heap: float | None = None  # the lowest dose of the whole sample, if it is a state of its own
    heap_chance: FloatArray | float = 0.0
    residuals: Residuals | None = None  # of the whole sample. Without them the errors are normal

    def of_rows(self, rows: slice | IntArray) -> DoseDistribution:
        chance = self.heap_chance[rows] if isinstance(self.heap_chance, np.ndarray) else self.heap_chance
        return DoseDistribution(
            self.mean[rows], self.sd[rows], log=self.log, heap=self.heap, heap_chance=chance, residuals=self.residuals
        )

    @property
    def errors(self) -> Mixture:
        return NORMAL if self.residuals is None else self.residuals.mixture

    @property
    def expected(self) -> FloatArray:
        """Each row's mean dose."""
        mean = self.mean
        if self.log and self.residuals is not None and self.errors is not NORMAL:
            mean = np.exp(mean) * self.residuals.mean_of_exp(self.sd)
        elif self.log:
            mean = np.exp(mean + self.sd**2 / 2)
        return mean if self.heap is None else mean + self.heap_chance * (self.heap - mean)

    def density(self, dose: FloatArray | float) -> FloatArray:
        """The generalized propensity score, which takes the errors as normal. At the heap, its chance."""
        return np.exp(self._log_density(dose, NORMAL))

    def log_density(self, dose: FloatArray | float) -> FloatArray:
        """With the shape that the data show. At the heap, the log of its chance."""
        return self._log_density(dose, self.errors)

    def chance_below(self, dose: FloatArray | float) -> FloatArray:
        """The chance of at most a dose, under the distribution of `log_density` less any strays.

        It tells who could have had a dose, and one stray would seem to bring all that it has passed within reach.
        """
        errors = NORMAL if self.residuals is None else self.residuals.without_strays
        if self.heap is None:
            return errors.below(self.standardized(dose))
        beyond = errors.between(self.standardized(dose), np.array(np.inf)) * self.height(errors)
        return np.where(np.less(dose, self.heap), 0, np.maximum(1 - beyond, self.heap_chance))

    def chance_between(self, low: float, high: float, errors: ErrorShape) -> FloatArray:
        """The chance of a dose from `low` to `high`, which is above any heap, if the errors have some shape."""
        start = low if self.heap is None else max(low, self.heap)
        chance = errors.between(self.standardized(start), self.standardized(high)) * self.height(errors)
        return chance + self.heap_chance if start == self.heap else chance

    def height(self, errors: ErrorShape) -> FloatArray | float:
        """What multiplies the density, so that above the heap it holds the chance that the heap leaves."""
        if self.heap is None:
            return 1.0
        return (1 - self.heap_chance) / errors.between(self.standardized(self.heap), np.array(np.inf)).clip(1e-12)

    def standardized(self, dose: FloatArray | float) -> FloatArray:
        return (on_scale(dose, log=self.log) - self.mean) / self.sd

    def _log_density(self, dose: FloatArray | float, errors: Mixture) -> FloatArray:
        values = errors.log_density(self.standardized(dose)) - np.log(self.sd)
        if self.log:
            values -= np.log(np.where(np.greater(dose, 0), dose, 1))
        if self.heap is None:
            return values
        at_heap = np.where(np.equal(dose, self.heap), np.log(self.heap_chance), -np.inf)
        return np.where(np.less_equal(dose, self.heap), at_heap, values + np.log(self.height(errors)))
