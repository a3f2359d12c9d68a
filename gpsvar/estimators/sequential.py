"""The mean outcome under a strategy over time, by targeted sequential regression.

It is the doubly robust mean run backward (Bang and Robins 2005; van der Laan and Gruber 2012; for a dose, Díaz,
Williams, Hoffman and Schenck 2023). In period t a person at risk has the history Hₜ, the treatment Aₜ and perhaps the
event Eₜ. The strategy would give them dₜ. Write Vₜ for their risk by the horizon, were the strategy followed from
period t on. Past the horizon V is 0, or for a measurement it is the measurement itself. Then for t = horizon, …, 0:

    Qₜ(a) = hₜ(a, Hₜ) + [1 − hₜ(a, Hₜ)]·mₜ(a, Hₜ)    h is the hazard, and m regresses Vₜ₊₁ among those left
    Zₜ    = Eₜ + (1 − Eₜ)·Vₜ₊₁                       what then happened
    εₜ solves Σ Wₜ·[Zₜ − expit(logit Qₜ(Aₜ) + εₜ)] = 0   Wₜ is the weight for having followed so far
    Vₜ    = expit(logit Qₜ(dₜ) + εₜ)

The estimate is the mean of V₀. It is consistent if the regressions are right, or if the weights are. A competing event
has V = 0. With no regressions it is the weighted product-limit curve, and `weighted_means` gives that.

The plain influence curve, V₀ + Σ Wₜ·(Zₜ − Qₜ), is too short when few people follow a strategy. So the errors carry
every regression, by the chain rule from period 0 forward. They hold the weights fixed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpsvar.data.periods import PeriodOutcome
from gpsvar.estimators.arms import ArmMeans, arm_estimates
from gpsvar.inference.contrasts import ArmEstimates
from gpsvar.inference.influence import Linearized, OnRows, WeightDerivatives, most_weight, total_over
from gpsvar.inference.sampling import inflation
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray, over, stored
from gpsvar.numerics.families import GAUSSIAN, Family
from gpsvar.numerics.glm import WEAK_PRIOR, fit_glm
from gpsvar.numerics.progress import working
from gpsvar.outcome.choice import end_of_range
from gpsvar.outcome.losses import Losses
from gpsvar.outcome.periods import Coefficients, PeriodColumns, PeriodModel, PeriodModels
from gpsvar.stages import PeriodWeighting

# The precision of a normal prior for each ε, on the link scale. It keeps a few heavy followers from undoing a
# regression on everyone, and many followers outweigh it. A searched model gets the first, and the second only keeps
# ε finite.
SEARCHED_PRIOR, WRITTEN_PRIOR = 4.0, 1 / WEAK_PRIOR


class Target(NamedTuple):
    """What is estimated."""

    strategy: int
    horizon: int  # a period, from 0
    time_lost: bool = False  # in place of the risk, the share of the periods up to the horizon that the event takes

    def payoff(self, period: int) -> float:
        """What an event in a period counts for."""
        return 1 - period / (self.horizon + 1) if self.time_lost else 1.0


@dataclass(frozen=True, eq=False)
class PeriodRows:
    """The people at risk in one period."""

    period: int
    people: IntArray
    sampling_weights: FloatArray
    event: FloatArray
    seen: BoolArray  # whether the event is known
    goes_on: BoolArray  # whether V is known in the next period, and the person had no event
    stay_weights: FloatArray  # 1 over the chance of that among those with no event, and 0 where it is not known
    weights: FloatArray  # W, with a column for each strategy. Each sums to its effective number of people


class Outlook(NamedTuple):
    """The parts of Q in one period's rows, under one set of treatments."""

    hazard: FloatArray
    rest: FloatArray  # m
    logit: FloatArray  # of Q, or whatever its link is


@dataclass(frozen=True, eq=False)
class Step:
    """What one period fitted for one target."""

    later: FloatArray  # Vₜ₊₁
    rest: Coefficients | None  # m. None if nothing follows
    shift: float  # ε


