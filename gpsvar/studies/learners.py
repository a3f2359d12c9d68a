"""The five learners of the calibration study, and their out-of-fold scores."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

import gpsvar as gv
from gpsvar.data.errors import require
from gpsvar.studies.calibration_data import Case

LEARNERS = ("logistic", "lasso", "ridge", "boosted trees", "random forest")


def _candidates(deep: bool) -> dict[str, tuple[Any, dict[str, Sequence[float]]]]:
    """Each learner with its grid. As in the paper, trees are small for the simulation and `deep` for ACIC."""
    linear, ensemble, pipeline, preprocessing = (
        require(f"sklearn.{name}", extra="ml") for name in ("linear_model", "ensemble", "pipeline", "preprocessing")
    )

    def logistic(**options: Any) -> Any:
        model = linear.LogisticRegression(max_iter=1000, **options)
        return pipeline.Pipeline([("scale", preprocessing.StandardScaler()), ("model", model)])

    # scikit-learn 1.8 replaced `penalty` with `l1_ratio`, and 1.10 replaced `C` with its inverse, and liblinear.
    defaults = linear.LogisticRegression().get_params()
    l1 = {"penalty": "l1"} if defaults["l1_ratio"] is None else {"l1_ratio": 1}
    strength, power, solver = ("alpha", -1, "newton-cd") if "alpha" in defaults else ("C", 1, "liblinear")
    penalties: dict[str, Sequence[float]] = {f"model__{strength}": [c**power for c in (0.001, 0.01, 0.1, 1)]}
    boosting = ensemble.HistGradientBoostingClassifier(max_iter=100 if deep else 15, early_stopping=False)
    forest = ensemble.RandomForestClassifier(50)
    return {
        "logistic": (logistic(**{strength: 1e8**power}), {}),
        "lasso": (logistic(solver=solver, **l1), penalties),
        "ridge": (logistic(), penalties),
        "boosted trees": (boosting, {"max_depth": (1, 2, 3, 4)}),
        "random forest": (forest, {"max_depth": (5, 10, 20) if deep else (1, 2, 3)}),
    }


def learned_scores(
    case: Case, names: Sequence[str], folds: int, rng: np.random.Generator, *, deep: bool = False
) -> dict[str, Any]:
    """Each learner's out-of-fold scores, at the setting of its grid with the best three-fold Brier score.

    The setting is chosen once, and not again within each fold, which would cost ten times as much.
    """
    search = require("sklearn.model_selection", extra="ml").GridSearchCV
    candidates, seed = _candidates(deep), int(rng.integers(2**31))
    if unknown := set(names) - set(candidates):
        raise gv.InputError(f"learners must be among {list(candidates)}, not {sorted(unknown)}.")
    x, scores = pd.get_dummies(case.data[case.covariates]).to_numpy(float), {}
    for name in names:
        learner, grid = candidates[name]
        learner.set_params(**{key: seed for key in learner.get_params() if key.endswith("random_state")})
        if grid:
            best = search(learner, grid, scoring="neg_brier_score", cv=3, refit=False).fit(x, case.data["a"])
            learner.set_params(**best.best_params_)
        scores[name] = gv.cross_fit(case.formula, case.data, learner, folds=folds, seed=seed)
    return scores
