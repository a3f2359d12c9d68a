"""The doubly robust risk by a time t under censoring: the doubly robust mean of pseudo-outcomes.

Models of the hazards give each row a risk F(u) and a survival S(u), and a chance G(u) of staying uncensored. Let V(u)
be its risk by t given what was seen up to u. That is [F(t) − F(u)]/S(u) while the row is followed, becomes its outcome
at an event, and stays as it is after a censoring. The pseudo-outcome (Rubin and van der Laan 2007) is

    Z(t) = F(t) + Σ ΔV(u)/G(u), over the steps of time u up to t:

the modelled risk, plus the increments of the martingale V under inverse probability of censoring weights. The risk
had everyone been in arm a is then the estimator of `augmented`, with Z for the outcome and F for its model:

    risk(t) = Σ pᵢ F(t | a, Xᵢ)  +  Σ wᵢ [Zᵢ(t) − F(t | Aᵢ, Xᵢ)]
              plug-in mean          weighted residuals

Under the right hazards the increments have mean zero whatever G is, so 1/G can be bounded. Where G is right, the
hazards' own error cancels from Z. It does not for those who cannot be followed to t, as after a closing date, so the
influence function has a term for the fit of each cause's hazard.

`doubly_robust_risks` has the second formula, and `CensoringTransformation.pseudo_outcome` the first. The steps are 16
bins of follow-up and then one to t itself, and G in a step is the mean of its values at the two ends. In the code Δ is
`steps.change` and Σ is `steps.total`, from outcome/time_steps.py. For a restricted mean an event counts by its
`payoff`, the share of the time that it takes away. The weighted Kaplan-Meier curve is in arm_risks.py.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpsvar.data.outcome import Outcome, StageInfluence
from gpsvar.estimators.augmented import (
    Arms,
    Noise,
    add_correction,
    augmented_terms,
    linearize,
    target_shares,
    weighted_terms,
)
from gpsvar.estimators.follow_up import Exits
from gpsvar.inference.influence import Linearized, most_weight
from gpsvar.numerics.arrays import Computed, FloatArray, IntArray, RowBlocks, blocks, over, stored
from gpsvar.numerics.families import LOGIT
from gpsvar.numerics.linalg import cross
from gpsvar.numerics.progress import working
from gpsvar.outcome.cox import CERTAIN
from gpsvar.outcome.follow_up import FollowUpModel
from gpsvar.outcome.hazard_errors import Dependence
from gpsvar.outcome.risk_score import with_risk_score
from gpsvar.outcome.time_steps import Curves, RiskTimes, TimeSteps, computed_together
from gpsvar.stages import Weighting


@working("Estimates")
def doubly_robust_risks(
    design: Weighting, outcome: Outcome, transformation: CensoringTransformation, arms: ArmsOverTime
) -> Linearized:
    """Each arm's risk, time by time."""
    pseudo, model = transformation.with_predictions(arms.levels)
    target = target_shares(design, outcome)

    plug_in, observed, fitted = _weighted_sums(
        (model.predictions, target),  # Σ p F(t | a, X)
        (pseudo.values, arms.arm_weights),  # Σ w Z(t)
        (model.fitted, arms.arm_weights),  # Σ w F(t | A, X)
    )
    risks = add_correction(plug_in, observed, fitted, outcome, arms)  # the risk

    terms = augmented_terms(risks, arms, model.residuals, model.predictions, target)
    hazard_fits = [
        stage.backward(terms.by_outcome, terms.by_prediction) for stage in transformation.stages(arms.levels)
    ]
    return linearize(design, risks.values, terms, _noise(pseudo, model, arms), earlier_fits=hazard_fits)


