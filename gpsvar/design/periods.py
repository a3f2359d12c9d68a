"""Designs for long data: strategies for arms, and a dose over time."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from inspect import signature
from typing import Any, Never

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
lazy from matplotlib.figure import Figure

from gpsvar.data.errors import InputError, counted
from gpsvar.data.labels import GivenLabels
from gpsvar.data.outcome import OutcomeOptions
from gpsvar.data.periods import PeriodOutcome, check_rules_come_first, read_period_outcome, read_strategies
from gpsvar.description.design import DesignDescription, DesignSettings, StrategyWeights
from gpsvar.description.outcome import OutcomeSettings
from gpsvar.description.result import Settings
from gpsvar.design.balance.measures import THRESHOLD
from gpsvar.design.balance.periods import PeriodBalance
from gpsvar.design.balance.table_one import TableOne
from gpsvar.design.design import subgroup_rows, terms_of_models
from gpsvar.design.followers import PeriodFlow, PeriodWeights, design_summary, first_table_one
from gpsvar.estimators.period_policies import PolicyWeighting
from gpsvar.estimators.policy_rules import read_policy
from gpsvar.numerics.arrays import BoolArray
from gpsvar.numerics.parallel import one_thread
from gpsvar.report.summary import Reported, Summary
from gpsvar.results.arms import RARE, StrategyComparisons
from gpsvar.results.msm import MarginalStructuralModel, fit_msm
from gpsvar.results.period_policy import PeriodPolicy, estimate_period_policy
from gpsvar.results.strategies import (
    StrategyEffect,
    StrategySurvival,
    estimate_strategy_effect,
    estimate_strategy_survival,
)
from gpsvar.results.subgroups import Subgroups
from gpsvar.stages import DoseFit, PeriodAnalysis, PeriodWeighting, ScoreFit, StrategyWeighting

NO_ONE_DOSE = (
    "each person has several. For a dose, use policy(), which changes it in every period, or msm() with a term such as "
    "cummean(dose). For arms, use effect() or survival()."
)


class PeriodDesign[Fit: (ScoreFit, DoseFit)](Reported):
    """Weights for a treatment that changes over time, from the ``weight`` of a model of long data."""

    def __init__(self, fit: Fit) -> None:
        self._fit: Fit = fit

    @one_thread
    def balance(self, *, terms: str | Sequence[str] | None = None, threshold: float = THRESHOLD) -> PeriodBalance:
        """Balance in each period, among those at risk with the same last treatment, under the weights so far.

        It checks the treatment model, and so is the same whatever the strategies.

        Parameters
        ----------
        terms : str or list of str, optional
            Terms to check in place of the treatment model's, such as ``"~ lag(ldl) + ldl:age"``.
        threshold : float
            The largest absolute imbalance that counts as balanced.

        Examples
        --------
        >>> import gpsvar as gv
        >>> from gpsvar.studies.periods import simulate
        >>> data = simulate("routine", n=2000)
        >>> fit = gv.PropensityModel.from_formula("a ~ lag(a) + w1 + l1 + l2", data, id="id", period="period").fit()
        >>> fit.weight().balance().verdict
        'balanced'
        """
        return PeriodBalance(self._fit, terms, threshold)

    @one_thread
    def flow(
        self,
        outcome: str | None = None,
        *,
        censoring: str | None = None,
        cause: int | None = None,
        labels: GivenLabels = None,
    ) -> PeriodFlow:
        """The followers and effective size of each strategy by period, and why people leave it.

        Parameters
        ----------
        outcome : str, optional
            Such as ``"Surv(period, event)"``. It tells events from losses, and adds the weights for the latter.
        censoring, cause : optional
            As for an estimate of that outcome.
        labels : dict, optional
            Words for the strategies, the treatment and the period.

        Examples
        --------
        >>> import gpsvar as gv
        >>> from gpsvar.studies.periods import simulate
        >>> data = simulate("routine", n=2000)
        >>> fit = gv.PropensityModel.from_formula("a ~ lag(a) + w1 + l1 + l2", data, id="id", period="period").fit()
        >>> list(fit.weight().flow("Surv(period, event)").table)
        ['at_risk', 'deviated', 'followers', 'events', 'lost', 'ess']
        """
        return PeriodFlow(self._weights.with_losses(outcome, censoring=censoring, cause=cause), labels)

    @one_thread
    def to_frame(
        self, outcome: str | None = None, censoring: str | None = None, *, cause: int | None = None
    ) -> pd.DataFrame:
        """The rows in use with their weights so far, which include any sampling weights and have no bound.

        Each strategy has a column such as `weights_always`, which is 0 once a person has deviated. A dose has
        `weights`, stabilized on the last dose. With an outcome they include those for losses, as in `flow`.

        Examples
        --------
        >>> import gpsvar as gv
        >>> from gpsvar.studies.periods import simulate
        >>> data = simulate("routine", n=2000)
        >>> fit = gv.PropensityModel.from_formula("a ~ lag(a) + w1 + l1 + l2", data, id="id", period="period").fit()
        >>> list(fit.weight().to_frame())[-2:]
        ['weights_always', 'weights_never']
        """
        return self._weights.with_losses(outcome, censoring=censoring, cause=cause).to_frame()

    @one_thread
    def table_one(self, terms: str | Sequence[str] | None = None, labels: GivenLabels = None) -> TableOne:
        """A paper's Table 1, by the first period's treatment, before and after that period's weights.

        `terms` and `labels` are as for a treatment at one time.
        """
        return first_table_one(self._fit, terms, labels)

    @one_thread
    def summary(self) -> Summary:
        """The people and periods, what is left of each strategy by the end, and the verdict on balance."""
        return design_summary(self._fit, self._weights, self._balance)

    @one_thread
    def plot(self, *, labels: GivenLabels = None, ax: Any = None) -> Figure:
        """The weights by period, with a panel for each strategy. `labels` is as for `flow`."""
        return self._weights.plot(labels, ax)

    @one_thread
    def msm(
        self,
        formula: str,
        *,
        family: Any = None,
        cause: int | None = None,
        censoring: str | None = None,
        cap: float | None = None,
        by: Hashable | None = None,
        small_sample: bool = True,
    ) -> MarginalStructuralModel:
        """A marginal structural model, under stabilized weights. Any strategies of the design play no part.

        Parameters
        ----------
        formula : str
            ``"y ~ cumsum(a) + age"`` for a GLM on every row that has an outcome, or ``"Surv(period, event) ~ ..."``
            for a Cox model with Breslow's ties. Terms may use the treatment's history, the period, and covariates
            that do not vary over time. They must hold all the history that matters.
        family : {"gaussian", "binomial", "poisson"}, optional
            By default it follows from the outcome, as for ``effect``.
        cause : int, optional
            Among competing events, the one whose hazard is modelled.
        censoring : str, optional
            Terms for the model of losses to follow-up. By default they are searched for. With ``"1"``, losses get
            no weights.
        cap : float, optional
            A quantile, such as 0.99, to which the weights are held.
        by : str, optional
            A column that is constant within people. The model is fitted in each subgroup, under the same weights.
        small_sample : bool
            False gives the plain sandwich, as R's ``coxph`` does. Either way the errors hold the weights fixed.

        Examples
        --------
        >>> import gpsvar as gv
        >>> from gpsvar.studies.periods import simulate
        >>> data = simulate("routine", n=2000)
        >>> fit = gv.PropensityModel.from_formula("a ~ lag(a) + w1 + l1 + l2", data, id="id", period="period").fit()
        >>> list(fit.weight().msm("Surv(period, event) ~ a + lag(cumsum(a)) + w1").params.index)
        ['a', 'lag(cumsum(a))', 'w1']
        """
        options = OutcomeOptions(
            family=family, cause=cause, censoring=censoring, folds=0, seed=0, small_sample=small_sample
        )
        return fit_msm(self._fit, formula, options, subgroup_rows(self._fit.sample, by), cap)

    def dose_response(self, *args: Any, **options: Any) -> Never:
        """Refused for long data."""
        raise InputError(f"dose_response sets a dose at one time, and over periods {NO_ONE_DOSE}")

    def trend(self, *args: Any, **options: Any) -> Never:
        """Refused for long data."""
        raise InputError(f"trend is the slope in a dose at one time, and over periods {NO_ONE_DOSE}")

    @cached_property
    def _weights(self) -> PeriodWeights:
        raise NotImplementedError

    @cached_property
    def _balance(self) -> PeriodBalance:
        return self.balance()

    def _headline(self) -> str:
        sample, panel = self._fit.sample, self._fit.sample.layout
        return f"{self._weights.name} of {sample.name}, {panel.n_people:,} people, {counted(panel.count, 'period')}"

    # The way to an estimate

    def _read_outcome(self, outcome: str, arguments: Mapping[str, Any]) -> PeriodOutcome:
        """The outcome on the design's rows, under those of a question's `arguments` that are about outcomes."""
        return read_period_outcome(self._fit.sample, outcome, OutcomeOptions.among(arguments))

    def _analyses(
        self, weighting: PeriodWeighting, outcome: PeriodOutcome, by: Hashable | None
    ) -> Subgroups[PeriodAnalysis]:
        """The weights and the outcome, for each subgroup."""
        sample = self._fit.sample
        settings = Settings(self._fit.description, self._settings, OutcomeSettings.over_periods(sample, outcome))
        terms = terms_of_models(sample, outcome.plain(weighting.panel))

        def analysis(members: BoolArray) -> PeriodAnalysis:
            design, own = weighting.take(members), outcome.take(members)
            describe = partial(self._describe, design)
            return PeriodAnalysis(design, own.plain(design.panel), design, settings, describe, terms, own)

        return subgroup_rows(sample, by).map(analysis)

    @property
    def _settings(self) -> DesignSettings:
        return DesignSettings("weights over time", {"design": type(self).__name__}, doubly_robust=True, limits=None)

    def _describe(self, weighting: Any) -> DesignDescription:
        """What came of the design in one subgroup."""
        notes = [*self._balance.cautions, *self._fit.notes, *self._fit.sample.notes]
        return DesignDescription(notes, rows_out_of_range=0)


class Strategies(PeriodDesign[ScoreFit]):
    """Weights for following each of some strategies."""

    def __init__(self, fit: ScoreFit, strategies: Mapping[Any, Any] | None) -> None:
        super().__init__(fit)
        arms_given = read_strategies(fit.sample, strategies)
        self._names = list(arms_given)
        self._weighting = StrategyWeighting.of(fit, list(arms_given.values()))
        levels = {"always": 1, "never": 0} if not fit.sample.several_arms else {name: name for name in self._names}
        self._rules = dict(levels if strategies is None else strategies)

    def effect(
        self,
        outcome: str,
        *,
        family: Any = None,
        horizon: int | None = None,
        cause: int | None = None,
        censoring: str | None = None,
        learner: Any = None,
        folds: int = 10,
        seed: int = 0,
        by: Hashable | None = None,
        reference: Any = None,
        small_sample: bool = True,
    ) -> StrategyEffect:
        """Estimate the outcome had everyone followed each strategy, and had no one been lost to follow-up.

        Parameters
        ----------
        outcome : str
            ``"Surv(period, event)"`` for a risk, or ``"y"`` for the mean of a measurement. Alone, either gets searched
            regressions. ``"y ~ age + ldl"`` has those terms and the treatment in each period's regression, and
            ``"y ~ 1"`` uses the weights alone.
        family : {"gaussian", "binomial", "poisson"} or statsmodels family, optional
            Of a measurement. A 0/1, boolean or yes/no one is binomial, and any other Gaussian.
        horizon : int, optional
            The period by whose end the risk is wanted, or in which the measurement is taken. For a measurement it is
            by default the last.
        cause : int, optional
            With competing events, the value of `event` that counts. 0 is no event.
        censoring : str, optional
            Terms for the models of losses to follow-up, to which the treatment is added. By default they have the
            covariates and the period, and with ``"y ~ 1"`` losses are taken to be at random.
        learner : scikit-learn estimator, optional
            Its prediction is one more covariate, cross-fitted by person in `folds` folds drawn with `seed`.
        by : str, optional
            A column that is the same in all of a person's rows. The treatment model is shared, and all else is redone
            within each subgroup. One that cannot be estimated gets empty cells and a note.
        reference : optional
            Among three or more strategies, that against which the others are set. By default it is the first.
        small_sample : bool
            Whether the errors allow for leverage and for few events or clusters. False gives the plain sandwich.

        Examples
        --------
        >>> import gpsvar as gv
        >>> from gpsvar.studies.periods import simulate
        >>> data = simulate("routine", n=1000)
        >>> fit = gv.PropensityModel.from_formula("a ~ lag(a) + w1 + l1 + l2", data, id="id", period="period").fit()
        >>> list(fit.weight().effect("Surv(period, event)", horizon=3).summary_frame().index)
        ['always', 'never', 'difference', 'ratio', 'odds_ratio']
        """
        analyses = partial(self._analyses, self._weighting, self._read_outcome(outcome, locals()))
        return estimate_strategy_effect(analyses, StrategyComparisons(self._names, reference), by)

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
    ) -> StrategySurvival:
        """Estimate each strategy's risk of an event by the end of each period.

        The other options are those of `effect`.

        Parameters
        ----------
        outcome : str
            ``"Surv(period, event)"``, with any terms as for `effect`. ``"Surv(period, event) ~ 1"`` is the weighted
            product-limit curve.
        times : array_like, optional
            The periods to report. By default all of them, or past twelve, twelve at even steps. They end where a
            strategy has fewer than five followers.

        Examples
        --------
        >>> import gpsvar as gv
        >>> from gpsvar.studies.periods import simulate
        >>> data = simulate("routine", n=1000)
        >>> fit = gv.PropensityModel.from_formula("a ~ lag(a) + w1 + l1 + l2", data, id="id", period="period").fit()
        >>> list(fit.weight().survival("Surv(period, event)", times=[1, 3]).summary_frame().loc[3].index)
        ['always', 'never', 'difference', 'ratio']
        """
        analyses = self._analyses(self._weighting, self._read_outcome(outcome, locals() | {"over_time": True}), by)
        return estimate_strategy_survival(analyses, StrategyComparisons(self._names, reference), times)

    def _read_outcome(self, outcome: str, arguments: Mapping[str, Any]) -> PeriodOutcome:
        check_rules_come_first(self._fit.sample, self._rules, outcome)
        return super()._read_outcome(outcome, arguments)

    @cached_property
    def _weights(self) -> PeriodWeights:
        return PeriodWeights.of_strategies(self._weighting, self._names)

    @property
    def _settings(self) -> DesignSettings:
        options = {"design": type(self).__name__, "strategies": list(self._rules.items())}
        return DesignSettings(
            "weights for strategies", options, doubly_robust=True, limits=None, strategies=self._rules
        )

    def _describe(self, weighting: StrategyWeighting) -> DesignDescription:
        weights = StrategyWeights(weighting.followers, weighting.hindered(RARE))
        return replace(super()._describe(weighting), strategies=weights)


class DoseOverTime(PeriodDesign[DoseFit]):
    """A dose's model, ready for policies that apply in every period."""

    def policy(
        self,
        outcome: str,
        *,
        shift: ArrayLike | None = None,
        multiply: ArrayLike | None = None,
        at_most: ArrayLike | None = None,
        at_least: ArrayLike | None = None,
        family: Any = None,
        horizon: int | None = None,
        cause: int | None = None,
        censoring: str | None = None,
        learner: Any = None,
        folds: int = 10,
        seed: int = 0,
        by: Hashable | None = None,
        small_sample: bool = True,
    ) -> PeriodPolicy:
        """Estimate the outcome had a rule changed each person's own dose in every period, against the natural course.

        The rule applies to the dose that a person would take unprompted, after the earlier changes. No policy takes a
        dose past the lowest or highest observed. The other options are those of ``Strategies.effect``.

        Parameters
        ----------
        shift, multiply, at_most, at_least : float or list
            One of them: add to each dose, multiply it, or hold it to a limit. A list gives several, with a band. A
            limit on a continuous dose has no ratio of densities, so its estimate rests on the outcome's regressions.

        Examples
        --------
        >>> import gpsvar as gv
        >>> from gpsvar.studies.period_doses import simulate
        >>> fit = gv.GPSModel.from_formula("dose ~ lag(dose) + l1 + l2", simulate(), id="id", period="period").fit()
        >>> list(fit.weight().policy("Surv(period, event)", horizon=4, shift=-0.5).summary_frame().index)
        ['observed', 'policy', 'difference', 'ratio', 'total']
        """
        option = read_policy(shift=shift, multiply=multiply, at_most=at_most, at_least=at_least)
        read = self._read_outcome(outcome, locals())
        analyses = partial(self._analyses, PolicyWeighting.of(self._fit, option.rules), read)
        return estimate_period_policy(analyses, option, by)

    @cached_property
    def _weights(self) -> PeriodWeights:
        return PeriodWeights.of_dose(self._fit)


def check_options_over_time(weight: Callable[..., Any], options: Mapping[str, Any]) -> None:
    """Refuse any of the `options` of a model's `weight` that was not left at its default."""
    parameters = signature(weight).parameters
    for name, value in options.items():
        if not np.array_equal(value, parameters[name].default):
            raise InputError(
                f"{name}= is for a treatment at one time. Over periods the target is everyone who starts, and "
                "the estimator bounds the product of the weights itself. Leave it out."
            )
