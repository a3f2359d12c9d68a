"""Weighting on the propensity score."""

from dataclasses import dataclass

import numpy as np

from gpsvar.data.errors import InputError, check_flag, check_number, counted, listed
from gpsvar.data.notes import Note, Severity
from gpsvar.data.outcome import Outcome
from gpsvar.data.sample import Sample
from gpsvar.description.design import InverseProbabilityWeights
from gpsvar.design.arms import ScoreDesign
from gpsvar.design.balance.report import THRESHOLD
from gpsvar.design.entropy_balancing import tilt
from gpsvar.inference.influence import EntropyBalancing, WeightFactor
from gpsvar.numerics.arrays import BoolArray, FloatArray, to_array
from gpsvar.numerics.matrices import origins, rows_beyond
from gpsvar.numerics.moments import mean_and_sd, quantile
from gpsvar.numerics.partly_sparse import Block
from gpsvar.numerics.standardized import Centred
from gpsvar.stages import ArmWeighting, ScoreFit

# Under a right model of two arms, fewer than one sample in 500 has a weight of this many times its rows.
WILD = 1000
BOUND = 5
SEPARATED = 1e-6


@dataclass(eq=False, repr=False, kw_only=True)
class ScoreWeights(ScoreDesign):
    """Inverse probability weights, from a score's ``weight``."""

    stabilize: bool
    cap: float | None
    rebalance: bool

    def _weigh(self, fit: ScoreFit, notes: tuple[str, ...], ceilings: FloatArray | None = None) -> ArmWeighting:
        check_flag("stabilize", self.stabilize)
        check_flag("rebalance", self.rebalance)
        sample, target = fit.sample, self._target(fit)
        notes = (*self._check_support(fit, target), *notes)
        weights, free = self._estimand.weights(fit.chances, sample.treatment), np.ones(len(sample), dtype=bool)
        if not fit.learned and (wild := weights > WILD * len(fit.chain.sample)).any():
            weights, free = _tamed(weights, wild, sample.treatment), ~wild
            notes = (Note(_wild_note(sample, wild), Severity.WILD), *notes)
        _check_finite(weights)
        weights[fit.isolated & (weights < SEPARATED)] = 0  # its limit, of which a solver stops short
        if ceilings is not None:
            weights, free = np.minimum(weights, ceilings), np.zeros_like(free)
        if self.cap is not None:
            check_number("cap, a quantile of the weights,", self.cap, 0.5, 1, closed=True)
            other = ~self._estimand.is_focal(sample.treatment)
            limit = np.where(other, quantile(weights[other], self.cap, sample.weights[other]), np.inf)
            capped = weights > limit * (1 + 1e-12)
            notes = (
                f"The weights of {counted(capped.sum())} were capped at {limit.min():.4g}, the {self.cap:g} quantile.",
                *notes,
            )
            weights, free = np.minimum(weights, limit), free & ~capped
        weights *= sample.weights
        arms = sample.treatment.astype(np.intp)
        if not (np.bincount(arms, weights).all() and target.any()):
            raise InputError("The scores are 0 or 1 throughout an arm, which leaves it no weight. Calibrate them.")
        factors: list[WeightFactor] = [self._factor(fit, weights, None if free.all() else free)]
        if self.rebalance:
            factors += _rebalanced(sample, weights, target, self._stranded(fit, target))
            if not all(isinstance(factor, EntropyBalancing) for factor in factors[1:]):
                notes = (
                    Note("No weights balance the covariates exactly, so these only come close.", Severity.IMBALANCE),
                    *notes,
                )
        if self.stabilize:
            factors.append(WeightFactor(np.bincount(arms, sample.weights)[arms] / sample.weights.sum()))
        return ArmWeighting(sample, tuple(factors), target, notes, fit, self._estimand.focal)

    def _weighting_for(self, outcome: Outcome) -> ArmWeighting:
        """In a searched model's correction, no row carries over log n/(5√n) of its arm, where n is twice its rows.

        For the ATE and equal arms, that is Gruber and others' (2022) bound on the chances, 5/(√n·log n).
        The scores are held fixed: they have nothing to explain in such a model's residuals, and many would seem to.
        """
        design, estimand = self._weighting, self._estimand
        if not outcome.searched or estimand.follows_chances:
            return design
        sample, arms = design.sample, design.sample.treatment.astype(np.intp)
        rows = np.bincount(arms)
        most = np.maximum(np.sqrt(2 * rows) * np.log(2 * rows) / (2 * BOUND), 2)  # times the arm's mean weight
        ceilings = (most * design.target.sum() / np.bincount(arms, sample.weights))[arms]
        return self._weigh(design.fit, (), ceilings)

    @property
    def _doubly_robust(self) -> bool:
        """The scores define the ATO's population, so there they must be right."""
        return not self._estimand.follows_chances

    def _describe_method(self, used: ArmWeighting) -> InverseProbabilityWeights:
        design, sample = self._weighting, self._weighting.sample
        plain = self._estimand.weights(design.fit.chances, sample.treatment) * sample.weights
        weights = design.factors[0].values  # zero, and not capped, in a row with no counterpart
        capped = int(np.sum((weights > 0) & (weights < plain * (1 - 1e-9))))
        balanced_arms = sum(isinstance(factor, EntropyBalancing) for factor in used.factors)
        return InverseProbabilityWeights(self.stabilize, self.cap, capped, self.rebalance, balanced_arms)

    @property
    def _name(self) -> str:
        focal = "" if self.focal is None else f", in the {self.focal} arm"
        return f"{'rebalanced ' if self.rebalance else ''}{self.estimand} weights{focal}"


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
    if not x.shape[1]:
        return note
    mean, sd = mean_and_sd(x, sample.weights)
    furthest = (np.abs(to_array(x[wild]) - mean) / sd).max(axis=0).argmax()
    return f"{note} Check {sample.covariates.names[furthest]!r}, which lies furthest out there."


