"""A GPS whose mean comes from a cross-fitted learner."""

import numpy as np
import pandas as pd

from gpsvar.data.errors import InputError, counted
from gpsvar.data.records import Learner
from gpsvar.description.treatment import Origin
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.moments import mean_and_sd
from gpsvar.report.summary import Reported, Summary
from gpsvar.treatment.dose.fitted import FittedDose
from gpsvar.treatment.dose.parts import DoseParts
from gpsvar.treatment.dose.problem import DoseProblem
from gpsvar.treatment.dose.solution import DoseSolution
from gpsvar.variance import VarianceFunction


class LearnedDose(FittedDose, Reported):
    """Out-of-fold mean doses, with a variance function fitted to their residuals.

    Examples
    --------
    >>> import gpsvar as gv
    >>> from sklearn.linear_model import Ridge
    >>> fit = gv.cross_fit("wt71 ~ sex + ht", gv.datasets.load_nhefs(), Ridge(), variance="~ ht")
    >>> list(fit.theta.index)
    ['ht']
    """

    def __init__(
        self, solution: DoseSolution, parts: DoseParts, learner: Learner, mean: FloatArray, origin: Origin
    ) -> None:
        self._parts, self._predicted, self._mean_origin = parts, mean, origin
        self._solution, self.converged = solution, solution.root.converged
        self._learner = f"{type(learner.estimator).__name__}, {learner.folds} folds"

    def _mean_of_all(self) -> FloatArray:
        return self._predicted

    def summary(self) -> Summary:
        """How well the learner predicts the dose, and a table for θ and σ."""
        sample, solution, names = self._sample, self._solution, self._solution.problem.parameter_names
        error = sample.weights @ solution.residuals**2 / len(sample)
        explained = float(1 - error / mean_and_sd(sample.treatment, sample.weights)[1] ** 2)
        facts = self._facts() | {"Learner": self._learner, "Out-of-fold R²": explained}
        table = pd.DataFrame({"coef": solution.params, "std err": np.sqrt(np.diag(solution.covariance))}, names)
        notes = [
            *self._notes(names),
            "The standard errors hold the learner's means fixed, and the spread includes the error of those means.",
        ]
        return Summary("GPS from cross-fitted means", facts, {"Standard deviation (θ, σ)": table}, notes)

    def _headline(self) -> str:
        return f"{self._sample.name}, {counted(len(self._sample))}, {self._learner}"


def learned_dose(
    parts: DoseParts, variance: VarianceFunction | None, learner: Learner, mean: FloatArray, origin: Origin
) -> LearnedDose:
    """Fit the variance about the learner's `mean`. ``read_variance`` gives `variance`, and the intake's formula."""
    if (lost := ~np.isfinite(mean)).any():
        raise InputError(
            f"The learner must predict a finite dose, but {type(learner.estimator).__name__} did not for "
            f"{counted(lost.sum())}. Check its settings, or use another."
        )
    with parts.named_in_errors():
        solution = DoseSolution(DoseProblem(parts.modelled, variance, mean[parts.above]), "iwls", "robust")
    return LearnedDose(solution, parts, learner, mean, origin)
