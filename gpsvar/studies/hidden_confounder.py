"""How often the limits of a sensitivity analysis hold the truth, under a hidden confounder of known strength.

The confounder u adds to the outcome, and to the treatment's log odds or the dose. The treatment's effect is 1.
"""

from functools import cache, partial

import numpy as np
import pandas as pd
from scipy.special import expit

import gpsvar as gv
from gpsvar.studies.intervals import Row, collect

N, ON_TREATMENT, ON_OUTCOME, SHIFT = 1000, 0.4, 0.5, 0.5
QUESTIONS = ("effect", "effect, clustered and weighted", "trend", "shift")


def simulate(seed: int) -> pd.DataFrame:
    """For the arms the confounder is ±1, and for the dose normal."""
    rng = np.random.default_rng(seed)
    x, z, u, spread, noise = rng.standard_normal((5, N))
    site = np.arange(N) % 50
    a, dose = rng.random(N) < expit(0.5 * x + ON_TREATMENT * np.sign(u)), x / 2 + ON_TREATMENT * u + spread
    y = a + x + z + ON_OUTCOME * np.sign(u)
    outcomes = {
        "y": y + noise,
        "shared": y + np.sqrt(0.8) * noise + np.sqrt(0.2) * rng.standard_normal(50)[site],
        "along": dose + x + z + ON_OUTCOME * u + noise,
    }
    return pd.DataFrame(
        {"x": x, "z": z, "a": a, "dose": dose, "site": site, "weight": rng.uniform(1, 3, N), **outcomes}
    )


@cache
def true_shares(question: str) -> tuple[float, float]:
    """Of the outcome and of the treatment, in closed form or by quadrature."""
    if question.startswith("effect"):
        x, mass = np.polynomial.hermite_e.hermegauss(60)
        mass, chances = mass / mass.sum(), expit(0.5 * x + ON_TREATMENT * np.array([[-1], [1]]))
        score, gap = chances.mean(axis=0), np.diff(chances, axis=0)[0] / 2
        hidden = mass @ (1 - gap**2 / (score * (1 - score)))  # the variance of u, given x and the arm
        short, long = mass @ (1 / (score * (1 - score))), mass @ (1 / (chances * (1 - chances))).mean(axis=0)
    else:
        hidden = 1 / (1 + ON_TREATMENT**2)
        short, long = (hidden, 1) if question == "trend" else np.expm1(SHIFT**2 * np.array([hidden, 1]))
    return float(1 - 1 / (1 + ON_OUTCOME**2 * hidden)), float(1 - short / long)


def _replicate(seed: int, question: str, rep: int) -> list[Row]:
    data, truth = simulate(seed + rep), SHIFT if question == "shift" else 1
    if question == "effect":
        result = gv.PropensityModel.from_formula("a ~ x + z", data).fit().weight().effect("y")
    elif question.startswith("effect"):
        model = gv.PropensityModel.from_formula("a ~ x + z", data, cluster="site", sampling_weights="weight")
        result = model.fit().weight().effect("shared")
    else:
        design = gv.GPSModel.from_formula("dose ~ x + z", data).fit().weight()
        result = design.trend("along") if question == "trend" else design.policy("along", shift=SHIFT)  # type: ignore[assignment]
    bounds, (low, high) = result.sensitivity(*true_shares(question)).summary_frame(), result.conf_int()
    return [
        {
            "bias": result.estimate - truth,
            "bound": bounds.at["upper", "estimate"] - result.estimate,
            "interval covers": low <= truth <= high,
            "limits cover": bounds.at["lower", "ci_lower"] <= truth <= bounds.at["upper", "ci_upper"],
        }
    ]


def hidden_confounder(*, reps: int = 400, seed: int = 0, n_jobs: int | None = None) -> pd.DataFrame:
    """For each question: the true `bias`, the `bound` on it, and the coverage of the usual interval and the limits."""
    runs = collect(partial(_replicate, seed), QUESTIONS, reps, n_jobs)
    return runs.drop(columns="rep").groupby("case", sort=False).mean().rename_axis("question")
