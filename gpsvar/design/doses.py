"""Designs for a dose: their target population, their questions, and their cautions about balance."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
lazy from matplotlib.figure import Figure

from gpsvar.data.errors import InputError, check_flag, check_number, counted
from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.labels import GivenLabels, Labels, treatment_name
from gpsvar.data.notes import Note, Severity
from gpsvar.data.outcome import Outcome
from gpsvar.data.rows import Loss
from gpsvar.data.sample import Sample
from gpsvar.description.design import DesignDescription, DesignMethod, DesignSettings, WeightsDescription
from gpsvar.design.balance.along_dose import DoseBalance
from gpsvar.design.balance.report import THRESHOLD, imbalance_notes
from gpsvar.design.balance.tables import BalanceTables, describe_dose_balance, dose_tables
from gpsvar.design.design import Design, Range, exceeding, in_range
from gpsvar.estimators.dose_grid import NEAR
from gpsvar.estimators.policy_rules import read_policy
from gpsvar.estimators.survival import at_horizon
from gpsvar.inference.influence import WeightFactor
from gpsvar.inference.shared_doses import check_shared_doses
from gpsvar.numerics.arrays import BoolArray, FloatArray
from gpsvar.numerics.dose_distribution import TAIL
from gpsvar.numerics.error_shapes import ErrorShape
from gpsvar.numerics.moments import more_than_two_values
from gpsvar.numerics.parallel import one_thread
from gpsvar.report.plots.scores import draw_dose_weights
from gpsvar.results.dose_response import DoseResponse, estimate_dose_response
from gpsvar.results.policy import Policy, estimate_policy
from gpsvar.results.subgroups import Subgroups
from gpsvar.results.trend import Trend, estimate_trend
from gpsvar.stages import Analysis, DoseFit, DoseWeighting

SMALL = 100  # an effective size that gets a note, if it is also under half the rows. A rule of thumb


@dataclass(frozen=True, eq=False)
class DosePopulation:
    """The rows in the range of doses, for all of whom the rows at each dose are to stand."""

    eligible: DoseFit  # every row with any common support that was asked for, whatever its dose
    within: BoolArray  # those of them in the range
    span: tuple[float, float]  # the doses that count as within the data
    notes: tuple[str, ...]
    ends: tuple[float, float] | None = None  # of common support

    @cached_property
    def fit(self) -> DoseFit:
        return self.eligible.take(self.within)

    @property
    def sample(self) -> Sample:
        return self.fit.sample

    def weighting(self, factors: Sequence[WeightFactor], notes: Sequence[str] = ()) -> DoseWeighting:
        """The design whose weights are the product of these factors, of which the first has the sampling weights."""
        notes = (*notes, *self.notes)
        return DoseWeighting(self.sample, tuple(factors), self.sample.weights, notes, self.fit, self.span)

    def chance_of_range(self, errors: ErrorShape) -> FloatArray:
        """Each row's chance of a dose in the range. Its GPS among the rows in range is its density over that."""
        fit, dose = self.eligible, self.eligible.sample.treatment
        low, high = dose[self.within].min(), dose[self.within].max()

        # The range ends halfway to the nearest dose left out, which matters where doses are rounded.
        below = dose[dose < low].max(initial=-np.inf)
        above = dose[dose > high].min(initial=np.inf)
        start = np.nextafter(below, np.inf) if below == fit.heap else (low + below) / 2
        return fit.chance_between(start, (high + above) / 2, errors)[self.within]


