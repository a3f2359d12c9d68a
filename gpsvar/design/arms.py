"""Designs for two or more arms: their target population, their questions, and their cautions about overlap."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy from matplotlib.figure import Figure

from gpsvar.data.errors import InputError, counted, listed
from gpsvar.data.estimands import ESTIMANDS, Estimand, read_estimand
from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.labels import GivenLabels, Labels, arm_names, treatment_name
from gpsvar.data.notes import Note, Severity, fact
from gpsvar.data.outcome import Outcome
from gpsvar.data.rows import Loss
from gpsvar.data.sample import Sample
from gpsvar.description.design import DesignMethod, DesignSettings, WeightsDescription
from gpsvar.design.balance.tables import BalanceTables, arm_differences, arm_tables, describe_arm_balance
from gpsvar.design.design import Design, Range, in_range
from gpsvar.inference.influence import ScoreFactor, WeightFactor
from gpsvar.numerics.arrays import BoolArray, FloatArray
from gpsvar.numerics.moments import effective_sample_size
from gpsvar.outcome.expected_treatment import searched_chances
from gpsvar.report.plots.scores import draw_arms_overlap, draw_overlap
from gpsvar.results.arms import MOST_RARE, RARE, Comparisons
from gpsvar.results.effect import Effect, estimate_effect
from gpsvar.results.survival import Survival, estimate_survival
from gpsvar.stages import ArmWeighting, ScoreFit

# Rules of thumb. tests/design/test_odd_rows.py tests the first, and tests/outcome/test_expected_treatment.py the last.
MOST_STRANDED = 0.02  # the share of a target population that may have no counterpart in the other arm
MOST_RARE_IF_SEARCHED = 0.1  # in place of MOST_RARE, where the chances come from a search for the treatment's terms


@dataclass(frozen=True, eq=False)
class ArmPopulation:
    """The rows in the range of scores, and the population for which each arm is to stand."""

    fit: ScoreFit
    estimand: Estimand
    target: FloatArray  # each row's weight in the population. For the ATT that is the treated rows themselves
    range_notes: tuple[str, ...]

    @property
    def sample(self) -> Sample:
        return self.fit.sample

    def weighting(self, factors: Sequence[WeightFactor], notes: Sequence[str] = ()) -> ArmWeighting:
        """The design whose weights are the product of these factors, of which the first has the sampling weights."""
        notes = (*notes, *self.notes())
        return ArmWeighting(self.sample, tuple(factors), self.target, notes, self.fit, self.estimand.focal)

    def score_factor(self, weights: FloatArray, free: BoolArray | None = None) -> ScoreFactor:
        """Weights that move with the scores as inverse probability weights do, but for those that are not `free`."""
        fit, estimand = self.fit, self.estimand
        slope = estimand.weight_slope(fit.chances, fit.sample.treatment)
        if free is not None and not free.all():
            slope = slope * free[:, None]
        target_slope = estimand.tilt_slope(fit.chances) if estimand.follows_chances else None
        return ScoreFactor(weights, fit.chain, fit.sample.rows, slope, target_slope)

    @cached_property
    def stranded(self) -> BoolArray:
        """The rows of the target population that have no one to stand for them in the other arm."""
        if self.estimand.follows_chances:
            return np.zeros_like(self.fit.isolated)
        return self.fit.isolated & (self.target > 0)

    def notes(self) -> tuple[str, ...]:
        """Notes on the rows that are stranded or out of range. Too many stranded rows are refused."""
        if not self.stranded.any():
            return self.range_notes
        self.check_support()
        share = self._stranded_share
        text = (
            f"Because of {self._stranding_cause} of the target population ({100 * share:.2g}%). Such rows stay in, "
            "and only an outcome model can speak for their outcome in that arm."
        )
        return Note(text, Severity.NO_COUNTERPART, share), *self.range_notes

    def check_support(self) -> None:
        """Refuse a target population of which more than a small part is stranded."""
        if not self.stranded.any() or self._stranded_share <= MOST_STRANDED * (1 + 1e-9):
            return
        several = self.sample.several_arms
        arms = {0, 1} if several else set(self.sample.treatment[self.stranded])
        others = "".join(f'estimand="{e.name}", ' for e in ESTIMANDS.values() if e.focal not in {None, *arms})
        drop = "Merge rare levels, drop" if any("[" in name for name in self.fit.isolating_terms) else "Drop"
        raise InputError(
            f"The {self.estimand.name} needs {'every arm' if several else 'both arms'} in {1 - MOST_STRANDED:.0%} of "
            f"its target population, but because of {self._stranding_cause} of it ({self._stranded_share:.1%}). "
            f'{drop} those rows or that term, or use {others}estimand="ATO" or a score_range.'
        )

    @property
    def _stranded_share(self) -> float:
        return self.target[self.stranded].sum() / self.target.sum()

    @property
    def _stranding_cause(self) -> str:
        other_arm = "some other arm" if self.sample.several_arms else "the other arm"
        return f"{listed(self.fit.isolating_terms)} there is no one in {other_arm} like {counted(self.stranded.sum())}"


@dataclass(eq=False, repr=False, kw_only=True)
class ScoreDesign(Design[ScoreFit, ArmPopulation, ArmWeighting]):
    """A design for arms."""

    estimand: str = "ATE"
    score_range: Range | None = None
    focal: Any = None

    def effect(
        self,
        outcome: str,
        *,
        family: Any = None,
        person_time: str | None = None,
        trials: str | None = None,
        horizon: float | None = None,
        cause: int | None = None,
        censoring: str | None = None,
        learner: Any = None,
        folds: int = 10,
        seed: int = 0,
        by: Hashable | None = None,
        reference: Any = None,
        small_sample: bool = True,
    ) -> Effect:
        """Estimate the effect of the treatment in the design's target population.

        Parameters
        ----------
        outcome : str
            ``"y"`` adds a searched outcome model to the design. ``"y ~ age + bs(bmi, df=4)"`` is the
            textbook augmented estimator, with those terms in each arm. ``"y ~ 1"`` uses the design alone.
        family : {"gaussian", "binomial", "poisson"} or statsmodels family, optional
            A 0/1, boolean or yes/no outcome is binomial, and any other Gaussian.
        person_time : str, optional
            A column. The outcome is then a count, and estimates are events for each unit of person-time.
        trials : str, optional
            A column. The outcome then counts events out of that many.
        horizon : float, optional
            For ``"Surv(time, event)"`` in the place of ``"y"``. The outcome is then the risk by that time.
        cause : int, optional
            With competing events, the value of `event` that counts. 0 is censored.
        censoring : str, optional
            Terms for the model of censoring, or of a missing outcome, to which the treatment is added. By default it
            has the covariates and their products with the treatment, and with ``"y ~ 1"`` there is none.
        learner : scikit-learn estimator, optional
            An outcome model, cross-fitted in `folds` folds drawn with `seed`.
        by : str, optional
            A column. The design and the outcome model are redone within each of its subgroups. One that cannot
            be estimated gets empty cells and a note.
        reference : optional
            Among three or more arms, the level against which the others are set. By default it is the first.
        small_sample : bool
            Whether the errors allow for leverage and for few events or clusters. False gives the plain sandwich.

        Examples
        --------
        >>> import gpsvar as gv
        >>> fit = gv.PropensityModel.from_formula("qsmk ~ age + sex + wt71", gv.datasets.load_nhefs()).fit()
        >>> list(fit.weight().effect("death").summary_frame().index)
        ['treated', 'control', 'difference', 'ratio', 'odds_ratio']
        """
        compared = Comparisons(self._fit.sample, reference)
        analyses = partial(self._analyses, self._read_outcome(outcome, locals()))
        return estimate_effect(analyses, compared, by)

    def survival(
        self,
        outcome: str,
        times: ArrayLike | None = None,
        *,
        cause: int | None = None,
        censoring: str | None = None,
        learner: Any = None,
        folds: int = 10,
        seed: int = 0,
        by: Hashable | None = None,
        reference: Any = None,
        small_sample: bool = True,
    ) -> Survival:
        """Estimate each arm's risk of an event over time, in the design's target population.

        The other options are those of `effect`.

        Parameters
        ----------
        outcome : str
            ``"Surv(time, event)"`` adds searched hazards to the design. ``"Surv(time, event) ~ age + sex"`` has
            a Cox model of those terms. ``"Surv(time, event) ~ 1"`` is the weighted Kaplan-Meier or Aalen-Johansen
            curve.
        times : array_like, optional
            When to report the risks. By default, up to twelve round times while each arm has enough rows at risk.

        Examples
        --------
        >>> import gpsvar as gv
        >>> data = gv.datasets.load_nhefs()
        >>> data["years"] = data["yrdth"].fillna(92) - 82
        >>> design = gv.PropensityModel.from_formula("qsmk ~ age + sex + wt71", data).fit().weight()
        >>> list(design.survival("Surv(years, death)", times=[5, 10]).summary_frame().loc[5].index)
        ['treated', 'control', 'difference', 'ratio']
        """
        analyses = self._analyses(self._read_outcome(outcome, locals() | {"over_time": True}), by)
        return estimate_survival(analyses, Comparisons(self._fit.sample, reference), times)

    def plot(self, *, labels: GivenLabels = None, ax: Any = None) -> Figure:
        """The scores in each arm, before and after the design. For three or more arms, after it.

        `labels` renames columns, levels and arms, as for ``table_one``.
        """
        return plot_overlap(self._weighting.fit, self._weighting.weights, labels, ax)

    # The target population

    def _target_population(self) -> ArmPopulation:
        estimand = read_estimand(self.estimand, self._fit.sample, self.focal)
        scores = self._fit.chances if self._fit.sample.several_arms else self._fit.scores
        keep, notes = in_range("score_range", self.score_range, scores)
        fit = self._fit.take(keep)

        sample = fit.sample
        counts = np.bincount(sample.treatment.astype(np.intp), minlength=len(sample.levels))
        if not counts.all():
            raise InputError(
                f"A design needs {'every arm' if sample.several_arms else 'both arms'}, but none of the "
                f"{counted(len(sample))} in use is in the {sample.levels[int(counts.argmin())]} arm. Merge any "
                f"subgroups, or widen any score_range: the scores run from {scores.min():.4g} to {scores.max():.4g}."
            )
        return ArmPopulation(fit, estimand, estimand.target(fit.chances, sample.treatment, sample.weights), notes)

    def _out_of_range(self) -> list[Loss]:
        sample = self._fit.sample
        return [Loss("score out of range", sample.rows[~self._rows_among(sample)])]

    def _score_columns(self) -> dict[str, FloatArray]:
        fit = self._weighting.fit
        if fit.sample.several_arms:
            return {f"score_{level}": fit.chances[:, arm] for arm, level in fit.sample.levels.items()}
        return {"score": fit.scores}

    # Balance

    def _tables(self, covariates: Matrix) -> BalanceTables:
        return arm_tables(covariates, self._weighting.sample, self._weighting.weights, self._population.estimand)

    def _imbalance(self) -> FloatArray:
        return np.abs(self._differences[1])

    @cached_property
    def _differences(self) -> FloatArray:
        return arm_differences(self._weighting.sample, self._weighting.weights, self._population.estimand)

    # The description

    @cached_property
    def _settings(self) -> DesignSettings:
        focal = self._weighting.focal
        return DesignSettings(
            self._adjustment.name,
            self._options,
            self._adjustment.doubly_robust,
            self.score_range,
            estimand=self.estimand,
            focal=self.focal,
            focal_arm=None if focal is None else self._fit.sample.levels[focal],
        )

    def _describe_weights(self, method: DesignMethod, used: ArmWeighting, outcome: Outcome) -> WeightsDescription:
        own, covariates = self._weighting, self._weighting.sample.covariates
        score_factors = [factor for factor in used.factors if isinstance(factor, ScoreFactor)]
        weights = used.weights * outcome.observed
        arm_means = np.bincount(own.arms, weights) / np.bincount(own.arms, weights > 0)
        return WeightsDescription(
            method,
            describe_arm_balance(covariates, self._differences) if covariates.columns else None,
            np.array(self._effective_sizes()),
            stranded_rows=int(replace(self._population, target=own.target).stranded.sum()),
            bounded_rows=int(np.sum(used.factors[0].values < own.factors[0].values * (1 - 1e-9))),
            largest_weight=float(np.max(weights / arm_means[own.arms])),
            from_scores=bool(score_factors),
            carries_scores=any(factor.weight_slope.any() for factor in score_factors),
        )

    def _effective_sizes(self) -> list[float]:
        own = self._weighting
        return [effective_sample_size(own.weights[own.arms == arm]) for arm in own.sample.levels]

    # Cautions

    def _cautions(self) -> list[str]:
        advice = '. Consider a score_range, or estimand="ATO".'
        return self._poor_overlap(self._weighting.fit.chances.T, MOST_RARE, advice)

    def _outcome_cautions(self, weighting: ArmWeighting, outcome: Outcome) -> list[str]:
        return [*self._own_sizes(weighting, outcome), *self._hidden_poor_overlap(outcome)]

    def _own_sizes(self, weighting: ArmWeighting, outcome: Outcome) -> list[str]:
        """Why a result's effective sizes are not the design's, if they are not."""
        reasons = []
        if np.any(weighting.weights < 0.99 * self._weighting.weights):
            reasons.append("its largest weights are bounded")
        if not outcome.observed.all():
            reasons.append("rows with no outcome drop out")
        if np.ptp(outcome.person_time) > 0:
            reasons.append(f"rows count by their {'trials' if outcome.trials_name else 'person-time'}")
        if not reasons:
            return []

        names = self._weighting.sample.levels.values()
        sizes = ", ".join(f"{size:,.0f} {name}" for size, name in zip(self._effective_sizes(), names, strict=True))
        return [fact("Design's own sizes", f"{sizes}. For the estimate, {' and '.join(reasons)}.")]

    def _hidden_poor_overlap(self, outcome: Outcome) -> list[str]:
        """Poor overlap that the scores miss and the search for the treatment finds, as under a rule of eligibility."""
        if not outcome.searched or self._cautions():
            return []
        advice = (
            ", by bends or products that the treatment's formula lacks. See outcome_model.expected_treatment, and add "
            "those terms or leave out the rows that could not have had every arm."
        )
        return self._poor_overlap(searched_chances(self._with_expected_treatment), MOST_RARE_IF_SEARCHED, advice)

    def _poor_overlap(self, chances: Iterable[FloatArray], allowed: float, ending: str) -> list[str]:
        """A note, if over the `allowed` share of the target population has a rare arm."""
        estimand = self._population.estimand
        if estimand.follows_chances:
            return []

        # The focal arm stands for itself, however small its chance.
        least = reduce(np.minimum, (column for arm, column in enumerate(chances) if arm != estimand.focal))
        share = np.average(least < RARE, weights=self._weighting.target)
        if share <= allowed:
            return []
        text = f"Poor overlap: {share:.0%} of the target population has under a {RARE:.0%} chance of one arm"
        return [Note(text + ending, Severity.OVERLAP, share)]


def plot_overlap(fit: ScoreFit, after: FloatArray | None, labels: GivenLabels, ax: Any) -> Figure:
    """The scores in each arm, under the sampling weights and any `after` a design. Several arms get only the later."""
    sample = fit.sample
    words = Labels(labels, sample.frame, sample.names)
    name = treatment_name(sample, words)
    arms = arm_names(sample, words, capital=True)
    if not sample.several_arms:
        return draw_overlap(fit.scores, sample.treatment, sample.weights, after, name, ax, arms)

    weights = sample.weights if after is None else after
    levels = dict(zip(sample.levels, arms, strict=True))
    return draw_arms_overlap(fit.chances, sample.treatment, weights, name, levels, ax)
