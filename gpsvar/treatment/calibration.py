"""Calibration of scores: the treatment, refitted on the scores (Gutman, Karavani and Shimoni 2024).

Scores are calibrated if, among the rows with a score of e for an arm, a share e is in that arm.

============  ==========================  ===========================================================
method        two arms                    several
============  ==========================  ===========================================================
"logit"       logit e* = a + b·logit e    a multinomial logit on each log eₖ (Kull and others 2019)
"platt"       logit e* = a + b·e          a multinomial logit on each eₖ
"isotonic"    e* = m(e), with m monotone  mₖ(eₖ), scaled to add up to 1 (Zadrozny and Elkan 2002)
============  ==========================  ===========================================================

The checks of calibration follow the fits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.optimize import isotonic_regression
lazy from matplotlib.figure import Figure

from gpsvar.data.errors import InputError, check_count
from gpsvar.data.formula.matrix import Column, Matrix
from gpsvar.inference.influence import Recalibration
from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.families import LOGIT
from gpsvar.numerics.glm import fit_glm
from gpsvar.numerics.logits import inner_limits, safe_logit
from gpsvar.numerics.lowess import lowess
from gpsvar.numerics.moments import quantile
from gpsvar.numerics.multinomial import softmax
from gpsvar.numerics.parallel import one_thread
from gpsvar.numerics.ties import TIE, Pools
from gpsvar.report.plots.canvas import panels
from gpsvar.report.plots.scores import draw_calibration
from gpsvar.report.summary import Reported, Summary
from gpsvar.stages import ScoreFit, two_arms
from gpsvar.treatment.base import then
from gpsvar.treatment.regression import regress_arms


def calibration(before: ScoreFit, method: str) -> LogisticCalibration | IsotonicCalibration:
    """Calibrate some scores."""
    _check_overlap(before)
    return IsotonicCalibration(before) if method == "isotonic" else LogisticCalibration(before, method)


class LogisticCalibration:
    """A logit or multinomial logit `regression` of the arms on functions of their scores, and its `fit`."""

    def __init__(self, before: ScoreFit, method: str) -> None:
        sample = before.sample
        self._regressors = regressors = _regressors(before, method)
        columns = tuple(Column(name, name, ()) for name in ("Intercept", *regressors.names))
        matrix = Matrix(self._columns(before.chances), columns, sample.frame, sample.rows)
        self.regression = regression = regress_arms(sample, matrix, "multinomial" if sample.several_arms else "logit")

        # An effect's standard error carries this stage, and through it the earlier ones.
        slopes = regressors.slopes / matrix.standardized.scale[1:, None, None]
        stage = Recalibration(
            regression.stage.regression, regression.coef[:, 1:], sample.weights, regression.chances[:, 1:], slopes
        )
        self.fit = _calibrated(before, method, regression.chances, (*before.chain.stages, stage), regressors.notes)

    def apply(self, chances: FloatArray) -> FloatArray:
        """Calibrate new scores: rows by arms."""
        return softmax(self.regression.params @ self._columns(chances).T).T

    def _columns(self, chances: FloatArray) -> FloatArray:
        return np.vstack([np.ones(len(chances)), self._regressors.values(chances).T]).T


class IsotonicCalibration:
    """A monotone fit of each arm on its score, and the `fit` that they give. Of two arms, the treated need one."""

    def __init__(self, before: ScoreFit) -> None:
        self.curves = [MonotoneCurve.of(each) for each in _against_rest(before)]

        notes = ["Standard errors hold the isotonic fit, and the scores behind it, fixed."]
        merged = sum(curve.merged_ends for curve in self.curves)
        if merged:
            notes.append(f"End blocks of 0 or 1 ({merged}) were merged with their neighbour.")
        chances = self.apply(before.chances) if before.sample.several_arms else two_arms(self.curves[0].fitted)
        self.fit = _calibrated(before, "isotonic", chances, (), notes)

    def apply(self, chances: FloatArray) -> FloatArray:
        """Calibrate new scores: rows by arms."""
        if len(self.curves) == 1:
            return two_arms(self.curves[0].at(chances[:, 1]))
        shares = np.array([curve.at(scores) for curve, scores in zip(self.curves, chances.T, strict=True)])
        return (shares / shares.sum(axis=0)).T


@dataclass(frozen=True, eq=False)
class MonotoneCurve:
    """The isotonic regression of a binary treatment on its scores: the share treated at each distinct score."""

    knots: FloatArray
    shares: FloatArray
    fitted: FloatArray  # for each row
    steps: int
    merged_ends: int

    @classmethod
    def of(cls, fit: ScoreFit) -> Self:
        sample = fit.sample
        pools = Pools(fit.scores, TIE)
        mass = pools.totals(sample.weights)
        treated = pools.totals(sample.weights * sample.treatment)

        def block_shares(starts: IntArray) -> FloatArray:
            return np.add.reduceat(treated, starts) / np.add.reduceat(mass, starts)

        starts = isotonic_regression(treated / mass, weights=mass).blocks[:-1]

        # An end block of 0 or 1 would claim that its rows could not have had the other treatment.
        first, last = block_shares(starts)[[0, -1]]
        merged = []
        if first == 0:
            merged.append(1)
        if last == 1:
            merged.append(len(starts) - 1)
        starts = np.delete(starts, merged)

        shares = np.repeat(block_shares(starts), np.diff(starts, append=len(mass)))
        return cls(pools.values, shares, pools.spread(shares), len(starts), len(merged))

    def at(self, scores: FloatArray) -> FloatArray:
        return np.interp(scores, self.knots, self.shares)


class _Regressors(NamedTuple):
    """The functions of the scores on which a logistic calibration regresses the arms."""

    names: list[str]
    values: Callable[[FloatArray], FloatArray]  # from any rows by arms, to those rows by regressors
    slopes: FloatArray  # their derivatives in the sample's earlier log odds: regressors, log odds, rows
    notes: tuple[str, ...] = ()


def _regressors(before: ScoreFit, method: str) -> _Regressors:
    sample = before.sample
    if method == "logit" and not sample.several_arms:
        values = partial(_logit_of_treated, limits=inner_limits(before.scores))
        return _Regressors(["logit(score)"], values, np.ones((1, 1, len(sample))), safe_logit(before.scores)[1])

    chances = before.chances.T
    names = [f"score[{level}]" if sample.several_arms else "score" for level in sample.levels.values()]
    log_slopes = np.eye(len(chances))[:, 1:, None] - chances[1:]
    if method == "platt":  # the scores add up to 1, so the first is left out
        return _Regressors(names[1:], _later_scores, (log_slopes * chances[:, None])[1:])

    notes: tuple[str, ...] = ()
    if zeros := np.count_nonzero(chances == 0):
        notes = (f"Scores of exactly 0 ({zeros:,}) were moved halfway to the nearest other score for their log.",)
    least = np.array([inner_limits(scores)[0] for scores in chances])
    return _Regressors([f"log({name})" for name in names], partial(_log_scores, least=least), log_slopes, notes)


def _logit_of_treated(chances: FloatArray, limits: tuple[float, float]) -> FloatArray:
    return safe_logit(chances[:, 1], limits)[0]


def _log_scores(chances: FloatArray, least: FloatArray) -> FloatArray:
    return np.log(np.where(chances > 0, chances, least))


def _later_scores(chances: FloatArray) -> FloatArray:
    return chances[:, 1:]


def _calibrated(
    before: ScoreFit, method: str, chances: FloatArray, stages: tuple[Any, ...], notes: Sequence[str]
) -> ScoreFit:
    """The earlier fit with new scores, and the stages that standard errors carry."""
    return replace(
        before,
        chances=chances,
        chain=replace(before.chain, stages=stages),
        notes=(*notes, *before.notes),
        without=then(before.without, partial(_recalibrated, method=method)),
    ).calibrated_by(method)


def _recalibrated(before: ScoreFit, method: str) -> ScoreFit:
    """The same step in a refit. With no covariate left, the scores are constant and need none."""
    if not before.sample.covariates.columns:
        return before
    return calibration(before, method).fit


def _against_rest(fit: ScoreFit) -> list[ScoreFit]:
    """Each of several arms as a binary treatment. Two arms are one already."""
    if not fit.sample.several_arms:
        return [fit]
    return [
        replace(fit, sample=fit.sample.one_against_rest(arm), chances=two_arms(scores))
        for arm, scores in enumerate(fit.chances.T)
    ]


def _check_overlap(before: ScoreFit) -> None:
    """Refuse scores that are constant, or that separate an arm from the rest."""
    for fit in _against_rest(before):
        scores = fit.scores
        if np.ptp(scores) <= 1e-12 * scores.max():
            raise InputError(f"Every score is {scores[0]:.4g}, so there is nothing to calibrate. Use them as they are.")

        treated = scores[fit.sample.treatment == 1]
        controls = scores[fit.sample.treatment == 0]
        if treated.min() >= controls.max() or controls.min() >= treated.max():
            raise InputError(
                f"The scores separate the arms of {fit.sample.name!r}: the treated have {treated.min():.4g} to "
                f"{treated.max():.4g}, and the controls {controls.min():.4g} to {controls.max():.4g}. Use out-of-fold "
                "scores, as cross_fit makes, and drop any term that is a copy or a result of the treatment."
            )


class CalibrationCheck(Reported):
    """Measures of calibration, from ``check_calibration``.

    Attributes
    ----------
    ici : float
        The integrated calibration index: the mean distance between a score and the smoothed share treated.
    brier : float
        The mean squared difference between the treatment and the score.
    intercept, slope : float
        Of a logit model of the treatment on the logit of the score: 0 and 1 for calibrated scores. A slope
        below 1 means that they are too extreme.
    """

    @one_thread
    def __init__(self, fit: ScoreFit, robust_iterations: int) -> None:
        check_count("robust_iterations", robust_iterations, 0)
        self._fit = fit
        scores, treated, weights = fit.scores, fit.sample.treatment, fit.sample.weights

        self._smooth = lowess(scores, treated, weights, robust_iterations=robust_iterations)
        self.ici = float(np.average(np.abs(self._smooth - scores), weights=weights))
        self.brier = float(np.average((treated - scores) ** 2, weights=weights))

        logit, self._notes = safe_logit(scores)
        centred = logit - logit.mean() if np.ptp(logit) else np.zeros(len(logit))
        x = np.array([np.ones(len(logit)), centred]).T
        level, slope = fit_glm(x, treated, weights, LOGIT).coef
        self.slope = float(slope)
        self.intercept = float(level - slope * logit.mean())

    @property
    def curve(self) -> pd.Series:
        """The smoothed share treated, at up to 200 of the scores."""
        scores, first = np.unique(self._fit.scores, return_index=True)
        even = np.searchsorted(scores, np.linspace(scores[0], scores[-1], 100))
        shown = np.union1d(even, np.linspace(0, len(scores) - 1, 100).astype(int))
        return pd.Series(self._smooth[first[shown]].clip(0, 1), pd.Index(scores[shown], name="score"), name="treated")

    def summary(self) -> Summary:
        """The four measures."""
        facts = {"ICI": self.ici, "Brier score": self.brier, "Intercept": self.intercept, "Slope": self.slope}
        return Summary(f"Calibration of the scores for {self._fit.sample.name}", facts, notes=self._notes)

    def plot(self, *, ax: Any = None) -> Figure:
        """The calibration curve against the diagonal, with the share treated in each tenth of the scores."""
        sample, scores = self._fit.sample, self._fit.scores
        tenth = np.searchsorted(quantile(scores, np.arange(1, 10) / 10, sample.weights), scores)
        sums = np.array([np.bincount(tenth, sample.weights * v) for v in (1, scores, sample.treatment)])
        sums = sums[:, sums[0] > 0]
        return draw_calibration(self.curve, sums[1:] / sums[0], self.ici, sample.name, ax)

    def _headline(self) -> str:
        return f"ICI {self.ici:.4f}, Brier {self.brier:.4f}, intercept {self.intercept:.3f}, slope {self.slope:.3f}"


class ArmsCalibrationCheck(Reported):
    """Measures of calibration for each arm against the rest, from ``check_calibration``.

    Attributes
    ----------
    table : DataFrame
        A row for each arm, with the `ici`, `brier`, `intercept` and `slope` of a binary treatment's check.
    ici, brier, intercept, slope : float
        Their means over the arms.
    """

    def __init__(self, fit: ScoreFit, robust_iterations: int) -> None:
        self._checks = [CalibrationCheck(each, robust_iterations) for each in _against_rest(fit)]
        measures = [
            {name: getattr(check, name) for name in ("ici", "brier", "intercept", "slope")} for check in self._checks
        ]
        self.table = pd.DataFrame(measures, index=pd.Index(fit.sample.levels.values(), name=fit.sample.name))
        self.ici, self.brier, self.intercept, self.slope = map(float, self.table.mean())

    def summary(self) -> Summary:
        """The four measures of each arm."""
        title = f"Calibration of the scores for {self.table.index.name}"
        return Summary(title, {"Mean ICI": self.ici}, {"Each arm against the rest": self.table})

    def plot(self, *, ax: Any = None) -> Figure:
        """Each arm's calibration curve, in a panel of its own."""
        figure, axes = panels(ax, len(self._checks), size=(4.2, 4.0))
        for check, own in zip(self._checks, axes, strict=True):
            check.plot(ax=own)
        return figure

    def _headline(self) -> str:
        return f"{len(self.table)} arms, mean ICI {self.ici:.4f}, mean slope {self.slope:.3f}"
