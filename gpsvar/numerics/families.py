"""The response distributions of generalized linear models, as functions of the linear predictor η."""

from abc import ABC, abstractmethod

import numpy as np
from scipy import special

from gpsvar.numerics.arrays import FloatArray

# A logit past which a pseudo-outcome pulls no harder than a 0 or a 1
# (test_pseudo_outcomes_above_one_in_far_rows_leave_the_curve_near_the_truth).
SURE = 10.0


def normal_log_density(residuals: FloatArray, sd: FloatArray) -> FloatArray:
    """The log of the normal density, at these distances from the mean."""
    return -0.5 * (residuals / sd) ** 2 - np.log(sd) - 0.5 * np.log(2 * np.pi)


class Family(ABC):
    """A distribution and its link."""

    name: str
    lowest, highest = -np.inf, np.inf  # of the mean

    @abstractmethod
    def link(self, mean: FloatArray) -> FloatArray:
        """η at a given mean."""

    @abstractmethod
    def mean(self, eta: FloatArray) -> FloatArray:
        """The mean at a given η."""

    @abstractmethod
    def slope(self, eta: FloatArray) -> FloatArray:
        """The derivative of the mean in η."""

    @abstractmethod
    def variance(self, mean: FloatArray) -> FloatArray:
        """The variance at a given mean, up to a constant factor."""

    def __reduce__(self) -> str:
        """Each family is one object, which is told by identity and so is pickled by its name."""
        return type(self).__name__.upper()

    def inside(self, mean: FloatArray) -> FloatArray:
        """Means moved just far enough from the ends of their range to have a link."""
        return np.clip(mean, self.lowest + 1e-100, self.highest - 1e-15)

    def half_way_to_ends(self, mean: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The least and the most that a correction may make of each mean: half way to either end of the range."""
        return (self.lowest + mean) / 2, (self.highest + mean) / 2

    @abstractmethod
    def terms(self, eta: FloatArray, y: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Each row's log-likelihood up to a constant, its derivative in η, and minus its second."""


class Gaussian(Family):
    name = "gaussian"

    def link(self, mean: FloatArray) -> FloatArray:
        return mean

    def mean(self, eta: FloatArray) -> FloatArray:
        return eta

    def slope(self, eta: FloatArray) -> FloatArray:
        return np.ones_like(eta)

    def variance(self, mean: FloatArray) -> FloatArray:
        return np.ones_like(mean)

    def terms(self, eta: FloatArray, y: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        residual = y - eta
        return -0.5 * residual**2, residual, self.slope(eta)


class Binomial(Family):
    name = "binomial"
    lowest, highest = 0.0, 1.0

    def variance(self, mean: FloatArray) -> FloatArray:
        return mean * (1 - mean)


class Logit(Binomial):
    def link(self, mean: FloatArray) -> FloatArray:
        return special.logit(mean)

    def mean(self, eta: FloatArray) -> FloatArray:
        return special.expit(eta)

    def slope(self, eta: FloatArray) -> FloatArray:
        odds = np.exp(-np.abs(eta))
        return odds / (1 + odds) ** 2

    def terms(self, eta: FloatArray, y: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        if y.min(initial=0) < 0 or y.max(initial=1) > 1:
            return self._pseudo_outcome_terms(eta, y)
        # One exponential serves all three, and none of them overflows.
        odds = np.exp(-np.abs(eta))
        larger = 1 / (1 + odds)
        residual = y - 0.5 - np.copysign(larger - 0.5, eta)
        return y * eta - np.maximum(eta, 0) + np.log(larger), residual, odds * larger**2

    def _pseudo_outcome_terms(self, eta: FloatArray, y: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        """For values beyond 0 or 1, whose excess would let the likelihood rise without limit.

        The excess counts as so many more rows at that end, with an offset, which adds the same to the score until the
        risk is all but there.
        """
        within = y.clip(0, 1)
        excess = y - within
        of_row = self.terms(eta, within)
        of_excess = self.terms(eta - SURE * np.sign(excess), 1.0 * (excess > 0))
        loglike, score, curvature = (a + np.abs(excess) * b for a, b in zip(of_row, of_excess, strict=True))
        return loglike, score, curvature


class Probit(Binomial):
    def link(self, mean: FloatArray) -> FloatArray:
        return special.ndtri(mean)

    def mean(self, eta: FloatArray) -> FloatArray:
        return special.ndtr(eta)

    def slope(self, eta: FloatArray) -> FloatArray:
        return np.exp(-0.5 * eta**2) / np.sqrt(2 * np.pi)

    def terms(self, eta: FloatArray, y: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        sign = 2 * y - 1
        loglike = special.log_ndtr(sign * eta)
        score = sign * np.exp(-0.5 * eta**2 - loglike) / np.sqrt(2 * np.pi)
        return loglike, score, (score * (score + eta)).clip(0)


class Poisson(Family):
    """Counts, or rates: a rate weighted by its person-time has the likelihood of the count."""

    name = "poisson"
    lowest = 0.0

    def variance(self, mean: FloatArray) -> FloatArray:
        return mean

    def link(self, mean: FloatArray) -> FloatArray:
        return np.log(mean)

    def mean(self, eta: FloatArray) -> FloatArray:
        return np.exp(np.minimum(eta, 300))  # a wild trial step must fail its test, not overflow

    def slope(self, eta: FloatArray) -> FloatArray:
        return self.mean(eta)

    def terms(self, eta: FloatArray, y: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        mean = self.mean(eta)
        return y * eta - mean, y - mean, mean


GAUSSIAN, LOGIT, PROBIT, POISSON = Gaussian(), Logit(), Probit(), Poisson()
