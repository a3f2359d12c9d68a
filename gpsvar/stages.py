"""The frozen records that a treatment model hands to a design, and a design to an effect."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any, Self

import numpy as np

from gpsvar.data.errors import InputError, counted
from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.outcome import Outcome
from gpsvar.data.panel import Panel
from gpsvar.data.periods import PeriodOutcome
from gpsvar.data.sample import Sample
from gpsvar.description.design import DesignDescription
from gpsvar.description.result import Settings
from gpsvar.description.treatment import Origin, SampleDescription, TreatmentDescription
from gpsvar.inference.influence import Chain, OnRows, Recalibration, ScoreModel, WeightDerivatives, WeightFactor
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray, over, take_rows
from gpsvar.numerics.dose_distribution import DoseDistribution


@dataclass(frozen=True, eq=False)
class TreatmentFit:
    """What a design needs of a treatment model. Every array has one entry for each of the sample's rows."""

    sample: Sample
    notes: tuple[str, ...] = field(default=(), kw_only=True)
    # The same model on all its rows, fitted without some columns of the data. None if it was fitted elsewhere.
    without: Callable[[frozenset[Hashable]], Any] | None = field(default=None, kw_only=True)
    origin: Origin = field(default=Origin(), kw_only=True)

    def made_by(self, origin: Origin) -> Self:
        return replace(self, origin=origin)

    @cached_property
    def description(self) -> TreatmentDescription:
        sample = self.sample
        covariates = tuple(sorted(expression.code for expression in sample.expressions))
        terms = tuple(sample.covariates.terms)
        return TreatmentDescription(sample.name, SampleDescription.of(sample), self.origin, terms, covariates)

    def take(self, keep: BoolArray) -> Self:
        if keep.all():
            return self
        arrays: dict[str, Any] = {
            name: v[keep] if v.ndim == 1 else take_rows(v, keep)
            for name, v in vars(self).items()
            if isinstance(v, np.ndarray)
        }
        return replace(self, sample=self.sample.take(keep), **arrays)


@dataclass(frozen=True, eq=False)
class DoseFit(DoseDistribution, TreatmentFit):
    """The distribution of the dose in each of a sample's rows."""

    @cached_property
    def description(self) -> TreatmentDescription:
        heap_rows = 0 if self.heap is None else int(np.sum(self.sample.treatment == self.heap))
        return replace(super().description, log=self.log, heap=self.heap, heap_rows=heap_rows)

    @property
    def expected_treatment(self) -> dict[str, FloatArray]:
        """The mean dose and any chance of a heap, by name."""
        name = self.sample.name
        heap = {f"{name} = {self.heap:g}": self.heap_chance} if isinstance(self.heap_chance, np.ndarray) else {}
        return {name: self.expected, **heap}


@dataclass(frozen=True, eq=False)
class ScoreFit(TreatmentFit):
    """Each row's chance of each arm."""

    chances: FloatArray  # n by K, in column-major order: column k is arm k
    chain: Chain  # the fitted stages behind the scores
    learned: bool  # whether the scores come from a model whose own error the chain cannot see
    isolated: BoolArray  # rows whose covariates occur in their own arm alone
    isolating_terms: tuple[str, ...]

    @property
    def scores(self) -> FloatArray:
        """Each row's chance of being treated."""
        return self.chances[:, 1]

    @cached_property
    def description(self) -> TreatmentDescription:
        sample, stages = self.sample, self.chain.stages
        treated_value = None
        if not sample.several_arms and sample.name in sample.frame:
            treated_value = sample.frame[sample.name].iloc[[sample.rows[sample.treatment.argmax()]]].tolist()[0]
        return replace(
            super().description,
            arms={name: int(np.sum(sample.treatment == arm)) for arm, name in sample.levels.items()},
            several_arms=sample.several_arms,
            treated_value=treated_value,
            determined_rows=0 if sample.panel is None else int(np.sum(~sample.among(self.chain.sample))),
            learned=self.learned,
            has_score_equations=any(isinstance(stage, ScoreModel) for stage in stages),
            has_calibration_equations=any(isinstance(stage, Recalibration) for stage in stages),
        )

    def calibrated_by(self, method: str) -> Self:
        return self.made_by(replace(self.origin, calibrations=(*self.origin.calibrations, method)))


