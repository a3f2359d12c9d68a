"""Calibrated scores: the treatment, refitted on the scores."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.optimize import isotonic_regression
lazy from matplotlib.figure import Figure

from gpsvar.data.columns import as_numbers, check_scores, clean
from gpsvar.data.errors import InputError, check_converged, check_count
from gpsvar.data.formula.matrix import Column, Matrix
from gpsvar.data.sample import ModelData
from gpsvar.inference.chain import Recalibration, Regression
from gpsvar.numerics.arrays import FloatArray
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
from gpsvar.treatment.regression import BinaryGLM, MultinomialLogit


def transform(scores: ArrayLike, calibrate: Callable[[FloatArray], FloatArray]) -> FloatArray | pd.Series:
    """Check a caller's new scores, and calibrate them."""
    if np.ndim(scores) > 1:
        raise InputError("transform takes one score for each row. Of predict_proba, pass the column [:, 1].")
    values = as_numbers("scores", clean(pd.Series(scores)), "scores")
    check_scores("scores", values)
    calibrated = calibrate(values)
    return pd.Series(calibrated, index=scores.index, name="score") if isinstance(scores, pd.Series) else calibrated


class LogitCalibration:
    """A logit `model` of the treatment on the scores, or on their logits."""

    def __init__(self, before: ScoreFit, *, on_logit: bool) -> None:
        check_overlap(before)
        sample, scores = before.sample, before.scores
        self._on_logit, self._limits = on_logit, inner_limits(scores)
        regressor, self._moved = safe_logit(scores) if on_logit else (scores, ())
        columns = tuple(Column(name, name, ()) for name in ("Intercept", "logit(score)" if on_logit else "score"))
        matrix = Matrix(np.array([np.ones(len(scores)), regressor]).T, columns, sample.frame, sample.rows)
        self.model = BinaryGLM.from_intake(ModelData(sample, matrix, None), "logit")

    def chained(self, before: ScoreFit, after: ScoreFit, regression: Regression, slope: float) -> ScoreFit:
        """The model's fit, `after`, as one more stage behind the earlier scores."""
        scores, scale = before.scores, self.model.matrix.standardized.scale[1]
        slopes = (np.ones(len(scores)) if self._on_logit else scores * (1 - scores)) / scale
        coef, weights = np.array([[slope * scale]]), before.sample.weights
        stage = Recalibration(regression, coef, weights, after.chances[:, 1:], slopes[None, None])
        chain = replace(before.chain, stages=(*before.chain.stages, stage))
        return replace(before, chances=after.chances, chain=chain, notes=(*after.notes, *self._moved, *before.notes))

    def apply(self, scores: FloatArray, intercept: float, slope: float) -> FloatArray:
        return LOGIT.mean(intercept + slope * (safe_logit(scores, self._limits)[0] if self._on_logit else scores))


class IsotonicCalibration:
    """A monotone `fit` of the treatment on the scores, in a number of `steps`."""

    def __init__(self, before: ScoreFit) -> None:
        check_overlap(before)
        sample = before.sample
        pools = Pools(before.scores, TIE)
        self._knots, mass, treated = (
            pools.values,
            pools.totals(sample.weights),
            pools.totals(sample.weights * sample.treatment),
        )
        starts = isotonic_regression(treated / mass, weights=mass).blocks[:-1]
        # An end block of 0 or 1 would claim that its rows could not have had the other treatment.
        shares = np.add.reduceat(treated, starts) / np.add.reduceat(mass, starts)
        ends = [at for at, pure in ((1, shares[0] == 0), (len(starts) - 1, shares[-1] == 1)) if pure]
        starts = np.delete(starts, ends)
        shares = np.add.reduceat(treated, starts) / np.add.reduceat(mass, starts)
        self._values = np.repeat(shares, np.diff(starts, append=len(mass)))
        notes = ["Standard errors hold the isotonic fit, and the scores behind it, fixed."]
        if ends:
            notes.append(f"End blocks of 0 or 1 ({len(ends)}) were merged with their neighbour.")
        chain = replace(before.chain, stages=())
        self.fit = replace(
            before, chances=two_arms(pools.spread(self._values)), chain=chain, notes=(*notes, *before.notes)
        )
        self.steps = len(starts)

    def apply(self, scores: FloatArray) -> FloatArray:
        return np.interp(scores, self._knots, self._values)


