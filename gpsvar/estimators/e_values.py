"""E-values (VanderWeele and Ding 2017).

To explain away a risk ratio RR above 1, a hidden confounder needs a risk ratio with both the treatment and the outcome
of at least E = RR + √(RR·(RR − 1)). Other contrasts are first turned into risk ratios, by the paper's approximations.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from gpsvar.numerics.arrays import FloatArray, over
from gpsvar.numerics.families import GAUSSIAN
from gpsvar.numerics.moments import describe
from gpsvar.report.formats import LIMITS
from gpsvar.stages import Analysis

PER_SD = 0.91  # the log risk ratio that a difference of one standard deviation stands for, in the paper
COMMON = 0.15  # the share with the event, past which a hazard ratio overstates the risk ratio, in the paper


def e_values_of(contrasts: Callable[[str], pd.DataFrame], data_sets: Sequence[Sequence[Analysis[Any]]]) -> pd.DataFrame:
    """The E-values of some `contrasts`, which are given on the scale asked for. Each data set has its subgroups."""
    if data_sets[0][0].outcome.family is GAUSSIAN:
        sd = np.mean([outcome_sd(parts) for parts in data_sets])
        return e_values(contrasts("difference"), float(sd))

    ratios = contrasts("ratio")[LIMITS]
    if np.mean([_first_events(parts) for parts in data_sets]) > COMMON:
        ratios = ratios.astype(float).apply(_risk_ratio)
    return e_values(ratios)


def _first_events(parts: Sequence[Analysis[Any]]) -> float:
    """For a rate of events that come once to a person, the share who had one. For any other outcome, 0.

    A person is a row; or a cluster, if none has two events, as when follow-up is split into periods.
    """
    if not parts[0].outcome.is_rate:
        return 0.0
    events = np.concatenate([part.outcome.values * part.outcome.person_time for part in parts]).round(9)
    weights = _weights(parts)
    if not np.isin(events, (0, 1)).all():
        return 0.0
    if parts[0].design.sample.clusters is not None:
        people = np.concatenate([np.asarray(part.design.sample.clusters) for part in parts])
        totals = np.bincount(people, events)
        if totals.max() == 1:
            events, weights = totals, over(np.bincount(people, weights), np.bincount(people))
    return float(np.average(events, weights=weights))


@np.errstate(divide="ignore")
def _risk_ratio(hazard_ratio: FloatArray) -> FloatArray:
    """VanderWeele and Ding's approximation, for a common outcome."""
    return (1 - 0.5 ** np.sqrt(hazard_ratio)) / (1 - 0.5 ** np.sqrt(1 / hazard_ratio))


def e_values(contrasts: pd.DataFrame, sd: float | None = None) -> pd.DataFrame:
    """For each ratio, or each difference in an outcome with this `sd`: that of the `estimate` and of its `limit`."""
    table = contrasts[LIMITS].to_numpy(dtype=float).T
    estimate, lower, upper = table if sd is None else np.exp(np.clip(PER_SD * table / sd, -300, 300))
    nearest = np.clip(1, lower, upper)
    return pd.DataFrame({"estimate": _e_value(estimate), "limit": _e_value(nearest)}, index=contrasts.index)


@np.errstate(divide="ignore")
def _e_value(ratio: FloatArray) -> FloatArray:
    ratio = np.maximum(ratio, 1 / ratio)
    return ratio + np.sqrt(ratio * (ratio - 1))


def outcome_sd(parts: Sequence[Analysis[Any]]) -> float:
    """Among all the rows analysed, under their sampling weights."""
    values = np.concatenate([part.outcome.values for part in parts])
    return float(describe(values, _weights(parts), np.array(False))[1])


def _weights(parts: Sequence[Analysis[Any]]) -> FloatArray:
    return np.concatenate([p.design.sample.weights * p.design.sample.weight_scale * p.outcome.observed for p in parts])
