"""Weighting on the propensity score."""

from dataclasses import dataclass

import numpy as np

from gpsvar.data.errors import InputError, check_flag, check_number, counted
from gpsvar.data.records import ArmWeighting, Sample, ScoreFit
from gpsvar.design.balance import THRESHOLD
from gpsvar.design.score_design import ScoreDesign
from gpsvar.inference.influence import Dependence, Tilt
from gpsvar.numerics.arrays import FloatArray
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
        weights, slope = self._inverse_probability(fit), self._weight_slope(fit)
        if self.cap is not None:
            check_number("cap, a quantile of the weights,", self.cap, 0.5, 1, closed=True)
            free = ~self._estimand.is_focal(sample.treatment)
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
        target_slope = self._estimand.tilt_slope(fit.chances)[:, 0] if self._estimand.follows_chances else None
        return ArmWeighting(sample, weights, notes, fit, target, Dependence(slope, target_slope, tilts))

    def _inverse_probability(self, fit: ScoreFit) -> FloatArray:
        weights = self._estimand.weights(fit.chances, fit.sample.treatment)
        if infinite := np.count_nonzero(np.isinf(weights)):
            raise InputError(
                f"The weight is infinite in {counted(infinite)}, whose score of 0 or 1 rules out the treatment that "
                "they got. Calibrate the scores first, or pass score_range=(0.01, 0.99)."
            )
        return weights

    @property
    def _name(self) -> str:
        return f"{'rebalanced ' if self.rebalance else ''}{self.estimand} weights"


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
