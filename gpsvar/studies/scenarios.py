"""Simulated data with a known dose-response curve."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
from scipy.special import expit

from gpsvar.studies.poster_data import DOSE_SLOPES, NAMES, OUTCOME_SLOPES, covariates, simulate_poster, true_curve

type Function = Callable[[np.ndarray], np.ndarray]
TERMS = " + ".join(NAMES)
POPULATION = 200_000


@dataclass(frozen=True)
class Draw:
    """A data set, with the covariates x1 to x6, a dose `w` and an outcome `y`; and the curve that it stands for."""

    data: pd.DataFrame
    curve: Function


def _wave(w: np.ndarray) -> np.ndarray:
    return 15 + 0.3 * w + 2 * np.sin(w / 2.5)


def _cubic(w: np.ndarray) -> np.ndarray:
    return -(1 + (w - 20) * (0.2 - 0.0169 * (w - 20) ** 2))


def _benchmark(name: str, n: int, rng: np.random.Generator) -> Draw:
    """The four scenarios on the poster's covariates, whose curves are known in closed form."""
    if name == "poster":
        return Draw(simulate_poster(rng, n), true_curve)
    normal, x = rng.standard_normal, covariates(rng, n)
    if name == "wu":
        x[:, 4] = rng.integers(-2, 3, n)
    x1, x2, x3, x4, x5, x6 = x.T
    m, linear, noise = x @ DOSE_SLOPES, x @ OUTCOME_SLOPES, 1.5 * normal(n)
    curve: Function = _wave
    if name == "spread":
        w, rest = 10 + 0.5 * m + 3 * np.exp(0.25 * x6) * normal(n), linear + x6**2 - 3 + noise
    elif name == "wu":
        w, curve = 17 + 9 * (-0.8 + x @ [0.1, 0.1, -0.1, 0.2, 0.1, 0.1]) + 5 * normal(n), _cubic
        rest = -x @ [2, 2, 3, -1, -2, -2] - (w - 20) * 0.1 * (x4 + x5 + x3**2 - 1) + 10 * normal(n)
    else:
        w = 10 + 0.25 * m + 3 * np.exp(0.1 * x6 + 0.1 * x2) * normal(n)
        steps = 3 * ((x6 > 2) - 1 / 6) + 2 * ((x1 > 0) - 0.5)
        rest = linear + 1.5 * x2 * x6 + steps + 0.4 * (w - 10) * (abs(x6) - 1.5) + noise
    return Draw(pd.DataFrame(x, columns=NAMES).assign(w=w, y=curve(w) + rest), curve)


@dataclass(frozen=True)
class World:
    """A plain process, and the ways in which a scenario departs from it. `x` has a row for each covariate."""

    shape: Function = lambda w: np.sin(w) + 0.3 * w
    in_outcome: Callable[[np.ndarray, np.ndarray], np.ndarray | float] = lambda w, x: 0
    in_dose: Callable[[np.ndarray], np.ndarray | float] = lambda x: 0
    recorded: Function = lambda w: w  # from a normal variable to the dose
    family: str = "gaussian"
    cluster_size: int = 1
    dose_shared: float = 0  # how much of the variance of the dose's error a cluster shares; at 1, the dose itself
    sampled: bool = False  # whether rows are kept with a chance that depends on the dose and the outcome

    def draw(self, n: int, rng: np.random.Generator) -> Draw:
        site = np.arange(n) // self.cluster_size
        shared = rng.standard_normal((3, n))[:, site]
        x = np.vstack([shared[0], rng.standard_normal((2, n)), rng.uniform(-1.7, 1.7, (2, n)), rng.random(n) < 0.4])
        error = np.sqrt(self.dose_shared) * shared[1] + np.sqrt(1 - self.dose_shared) * rng.standard_normal(n)
        own = np.dot([0, 0.3, 0, 0.3, 0, -0.4], x) if self.dose_shared < 1 else 0
        w = self.recorded(0.4 * x[0] + own + self.in_dose(x) + 1.2 * error)
        mean, noise = self.mean(w, x), 0.6 * shared[2] + 0.8 * rng.standard_normal(n)
        data = pd.DataFrame(x.T, columns=NAMES).assign(w=w, y=mean + noise, site=site, years=1.0, weight=1.0)
        if self.family == "binomial":
            data["y"] = rng.random(n) < mean
        elif self.family == "poisson":
            data["years"] = 3 * np.exp(0.2 * x[0] + 0.7 * rng.standard_normal(n))
            data["y"] = rng.poisson(mean * data["years"] * rng.gamma(2, 0.5, n)[site])
        years = data["years"].to_numpy()
        if self.sampled:
            chance = 0.1 + 0.8 * expit(-1 + 0.6 * x[0] + 0.4 * w + 0.7 * noise)
            data = data.assign(weight=1 / chance)[rng.random(n) < chance]
        return Draw(data, lambda doses: np.array([np.average(self.mean(w, x), weights=years) for w in doses]))

    def mean(self, w: np.ndarray, x: np.ndarray) -> np.ndarray:
        linear = np.dot([1, 0.7, -0.5, 0.8, 0, 1], x) + self.in_outcome(w, x)
        if self.family == "gaussian":
            return self.shape(w) + linear
        return (
            expit(self.shape(w) + 0.5 * linear) if self.family == "binomial" else np.exp(self.shape(w) + 0.3 * linear)
        )


