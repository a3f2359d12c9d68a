"""Propensity scores, wherever they came from, and the step from them to a design.

`Scores` are of two arms and `ArmScores` of more. Each may come from a regression, a learner or elsewhere.
Any scores can be calibrated, and calibrated scores are scores, so their classes are here too.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
lazy from matplotlib.figure import Figure

from gpsvar.data.columns import as_numbers, check_scores, clean
from gpsvar.data.errors import InputError, check_converged, check_option, counted, listed
from gpsvar.data.labels import GivenLabels
from gpsvar.data.notes import Note, Severity
from gpsvar.data.sample import ModelData, RowOptions, Sample, read_formula
from gpsvar.description.treatment import Origin
from gpsvar.design.arms import plot_overlap
from gpsvar.design.design import Range
from gpsvar.design.matching.exact import Exact, exact_names
from gpsvar.design.matching.propensity import ScoreMatching
from gpsvar.design.periods import Strategies, check_options_over_time
from gpsvar.design.strata import Strata
from gpsvar.design.weighting import ScoreWeights
from gpsvar.inference.influence import Chain
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.partly_sparse import Block
from gpsvar.report.summary import Reported, Summary
from gpsvar.stages import ScoreFit, two_arms
from gpsvar.treatment.base import Refit, check_not_long, shared_options
from gpsvar.treatment.calibration import (
    ArmsCalibrationCheck,
    CalibrationCheck,
    IsotonicCalibration,
    LogisticCalibration,
    calibration,
)
from gpsvar.treatment.regression import BinaryGLM, BinaryResults, read_cov_type, score_facts
from gpsvar.treatment.separation import isolated_by_level, report_isolation

# By how much the scores of a row may miss a sum of 1, for each two arms, as they do when kept to two decimals.
ROUNDING = 0.011


class _AnyScores(Reported):
    """What the scores of two arms and of several share."""

    converged = True
    _fit: ScoreFit
    weight: Callable[..., Any]

    @property
    def _usable(self) -> ScoreFit:
        """What a design is made from."""
        check_converged(self.converged)
        return on_all_rows(self._fit)

    def _weigh(self, strategies: Mapping[Any, Any] | None, **options: Any) -> ScoreWeights | Strategies:
        if self._fit.sample.whole_panel is not None:
            check_options_over_time(self.weight, options)
            return Strategies(self._usable, strategies)
        if strategies is not None:
            raise InputError(
                "strategies= is for a treatment that changes over time. Give the treatment model id= and period=."
            )
        return ScoreWeights(self._usable, **options)

    def _calibration(self, method: str) -> LogisticCalibration | IsotonicCalibration:
        check_option("method", method, ("logit", "platt", "isotonic"))
        check_converged(self.converged)
        return calibration(self._fit, method)

    def plot_overlap(self, *, labels: GivenLabels = None, ax: Any = None) -> Figure:
        """Plot the scores by arm. `labels` is as for ``table_one``.

        Two arms get mirrored histograms. Of several, each has a panel, with its score among the rows of every arm.
        """
        return plot_overlap(self._fit, None, labels, ax)

    def _headline(self) -> str:
        return "{Treatment}, {Rows:,} rows, scores from {Scores}".format_map(score_facts(self._fit))


class Scores(_AnyScores):
    """Propensity scores: of a GLM, of a learner, made elsewhere, or calibrated."""

    @property
    def scores(self) -> pd.Series:
        """Each row's probability of treatment, for the rows in use."""
        fit = on_all_rows(self._fit)
        return fit.sample.series(fit.scores, "score")

    def calibrate(self, method: str = "logit") -> Scores:
        """Refit the treatment on the scores, so that among those with a score of e, a share e is treated.

        Parameters
        ----------
        method : {"logit", "platt", "isotonic"}
            A logit GLM on the logit of the score, which leaves a correct logistic model as it is; the same on
            the score itself; or a monotone fit.

        Examples
        --------
        >>> import gpsvar as gv
        >>> fit = gv.PropensityModel.from_formula("qsmk ~ age + sex", gv.datasets.load_nhefs()).fit()
        >>> fit.calibrate().params.round(6).abs().to_dict()
        {'Intercept': 0.0, 'logit(score)': 1.0}
        """
        second_stage = self._calibration(method)
        if isinstance(second_stage, IsotonicCalibration):
            return IsotonicScores(second_stage)
        return CalibrationResults(second_stage)

    def check_calibration(self, *, robust_iterations: int = 0) -> CalibrationCheck:
        """Measure how far the scores are from the share treated: ICI, Brier score, intercept and slope.

        Parameters
        ----------
        robust_iterations : int
            Of the lowess smooth. They treat the rarer arm as outliers, so use them only to match other software.
        """
        return CalibrationCheck(self._fit, robust_iterations)

    def weight(
        self,
        *,
        estimand: str = "ATE",
        stabilize: bool = False,
        cap: float | None = None,
        rebalance: bool = False,
        score_range: Range | None = None,
        strategies: Mapping[Any, Any] | None = None,
    ) -> Any:
        """Weight each row by the inverse of its probability of the treatment that it got.

        Parameters
        ----------
        estimand : {"ATE", "ATT", "ATC", "ATO"}
            The effect in everyone, in the treated, in the controls, or in everyone weighted by e(1 − e).
        stabilize : bool
            Multiply the weights by their arm's share, which changes no estimate.
        cap : float, optional
            Cap the weights at this quantile of them, such as 0.99. For the ATT and ATC, only the other arm's.
        rebalance : bool
            Tilt the weights until each arm has the target population's covariate means.
        score_range : (low, high), optional
            Keep only the rows with these scores, in the target population too.
        strategies : dict, optional
            For long data, and in place of the other options: from names to a level, or to a rule such as
            ``"(ldl > 130) | (lag(statin) == 1)"``. By default, always and never.

        Examples
        --------
        >>> import gpsvar as gv
        >>> fit = gv.PropensityModel.from_formula("qsmk ~ age + sex", gv.datasets.load_nhefs()).fit()
        >>> fit.weight(estimand="ATT").balance().balanced
        True
        """
        return self._weigh(
            strategies, estimand=estimand, stabilize=stabilize, cap=cap, rebalance=rebalance, score_range=score_range
        )

    def match(
        self,
        *,
        estimand: str = "ATE",
        k: int = 1,
        replace: bool = True,
        caliper: float | None = None,
        distance: str = "logit",
        exact: Exact = None,
        ties: str = "share",
        seed: int = 0,
        score_range: Range | None = None,
    ) -> ScoreMatching:
        """Match each unit of the target population to its nearest neighbours in the other arm.

        Parameters
        ----------
        estimand : {"ATE", "ATT", "ATC"}
            Match everyone, the treated, or the controls.
        k : int
            The number of neighbours.
        replace : bool
            Whether a neighbour may serve again. If not, matching is greedy, from the highest score down for the
            ATT and from the lowest up for the ATC.
        caliper : float, optional
            The furthest that a match may be, in standard deviations of the score's logit, or with
            ``distance="score"`` of the score.
        distance : {"logit", "score", "mahalanobis"}
            The last is between the covariates, by their pooled covariance within the arms.
        exact : str or list of str, optional
            Columns in which a unit and its matches must agree.
        ties : {"share", "random"}
            Equally near neighbours share a match, or one is drawn with `seed`. With whole matches and no
            replacement, ``to_frame()`` numbers each matched `set`.
        score_range : (low, high), optional
            Keep only the rows with these scores, in the target population too.

        Examples
        --------
        >>> import gpsvar as gv
        >>> fit = gv.PropensityModel.from_formula("qsmk ~ age + wt71", gv.datasets.load_nhefs()).fit()
        >>> round(fit.match(estimand="ATT", replace=False).weights.sum())
        806
        """
        check_not_long(self._fit.sample, "Matching")
        return ScoreMatching(
            self._usable,
            estimand=estimand,
            k=k,
            replace=replace,
            caliper=caliper,
            distance=distance,
            exact=exact_names(exact),
            ties=ties,
            seed=seed,
            score_range=score_range,
        )

    def stratify(
        self,
        *,
        estimand: str = "ATE",
        strata: int | Sequence[float] = 10,
        cut: str = "quantile",
        score_range: Range | None = None,
    ) -> Strata:
        """Compare the arms within strata of the score.

        One that lacks an arm is merged with a neighbour, or left out if it has none of the target population.

        Parameters
        ----------
        estimand : {"ATE", "ATT", "ATC", "ATO"}
        strata : int or list of float
            How many, or the scores at which to cut. A score on such a cut is in the stratum above.
        cut : {"quantile", "interval"}
            Cut at quantiles of the score, or into equal intervals of [0, 1]. For the ATT the quantiles are those
            of the treated, and for the ATC of the controls.
        score_range : (low, high), optional
            Keep only the rows with these scores, in the target population too.

        Examples
        --------
        >>> import gpsvar as gv
        >>> fit = gv.PropensityModel.from_formula("qsmk ~ age + wt71", gv.datasets.load_nhefs()).fit()
        >>> fit.stratify(strata=5).to_frame()["stratum"].nunique()
        5
        """
        check_not_long(self._fit.sample, "Stratifying")
        return Strata(self._usable, estimand=estimand, strata=strata, cut=cut, score_range=score_range)


