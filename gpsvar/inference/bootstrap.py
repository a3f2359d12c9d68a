"""The nonparametric bootstrap of a whole analysis."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import pandas as pd

from gpsvar.data.columns import aligned, as_numbers, clean, find, snapshot
from gpsvar.data.errors import InputError, check_count, check_number, counted, quietly, warn
from gpsvar.data.panel import resampled
from gpsvar.data.rows import read_clusters
from gpsvar.numerics.arrays import IntArray
from gpsvar.numerics.parallel import parallel_map
from gpsvar.numerics.ties import expand
from gpsvar.report.formats import confidence
from gpsvar.report.summary import Reported, Summary

type Statistic = Callable[[pd.DataFrame], float | pd.Series]
type Draw = Callable[[np.random.Generator], pd.DataFrame]


class Bootstrap(Reported):
    """The result of :func:`bootstrap`.

    Attributes
    ----------
    replicates : DataFrame
        A row for each replicate that succeeded.
    failed : int
        The number that raised an error or gave a value that was not finite.
    """

    def __init__(self, estimate: pd.Series, replicates: pd.DataFrame, failed: int, notes: list[str]) -> None:
        self._estimate, self.replicates, self.failed, self._notes = estimate, replicates, failed, notes

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """The estimate on the data themselves, the replicates' standard deviation, and their percentiles."""
        check_number("alpha", alpha, 0, 1)
        lower, upper = np.quantile(self.replicates, [alpha / 2, 1 - alpha / 2], axis=0)
        error = np.std(self.replicates.to_numpy(), axis=0, ddof=1)
        return pd.DataFrame({"estimate": self._estimate, "std_err": error, "ci_lower": lower, "ci_upper": upper})

    def summary(self, alpha: float = 0.05) -> Summary:
        """The frame, with the count of failures."""
        facts = {"Replicates": len(self.replicates) + self.failed, "Failed": self.failed}
        table = {f"{confidence(alpha)} percentile intervals": self.summary_frame(alpha)}
        return Summary("Bootstrap", facts, table, self._notes)

    def _headline(self) -> str:
        return f"{counted(len(self.replicates) + self.failed, 'replicate')}, {self.failed:,} failed"


def bootstrap(
    analysis: Statistic,
    data: Any,
    *,
    reps: int = 500,
    cluster: Hashable | None = None,
    survey_strata: Hashable | None = None,
    sampling_weights: Hashable | None = None,
    seed: int = 0,
    n_jobs: int | None = None,
) -> Bootstrap:
    """Repeat a whole analysis on resamples of the rows, or of the clusters.

    The bootstrap is not valid for nearest-neighbour matching with replacement, and a learner overfits the
    repeated rows unless it is cross-fitted with ``cluster=`` a column that identifies them.

    Parameters
    ----------
    analysis : callable
        From a pandas frame to a number or a Series. It must take all that it needs from that frame. For
        a curve, fix its ``doses=``.
    data : DataFrame
    reps : int
    cluster : str, optional
        A column. Whole clusters are drawn, and keep their labels. For long data name the id, or what holds whole
        people: a treatment model then takes the copies of a person for different people.
    survey_strata, sampling_weights : str, optional
        Columns, given together. One cluster fewer than a stratum has is drawn from it, as in Rao, Wu and Yue (1992).
        Every row stays and its weight is rescaled, so the analysis must use that column of weights.
    seed : int
        The results are the same for any number of workers.
    n_jobs : int, optional
        Workers, on the current joblib backend.

    Examples
    --------
    >>> import gpsvar as gv
    >>> def effect(data):
    ...     return gv.PropensityModel.from_formula("qsmk ~ age", data).fit().weight().effect("wt82_71").estimate
    >>> list(gv.bootstrap(effect, gv.datasets.load_nhefs(), reps=20).summary_frame().columns)
    ['estimate', 'std_err', 'ci_lower', 'ci_upper']
    """
    check_count("reps", reps, 2)
    check_count("seed", seed, 0)
    frame = snapshot(data)
    if (survey_strata is None) != (sampling_weights is None):
        raise InputError(
            "survey_strata= and sampling_weights= go together, as a survey is resampled by rescaling its weights. "
            "Name both columns, or neither. If there are no weights, add a column of ones and use it in the analysis."
        )

    rows = np.arange(len(frame))
    units = read_clusters(_labels(frame, cluster, "cluster"), _labels(frame, survey_strata, "survey_strata"), rows)
    codes = rows if units.codes is None else units.codes
    draw = _resampler(frame, codes) if units.strata is None else _rescaler(frame, codes, units.strata, sampling_weights)

    estimate = _as_series(analysis(frame.copy()))
    if not np.isfinite(estimate).all():
        raise InputError(f"The analysis must give finite numbers, but on the data it gives {estimate.to_dict()}.")

    def replicate(number: int) -> np.ndarray | str:
        resample = draw(np.random.default_rng([seed, number]))
        try:
            with quietly(), resampled():  # the data's own run has warned
                values = _as_series(analysis(resample))
        except (ValueError, ArithmeticError) as error:
            return str(error)
        if not values.index.equals(estimate.index):
            return "Its result had other labels than the data's. For a curve, fix doses=."
        return values.to_numpy() if np.isfinite(values).all() else "Its result was not finite."

    results = parallel_map(replicate, range(reps), n_jobs=n_jobs, label="Bootstrap")
    good = [result for result in results if not isinstance(result, str)]
    reasons = Counter(result for result in results if isinstance(result, str))

    notes = list(units.notes)
    if reasons:
        message = (
            f"{reps - len(good):,} of {reps:,} replicates failed. The commonest cause: {reasons.most_common(1)[0][0]}"
        )
        if len(good) < max(2, reps / 2):
            raise InputError(message)
        notes.append(warn(message))
    if units.strata is not None and not np.ptp(good, axis=0).any():
        raise InputError(
            f"Every replicate gave the same result, so the analysis does not use the weights {sampling_weights!r}, "
            "by which a survey is resampled. Pass them to its treatment model as sampling_weights=."
        )
    return Bootstrap(estimate, pd.DataFrame(good, columns=estimate.index), reps - len(good), notes)