class CensoringTransformation:
    """The pseudo-outcomes Z at some times. A matrix has a row for each time, and a column for each of some rows."""

    def __init__(self, model: FollowUpModel, question: RiskTimes) -> None:
        follow_up = model.follow_up
        self.model = model
        self.steps = TimeSteps(model.edges, question, follow_up)
        self._payoffs = follow_up.event * question.payoff(follow_up.time)

    def pseudo_outcome(self, risk: FloatArray, path: ObservedCourse) -> FloatArray:
        """Z(t) = F(t) + Σ ΔV/G, given F(t). V is linear in F(t), so two running sums serve every t."""
        steps = self.steps
        level = steps.total(path.censoring_weights * steps.change(path.level))
        slope = steps.total(path.censoring_weights * steps.change(path.slope))
        return risk + level + slope * risk

    def path(self, rows: slice) -> ObservedCourse:
        """Some rows' martingales V, and their inverse probability of censoring weights."""
        model, steps, follow_up = self.model, self.steps, self.model.follow_up

        # The curves stop where a row left.
        hazards = [np.minimum(cause.in_own_arm(steps.points, rows), cause.at_exit[rows]) for cause in model.causes]
        survival, risk, _ = steps.curves(*hazards)
        has_left = follow_up.time[rows] <= steps.points[:, None]
        is_undecided = follow_up.censored[rows] | ~has_left
        slope = is_undecided / survival
        level = has_left * self._payoffs[rows] - risk * slope

        # A censoring at the very end of a step comes after its events.
        at_start = model.chances(steps.points[: steps.bins.stop + 1], rows)[steps.starts]
        at_end = model.chances(np.nextafter(steps.points[1:], -1), rows)
        uncensored = (at_start + at_end) / 2
        weights = np.minimum(1 / uncensored, most_weight(len(model.arms), bounded=True))
        return ObservedCourse(level, slope, weights, uncensored, hazards, survival)

    def pseudo_outcomes(self) -> PseudoOutcomes:
        """Every row's."""

        def strip(rows: slice) -> list[FloatArray]:
            own = self._in_own_arm(self._in_every_arm(rows), rows)
            return self._with_sd_factor(own, self.path(rows))

        return PseudoOutcomes(*computed_together(len(self.model.arms), strip))

    def with_predictions(self, arms: Sequence[int]) -> tuple[PseudoOutcomes, ModelledRisks]:
        """Every row's, and its modelled risks in some arms. They share most of their work."""

        def strip(rows: slice) -> list[FloatArray]:
            path, curves = self.path(rows), self._in_every_arm(rows)
            own = self._in_own_arm(curves, rows)
            risks = np.stack([curves[arm].risk[self.steps.asked] for arm in arms], axis=1)
            time_by_time = risks.reshape(-1, risks.shape[2])
            return [*self._with_sd_factor(own, path), time_by_time, self._leverage_correction(own, path, rows)]

        values, sd_factors, predictions, leverage_correction = computed_together(len(self.model.arms), strip)
        n, times = values.shape
        places = np.argsort(arms)[self.model.arms]

        def own_risks(rows: slice) -> FloatArray:
            by_arm = [predictions[rows][:, place :: len(arms)].T for place in range(len(arms))]
            return _by_own_arm(places[rows], by_arm).T

        fitted = Computed(n, times, own_risks)
        residuals = Computed(n, times, lambda rows: values[rows] - fitted[rows] + leverage_correction[rows])
        return PseudoOutcomes(values, sd_factors), ModelledRisks(predictions, fitted, residuals)

    def stages(self, arms: Sequence[int]) -> tuple[HazardStage, ...]:
        """The fit of each cause's hazard, for estimates that are of each of `arms` in turn, time by time."""
        return tuple(HazardStage(self, cause, arms) for cause in range(len(self.model.causes)))

    def hazards(self, arm: int, rows: slice) -> list[FloatArray]:
        """The cumulative hazard of each cause, had some rows been in an arm."""
        return [cause.cumulative(self.steps.points, arm, rows) for cause in self.model.causes]

    def risk_after_failure(self, curves: Curves, cause: int) -> FloatArray:
        """The risk, had a cause taken all who were left at the end of each step. Cause 0 is the event.

        Less the risk by a later time, it is that risk's derivative in the cause's hazard in the step.
        """
        return curves.risk[1:] + self.steps.payoffs * curves.spared if cause == 0 else curves.risk[1:]

    def _in_every_arm(self, rows: slice) -> list[Curves]:
        return [self.steps.curves(*self.hazards(arm, rows)) for arm in self.model.event.every_arm]

    def _in_own_arm(self, curves: Sequence[Curves], rows: slice) -> Curves:
        arms = self.model.arms[rows]
        return Curves(*(_by_own_arm(arms, by_arm) for by_arm in zip(*curves, strict=True)))

    def _with_sd_factor(self, own: Curves, path: ObservedCourse) -> list[FloatArray]:
        """Z, and about how much censoring enlarges its standard deviation: the root mean of 1/G over the risk."""
        steps = self.steps
        risk = own.risk[steps.asked]
        variance = steps.total(steps.change(own.risk) * path.censoring_weights**2 * path.uncensored)
        return [self.pseudo_outcome(risk, path), np.sqrt(over(variance, risk).clip(0))]

    def _leverage_correction(self, own: Curves, path: ObservedCourse, rows: slice) -> FloatArray:
        """What a residual lacks because its own row helped to fit the event's hazard.

        In each step the row raised its own log hazard by its `own_pull`. That moves Z by the hazard in the step, over
        G·S, times the risk had it failed then less the risk by t.
        """
        model, steps = self.model, self.steps
        own_pull = model.errors[0].own_pull[rows].T[model.event.period_of(steps.points[1:])]
        excess = own_pull * steps.change(path.hazards[0]) * path.censoring_weights / path.survival[1:]
        return steps.total(excess * self.risk_after_failure(own, 0)) - own.risk[steps.asked] * steps.total(excess)


