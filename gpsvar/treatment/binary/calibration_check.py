"""How well scores agree with the share who are treated."""

from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from gpsvar.data.errors import check_count
from gpsvar.numerics.families import LOGIT
from gpsvar.numerics.glm import fit_glm
from gpsvar.numerics.logits import safe_logit
from gpsvar.numerics.lowess import lowess
from gpsvar.numerics.moments import quantile
from gpsvar.numerics.threads import one_thread
from gpsvar.report import design_plots
from gpsvar.report.summary import Reported, Summary
from gpsvar.stages import ScoreFit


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
        return design_plots.calibration(self.curve, sums[1:] / sums[0], self.ici, sample.name, ax)

    def _headline(self) -> str:
        return f"ICI {self.ici:.4f}, Brier {self.brier:.4f}, intercept {self.intercept:.3f}, slope {self.slope:.3f}"