class ArmScores(_AnyScores):
    """Each row's chance of each of several arms: from a multinomial logit or a learner, imported, or calibrated."""

    @property
    def scores(self) -> pd.DataFrame:
        """A column for each level, for the rows in use."""
        fit = on_all_rows(self._fit)
        return self._labelled(fit.chances, fit.sample.index)

    def _labelled(self, chances: FloatArray, index: pd.Index | None) -> pd.DataFrame:
        sample = self._fit.sample
        return pd.DataFrame(chances, index, pd.Index(sample.levels.values(), name=sample.name), copy=True)

    def calibrate(self, method: str = "logit") -> CalibratedArms:
        """Refit the arms on their scores, so that among those with a score of e for an arm, a share e is in it.

        Parameters
        ----------
        method : {"logit", "platt", "isotonic"}
            A multinomial logit on the logs of the scores; the same on the scores themselves; or a monotone fit for
            each arm against the rest.
        """
        return CalibratedArms(self._calibration(method), method)

    def check_calibration(self, *, robust_iterations: int = 0) -> ArmsCalibrationCheck:
        """Measure how far each arm's scores are from its share, as for a binary treatment."""
        return ArmsCalibrationCheck(self._fit, robust_iterations)

    def weight(
        self,
        *,
        estimand: str = "ATE",
        focal: Any = None,
        stabilize: bool = False,
        cap: float | None = None,
        rebalance: bool = False,
        score_range: Range | None = None,
        strategies: Mapping[Any, Any] | None = None,
    ) -> Any:
        """Weight each row by the inverse of its chance of its own arm. The other options are as for two arms.

        Parameters
        ----------
        estimand : {"ATE", "ATT", "ATO"}
            The effects in everyone, in the `focal` arm, or in everyone weighted by 1/Σ(1/e), where all arms overlap.
        focal : optional
            For the ATT, the level whose rows are the target population.
        score_range : (low, high), optional
            Keep only the rows whose every score lies within these limits.
        """
        return self._weigh(
            strategies,
            estimand=estimand,
            focal=focal,
            stabilize=stabilize,
            cap=cap,
            rebalance=rebalance,
            score_range=score_range,
        )

    def match(self, *args: Any, **options: Any) -> NoReturn:
        """Not available: use `weight`."""
        raise self._needs_one_score("Matching")

    def stratify(self, *args: Any, **options: Any) -> NoReturn:
        """Not available: use `weight`."""
        raise self._needs_one_score("Stratifying")

    def _needs_one_score(self, what: str) -> InputError:
        check_not_long(self._fit.sample, what)
        return InputError(
            f"{what} needs two arms and their one score, and {self._fit.sample.name!r} has a score for each of "
            f'{len(self._fit.sample.levels)}. Use weight(), whose estimand="ATO" keeps to where all arms overlap; or '
            "keep two arms, and use PropensityModel."
        )


