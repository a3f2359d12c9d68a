"""The distribution of a dose's standardized errors: the normal, or a mixture of normals if the data ask for one."""

from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Protocol

import numpy as np
from scipy import special

from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.families import normal_log_density
from gpsvar.numerics.moments import effective_sample_size, quantile, robust_spread
from gpsvar.numerics.outliers import FEW

# These limit the work of fitting a mixture.
MOST_COMPONENTS = 6
BINS_TO_A_SPREAD = 16
MOST_STEPS = 200


class ErrorShape(Protocol):
    def between(self, lower: FloatArray, upper: FloatArray) -> FloatArray:
        """The chance of an error between two limits, which may be infinite."""


@dataclass(frozen=True, eq=False)
class Mixture:
    """Normal distributions, each with its share."""

    shares: FloatArray
    means: FloatArray
    sds: FloatArray

    @property
    def _components(self) -> list[tuple[FloatArray, FloatArray, FloatArray]]:
        return list(zip(self.shares, self.means, self.sds, strict=True))

    def log_density(self, z: FloatArray) -> FloatArray:
        terms = [normal_log_density(z - mean, sd) + np.log(share) for share, mean, sd in self._components]
        if len(terms) == 1:
            return terms[0]
        top = np.maximum(reduce(np.maximum, terms), -1e300)
        with np.errstate(divide="ignore"):
            return top + np.log(sum(np.exp(term - top) for term in terms))

    def below(self, z: FloatArray) -> FloatArray:
        return np.minimum(sum(share * special.ndtr((z - mean) / sd) for share, mean, sd in self._components), 1)

    def between(self, lower: FloatArray, upper: FloatArray) -> FloatArray:
        total = np.zeros(())
        for share, mean, sd in self._components:
            scale = np.where(lower > mean, -sd, sd)  # the near tail keeps its precision
            total = total + share * np.abs(special.ndtr((upper - mean) / scale) - special.ndtr((lower - mean) / scale))
        return total


NORMAL = Mixture(np.ones(1), np.zeros(1), np.ones(1))


@dataclass(frozen=True, eq=False)
class Residuals:
    """Standardized residuals, with their sampling weights."""

    values: FloatArray
    weights: FloatArray

    def between(self, lower: FloatArray, upper: FloatArray) -> FloatArray:
        """The share of them between two limits."""
        shares = np.linspace(0, 1, 1001)
        errors = quantile(self.values, shares, self.weights)
        return np.interp(upper, errors, shares) - np.interp(lower, errors, shares)

    def mean_of_exp(self, scale: FloatArray) -> FloatArray:
        """The mean of exp(scale·residual): Duan's (1983) smearing. A mixture's far tail could inflate it."""
        z, shares = self._bins
        grid = np.geomspace(scale.min(), scale.max(), 64)
        logs = special.logsumexp(np.outer(grid, z), b=shares, axis=1)
        return np.exp(np.interp(scale, grid, logs))

    @cached_property
    def _spread(self) -> float:
        return robust_spread(self.values, self.weights) or 1.0

    @cached_property
    def _bins(self) -> tuple[FloatArray, FloatArray]:
        """Their means and shares. Bins widen in the tails, so that there are few however far those reach."""
        bins = np.rint(BINS_TO_A_SPREAD * np.arcsinh(self.values / self._spread)).astype(np.intp)
        bins -= bins.min()
        mass = np.bincount(bins, self.weights)
        totals = np.bincount(bins, self.weights * self.values)
        filled = mass > 0
        return totals[filled] / mass[filled], mass[filled] / mass.sum()

    @cached_property
    def mixture(self) -> Mixture:
        return self._fitted(*self._bins)

    @cached_property
    def without_strays(self) -> Mixture:
        """Strays are a few at one end that are over twice as far from the median as any of the rest on that side."""
        z, shares = self._bins
        few = max(FEW, 1.5 / len(self.values))
        share_below = np.cumsum(shares)[:-1]  # of each gap between two bins

        from_median = np.abs(z - z[np.searchsorted(share_below, 0.5)])
        wide_gap = np.diff(z) > np.minimum(from_median[:-1], from_median[1:]).clip(self._spread)
        lowest = z[1:][wide_gap & (share_below <= few)].max(initial=-np.inf)
        highest = z[:-1][wide_gap & (1 - share_below <= few)].min(initial=np.inf)

        kept = (z >= lowest) & (z <= highest)
        return self.mixture if kept.all() else self._fitted(z[kept], shares[kept])

    def _fitted(self, z: FloatArray, shares: FloatArray) -> Mixture:
        """Components are added while Schwarz's criterion improves (Roeder and Wasserman 1997)."""
        size = effective_sample_size(self.weights)
        counts = size * shares
        best = NORMAL
        value = float(counts @ NORMAL.log_density(z))
        while len(best.shares) < MOST_COMPONENTS:
            fits = [_fit_by_em(start, z, counts, self._spread) for start in _splits(best)]
            wider, reached = max(fits, key=lambda fit: fit[1])
            if reached - value <= 1.5 * np.log(max(size, 10)):  # a component has three parameters
                break
            best, value = wider, reached
        return best


def _splits(mixture: Mixture) -> list[Mixture]:
    """Starts with one more component: each in turn is parted sideways, and the widest also by its spread."""

    def split(k: int, shifts: list[float], scales: list[float]) -> Mixture:
        share, mean, sd = mixture.shares[k], mixture.means[k], mixture.sds[k]
        return Mixture(
            shares=np.append(np.delete(mixture.shares, k), [share / 2, share / 2]),
            means=np.append(np.delete(mixture.means, k), mean + sd * np.array(shifts)),
            sds=np.append(np.delete(mixture.sds, k), sd * np.array(scales)),
        )

    sideways = [split(k, [-0.7, 0.7], [0.7, 0.7]) for k in range(len(mixture.shares))]
    return [*sideways, split(int(mixture.sds.argmax()), [0, 0], [0.6, 1.3])]


def _fit_by_em(start: Mixture, z: FloatArray, counts: FloatArray, spread: float) -> tuple[Mixture, float]:
    """The EM algorithm, and the log-likelihood that it reaches.

    Each component has one more row of the usual spread, and is no narrower than a kernel would be. So none
    collapses onto an outlier or a round number.
    """
    shares, means, sds = start.shares, start.means, start.sds
    narrowest = spread * counts.sum() ** -0.2  # test_a_favourite_dose_puts_no_spike_in_the_density
    value = -np.inf
    for _ in range(MOST_STEPS):
        joint = np.exp(-0.5 * ((z - means[:, None]) / sds[:, None]) ** 2) * (shares / sds)[:, None] + 1e-300
        density = joint.sum(axis=0)
        former, value = value, counts @ np.log(density)
        if abs(value - former) < 2e-3:
            break

        joint *= counts / density  # the rows of each bin that belong to each component
        sizes = joint.sum(axis=1)
        shares = sizes / sizes.sum()
        means = joint @ z / sizes
        squares = (joint * (z - means[:, None]) ** 2).sum(axis=1)
        sds = np.maximum(np.sqrt((squares + spread**2) / (sizes + 1)), narrowest)
    mixture = Mixture(shares, means, sds)
    return mixture, float(counts @ mixture.log_density(z))
