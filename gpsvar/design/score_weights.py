"""Weighting on the propensity score."""

from dataclasses import dataclass

import numpy as np

from gpsvar.data.errors import InputError, check_flag, check_number, counted
from gpsvar.data.records import ArmWeighting, Sample, ScoreFit
from gpsvar.design.balance import THRESHOLD
from gpsvar.design.score_design import ScoreDesign
from gpsvar.inference.influence import Dependence, Tilt
from gpsvar.numerics.arrays import BoolArray, FloatArray
from gpsvar.numerics.entropy import tilt
from gpsvar.numerics.linalg import Centred
from gpsvar.numerics.moments import mean_and_sd, quantile


@dataclass(eq=False, repr=False, kw_only=True)
class ScoreWeights(ScoreDesign):
    """Inverse probability weights, from a score's ``weight``."""

    stabilize: bool
    cap: float | None
    rebalance: bool

    def _weigh(self, fit: ScoreFit, notes: tuple[str, ...]) -> ArmWeighting:
        check_flag("stabilize", self.stabilize)
        check_flag("rebalance", self.rebalance)
        sample, target = fit.sample, self._target(fit)
        self._check_support(fit, target)
        weights, slope = self._inverse_probability(fit), weight_slope(fit, self.estimand)
        if self.cap is not None:
            check_number("cap, a quantile of the weights,", self.cap, 0.5, 1, closed=True)
            free = ~self._focal(fit)
            limit = np.where(free, quantile(weights[free], self.cap, sample.weights[free]), np.inf)
            capped = weights > limit * (1 + 1e-12)
            notes = (
                f"The weights of {counted(capped.sum())} were capped at {limit.min():.4g}, the {self.cap:g} quantile.",
                *notes,
            )
            weights, slope = np.minimum(weights, limit), slope * ~capped
        weights *= sample.weights
        if not (weights @ sample.treatment > 0 and weights @ (1 - sample.treatment) > 0 and target.any()):
            raise InputError("The scores are 0 or 1 throughout an arm, which leaves it no weight. Calibrate them.")
        tilts = None
        if self.rebalance:
            weights, tilts = _rebalanced(sample, weights, target)
            notes = notes if tilts else ("No weights balance the covariates exactly, so these only come close.", *notes)
        if self.stabilize:
            share = np.average(sample.treatment, weights=sample.weights)
            weights *= np.where(sample.treatment == 1, share, 1 - share)
        dependence = Dependence(slope, 1 - 2 * fit.scores if self.estimand == "ATO" else None, tilts)
        return ArmWeighting(sample, weights, notes, fit, target, dependence)

    def _focal(self, fit: ScoreFit) -> BoolArray:
        """The rows that are the target population themselves, whose weight is 1."""
        return fit.sample.treatment == {"ATT": 1, "ATC": 0}.get(self.estimand, -1)

    def _inverse_probability(self, fit: ScoreFit) -> FloatArray:
        """h/e for the treated and h/(1 − e) for controls, with what cancels cancelled."""
        treated = fit.sample.treatment
        own = np.where(treated == 1, fit.scores, 1 - fit.scores)
        if self.estimand == "ATO":
            return np.where(treated == 1, 1 - fit.scores, fit.scores)
        focal = self._focal(fit)
        own[focal] = 1
        if infinite := np.count_nonzero(own < 1e-100):
            raise InputError(
                f"The weight is infinite in {counted(infinite)}, whose score of 0 or 1 rules out the treatment that "
                "they got. Calibrate the scores first, or pass score_range=(0.01, 0.99)."
            )
        if self.estimand == "ATE":
            return 1 / own
        return np.where(focal, 1, fit.scores if self.estimand == "ATT" else 1 - fit.scores) / own

    @property
    def _name(self) -> str:
        return f"{'rebalanced ' if self.rebalance else ''}{self.estimand} weights"


def weight_slope(fit: ScoreFit, estimand: str) -> FloatArray:
    """The derivative of the log of each inverse probability weight in the logit of its score."""
    # That of log h is k − m·e, and that of minus the log of the chance of the row's own arm is e − A.
    k, m = {"ATE": (0, 0), "ATT": (1, 1), "ATC": (0, 1), "ATO": (1, 2)}[estimand]
    return k + (1 - m) * fit.scores - fit.sample.treatment


def _rebalanced(sample: Sample, weights: FloatArray, target: FloatArray) -> tuple[FloatArray, tuple[Tilt, ...] | None]:
    """Each arm's weights tilted to the target's covariate means, and if they reach them, the stages for that."""
    x, shares = sample.covariates.values, target / target.sum()
    columns = Centred(x, shares @ x, mean_and_sd(x, sample.weights)[1])
    total, tilts = np.zeros(len(x)), []
    for arm, name in enumerate(("controls", "treated")):
        for ridge in (1e-10, 1 / len(x)):  # the second is for when there is no exact solution
            tilted, maximum = tilt(columns, weights * (sample.treatment == arm), ridge)
            left = ridge * np.abs(maximum.coef)  # each covariate's imbalance
            if maximum.converged and left.max(initial=0) < 1e-8:
                tilts.append(Tilt(columns, maximum.information, tilted / tilted.sum(), shares))
                break
        if left.max(initial=0) > THRESHOLD:
            raise InputError(
                f"No weights give the {name} the target population's mean of "
                f"{sample.covariates.names[left.argmax()]!r} along with the others: the arms overlap too little. "
                "Choose another estimand or a score_range, or leave out rebalance=True."
            )
        total += tilted
    return total, tuple(tilts) if len(tilts) == 2 else None
