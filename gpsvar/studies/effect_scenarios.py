"""Binary treatments with a known effect, each hard for a default analysis in its own way.

A process draws `n` rows of covariates x1…, a treatment `a` and an outcome `y`. For the truth, it adds each row's
expected outcome without and with treatment, `mean0` and `mean1`; and its expected person-time, `years0` and `years1`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pandas as pd
from numpy.random import Generator
from numpy.typing import ArrayLike
from scipy.special import expit

from gpsvar.data.errors import check_option

POPULATION = 1_000_000


def covariate_frame(x: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(x, columns=[f"x{j + 1}" for j in range(x.shape[1])])


def stream(name: str, seed: int) -> Generator:
    """Random numbers that no other scenario or seed shares."""
    return np.random.default_rng([seed, *name.encode()])


def friedman(x: np.ndarray) -> np.ndarray:
    """The surface of Friedman (1991), whose mean on the unit cube is about 14.4."""
    return 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3] + 5 * x[:, 4]


def _frame(x: np.ndarray, a: np.ndarray, y: np.ndarray, mean0: ArrayLike, mean1: ArrayLike) -> pd.DataFrame:
    return covariate_frame(x).assign(a=a.astype(int), y=y.astype(float), mean0=mean0, mean1=mean1)


def _flip(rng: Generator, logit: np.ndarray) -> np.ndarray:
    return rng.random(len(logit)) < expit(logit)


def _choose(rng: Generator, logit: np.ndarray, count: int) -> np.ndarray:
    """Exactly `count` units, with odds nearly proportional to exp(logit)."""
    ticket = logit + rng.logistic(size=len(logit))
    return ticket >= np.sort(ticket)[-count]


def _measured(x: np.ndarray, a: np.ndarray, base: np.ndarray, gain: ArrayLike, noise: np.ndarray) -> pd.DataFrame:
    return _frame(x, a, base + a * gain + noise, base, base + gain)


def _events(rng: Generator, x: np.ndarray, a: np.ndarray, logit: np.ndarray, gain: ArrayLike) -> pd.DataFrame:
    return _frame(x, a, _flip(rng, logit + a * gain), expit(logit), expit(logit + gain))


def _linear(rng: Generator, n: int, intercept: float = -0.3) -> pd.DataFrame:
    x = rng.standard_normal((n, 8))
    a = _flip(rng, x[:, :4] @ [0.5, -0.4, 0.3, 0.3] + intercept)
    return _measured(x, a, x[:, :6] @ [1, -0.5, 0.5, 0.3, 0.5, 0.2], 1 + 0.5 * x[:, 0], rng.standard_normal(n))


def _dense(rng: Generator, n: int) -> pd.DataFrame:
    """Fifty confounders, none strong enough to be selected on its own."""
    x = rng.standard_normal((n, 50))
    a = _flip(rng, 0.12 * x.sum(axis=1))
    return _measured(x, a, 0.06 * x.sum(axis=1), 1, rng.standard_normal(n))


def _kang_schafer(rng: Generator, n: int) -> pd.DataFrame:
    """Only transforms of the confounders are seen, so both models are wrong (Kang and Schafer 2007)."""
    z1, z2, z3, z4 = rng.standard_normal((4, n))
    x = np.c_[np.exp(z1 / 2), z2 / (1 + np.exp(z1)) + 10, (z1 * z3 / 25 + 0.6) ** 3, (z2 + z4 + 20) ** 2]
    a = _flip(rng, -z1 + 0.5 * z2 - 0.25 * z3 - 0.1 * z4)
    return _measured(x, a, 210 + 27.4 * z1 + 13.7 * (z2 + z3 + z4), 0, rng.standard_normal(n))


def _smooth(rng: Generator, n: int) -> pd.DataFrame:
    """Friedman's surface, which also drives the treatment."""
    x = rng.random((n, 10))
    surface = friedman(x)
    return _measured(x, _flip(rng, (surface - 14.4) / 5), surface, 2 * x[:, 0], rng.standard_normal(n))


def _null(rng: Generator, n: int) -> pd.DataFrame:
    """No effect; thresholds and a product confound."""
    x = rng.standard_normal((n, 10))
    steps = (x[:, 0] > 0.8) | ((x[:, 1] < -1) & (x[:, 2] > 0))
    surface = steps + 0.4 * x[:, 3] * x[:, 4] + 0.5 * x[:, 5]
    return _measured(x, _flip(rng, surface - 0.6), 1.5 * surface, 0, rng.standard_normal(n))


