"""Checks on a scikit-learn estimator, made before any of it is fitted."""

from typing import Any

import numpy as np

from gpsvar.data.errors import InputError, check_count, counted, require
from gpsvar.data.records import Learner, Sample


def is_classifier(estimator: Any) -> bool:
    """Whether an estimator is a classifier. Anything but an estimator is an error."""
    base = require("sklearn.base", extra="ml")
    if isinstance(estimator, type) or not all(hasattr(estimator, name) for name in ("fit", "predict", "get_params")):
        raise InputError(
            f"The learner must be a scikit-learn estimator or pipeline, not {estimator!r}. "
            "Pass an instance, such as HistGradientBoostingClassifier()."
        )
    if base.is_classifier(estimator) and not hasattr(estimator, "predict_proba"):
        raise InputError(
            f"{type(estimator).__name__} gives no probabilities. Wrap it in CalibratedClassifierCV, "
            "or choose a classifier that has predict_proba."
        )
    return base.is_classifier(estimator)


def read_learner(sample: Sample, estimator: Any, *, folds: int, seed: int, n_jobs: int | None = None) -> Learner:
    is_classifier(estimator)
    check_count("folds", folds, 2)
    check_count("seed", seed, 0)
    if folds > (sample.n_clusters or len(sample)):
        units = counted(sample.n_clusters, "cluster") if sample.n_clusters else counted(len(sample))
        raise InputError(f"There are only {units} for {folds} folds. Pass a smaller folds=.")
    return Learner(estimator, folds, seed, n_jobs)


def check_learner_fits(learner: Learner, n_covariates: int, weights: np.ndarray) -> None:
    """Refuse a learner that would have nothing to learn from, or that cannot be given the weights."""
    if not n_covariates:
        raise InputError("A learner needs covariates, and the formula has none that vary. Add some to it.")
    last = learner.estimator
    while hasattr(last, "steps") or (hasattr(last, "estimator") and hasattr(last, "scoring")):
        last = last.steps[-1][1] if hasattr(last, "steps") else last.estimator
    takes_weights = require("sklearn.utils.validation", extra="ml").has_fit_parameter(last, "sample_weight")
    if np.ptp(weights[weights > 0]) > 0 and not takes_weights:
        raise InputError(
            f"The rows have sampling weights or person-time, but {type(last).__name__} takes no sample_weight. "
            "Choose a learner that does."
        )
