"""What can be done with the scores of several arms, wherever they came from."""

from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from gpsvar.data.columns import as_numbers, check_scores, clean
from gpsvar.data.errors import InputError, check_converged, check_option, counted, listed
from gpsvar.data.labels import GivenLabels
from gpsvar.data.records import Sample
from gpsvar.design.base import Range
from gpsvar.design.overlap import plot_overlap
from gpsvar.design.score_weights import ScoreWeights
from gpsvar.numerics.arrays import FloatArray
from gpsvar.report.summary import Reported, Summary
from gpsvar.stages import ScoreFit
from gpsvar.treatment.binary.results import score_facts, score_headline
from gpsvar.treatment.multinomial.calibration import ArmsCalibrationCheck, IsotonicArms, MultinomialCalibration
from gpsvar.treatment.refitting import then

ROUNDING = 0.011  # by how much the scores of a row may miss a sum of 1, as they do when kept to two decimals


class ArmScores(Reported):
    """Each row's chance of each of several arms: from a multinomial logit or a learner, imported, or calibrated."""

    converged = True
    _fit: ScoreFit

    @property
    def scores(self) -> pd.DataFrame:
        """A column for each level, for the rows in use."""
        return self._labelled(self._fit.chances, self._fit.sample.index)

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
        check_option("method", method, ("logit", "platt", "isotonic"))
        check_converged(self.converged)
        return CalibratedArms(self._fit, method)

    def check_calibration(self, *, robust_iterations: int = 0) -> ArmsCalibrationCheck:
        """Measure how far each arm's scores are from its share, as for a binary treatment."""
        return ArmsCalibrationCheck(self._fit, robust_iterations)

    def plot_overlap(self, *, labels: GivenLabels = None, ax: Any = None) -> Figure:
        """For each arm a panel, with its score among the rows of every arm. `labels` is as for ``table_one``."""
        return plot_overlap(self._fit, None, labels, ax)

    def weight(
        self,
        *,
        estimand: str = "ATE",
        focal: Any = None,
        stabilize: bool = False,
        cap: float | None = None,
        rebalance: bool = False,
        score_range: Range | None = None,
    ) -> ScoreWeights:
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
        check_converged(self.converged)
        options: dict[str, Any] = {
            "stabilize": stabilize,
            "cap": cap,
            "rebalance": rebalance,
            "score_range": score_range,
        }
        return ScoreWeights(self._fit, estimand=estimand, focal=focal, **options)

    def match(self, *args: Any, **options: Any) -> NoReturn:
        """Not available: use `weight`."""
        raise self._needs_one_score("Matching")

    def stratify(self, *args: Any, **options: Any) -> NoReturn:
        """Not available: use `weight`."""
        raise self._needs_one_score("Stratifying")

    def _needs_one_score(self, what: str) -> InputError:
        return InputError(
            f"{what} needs two arms and their one score, and {self._fit.sample.name!r} has a score for each of "
            f'{len(self._fit.sample.levels)}. Use weight(), whose estimand="ATO" keeps to where all arms overlap; or '
            "keep two arms, and use PropensityModel."
        )

    def _headline(self) -> str:
        return score_headline(self._fit)


class GivenArms(ArmScores):
    """The scores of several arms, from ``cross_fit`` or ``from_scores``."""

    def __init__(self, fit: ScoreFit, source: str) -> None:
        self._fit, self._source = fit, source

    def summary(self) -> Summary:
        """Where the scores came from, their range, and their calibration."""
        facts, notes = {"Source": self._source, **score_facts(self._fit)}, [*self._fit.notes, *self._fit.sample.notes]
        return Summary("Propensity scores", facts, {"Each arm against the rest": self.check_calibration().table}, notes)


class CalibratedArms(GivenArms):
    """The calibrated scores of several arms, from ``calibrate``."""

    def __init__(self, before: ScoreFit, method: str) -> None:
        self._calibration = (
            IsotonicArms(before) if method == "isotonic" else MultinomialCalibration(before, on_logs=method == "logit")
        )
        again = then(before.without, partial(_recalibrated, method=method))
        super().__init__(replace(self._calibration.fit, without=again).calibrated_by(method), f"{method} calibration")

    @property
    def params(self) -> pd.DataFrame:
        """The coefficients of the second-stage multinomial logit, with a column for each arm but the first."""
        if isinstance(self._calibration, IsotonicArms):
            raise AttributeError("An isotonic calibration has no coefficients. Use transform().")
        return self._calibration.params.copy()

    def transform(self, scores: Any) -> pd.DataFrame:
        """Calibrate new scores from the same model: a frame or an array, with a column for each level."""
        frame = pd.DataFrame(scores)
        columns = {name: as_numbers(name, clean(frame[name]), "scores") for name in frame}
        return self._labelled(self._calibration.apply(as_chances(self._fit.sample, columns)), frame.index)


def _recalibrated(before: ScoreFit, method: str) -> ScoreFit:
    return CalibratedArms(before, method)._fit if before.sample.covariates.columns else before


def as_chances(sample: Sample, columns: dict[Any, FloatArray]) -> FloatArray:
    """Columns named for the levels, or else numbered from 0 in their order, as a checked matrix."""
    levels, named = list(sample.levels.values()), {str(name): values for name, values in columns.items()}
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
    if (wrong := np.abs(sums - 1) > ROUNDING * len(levels) / 2).any():
        raise InputError(
            f"A row's chances of the arms add up to 1, but in {counted(wrong.sum())} the scores add up to "
            f"{listed(sums[wrong].tolist(), 3)}. Divide each row by its sum, if they come from a model for each arm."
        )
    return (chances / sums).T
