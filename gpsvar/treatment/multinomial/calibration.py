"""Calibrated scores for several arms, and how well scores agree with each arm's share."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from gpsvar.data.errors import check_converged
from gpsvar.data.matrix import Matrix
from gpsvar.data.model_columns import Column
from gpsvar.inference.chain import Recalibration
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.logits import inner_limits
from gpsvar.numerics.multinomial import softmax
from gpsvar.report.canvas import panels
from gpsvar.report.summary import Reported, Summary
from gpsvar.stages import ScoreFit, two_arms
from gpsvar.treatment.binary.calibration import IsotonicCalibration, check_overlap
from gpsvar.treatment.binary.calibration_check import CalibrationCheck
from gpsvar.treatment.multinomial.logit import MultinomialLogit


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
