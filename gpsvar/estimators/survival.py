"""Each arm's risk at any times, from one fit of the hazards."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression

from gpsvar.data.follow_up import FollowUp
from gpsvar.data.outcome import Outcome
from gpsvar.estimators.after_matching import CloserMatching
from gpsvar.estimators.arms import ArmMeans, arm_estimates, check_arms, score_logit
from gpsvar.estimators.augmented import Arms, Estimator, Interventions
from gpsvar.estimators.follow_up import Exits, as_seen
from gpsvar.inference.contrasts import ArmEstimates
from gpsvar.inference.influence import Linearized, OnRows, most_weight, total_over
from gpsvar.numerics.arrays import Computed, FloatArray, IntArray, RowBlocks, blocks, over, stored
from gpsvar.numerics.linalg import cross
from gpsvar.numerics.moments import effective_sample_size
from gpsvar.numerics.risk_sets import CERTAIN, RiskSets
from gpsvar.outcome.follow_up import FollowUpModel, HazardReport
from gpsvar.outcome.hazard_errors import Dependence
from gpsvar.outcome.model import OutcomeModel
from gpsvar.outcome.risk_score import with_risk_score
from gpsvar.outcome.time_steps import Curves, PseudoOutcomes, RiskTimes, TimeSteps
from gpsvar.stages import ArmWeighting, Weighting


class ArmRisks:
    """`model` is the outcome model as the user reads it."""

    def __init__(self, design: ArmWeighting, outcome: Outcome, latest: tuple[str, float] | None) -> None:
        """`latest` is an option's name and the last time that it asks for, which is checked before any work."""
        assert outcome.follow_up is not None
        check_arms(design, outcome)
        self.design, self.follow_up, self.exits = design, outcome.follow_up, Exits(design, outcome.follow_up)
        self._order = list(design.sample.levels)
        if latest is not None:
            self.exits.check(*latest)
        self.sizes = np.array([effective_sample_size(design.weights[design.arms == arm]) for arm in self._order])
        self.outcome = with_risk_score(design, outcome)
        modelled = outcome.covariates is not None or (outcome.censoring is not None and outcome.censoring.columns)
        self.hazards = FollowUpModel(design, self.outcome, self.exits.end) if modelled else None
        self.model = None
        if self.hazards and outcome.covariates is not None:
            self.model = HazardReport(self.hazards.event, self.outcome)

    @cached_property
    def well_followed(self) -> float:
        """The time to which curves run by default."""
        end = self.exits.well_followed
        return self.hazards.well_followed(end) if self.hazards else end

    def at(self, question: RiskTimes) -> ArmMeans:
        """The arms' means, time by time."""
        question = replace(question, times=as_seen(self.follow_up, question.times))
        design, follow_up, times = self.design, self.follow_up, question.times
        arms = ArmsOverTime(design.weights, design.sample.treatment, self._order, len(times))
        source = (
            CensoringTransformation(self.hazards, question)
            if self.hazards
            else product_limit(design, follow_up, question)
        )
        estimator = OverTime(design, self.outcome, source)
        if design.matched and not self.model:  # the errors alone come from a model on the score, as for any outcome
            means = replace(self._on_the_score(question).means(arms), values=arms.mean(estimator.values))
        else:
            means = estimator.means(arms)

        shares, values = arms.once.T, means.values.reshape(len(times), -1)
        first = np.array([follow_up.time.min(where=follow_up.event & (w > 0), initial=np.inf) for w in shares])
        none, all_ = (first >= times[:, None] if question.lost else first > times[:, None]), values > 1 - 1e-9
        if not question.lost:  # whatever a model says of those who were lost before
            ends = [self.exits.times[arm][-1] for arm in self._order]
            competing = shares @ (~follow_up.event & ~follow_up.censored)
            all_ |= (
                (times[:, None] >= ends)
                & (self.exits.uncensored(np.array([np.inf]))[:, self._order] > 0)
                & (competing == 0)
            )
        followed = self.sizes * np.where(none | all_, self.exits.uncensored(times)[:, self._order], 1)
        values = np.select([none, all_], [0, 1], self.outcome.family.inside(values))
        return ArmMeans(replace(means, values=values.ravel()), self.model, self.sizes, followed, none | all_)

    def curves(self, times: FloatArray) -> ArmEstimates:
        """The risks, with each arm's made to rise by isotonic regression (Westling and others 2020)."""
        arms = self.at(RiskTimes(times))
        values = arms.means.values.reshape(len(times), -1)
        rising = np.transpose([isotonic_regression(column).x for column in values.T])
        return self._estimates(replace(arms, means=replace(arms.means, values=rising.ravel())))

    def restricted_shares(self, horizon: float) -> ArmEstimates:
        """The restricted means, as shares of the horizon: the time lost to one cause, or else that free of events."""
        lost = self._estimates(self.at(RiskTimes(np.array([horizon]), lost=True)))
        if self.follow_up.by_cause:
            return lost
        return replace(lost, means=replace(lost.means, values=1 - lost.means.values))

    def _estimates(self, arms: ArmMeans) -> ArmEstimates:
        return arm_estimates([arms], self.design.fitted_sample, self.outcome)

    def _on_the_score(self, question: RiskTimes) -> OverTime:
        design = self.design
        score = design.sample.covariates.without_columns().beside("score", score_logit(design))
        matched = score.beside("prognosis", self._prognosis(design)) if isinstance(design, CloserMatching) else score
        outcome = replace(self.outcome, covariates=matched, censoring=self.outcome.censoring or score)
        return OverTime(
            design, outcome, CensoringTransformation(FollowUpModel(design, outcome, self.exits.end), question)
        )

    def _prognosis(self, design: CloserMatching) -> FloatArray:
        """What the matched cells and covariates say of a row's martingale residual, from the other rows alone."""
        weights = design.sample.weights
        sets = RiskSets(self.follow_up.order, self.follow_up.event, design.arms, weights)
        values: FloatArray = sets.fails - sets.last(sets.breslow(np.ones(len(weights))).cumsum(axis=1))
        model = design.explained(values, weights, score_logit(design))
        residuals = values - model.fitted
        left_out = (
            residuals * (1 + over(np.abs(model.leverage_correction), np.abs(residuals))) ** 2
        )  # over 1 − leverage
        return np.mean([arm.fitted for arm in model.models], axis=0) + residuals - left_out