class SequentialRegression:
    """For one design and outcome. Its models serve any targets."""

    def __init__(self, design: PeriodWeighting, outcome: PeriodOutcome) -> None:
        self.design, self.outcome, self.family = design, outcome, outcome.family
        self.losses = Losses.fit(design.sample, outcome)
        self.models = PeriodModels(design, outcome)
        self.prior = 1e-12 if self.family is GAUSSIAN else SEARCHED_PRIOR if outcome.searched else WRITTEN_PRIOR
        self.periods = _period_rows(design, outcome, self.losses)
        self.rest_models: dict[int, PeriodModel] = {}  # those of the latest estimates

    def means(self, targets: Sequence[Target]) -> Linearized:
        """The estimates, with each person's influence."""
        last = max(target.horizon for target in targets)
        values = np.zeros((len(targets), self.design.panel.n_people))  # V, for each target and person
        if not self.outcome.is_event:
            values[:, self.periods[last].people] = self.outcome.values[self.design.panel.by_period[last]]

        steps: list[dict[int, Step]] = []
        self.rest_models = {}
        with working("Periods", last + 1) as progress:
            for rows in progress.counting(self.periods[last::-1]):
                steps.insert(0, self._step_back(rows, targets, values))
        shares = self.periods[0].sampling_weights / self.periods[0].sampling_weights.sum()
        return self._linearize(values, shares, steps, targets)

    def _step_back(self, rows: PeriodRows, targets: Sequence[Target], values: FloatArray) -> dict[int, Step]:
        """Replace Vₜ₊₁ by Vₜ in `values`, for the targets whose horizon has been reached."""
        self._choose_terms(rows, targets, values)
        period, steps = _Period(self, rows), {}
        for k, target in enumerate(targets):
            if target.horizon < rows.period:
                continue
            later = values[k, rows.people]
            rest = period.fit_rest(target, later)  # m
            own, planned = period.outlooks(target, rest)  # Q(A) and Q(d)
            happened = period.happened(target, later, own)  # Z
            shift = _fluctuation(happened, own.logit, rows.weights[:, target.strategy], self.family, self.prior)  # ε
            values[k, rows.people] = self.family.mean(planned.logit + shift)  # V
            steps[k] = Step(later, rest, shift)
        return steps

    def _choose_terms(self, rows: PeriodRows, targets: Sequence[Target], values: FloatArray) -> None:
        """Once for a period, on the mean over the strategies of what follows it up to the last horizon."""
        last = max(target.horizon for target in targets)
        if rows.goes_on.any() and (rows.period < last or not self.outcome.is_event):
            furthest = [k for k, target in enumerate(targets) if target.horizon == last]
            later = values[np.ix_(furthest, rows.people)].mean(axis=0)
            self.rest_models[rows.period] = self.models.fit(rows.period, later, rows.goes_on)

    def _linearize(
        self, first: FloatArray, shares: FloatArray, steps: Sequence[Mapping[int, Step]], targets: Sequence[Target]
    ) -> Linearized:
        """By the chain rule. Matrices have a row for each target, and a column for each person."""
        means = first @ shares
        errors = _Errors(influence=(first - means[:, None]) * shares, by_value=np.tile(shares, (len(targets), 1)))
        for rows, fitted in zip(self.periods, steps, strict=False):
            period = _Period(self, rows)
            period.carry(targets, fitted, errors)
        for rows in self.periods if self.outcome.is_event else ():
            if rows.period < len(steps) or self.outcome.searched:  # a pooled hazard is fitted to later periods too
                _Period(self, rows).carry_hazard(targets, errors)

        for hazard, by_coef in errors.by_hazard_coef.items():
            errors.bias += hazard.allowance.bias(by_coef, hazard.inverse @ by_coef)

        count = len(targets)
        return Linearized(
            means,
            on_everyone(self.design, errors.influence),
            on_everyone(self.design, np.sqrt(errors.variance)),
            dispersion=np.full(count, float(self.outcome.is_event)),
            bias=errors.bias,
            left_out=np.zeros(count, dtype=bool),
            long_tailed=True,
        )


