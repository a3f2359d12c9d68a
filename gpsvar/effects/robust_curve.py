"""The doubly robust curve: the outcome model's mean, corrected by the design's smooth of its residuals.

On the link scale the correction is link(O) − link(E), where O and E are the smooths of the outcome and of its
fit. Where the outcome model is right that is pure noise, and unequal weights make it large. So it is scaled
by F² / (F² + 2), where F is its mean squared t statistic. Under a wrong model F grows with the sample and
the share tends to 1, which keeps the curve doubly robust.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gpsvar.data.records import Outcome, Sample
from gpsvar.effects.learned import learned_lines
from gpsvar.effects.outcome_model import fit_outcome_model
from gpsvar.effects.population import Population
from gpsvar.effects.smoothed_curve import Curve, at_least, per_time
from gpsvar.inference.estimates import Estimates, cluster_totals, from_influence
from gpsvar.numerics.arrays import FloatArray, blocks
from gpsvar.numerics.kernels import Smoother
from gpsvar.numerics.moments import effective_sample_size, mean_and_sd, quantile


class RobustCurve(Curve):
    """The curve with an outcome model. `share` is how much of the design's correction it takes."""

    def __init__(
        self, sample: Sample, outcome: Outcome, smoother: Smoother, bandwidth: float, *, in_full: bool
    ) -> None:
        super().__init__(sample, outcome, smoother, bandwidth)
        dose = sample.treatment
        self.center, self.spread = mean_and_sd(dose, sample.weights)
        standardized = (dose - self.center) / self.spread
        self.lines = lines = None if outcome.learner is None else learned_lines(sample, outcome)
        self.model = model = fit_outcome_model(
            outcome if lines is None else replace(outcome, as_written=True),
            sample.weights,
            standardized,
            clusters=sample.clusters,
            offset=None if lines is None else lines[:, 0] + lines[:, 1] * standardized,
        )
        self.residuals = model.enlarged_residuals(1)
        self.target = sample.weights * outcome.person_time / (sample.weights @ outcome.person_time)
        self.expected = smoother.totals(self.family.mean(model.eta))
        self.expected_gradient = np.zeros((len(smoother.mass), len(model.coef)))
        for rows in blocks(len(dose)):
            weights = smoother.weights[rows] * self.family.slope(model.eta[rows])
            block = np.multiply(model.basis[rows], weights[:, None], order="C")
            self.expected_gradient += cluster_totals(block, smoother.codes[rows], len(smoother.mass))
        self.share = 1.0 if in_full else self._share(quantile(dose, [0.05, 0.95], sample.weights))

        learner = f"a cross-fitted {type(outcome.learner.estimator).__name__}, " if outcome.learner else ""
        self.notes = (f"The outcome model has {learner}{model.description}.",)
        if not in_full:
            self.notes += (
                f"The curve takes {self.share:.0%} of the design's correction to that model, in line with the "
                "evidence that it is needed. Passing bandwidth= takes all of it.",
            )

    def at(self, doses: FloatArray) -> Estimates:
        self._check(doses)
        population = Population(self.model, self.target, (doses - self.center) / self.spread, self.lines)
        correction, table, gradient = self._correction(doses)
        # Taking a share s of the correction leaves s² of its variance as noise, and s(1 − s) as expected
        # squared bias. Together they are s.
        root = np.sqrt(self.share)
        values, gradient = population.level + self.share * correction, population.gradient + root * gradient
        estimates = self._estimates(values, root * table, gradient, population)
        if self.clusters is not None:
            # Unequal clusters count for fewer: with equal ones this is G − 1.
            count = effective_sample_size(np.bincount(self.clusters, self.target))
            estimates = replace(estimates, df=np.full(len(doses), max(round(count - 1, 6), 1.0)))
        covariance = estimates.covariance + gradient.T @ self.model.bias @ gradient
        # If the model is exact, doses differ by rounding alone, which must not pass for an effect.
        return replace(estimates, covariance=covariance + np.diag(1e-12 * np.diag(covariance) + 1e-24 * values**2))

    def _share(self, ends: FloatArray) -> float:
        estimates = self._estimates(*self._correction(np.linspace(ends[0], ends[1], 10)), None)
        squares, variance = estimates.values**2, np.diag(estimates.covariance)
        statistic = np.divide(squares, variance, out=np.zeros(len(squares)), where=variance > 0).mean()
        return float(1 - 2 / (2 + min(statistic, 1e9) ** 2))

    def _correction(self, doses: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        """The correction; its derivatives in the outcomes, as a smoother's table; and those in the model."""
        mean, line = self.smoother.tables(doses, self.bandwidth)
        observed, expected = self._level(self.observed, mean, line), self._level(self.expected, mean, line)
        gradient = -self.expected_gradient.T @ line / self.family.slope(expected)
        return observed - expected, line / self.family.slope(observed), gradient

    def _estimates(
        self, values: FloatArray, table: FloatArray, gradient: FloatArray, population: Population | None
    ) -> Estimates:
        """A row acts through the smoother, through the model's coefficients, and by being in the population."""
        model, counts = self.model, self.family.name != "gaussian"
        direction, floor = model.inverse_information @ gradient, np.zeros((len(values), len(values)))
        variance = per_time(self.family.slope(model.eta), model.problem.outcome)

        def influence() -> Iterator[tuple[slice, FloatArray]]:
            for rows in blocks(len(self.target)):
                block = self._row_weights(table, rows)
                block += (model.basis[rows] * model.weights[rows, None]) @ direction
                if counts:
                    floor[:] += (block.T * variance[rows]) @ block
                block *= self.residuals[rows, None]
                if population is not None:
                    own = population.influence(rows)
                    block += own
                    if counts:
                        floor[:] += own.T @ own
                yield rows, block

        estimates = from_influence(values, influence(), self.clusters)
        return at_least(estimates, floor) if counts else estimates