# The doubly robust replacement of a censored outcome (Rubin and van der Laan 2007), from models of the hazards.
#
# Let F be a row's risk and S its survival. V(u) is its risk by t given what was seen up to u: [F(t) − F(u)]/S(u) while
# it is followed, which then stays as it is if the row is censored, and becomes its outcome at an event. With G the
# chance of being followed,
#
#     Z(t) = F(t) + Σ over steps of time up to t of ΔV/G.
#
# V is a martingale under the right hazards, so Z then has the mean F whatever G is, and 1/G can be bounded. Where G is
# right the hazards' own error cancels from Z. It does not for those who cannot be followed to t, as after a closing
# date, so the errors carry those fits.


class _Paths(NamedTuple):
    """Some rows' course in their own arm, as far as it was seen. V is `level` plus `slope` times the risk by t."""

    hazards: list[FloatArray]  # cumulative, of each cause
    level: FloatArray
    slope: FloatArray
    survival: FloatArray
    chances: FloatArray  # of being followed, in each step
    weights: FloatArray


class CensoringTransformation:
    """Z at the times of a question, and the way back from estimates that use it to the hazards."""

    def __init__(self, model: FollowUpModel, question: RiskTimes) -> None:
        follow_up = model.follow_up
        self.model, self.steps = model, TimeSteps(model.edges, question, follow_up)
        self._gains = follow_up.event * question.payoff(follow_up.time)

    def _hazards(self, arm: int, rows: slice) -> list[FloatArray]:
        """The cumulative hazard of each cause."""
        return [cause.cumulative(self.steps.points, arm, rows) for cause in self.model.causes]

    def _paths(self, rows: slice) -> _Paths:
        model, steps, follow_up = self.model, self.steps, self.model.follow_up
        seen = [np.minimum(cause.in_own_arm(steps.points, rows), cause.at_exit[rows]) for cause in model.causes]
        survival, risk, _ = steps.curves(*seen)
        left = follow_up.time[rows] <= steps.points[:, None]
        slope = (follow_up.censored[rows] | ~left) / survival
        # A censoring at the very end of a step comes after its events.
        last = model.chances(np.nextafter(steps.points[1:], -1), rows)
        chances = (model.chances(steps.points[: steps.bins.stop + 1], rows)[steps.starts] + last) / 2
        weights = np.minimum(1 / chances, most_weight(len(model.arms), bounded=True))
        return _Paths(seen, left * self._gains[rows] - risk * slope, slope, survival, chances, weights)

    def replaced(self, arms: Sequence[int] | None = None) -> PseudoOutcomes:
        """For any `arms`, also the risks in each, and what a residual lacks because its own row was fitted."""
        model, steps = self.model, self.steps

        def block(rows: slice) -> list[FloatArray]:
            paths, curves = (
                self._paths(rows),
                [steps.curves(*self._hazards(arm, rows)) for arm in model.event.every_arm],
            )
            own = Curves(*(_of_own_arm(model.arms[rows], each) for each in zip(*curves, strict=True)))
            risk, weights = own.risk[steps.asked], paths.weights
            level, slope = (steps.total(weights * steps.change(part)) for part in (paths.level, paths.slope))
            values = risk + level + slope * risk
            spread = np.sqrt(over(steps.total(steps.change(own.risk) * weights**2 * paths.chances), risk).clip(0))
            if arms is None:
                return [values, spread]
            drawn = model.errors[0].drawn[rows].T[model.event.period_of(steps.points[1:])]
            extra = drawn * steps.change(paths.hazards[0]) * weights / paths.survival[1:]
            leverage_correction = steps.total(extra * self._after_failure(own, 0)) - risk * steps.total(extra)
            risks = np.stack([curves[arm].risk[steps.asked] for arm in arms], axis=1)
            return [values, spread, risks.reshape(-1, risks.shape[2]), leverage_correction]

        return PseudoOutcomes.of(len(model.arms), block)

    def _after_failure(self, curves: Curves, cause: int) -> FloatArray:
        """The risk, had a cause taken all who were left at the end of each step.

        Less the risk by a later time, it is that risk's derivative in the cause's hazard in the step.
        """
        return curves.risk[1:] + self.steps.payoffs * curves.spared if cause == 0 else curves.risk[1:]

    def carried(
        self, means: Linearized, by_value: RowBlocks, by_risk: RowBlocks | None = None, arms: Sequence[int] = (0,)
    ) -> Linearized:
        """The means with the hazards' fits in their errors, given their derivatives in each row's Z and its risks.

        The means are of each of `arms` in turn, time by time. Along a dose they are any number at one time.
        """
        model, steps, everyone = self.model, self.steps, self.model.design.fitted_sample

        def dependence(cause: int, rows: slice) -> Iterator[Dependence]:
            paths = self._paths(rows)
            # Z has the risk by t so many times, less the part of each step that its row was seen to pass.
            times = 1 + steps.running(paths.weights * steps.change(paths.slope))
            passed = steps.change(np.minimum(paths.hazards[cause], CERTAIN)) * paths.weights * paths.slope[1:]
            for place, arm in enumerate(arms):
                hazards, estimates = self._hazards(arm, rows), slice(place, None, len(arms))
                curves, rises = steps.curves(*hazards), steps.change(np.minimum(hazards[cause], CERTAIN))
                terms = [(rises * times - passed, by_value[rows][:, estimates].T)]
                terms += [] if by_risk is None else [(rises, by_risk[rows][:, estimates].T)]
                yield Dependence(arm, estimates, self._after_failure(curves, cause), curves.risk[steps.asked], terms)

        rows, shape = model.design.sample.rows, means.influence.shape
        for cause, errors in enumerate(model.errors):
            fit = errors.backward(steps, shape[1], partial(dependence, cause))
            influence = total_over(everyone, [OnRows(everyone.rows, means.influence), OnRows(rows, fit.influence)])
            means = replace(means, influence=influence, bias=means.bias + fit.bias)
            if by_risk is not None:
                loadings = total_over(everyone, [OnRows(everyone.rows, means.loadings), OnRows(rows, fit.loadings)])
                means = replace(means, loadings=loadings)
        return means