def _costs(rng: Generator, n: int) -> pd.DataFrame:
    """A log-normal outcome."""
    x = rng.standard_normal((n, 6))
    a, log = _flip(rng, x[:, :3] @ [0.5, 0.4, -0.3] - 0.3), x[:, :4] @ [0.5, 0.3, -0.3, 0.2]
    return _frame(x, a, np.exp(log + 0.2 * a + rng.standard_normal(n)), np.exp(log + 0.5), np.exp(log + 0.7))


def _rare(rng: Generator, n: int) -> pd.DataFrame:
    """About 25 events for 40 covariates; no effect."""
    x = np.c_[rng.standard_normal((n, 20)), rng.random((n, 20)) < 0.15]
    a = _flip(rng, 0.25 * x[:, :6].sum(axis=1) + 0.5 * x[:, 20:24].sum(axis=1) - 0.8)
    return _events(rng, x, a, 0.3 * x[:, :3].sum(axis=1) + 0.5 * x[:, 20] - 5.5, 0)


def _sites(rng: Generator, n: int) -> pd.DataFrame:
    """Sites of forty rows are treated whole, on four covariates of the site."""
    site, z = np.arange(n) // 40, rng.standard_normal((n // 40, 4))
    a = _flip(rng, z @ [0.4, 0.4, -0.3, 0.2])[site]
    x = np.c_[z[site], rng.standard_normal(n)]
    noise = rng.standard_normal(len(z))[site] + rng.standard_normal(n)
    return _measured(x, a, x @ [1, 0.5, -0.5, 0.5, 1], 1, noise).assign(site=site)


def _poor_overlap(rng: Generator, n: int) -> pd.DataFrame:
    """Both models are linear, and the covariates are correlated (after Lunceford and Davidian 2004)."""
    group = rng.random(n) < 0.2
    normal = (rng.standard_normal((n, 1)) + rng.standard_normal((n, 4))) / np.sqrt(2)
    continuous = (normal + np.where(group, 1, -1)[:, None]) * [1, -1, 1, -1]
    x = np.c_[continuous, group, rng.random(n) < np.where(group, 0.75, 0.25)]
    a = _flip(rng, x @ [0.6, -0.6, 0, 0, 0.6, 0])
    return _measured(x, a, x @ [-1, 1, -1, 1, -1, 1], 2, rng.standard_normal(n))


def _hinges(rng: Generator, n: int) -> pd.DataFrame:
    """Each arm bends along its own sum of covariates (after Nie and Wager 2021, setup D)."""
    x = rng.standard_normal((n, 6))
    a = rng.random(n) < 1 / (1 + np.exp(-x[:, 0]) + np.exp(-x[:, 1]))
    control, treated = np.maximum(x[:, 3:5].sum(axis=1), 0), np.maximum(x[:, :3].sum(axis=1), 0)
    return _measured(x, a, control, treated - control, rng.standard_normal(n))


def _exponential(rng: Generator, n: int) -> pd.DataFrame:
    """The controls' surface is exponential and the treated's linear (after Hill 2011, surface B)."""
    x = np.c_[rng.standard_normal((n, 6)), rng.random((n, 9)) < 0.3]
    a = _flip(rng, x[:, [0, 1, 3, 6, 7]] @ [0.5, 0.3, -0.3, 0.6, -0.5] - 1.4)
    index = x[:, [0, 1, 2, 4, 6, 8, 9]] @ [0.4, 0.3, 0.1, 0.2, 0.4, 0.2, 0.1]
    control = np.exp(index + 0.85)
    return _measured(x, a, control, index + 7 - control, rng.standard_normal(n))


def _heteroskedastic(rng: Generator, n: int) -> pd.DataFrame:
    """The noise is largest where the weights are, twice as large in the treated, and has heavy tails."""
    x = rng.standard_normal((n, 6))
    a = _flip(rng, x[:, :3] @ [0.7, -0.4, 0.3] - 0.5)
    noise = 0.5 * (1 + a) * np.exp(-0.5 * x[:, 0]) * rng.standard_t(5, n)
    return _measured(x, a, x[:, :4] @ [1, 0.5, -0.5, 0.5] + 0.4 * x[:, 1] ** 2, 1 + 0.5 * x[:, 2], noise)