def _fluctuation(happened: FloatArray, logit: FloatArray, weights: FloatArray, family: Family, prior: float) -> float:
    """ε: a weighted intercept on the link scale."""
    followers = np.flatnonzero(weights)
    ones, ridge = np.ones((len(followers), 1)), np.array([prior])
    fit = fit_glm(
        ones, happened[followers], weights[followers], family, offset=logit[followers], ridge=ridge, gain=1e-8
    )
    return float(fit.coef[0]) if followers.size else 0.0


class _Errors:
    """What the chain rule gathers."""

    def __init__(self, influence: FloatArray, by_value: FloatArray) -> None:
        self.influence = influence
        self.by_value = by_value  # the estimates' derivatives in each person's V, in the period that was reached
        self.variance = np.zeros(influence.shape)  # what a person's outcomes add to it, under the models
        self.by_event: dict[tuple[int, int], float] = {}  # in a period and for a target, for each unit of weight
        self.by_hazard_coef: dict[Coefficients, FloatArray] = {}  # with a column for each target
        self.bias = np.zeros((len(influence), len(influence)))  # as in `Linearized`


class _Period:
    """One period's regressions, with their columns at hand."""

    def __init__(self, estimator: SequentialRegression, rows: PeriodRows) -> None:
        self.rows, self.family, self.prior = rows, estimator.family, estimator.prior
        self.is_event, self.small_sample = estimator.outcome.is_event, estimator.outcome.small_sample
        self.rest_model = estimator.rest_models.get(rows.period)
        self.hazard = estimator.models.hazard(rows.period) if self.is_event else None

    @cached_property
    def columns(self) -> PeriodColumns:
        """Those of m."""
        assert self.rest_model is not None
        return self.rest_model.columns()

    @cached_property
    def rest_enlargement(self) -> FloatArray | float:
        """Of the residuals of m. Leverage hardly differs between targets, so it is that of the first fit."""
        if self.rest_model is None or not self.small_sample:
            return 1
        fit, columns = self.rest_model.first, self.columns.own
        return fit.enlargement(columns, fit.means(columns), self.rest_model.weights)

    @cached_property
    def hazards(self) -> list[FloatArray]:
        """Under each strategy's treatments, and last under the rows' own."""
        if self.hazard is None:
            return [np.zeros(len(self.rows.people))] * (self.rows.weights.shape[1] + 1)
        fit, columns = self.hazard
        return [fit.means(each) for each in (*columns.planned, columns.own)]

    def fit_rest(self, target: Target, later: FloatArray) -> Coefficients | None:
        if self.rest_model is None or (self.is_event and target.horizon == self.rows.period):
            return None
        return self.rest_model.refit(self.columns, later)

    def outlooks(self, target: Target, rest: Coefficients | None) -> tuple[Outlook, Outlook]:
        """Under the rows' own treatments, and under the strategy's."""
        nothing = np.zeros(len(self.rows.people))
        own_rest = nothing if rest is None else rest.means(self.columns.own)
        planned_rest = nothing if rest is None else rest.means(self.columns.planned[target.strategy])
        payoff, family = target.payoff(self.rows.period), self.family

        def outlook(hazard: FloatArray, rest: FloatArray) -> Outlook:
            return Outlook(hazard, rest, family.link(family.inside(hazard * payoff + (1 - hazard) * rest)))

        return outlook(self.hazards[-1], own_rest), outlook(self.hazards[target.strategy], planned_rest)

    def happened(self, target: Target, later: FloatArray, own: Outlook) -> FloatArray:
        """Z. Those who stay make up for those who are lost after the period, by augmented weighting."""
        rows = self.rows
        completed = own.rest + rows.stay_weights * (later - own.rest)
        return rows.event * target.payoff(rows.period) + (1 - rows.event) * completed

    def carry(self, targets: Sequence[Target], steps: Mapping[int, Step], errors: _Errors) -> None:
        """From the derivatives in Vₜ: the influence through ε and m, and the derivatives in Vₜ₊₁ and in h."""
        width = 0 if self.rest_model is None else len(self.rest_model.first.coef)
        by_coef, by_score = np.zeros((2, width, len(targets)))
        for k, step in steps.items():
            self._carry(k, targets[k], step, errors, by_coef[:, k])
            if step.rest is not None:
                by_score[:, k] = step.rest.penalty_scale * (step.rest.inverse @ by_coef[:, k])
        if self.rest_model is not None:
            errors.bias += self.rest_model.first.allowance.bias(by_coef, by_score)

    def _carry(self, k: int, target: Target, step: Step, errors: _Errors, by_rest_coef: FloatArray) -> None:
        """For one target. It fills in the derivatives in the coefficients of m."""
        rows, family, payoff = self.rows, self.family, target.payoff(self.rows.period)
        own, planned = self.outlooks(target, step.rest)
        weights = rows.weights[:, target.strategy]

        # Through ε.
        by_planned_logit = errors.by_value[k, rows.people] * family.slope(planned.logit + step.shift)
        precision = weights * family.slope(own.logit + step.shift)
        information = precision.sum() + self.prior
        by_score = by_planned_logit.sum() / information
        by_happened = by_score * weights
        residuals = self.happened(target, step.later, own) - family.mean(own.logit + step.shift)
        influence = by_happened * residuals * (inflation(precision / information) if self.small_sample else 1)

        # Through Q, to its two parts.
        by_own = -by_score * precision / family.slope(own.logit).clip(1e-100)
        by_planned = by_planned_logit / family.slope(planned.logit).clip(1e-100)
        by_completed = by_happened * (1 - rows.event)
        by_later = by_completed * rows.stay_weights
        if step.rest is not None and self.rest_model is not None:
            fit, columns, in_fit = step.rest, self.columns, self.rest_model.weights
            by_own_rest = by_own * (1 - own.hazard) + by_completed * (1 - rows.stay_weights)
            by_coef = fit.by_coef(columns.own, own.rest, by_own_rest)
            by_coef += fit.by_coef(columns.planned[target.strategy], planned.rest, by_planned * (1 - planned.hazard))
            by_rest_coef[:] = by_coef
            loadings = columns.own @ (fit.inverse @ by_coef) * in_fit
            influence += loadings * (step.later - own.rest) * self.rest_enlargement
            by_later += loadings
        if self.hazard is not None:
            fit, columns = self.hazard
            by_coef = fit.by_coef(columns.own, own.hazard, by_own * (payoff - own.rest))
            by_coef += fit.by_coef(
                columns.planned[target.strategy], planned.hazard, by_planned * (payoff - planned.rest)
            )
            errors.by_hazard_coef.setdefault(fit, np.zeros((len(by_coef), len(errors.influence))))[:, k] += by_coef
            errors.by_event[rows.period, k] = by_score * (payoff - own.rest.mean())

        errors.influence[k, rows.people] += influence
        errors.by_value[k, rows.people] = by_later
        if not self.is_event:
            errors.variance[k, rows.people] += by_later**2

    def carry_hazard(self, targets: Sequence[Target], errors: _Errors) -> None:
        """The influence of this period's events through the hazard's fit, and the variance that they should have."""
        if self.hazard is None or self.hazard[0] not in errors.by_hazard_coef:
            return
        rows, (fit, columns), hazard = self.rows, self.hazard, self.hazards[-1]
        in_fit = rows.sampling_weights * rows.seen
        loadings = (columns.own @ (fit.inverse @ errors.by_hazard_coef[fit])).T * in_fit
        enlargement = fit.enlargement(columns.own, hazard, in_fit) if self.small_sample else 1
        errors.influence[:, rows.people] += loadings * ((rows.event - hazard) * enlargement)
        for k, target in enumerate(targets):
            loadings[k] += errors.by_event.get((rows.period, k), 0) * rows.weights[:, target.strategy]
        errors.variance[:, rows.people] += loadings**2 * (hazard * (1 - hazard))


