"""Treatment models from scikit-learn estimators."""

from typing import Any

import numpy as np

from gpsvar.data.errors import InputError
from gpsvar.data.intake import read_formula
from gpsvar.data.learner import check_learner_fits, is_classifier, read_learner
from gpsvar.numerics.folds import assign_folds, fit_folds, predict_folds
from gpsvar.treatment.dose_problem import read_variance
from gpsvar.treatment.given_scores import GivenScores, held_fixed
from gpsvar.treatment.learned_dose import LearnedDose, learned_dose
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
    treated: Any = None,
    sampling_weights: Any = None,
    cluster: Any = None,
    missing: str = "drop",
) -> GivenScores | LearnedDose:
    """Model the treatment with a learner, predicting each row from folds that leave it and its cluster out.

    A classifier gives propensity scores for a binary treatment. A regressor gives mean doses, to whose
    residuals a variance function is fitted.

    Parameters
    ----------
    formula : str
        ``"treatment ~ covariates"``. The learner gets an array of the covariates, with factors as dummies.
    data : DataFrame
    learner : scikit-learn estimator or pipeline
        It is copied, not fitted. Any `random_state` in it that is None is set to `seed`.
    folds, seed : int
    n_jobs : int, optional
        Workers for the folds, on the current joblib backend.
    variance : str or VarianceFunction
        For a regressor, as in :meth:`GPSModel.from_formula`.
    treated : optional
        For a classifier: the treated level, where the column is not 0/1, boolean or yes/no.
    sampling_weights, cluster : str, optional
        Column names. Every later stage honours them.
    missing : {"drop", "raise"}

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
    if not binary and treated is not None:
        raise InputError("treated= is for a binary treatment, and the learner is a regressor. Pass a classifier.")
    function, spread = read_variance(variance)
    options = {"treated": treated, "sampling_weights": sampling_weights, "cluster": cluster, "missing": missing}
    intake = read_formula(formula, data, binary=binary, variance=spread, **options)
    sample, x = intake.sample, intake.sample.covariates.values
    settings = read_learner(sample, learner, folds=folds, seed=seed, n_jobs=n_jobs)
    check_learner_fits(settings, x.shape[1], sample.weights)
    if not binary:
        return learned_dose(intake, function, settings)

    fold = assign_folds(len(sample), folds, seed, sample.clusters, sample.treatment)
    if any(np.ptp(fold[sample.treatment == arm]) == 0 for arm in (0, 1)):
        raise InputError(
            f"Cross-fitting needs each arm of {sample.name!r} in at least two folds, but one arm is a single row "
            "or lies in one fold of clusters. Use more data, or more folds."
        )
    models = fit_folds(learner, x, sample.treatment, sample.weights, fold, seed=seed, n_jobs=n_jobs)
    return held_fixed(sample, predict_folds(models, x, fold).clip(0, 1), f"{type(learner).__name__}, {folds} folds")
