"""The doubly robust replacement of a censored outcome (Rubin and van der Laan 2007), from models of the hazards.

With F the risk, S survival, G the chance of being uncensored and T the time seen,

    Z(t) = 1{T ≤ t, the event}/G(T−) + Σ over u < t of [F(t) − F(u)]/S(u) · dM(u)/G(u),

where M is the censoring martingale. The first term takes exact times. The sum takes bins of time, over each of which
dM/G adds up to the fall in the row's weight for censoring. So it has a mean of zero however wide they are.
"""

from dataclasses import replace

import numpy as np

from gpsvar.data.matrix import Matrix
from gpsvar.data.notes import Gravity, Note, fact
from gpsvar.data.records import Outcome
from gpsvar.effects.time_to_event.hazards import Hazard, Terms
from gpsvar.effects.time_to_event.questions import Question, Replaced
from gpsvar.effects.time_to_event.risk_score import with_risk_score
from gpsvar.effects.time_to_event.times import Exits
from gpsvar.inference.factors import most_weight
from gpsvar.numerics.arrays import BoolArray, FloatArray, blocks, stored
from gpsvar.numerics.risk_sets import CERTAIN
from gpsvar.stages import Weighting

BINS = 32
RARE = 0.05  # a chance of being followed, below which a row's risk is mostly extrapolated
STEP = 1e-4  # in the log of the hazard, for a derivative