def _period_rows(design: PeriodWeighting, outcome: PeriodOutcome, losses: Losses) -> list[PeriodRows]:
    sample, panel = design.sample, design.panel
    weights = panel.cumprod(design.ratios) * sample.weights[:, None]
    if outcome.is_event:
        weights *= losses.weights(panel)[:, None]
        seen = outcome.observed
        goes_on = seen & ~outcome.event & losses.after.stays
        stay_weights = losses.after.weights
    else:  # a measurement is what follows its horizon
        weights *= losses.into_period(panel)[:, None]
        seen = np.ones(len(sample), dtype=bool)
        goes_on = losses.within.stays & losses.after.stays
        stay_weights = losses.within.weights * losses.after.weights
    return [
        PeriodRows(
            period,
            panel.person[rows],
            sample.weights[rows],
            1.0 * outcome.event[rows],
            seen[rows],
            goes_on[rows],
            stay_weights[rows],
            np.column_stack([_bounded(column) for column in weights[rows].T]),
        )
        for period, rows in enumerate(panel.by_period)
    ]


def _bounded(weights: FloatArray) -> FloatArray:
    """No follower carries more of a period than a row may of its arm at one time point. They sum to their ESS."""
    followers = int(np.count_nonzero(weights))
    if not followers:
        return weights
    share = min(max(most_weight(2 * followers, bounded=True) / (2 * followers), 1.5 / followers), 1)
    largest = np.sort(weights[weights > 0])[::-1]
    below = np.cumsum(largest[::-1])[::-1]
    capped = np.arange(min(followers, int(np.ceil(1 / share))))  # how many may be at the bound
    bounds = share * below[capped] / (1 - share * capped)
    weights = np.minimum(weights, bounds[np.argmax(bounds >= largest[capped] * (1 - 1e-12))])
    return weights * weights.sum() / (weights @ weights)


