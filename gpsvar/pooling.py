"""One result from those of several imputed data sets."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gpsvar.data.errors import InputError
from gpsvar.design.balance import Balance
from gpsvar.design.pooled_balance import PooledBalance, balance_settings
from gpsvar.effects.poolable import Poolable
from gpsvar.numerics.threads import one_thread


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
        return PooledBalance(members)  # type: ignore[return-value]
    _check_alike([member._settings() for member in members])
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


def _check_alike(settings: Sequence[Mapping[str, Any]]) -> None:
    for place, own in enumerate(settings, 1):
        for name, first in settings[0].items():
            if own[name] != first:
                raise InputError(
                    f"Results to be pooled must have the same {name}, but the first has {first!r} "
                    f"and number {place} has {own[name]!r}. Run one analysis in every data set."
                )