def _labels(frame: pd.DataFrame, given: Any, role: str) -> pd.Series | None:
    if given is None:
        return None
    column = aligned(frame, given, role)
    gaps = pd.isna(clean(column)).sum()
    if gaps:
        raise InputError(
            f"The {role} {column.name!r} is missing in {counted(gaps)}. Fill the gaps, or drop those rows."
        )
    return column


def _resampler(frame: pd.DataFrame, codes: IntArray) -> Draw:
    """Draws whole clusters, with replacement."""
    order = np.argsort(codes, kind="stable")
    ends = np.r_[0, np.cumsum(np.bincount(codes))]

    def draw(rng: np.random.Generator) -> pd.DataFrame:
        drawn = rng.integers(len(ends) - 1, size=len(ends) - 1)
        # The rows keep their labels. Under new ones, a Series from outside would align with the wrong rows.
        return frame.take(order[expand(ends[drawn], ends[drawn + 1])[1]])

    return draw


def _rescaler(frame: pd.DataFrame, codes: IntArray, strata: IntArray, name: Any) -> Draw:
    """Draws n − 1 of each stratum's n clusters, and multiplies a cluster's weights by n/(n − 1) for each draw."""
    if np.ndim(name):
        raise InputError("sampling_weights must be the name of a column here, which each replicate rescales.")
    weights = clean(find(frame, name))
    as_numbers(name, weights[~pd.isna(weights)], "sampling weight")

    # For each draw, its stratum's first cluster and count of clusters
    sizes = np.bincount(strata)
    first = np.repeat(np.cumsum(sizes) - sizes, sizes - 1)
    count = np.repeat(sizes, sizes - 1)

    def draw(rng: np.random.Generator) -> pd.DataFrame:
        factors = np.bincount(first + rng.integers(count), count / (count - 1), len(strata))
        replicate = frame.copy()
        replicate[name] = weights * factors[codes]
        return replicate

    return draw


def _as_series(result: Any) -> pd.Series:
    if np.asarray(result).dtype.kind not in "iufb" or np.ndim(result) > 1:
        raise InputError(
            f"The analysis must return a number or a Series, not a {type(result).__name__}. "
            'Return effect.estimate, or summary_frame()["estimate"].'
        )
    return pd.Series(result, index=["estimate"] if np.ndim(result) == 0 else None, dtype=float)
