"""Treatment models from scikit-learn estimators, with each row predicted by the folds that leave it out."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from gpsvar.data.errors import InputError, counted
from gpsvar.data.learner import (
    Learner,
    check_learner_fits,
    fit_out_of_fold,
    is_classifier,
    read_learner,
    takes_gaps,
    with_gaps,
)
from gpsvar.data.sample import ModelData, Sample, read_formula
from gpsvar.description.treatment import Origin
from gpsvar.numerics.arrays import FloatArray
from gpsvar.stages import DoseFit, ScoreFit, two_arms
from gpsvar.treatment.base import Refit, shared_options
from gpsvar.treatment.gps.fitting import DoseProblem, DoseSolution, read_variance
from gpsvar.treatment.gps.results import LearnedDose
from gpsvar.treatment.gps.two_part import DoseParts
from gpsvar.treatment.scores import given_scores, held_fixed
from gpsvar.variance import VarianceFunction


def cross_fit(
    formula: str,
    data: Any,
    learner: Any,
    *,
    folds: int = 10,
    seed: int = 0,
    n_jobs: int | None = None,
    variance: str | VarianceFunction = "auto",
    transform: str | None = None,
    treated: Any = None,
    id: Hashable | None = None,
    period: Hashable | None = None,
    sampling_weights: Any = None,
    cluster: Any = None,
    survey_strata: Any = None,
    missing: str = "drop",
) -> Any:
    """Model the treatment with a learner, predicting each row from folds that leave it and its cluster out.

    A cluster that is also a level in the formula is spread over the folds, so that the learner can adjust for it.

    A classifier gives propensity scores for two or more arms. A regressor gives mean doses, to whose
    residuals a variance function is fitted.

    Parameters
    ----------
    formula : str
        ``"treatment ~ covariates"``. The learner gets the covariates with factors as dummies: as an array, or if
        it has a ``ColumnTransformer``, as a frame named like the balance table.
    data : DataFrame
    learner : scikit-learn estimator or pipeline
        It is copied, not fitted. Any `random_state` in it that is None is set to `seed`.
    folds, seed : int
    n_jobs : int, optional
        Workers for the folds, on the current joblib backend.
    variance : str or VarianceFunction
        For a regressor, as in :meth:`GPSModel.from_formula`.
    transform : {None, "log"}
        For a regressor, likewise. A heap at the lowest dose has a logit model, and the learner gets the other rows.
    treated : optional
        For a classifier: the treated level, where the column is not 0/1, boolean or yes/no.
    id, period : str, optional
        For long data, with a row for each person and period: the columns that say whose a row is, and of which
        period. Terms may then use ``lag(x, k=1)``, ``cumsum(x)``, ``cummean(x)`` and ``baseline(x)``.
    sampling_weights, cluster, survey_strata : str, optional
        Column names. Every later stage honours them. Clusters are numbered within any strata, as in NHANES.
    missing : {"drop", "indicator", "raise"}
        As in :meth:`PropensityModel.from_formula`. A learner that takes NaN gets it in place of the median.

    Returns
    -------
    Scores, ArmScores or LearnedDose
        For a classifier of two arms or of more, or for a regressor.

    Examples
    --------
    >>> import gpsvar as gv
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> scores = gv.cross_fit("qsmk ~ age + sex", gv.datasets.load_nhefs(), DecisionTreeClassifier(max_depth=2))
    >>> len(scores.calibrate().scores)
    1566
    """
    options = shared_options(locals())
    for_arms = is_classifier(learner)
    if for_arms and not (isinstance(variance, str) and variance == "auto"):
        raise InputError("variance= is for a dose, and the learner is a classifier. Leave it out, or pass a regressor.")
    if for_arms and transform is not None:
        raise InputError(
            "transform= is for a dose, and the learner is a classifier. Leave it out, or pass a regressor."
        )
    if not for_arms and treated is not None:
        raise InputError("treated= is for a binary treatment, and the learner is a regressor. Pass a classifier.")

    function, spread = read_variance(variance)
    kinds = ("binary", "arms") if for_arms else ("dose",)
    model_data = read_formula(formula, data, options, kinds=kinds, variance=spread)
    settings = read_learner(model_data.sample, learner, folds=folds, seed=seed, n_jobs=n_jobs)
    check_learner_fits(settings, model_data.sample.weights)

    fitting = _CrossFitting(settings, model_data.sample.covariates.names, function, transform)
    if for_arms:
        return given_scores(fitting.scores(model_data), fitting.source)
    refit = Refit(model_data, (fitting.dose_fit,))
    return LearnedDose(fitting.dose(model_data), fitting.source, fitting.origin(model_data.sample), refit)


@dataclass(frozen=True, eq=False)
class _CrossFitting:
    """What is done to the data, so that a refit can do it again. `names` are the learner's columns."""

    learner: Learner
    names: list[str]
    variance: VarianceFunction | None = None
    transform: str | None = None

    @property
    def source(self) -> str:
        return f"{self._name}, {self.learner.folds} folds"

    @property
    def _name(self) -> str:
        return type(self.learner.estimator).__name__

    def scores(self, model_data: ModelData) -> ScoreFit:
        """A classifier's chance of each arm."""
        sample, x = self._inputs(model_data.sample)
        models = fit_out_of_fold(
            self.learner, sample, x, sample.treatment, sample.weights, name=sample.name, columns=self.names
        )
        chances = models.predict(x, list(sample.levels)) if sample.several_arms else two_arms(models.predict(x))
        return held_fixed(
            sample, chances.clip(0, 1), self.source, self.origin(sample), Refit(model_data, (self.scores,))
        )

    def dose(self, model_data: ModelData) -> DoseSolution:
        """A regressor's mean dose, and the variance about it."""
        sample, x = self._inputs(model_data.sample)
        parts = DoseParts(replace(model_data, sample=sample), self.transform)
        weights = sample.weights * parts.above
        models = fit_out_of_fold(self.learner, sample, x, parts.scaled, weights, name=sample.name, columns=self.names)
        mean = models.predict(x)

        if lost := np.count_nonzero(~np.isfinite(mean)):
            raise InputError(
                f"The learner must predict a finite dose, but {self._name} did not for {counted(lost)}. "
                "Check its settings, or use another."
            )
        return DoseProblem(parts, self.variance, mean).solve("iwls")

    def dose_fit(self, model_data: ModelData) -> DoseFit:
        return self.dose(model_data).dose_fit(self.origin(model_data.sample))

    def origin(self, sample: Sample) -> Origin:
        return replace(Origin.of(self.learner), unfilled=self._gets_gaps(sample))

    def _gets_gaps(self, sample: Sample) -> bool:
        return bool(takes_gaps(self.learner.estimator) and sample.covariates.recorded(sample.rows))

    def _inputs(self, sample: Sample) -> tuple[Sample, FloatArray]:
        """The sample with any note on what the learner is given, and those columns."""
        x = sample.covariates.dense("A learner")
        if self._gets_gaps(sample):
            x = with_gaps(sample)
            note = f"{self._name} takes gaps, so it was given them unfilled, beside their flags."
            sample = replace(sample, notes=(*sample.notes, note))
        if x.shape[1] < len(self.names):  # a pipeline may pick a column by name, so one left out stays as zeros
            x = pd.DataFrame(x, columns=sample.covariates.names).reindex(columns=self.names, fill_value=0.0).to_numpy()
        return sample, x