def _of_own_arm(arms: IntArray, values: Sequence[FloatArray]) -> FloatArray:
    """Each column from the matrix for its own arm."""
    own = values[0]
    for arm, other in enumerate(values[1:], start=1):
        own = np.where(arms == arm, other, own)
    return own


def at_horizon(design: Weighting, outcome: Outcome) -> Outcome:
    """An outcome of one number for each row, whose mean under any treatment is the risk by the horizon."""
    assert outcome.follow_up is not None and outcome.follow_up.horizon is not None
    exits, horizon = Exits(design, outcome.follow_up), outcome.follow_up.horizon
    exits.check("horizon", horizon)
    outcome = with_risk_score(design, outcome)
    model = FollowUpModel(design, outcome, exits.end)
    completed = CensoringTransformation(model, RiskTimes(np.array([horizon])))
    notes = model.notes(horizon)
    return replace(outcome, values=stored(completed.replaced().values)[:, 0], notes=notes, carried=completed.carried)


# The estimator's parts for an outcome that has a column for each time.


def _for_each_arm(block: FloatArray, count: int) -> FloatArray:
    return block.T.repeat(count, axis=0).T


class ArmsOverTime(Arms):
    """Each arm at each time, time by time. The values that it averages have a column for each time."""

    def __init__(self, weights: FloatArray, observed: FloatArray, arms: Sequence[int], times: int) -> None:
        super().__init__(weights, observed, list(arms) * times)
        self.once = stored(Arms(weights, observed, arms).weights)
        self.weights = Computed(*self.shape, lambda rows: np.tile(self.once[rows].T, (times, 1)).T)

    def mean(self, values: RowBlocks) -> FloatArray:
        return cross(values, self.once).ravel()

    def deviations(self, values: RowBlocks) -> RowBlocks:
        mean = self.mean(values)
        return Computed(*self.shape, lambda rows: _for_each_arm(values[rows], self.once.shape[1]) - mean)