class _Given:
    """Mixin for scores that are known by a few words on their source, and not by coefficients."""

    def __init__(self, fit: ScoreFit, source: str) -> None:
        self._fit = fit
        self._source = source

    def _summary(self, facts: dict[str, Any], tables: dict[str, pd.DataFrame]) -> Summary:
        facts = {"Source": self._source, **score_facts(self._fit), **facts}
        return Summary("Propensity scores", facts, tables, [*self._fit.notes, *self._fit.sample.notes])


class GivenScores(_Given, Scores):
    """Scores that standard errors hold fixed, from ``cross_fit`` or ``from_scores``."""

    def summary(self) -> Summary:
        """Where the scores came from, their range, and their calibration."""
        check = self.check_calibration()
        certain = int(np.isin(self._fit.scores, (0, 1)).sum())
        return self._summary({"ICI": check.ici, "Brier score": check.brier, "Scores of 0 or 1": certain or None}, {})


class GivenArms(_Given, ArmScores):
    """The scores of several arms, from ``cross_fit`` or ``from_scores``."""

    def summary(self) -> Summary:
        """Where the scores came from, their range, and their calibration."""
        return self._summary({}, {"Each arm against the rest": self.check_calibration().table})


class _CalibratedScores(Scores):
    """The calibrated scores of two arms."""

    _second_stage: LogisticCalibration | IsotonicCalibration

    def transform(self, scores: ArrayLike) -> FloatArray | pd.Series:
        """Calibrate new scores from the same model. A Series keeps its index."""
        if np.ndim(scores) > 1:
            raise InputError("transform takes one score for each row. Of predict_proba, pass the column [:, 1].")
        values = as_numbers("scores", clean(pd.Series(scores)), "scores")
        check_scores("scores", values)

        calibrated = self._second_stage.apply(two_arms(values))[:, 1]
        return pd.Series(calibrated, index=scores.index, name="score") if isinstance(scores, pd.Series) else calibrated


