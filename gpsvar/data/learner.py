"""A scikit-learn estimator: the checks made before any of it is fitted, and its cross-fitting."""

import inspect
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from gpsvar.data.errors import InputError, check_count, counted, listed, require
from gpsvar.data.sample import Sample
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray
from gpsvar.numerics.folds import assign_folds, fit_folds, innermost, parts_of, predict_folds


@dataclass(frozen=True, eq=False)
class Learner:
    """A scikit-learn estimator, and how to cross-fit it."""

    estimator: Any
    folds: int
    seed: int
    n_jobs: int | None = None


def is_classifier(estimator: Any) -> bool:
    """Whether an estimator is a classifier. Anything but an estimator is an error."""
    base = require("sklearn.base", extra="ml")
    if isinstance(estimator, type) or not {"fit", "predict", "get_params"} <= set(dir(type(estimator))):
        raise InputError(
            f"The learner must be a scikit-learn estimator or pipeline, not {estimator!r}. "
            "Pass an instance, such as HistGradientBoostingClassifier()."
        )
    if base.is_classifier(estimator) and not (hasattr(estimator, "predict_proba") or _ends_in_default_stack(estimator)):
        raise InputError(
            f"{type(estimator).__name__} gives no probabilities. Wrap it in CalibratedClassifierCV, "
            "or choose a classifier that has predict_proba."
        )
    return base.is_classifier(estimator)


def _ends_in_default_stack(estimator: Any) -> bool:
    """A stack with the default last step has no predict_proba until it is fitted, but will have one."""
    return getattr(innermost(estimator)[0], "final_estimator", "") is None


def read_learner(sample: Sample, estimator: Any, *, folds: int, seed: int, n_jobs: int | None = None) -> Learner:
    """Check an estimator and its options. A classifier must give probabilities."""
    is_classifier(estimator)
    check_count("folds", folds, 2)
    check_count("seed", seed, 0)
    if folds > (sample.n_clusters or len(sample)):
        units = counted(sample.n_clusters, "cluster") if sample.n_clusters else counted(len(sample))
        raise InputError(f"There are only {units} for {folds} folds. Pass a smaller folds=.")
    return Learner(estimator, folds, seed, n_jobs)


def check_learner_fits(learner: Learner, weights: FloatArray) -> None:
    """Refuse a learner that cannot be given the weights."""
    unfit = [part for part in parts_of(learner.estimator) if hasattr(part, "predict") and not _takes_weights(part)]
    resamples = getattr(innermost(learner.estimator)[0], "bootstrap", False)  # bagging draws rows by their weights
    if np.ptp(weights[weights > 0]) > 0 and unfit and not resamples:
        raise InputError(
            f"The rows have sampling weights or person-time, but {type(unfit[0]).__name__} takes no sample_weight. "
            "Choose a learner that does."
        )


def _takes_weights(estimator: Any) -> bool:
    arguments = inspect.signature(estimator.fit).parameters.values()  # an ensemble passes on whatever it is given
    return any(each.name == "sample_weight" or each.kind is each.VAR_KEYWORD for each in arguments)


def takes_gaps(estimator: Any) -> bool:
    """Whether scikit-learn's tags say that an estimator takes NaN."""
    return hasattr(estimator, "__sklearn_tags__") and estimator.__sklearn_tags__().input_tags.allow_nan


def with_gaps(sample: Sample) -> FloatArray:
    """The covariates, with NaN where a gap was filled."""
    x = sample.covariates.dense("A learner").copy(order="F")
    for columns, present in sample.covariates.recorded(sample.rows):
        x[np.flatnonzero(~present)[:, None], columns] = np.nan
    return x


@dataclass(frozen=True, eq=False)
class FoldModels:
    """A fitted copy of a learner for each fold, and each row's fold."""

    models: list[Any]
    fold: IntArray

    def predict(self, x: FloatArray, classes: Any = 1) -> FloatArray:
        """Out-of-fold predictions for the same rows, whose values may have changed.

        A classifier gives the chance of one class, or a column for each of several.
        """
        return predict_folds(self.models, x, self.fold, classes)


def fit_out_of_fold(
    learner: Learner,
    sample: Sample,
    x: FloatArray,
    y: FloatArray,
    weights: FloatArray,
    *,
    name: str,
    columns: list[str],
) -> FoldModels:
    """Cross-fit `y` on `x`, which have that `name` and those `columns`. Rows of weight zero are only predicted."""
    if not columns:  # known only here, as a subgroup may have lost them all
        raise InputError("A learner needs covariates, and the formula has none that vary. Add some to it.")

    fold = training_folds(learner, _fold_units(sample, x), name, y, weights > 0)
    estimator = _with_names(learner.estimator, columns)
    models = fit_folds(estimator, x, y, weights, fold, seed=learner.seed, n_jobs=learner.n_jobs)
    _check_selectors(models[0], columns)
    return FoldModels(models, fold)


def _with_names(estimator: Any, names: list[str]) -> Any:
    """A pipeline that picks columns by name gets a frame. Others get an array: many refuse a "[" in a name."""
    if not any(hasattr(part, "transformers") for part in estimator.get_params().values()):
        return estimator
    naming = require("sklearn.preprocessing", extra="ml").FunctionTransformer(partial(pd.DataFrame, columns=names))
    return require("sklearn.pipeline", extra="ml").make_pipeline(naming, estimator)


def _fold_units(sample: Sample, x: FloatArray) -> IntArray | None:
    """The clusters, which folds keep whole; but a row stands alone if it has a column that only its cluster has.

    That is a site's dummy where the sites are the clusters. A learner that never saw the site could not adjust for it.
    In long data it is a person who then stands alone.
    """
    clusters = sample.clusters
    if clusters is None or (sample.whole_panel is not None and not sample.whole_panel.clustered):
        return clusters
    alone = np.zeros(len(x), dtype=bool)
    for column in x.T:
        rows = np.abs(column) > 0
        if rows.any() and np.ptp(clusters[rows]) == 0:
            alone |= rows
    units = np.arange(len(x))
    if sample.panel is not None:
        units = sample.panel.person
        alone = np.bincount(units, alone)[units] > 0
    return np.where(alone, clusters.max() + 1 + units, clusters)


def training_folds(learner: Learner, units: IntArray | None, name: str, y: FloatArray, used: BoolArray) -> IntArray:
    """Folds of which any one can be left out, and leave rows to learn `y` from: for a classifier, every class."""
    kinds = used * (1.0 + y * is_classifier(learner.estimator))  # 0 if not used, and else 1, or 1 + the class
    fold = assign_folds(len(y), learner.folds, learner.seed, units, kinds)
    if any(np.ptp(fold[kinds == kind]) == 0 for kind in np.unique(kinds[used])):
        raise InputError(
            f"Cross-fitting needs each value of {name!r} in at least two folds, but one is in a single row or "
            "cluster. Use more data, or no learner."
        )
    return fold


def _check_selectors(fitted: Any, columns: list[str]) -> None:
    """Refuse a pipeline that looked for columns of text, found none, and so dropped the factors' dummies."""
    for part in fitted.get_params().values():
        steps = getattr(part, "transformers_", [])
        unmet = [name for name, _, chosen in steps[:-1] if np.ndim(chosen) and not len(chosen)]
        if unmet and steps[-1][:2] == ("remainder", "drop"):
            raise InputError(
                f"The pipeline's step {unmet[0]!r} selects no column, and {counted(len(steps[-1][2]), 'column')} would "
                f"be dropped. Factors reach a learner as numeric dummies, among {listed(columns, 12)}. Pass "
                'remainder="passthrough" to the ColumnTransformer.'
            )
