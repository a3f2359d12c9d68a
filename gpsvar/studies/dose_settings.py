"""Simulations with a known dose-response curve: the poster's seven, and two that are unlike them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import gpsvar as gv
from gpsvar.studies.poster_data import THETAS, VARIANCE, simulate_poster, true_curve


@dataclass(frozen=True)
class Setting:
    """How to draw `n` rows of covariates, a dose `w` and an outcome `y`; the true curve; the dose's true form."""

    simulate: Callable[[np.random.Generator, int], pd.DataFrame]
    n: int
    curve: Callable[[np.ndarray], np.ndarray]
    variance: Any


def _saturating(dose: np.ndarray) -> np.ndarray:
    return 10 * dose / (dose + 10)


def _skewed(rng: np.random.Generator, n: int) -> pd.DataFrame:
    """A gamma dose, whose spread grows with its mean, and few covariates, one of them two-valued."""
    x1, x2, x3 = rng.binomial(1, 0.4, n), rng.exponential(1, n), rng.uniform(0, 1, n)
    w = (6 + 4 * x1 + 2 * x2 + 4 * x3) * rng.gamma(5, 1 / 5, n)
    y = _saturating(w) + 2 * (x1 - 0.4) + (x2 - 1) + 3 * (x1 * x3 - 0.2) + rng.standard_normal(n)
    return pd.DataFrame({"x1": x1, "x2": x2, "x3": x3, "w": w, "y": y})


def _peaked(dose: np.ndarray) -> np.ndarray:
    return 3 * np.exp(-(dose**2) / 4)


def _spread_only(rng: np.random.Generator, n: int) -> pd.DataFrame:
    """Ten covariates. The first moves the outcome and the dose's spread but not its mean, which should favour
    matching on the variance.
    """
    x = rng.standard_normal((n, 10))
    w = 0.25 * x[:, 1:].sum(axis=1) + 1.5 * np.exp(0.4 * x[:, 0]) * rng.standard_normal(n)
    y = _peaked(w) + 2 * x[:, 0] + 0.3 * x[:, 1:].sum(axis=1) + x[:, 0] * x[:, 1] + rng.standard_normal(n)
    return pd.DataFrame(x, columns=[f"x{j + 1}" for j in range(10)]).assign(w=w, y=y)


POSTER = {str(theta): Setting(partial(simulate_poster, theta=theta), 200, true_curve, VARIANCE) for theta in THETAS}
SETTINGS = POSTER | {
    "skewed": Setting(_skewed, 1000, _saturating, gv.variance.Power()),
    "spread only": Setting(_spread_only, 2000, _peaked, "~ x1"),
}