def _skewed(rng: Generator, n: int) -> pd.DataFrame:
    """An income, a count of visits, and earnings with a spike at zero, which act through their logs and roots."""
    income, visits = rng.lognormal(0, 1.2, n), rng.negative_binomial(1, 0.25, n)
    earnings = np.where(rng.random(n) < 0.4, 0, rng.lognormal(0, 1, n))
    x = np.c_[income, visits, earnings, rng.exponential(size=n), rng.standard_normal(n)]
    a = _flip(rng, 0.4 * np.log(income) + 0.3 * np.sqrt(visits) - 0.6 * (earnings == 0) + 0.2 * x[:, 4] - 0.6)
    base = np.log(income) + 0.5 * np.sqrt(visits) + np.log1p(earnings) + 0.3 * x[:, 3]
    return _measured(x, a, base, 1 + 0.25 * np.log(income), rng.standard_normal(n))


def _bent_risk(rng: Generator, n: int, intercept: float) -> pd.DataFrame:
    """A U, a threshold and a product are in both the risk and the chance of treatment."""
    x = np.c_[rng.standard_normal((n, 6)), rng.random((n, 2)) < 0.35]
    bends = 0.4 * (x[:, 0] ** 2 - 1) + 0.8 * (x[:, 1] > 0.7) + 0.7 * x[:, 2] * x[:, 6]
    a = _flip(rng, 0.7 * bends + 0.4 * x[:, 3] - 0.3 * x[:, 4] - 0.6)
    return _events(rng, x, a, intercept + bends + 0.5 * x[:, 3] + 0.4 * x[:, 7], -0.5 + 0.3 * x[:, 3])


def _tangled_score(rng: Generator, n: int) -> pd.DataFrame:
    """The risk is logistic, and the score has squares and products (after Setoguchi and others 2008)."""
    x = rng.standard_normal((n, 10))
    for source, copy, correlation in ((0, 4, 0.2), (1, 5, 0.9), (2, 7, 0.2), (3, 8, 0.9)):
        x[:, copy] = correlation * x[:, source] + np.sqrt(1 - correlation**2) * x[:, copy]
    x[:, [0, 2, 4, 5, 7, 8]] = x[:, [0, 2, 4, 5, 7, 8]] > 0
    x1, x2, x3, x4, x5, x6, x7 = x[:, :7].T
    squares = -0.25 * x2**2 - 0.4 * x4**2 + 0.7 * x7**2
    products = 0.4 * x1 * x3 - 0.175 * x2 * x4 + 0.3 * x3 * x5 - 0.28 * x4 * x6 - 0.4 * x5 * x7
    a = _flip(rng, x[:, :7] @ [0.8, -0.25, 0.6, -0.4, -0.8, -0.5, 0.7] + squares + products)
    return _events(rng, x, a, x @ [0.3, -0.36, -0.73, -0.2, 0, 0, 0, 0.71, -0.19, 0.26] - 2, -0.4)


def _few_events(rng: Generator, n: int) -> pd.DataFrame:
    """A tenth are treated. At 1,500 rows they have about four events, and now and then none."""
    x = np.c_[rng.standard_normal((n, 4)), rng.random((n, 2)) < 0.3]
    a = _flip(rng, x @ [0.5, -0.3, 0, 0, 0.5, 0] - 2.5)
    return _events(rng, x, a, x @ [0.5, 0, 0.4, 0, 0.5, 0.3] - 3.9, -0.4)


