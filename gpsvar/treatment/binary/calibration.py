"""Calibrated scores: the treatment, refitted on the scores."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.optimize import isotonic_regression

from gpsvar.data.columns import as_numbers, check_scores, clean
from gpsvar.data.errors import InputError
from gpsvar.data.intake import Intake
from gpsvar.data.matrix import Matrix
from gpsvar.data.model_columns import Column
from gpsvar.inference.chain import Recalibration, Regression
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.families import LOGIT
from gpsvar.numerics.logits import inner_limits, safe_logit
from gpsvar.numerics.ties import TIE, Pools
from gpsvar.stages import ScoreFit, two_arms
from gpsvar.treatment.binary.glm import BinaryGLM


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
        self.model = BinaryGLM.from_intake(Intake(sample, matrix, None), "logit")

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
