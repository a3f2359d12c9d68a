"""One slope of the outcome in the dose, by g-estimation (Robins, Mark and Newey 1992).

With u the dose less its mean given the covariates, and m the outcome model at that mean dose, the slope β solves

    Σ u·(y − β·u − m) = 0 for a difference,  and  Σ u·(y·exp(−β·u) − m) = 0 for the log of a ratio.

It is consistent if either the mean dose or the outcome model is right.
"""

from dataclasses import replace

import numpy as np

from gpsvar.data.errors import InputError
from gpsvar.data.outcome import Outcome
from gpsvar.estimators.dose_response import check_data
from gpsvar.inference.estimates import Estimates
from gpsvar.inference.influence import Linearized, OnRows, WeightDerivatives, total_over
from gpsvar.inference.sampling import inflation, sampling_of
from gpsvar.inference.small_samples import long_tails
from gpsvar.numerics.arrays import FloatArray, blocks, stored
from gpsvar.numerics.families import GAUSSIAN
from gpsvar.numerics.linalg import cross, gram, inverse, leverages, product
from gpsvar.numerics.matrices import side_by_side
from gpsvar.numerics.newton import maximize
from gpsvar.numerics.standardized import Standardized
from gpsvar.outcome.choice import dose_model
from gpsvar.outcome.model import OutcomeModel
from gpsvar.stages import DoseWeighting


def fit_slope(design: DoseWeighting, outcome: Outcome) -> Slope:
    check_data(design.sample, outcome, design.weights * outcome.observed)
    return Slope(design, outcome, None if outcome.covariates is None else dose_model(design, outcome, straight=True))


