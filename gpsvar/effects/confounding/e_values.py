"""E-values (VanderWeele and Ding 2017)."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from gpsvar.effects.result import Part
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.imbalance import describe

PER_SD = 0.91  # the log risk ratio that a difference of one standard deviation stands for


def e_values(contrasts: pd.DataFrame, sd: float | None = None) -> pd.DataFrame:
    """For each ratio, or each difference in an outcome with this `sd`: that of the `estimate` and of its `limit`."""
    table = contrasts[["estimate", "ci_lower", "ci_upper"]].to_numpy(dtype=float).T
    estimate, lower, upper = table if sd is None else np.exp(np.clip(PER_SD * table / sd, -300, 300))
    nearest = np.clip(1, lower, upper)
    return pd.DataFrame({"estimate": _e_value(estimate), "limit": _e_value(nearest)}, index=contrasts.index)


@np.errstate(divide="ignore")
def _e_value(ratio: FloatArray) -> FloatArray:
    ratio = np.maximum(ratio, 1 / ratio)
    return ratio + np.sqrt(ratio * (ratio - 1))


def outcome_sd(parts: Sequence[Part]) -> float:
    """Among all the rows analysed, under their sampling weights."""
    values = np.concatenate([part.outcome.values for part in parts])
    weights = [part.design.sample.weights * part.design.sample.weight_scale * part.outcome.observed for part in parts]
    return float(describe(values, np.concatenate(weights), np.array(False))[1])