def two_arms(scores: FloatArray) -> FloatArray:
    """The chances of the control and the treated arm, from those of the latter."""
    chances = np.empty((len(scores), 2), order="F")
    np.subtract(1, scores, out=chances[:, 0])
    chances[:, 1] = scores
    return chances


@dataclass(frozen=True, eq=False)
class Weighting:
    """A finished design, on the rows in range."""

    sample: Sample
    factors: tuple[WeightFactor, ...]  # in the order in which they were fitted
    target: FloatArray  # each row's weight in the population whose effect is estimated
    notes: tuple[str, ...]

    @cached_property
    def weights(self) -> FloatArray:
        """The product of the factors, of which the first includes the sampling weights."""
        return reduce(np.multiply, (factor.values for factor in self.factors))

    def backward(self, slopes: WeightDerivatives) -> tuple[WeightDerivatives, list[OnRows]]:
        """The slopes in each row's own sampling weight, and the influence through the factors' fits."""
        through = list[OnRows]()
        for factor in reversed(self.factors):
            slopes, influence = factor.backward(slopes)
            through += influence
        return slopes, through

    @property
    def fitted_sample(self) -> Sample:
        """Every row that can move an estimate, if only through a factor."""
        return self.sample

    @property
    def arms(self) -> IntArray:
        """Each row's arm. A dose has only one."""
        return np.zeros(len(self.sample), dtype=np.intp)

    @property
    def expected_treatment(self) -> dict[str, FloatArray]:
        """The treatment model's mean of each of the sample's `indicators`, and its chance of a heap."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class DoseWeighting(Weighting):
    fit: DoseFit
    span: tuple[float, float]  # the doses that count as within the data
    levels: FloatArray | None = None  # after matching
    uses: Any = None  # after matching: a sparse array, levels by rows, whose columns sum to `weights`

    @property
    def expected_treatment(self) -> dict[str, FloatArray]:
        return self.fit.expected_treatment

    @property
    def population(self) -> Self:
        """The target population, without the weights that stand between the dose and the covariates."""
        return replace(self, factors=(WeightFactor(self.target), *self.factors[1:]), levels=None, uses=None)


@dataclass(frozen=True, eq=False)
class ArmWeighting(Weighting):
    fit: ScoreFit
    focal: int | None = None  # the arm that is the target population itself, if one is
    matched: bool = False

    @property
    def fitted_sample(self) -> Sample:
        return self.fit.chain.sample

    @property
    def expected_treatment(self) -> dict[str, FloatArray]:
        names = list(self.sample.indicators)
        return dict(zip(names, self.fit.chances.T[-len(names) :], strict=True))

    @cached_property
    def arms(self) -> IntArray:
        return self.sample.treatment.astype(np.intp)


@dataclass(frozen=True, eq=False)
class Analysis[Kind: Weighting | PeriodWeighting]:
    """A design and the outcome on its rows, for everyone or for one subgroup: all that an estimator needs."""

    design: Kind  # as the estimator of this outcome takes it
    outcome: Outcome
    original: Kind  # with the weights that the user sees
    settings: Settings
    describe_design: Callable[[], DesignDescription]  # measuring balance takes time, so it waits until it is wanted
    terms: Mapping[
        str, Matrix | None
    ]  # those of each model in the whole sample, which the members of a pool must share

    def __post_init__(self) -> None:
        if self.design.sample.n_clusters == 1:
            raise InputError(
                "Clustered errors need at least two clusters, and these rows have 1. "
                "Merge subgroups, widen the range, or cluster on smaller units."
            )


@dataclass(frozen=True, eq=False)
class PeriodWeighting:
    """A design for long data, on everyone's rows or a subgroup's. Each matrix has a column for each strategy."""

    sample: Sample
    everyone: Sample  # the rows of the treatment model
    treatments: FloatArray  # what the strategy gives each row, after the history that it had
    ratios: FloatArray  # the chance of the row's own treatment under the strategy, over that under the treatment model
    expected: Mapping[str, FloatArray]  # the treatment model's predictions
    heap: float | None = field(default=None, kw_only=True)  # a dose's, at which the outcome may jump

    @property
    def panel(self) -> Panel:
        return self.sample.layout

    @cached_property
    def following(self) -> BoolArray:
        """Whether a row's person has followed each strategy through its period."""
        return ~self.panel.ever(self.ratios == 0)

    @cached_property
    def followers(self) -> IntArray:
        """The people who have followed each strategy through each period: periods by strategies."""
        return np.array([self.following[rows].sum(axis=0) for rows in self.panel.by_period])

    def take(self, keep: BoolArray) -> Self:
        """The design of some whole people."""
        if keep.all():
            return self
        return replace(
            self,
            sample=self.sample.take(keep),
            treatments=self.treatments[keep],
            ratios=self.ratios[keep],
            expected={name: mean[keep] for name, mean in self.expected.items()},
        )

    def backward(self, strategy: int, by_log_ratio: FloatArray) -> list[OnRows]:
        """The influence through the treatment model, given an estimate's derivatives in a strategy's log ratios."""
        return []


