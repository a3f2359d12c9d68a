"""One result from those of several imputed data sets."""

from collections.abc import Iterable, Mapping
from typing import Any

from gpsvar.data.errors import InputError
from gpsvar.design.balance.report import Balance, PooledBalance
from gpsvar.numerics.parallel import one_thread
from gpsvar.results.agreement import check_alike
from gpsvar.results.msm import MarginalStructuralModel
from gpsvar.results.result import Result, pool_results


@one_thread
def pool[Member: Result[Any] | Balance | MarginalStructuralModel](results: Iterable[Member]) -> Member:
    """Pool the results of one analysis, run in each of several imputed data sets, by Rubin's rules.

    Each row is pooled on the scale where its interval is formed, with Barnard and Rubin's degrees of freedom. Curves
    are read at common doses or times. Balances are averaged, and the worst is shown too.

    Parameters
    ----------
    results : list
        Two or more results of ``effect``, ``survival``, ``dose_response``, ``trend``, ``policy``, ``msm`` or
        ``balance``.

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
        return PooledBalance(members)  # type: ignore[return-value]
    if isinstance(members[0], MarginalStructuralModel):
        return MarginalStructuralModel.pooling(members)  # type: ignore[return-value]
    return pool_results(members)


def _read_members(results: Any) -> list[Any]:
    if not isinstance(results, Iterable) or isinstance(results, str | Mapping):
        raise InputError(
            f"pool takes a list with a result for each imputed data set, not one {type(results).__name__}. "
            "Pass [analyse(data) for data in imputed]."
        )
    members = list(results)
    for place, member in enumerate(members, 1):
        if not isinstance(member, Result | Balance | MarginalStructuralModel):
            raise InputError(
                "pool takes the results of effect, survival, dose_response, trend, policy, msm or balance, but "
                f"number {place} is of type {type(member).__name__}. Run the whole analysis in each data set, and "
                "pool that."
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
    check_alike([{"kind": type(member).__name__} for member in members])
    return members
