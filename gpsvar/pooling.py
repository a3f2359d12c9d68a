"""One result from those of several imputed data sets."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from gpsvar.data.errors import InputError
from gpsvar.data.formula.matrix import Matrix
from gpsvar.description.treatment import Origin
from gpsvar.design.balance import Balance
from gpsvar.design.pooled_balance import PooledBalance, balance_settings
from gpsvar.numerics.parallel import one_thread
from gpsvar.results.poolable import Poolable
from gpsvar.stages import DoseFit, Request

FREE = ("_fit", "seed", "n_jobs")  # of a design's fields


@one_thread
def pool[Member: Poolable[Any] | Balance](results: Iterable[Member]) -> Member:
    """Pool the results of one analysis, run in each of several imputed data sets, by Rubin's rules.

    Each row is pooled on the scale where its interval is formed, with Barnard and Rubin's degrees of freedom. Curves
    are read at common doses or times. Balances are averaged, and the worst is shown too.

    Parameters
    ----------
    results : list
        Two or more results of ``effect``, ``survival``, ``dose_response``, ``trend``, ``policy`` or ``balance``.

    Returns
    -------
    One more of their kind, with the same methods. Its `members` are the results given.

    Examples
    --------
    >>> import gpsvar as gv
    >>> from statsmodels.imputation.mice import MICEData
    >>> imputer = MICEData(gv.datasets.load_nhefs()[["qsmk", "death", "age", "cholesterol"]].astype(float))
    >>> imputed = [imputer.next_sample().copy() for _ in range(3)]
    >>> fits = [gv.PropensityModel.from_formula("qsmk ~ age + cholesterol", data).fit() for data in imputed]
    >>> len(gv.pool([fit.weight().effect("death ~ age + cholesterol") for fit in fits]).members)
    3
    """
    members = _read_members(results)
    if isinstance(members[0], Balance):
        _check_alike([balance_settings(member) for member in members])
        _check_alike([_design_settings(member._design) for member in members if member._design is not None])
        return PooledBalance(members)  # type: ignore[return-value]
    _check_alike([member._settings() for member in members])
    requests = [member._parts[0].request for member in members]
    _check_alike([_design_settings(request.whole) for request in requests])
    _check_alike(_outcome_settings(requests))
    return members[0]._pool(members)


def _read_members(results: Any) -> list[Any]:
    if not isinstance(results, Iterable) or isinstance(results, str | Mapping):
        raise InputError(
            f"pool takes a list with a result for each imputed data set, not one {type(results).__name__}. "
            "Pass [analyse(data) for data in imputed]."
        )
    members = list(results)
    for place, member in enumerate(members, 1):
        if not isinstance(member, Poolable | Balance):
            raise InputError(
                "pool takes the results of effect, survival, dose_response, trend, policy or balance, but number "
                f"{place} is of type {type(member).__name__}. Run the whole analysis in each data set, and pool that."
            )
        if getattr(member, "members", ()):
            raise InputError(
                f"A pool cannot be pooled again, and result {place} is one. Pool all their members in one list."
            )
    if len(members) < 2:
        raise InputError(
            f"Pooling needs two results or more, to see how the imputations differ, but has {len(members)}. "
            "Impute several data sets, and analyse each."
        )
    _check_alike([{"kind": type(member).__name__} for member in members])
    return members


def _design_settings(design: Any) -> dict[str, Any]:
    """What was asked of a design and its treatment model. What the data chose, and seeds, may differ."""
    sample, origin = design._fit.sample, design._fit.origin
    options = {field.name: getattr(design, field.name) for field in fields(design) if field.name not in FREE}
    return {
        "design": type(design).__name__,
        **{name: np.asarray(value, dtype=object).tolist() for name, value in options.items()},
        "treatment model": origin.learner or origin.model,
        "folds": origin.folds,
        "calibration": origin.calibrations,
        "variance": origin.variance,
        "transform": "log" if isinstance(design._fit, DoseFit) and design._fit.log else None,
        "covariates": sorted(expression.code for expression in sample.expressions),
        "missing": "indicator" if sample.fills_gaps else "drop",
        "sampling weights": "some" if np.ptp(sample.weights) else "none",
        "survey strata": "none" if sample.survey_strata is None else "some",
        "cluster": next((name for name, role in sample.roles.items() if role == "cluster"), None),
    }


def _outcome_settings(requests: Sequence[Request]) -> list[dict[str, Any]]:
    """Each member's outcome model, and the terms of all its models."""
    outcomes = [request.outcome for request in requests]
    terms = {
        "terms in the treatment model": [request.whole._fit.sample.covariates for request in requests],
        "terms in the outcome model": [outcome.covariates for outcome in outcomes],
        "terms for censoring": [outcome.censoring for outcome in outcomes],
    }
    found = {name: _terms(matrices) for name, matrices in terms.items()}
    return [
        {
            "outcome model": "written terms" if outcome.as_written else "the default",
            "learner": outcome.learner and Origin.of(outcome.learner).learner,
            **{name: each[k] for name, each in found.items()},
        }
        for k, outcome in enumerate(outcomes)
    ]


def _terms(matrices: Sequence[Matrix | None]) -> list[list[str] | None]:
    """Without the flags for gaps, nor a term that some data set lost because a column of it is constant there."""
    given = [matrix for matrix in matrices if matrix is not None]
    uses = [{c.term: c.made_of for c in matrix.columns if not c.marks_gaps} for matrix in given]
    lost = {
        term
        for own in uses
        for term, names in own.items()
        for other, matrix in zip(uses, given, strict=True)
        if term not in other and any(name in matrix.frame and matrix.frame[name].nunique() < 2 for name in names)
    }
    kept = (sorted(set(own) - lost) for own in uses)
    return [None if matrix is None else next(kept) for matrix in matrices]


def _check_alike(settings: Sequence[Mapping[str, Any]]) -> None:
    for place, own in enumerate(settings, 1):
        for name, first in settings[0].items():
            if own[name] != first:
                raise InputError(
                    f"Results to be pooled must have the same {name}, but the first has {first!r} "
                    f"and number {place} has {own[name]!r}. Run one analysis in every data set."
                )
