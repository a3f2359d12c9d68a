"""Treatment models from scikit-learn estimators."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd

from gpsvar.data.errors import InputError
from gpsvar.data.learner import (
    Learner,
    check_learner_fits,
    fit_out_of_fold,
    is_classifier,
    read_learner,
    takes_gaps,
    with_gaps,
)
from gpsvar.data.sample import ModelData, RowOptions, read_formula
from gpsvar.description.treatment import Origin
from gpsvar.stages import TreatmentFit, two_arms
from gpsvar.treatment.base import Refit
from gpsvar.treatment.gps.fitting import read_variance
from gpsvar.treatment.gps.results import learned_dose
from gpsvar.treatment.gps.two_part import DoseParts
from gpsvar.treatment.scores import held_fixed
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
    binary = is_classifier(learner)
    if binary and not (isinstance(variance, str) and variance == "auto"):
        raise InputError("variance= is for a dose, and the learner is a classifier. Leave it out, or pass a regressor.")
    if binary and transform is not None:
        raise InputError(
            "transform= is for a dose, and the learner is a classifier. Leave it out, or pass a regressor."
        )
    if not binary and treated is not None:
        raise InputError("treated= is for a binary treatment, and the learner is a regressor. Pass a classifier.")
    function, spread = read_variance(variance)
    options = RowOptions(sampling_weights, cluster, survey_strata, missing, treated)
    kinds = ("binary", "arms") if binary else ("dose",)
    intake = read_formula(formula, data, options, kinds=kinds, variance=spread)
    settings = read_learner(intake.sample, learner, folds=folds, seed=seed, n_jobs=n_jobs)
    check_learner_fits(settings, len(intake.sample.covariates.columns), intake.sample.weights)
    recipe = _Recipe(settings, intake.sample.covariates.names, function, transform)
    return recipe.fit(intake, Refit(intake, (recipe.refit,)))


@dataclass(frozen=True, eq=False)
class _Recipe:
    """What is done to the data. `names` are the learner's columns."""

    settings: Learner
    names: list[str]
    variance: VarianceFunction | None
    transform: str | None

    def fit(self, intake: ModelData, again: Refit | None) -> Any:
        sample, x, settings = intake.sample, intake.sample.covariates.dense("A learner"), self.settings
        name, cross_fitted = (
            type(settings.estimator).__name__,
            partial(fit_out_of_fold, name=sample.name, columns=self.names),
        )
        if unfilled := bool(takes_gaps(settings.estimator) and sample.covariates.recorded(sample.rows)):
            note = f"{name} takes gaps, so it was given them unfilled, beside their flags."
            sample, x = replace(sample, notes=(*sample.notes, note)), with_gaps(sample)
        if x.shape[1] < len(self.names):  # a pipeline may pick a column by name, so one left out stays as zeros
            x = pd.DataFrame(x, columns=sample.covariates.names).reindex(columns=self.names, fill_value=0.0).to_numpy()
        origin = replace(Origin.of(settings), unfilled=unfilled)
        if sample.levels:
            models = cross_fitted(settings, sample, x, sample.treatment, sample.weights)
            chances = models.predict(x, list(sample.levels)) if sample.several_arms else two_arms(models.predict(x))
            return held_fixed(sample, chances.clip(0, 1), f"{name}, {settings.folds} folds", again, origin)
        parts = DoseParts(replace(intake, sample=sample), self.transform)
        models = cross_fitted(settings, sample, x, parts.scaled, sample.weights * parts.above)
        fitted = learned_dose(parts, self.variance, settings, models.predict(x), origin)
        fitted._refit = again
        return fitted

    def refit(self, intake: ModelData) -> TreatmentFit:
        fitted = self.fit(intake, None)
        return fitted._fit if intake.sample.levels else fitted._dose_fit