def check_overlap(fit: ScoreFit) -> None:
    treated, controls = (fit.scores[fit.sample.treatment == arm] for arm in (1, 0))
    if np.ptp(fit.scores) <= 1e-12 * fit.scores.max():
        raise InputError(f"Every score is {fit.scores[0]:.4g}, so there is nothing to calibrate. Use them as they are.")
    if treated.min() >= controls.max() or controls.min() >= treated.max():
        raise InputError(
            f"The scores separate the arms of {fit.sample.name!r}: the treated have {treated.min():.4g} to "
            f"{treated.max():.4g}, and the controls {controls.min():.4g} to {controls.max():.4g}. Use out-of-fold "
            "scores, as cross_fit makes, and drop any term that is a copy or a result of the treatment."
        )


# How well scores agree with the share who are treated.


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
        self._fit, scores, treated, weights = fit, fit.scores, fit.sample.treatment, fit.sample.weights
        self._smooth = lowess(scores, treated, weights, robust_iterations=robust_iterations)
        self.ici = float(np.average(np.abs(self._smooth - scores), weights=weights))
        self.brier = float(np.average((treated - scores) ** 2, weights=weights))
        logit, self._notes = safe_logit(scores)
        x = np.array([np.ones(len(logit)), logit - logit.mean() if np.ptp(logit) else 0 * logit]).T
        level, self.slope = map(float, fit_glm(x, treated, weights, LOGIT).coef)
        self.intercept = level - self.slope * float(logit.mean())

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


# Calibrated scores for several arms, and how well scores agree with each arm's share.


def _against_rest(fit: ScoreFit) -> list[ScoreFit]:
    return [
        replace(fit, sample=fit.sample.one_against_rest(k), chances=two_arms(e)) for k, e in enumerate(fit.chances.T)
    ]


class MultinomialCalibration:
    """A multinomial logit of the arms on the logs of their scores (Kull and others 2019), or on the scores."""

    def __init__(self, before: ScoreFit, *, on_logs: bool) -> None:
        for each in _against_rest(before):
            check_overlap(each)
        sample, chances = before.sample, before.chances.T
        self._on_logs, self._least = on_logs, np.array([inner_limits(scores)[0] for scores in chances])
        names = [f"log(score[{level}])" if on_logs else f"score[{level}]" for level in sample.levels.values()]
        names = ["Intercept", *names[not on_logs :]]
        columns = tuple(Column(name, name, ()) for name in names)
        matrix = Matrix(self._columns(before.chances), columns, sample.frame, sample.rows)
        self._logit = logit = MultinomialLogit(sample, matrix)
        check_converged(logit.maximum.converged)
        self.params = pd.DataFrame(logit.params.T, index=names, columns=list(sample.levels.values())[1:])

        slopes = np.eye(len(chances))[:, 1:, None] - chances[1:]  # of the log scores
        slopes = (slopes if on_logs else (slopes * chances[:, None])[1:]) / logit.x.scale[1:, None, None]
        stage = Recalibration(logit.regression, logit.coef[:, 1:], sample.weights, logit.chances[:, 1:], slopes)
        notes = []
        if on_logs and (zeros := np.count_nonzero(chances == 0)):
            notes.append(
                f"Scores of exactly 0 ({zeros:,}) were moved halfway to the nearest other score for their log."
            )
        chain = replace(before.chain, stages=(*before.chain.stages, stage))
        self.fit = replace(before, chances=logit.chances, chain=chain, notes=(*notes, *before.notes))

    def apply(self, chances: FloatArray) -> FloatArray:
        return softmax(self._logit.params @ self._columns(chances).T).T

    def _columns(self, chances: FloatArray) -> FloatArray:
        regressors = np.log(np.where(chances > 0, chances, self._least)) if self._on_logs else chances[:, 1:]
        return np.vstack([np.ones(len(chances)), regressors.T]).T


class IsotonicArms:
    """A monotone fit for each arm against the rest, scaled to add up to 1 (Zadrozny and Elkan 2002)."""

    def __init__(self, before: ScoreFit) -> None:
        self._each = [IsotonicCalibration(fit) for fit in _against_rest(before)]
        self.fit = replace(self._each[0].fit, sample=before.sample, chances=self.apply(before.chances))

    def apply(self, chances: FloatArray) -> FloatArray:
        shares = np.array([each.apply(scores) for each, scores in zip(self._each, chances.T, strict=True)])
        return (shares / shares.sum(axis=0)).T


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