def _small_arm(rng: Generator, n: int) -> pd.DataFrame:
    """Exactly one row in 25 is treated."""
    x = rng.standard_normal((n, 5))
    a = _choose(rng, x[:, :3] @ [0.5, -0.3, 0.3], n // 25)
    return _measured(x, a, x[:, :4] @ [1, 0.5, -0.5, 0.3], 1 + 0.5 * x[:, 0], rng.standard_normal(n))


def _populations(rng: Generator, n: int) -> pd.DataFrame:
    """Overdispersed deaths in areas of very unequal size. The log of the size is a covariate."""
    x = rng.standard_normal((n, 5))
    years = np.exp(7 + 1.5 * x[:, 0])
    a = _flip(rng, x[:, :3] @ [0.3, 0.5, -0.4] - 0.3)
    mean0 = years * np.exp(x[:, :4] @ [-0.05, 0.25, -0.15, 0.1] + 0.08 * x[:, 1] * x[:, 2]) / 100
    mean1 = mean0 * np.exp(0.15 + 0.05 * x[:, 1])
    y = rng.poisson(np.where(a, mean1, mean0) * rng.gamma(25, 1 / 25, n))
    return _frame(x, a, y, mean0, mean1).assign(years=years, years0=years, years1=years)


def _first_event(rng: Generator, n: int) -> pd.DataFrame:
    """Follow-up ends at the first event or after five years, so the treatment changes the person-time too."""
    x = rng.standard_normal((n, 5))
    a = _flip(rng, x[:, :3] @ [0.5, -0.4, 0.3] - 0.2)
    hazards = np.outer([0.2, 0.1], np.exp(x[:, :4] @ [0.8, 0.4, -0.3, 0.3]))
    time, risks = rng.exponential(size=n) / np.where(a, hazards[1], hazards[0]), -np.expm1(-5 * hazards)
    years0, years1 = risks / hazards
    return _frame(x, a, time < 5, risks[0], risks[1]).assign(years=np.minimum(time, 5), years0=years0, years1=years1)


def _sampled(rng: Generator, n: int) -> pd.DataFrame:
    """About 40% of `n` rows are kept, by a covariate and by a modifier of the effect that is not recorded."""
    x, hidden = rng.standard_normal((n, 5)), rng.standard_normal(n)
    a = _flip(rng, x[:, :3] @ [0.5, -0.4, 0.3] - 0.3)
    base = x[:, :4] @ [1, 0.5, -0.5, 0.3] + 0.4 * x[:, 0] * x[:, 1] + 0.5 * hidden
    data = _measured(x, a, base, 1 + 0.5 * x[:, 0] + 0.5 * hidden, rng.standard_normal(n))
    chance = 0.05 + 0.9 * expit(0.8 * x[:, 0] + 0.8 * hidden - 0.6)
    return data.assign(weight=1 / chance)[rng.random(n) < chance]


def _equal(rng: Generator, n: int, size: int) -> np.ndarray:
    return np.arange(n) // size


def _log_normal(rng: Generator, n: int) -> np.ndarray:
    """Forty clusters of at least two rows."""
    shares = rng.lognormal(0, 1, 40)
    return np.repeat(np.arange(40), 2 + rng.multinomial(n - 80, shares / shares.sum()))


def _one_large(rng: Generator, n: int) -> np.ndarray:
    """Thirty clusters, of which the first has half the rows."""
    return np.r_[np.zeros(n // 2, int), 1 + np.arange(n - n // 2) % 29]


def _by_cluster(rng: Generator, site: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Covariates, of which x1 is the cluster's; a treatment for half the clusters; and each cluster's own noise."""
    z, shared = rng.standard_normal((2, site.max() + 1))
    x = np.c_[z[site], rng.standard_normal((len(site), 3))]
    return x, _choose(rng, 0.5 * z, len(z) // 2)[site], 0.5 * shared[site]


def _clusters(rng: Generator, n: int, sites: Callable[[Generator, int], np.ndarray]) -> pd.DataFrame:
    """Clusters are treated whole, and share a fifth of the noise's variance."""
    site = sites(rng, n)
    x, a, shared = _by_cluster(rng, site)
    noise = shared + rng.standard_normal(n)
    return _measured(x, a, x @ [0.7, 1, -0.5, 0.3], 1 + 0.3 * x[:, 1], noise).assign(site=site)


def _clustered_events(rng: Generator, n: int) -> pd.DataFrame:
    """Clusters of fifty are treated whole, and each has its own level of risk."""
    site = _equal(rng, n, 50)
    x, a, shared = _by_cluster(rng, site)
    return _events(rng, x, a, x @ [0.4, 0.6, -0.4, 0] + shared - 1.8, -0.5).assign(site=site)


def _within_clusters(rng: Generator, n: int) -> pd.DataFrame:
    """Rows are treated one by one, in clusters of sixty that differ in their level and in their effect."""
    site = _equal(rng, n, 60)
    z, level, gain = rng.standard_normal((3, site.max() + 1))[:, site]
    x = np.c_[z, rng.standard_normal((n, 3))]
    a = _flip(rng, x @ [0.4, 0.5, -0.3, 0] - 0.3)
    base = x @ [0.7, 1, -0.5, 0.3] + 0.7 * level
    return _measured(x, a, base, 1 + 0.4 * gain, rng.standard_normal(n)).assign(site=site)


@dataclass(frozen=True)
class Scenario:
    """A process, its number of rows, and its ATE if that is known in closed form.

    The columns `site`, `weight` and `years`, where it has them, are clusters, sampling weights and person-time.
    """

    draw: Callable[[Generator, int], pd.DataFrame]
    n: int
    ate: float | None = None


SCENARIOS = {
    "linear": Scenario(_linear, 1000, 1),
    "small": Scenario(_linear, 100, 1),
    "dense": Scenario(_dense, 1000, 1),
    "kang-schafer": Scenario(_kang_schafer, 1000, 0),
    "smooth": Scenario(_smooth, 2000, 1),
    "null": Scenario(_null, 2000, 0),
    "few treated": Scenario(partial(_linear, intercept=-2.5), 2000, 1),
    "costs": Scenario(_costs, 2000, np.exp((0.47 + 1) / 2) * np.expm1(0.2)),
    "rare": Scenario(_rare, 5000, 0),
    "sites": Scenario(_sites, 1200, 1),
    "poor overlap": Scenario(_poor_overlap, 1000, 2),
    "hinges": Scenario(_hinges, 2000, (np.sqrt(3) - np.sqrt(2)) / np.sqrt(2 * np.pi)),
    "exponential": Scenario(_exponential, 750),
    "heteroskedastic": Scenario(_heteroskedastic, 1000, 1),
    "skewed covariates": Scenario(_skewed, 1500, 1),
    "common events": Scenario(partial(_bent_risk, intercept=-1), 2000),
    "rare events": Scenario(partial(_bent_risk, intercept=-4.3), 5000),
    "tangled score": Scenario(_tangled_score, 2000),
    "few events": Scenario(_few_events, 1500),
    "20 treated": Scenario(_small_arm, 500, 1),
    "populations": Scenario(_populations, 2000),
    "first event": Scenario(_first_event, 2000),
    "sampling weights": Scenario(_sampled, 4000, 1),
    "10 clusters": Scenario(partial(_clusters, sites=partial(_equal, size=80)), 800, 1),
    "unequal clusters": Scenario(partial(_clusters, sites=_log_normal), 1600, 1),
    "one large cluster": Scenario(partial(_clusters, sites=_one_large), 1160, 1),
    "clustered events": Scenario(_clustered_events, 2000),
    "within clusters": Scenario(_within_clusters, 1200, 1),
}


def simulate(name: str, seed: int) -> pd.DataFrame:
    """One data set of a scenario in `SCENARIOS`.

    Examples
    --------
    >>> int(simulate("20 treated", seed=0)["a"].sum())
    20
    """
    check_option("scenario", name, SCENARIOS)
    return SCENARIOS[name].draw(stream(name, seed), SCENARIOS[name].n)


def effect_in(data: pd.DataFrame, estimand: str) -> float:
    """The true difference in these rows: of mean outcomes, or of mean events over mean person-time."""
    target = {"ATE": np.ones(len(data)), "ATT": data["a"], "ATC": 1 - data["a"]}[estimand]
    weights = target * data.get("weight", 1)
    control, treated = (
        (weights * data[f"mean{arm}"]).sum() / (weights * data.get(f"years{arm}", 1)).sum() for arm in (0, 1)
    )
    return float(treated - control)


@cache
def truth(name: str, estimand: str = "ATE") -> float:
    """The population's effect: in closed form, or else from a million rows."""
    check_option("scenario", name, SCENARIOS)
    check_option("estimand", estimand, ("ATE", "ATT", "ATC"))
    scenario = SCENARIOS[name]
    if estimand == "ATE" and scenario.ate is not None:
        return float(scenario.ate)
    return effect_in(scenario.draw(stream(f"population of {name}", 0), POPULATION), estimand)