def _unlike(x: Block, own: BoolArray) -> BoolArray:
    """The rows beyond an arm's range of some covariate."""
    return rows_beyond(x, x[own].min(axis=0), x[own].max(axis=0))


def _rebalanced(sample: Sample, weights: FloatArray, target: FloatArray, stranded: BoolArray) -> list[WeightFactor]:
    """For each arm, a factor that tilts it to the target's covariate means. One that falls short is held fixed."""
    x = sample.covariates.values
    spread = mean_and_sd(x, sample.weights)[1]
    factors = []
    for arm, name in sorted(sample.levels.items()):
        # No weights give an arm a level that it never has, so it is tilted to the rest of the target.
        own = sample.treatment == arm
        shares = target * ~(stranded & (_unlike(x, own) if sample.several_arms else ~own))
        shares /= shares.sum()
        columns = Centred(x, origins(x, means := shares @ x), spread)
        means = (means - columns.center) / spread
        for ridge in (1e-10, 1 / len(x)):  # the second is for when there is no exact solution
            tilted, maximum = tilt(columns, weights * (sample.treatment == arm), ridge, means)
            left = ridge * np.abs(maximum.coef)  # each covariate's imbalance
            if exact := maximum.converged and left.max(initial=0) < 1e-8:
                break
        if left.max(initial=0) > THRESHOLD:
            raise InputError(
                f"No weights give the {name} arm the target population's mean of "
                f"{sample.covariates.names[left.argmax()]!r} along with the others: the arms overlap too little. "
                "Choose another estimand or a score_range, or leave out rebalance=True."
            )
        values = np.divide(tilted, weights, out=np.ones(len(x)), where=(sample.treatment == arm) & (weights > 0))
        stage = columns, means, maximum.inverse, tilted / tilted.sum(), shares
        factors.append(EntropyBalancing(values, *stage) if exact else WeightFactor(values))
    return factors
