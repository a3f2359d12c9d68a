"""Cross-fitting: each row is predicted by a model that never saw it, nor its cluster."""

import inspect
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
lazy from sklearn import config_context, get_config
lazy from sklearn.base import clone, is_classifier
lazy from sklearn.metrics import get_scorer

from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.parallel import parallel_map


def assign_folds(
    n: int, folds: int, seed: int, clusters: IntArray | None, strata: FloatArray | None = None
) -> IntArray:
    """Each row's fold. Clusters stay whole, and are dealt out in order of their mean of `strata`."""
    unit = np.arange(n) if clusters is None else np.unique(clusters, return_inverse=True)[1]
    order = np.random.default_rng(seed).permutation(unit.max() + 1)
    if strata is not None:
        means = np.bincount(unit, strata) / np.bincount(unit)
        order = order[np.argsort(means[order], kind="stable")]
    fold = np.empty(len(order), dtype=np.intp)
    fold[order] = np.arange(len(order)) % folds
    return fold[unit]


def fit_folds(
    estimator: Any, x: FloatArray, y: FloatArray, weights: FloatArray, fold: IntArray, *, seed: int, n_jobs: int | None
) -> list[Any]:
    """For each fold, a copy of the estimator fitted to the other rows that have any weight."""
    template = _seeded(estimator, seed)

    # Weights go by their own name, whatever routing the caller has turned on for their other work. But a pipeline
    # within an ensemble can be reached only by routing.
    routed = np.ptp(weights[weights > 0]) > 0 and any(hasattr(part, "steps") for part in parts_of(template))
    config = get_config() | {"enable_metadata_routing": bool(routed)}
    argument = "sample_weight" if routed else innermost(template)[1]
    if routed:
        with config_context(**config):
            _request_weights(template)

    def fit(held_out: int) -> Any:
        train = (fold != held_out) & (weights > 0)
        w = weights[train]
        options = {argument: w / w.mean()} if np.ptp(w) > 1e-12 * w[0] else {}
        with config_context(**config):
            return deepcopy(template).fit(x[train], y[train], **options)

    return parallel_map(fit, range(fold.max() + 1), n_jobs=n_jobs, label="Cross-fitting")


def predict_folds(models: Sequence[Any], x: FloatArray, fold: IntArray, classes: Any = 1) -> FloatArray:
    """Each row's prediction from the model that left its fold out: for a classifier, the chances of `classes`."""
    predictions = np.zeros((len(x), *np.shape(classes)), order="F")
    for k in np.unique(fold):
        model, rows = models[k], fold == k
        if is_classifier(model):
            predictions[rows] = model.predict_proba(x[rows]) @ np.equal.outer(model.classes_, classes)
        else:
            predictions[rows] = np.ravel(model.predict(x[rows]))
    return predictions


def innermost(estimator: Any) -> tuple[Any, str]:
    """The estimator within any pipelines and searches, and the name under which `fit` passes it weights."""
    if hasattr(estimator, "steps"):
        name, last = estimator.steps[-1]
        inner, argument = innermost(last)
        return inner, f"{name}__{argument}"
    is_search = hasattr(estimator, "refit") and hasattr(estimator, "estimator")
    return innermost(estimator.estimator) if is_search else (estimator, "sample_weight")


def parts_of(estimator: Any) -> list[Any]:
    """The innermost estimator, and those that it is made of."""
    last = innermost(estimator)[0]
    return [last, *(part for part in last.get_params().values() if hasattr(part, "fit"))]


def _request_weights(estimator: Any) -> None:
    """As without routing: whatever predicts or scores gets the weights, and what only transforms does not."""
    for part in (estimator, *estimator.get_params().values()):
        for method in ("fit", "score"):
            request = getattr(part, f"set_{method}_request", None)
            if request and "sample_weight" in inspect.signature(request).parameters:
                request(sample_weight=hasattr(part, "predict"))
        if isinstance(getattr(part, "scoring", None), str):
            part.scoring = get_scorer(part.scoring).set_score_request(sample_weight=True)


def _seeded(estimator: Any, seed: int) -> Any:
    """An unfitted copy, in which every `random_state` that was None is the seed: also those of its splitters."""
    template = clone(estimator)
    params = template.get_params()
    for part in params.values():
        if hasattr(part, "get_n_splits") and getattr(part, "random_state", seed) is None:
            part.random_state = seed
    unseeded = [key for key, value in params.items() if key.endswith("random_state") and value is None]
    return template.set_params(**dict.fromkeys(unseeded, seed))
