"""The doubly robust replacement of a censored outcome (Rubin and van der Laan 2007), from models of the hazards.

Let F be a row's risk and S its survival. V(u) is its risk by t given what was seen up to u: [F(t) − F(u)]/S(u) while
it is followed, which then stays as it is if the row is censored, and becomes its outcome at an event. With G the
chance of being followed,

    Z(t) = F(t) + Σ over steps of time up to t of ΔV/G.

V is a martingale under the right hazards, so Z then has the mean F whatever G is, and 1/G can be bounded. Where G is
right the hazards' own error cancels from Z. It does not for those who cannot be followed to t, as after a closing
date, so the errors carry those fits.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gpsvar.data.matrix import Matrix
from gpsvar.data.notes import Gravity, Note, fact
from gpsvar.data.records import Outcome
from gpsvar.effects.time_to_event.hazard_errors import Dependence, HazardErrors
from gpsvar.effects.time_to_event.hazards import Hazard, Terms
from gpsvar.effects.time_to_event.questions import Question, Replaced
from gpsvar.effects.time_to_event.risk_score import with_risk_score
from gpsvar.effects.time_to_event.steps import Curves, Steps, bin_edges
from gpsvar.effects.time_to_event.times import Exits
from gpsvar.inference.chain import OnRows, total_over
from gpsvar.inference.factors import most_weight
from gpsvar.inference.linearized import Linearized
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray, RowBlocks, blocks, over, stored
from gpsvar.numerics.risk_sets import CERTAIN
from gpsvar.stages import Weighting

RARE = 0.05  # a chance of being followed, below which a row's risk is mostly extrapolated


class FollowUpModel:
    """The hazards of the event, of any competing event and of censoring. None depends on the times asked for."""

    def __init__(self, design: Weighting, outcome: Outcome, end: float) -> None:
        follow_up, sample, self.arms = outcome.follow_up, design.sample, design.arms
        assert follow_up is not None
        self.follow_up, self.design, nothing = follow_up, design, sample.covariates.without_columns()
        adjusted = outcome.covariates is not None
        terms: Terms = "searched" if outcome.searched else "written"

        def hazard(fails: BoolArray, covariates: Matrix, terms: Terms, *, carried: bool = False) -> Hazard | None:
            # With no covariates to adjust for, the design's weights must do so.
            rows = sample if covariates.columns else replace(sample, weights=design.weights / design.weights.mean())
            if not rows.weights @ fails:
                return None
            return Hazard(rows, self.arms, follow_up, fails, covariates, terms, carried=carried)

        lost = follow_up.censored & (follow_up.time < end)
        if outcome.censoring is None and adjusted:
            self.censoring = hazard(lost, sample.covariates, "searched" if outcome.searched else "products")
            words = "searched in the same way" if outcome.searched else "the covariates and their products"
        else:
            self.censoring = hazard(lost, outcome.censoring or nothing, "written")
            words = f"{' + '.join((outcome.censoring or nothing).terms) or 'no covariates'}, beside {sample.name}"
        self.notes = () if self.censoring is None else (fact("Model of censoring", f"{words}."),)

        endings = follow_up.event, ~follow_up.censored & ~follow_up.event
        causes = (hazard(fails, outcome.covariates or nothing, terms, carried=True) for fails in endings)
        self.causes = [cause for cause in causes if cause]
        self.event = self.causes[0]  # `Exits` has seen that there are some
        self.edges = np.union1d(bin_edges(follow_up), [cause.cuts for cause in self.causes])
        self.errors = [HazardErrors(cause, follow_up.time, self.edges, outcome.small_sample) for cause in self.causes]

    def chances(self, times: FloatArray, rows: slice) -> FloatArray:
        """Some rows' chances of being followed past each time."""
        if self.censoring is None:
            return np.ones((len(times), len(self.arms[rows])))
        return np.exp(-np.minimum(self.censoring.in_own_arm(times, rows), CERTAIN))

    def unfollowed(self, times: FloatArray) -> tuple[FloatArray, BoolArray]:
        """The share of the target that can hardly be followed to each time, and whether most of it would be lost."""
        target, before, totals = self.design.target, np.nextafter(times, -1), np.zeros((2, len(times)))
        for rows in blocks(len(target)):
            chances = self.chances(before, rows)
            totals += [(chances < RARE) @ target[rows], chances @ target[rows]]
        return totals[0] / target.sum(), totals[1] < target.sum() / 2

    def well_followed(self, end: float) -> float:
        """The latest time up to `end` at which follow-up is not poor."""
        times = np.r_[self.edges[(self.edges > 0) & (self.edges < end)], end]
        shares, past_median = self.unfollowed(times)
        return float(times[(shares <= 0.01) | ~past_median].max(initial=times[0]))

    def cautions(self, time: float) -> tuple[str, ...]:
        """With a closing date some cannot be followed even briefly. That is grave only past the median follow-up."""
        (share,), (past_median,) = self.unfollowed(np.array([time]))
        if share <= 0.01:
            return ()
        words = (
            f"{share:.0%} of the target population has under a {RARE:.0%} chance of staying uncensored until "
            f"{self.follow_up.time_name} = {time:g}. Their risk by then rests on the outcome model."
        )
        return (Note(f"Poor follow-up: {words}", Gravity.OVERLAP, share) if past_median else Note(words, size=share),)


class _Paths(NamedTuple):
    """Some rows' course in their own arm, as far as it was seen. V is `level` plus `slope` times the risk by t."""

    hazards: list[FloatArray]  # cumulative, of each cause
    level: FloatArray
    slope: FloatArray
    survival: FloatArray
    chances: FloatArray  # of being followed, in each step
    weights: FloatArray


class PseudoOutcomes:
    """Z at the times of a question, and the way back from estimates that use it to the hazards."""

    def __init__(self, model: FollowUpModel, question: Question) -> None:
        follow_up = model.follow_up
        self.model, self.steps = model, Steps(model.edges, question, follow_up)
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

    def replaced(self, arms: Sequence[int] | None = None) -> Replaced:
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
            shortfall = steps.total(extra * self._after_failure(own, 0)) - risk * steps.total(extra)
            risks = np.stack([curves[arm].risk[steps.asked] for arm in arms], axis=1)
            return [values, spread, risks.reshape(-1, risks.shape[2]), shortfall]

        return Replaced.of(len(model.arms), block)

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
    completed = PseudoOutcomes(model, Question(np.array([horizon])))
    notes = (*model.notes, *outcome.notes, *model.cautions(horizon))
    return replace(outcome, values=stored(completed.replaced().values)[:, 0], notes=notes, carried=completed.carried)