class Risks(OutcomeModel):
    """The risks that the hazards give, at each time in each of some arms."""

    fitted: Any
    leverage_correction: Any

    def __init__(self, replaced: PseudoOutcomes, own: IntArray, arms: Sequence[int]) -> None:
        self.risks, self.leverage_correction = replaced.further
        self.fitted = _in_own_arm(self.risks, np.argsort(arms)[own], len(arms))

    def predict(self, treatments: FloatArray, rows: slice) -> FloatArray:
        return self.risks[rows]


def _in_own_arm(matrix: RowBlocks, places: IntArray, count: int) -> RowBlocks:
    def block(rows: slice) -> FloatArray:
        values = matrix[rows]
        return sum(values[:, k::count] * (places[rows, None] == k) for k in range(count))  # type: ignore[return-value]

    return Computed(matrix.shape[0], matrix.shape[1] // count, block)


class OverTime(Estimator):
    """The estimator, on pseudo-outcomes for several times at once."""

    def __init__(
        self, design: ArmWeighting, outcome: Outcome, source: CensoringTransformation | PseudoOutcomes
    ) -> None:
        """Pseudo-outcomes that are given as they are have no fitted hazard behind them."""
        self.order, adjusted = list(design.sample.levels), outcome.covariates is not None
        self.source = source
        self.replaced = (
            source if isinstance(source, PseudoOutcomes) else source.replaced(self.order if adjusted else None)
        )
        self.risks = Risks(self.replaced, design.arms, self.order) if adjusted else None
        super().__init__(design, outcome, self.risks)
        self.values = self.replaced.values

    def _linearized(
        self,
        interventions: Interventions,
        values: FloatArray,
        on_correction: FloatArray,
        by_prediction: RowBlocks | None = None,
        by_target: RowBlocks | None = None,
    ) -> Linearized:
        means = super()._linearized(interventions, values, on_correction, by_prediction, by_target)
        if isinstance(self.source, PseudoOutcomes):
            return means
        by_value = Computed(*interventions.shape, lambda rows: interventions.weights[rows] * on_correction)
        by_risk = by_prediction and Computed(*interventions.shape, lambda rows: by_prediction[rows] - by_value[rows])
        return self.source.carried(means, by_value, by_risk, self.order)

    def _averages(self, interventions: Interventions, predictions: RowBlocks, target: FloatArray) -> FloatArray:
        """In one pass over the rows, as each pass works out the pseudo-outcomes afresh."""
        assert self.risks is not None and isinstance(interventions, ArmsOverTime)
        pairs = (predictions, target), (self.values, interventions.once), (self.risks.fitted, interventions.once)
        return np.sum([[np.ravel(x[rows].T @ y[rows]) for x, y in pairs] for rows in blocks(len(target))], axis=0)

    def _residuals(self) -> RowBlocks:
        model, (n, count) = self.risks, self.values.shape
        assert model is not None
        return Computed(n, count, lambda rows: self.values[rows] - model.fitted[rows] + model.leverage_correction[rows])

    def _noise(self, values: FloatArray) -> tuple[RowBlocks | None, FloatArray]:
        """A row that is still followed stands for those like it that are not, and so counts for more."""
        model, weights, (n, count) = self.risks, self.replaced.weights, self.values.shape
        arms, variance = len(values) // count, self.outcome.family.variance
        if model is None:
            return Computed(n, len(values), lambda rows: _for_each_arm(weights[rows], arms)), variance(values)
        residuals = self._residuals()
        noise = Computed(n, count, lambda rows: weights[rows] * np.sqrt(variance(model.fitted[rows]).clip(0)))
        squares = sum(np.array([np.sum(x[rows] ** 2, axis=0) for x in (residuals, noise)]) for rows in blocks(n))
        return Computed(n, len(values), lambda rows: _for_each_arm(noise[rows], arms)), over(*squares).repeat(arms)  # type: ignore[misc]


# Pseudo-outcomes whose weighted mean in an arm is exactly its Kaplan-Meier or Aalen-Johansen curve.


def product_limit(design: Weighting, follow_up: FollowUp, question: RiskTimes) -> PseudoOutcomes:
    """With no covariates, a row's sum over the times before its own is one entry of a table of running sums."""
    weights, arms, time, censored = design.weights, design.arms, follow_up.time, follow_up.censored
    sets = RiskSets(follow_up.order, weights > 0, arms, weights)
    at_risk = sets.failures[:, ::-1].cumsum(axis=1)[:, ::-1]
    leaving = over(sets.failures, at_risk)
    lost = leaving * np.r_[False, sets.ranks % 2 == 1]  # the hazard of censoring
    followed = np.cumprod(1 - lost, axis=1)
    inverse = over(np.ones(sets.shape), followed)
    gains = follow_up.event * question.payoff(time) * sets.last(inverse)
    risk = sets.totals(weights * gains).cumsum(axis=1) / at_risk[:, :1]

    # Survival times the chance of being uncensored is the share of the arm that is still at risk.
    scale = over(np.broadcast_to(at_risk[:, :1], sets.shape), at_risk * (1 - leaving))
    slope, level = (lost * scale).cumsum(axis=1), (lost * scale * risk).cumsum(axis=1)
    own_slope: FloatArray = censored * sets.last(scale) - sets.last(slope)
    own_level: FloatArray = gains + sets.last(level) - censored * sets.last(scale * risk)
    own_weight = ~censored * sets.last(inverse)
    ranks = follow_up.rank_after(question.times)
    columns = np.searchsorted(sets.ranks, ranks)
    risks, staying, weight = risk[:, columns].T, (level - risk * slope)[:, columns].T, inverse[:, columns].T

    def block(rows: slice) -> list[FloatArray]:
        own, left = arms[rows], follow_up.order[rows] < ranks[:, None]
        values = np.where(left, own_level[rows] + risks.take(own, 1) * own_slope[rows], staying.take(own, 1))
        return [values, np.where(left, own_weight[rows], weight.take(own, 1))]

    return PseudoOutcomes.of(len(time), block)