class ObservedCourse(NamedTuple):
    """Some rows' course in their own arm, as far as it was seen. At each point V = level + slope·F(t)."""

    level: FloatArray
    slope: FloatArray
    censoring_weights: FloatArray  # 1/G in each step, bounded
    uncensored: FloatArray  # G
    hazards: list[FloatArray]  # cumulative, of each cause
    survival: FloatArray


class PseudoOutcomes(NamedTuple):
    """Each matrix has a row for each row of the data, and a column for each time."""

    values: RowBlocks
    sd_factors: RowBlocks  # about how much censoring enlarges the standard deviation of a row's outcome


class ModelledRisks(NamedTuple):
    """The hazards as the outcome model of the pseudo-outcomes."""

    predictions: RowBlocks  # in each arm, time by time
    fitted: RowBlocks  # in the row's own arm
    residuals: RowBlocks  # enlarged for their leverage


def _by_own_arm(arms: IntArray, by_arm: Sequence[FloatArray]) -> FloatArray:
    """Each column from the matrix for its own arm."""
    own = by_arm[0]
    for arm, other in enumerate(by_arm[1:], start=1):
        own = np.where(arms == arm, other, own)
    return own


# Other uses of the pseudo-outcomes.


@working("Estimates")
def weighted_risks(
    design: Weighting, pseudo: PseudoOutcomes, arms: ArmsOverTime, stages: Sequence[HazardStage] = ()
) -> Linearized:
    """Σ w Z(t): the risks with no outcome model. `stages` are any fits that made the pseudo-outcomes."""
    risks = LOGIT.inside(arms.mean(pseudo.values))
    terms = weighted_terms(arms, pseudo.values)
    noise = Noise(arms.for_each_arm(pseudo.sd_factors), LOGIT.variance(risks))
    return linearize(design, risks, terms, noise, earlier_fits=[stage.backward(terms.by_outcome) for stage in stages])


def at_horizon(design: Weighting, outcome: Outcome) -> Outcome:
    """Z at the horizon, as an outcome for any estimator: its mean under a treatment is the risk by then."""
    assert outcome.follow_up is not None and outcome.follow_up.horizon is not None
    horizon = outcome.follow_up.horizon
    exits = Exits(design, outcome.follow_up)
    exits.check("horizon", horizon)

    outcome = with_risk_score(design, outcome)
    model = FollowUpModel(design, outcome, exits.end)
    transformation = CensoringTransformation(model, RiskTimes(np.array([horizon])))
    values = stored(transformation.pseudo_outcomes().values)[:, 0]
    return replace(outcome, values=values, notes=model.notes(horizon), stages=transformation.stages([0]))


# The errors.


