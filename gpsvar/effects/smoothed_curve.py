"""What every curve shares, the design's weighted smoother; and the curve that is that smooth alone."""

from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np
from scipy import sparse

from gpsvar.data.errors import InputError
from gpsvar.data.records import Outcome, Sample
from gpsvar.effects.fitted_model import inflation
from gpsvar.inference.estimates import Estimates, from_influence
from gpsvar.numerics.arrays import FloatArray, blocks
from gpsvar.numerics.kernels import Smoother


class Curve(ABC):
    """A fitted curve, which can be read at any doses within the data."""

    notes: tuple[str, ...] = ()

    def __init__(self, sample: Sample, outcome: Outcome, smoother: Smoother, bandwidth: float) -> None:
        self.family, self.clusters = outcome.family, sample.clusters
        self.smoother, self.bandwidth = smoother, bandwidth
        # A design may leave rows unused, but an outcome model uses all that have an outcome.
        used = sample.treatment[smoother.weights > 0 if outcome.covariates is None else outcome.observed]
        self.span, self.reach = (used.min(), used.max()), np.ptp(sample.treatment) / 10
        self.observed, self.squares = smoother.totals(outcome.values), smoother.totals(smoother.weights)
        # The variance of each bin's total, in units of the family's variance function.
        self.noise = smoother.totals(per_time(smoother.weights, outcome))

    @abstractmethod
    def at(self, doses: FloatArray) -> Estimates:
        """The curve on the link scale, with its covariance."""

    def ess(self, doses: FloatArray) -> FloatArray:
        """The effective number of rows in the smoother's window at each dose."""
        return 1 / (self.squares @ self.smoother.tables(doses, self.bandwidth)[0] ** 2)

    def _check(self, doses: FloatArray) -> None:
        """Refuse to carry the curve far beyond its outcomes, which may span less than the design's doses."""
        low, high = self.span
        if (beyond := doses[np.abs(doses - doses.clip(low, high)) > self.reach]).size:
            raise InputError(
                f"There is no estimate at the dose {beyond[0]:g}: the rows that have an outcome and are used "
                f"run from {low:.7g} to {high:.7g}. Pass doses= within that range."
            )

    def _level(self, totals: FloatArray, mean: FloatArray, line: FloatArray) -> FloatArray:
        """The link of the local line through binned totals, given the smoother's two tables."""
        height = totals @ line
        if self.family.name == "gaussian":
            return height
        # A line may cross zero where a kernel mean cannot. Half an event then keeps the link finite.
        flat, size, binomial = totals @ mean, 1 / (self.noise @ mean**2), self.family.name == "binomial"
        height = height.clip(flat / 2, (1 + flat) / 2 if binomial else None)
        return self.family.link((height * size + 0.5) / (size + binomial))

    def _row_weights(self, table: FloatArray, rows: slice) -> FloatArray:
        """What each of some rows counts for at each dose, given a table of the smoother."""
        block = table.take(self.smoother.codes[rows], axis=0)
        block *= self.smoother.weights[rows, None]
        return block


class DesignCurve(Curve):
    """The design alone: a weighted local-linear smooth of the outcome."""

    def __init__(self, sample: Sample, outcome: Outcome, smoother: Smoother, bandwidth: float) -> None:
        super().__init__(sample, outcome, smoother, bandwidth)
        fitted, leverage = smoother.fitted(outcome.values, bandwidth)
        self.residuals = (outcome.values - fitted) * inflation(leverage)
        self.fourth_powers = smoother.totals(smoother.weights**3)

    def at(self, doses: FloatArray) -> Estimates:
        self._check(doses)
        mean, line = self.smoother.tables(doses, self.bandwidth)
        values = self._level(self.observed, mean, line)
        slope = self.family.slope(values)
        table = line / slope
        influence = (
            (rows, self._row_weights(table, rows) * self.residuals[rows, None]) for rows in blocks(len(self.residuals))
        )
        estimates = from_influence(values, influence, self.clusters)
        # Satterthwaite's count of the rows on which each variance rests.
        df = (self.squares @ line**2) ** 2 / (self.fourth_powers @ (line**2) ** 2)
        if self.clusters is not None and estimates.totals is not None:
            # One cluster can fill much of a window, and then draws the smooth toward itself as a row does.
            shares = sparse.csr_array((self.smoother.weights, (self.clusters, self.smoother.codes))) @ mean
            totals, df = estimates.totals * inflation(shares), np.minimum(df, 1 / np.sum(shares**2, axis=0))
            estimates = replace(estimates, covariance=totals.T @ totals, totals=totals)
        if self.family.name != "gaussian":
            scaled = line / np.sqrt(slope)
            estimates = at_least(estimates, (scaled.T * self.noise) @ scaled)
        return replace(estimates, df=np.minimum(estimates.df, df))


def per_time(values: FloatArray, outcome: Outcome) -> FloatArray:
    """Values divided by person-time, and zero where there is none."""
    return np.divide(values, outcome.person_time, out=np.zeros(len(values)), where=outcome.person_time > 0)


def at_least(estimates: Estimates, floor: FloatArray) -> Estimates:
    """Raise each variance to the family's own, which a sandwich on few events often falls short of."""
    lack = np.sqrt(np.maximum(1 - np.diag(estimates.covariance) / np.maximum(np.diag(floor), 1e-300), 0))
    return replace(estimates, covariance=estimates.covariance + floor * np.outer(lack, lack))