class CalibrationResults(_CalibratedScores, BinaryResults):
    """The second-stage logit GLM, from ``calibrate``. Its `params` are the intercept and the slope.

    Their standard errors hold the first-stage scores fixed. An effect's carry both stages.
    """

    _title = "Calibration of the propensity score"

    def __init__(self, second_stage: LogisticCalibration) -> None:
        self._second_stage = second_stage
        regression = second_stage.regression
        model = BinaryGLM.from_model_data(ModelData(regression.sample, regression.matrix, None), link="logit")
        fit = replace(second_stage.fit, notes=(*regression.report(), *second_stage.fit.notes))
        super().__init__(model, regression, fit, read_cov_type(fit.sample, None))

    def _new_rows(self, data: Any) -> tuple[Block, pd.Index | None]:
        if isinstance(data, np.ndarray) and data.shape[1:] == (2,):
            return super()._new_rows(data)
        raise InputError("Predicting from covariates does not apply to a calibration. Pass new scores to transform().")


class IsotonicScores(_CalibratedScores, GivenScores):
    """Scores calibrated by a monotone fit, from ``calibrate("isotonic")``."""

    def __init__(self, second_stage: IsotonicCalibration) -> None:
        self._second_stage = second_stage
        super().__init__(second_stage.fit, f"isotonic calibration, in {second_stage.curves[0].steps} steps")


class CalibratedArms(GivenArms):
    """The calibrated scores of several arms, from ``calibrate``."""

    def __init__(self, second_stage: LogisticCalibration | IsotonicCalibration, method: str) -> None:
        if isinstance(second_stage, LogisticCalibration):
            check_converged(second_stage.regression.maximum.converged)
        self._second_stage = second_stage
        super().__init__(second_stage.fit, f"{method} calibration")

    @property
    def params(self) -> pd.DataFrame:
        """The coefficients of the second-stage multinomial logit, with a column for each arm but the first."""
        if isinstance(self._second_stage, IsotonicCalibration):
            raise AttributeError("An isotonic calibration has no coefficients. Use transform().")
        return self._second_stage.regression.params_by_arm()

    def transform(self, scores: Any) -> pd.DataFrame:
        """Calibrate new scores from the same model: a frame or an array, with a column for each level."""
        frame = pd.DataFrame(scores)
        columns = {name: as_numbers(name, clean(frame[name]), "scores") for name in frame}
        chances = _as_chances(self._fit.sample, columns)
        return self._labelled(self._second_stage.apply(chances), frame.index)


def from_scores(
    formula: str,
    data: Any,
    scores: Any,
    *,
    treated: Any = None,
    id: Hashable | None = None,
    period: Hashable | None = None,
    sampling_weights: Any = None,
    cluster: Any = None,
    survey_strata: Any = None,
    missing: str = "drop",
) -> Any:
    """Use propensity scores that were made elsewhere.

    Parameters
    ----------
    formula : str
        ``"treatment ~ covariates"``. The covariates serve the balance table and the default outcome model.
    data : DataFrame
    scores : str, Series, array or DataFrame
        Each row's probability of treatment. A Series is aligned on its index. For three or more arms, a frame with a
        column named for each level, or an array with the levels in order.
    treated, id, period, sampling_weights, cluster, survey_strata, missing
        As for :meth:`PropensityModel.from_formula`.

    Examples
    --------
    >>> import gpsvar as gv
    >>> data = gv.datasets.load_nhefs()
    >>> scores = gv.from_scores("qsmk ~ age + sex", data, data["age"] / 100)
    >>> round(float(scores.calibrate().scores.mean()), 4) == round(float(data["qsmk"].mean()), 4)
    True
    """
    options = shared_options(locals())
    if scores is None:
        raise InputError("from_scores needs scores: a column name, a Series or an array.")

    has_several = np.ndim(scores) == 2 and np.shape(scores)[1] > 1
    read = _read_several_arms if has_several else _read_two_arms
    sample, chances = read(formula, data, scores, options)
    source = "made elsewhere"
    return given_scores(held_fixed(sample, chances, source, Origin()), source)