def on_everyone(design: PeriodWeighting, matrix: FloatArray) -> FloatArray:
    """From a column for each of a design's people, to a row for each person of the treatment model."""
    everyone = design.everyone.people
    result = np.zeros((len(everyone), len(matrix)), order="F")
    result[np.searchsorted(everyone.rows, design.sample.rows[design.panel.by_period[0]])] = matrix.T
    return result


# With no regressions.


class WeightedProductLimit:
    """The weights alone, with no bound. Its errors carry the models of the treatment and of the losses."""

    def __init__(self, design: PeriodWeighting, outcome: PeriodOutcome) -> None:
        self.design, self.outcome = design, outcome
        self.losses = Losses.fit(design.sample, outcome)
        followed = design.sample.weights * self.losses.weights(design.panel)
        self.weights = design.panel.cumprod(design.ratios) * followed[:, None]

    def means(self, targets: Sequence[Target]) -> Linearized:
        """The estimates, with each person's influence."""
        means, influence, loadings = zip(*map(self._mean, targets), strict=True)
        count = len(targets)
        return Linearized(
            np.array(means),
            np.column_stack(influence),
            on_everyone(self.design, np.array(loadings)),
            dispersion=np.full(count, float(self.outcome.is_event)),
            bias=np.zeros((count, count)),
            left_out=np.zeros(count, dtype=bool),
        )

    def _mean(self, target: Target) -> tuple[float, FloatArray, FloatArray]:
        """The estimate, its influence among everyone, and its loadings."""
        panel, outcome = self.design.panel, self.outcome
        period, weights = panel.period, self.weights[:, target.strategy]
        counted = period <= target.horizon if outcome.is_event else period == target.horizon
        shares = over(weights * counted, np.bincount(period, weights)[period])
        if not outcome.is_event:
            mean = shares @ outcome.values
            by_log_weight, variance = shares * (outcome.values - mean), shares**2
        else:
            goes_on = ~outcome.event & ~outcome.competing
            hazards = np.bincount(period, shares * outcome.event)
            stays = 1 - np.bincount(period, shares * ~goes_on)
            payoffs = np.array([target.payoff(t) for t in range(len(hazards))])
            risks = np.zeros(len(hazards) + 1)  # V
            for t in range(min(target.horizon, len(hazards) - 1), -1, -1):
                risks[t] = hazards[t] * payoffs[t] + stays[t] * risks[t + 1]
            mean = risks[0]
            reached = shares * np.r_[1, np.cumprod(stays)][period]
            by_log_weight = reached * (outcome.event * payoffs[period] + goes_on * risks[period + 1] - risks[period])
            variance = reached**2 * (hazards * (1 - hazards) * (payoffs - risks[1:]) ** 2)[period]
        return (
            float(mean),
            self._influence(target.strategy, by_log_weight),
            np.sqrt(np.bincount(panel.person, variance)),
        )

    def _influence(self, strategy: int, by_log_weight: FloatArray) -> FloatArray:
        """A factor of one period's weight is in that of every later period too."""
        design, panel = self.design, self.design.panel
        total = np.bincount(panel.person, by_log_weight)[panel.person]
        after = total - panel.cumsum(by_log_weight)
        terms = [OnRows(design.sample.rows, by_log_weight[:, None]), *design.backward(strategy, after + by_log_weight)]
        for staying, by_log in ((self.losses.within, after + by_log_weight), (self.losses.after, after)):
            terms += staying.factor.backward(WeightDerivatives(by_log[:, None], None))[1]

        everyone = design.everyone
        by_person = np.bincount(everyone.layout.person, stored(total_over(everyone, terms))[:, 0])
        return by_person[everyone.layout.person[everyone.layout.period == 0]]


