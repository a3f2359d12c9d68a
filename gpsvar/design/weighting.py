"""Inverse probability weights for arms.

A row in arm a has the weight h(x) / eₐ(x), where eₐ is its chance of that arm and h defines the target population
(Li, Morgan and Zaslavsky 2018): 1 for the ATE, the chance of the focal arm for the ATT and ATC, and 1/Σ(1/eₖ) for the
ATO. The weights may then be capped, rebalanced and stabilized, in that order.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gpsvar.data.errors import InputError, check_flag, check_number, counted, listed
from gpsvar.data.notes import Note, Severity
from gpsvar.data.outcome import Outcome
from gpsvar.data.sample import Sample
from gpsvar.description.design import InverseProbabilityWeights
from gpsvar.design.arms import ArmPopulation, ScoreDesign
from gpsvar.design.design import Adjustment
from gpsvar.design.entropy_balancing import balance_arms
from gpsvar.inference.influence import EntropyBalancing, WeightFactor, gruber_bound
from gpsvar.numerics.arrays import BoolArray, FloatArray, to_array
from gpsvar.numerics.moments import mean_and_sd, quantile
from gpsvar.stages import ArmWeighting

# Under a right model of two arms, fewer than one sample in 500 has a weight of this many times its rows, by Markov's
# inequality: the weights' mean is 2.
WILD = 1000
SEPARATED = 1e-6  # a separated row's weight tends to zero, and a solver stops short of that


@dataclass(eq=False, repr=False, kw_only=True)
class ScoreWeights(ScoreDesign):
    """Inverse probability weights, from a score's ``weight``."""

    stabilize: bool
    cap: float | None
    rebalance: bool

    def adjust(self, population: ArmPopulation) -> InverseWeighting:
        """Weight each row by the target's tilt over its chance of its own arm."""
        check_flag("stabilize", self.stabilize)
        check_flag("rebalance", self.rebalance)
        if self.cap is not None:
            check_number("cap, a quantile of the weights,", self.cap, 0.5, 1, closed=True)
        population.check_support()

        inverse = population.estimand.weights(population.fit.chances, population.sample.treatment)
        tamed = _tamed(population, inverse)
        weights = _capped(population, tamed, self.cap)
        weighting = _weighting(population, weights, rebalance=self.rebalance, stabilize=self.stabilize)

        # A weight of zero is that of a row with no counterpart, and was not capped.
        lowered = weights.values[~weights.free]
        capped_rows = int(np.sum((lowered > 0) & (lowered < inverse[~weights.free] * (1 - 1e-9))))
        method = InverseProbabilityWeights(
            self.stabilize, self.cap, capped_rows, self.rebalance, _balanced_arms(weighting.factors)
        )
        focal = "" if self.focal is None else f", in the {self.focal} arm"
        return InverseWeighting(
            f"{'rebalanced ' if self.rebalance else ''}{self.estimand} weights{focal}",
            weighting,
            method=method,
            # The scores define the ATO's population, so there they must be right.
            doubly_robust=not population.estimand.follows_chances,
            population=population,
            uncapped=tamed.values,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class InverseWeighting(Adjustment[ArmWeighting]):
    """Inverse probability weights, with what it takes to bound them for a searched outcome model."""

    method: InverseProbabilityWeights
    population: ArmPopulation
    uncapped: FloatArray

    def for_outcome(self, outcome: Outcome) -> Self:
        """In a searched model's correction the weights are bounded, and the scores are held fixed.

        The scores have nothing to explain in such a model's residuals, and many would seem to.
        """
        population, method = self.population, self.method
        if not outcome.settings.bounds_weights or population.estimand.follows_chances:
            return self

        values = np.minimum(self.uncapped, _bounds(population))
        bounded = _capped(population, _Weights(values, free=np.zeros(len(values), dtype=bool)), method.cap)
        weighting = _weighting(population, bounded, rebalance=method.rebalanced, stabilize=method.stabilized)
        method = replace(method, balanced_arms=_balanced_arms(weighting.factors))
        return replace(self, weighting=weighting, method=method)


@dataclass(frozen=True, eq=False)
class _Weights:
    """Weights on their way, before they are multiplied by the sampling weights."""

    values: FloatArray
    free: BoolArray  # those that no cap holds, and so move with the scores
    notes: tuple[str, ...] = ()


def _tamed(population: ArmPopulation, inverse: FloatArray) -> _Weights:
    """The weights, with each wild one replaced by the largest of the others in its arm."""
    fit, arms = population.fit, population.sample.treatment
    wild = np.zeros(len(arms), dtype=bool) if fit.learned else inverse > WILD * len(fit.chain.sample)

    values = inverse.copy() if wild.any() else inverse
    for arm in np.unique(arms[wild]):
        others = inverse[(arms == arm) & ~wild]
        values[(arms == arm) & wild] = others.max() if others.size else 1
    _check_finite(values)
    values[fit.isolated & (values < SEPARATED)] = 0

    notes = (Note(_wild_note(population.sample, wild), Severity.WILD),) if wild.any() else ()
    return _Weights(values, ~wild, notes)


def _capped(population: ArmPopulation, weights: _Weights, cap: float | None) -> _Weights:
    """The weights, held to their quantile `cap`. Those of a focal arm are left alone."""
    if cap is None:
        return weights
    sample = population.sample
    others = ~population.estimand.is_focal(sample.treatment)
    limit = quantile(weights.values[others], cap, sample.weights[others])

    limits = np.where(others, limit, np.inf)
    capped = weights.values > limits * (1 + 1e-12)
    note = f"The weights of {counted(capped.sum())} were capped at {float(limit):.4g}, the {cap:g} quantile."
    return _Weights(np.minimum(weights.values, limits), weights.free & ~capped, (note, *weights.notes))


def _bounds(population: ArmPopulation) -> FloatArray:
    """Each row's largest weight: none carries over log n/(5√n) of its arm, where n is twice the arm's rows.

    For the ATE and equal arms, that is Gruber's bound.
    """
    sample = population.sample
    arms = sample.treatment.astype(np.intp)
    times_mean = gruber_bound(2 * np.bincount(arms)) / 2
    return (times_mean * population.target.sum() / np.bincount(arms, sample.weights))[arms]


def _weighting(population: ArmPopulation, weights: _Weights, *, rebalance: bool, stabilize: bool) -> ArmWeighting:
    """The design: these weights times the sampling weights, with any factors that rebalance and stabilize them."""
    sample, notes = population.sample, weights.notes
    arms = sample.treatment.astype(np.intp)
    values = weights.values * sample.weights
    if not (np.bincount(arms, values).all() and population.target.any()):
        raise InputError("The scores are 0 or 1 throughout an arm, which leaves it no weight. Calibrate them.")

    factors: list[WeightFactor] = [population.score_factor(values, weights.free)]
    if rebalance:
        factors += balance_arms(sample, values, population.target, population.stranded)
        if _balanced_arms(factors) < len(sample.levels):
            text = "No weights balance the covariates exactly, so these only come close."
            notes = (Note(text, Severity.IMBALANCE), *notes)
    if stabilize:
        factors.append(WeightFactor(np.bincount(arms, sample.weights)[arms] / sample.weights.sum()))
    return population.weighting(factors, notes)


def _balanced_arms(factors: Sequence[WeightFactor]) -> int:
    """The number of arms that were given the target's covariate means exactly."""
    return sum(isinstance(factor, EntropyBalancing) for factor in factors)


def _check_finite(weights: FloatArray) -> None:
    if infinite := np.count_nonzero(np.isinf(weights)):
        raise InputError(
            f"The weight is infinite in {counted(infinite)}, whose score of 0 or 1 rules out the treatment that "
            "they got. Calibrate the scores first, or pass score_range=(0.01, 0.99)."
        )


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
