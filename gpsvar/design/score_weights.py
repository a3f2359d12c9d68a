"""Weighting on the propensity score."""

from dataclasses import dataclass

import numpy as np

from gpsvar.data.errors import InputError, check_flag, check_number, counted, listed
from gpsvar.data.records import ArmWeighting, Sample, ScoreFit
from gpsvar.design.balance import THRESHOLD
from gpsvar.design.score_design import ScoreDesign
from gpsvar.inference.influence import Dependence, Tilt
from gpsvar.numerics.arrays import BoolArray, FloatArray
from gpsvar.numerics.entropy import tilt
from gpsvar.numerics.linalg import Centred
from gpsvar.numerics.moments import mean_and_sd, quantile

# Under a right model of two arms, fewer than one sample in 500 has a weight of this many times its rows.
WILD = 1000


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
        notes = (*self._check_support(fit, target), *notes)
        weights, slope = self._estimand.weights(fit.chances, sample.treatment), self._weight_slope(fit)
        if not fit.learned and (wild := weights > WILD * len(fit.chain.rows)).any():
            weights, slope = _tamed(weights, wild, sample.treatment), slope * ~wild
            notes = (_wild_note(sample, wild), *notes)
        _check_finite(weights)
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
            weights, tilts = _rebalanced(sample, weights, target, self._stranded(fit, target))
            notes = notes if tilts else ("No weights balance the covariates exactly, so these only come close.", *notes)
        if self.stabilize:
            share = np.average(sample.treatment, weights=sample.weights)
            weights *= np.where(sample.treatment == 1, share, 1 - share)
        target_slope = self._estimand.tilt_slope(fit.chances)[:, 0] if self._estimand.follows_chances else None
        return ArmWeighting(sample, weights, notes, fit, target, Dependence(slope, target_slope, tilts))

    @property
    def _name(self) -> str:
        return f"{'rebalanced ' if self.rebalance else ''}{self.estimand} weights"


def _check_finite(weights: FloatArray) -> None:
    if infinite := np.count_nonzero(np.isinf(weights)):
        raise InputError(
            f"The weight is infinite in {counted(infinite)}, whose score of 0 or 1 rules out the treatment that "
            "they got. Calibrate the scores first, or pass score_range=(0.01, 0.99)."
        )


def _tamed(weights: FloatArray, wild: BoolArray, arms: FloatArray) -> FloatArray:
    """The weights, with each wild one replaced by the largest of the others in its arm."""
    tamed = weights.copy()
    for arm in np.unique(arms[wild]):
        others = weights[(arms == arm) & ~wild]
        tamed[(arms == arm) & wild] = others.max() if others.size else 1
    return tamed


def _wild_note(sample: Sample, wild: BoolArray) -> str:
    note = (
        f"The model all but rules out the treatment of {counted(wild.sum())} ({listed(sample.index[wild])}). Such a "
        "weight would outweigh all others, so it was capped at the next largest in its arm."
    )
    x = sample.covariates.values
    if not x.size:
        return note
    mean, sd = mean_and_sd(x, sample.weights)
    furthest = (np.abs(x[wild] - mean) / sd).max(axis=0).argmax()
    return f"{note} Check {sample.covariates.names[furthest]!r}, which lies furthest out there."


def _rebalanced(
    sample: Sample, weights: FloatArray, target: FloatArray, stranded: BoolArray
) -> tuple[FloatArray, tuple[Tilt, ...] | None]:
    """Each arm's weights tilted to the target's covariate means, and if they reach them, the stages for that."""
    x = sample.covariates.values
    spread = mean_and_sd(x, sample.weights)[1]
    total, tilts = np.zeros(len(x)), []
    for arm, name in enumerate(("controls", "treated")):
        # No weights give an arm a level that it never has, so it is tilted to the rest of the target.
        shares = target * ~(stranded & (sample.treatment != arm))
        shares /= shares.sum()
        columns = Centred(x, shares @ x, spread)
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