@dataclass(frozen=True, eq=False)
class HazardStage:
    """The fit of one cause's hazard, as a stage behind some estimates.

    They are of each of `arms` in turn, time by time. Along a dose they are any number at one time.
    """

    transformation: CensoringTransformation
    cause: int
    arms: Sequence[int]

    def backward(self, by_value: RowBlocks, by_prediction: RowBlocks | None = None) -> StageInfluence:
        """Given the estimates' derivatives in each row's Z; and in its risks, if those are the outcome model."""
        transformation, steps, cause = self.transformation, self.transformation.steps, self.cause

        def rises(hazards: Sequence[FloatArray]) -> FloatArray:
            return steps.change(np.minimum(hazards[cause], CERTAIN))

        def dependence(rows: slice) -> Iterator[Dependence]:
            # Z holds the risk by t so many times, less the part of each step that its row was seen to pass.
            path = transformation.path(rows)
            multiple = 1 + steps.running(path.censoring_weights * steps.change(path.slope))
            passed = rises(path.hazards) * path.censoring_weights * path.slope[1:]
            # A risk enters the plug-in mean, and with the other sign the residual.
            by_risk = None if by_prediction is None else by_prediction[rows] - by_value[rows]

            for place, arm in enumerate(self.arms):
                estimates = slice(place, None, len(self.arms))
                hazards = transformation.hazards(arm, rows)
                curves, in_steps = steps.curves(*hazards), rises(hazards)
                terms = [(in_steps * multiple - passed, by_value[rows][:, estimates].T)]
                if by_risk is not None:
                    terms.append((in_steps, by_risk[:, estimates].T))
                after = transformation.risk_after_failure(curves, cause)
                yield Dependence(arm, estimates, after, curves.risk[steps.asked], terms)

        fit = transformation.model.errors[cause].backward(steps, by_value.shape[1], dependence)
        return fit._replace(loadings=None) if by_prediction is None else fit


def _noise(pseudo: PseudoOutcomes, model: ModelledRisks, arms: ArmsOverTime) -> Noise:
    """A binomial variance, larger for a row that stands for censored ones, with a dispersion at each time."""
    n, times = pseudo.values.shape
    sd = Computed(n, times, lambda rows: pseudo.sd_factors[rows] * np.sqrt(LOGIT.variance(model.fitted[rows]).clip(0)))
    found, expected = np.zeros((2, times))
    for rows in blocks(n):
        found += np.sum(model.residuals[rows] ** 2, axis=0)
        expected += np.sum(sd[rows] ** 2, axis=0)
    return Noise(arms.for_each_arm(sd), over(found, expected).repeat(len(arms.levels)))


# Sums over the rows, with a column for each time.


class ArmsOverTime(Arms):
    """Each arm at each time, time by time. The values that it averages have a column for each time."""

    def __init__(self, weights: FloatArray, observed: FloatArray, arms: Sequence[int], times: int) -> None:
        super().__init__(weights, observed, list(arms) * times)
        self.levels = arms
        self.arm_weights = stored(Arms(weights, observed, arms).weights)  # with one column for each arm
        self.weights = Computed(*self.shape, lambda rows: np.tile(self.arm_weights[rows].T, (times, 1)).T)

    def mean(self, values: RowBlocks) -> FloatArray:
        return cross(values, self.arm_weights).ravel()

    def deviations(self, values: RowBlocks) -> RowBlocks:
        mean, repeated = self.mean(values), self.for_each_arm(values)
        return Computed(*self.shape, lambda rows: repeated[rows] - mean)

    def for_each_arm(self, values: RowBlocks) -> RowBlocks:
        """Each time's column, once for each arm."""
        return Computed(*self.shape, lambda rows: values[rows].T.repeat(len(self.levels), axis=0).T)


def _weighted_sums(*pairs: tuple[RowBlocks, FloatArray]) -> FloatArray:
    """Of each matrix under its weights, in one pass over the rows: every pass works the pseudo-outcomes out afresh."""
    n = len(pairs[0][1])
    in_blocks = [[np.ravel(values[rows].T @ weights[rows]) for values, weights in pairs] for rows in blocks(n)]
    return np.sum(in_blocks, axis=0)
