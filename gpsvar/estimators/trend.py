"""One slope of the outcome in the dose, by g-estimation (Robins, Mark and Newey 1992).

With u the dose less its mean given the covariates, and m the outcome model at that mean dose, the slope β solves

    Σ w·u·(y − β·u − m) = 0          for a difference, and
    Σ w·u·(y·exp(−β·u) − m) = 0      for the log of a ratio (Dukes and Vansteelandt 2018).

The weights w are those of the target population. If the slope is constant, β is consistent when either the mean dose
or the outcome model is right. In the code the first u of each equation is the `instrument`, and the second the
`distance`. With written terms they are the same: see `DoseRegression`.
"""

from dataclasses import replace

import numpy as np

from gpsvar.data.errors import InputError
from gpsvar.data.outcome import Outcome
from gpsvar.estimators.dose_response import check_outcome_and_dose_vary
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
    check_outcome_and_dose_vary(design, outcome)
    model = None if outcome.covariates is None else dose_model(design, outcome, straight=True)
    return Slope(design, outcome, model)


class Slope:
    """The g-estimator. Of the design it takes the target population and the GPS's mean, and not the weights."""

    def __init__(self, design: DoseWeighting, outcome: Outcome, model: OutcomeModel | None) -> None:
        self.design, self.outcome, self.model = design.population, outcome, model
        self.weights = outcome.weighted(self.design.weights)  # w
        self.dose = DoseRegression(design, outcome, self.weights)  # u
        self.baseline = self._at_mean_dose()  # m

    def difference(self) -> Linearized:
        """β = Σ w·u·(y − m) / Σ w·u²."""
        weighted = self.weights * self.dose.instrument
        excess = self.outcome.values - self.baseline
        derivative = weighted @ self.dose.distance
        slope = weighted @ excess / derivative

        solved = self._linearized(slope, excess - slope * self.dose.distance, np.ones(len(excess)), derivative)
        if self.outcome.family is GAUSSIAN:
            return solved
        return replace(solved, skew=self._skew(solved, weighted / derivative))

    def log_ratio(self) -> Linearized | None:
        """The root of Σ w·u·y·exp(−β·u) = Σ w·u·m, or None if there is none."""
        weighted = self.weights * self.dose.instrument
        y, distance = self.outcome.values, self.dose.distance
        slope = _exponential_root(weighted * y, distance, weighted @ self.baseline)
        if slope is None:
            return None

        blip_down = _exp(-slope * distance)
        derivative = weighted @ (y * blip_down * distance)
        return self._linearized(slope, y * blip_down - self.baseline, blip_down, derivative) if derivative > 0 else None

    def estimates(self, per: float) -> dict[str, Estimates]:
        """For `per` units of dose: the "difference", and for a risk or rate the log of the "ratio", or else NaN."""
        found = {"difference": self._per(self.difference(), per)}
        if self.outcome.family is not GAUSSIAN:
            found["ratio"] = self._per(self.log_ratio(), per)
        return found

    @property
    def residuals(self) -> FloatArray:
        """What neither the line in the dose nor the covariates explain."""
        slope = self.difference().values[0]
        return self.dose.partial_out(self.outcome.values - self.baseline - slope * self.dose.distance)

    def _mean_doses(self, rows: slice) -> FloatArray:
        return self.dose.expected[rows, None]

    def _at_mean_dose(self) -> FloatArray:
        n = len(self.weights)
        if self.model is None:
            return np.zeros(n)
        return np.concatenate([self.model.predict(self._mean_doses(rows), rows)[:, 0] for rows in blocks(n)])

    # Standard errors

    def _per(self, solved: Linearized | None, per: float) -> Estimates:
        sample = self.design.sample
        if solved is None:
            totals = None if sample.clusters is None else np.zeros((1, 1))
            return Estimates(np.full(1, np.nan), np.full((1, 1), np.nan), np.zeros((1, 1)), totals)

        unit = solved.estimates(sampling_of(sample), self.outcome)
        totals = None if unit.totals is None else per * unit.totals
        return replace(
            unit, values=per * unit.values, covariance=per**2 * unit.covariance, totals=totals, skew=per * unit.skew
        )

    def _linearized(self, slope: float, residuals: FloatArray, blip_down: FloatArray, derivative: float) -> Linearized:
        """The root of Σ w·u·residuals = 0, with each row's influence on it.

        `blip_down` multiplies y in the residuals, and `derivative` is how fast the sum falls with the slope.
        """
        design, outcome, dose = self.design, self.outcome, self.dose
        rows = design.sample.rows

        # Through the row's own term. The residuals' regression on the covariates carries the fit of the mean dose.
        unexplained = dose.partial_out(residuals)
        scores = self.weights * unexplained
        if outcome.small_sample:
            scores = sampling_of(design.sample).left_out(dose.x, dose.inverse, self.weights, scores)
        by_weight = (scores * dose.instrument / derivative)[:, None]
        direct, through_weights = design.backward(WeightDerivatives(by_weight, None))

        # Through the outcome model
        by_residual = (self.weights * dose.instrument / derivative)[:, None]
        fits = []
        if self.model is not None:
            fits = self.model.backward(self._mean_doses, -by_residual, np.zeros_like(by_residual))
        through_model = [OnRows(rows, stored(fit.loadings) * fit.residuals[:, None]) for fit in fits]

        # Through the fits that made any pseudo-outcomes
        by_outcome = by_residual * blip_down[:, None]
        by_outcome_in_all = sum((stored(fit.loadings) for fit in fits), by_outcome)
        earlier_fits = [stage.backward(by_outcome_in_all) for stage in outcome.stages]
        through_outcomes = [OnRows(rows, fit.influence) for fit in earlier_fits]

        terms = [OnRows(rows, direct.by_weight), *through_weights, *through_model, *through_outcomes]
        sd, dispersion, kurtosis = self._outcome_spread(unexplained)
        return Linearized(
            values=np.array([slope]),
            influence=stored(total_over(design.sample, terms)),
            loadings=by_outcome * sd[:, None],  # u is orthogonal to the covariates, so the model adds little to these
            dispersion=np.full(1, dispersion),
            bias=np.zeros((1, 1)) + sum(fit.bias for fit in fits) + sum(fit.bias for fit in earlier_fits),
            left_out=np.ones(1, dtype=bool),
            kurtosis=kurtosis,
            long_tailed=True,
        )

    def _outcome_spread(self, residuals: FloatArray) -> tuple[FloatArray, float, float]:
        """Each outcome's standard deviation, with the `dispersion` and the `kurtosis` of a `Linearized`."""
        outcome, n = self.outcome, len(residuals)
        if outcome.family is not GAUSSIAN:
            means = np.full(n, self._mean_outcome) if self.model is None else self.model.fitted
            return np.sqrt(outcome.family.variance(means).clip(0) / outcome.person_time), 0.0, 0

        if outcome.small_sample:
            tails = long_tails(residuals, [self.design.sample.treatment, outcome.values - residuals], self.weights)
            if tails is not None:
                return tails.sd, 1.0, tails.kurtosis
        return np.ones(n), 0.0, 0

    def _skew(self, solved: Linearized, by_outcome: FloatArray) -> float:
        """How fast the variance of a difference in risks or rates grows with the slope, by the larger of two measures.

        A steeper slope puts more events at the far doses, whose outcomes move it most. And effects that vary may have
        a long tail. Its third moment counts double, as the samples that fall short missed the most of it.
        """
        outcome = self.outcome
        growth = outcome.event_size * (1 - 2 * self._mean_outcome / outcome.family.highest)  # of variance with mean
        by_events = growth * (by_outcome**2 / outcome.person_time) @ self.dose.distance

        influence = stored(solved.influence)[:, 0]
        by_tail = 2 * influence**2 @ influence / (influence @ influence or 1)
        return float(max(by_events, by_tail, key=abs))

    @property
    def _mean_outcome(self) -> float:
        return np.average(self.outcome.values, weights=self.weights)


