"""What weighting, matching and strata for a binary treatment have in common."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
lazy from matplotlib.figure import Figure

from gpsvar.data.errors import InputError, counted, listed
from gpsvar.data.estimands import ESTIMANDS, read_estimand
from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.labels import GivenLabels, Labels, arm_names, treatment_name
from gpsvar.data.notes import Note, Severity, fact
from gpsvar.data.outcome import Outcome, OutcomeOptions
from gpsvar.description.design import DesignSettings, WeightsDescription
from gpsvar.design.balance.report import Tables
from gpsvar.design.balance.tables import arm_counts, arm_differences, arm_tables, describe_arm_balance
from gpsvar.design.design import Design, Range, in_range
from gpsvar.inference.influence import ScoreFactor
from gpsvar.numerics.arrays import BoolArray, FloatArray
from gpsvar.numerics.moments import effective_sample_size
from gpsvar.outcome.expected_treatment import searched_chances
from gpsvar.report.plots.scores import draw_arms_overlap, draw_overlap
from gpsvar.results.arms import Comparisons
from gpsvar.results.effect import Effect, estimate_effect
from gpsvar.results.survival import Survival, estimate_survival
from gpsvar.stages import ArmWeighting, ScoreFit

RARE = 0.02  # a chance of an arm below which a unit's outcome there is mostly extrapolated
MOST_STRANDED = 0.02  # the share of a target population that may have no counterpart in the other arm


@dataclass(eq=False, repr=False, kw_only=True)
class ScoreDesign(Design[ScoreFit, ArmWeighting]):
    """A design for arms."""

    estimand: str
    score_range: Range | None
    focal: Any = None

    def _weigh(self, fit: ScoreFit, notes: tuple[str, ...]) -> ArmWeighting:
        """The design on the rows in range, with these notes after its own."""
        raise NotImplementedError

    def _build(self) -> ArmWeighting:
        self._estimand = read_estimand(self.estimand, self._fit.sample, self.focal)
        scores = self._fit.chances if self._fit.sample.several_arms else self._fit.scores
        keep, notes = in_range("score_range", self.score_range, scores)
        fit = self._fit.take(keep)
        sample, counts = fit.sample, np.bincount(fit.sample.treatment.astype(np.intp), minlength=fit.chances.shape[1])
        if not counts.all():
            raise InputError(
                f"A design needs {'every arm' if sample.several_arms else 'both arms'}, but none of the "
                f"{counted(len(sample))} in use is in the {sample.levels[int(counts.argmin())]} arm. Merge any "
                f"subgroups, or widen any score_range: the scores run from {scores.min():.4g} to {scores.max():.4g}."
            )
        return self._weigh(fit, notes)

    def _stranded(self, fit: ScoreFit, target: FloatArray) -> BoolArray:
        """The rows of the target population that have no one to stand for them in the other arm."""
        return np.zeros_like(fit.isolated) if self._estimand.follows_chances else fit.isolated & (target > 0)

    def _check_support(self, fit: ScoreFit, target: FloatArray) -> tuple[str, ...]:
        """A note on stranded rows, or a refusal if they are more than a small part of the target population."""
        stranded = self._stranded(fit, target)
        if not stranded.any():
            return ()
        share = target[stranded].sum() / target.sum()
        several = fit.sample.several_arms
        which = "some" if several else "the"
        cause = f"{listed(fit.isolating_terms)} there is no one in {which} other arm like {counted(stranded.sum())}"
        if share > MOST_STRANDED * (1 + 1e-9):
            arms = {0, 1} if several else set(fit.sample.treatment[stranded])
            other = "".join(f'estimand="{e.name}", ' for e in ESTIMANDS.values() if e.focal not in {None, *arms})
            merge = "Merge rare levels, drop" if any("[" in name for name in fit.isolating_terms) else "Drop"
            raise InputError(
                f"The {self.estimand} needs {'every arm' if several else 'both arms'} in {1 - MOST_STRANDED:.0%} of "
                "its target population, but "
                f"because of {cause} of it ({share:.1%}). {merge} those rows or that term, or use "
                f'{other}estimand="ATO" or a score_range.'
            )
        return (
            Note(
                f"Because of {cause} of the target population ({100 * share:.2g}%). Such rows stay in, and only an "
                "outcome model can speak for their outcome in that arm.",
                Severity.NO_COUNTERPART,
                share,
            ),
        )

    def _target(self, fit: ScoreFit) -> FloatArray:
        """Each row's weight in the estimand's population. For the ATT that is the treated rows themselves."""
        return self._estimand.target(fit.chances, fit.sample.treatment, fit.sample.weights)

    def _factor(self, fit: ScoreFit, weights: FloatArray, free: BoolArray | None = None) -> ScoreFactor:
        """Weights that move with the scores as inverse probability weights do, but for those that are not `free`."""
        estimand = self._estimand
        slope = estimand.weight_slope(fit.chances, fit.sample.treatment)
        target_slope = estimand.tilt_slope(fit.chances) if estimand.follows_chances else None
        return ScoreFactor(
            weights, fit.chain, fit.sample.rows, slope if free is None else slope * free[:, None], target_slope
        )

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
        options = OutcomeOptions(
            cause=cause,
            censoring=censoring,
            learner=learner,
            folds=folds,
            seed=seed,
            small_sample=small_sample,
            family=family,
            person_time=person_time,
            trials=trials,
            horizon=horizon,
        )
        compared = Comparisons(self._fit.sample, reference)
        analyses = partial(self._analyses, options.read(self._weighting.sample, outcome))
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
        options = OutcomeOptions(
            cause=cause,
            censoring=censoring,
            learner=learner,
            folds=folds,
            seed=seed,
            small_sample=small_sample,
            over_time=True,
        )
        analyses = self._analyses(options.read(self._weighting.sample, outcome), by)
        return estimate_survival(analyses, Comparisons(self._fit.sample, reference), times)

    def plot(self, *, labels: GivenLabels = None, ax: Any = None) -> Figure:
        """The scores in each arm, before and after the design. For three or more arms, after it.

        `labels` renames columns, levels and arms, as for ``table_one``.
        """
        return plot_overlap(self._weighting.fit, self._weighting.weights, labels, ax)

    def _added_columns(self) -> dict[str, Any]:
        fit = self._weighting.fit
        if fit.sample.several_arms:
            return {f"score_{level}": fit.chances[:, arm] for arm, level in fit.sample.levels.items()}
        return {"score": fit.scores}

    def _tables(self, covariates: Matrix) -> Tables:
        return arm_tables(covariates, self._weighting.sample, self._weighting.weights, self._estimand)

    def _imbalance(self) -> FloatArray:
        return self._differences[1]

    @cached_property
    def _differences(self) -> FloatArray:
        return arm_differences(self._weighting.sample, self._weighting.weights, self._estimand)

    @property
    def _doubly_robust(self) -> bool:
        """Matches and strata leave a bias that only the outcome model removes."""
        return False

    @cached_property
    def _settings(self) -> DesignSettings:
        focal = self._weighting.focal
        return DesignSettings(
            self._name,
            self._options,
            self._doubly_robust,
            self.score_range,
            estimand=self.estimand,
            focal=self.focal,
            focal_arm=None if focal is None else self._fit.sample.levels[focal],
        )

    def _describe_weights(self, used: ArmWeighting, outcome: Outcome) -> WeightsDescription:
        own, covariates = self._weighting, self._weighting.sample.covariates
        from_scores = [factor for factor in used.factors if isinstance(factor, ScoreFactor)]
        weights = used.weights * outcome.observed
        arm_means = np.bincount(own.arms, weights) / np.bincount(own.arms, weights > 0)
        return WeightsDescription(
            self._describe_method(used),
            describe_arm_balance(covariates, self._differences) if covariates.columns else None,
            np.array([effective_sample_size(own.weights[own.arms == arm]) for arm in own.sample.levels]),
            stranded_rows=int(self._stranded(own.fit, own.target).sum()),
            bounded_rows=int(np.sum(used.factors[0].values < own.factors[0].values * (1 - 1e-9))),
            largest_weight=float(np.max(weights / arm_means[own.arms])),
            from_scores=bool(from_scores),
            carries_scores=any(factor.weight_slope.any() for factor in from_scores),
        )

    def _counts(self) -> pd.DataFrame:
        return arm_counts(self._weighting.sample, self._weighting.weights)

    def _outcome_cautions(self, outcome: Outcome) -> list[str]:
        return [*self._own_sizes(outcome), *self._hidden_gaps(outcome)]

    def _own_sizes(self, outcome: Outcome) -> list[str]:
        """Why a result's effective sizes are not the design's, if they are not."""
        design, unit = self._weighting, "trials" if outcome.trials_name else "person-time"
        reasons = {
            "its largest weights are bounded": np.any(self._weighting_for(outcome).weights < 0.99 * design.weights),
            "rows with no outcome drop out": not outcome.observed.all(),
            f"rows count by their {unit}": np.ptp(outcome.person_time) > 0,
        }
        if not any(reasons.values()):
            return []
        sizes = ", ".join(
            f"{effective_sample_size(design.weights[design.arms == arm]):,.0f} {name}"
            for arm, name in design.sample.levels.items()
        )
        why = " and ".join(reason for reason, holds in reasons.items() if holds)
        return [fact("Design's own sizes", f"{sizes}. For the estimate, {why}.")]

    def _cautions(self) -> list[str]:
        advice = '. Consider a score_range, or estimand="ATO".'
        return self._poor_overlap(self._weighting.fit.chances.T, 0.01, advice)

    def _hidden_gaps(self, outcome: Outcome) -> list[str]:
        """Poor overlap that the scores miss and the search for the treatment finds, as under a rule of eligibility."""
        if not outcome.searched or self._cautions():
            return []
        advice = (
            ", by bends or products that the treatment's formula lacks. See outcome_model.expected_treatment, and add "
            "those terms or leave out the rows that could not have had every arm."
        )
        return self._poor_overlap(searched_chances(self._with_expected_treatment), 0.1, advice)

    def _poor_overlap(self, chances: Iterable[FloatArray], allowed: float, ending: str) -> list[str]:
        """A note, if over the `allowed` share of the target population has a rare arm."""
        # The focal arm stands for itself, however small its chance.
        chance = reduce(np.minimum, (column for arm, column in enumerate(chances) if arm != self._estimand.focal))
        share = np.average(chance < RARE, weights=self._weighting.target)
        if self._estimand.follows_chances or share <= allowed:
            return []
        finding = f"Poor overlap: {share:.0%} of the target population has under a {RARE:.0%} chance of one arm"
        return [Note(finding + ending, Severity.OVERLAP, share)]


# The plot of some scores in each arm.


def plot_overlap(fit: ScoreFit, after: FloatArray | None, labels: GivenLabels, ax: Any) -> Figure:
    """Under the sampling weights, and under any weights `after` a design. Several arms get only the later."""
    sample = fit.sample
    words = Labels(labels, sample.frame, sample.names)
    name, arms = treatment_name(sample, words), arm_names(sample, words, capital=True)
    if not sample.several_arms:
        return draw_overlap(fit.scores, sample.treatment, sample.weights, after, name, ax, arms)
    weights, levels = sample.weights if after is None else after, dict(zip(sample.levels, arms, strict=True))
    return draw_arms_overlap(fit.chances, sample.treatment, weights, name, levels, ax)
