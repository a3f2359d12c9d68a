"""Doses whose effects vary between rows, with the true trends and policies."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
from scipy.special import expit

from gpsvar.numerics.arrays import FloatArray

POPULATION = 400_000
type Surface = Callable[[FloatArray, FloatArray], FloatArray]  # of the dose less 10, and the covariates in rows


def _varying(t: FloatArray, x: FloatArray) -> FloatArray:
    return t * (0.5 + 0.3 * x[0]) + 0.04 * t**2 + x[0] + x[1] + 0.5 * x[1] * x[2]


def _linear(t: FloatArray, x: FloatArray) -> FloatArray:
    return 0.5 * t + x[0] + x[1] + x[1] ** 2


def _jumps_at_the_top(t: FloatArray, x: FloatArray) -> FloatArray:
    return _varying(t, x) + (t == 2)


@dataclass(frozen=True)
class Scenario:
    """The dose has the mean 10 + x0 + x1/2 + `bend`·x1², and the standard deviation 1.5·exp(`spread`·x0)."""

    surface: Surface = _varying
    spread: float = 0.3
    bend: float = 0
    family: str = "gaussian"
    sites: int = 0  # clusters, which share half of the dose's variance and a fifth of the outcome's
    skew: float = 0  # of the dose's errors, which then follow a gamma distribution
    recorded: Callable[[FloatArray], FloatArray] | None = None  # what rounds or caps the dose
    logit: float = -1.5  # of a typical risk

    def draw(self, rng: np.random.Generator, n: int, sites: int) -> tuple[FloatArray, FloatArray, FloatArray]:
        """The covariates, the mean doses and the doses."""
        x, noise = rng.standard_normal((4, n)), rng.standard_normal(n)
        if self.skew:
            noise = rng.gamma(4 / self.skew**2, self.skew / 2, n) - 2 / self.skew
        if sites:
            noise = (noise + rng.standard_normal(sites)[np.arange(n) % sites]) / np.sqrt(2)
        mean = 10 + x[0] + x[1] / 2 + self.bend * x[1] ** 2
        dose = mean + 1.5 * np.exp(self.spread * x[0]) * noise
        return x, mean, dose if self.recorded is None else self.recorded(dose)

    def mean(self, dose: FloatArray, x: FloatArray) -> FloatArray:
        value = self.surface(dose - 10, x)
        if self.family == "gaussian":
            return value
        return expit(value / 3 + self.logit if self.family == "binomial" else value / 4 - 4)

    def simulate(self, n: int, seed: int) -> pd.DataFrame:
        rng = np.random.default_rng(seed)
        x, _, dose = self.draw(rng, n, self.sites)
        data, mean = pd.DataFrame(x.T).add_prefix("x").assign(dose=dose), self.mean(dose, x)
        if self.family == "binomial":
            return data.assign(y=rng.random(n) < mean)
        if self.family == "poisson":
            years = rng.lognormal(5, 0.5, n)
            return data.assign(years=years, y=rng.poisson(years * mean * rng.gamma(10, 0.1, n)))
        if self.sites:
            data["site"] = np.arange(n) % self.sites
            mean = mean + rng.standard_normal(self.sites)[data["site"]] / 2
        return data.assign(y=mean + rng.standard_normal(n))

    def trend(self) -> float:
        x, mean, dose = _population(self)
        if self.recorded is not None:  # its mean is bent, and the trend takes the nearest line
            columns = np.vstack([np.ones(len(dose)), x]).T
            mean = columns @ np.linalg.lstsq(columns, dose)[0]
        return float((dose - mean) @ (self.mean(dose, x) - self.mean(mean, x)) / np.sum((dose - mean) ** 2))

    def change(self, policy: Callable[[FloatArray], FloatArray], n: int) -> float:
        """The change in the mean, under a policy that stops at the usual extremes of n doses."""
        x, _, dose = _population(self)
        low, high = np.quantile(dose, [1 / n, 1 - 1 / n])
        new = policy(dose).clip(np.minimum(dose, low), np.maximum(dose, high))
        return float(np.mean(self.mean(new, x) - self.mean(dose, x)))


@cache
def _population(scenario: Scenario) -> tuple[FloatArray, FloatArray, FloatArray]:
    return scenario.draw(np.random.default_rng(12345), POPULATION, 0)


SCENARIOS = {
    "varying effects": Scenario(),
    "50 clusters": Scenario(sites=50),
    "skewed dose": Scenario(skew=1),
    "risks": Scenario(family="binomial"),
    "rates": Scenario(family="poisson"),
    "bent dose": Scenario(_linear, bend=0.5),
    "15 events": Scenario(_linear, spread=0, family="binomial", skew=2, logit=-4.9),
    "short scale": Scenario(recorded=lambda dose: dose.round().clip(8, 12)),
    "top heap": Scenario(_jumps_at_the_top, recorded=lambda dose: dose.clip(max=12)),
}