@dataclass(frozen=True, eq=False)
class StrategyWeighting(PeriodWeighting):
    """That of arms, whose errors can carry the model of their chances."""

    fit: ScoreFit
    arms_given: Sequence[IntArray]  # by each strategy to each row, for each arm that the row might take unprompted

    @classmethod
    def of(cls, fit: ScoreFit, arms_given: Sequence[IntArray]) -> Self:
        """A row's ratio is Σ g(a)/g(A), over the arms a that the strategy would turn into its own arm A."""
        sample = fit.sample
        own = sample.treatment.astype(np.intp)[:, None]
        treatments = np.hstack([np.take_along_axis(given, own, axis=1) for given in arms_given], dtype=float)
        led_here = np.column_stack([np.sum(fit.chances, axis=1, where=given == own) for given in arms_given])
        if impossible := np.count_nonzero(np.take_along_axis(fit.chances, own, axis=1) == 0):
            raise InputError(
                f"The weight is infinite in {counted(impossible)}, whose score of 0 or 1 rules out the treatment that "
                "they got. Calibrate the scores first."
            )
        ratios = led_here / np.take_along_axis(fit.chances, own, axis=1)
        expected = dict(zip(sample.indicators, fit.chances.T[-len(sample.indicators) :], strict=True))
        return cls(sample, sample, treatments, ratios, expected, fit, arms_given)

    def take(self, keep: BoolArray) -> Self:
        if keep.all():
            return self
        arms_given = [given[keep] for given in self.arms_given]
        return replace(super().take(keep), fit=self.fit.take(keep), arms_given=arms_given)

    def hindered(self, rare: float) -> FloatArray:
        """The share of people whom a strategy would by then have given an arm with a `rare` chance, against their will.

        It has a row for each period, and a column for each strategy.
        """
        chances, panel, weights = self.fit.chances, self.panel, self.sample.weights[:, None]
        unprompted = np.arange(chances.shape[1])
        is_hindered = [
            (given != unprompted) & (np.take_along_axis(chances, given, axis=1) < rare) for given in self.arms_given
        ]
        here = np.column_stack([np.sum(chances, axis=1, where=each) for each in is_hindered])
        # Those who followed so far, and were never hindered, stand for the population that reaches a period.
        unhindered = panel.cumprod(self.ratios * (1 - here))
        reached = weights * np.where(panel.period[:, None] > 0, panel.lag(unhindered), 1)
        first_hindered = np.array([np.sum(reached[rows] * here[rows], axis=0) for rows in panel.by_period])
        return np.minimum(first_hindered.cumsum(axis=0) / weights[panel.by_period[0]].sum(), 1)

    def backward(self, strategy: int, by_log_ratio: FloatArray) -> list[OnRows]:
        chain = self.fit.chain
        by_log_odds = self._ratio_slopes[strategy] * by_log_ratio[:, None]
        fitted = self.sample.among(chain.sample)  # a treatment that the past decides has no odds
        return chain.backward(OnRows(self.sample.rows[fitted], take_rows(by_log_odds, fitted)))

    @cached_property
    def _ratio_slopes(self) -> list[FloatArray]:
        """For each strategy, the derivatives of the log ratios in the log odds of each later arm."""
        chances, own = self.fit.chances, self.sample.treatment.astype(np.intp)[:, None]
        is_own = np.arange(chances.shape[1]) == own
        leading_here = (chances * (given == own) for given in self.arms_given)
        return [over(each[:, 1:], each.sum(axis=1, keepdims=True)) - is_own[:, 1:] for each in leading_here]


@dataclass(frozen=True, eq=False)
class PeriodAnalysis(Analysis[PeriodWeighting]):
    """That of long data. Its `outcome` is the plain column, and the estimator takes the `period_outcome`."""

    period_outcome: PeriodOutcome