def held_fixed(
    sample: Sample, chances: FloatArray, source: str, origin: Origin, refit: Refit | None = None
) -> ScoreFit:
    """Scores with no estimating equations behind them: a learner's, or those made elsewhere."""
    isolation = isolated_by_level(sample)
    fixed = Note(f"Standard errors hold the scores ({source}) fixed.", Severity.DESCRIPTION)
    return ScoreFit(
        sample,
        chances,
        Chain(sample),
        learned=True,
        isolated=isolation.rows,
        isolating_terms=isolation.terms,
        notes=(*report_isolation(sample, isolation), fixed),
        without=refit,
        origin=origin,
    )


def on_all_rows(fit: ScoreFit) -> ScoreFit:
    """With the rows of long data whose treatment is determined, at a chance of 1. The chain stays on the others."""
    whole = fit.sample.whole
    if whole is None:
        return fit
    fitted = whole.among(fit.sample)
    chances = np.asfortranarray(whole.treatment[:, None] == np.arange(len(whole.levels)), dtype=float)
    chances[fitted] = fit.chances
    isolated = np.zeros(len(whole), dtype=bool)
    isolated[fitted] = fit.isolated
    return replace(fit, sample=replace(whole, notes=fit.sample.notes), chances=chances, isolated=isolated)


def given_scores(fit: ScoreFit, source: str) -> GivenScores | GivenArms:
    return GivenArms(fit, source) if fit.sample.several_arms else GivenScores(fit, source)


def _read_two_arms(formula: str, data: Any, scores: Any, options: RowOptions) -> tuple[Sample, FloatArray]:
    model_data = read_formula(formula, data, options, kinds=("binary",), extras={"scores": scores})
    values = model_data.extras["scores"]
    check_scores(scores if isinstance(scores, str) else "scores", values)
    remedy = "If they are chances of being a control, pass 1 - scores, or change treated=."
    _check_direction(model_data.sample, values, remedy)
    return model_data.sample, two_arms(values)


def _read_several_arms(formula: str, data: Any, scores: Any, options: RowOptions) -> tuple[Sample, FloatArray]:
    if isinstance(scores, pd.DataFrame):
        given = {name: scores[name] for name in scores.columns}
    else:
        given = dict(enumerate(np.asarray(scores).T))
    roles = {name: f"scores[{name!r}]" for name in given}
    extras = {roles[name]: column for name, column in given.items()}
    model_data = read_formula(formula, data, options, kinds=("arms",), extras=extras)

    sample = model_data.sample
    chances = _as_chances(sample, {name: model_data.extras[role] for name, role in roles.items()})
    for arm in sample.levels:
        _check_direction(sample.one_against_rest(arm), chances[:, arm], "Check that each column is its level's.")
    return sample, chances


def _as_chances(sample: Sample, columns: dict[Any, FloatArray]) -> FloatArray:
    """Columns named for the levels, or else numbered from 0 in their order, as a checked matrix."""
    levels = list(sample.levels.values())
    named = {str(name): values for name, values in columns.items()}
    if set(named) == set(map(str, levels)):
        chances = np.array([named[str(level)] for level in levels])
    elif list(columns) == list(sample.levels):
        chances = np.array(list(columns.values()))
    else:
        raise InputError(
            f"The scores need a column for each level of {sample.name!r}, named {listed(levels, 20)}, but have "
            f"{listed(columns)}. Rename them."
        )
    for level, values in zip(levels, chances, strict=True):
        check_scores(f"the score of {level}", values)
    sums = chances.sum(axis=0)
    wrong = np.abs(sums - 1) > ROUNDING * len(levels) / 2
    if wrong.any():
        raise InputError(
            f"A row's chances of the arms add up to 1, but in {counted(wrong.sum())} the scores add up to "
            f"{listed(sums[wrong].tolist(), 3)}. Divide each row by its sum, if they come from a model for each arm."
        )
    return (chances / sums).T


def _check_direction(sample: Sample, scores: FloatArray, remedy: str) -> None:
    """Refuse scores that are lower in the treated by over four standard errors, which chance does not explain."""
    in_controls = np.average(scores, weights=sample.weights * (sample.treatment == 0))
    in_treated = np.average(scores, weights=sample.weights * (sample.treatment == 1))
    smaller_arm = np.bincount(sample.treatment.astype(int)).min()
    if in_controls - in_treated > 1e-9 + 4 * scores.std() / np.sqrt(smaller_arm):
        raise InputError(
            f"Scores are chances of treatment, but those of {sample.name!r} average {in_treated:.3g} in the treated "
            f"and {in_controls:.3g} in the controls. {remedy}"
        )
