"""Calibrated scores: the treatment, refitted on the scores."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.optimize import isotonic_regression

from gpsvar.data.columns import as_numbers, check_scores, clean
from gpsvar.data.errors import InputError
from gpsvar.data.intake import Intake
from gpsvar.data.matrix import Column, Matrix
from gpsvar.data.records import ScoreFit, two_arms
from gpsvar.inference.influence import Recalibration
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.families import LOGIT
from gpsvar.numerics.logits import inner_limits, safe_logit
from gpsvar.numerics.ties import TIE, Pools
from gpsvar.treatment.binary.given_scores import GivenScores
from gpsvar.treatment.binary.model import PropensityModel
from gpsvar.treatment.binary.results import PropensityResults


class _Calibrator:
    """Mixin for a fitted map from scores to calibrated scores."""

    def _map(self, scores: FloatArray) -> FloatArray:
        raise NotImplementedError

    def transform(self, scores: ArrayLike) -> FloatArray | pd.Series:
        """Calibrate new scores from the same model. A Series keeps its index."""
        if np.ndim(scores) > 1:
            raise InputError("transform takes one score for each row. Of predict_proba, pass the column [:, 1].")
        values = as_numbers("scores", clean(pd.Series(scores)), "scores")
        check_scores("scores", values)
        calibrated = self._map(values)
        return pd.Series(calibrated, index=scores.index, name="score") if isinstance(scores, pd.Series) else calibrated


class CalibrationResults(_Calibrator, PropensityResults):
    """The second-stage logit GLM, from ``calibrate``. Its `params` are the intercept and the slope.

    Their standard errors hold the first-stage scores fixed. An effect's carry both stages.
    """

    _title = "Calibration of the propensity score"

    def __init__(self, before: ScoreFit, method: str) -> None:
        _check_overlap(before)
        sample, scores, self._on_logit = before.sample, before.scores, method == "logit"
        self._limits = inner_limits(scores)
        regressor, moved = safe_logit(scores) if self._on_logit else (scores, ())
        columns = tuple(Column(name, name, ()) for name in ("Intercept", "logit(score)" if self._on_logit else "score"))
        matrix = Matrix(np.array([np.ones(len(scores)), regressor]).T, columns, sample.frame, sample.rows)
        super().__init__(PropensityModel._from_intake(Intake(sample, matrix, None), "logit"), None)

        after, scale = self._fit.scores, matrix.standardized.scale[1]
        stage = Recalibration(
            self._regression,
            slope=self.params.iloc[1] * scale,
            curvature=sample.weights * after * (1 - after),
            regressor_slope=(np.ones(len(scores)) if self._on_logit else scores * (1 - scores)) / scale,
        )
        chain = replace(before.chain, stages=(*before.chain.stages, stage))
        self._fit = replace(
            before, chances=self._fit.chances, chain=chain, notes=(*self._fit.notes, *moved, *before.notes)
        )

    def _map(self, scores: FloatArray) -> FloatArray:
        regressor = safe_logit(scores, self._limits)[0] if self._on_logit else scores
        return LOGIT.mean(self.params.iloc[0] + self.params.iloc[1] * regressor)

    def _new_rows(self, data: Any) -> Any:
        if data is None or (np.shape(data)[1:] == (2,) and isinstance(data, np.ndarray)):
            return data
        raise InputError("Predicting from covariates does not apply to a calibration. Pass new scores to transform().")


class IsotonicScores(_Calibrator, GivenScores):
    """Scores calibrated by a monotone fit, from ``calibrate("isotonic")``."""

    def __init__(self, before: ScoreFit) -> None:
        _check_overlap(before)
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
        notes += [f"End blocks of 0 or 1 ({len(ends)}) were merged with their neighbour."] * bool(ends)
        chain = replace(before.chain, stages=())
        fit = replace(before, chances=two_arms(pools.spread(self._values)), chain=chain, notes=(*notes, *before.notes))
        super().__init__(fit, f"isotonic calibration, in {len(starts)} steps")

    def _map(self, scores: FloatArray) -> FloatArray:
        return np.interp(scores, self._knots, self._values)


def _check_overlap(fit: ScoreFit) -> None:
    treated, controls = (fit.scores[fit.sample.treatment == arm] for arm in (1, 0))
    if np.ptp(fit.scores) <= 1e-12 * fit.scores.max():
        raise InputError(f"Every score is {fit.scores[0]:.4g}, so there is nothing to calibrate. Use them as they are.")
    if treated.min() >= controls.max() or controls.min() >= treated.max():
        raise InputError(
            f"The scores separate the arms of {fit.sample.name!r}: the treated have {treated.min():.4g} to "
            f"{treated.max():.4g}, and the controls {controls.min():.4g} to {controls.max():.4g}. Use out-of-fold "
            "scores, as cross_fit makes, and drop any term that is a copy or a result of the treatment."
        )
