"""What can be done with propensity scores, wherever they came from.

Any scores can be calibrated, and calibrated scores are scores, so their classes are here too.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
lazy from matplotlib.figure import Figure

from gpsvar.data.errors import InputError, check_converged, check_option
from gpsvar.data.labels import GivenLabels
from gpsvar.design.base import Range
from gpsvar.design.cells import Exact, exact_names
from gpsvar.design.overlap import plot_overlap
from gpsvar.design.score_matches import ScoreMatching
from gpsvar.design.score_weights import ScoreWeights
from gpsvar.design.strata import Strata
from gpsvar.numerics.arrays import FloatArray
from gpsvar.report.summary import Reported, Summary
from gpsvar.stages import ScoreFit
from gpsvar.treatment.binary.calibration import IsotonicCalibration, LogitCalibration, transform
from gpsvar.treatment.binary.calibration_check import CalibrationCheck
from gpsvar.treatment.binary.results import BinaryResults, score_facts, score_headline
from gpsvar.treatment.refitting import then


class Scores(Reported):
    """Propensity scores: of a GLM, of a learner, made elsewhere, or calibrated."""

    converged = True
    _fit: ScoreFit

    @property
    def scores(self) -> pd.Series:
        """Each row's probability of treatment, for the rows in use."""
        return self._fit.sample.series(self._fit.scores, "score")

    @property
    def _usable(self) -> ScoreFit:
        check_converged(self.converged)
        return self._fit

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
        check_option("method", method, ("logit", "platt", "isotonic"))
        calibrated = _calibrated(self._usable, method)
        calibrated._fit = replace(
            calibrated._fit, without=then(self._fit.without, partial(_recalibrated, method=method))
        )
        return calibrated

    def check_calibration(self, *, robust_iterations: int = 0) -> CalibrationCheck:
        """Measure how far the scores are from the share treated: ICI, Brier score, intercept and slope.

        Parameters
        ----------
        robust_iterations : int
            Of the lowess smooth. They treat the rarer arm as outliers, so use them only to match other software.
        """
        return CalibrationCheck(self._fit, robust_iterations)

    def plot_overlap(self, *, labels: GivenLabels = None, ax: Any = None) -> Figure:
        """Mirrored histograms of the scores in the two arms. `labels` is as for ``table_one``."""
        return plot_overlap(self._fit, None, labels, ax)

    def weight(
        self,
        *,
        estimand: str = "ATE",
        stabilize: bool = False,
        cap: float | None = None,
        rebalance: bool = False,
        score_range: Range | None = None,
    ) -> ScoreWeights:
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
            EntropyBalancing the weights until each arm has the target population's covariate means.
        score_range : (low, high), optional
            Keep only the rows with these scores, in the target population too.

        Examples
        --------
        >>> import gpsvar as gv
        >>> fit = gv.PropensityModel.from_formula("qsmk ~ age + sex", gv.datasets.load_nhefs()).fit()
        >>> fit.weight(estimand="ATT").balance().balanced
        True
        """
        return ScoreWeights(
            self._usable, estimand=estimand, stabilize=stabilize, cap=cap, rebalance=rebalance, score_range=score_range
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
        return Strata(self._usable, estimand=estimand, strata=strata, cut=cut, score_range=score_range)

    def _headline(self) -> str:
        return score_headline(self._fit)


class GivenScores(Scores):
    """Scores that standard errors hold fixed, from ``cross_fit`` or ``from_scores``."""

    def __init__(self, fit: ScoreFit, source: str) -> None:
        self._fit, self._source = fit, source

    def summary(self) -> Summary:
        """Where the scores came from, their range, and their calibration."""
        check = self.check_calibration()
        facts = {"Source": self._source, **score_facts(self._fit), "ICI": check.ici, "Brier score": check.brier}
        facts["Scores of 0 or 1"] = int(np.isin(self._fit.scores, (0, 1)).sum()) or None
        return Summary("Propensity scores", facts, notes=[*self._fit.notes, *self._fit.sample.notes])


class CalibrationResults(Scores, BinaryResults):
    """The second-stage logit GLM, from ``calibrate``. Its `params` are the intercept and the slope.

    Their standard errors hold the first-stage scores fixed. An effect's carry both stages.
    """

    _title = "Calibration of the propensity score"

    def __init__(self, before: ScoreFit, method: str) -> None:
        self._calibration = LogitCalibration(before, on_logit=method == "logit")
        super().__init__(self._calibration.model, None)
        self._fit = self._calibration.chained(before, self._fit, self._regression, self.params.iloc[1])
        self._fit = self._fit.calibrated_by(method)

    def transform(self, scores: ArrayLike) -> FloatArray | pd.Series:
        """Calibrate new scores from the same model. A Series keeps its index."""
        return transform(scores, lambda values: self._calibration.apply(values, *self.params))

    def _new_rows(self, data: Any) -> Any:
        if data is None or (np.shape(data)[1:] == (2,) and isinstance(data, np.ndarray)):
            return data
        raise InputError("Predicting from covariates does not apply to a calibration. Pass new scores to transform().")


class IsotonicScores(GivenScores):
    """Scores calibrated by a monotone fit, from ``calibrate("isotonic")``."""

    def __init__(self, before: ScoreFit) -> None:
        self._calibration = IsotonicCalibration(before)
        fit = self._calibration.fit.calibrated_by("isotonic")
        super().__init__(fit, f"isotonic calibration, in {self._calibration.steps} steps")

    def transform(self, scores: ArrayLike) -> FloatArray | pd.Series:
        """Calibrate new scores from the same model. A Series keeps its index."""
        return transform(scores, self._calibration.apply)


def _calibrated(before: ScoreFit, method: str) -> Scores:
    return IsotonicScores(before) if method == "isotonic" else CalibrationResults(before, method)


def _recalibrated(before: ScoreFit, method: str) -> ScoreFit:
    return _calibrated(before, method)._fit if before.sample.covariates.columns else before