# What results read.

FEWEST_FOLLOWERS = 5  # as many as a risk needs at risk at one time point


class StrategyMeans:
    """Every strategy's mean outcome or risk, at any horizons."""

    def __init__(self, design: PeriodWeighting, outcome: PeriodOutcome) -> None:
        self.design, self.outcome = design, outcome
        kind = WeightedProductLimit if outcome.covariates is None else SequentialRegression
        self.estimator = kind(design, outcome)

    def at(self, horizons: Sequence[int], *, time_lost: bool = False) -> ArmMeans:
        """Strategies stand where arms do, horizon by horizon."""
        strategies = range(self.design.ratios.shape[1])
        means = self.estimator.means([Target(k, horizon, time_lost) for horizon in horizons for k in strategies])
        family = self.outcome.family
        ends = np.array([self._ends(horizon) for horizon in horizons])
        values = np.where(np.isnan(ends), means.values.reshape(ends.shape), ends)
        at_end = (values < family.lowest + 1e-12) | (values > family.highest - 1e-12)
        values = np.where(at_end, values.round(), family.inside(values))
        sizes = self.effective_sizes[list(horizons)]
        return ArmMeans(replace(means, values=values.ravel()), None, sizes[-1], sizes, at_end)

    def _ends(self, horizon: int) -> list[float]:
        """For each strategy, the end of the range at which all its followers' outcomes lie, or NaN.

        As for an arm with no events, a model cannot say how far from that end the mean may be.
        """
        outcome, period = self.outcome, self.design.panel.period
        counted = outcome.observed & (period <= horizon if outcome.is_event else period == horizon)
        return [end_of_range(outcome.family, outcome.values[counted & follows]) for follows in self.design.following.T]

    @cached_property
    def effective_sizes(self) -> FloatArray:
        """Of the estimator's weights: periods by strategies."""
        if isinstance(self.estimator, SequentialRegression):
            return np.array([rows.weights.sum(axis=0) for rows in self.estimator.periods])
        weights = [self.estimator.weights[rows] for rows in self.design.panel.by_period]
        return np.array([over(each.sum(axis=0) ** 2, np.square(each).sum(axis=0)) for each in weights])


def strategy_estimates(subgroups: Sequence[ArmMeans], design: PeriodWeighting, outcome: PeriodOutcome) -> ArmEstimates:
    """The means of one or several subgroups with their errors, given the design and the outcome of any of them."""
    return arm_estimates(subgroups, design.everyone.people, outcome.plain(design.panel))
