"""The simulation in Kim and Kim's poster, "Nonconstant Error Variance in Generalized Propensity Score Model"."""

import numpy as np
import pandas as pd

import gpsvar as gv

NAMES = ["x1", "x2", "x3", "x4", "x5", "x6"]
DOSE_SLOPES = np.array([0.9, 1.8, -0.9, 0.9, 0.9, 0.9])
OUTCOME_SLOPES = np.array([1.2, 1.2, 1.2, 1.2, 1.2, 1])
VARIANCE = gv.variance.Linear("~ 0 + I(x4**2) + x4 + I(1.2 * x6)")

type Theta = tuple[float, float, float]
THETAS: tuple[Theta, ...] = (
    (0.3, 1.2, 1.2),
    (0.4, 1.3, 1.3),
    (0.5, 1.4, 1.4),
    (0.6, 1.5, 1.5),
    (0.7, 1.6, 1.6),
    (0.8, 1.7, 1.7),
    (1.0, 2.0, 2.0),
)


def covariates(rng: np.random.Generator, n: int) -> np.ndarray:
    """Four standard normal columns, one uniform on (−2, 2) and one uniform on (−3, 3)."""
    return np.column_stack([rng.standard_normal((n, 4)), rng.uniform(-2, 2, n), rng.uniform(-3, 3, n)])


def spread(x: np.ndarray, theta: Theta) -> np.ndarray:
    """The dose's standard deviation, up to its sign: θ₁·x4² + θ₂·x4 + θ₃·1.2·x6."""
    return np.column_stack([x[:, 3] ** 2, x[:, 3], 1.2 * x[:, 5]]) @ theta


def true_curve(dose: np.ndarray) -> np.ndarray:
    """The mean outcome had everyone been given the dose."""
    return 15 + 0.1 * dose + 0.1 * dose**2


def simulate_poster(rng: np.random.Generator, n: int = 200, theta: Theta = THETAS[0]) -> pd.DataFrame:
    """The covariates, a dose `w` and an outcome `y`.

    Examples
    --------
    >>> list(simulate_poster(np.random.default_rng(0)))
    ['x1', 'x2', 'x3', 'x4', 'x5', 'x6', 'w', 'y']
    """
    x, noise = covariates(rng, n), 1.5 * rng.standard_normal(n)
    w = 10 + x @ DOSE_SLOPES + spread(x, theta) * rng.standard_normal(n)
    y = true_curve(w) + x @ OUTCOME_SLOPES + (0.25 * x[:, 1] + 0.1 * x[:, 4]) * w + noise
    return pd.DataFrame(x, columns=NAMES).assign(w=w, y=y)