class FollowUpModel:
    """The hazards of the event, of any competing event and of censoring. None depends on the times asked for."""

    def __init__(self, design: Weighting, outcome: Outcome, end: float) -> None:
        follow_up, sample, self.arms = outcome.follow_up, design.sample, design.arms
        assert follow_up is not None
        self.follow_up, self.target, nothing = follow_up, design.target, sample.covariates.without_columns()
        adjusted = outcome.covariates is not None
        terms: Terms = "searched" if outcome.searched else "written"

        def hazard(fails: BoolArray, covariates: Matrix, terms: Terms) -> Hazard | None:
            # With no covariates to adjust for, the design's weights must do so.
            rows = sample if covariates.columns else replace(sample, weights=design.weights / design.weights.mean())
            return Hazard(rows, self.arms, follow_up, fails, covariates, terms) if rows.weights @ fails else None

        lost = follow_up.censored & (follow_up.time < end)
        if outcome.censoring is None and adjusted:
            self.censoring = hazard(lost, sample.covariates, "searched" if outcome.searched else "products")
            words = "searched in the same way" if outcome.searched else "the covariates and their products"
        else:
            self.censoring = hazard(lost, outcome.censoring or nothing, "written")
            words = f"{' + '.join((outcome.censoring or nothing).terms) or 'no covariates'}, beside {sample.name}"
        self.competing = hazard(~follow_up.censored & ~follow_up.event, outcome.covariates or nothing, terms)
        for nuisance in filter(None, (self.censoring, self.competing)):
            del nuisance.model  # only the event's is carried into the errors
        event = hazard(follow_up.event, outcome.covariates or nothing, terms)
        assert event is not None  # `Exits` has seen to that
        self.event = event
        self.notes = () if self.censoring is None else (fact("Model of censoring", f"{words}."),)

        self.most = np.log(most_weight(len(sample), bounded=outcome.searched))
        self.exit_weights = ~follow_up.censored * np.exp(
            np.minimum(self.censoring.at_exit if self.censoring else 0, self.most)
        )
        before = np.sort(follow_up.time[follow_up.time < end])
        self.edges = np.unique(before[(np.arange(1, BINS + 1) * len(before) - 1) // BINS]) if len(before) else before
        stops = np.searchsorted(before, self.edges, side="right")
        self.middles = before[(np.r_[0, stops[:-1]] + stops) // 2] if len(before) else before

    def replaced(self, question: Question, arms: list[int] | None = None) -> Replaced:
        """The pseudo-outcomes. For any `arms`, also the risks in each and their slopes in the log of the hazard."""
        grid, every = (
            _Grid(self.middles, question, self.follow_up.time[self.follow_up.event]),
            range(self.arms.max() + 1),
        )
        counts = (self.edges < question.times[:, None]) * 1.0

        def block(rows: slice) -> list[FloatArray]:
            own, time, exit_weights = self.arms[rows], self.follow_up.time[rows], self.exit_weights[rows]
            events = [self.event.cumulative(grid.points, arm, rows) for arm in every]
            others = [self.competing.cumulative(grid.points, arm, rows) if self.competing else None for arm in every]
            curves = list(map(grid.curves, events, others, strict=True))
            survival, risk = (_own(own, [each[k] for each in curves]) for k in range(2))
            weights = self._weights(self.edges, rows)
            spread = np.sqrt(self._inverse_chances(np.nextafter(question.times, -1), rows))
            falls = -np.diff(weights, axis=0, prepend=1) / survival
            gains = (
                self.follow_up.event[rows] * exit_weights * question.payoff(time) * (time <= question.times[:, None])
            )
            values = gains + risk[grid.asked] * (counts @ falls) - counts @ (falls * risk[grid.bins])
            if arms is None:
                return [values, spread]
            risks = np.stack([curves[arm][1][grid.asked] for arm in arms], axis=1)
            raised = [grid.curves(events[arm] * (1 + STEP), others[arm])[1][grid.asked] for arm in arms]
            slopes = (np.stack(raised, axis=1) - risks) / STEP
            return [values, spread, risks.reshape(-1, len(own)), slopes.reshape(-1, len(own))]

        return Replaced.of(len(self.arms), block)

    def _inverse_chances(self, times: FloatArray, rows: slice) -> FloatArray:
        own = self.arms[rows]
        if self.censoring is None:
            return np.ones((len(times), len(own)))
        hazards = [self.censoring.cumulative(times, arm, rows) for arm in range(len(self.censoring.rates))]
        return np.exp(np.minimum(_own(own, hazards), self.most))

    def _weights(self, times: FloatArray, rows: slice) -> FloatArray:
        """Some rows' weights for censoring just after each time."""
        followed = self.follow_up.time[rows] > times[:, None]
        return np.where(followed, self._inverse_chances(times, rows), self.exit_weights[rows])

    def cautions(self, time: float) -> tuple[str, ...]:
        before = np.nextafter([time], -1)
        rare = np.concatenate([self._inverse_chances(before, rows)[0] for rows in blocks(len(self.arms))]) > 1 / RARE
        if (share := np.average(rare, weights=self.target)) <= 0.01:
            return ()
        return (
            Note(
                f"Poor follow-up: {share:.0%} of the target population has under a {RARE:.0%} chance of staying "
                f"uncensored until {self.follow_up.time_name} = {time:g}. Their risk by then rests on the "
                "outcome model.",
                Gravity.OVERLAP,
                share,
            ),
        )


class _Grid:
    """Points in time: the start, the middle of each bin, and then the times asked for.

    The risk by a point is summed over the steps between the middles that come before it, and one more to the point.
    """

    def __init__(self, middles: FloatArray, question: Question, events: FloatArray) -> None:
        count = len(middles) + 1
        self.points, self.bins, self.asked = np.r_[-1, middles, question.times], slice(1, count), slice(count, None)
        self.previous = np.maximum(np.searchsorted(self.points[:count], self.points) - 1, 0)
        events = np.sort(events)
        start, stop = (
            np.searchsorted(events, ends, side="right") for ends in (self.points[self.previous], self.points)
        )
        totals = np.r_[0, question.payoff(events).cumsum()]
        self.payoffs = ((totals[stop] - totals[start]) / np.maximum(stop - start, 1))[:, None]
        self.earlier = 1.0 * (np.arange(count) <= self.previous[:, None])

    def curves(self, event: FloatArray, competing: FloatArray | None) -> tuple[FloatArray, FloatArray]:
        """Survival at the middles and the risk at all the points, from the cumulative hazards there."""
        total = event if competing is None else event + competing
        survival = np.minimum(total, CERTAIN)
        np.exp(np.negative(survival, out=survival), out=survival)
        falls = survival[self.previous]
        falls -= survival
        falls *= self.payoffs
        if competing is not None:
            falls *= (event - event[self.previous]) / (total - total[self.previous] + 1e-300)
        falls += self.earlier @ falls[: self.bins.stop]
        return survival[self.bins], falls


def _own(arms: FloatArray, values: list[FloatArray]) -> FloatArray:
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
    values = stored(model.replaced(Question(np.array([horizon]))).values)[:, 0]
    return replace(outcome, values=values, notes=(*model.notes, *outcome.notes, *model.cautions(horizon)))