class DoseRegression:
    """The dose's weighted regression on the covariates and the GPS's mean.

    Refitting that mean makes it the one of the target population, and of its person-time.

    Attributes
    ----------
    residuals : array
    mean, distance : array
        The fitted dose, and the dose less it. For a searched outcome model the mean is kept within the doses seen,
        beyond which a spline says nothing.
    instrument : array
        The residuals. For a searched model each is from a fit without its own row, as least squares would count the
        rows of a small level for less.
    """

    def __init__(self, design: DoseWeighting, outcome: Outcome, weights: FloatArray) -> None:
        sample, dose = design.sample, design.sample.treatment
        written = [outcome.covariates.values] if outcome.covariates and not outcome.searched else []
        columns = [np.ones(len(dose)), design.fit.expected, sample.covariates.values, *written]

        # The dose leads the columns, as the slope's errors need each row's leverage in a regression on them all.
        self.weights = weights
        self.x = Standardized(side_by_side(dose, *columns))
        information = gram(self.x, weights)
        self.inverse = inverse(information)
        self._inverse_without_dose = inverse(information[1:, 1:])

        self.residuals = self.partial_out(dose - dose.mean())
        if weights @ self.residuals**2 <= 1e-10 * information[0, 0] * self.x.scale[0] ** 2:
            raise InputError(
                f"A trend needs {sample.name!r} to vary among rows with the same covariates, and here it does not. "
                "Use fewer covariates, or merge subgroups."
            )

        self.expected, self.instrument = dose - self.residuals, self.residuals
        if outcome.settings.leaves_out_own_dose:
            self.expected = self.expected.clip(dose.min(), dose.max())
            self.instrument = self._leave_one_out_residuals()
        self.distance = dose - self.expected

    def partial_out(self, values: FloatArray) -> FloatArray:
        """The residuals of a regression on all the columns but the dose."""
        coef = self._inverse_without_dose @ cross(self.x, self.weights * values)[1:]
        return values - product(self.x, np.r_[0, coef])

    def _leave_one_out_residuals(self) -> FloatArray:
        of_dose = self.residuals**2 / (self.weights @ self.residuals**2)
        leverage = (leverages(self.x, self.inverse) - of_dose) * self.weights
        return self.partial_out(self.residuals * inflation(leverage))


def _exponential_root(terms: FloatArray, distance: FloatArray, total: float) -> float | None:
    """The β at which Σ terms·exp(−β·distance) = total. None if the events all lie on one side of the mean dose."""
    if not (terms > 0).any() or not (terms < 0).any():
        return None
    unit = np.std(distance)
    events = np.flatnonzero(terms)
    terms, distance = terms[events], distance[events] / unit

    def objective(coef: FloatArray) -> tuple[float, FloatArray, FloatArray]:
        """Minus the squared equation, with Gauss and Newton's curvature."""
        blipped = terms * _exp(-coef[0] * distance)
        gap, derivative = blipped.sum() - total, blipped @ distance
        return -(gap**2) / 2, np.array([gap * derivative]), np.array([[derivative**2]])

    root = maximize(objective, np.zeros(1), tolerance=1e-20 * np.abs(terms).sum() ** 2)
    return root.coef[0] / unit if root.converged else None


def _exp(x: FloatArray) -> FloatArray:
    """Short of overflow."""
    return np.exp(np.minimum(x, 100))