def _flat(w: np.ndarray) -> np.ndarray:
    return 0 * w


def _tangle(w: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Terms that no candidate for the outcome model matches."""
    return x[0] * x[1] * (x[3] > 0) + np.sin(x[0] + x[3]) + 0.3 * np.exp(0.5 * (x[1] - x[2]))


def _cigarettes(w: np.ndarray) -> np.ndarray:
    """Five in six smoke none, and the rest report round numbers."""
    return np.array([0.0, 2, 5, 10, 15, 20, 30, 40])[np.digitize(w, [1.15, 1.25, 1.4, 1.7, 1.9, 2.6, 3])]


# These are for the tests of a curve's shape. At 500 rows least squares finds the faint line four times in five.
FOR_TESTS = {
    "no effect, smokers": World(_flat, recorded=_cigarettes),
    "no effect, rare": World(lambda w: 0 * w - 4.2, family="binomial"),
    "faint line": World(lambda w: 0.105 * w),
    "modified line": World(lambda w: 0.5 * w, lambda w, x: 0.3 * w * x[0]),
    "line of counts": World(lambda w: -0.5 + 0.5 * w, family="poisson"),
    "U shape": World(lambda w: 0.12 * (w + 0.16) ** 2),
}
BENCHMARKS = ("poster", "spread", "wu", "misfit")
WORLDS = {
    "plain": World(),
    "tangled": World(lambda w: np.cos(w / 1.5), lambda w, x: _tangle(w, x) + 0.5 * np.sin(w) * x[1]),
    "wrong GPS": World(in_outcome=lambda w, x: 0.7 * x[1] ** 2, in_dose=lambda x: 0.4 * x[1] ** 2 + 0.4 * x[0] * x[3]),
    "very skewed dose": World(np.log, recorded=lambda w: np.exp(1.2 * w)),
    "skewed dose": World(lambda w: 3 * w / (1 + w), recorded=lambda w: np.exp(0.6 * w)),
    "heaped dose": World(recorded=lambda w: np.round(w).clip(-3, 3)),
    "spike at zero": World(lambda w: np.sqrt(w + 0.5), recorded=lambda w: np.maximum(w + 0.5, 0)),
    "smokers": World(lambda w: -0.5 * (w > 0) - 0.02 * w, recorded=_cigarettes),
    "kink": World(lambda w: 1.5 * np.maximum(w - 0.3, 0)),
    "two kinks": World(lambda w: 1.5 * np.clip(w, -0.8, 0.9)),
    "binary outcome": World(lambda w: -0.5 + 0.3 * w + 0.3 * np.sin(w), family="binomial"),
    "rare outcome": World(lambda w: -4.5 + 0.4 * w, family="binomial"),
    "overdispersed counts": World(lambda w: -0.5 + 0.4 * np.tanh(w), family="poisson"),
    "clusters": World(cluster_size=10, dose_shared=0.3),
    "dose by cluster": World(cluster_size=20, dose_shared=1),
    "clustered counts": World(lambda w: -0.5 + 0.2 * w, family="poisson", cluster_size=10, dose_shared=0.8),
    "sampling weights": World(in_outcome=lambda w, x: 0.3 * w * x[1], sampled=True),
    "no effect": World(_flat),
    "no effect, tangled": World(_flat, _tangle),
    "no effect, binary": World(_flat, family="binomial"),
    "no effect, clusters": World(_flat, cluster_size=20, dose_shared=0.8),
    "no effect, sampled": World(_flat, sampled=True),
    **FOR_TESTS,
}


def simulate(name: str, n: int, seed: int) -> pd.DataFrame:
    """One data set of a scenario in `BENCHMARKS` or `WORLDS`.

    Examples
    --------
    >>> simulate("misfit", 1000, seed=0).shape
    (1000, 8)
    """
    return _draw(name, n, seed).data


def population(name: str) -> Draw:
    """So many rows that their curve is the scenario's."""
    world = WORLDS.get(name)
    return _draw(name, POPULATION * min(world.cluster_size, 5) if world else POPULATION, 0)


@cache
def truth(name: str) -> pd.Series:
    """The true curve, at fifty doses over the central 90% of the population's; or at its heaps."""
    everyone = population(name)
    w = everyone.data["w"]
    low, high = w.quantile([0.05, 0.95])
    doses = np.linspace(low, high, 50) if w.nunique() > 50 else np.unique(w[w.between(low, high)])
    return pd.Series(everyone.curve(doses), index=doses)


def _draw(name: str, n: int, seed: int) -> Draw:
    rng = np.random.default_rng([seed, n, *name.encode()])
    return _benchmark(name, n, rng) if name in BENCHMARKS else WORLDS[name].draw(n, rng)