@dataclass(eq=False, repr=False, kw_only=True)
class DoseDesign(Design[DoseFit, DosePopulation, DoseWeighting]):
    """A design for a dose."""

    dose_range: Range | None = None
    common_support: bool = False
    _ends: tuple[float, float] | None = None  # of common support. A subgroup is given those of the whole sample

    def dose_response(
        self,
        outcome: str,
        *,
        doses: ArrayLike | None = None,
        bandwidth: float | None = None,
        reference: float | None = None,
        scale: str = "difference",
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
        small_sample: bool = True,
    ) -> DoseResponse:
        """Estimate the mean outcome had everyone been given each dose.

        Parameters
        ----------
        outcome : str
            ``"y"`` adds a searched outcome model to the design. ``"y ~ age + bs(bmi, df=4)"`` uses those
            terms and a regression spline in the dose. ``"y ~ 1"`` uses the design alone.
        doses : array_like, optional
            Where to report the curve. By default a dose's own values if they are few, or else any heap and round
            numbers over the central 90% of the rest.
        bandwidth : float, optional
            The standard deviation of the smoother's kernel, in units of the dose.
        reference : float, optional
            A dose against which to report the others.
        scale : {"difference", "ratio", "odds_ratio"}
            How to compare them.
        family : {"gaussian", "binomial", "poisson"} or statsmodels family, optional
            A 0/1, boolean or yes/no outcome is binomial, and any other Gaussian.
        person_time : str, optional
            A column. The outcome is then a count, and the curve is in events for each unit of person-time.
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
        small_sample : bool
            Whether the errors allow for leverage and for few events or clusters. False gives the plain sandwich.

        Examples
        --------
        >>> import gpsvar as gv
        >>> smokers = gv.datasets.load_nhefs().query("qsmk == 0")
        >>> fit = gv.GPSModel.from_formula("smkintensity82_71 ~ age + sex + smokeintensity", smokers).fit()
        >>> fit.weight().dose_response("wt82_71", doses=[-10, 0, 10]).summary_frame().shape
        (3, 8)
        """
        if bandwidth is not None:
            check_number("bandwidth", bandwidth, 0)
        analyses = _completed(self._analyses(self._read_outcome(outcome, locals()), by))
        return estimate_dose_response(analyses, doses=doses, bandwidth=bandwidth, reference=reference, scale=scale)

    def trend(
        self,
        outcome: str,
        per: float = 1,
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
        small_sample: bool = True,
    ) -> Trend:
        """Estimate one effect for `per` more units of dose: a weighted mean of the slopes, which needs no overlap.

        It uses the GPS's mean dose and the design's target population, so it is the same after ``weight`` and
        ``match``. The other options are those of `dose_response`. Written terms give least squares for a Gaussian
        outcome.

        Examples
        --------
        >>> import gpsvar as gv
        >>> fit = gv.GPSModel.from_formula("smkintensity82_71 ~ age + smokeintensity", gv.datasets.load_nhefs()).fit()
        >>> list(fit.weight().trend("death", per=10).summary_frame().index)
        ['difference', 'ratio']
        """
        if not check_number("per", per, -np.inf):
            raise InputError("per is the change in the dose whose effect is wanted, and cannot be 0.")
        analyses = partial(self._unweighted_analyses, self._read_outcome(outcome, locals()))
        return estimate_trend(analyses, float(per), by)

    def policy(
        self,
        outcome: str,
        *,
        shift: ArrayLike | None = None,
        multiply: ArrayLike | None = None,
        at_most: ArrayLike | None = None,
        at_least: ArrayLike | None = None,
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
        small_sample: bool = True,
    ) -> Policy:
        """Estimate the mean outcome had each row's own dose been changed by a rule, and the total change.

        It uses the GPS and the design's target population, so it is the same after ``weight`` and ``match``. No
        policy takes a dose past the lowest or highest observed. The other options are those of `dose_response`.

        Parameters
        ----------
        shift, multiply, at_most, at_least : float or list
            One of them: add to each dose, multiply it, or hold it to a limit. A list gives several, with a band.

        Examples
        --------
        >>> import gpsvar as gv
        >>> fit = gv.GPSModel.from_formula("smokeintensity ~ age + sex", gv.datasets.load_nhefs()).fit()
        >>> list(fit.weight().policy("death", at_most=20).summary_frame().index)
        ['observed', 'policy', 'difference', 'ratio', 'total']
        """
        rules = read_policy(shift=shift, multiply=multiply, at_most=at_most, at_least=at_least)
        analyses = partial(self._unweighted_analyses, self._read_outcome(outcome, locals()))
        return estimate_policy(analyses, rules, by)

    def plot(self, *, labels: GivenLabels = None, ax: Any = None) -> Figure:
        """The weights against the dose, which `labels` may rename."""
        sample = self._weighting.sample
        name = treatment_name(sample, Labels(labels, sample.frame, sample.names))
        return draw_dose_weights(sample.treatment, self._weighting.weights, name, ax)

    def _unweighted_analyses(self, outcome: Outcome, by: Hashable | None) -> Subgroups[Analysis[DoseWeighting]]:
        """The analyses in the design's target population, without its weights or what it says of them."""
        settings = self._settings_with(outcome)
        settings = replace(settings, design=replace(settings.design, name="the GPS, in the design's target population"))

        def unweighted(subgroup: Self) -> Analysis[DoseWeighting]:
            analysis = self._analysis(subgroup, outcome, settings)
            notes = [*analysis.design.fit.notes, *analysis.design.sample.notes]
            if self._rows_out_of_range:
                left_out = counted(self._rows_out_of_range)
                notes.insert(0, f"The target population is the design's, which leaves out {left_out}.")
            describe = partial(DesignDescription, notes, subgroup._rows_out_of_range)
            return replace(analysis, design=analysis.design.population, describe_design=describe)

        return _completed(self._with_person_time(outcome, by).map(unweighted))

    # The target population

    def _target_population(self) -> DosePopulation:
        check_flag("common_support", self.common_support)
        fit, dose = self._fit, self._fit.sample.treatment
        within, notes = in_range("dose_range", self.dose_range, dose)
        span = self._span(within)
        if not self.common_support:
            return DosePopulation(fit, within, span, notes)

        if self.dose_range is None:
            raise InputError("common_support=True needs the doses that all must be able to get. Pass dose_range= too.")
        low, high = self._ends or span
        able = (fit.chance_below(low) >= TAIL) & (fit.chance_below(high) <= 1 - TAIL)
        kept = within & able
        if len(np.unique(dose[kept])) < 3:
            raise InputError(
                f"common_support=True keeps those who could have had any dose from {low:g} to {high:g}, and only "
                f"{kept.sum()} of the {counted(within.sum())} in that range could. Narrow the dose_range."
            )
        note = (
            f"Of the {counted(within.sum())} in range, left out {np.sum(within & ~able):,} who could not have had "
            f"every dose from {low:g} to {high:g}. The target population is the other {kept.sum():,}."
        )
        return DosePopulation(fit.take(able), within[able], self._span(kept), (*notes, note), (low, high))

    def _span(self, keep: BoolArray) -> tuple[float, float]:
        """The doses that count as within the data of these rows."""
        dose = self._fit.sample.treatment
        if not more_than_two_values(dose[keep]):
            raise InputError(
                f"A dose must have more than two values, and the {counted(keep.sum())} in use do not. "
                f"Use more of the observed doses, {dose.min():.7g} to {dose.max():.7g}."
            )
        low, high = dose[keep].min(), dose[keep].max()

        # A limit of the range is within the data if doses lie close to it on both sides.
        near = NEAR * (high - low)
        below, above = (None, None) if self.dose_range is None else self.dose_range
        if below is not None and max(low - near, dose.min()) <= below:
            low = below
        if above is not None and above <= min(high + near, dose.max()):
            high = above
        return float(low), float(high)

    def _redone(self, keep: BoolArray) -> Self:
        return replace(self, _fit=self._fit.take(keep), _ends=self._population.ends)

    def _out_of_range(self) -> list[Loss]:
        sample = self._fit.sample
        within, _ = in_range("dose_range", self.dose_range, sample.treatment)
        kept = self._rows_among(sample)
        return [Loss("dose out of range", sample.rows[~within]), Loss("no common support", sample.rows[~kept])]

    def _score_columns(self) -> dict[str, FloatArray]:
        return {"gps": self._weighting.fit.density(self._weighting.sample.treatment)}

    # Balance

    def _tables(self, covariates: Matrix) -> BalanceTables:
        return dose_tables(self._balance(covariates))

    def _imbalance(self) -> FloatArray:
        return np.abs(np.nan_to_num(self._own_balance.correlations[0]))

    @cached_property
    def _own_balance(self) -> DoseBalance:
        return self._balance(self._weighting.sample.covariates)

    def _balance(self, covariates: Matrix, time: FloatArray | float = 1.0) -> DoseBalance:
        design = self._weighting
        sample = replace(design.sample, weights=design.sample.weights * time)
        return DoseBalance(covariates, sample, design.weights * time, design.span, design.fit.heap)

    # The description

    @cached_property
    def _settings(self) -> DesignSettings:
        adjustment = self._adjustment
        options = self._options | {"ends of common support": self._population.ends}
        return DesignSettings(adjustment.name, options, adjustment.doubly_robust, self.dose_range, self.common_support)

    def _describe_weights(self, method: DesignMethod, used: DoseWeighting, outcome: Outcome) -> WeightsDescription:
        balance = describe_dose_balance(self._own_balance) if self._weighting.sample.covariates.columns else None
        return WeightsDescription(method, balance, np.array([self.ess]))

    # Cautions

    def _cautions(self) -> list[str]:
        rows = len(self._weighting.sample)
        notes = imbalance_notes(self._own_balance.hidden_imbalances(), THRESHOLD)
        if self.ess < min(SMALL, rows / 2):
            text = f"The effective sample size is small: {self.ess:.0f} of {counted(rows)}."
            notes.append(Note(text, Severity.SMALL, -self.ess))
        return notes

    def _outcome_cautions(self, weighting: DoseWeighting, outcome: Outcome) -> list[str]:
        """A rate is that of the person-time, in which the design need not be balanced."""
        if np.ptp(outcome.person_time) == 0:
            return []
        covariates = self._weighting.sample.covariates
        balance = self._balance(covariates, outcome.person_time)
        opening = f"Weighted by {outcome.time_name or outcome.trials_name}, the design is"
        notes = imbalance_notes(balance.hidden_imbalances(), THRESHOLD, opening)

        sizes = np.abs(balance.correlations[0])
        if sizes.max(initial=0) <= THRESHOLD:
            return notes
        verdict = "not balanced" if balance.correlation_excess() > 0 else "uneven, though within chance"
        return [Note(f"{opening} {verdict}: {exceeding(sizes, covariates)}.", Severity.IMBALANCE, sizes.max()), *notes]


@one_thread
def _completed(analyses: Subgroups[Analysis[DoseWeighting]]) -> Subgroups[Analysis[DoseWeighting]]:
    """With a time to an event replaced by its pseudo-outcome, which is then like any other; and checked."""
    analyses = analyses.map(
        lambda each: replace(each, outcome=at_horizon(each.design, each.outcome)) if each.outcome.follow_up else each
    )
    for each in analyses.values.values():  # clusters that one subgroup shows are in the others too, so it refuses all
        check_shared_doses(each.design.sample, each.outcome, tests=len(analyses.values))
    return analyses