class Slope:
    """Of the design it takes the target population and the GPS's mean, and not the weights."""

    def __init__(self, design: DoseWeighting, outcome: Outcome, model: OutcomeModel | None) -> None:
        self.design, self.outcome, self.model = design.population, outcome, model
        sample, n = design.sample, len(design.sample)
        self.weights = self.design.weights * outcome.person_time * outcome.observed
        # The GPS's mean is refitted, which makes it that of the target population and of its person-time.
        written = [outcome.covariates.values] if outcome.covariates and not outcome.searched else []
        columns = sample.treatment, np.ones(n), design.fit.expected, sample.covariates.values, *written
        self.x = Standardized(side_by_side(*columns))
        information = gram(self.x, self.weights)
        self.inverse, self._others = inverse(information), inverse(information[1:, 1:])
        self.deviation = self._less_fit(sample.treatment - sample.treatment.mean())
        if self.weights @ self.deviation**2 <= 1e-10 * information[0, 0] * self.x.scale[0] ** 2:
            raise InputError(
                f"A trend needs {sample.name!r} to vary among rows with the same covariates, and here it does not. "
                "Use fewer covariates, or merge subgroups."
            )
        self.centre = sample.treatment - self.deviation
        if outcome.searched:  # a spline says nothing beyond the doses seen
            self.centre = self.centre.clip(sample.treatment.min(), sample.treatment.max())
        self.distance = sample.treatment - self.centre
        self.instrument = self._left_out() if outcome.searched else self.deviation
        self.base = np.zeros(n)
        if model is not None:
            self.base = np.concatenate([model.predict(self._centres(rows), rows)[:, 0] for rows in blocks(n)])

    def estimates(self, per: float) -> dict[str, Estimates]:
        """For `per` units of dose: the "difference", and for a risk or rate the log of the "ratio", or else NaN."""
        found = {"difference": self._scaled(self.difference(), per)}
        if self.outcome.family is not GAUSSIAN:
            found["ratio"] = self._scaled(self.log_ratio(), per)
        return found

    def _scaled(self, solved: Linearized | None, per: float) -> Estimates:
        sample = self.design.sample
        if solved is None:
            totals = None if sample.clusters is None else np.zeros((1, 1))
            return Estimates(np.full(1, np.nan), np.full((1, 1), np.nan), np.zeros((1, 1)), totals)
        unit = solved.estimates(sampling_of(sample), self.outcome)
        totals = None if unit.totals is None else per * unit.totals
        return replace(
            unit, values=per * unit.values, covariance=per**2 * unit.covariance, totals=totals, skew=per * unit.skew
        )

    def difference(self) -> Linearized:
        weights, gains = self.weights * self.instrument, self.outcome.values - self.base
        slope = weights @ gains / (scale := weights @ self.distance)
        solved = self._linearized(slope, gains - slope * self.distance, np.ones(len(gains)), scale)
        return solved if self.outcome.family is GAUSSIAN else replace(solved, skew=self._skew(solved, weights / scale))

    @property
    def residuals(self) -> FloatArray:
        """What neither the line in the dose nor the covariates explain."""
        return self._less_fit(self.outcome.values - self.base - self.difference().values[0] * self.distance)

    def log_ratio(self) -> Linearized | None:
        """None if the events all lie on one side of the mean dose, where there is no finite ratio."""
        weights, y, unit = self.weights * self.instrument, self.outcome.values, np.std(self.distance)
        rows = np.flatnonzero(weights * y)
        events, distance, total = (weights * y)[rows], self.distance[rows] / unit, weights @ self.base

        def objective(coef: FloatArray) -> tuple[float, FloatArray, FloatArray]:
            """Minus the squared equation, with Gauss and Newton's curvature."""
            terms = events * np.exp(np.minimum(-coef[0] * distance, 100))
            gap, slope = terms.sum() - total, terms @ distance
            return -(gap**2) / 2, np.array([gap * slope]), np.array([[slope**2]])

        if not (events > 0).any() or not (events < 0).any():
            return None
        root = maximize(objective, np.zeros(1), tolerance=1e-20 * np.abs(events).sum() ** 2)
        factors = np.exp(np.minimum(-root.coef[0] / unit * self.distance, 100))
        scale = weights @ (y * factors * self.distance)
        if not (root.converged and scale > 0):
            return None
        return self._linearized(root.coef[0] / unit, y * factors - self.base, factors, scale)

    def _skew(self, solved: Linearized, pull: FloatArray) -> float:
        """How fast the variance of a difference in risks or rates grows with the slope, by the larger of two measures.

        A steeper slope puts more events at the far doses, which `pull` most. And effects that vary may have a long
        tail. Its third moment counts double, as the samples that fall short are those that missed the most of it.
        """
        outcome, influence = self.outcome, stored(solved.influence)[:, 0]
        mean = np.average(outcome.values, weights=self.weights)
        growth = outcome.event_size * (1 - 2 * mean / outcome.family.highest)  # of an outcome's variance, with its mean
        by_events = growth * (pull**2 / outcome.person_time) @ self.distance
        by_tail = 2 * influence**2 @ influence / (influence @ influence or 1)
        return float(max(by_events, by_tail, key=abs))

    def _left_out(self) -> FloatArray:
        """Deviations from fits without their own row. Else a row of a small level would count for less."""
        own = leverages(self.x, self.inverse)
        own -= self.deviation**2 / (self.weights @ self.deviation**2)  # the dose's part in the leverage
        return self._less_fit(self.deviation * inflation(own * self.weights))

    def _centres(self, rows: slice) -> FloatArray:
        return self.centre[rows, None]

    def _less_fit(self, values: FloatArray) -> FloatArray:
        """The residuals of a regression on all the columns but the dose."""
        return values - product(self.x, np.r_[0, self._others @ cross(self.x, self.weights * values)[1:]])

    def _linearized(self, value: float, residuals: FloatArray, factors: FloatArray, scale: float) -> Linearized:
        """The residuals' own regression on the covariates carries the fit of the mean dose."""
        design, outcome, model, rows = self.design, self.outcome, self.model, self.design.sample.rows
        unexplained = self._less_fit(residuals)
        scores = self.weights * unexplained
        if outcome.small_sample:
            scores = sampling_of(design.sample).left_out(self.x, self.inverse, self.weights, scores)
        pull = (self.weights * self.instrument / scale)[:, None]
        direct, through = design.backward(WeightDerivatives((scores * self.instrument / scale)[:, None], None))
        feedback = [] if model is None else model.backward(self._centres, -pull, np.zeros_like(pull))
        fits = [OnRows(rows, stored(fit.loadings) * fit.residuals[:, None]) for fit in feedback]
        by_value = sum((stored(fit.loadings) for fit in feedback), pull * factors[:, None])
        earlier_fits = [stage.backward(by_value) for stage in outcome.stages]
        fits += [OnRows(rows, fit.influence) for fit in earlier_fits]

        loadings, tails = pull * factors[:, None], None
        if outcome.family is not GAUSSIAN:
            mean = np.average(outcome.values, weights=self.weights)
            variance = outcome.family.variance(np.full(len(rows), mean) if model is None else model.fitted).clip(0)
            loadings *= np.sqrt(variance / outcome.person_time)[:, None]
        elif outcome.small_sample:
            tails = long_tails(unexplained, [design.sample.treatment, outcome.values - unexplained], self.weights)
        return Linearized(
            np.array([value]),
            stored(total_over(design.sample, [OnRows(rows, direct.by_weight), *through, *fits])),
            loadings if tails is None else loadings * tails.sd[:, None],
            np.full(1, float(tails is not None)),
            np.zeros((1, 1)) + sum(fit.bias for fit in feedback) + sum(fit.bias for fit in earlier_fits),
            np.ones(1, dtype=bool),
            0 if tails is None else tails.kurtosis,
            long_tailed=True,
        )
