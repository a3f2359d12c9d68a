"""Studies of treatments with arms: hard scenarios, scores and designs, matching on covariates, and three arms."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator
from numpy.typing import ArrayLike
from scipy.special import expit, softmax

import gpsvar as gv
from gpsvar.data.errors import check_option, require
from gpsvar.studies.runner import (
    POPULATION,
    Analysis,
    Row,
    Scenario,
    answer,
    covariate_frame,
    evaluate,
    main_effects,
    stream,
)

# effect-accuracy: binary treatments, each hard for a default analysis in its own way.
#
# A process draws `n` rows of covariates x1…, a treatment `a` and an outcome `y`. For the truth, it adds each row's
# expected outcome without and with treatment, `mean0` and `mean1`; and its expected person-time, `years0` and `years1`.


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
class Process:
    """A process, its number of rows, and its ATE if that is known in closed form.

    The columns `site`, `weight` and `years`, where it has them, are clusters, sampling weights and person-time.
    """

    draw: Callable[[Generator, int], pd.DataFrame]
    n: int
    ate: float | None = None


PROCESSES = {
    "linear": Process(_linear, 1000, 1),
    "small": Process(_linear, 100, 1),
    "dense": Process(_dense, 1000, 1),
    "kang-schafer": Process(_kang_schafer, 1000, 0),
    "smooth": Process(_smooth, 2000, 1),
    "null": Process(_null, 2000, 0),
    "few treated": Process(partial(_linear, intercept=-2.5), 2000, 1),
    "costs": Process(_costs, 2000, np.exp((0.47 + 1) / 2) * np.expm1(0.2)),
    "rare": Process(_rare, 5000, 0),
    "sites": Process(_sites, 1200, 1),
    "poor overlap": Process(_poor_overlap, 1000, 2),
    "hinges": Process(_hinges, 2000, (np.sqrt(3) - np.sqrt(2)) / np.sqrt(2 * np.pi)),
    "exponential": Process(_exponential, 750),
    "heteroskedastic": Process(_heteroskedastic, 1000, 1),
    "skewed covariates": Process(_skewed, 1500, 1),
    "common events": Process(partial(_bent_risk, intercept=-1), 2000),
    "rare events": Process(partial(_bent_risk, intercept=-4.3), 5000),
    "tangled score": Process(_tangled_score, 2000),
    "few events": Process(_few_events, 1500),
    "20 treated": Process(_small_arm, 500, 1),
    "populations": Process(_populations, 2000),
    "first event": Process(_first_event, 2000),
    "sampling weights": Process(_sampled, 4000, 1),
    "10 clusters": Process(partial(_clusters, sites=partial(_equal, size=80)), 800, 1),
    "unequal clusters": Process(partial(_clusters, sites=_log_normal), 1600, 1),
    "one large cluster": Process(partial(_clusters, sites=_one_large), 1160, 1),
    "clustered events": Process(_clustered_events, 2000),
    "within clusters": Process(_within_clusters, 1200, 1),
}


def simulate(name: str, seed: int) -> pd.DataFrame:
    """One data set of a process in `PROCESSES`.

    Examples
    --------
    >>> int(simulate("20 treated", seed=0)["a"].sum())
    20
    """
    check_option("scenario", name, PROCESSES)
    return PROCESSES[name].draw(stream(seed, name), PROCESSES[name].n)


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
    check_option("scenario", name, PROCESSES)
    check_option("estimand", estimand, ("ATE", "ATT", "ATC"))
    process = PROCESSES[name]
    if estimand == "ATE" and process.ate is not None:
        return float(process.ate)
    return effect_in(process.draw(stream(0, f"population of {name}"), POPULATION), estimand)


class Case(NamedTuple):
    """A key of `PROCESSES`, the argument of ``effect``, and the estimand. ``"y ~ ."`` writes out every covariate."""

    scenario: str
    outcome: str = "y"
    estimand: str = "ATE"


FEW_EVENTS = ("rare", "few events")
SMALL_ARM = ("few treated", "20 treated")
CLUSTERED = ("sites", "10 clusters", "unequal clusters", "one large cluster", "clustered events", "within clusters")
CASES = (
    *(Case(name) for name in PROCESSES),
    *(Case(name, estimand="ATT") for name in ("exponential", "common events", "few events", "20 treated")),
    *(Case(name, outcome) for outcome in ("y ~ .", "y ~ 1") for name in (*FEW_EVENTS, *SMALL_ARM, *CLUSTERED)),
)


def _weighted_effect(case: Case, data: pd.DataFrame) -> Row:
    terms = main_effects(data)
    site, weight, years = (name if name in data else None for name in ("site", "weight", "years"))
    fit = gv.PropensityModel.from_formula(f"a ~ {terms}", data, cluster=site, sampling_weights=weight).fit()
    outcome = case.outcome.replace("~ .", f"~ {terms}")
    return answer(fit.weight(estimand=case.estimand).effect(outcome, person_time=years))


def _hard_scenario(case: Case) -> Scenario:
    true = truth(case.scenario, case.estimand)
    process = PROCESSES[case.scenario]
    return Scenario(
        simulate=lambda rng: process.draw(rng, process.n),
        analyses=Analysis(partial(_weighted_effect, case), true),
        may_refuse=True,
        key=(case.scenario,),
        consecutive_seeds=True,
    )


def effect_accuracy(
    *, reps: int = 400, seed: int = 0, n_jobs: int | None = None, cases: Sequence[Case | str] = CASES
) -> pd.DataFrame:
    """A row for each case, over the data sets with seeds from `seed` to ``seed + reps − 1``.

    The design is weighting by a GLM of main effects. A scenario's name stands for its default case. `refused`
    counts the data sets with no estimate, and the other figures are over the rest.
    """
    chosen = [Case(case) if isinstance(case, str) else case for case in cases]
    table = evaluate({case: _hard_scenario(case) for case in chosen}, Case._fields, reps, seed, n_jobs)
    return table[["bias", "rmse", "std_err", "coverage", "length", "refused"]]


# binary-coverage: each source of scores and each design, with either model right or wrong.

TERMS = "x1 + x2 + x3 + x4 + x5"
LARGE_POPULATION = 2_000_000  # which leaves an error in the truth far below that of any estimate


@dataclass(frozen=True)
class Cohort:
    """A process whose logit and outcome are in the default models, unless they have the term `x1·x2`."""

    product_in_logit: float = 0
    product_in_outcome: float = 0
    intercept: float = -0.5
    cluster_sd: float = 0

    def draw(self, n: int, rng: Generator) -> pd.DataFrame:
        site = np.arange(n) // 20
        shared = self.cluster_sd * rng.standard_normal((3, site[-1] + 1))[:, site]
        x1, x2, x3 = rng.standard_normal((3, n))
        x1 = (x1 + shared[0]) / np.hypot(1, self.cluster_sd)
        x4, x5 = rng.uniform(-1, 1, n), rng.integers(2, size=n)
        logit = self.intercept + 0.5 * x1 - 0.4 * x2 + 0.2 * x3 + 0.5 * x4 + 0.4 * x5 + self.product_in_logit * x1 * x2
        a = rng.random(n) < expit(logit)
        base = x1 + 0.5 * x2 + 0.3 * x3**2 + x4 - x5 + self.product_in_outcome * x1 * x2 + shared[1]
        gain = 1 + 0.5 * x1 + shared[2] / 2
        risks = expit(-1 + 0.5 * base), expit(-0.5 + 0.5 * base)
        columns = {
            "x1": x1,
            "x2": x2,
            "x3": x3,
            "x4": x4,
            "x5": x5,
            "a": a,
            "site": site,
            "sw": np.exp(0.5 * x4 + 0.5 * x5),
        }
        outcomes = {"y": base + a * gain + rng.standard_normal(n), "event": rng.random(n) < np.where(a, *risks[::-1])}
        return pd.DataFrame({**columns, **outcomes, "true y": gain, "true event": risks[1] - risks[0]})


def _glm(data: pd.DataFrame, terms: str = TERMS, **options: Any) -> Any:
    return gv.PropensityModel.from_formula(f"a ~ {terms}", data, **options).fit()


def _learner(data: pd.DataFrame, name: str, **settings: Any) -> Any:
    learner = getattr(require("sklearn.ensemble", extra="ml"), name)(**settings)
    return gv.cross_fit(f"a ~ {TERMS}", data, learner, folds=5).calibrate()


_boosting = partial(_learner, name="HistGradientBoostingClassifier", max_iter=30, max_depth=3)


@dataclass(frozen=True)
class DesignCase:
    """A process, the source of its scores, the method that makes their design, and the argument of ``effect``."""

    cohort: Cohort = Cohort()
    scores: Callable[[pd.DataFrame], Any] = _glm
    design: str = "weight"
    outcome: str = "y"
    weighted: bool = False  # whether the population is that of the sampling weights


DESIGN_CASES = {
    "GLM": DesignCase(),
    "GLM, no outcome model": DesignCase(outcome="y ~ 1"),
    "calibrated boosting": DesignCase(scores=_boosting),
    "calibrated boosting, product in both": DesignCase(Cohort(0.5, 1), _boosting),
    "calibrated boosting, wrong outcome model": DesignCase(Cohort(0.5, 1), _boosting, outcome=f"y ~ {TERMS}"),
    "calibrated forest": DesignCase(
        scores=partial(_learner, name="RandomForestClassifier", n_estimators=15, min_samples_leaf=10)
    ),
    "wrong propensity model": DesignCase(Cohort(product_in_logit=0.5)),
    "wrong outcome model": DesignCase(Cohort(0.5, 1), partial(_glm, terms=f"{TERMS} + x1:x2"), outcome=f"y ~ {TERMS}"),
    "100 clusters": DesignCase(Cohort(cluster_sd=1), partial(_glm, cluster="site")),
    "sampling weights": DesignCase(scores=partial(_glm, sampling_weights="sw"), weighted=True),
    "binary outcome": DesignCase(outcome="event"),
    "10% treated": DesignCase(Cohort(intercept=-2.7)),
    "2% treated": DesignCase(Cohort(intercept=-4.4)),
    "matching": DesignCase(design="match"),
    "matching, no outcome model": DesignCase(design="match", outcome="y ~ 1"),
    "strata": DesignCase(design="stratify"),
}


@cache
def _design_truths(cohort: Cohort, outcome: str, weighted: bool) -> dict[str, float]:
    """The ATE and the ATT."""
    data = cohort.draw(LARGE_POPULATION, stream(0))
    gain = data[f"true {outcome}"]
    weights = data["sw"] if weighted else np.ones(len(data))
    return {"ATE": np.average(gain, weights=weights), "ATT": np.average(gain, weights=weights * data["a"])}


def _design_effect(case: DesignCase, estimand: str, scores: Any) -> Row:
    design = getattr(scores, case.design)(estimand=estimand)
    return answer(design.effect(case.outcome))


def _design_scenario(name: str, n: int) -> Scenario:
    check_option("Each of cases", name, DESIGN_CASES)
    case = DESIGN_CASES[name]
    truths = _design_truths(case.cohort, case.outcome.split()[0], case.weighted)
    return Scenario(
        simulate=partial(case.cohort.draw, n),
        fit=case.scores,
        analyses={
            estimand: Analysis(partial(_design_effect, case, estimand), true) for estimand, true in truths.items()
        },
    )


def binary_coverage(
    *, reps: int = 1000, seed: int = 0, n_jobs: int | None = None, n: int = 2000, cases: list[str] | None = None
) -> pd.DataFrame:
    """For each case and estimand: the bias, the estimates' spread, the mean standard error, and the coverage."""
    scenarios = {name: _design_scenario(name, n) for name in cases or DESIGN_CASES}
    return evaluate(scenarios, ["case", "estimand"], reps, seed, n_jobs)[["bias", "sd", "std_err", "coverage"]]


# matching-coverage: exact and Mahalanobis matching.

SITE_ROWS = 8


def draw_for_matching(n: int, rng: Generator) -> pd.DataFrame:
    """Much of each outcome is explained by what the score does not reflect: x2, the region and curvature."""
    x1, x2 = rng.uniform(-1.7, 1.7, (2, n))
    male, region, site = rng.integers(2, size=n), rng.integers(3, size=n), np.arange(n) // SITE_ROWS
    a = rng.random(n) < expit(-1 + 0.4 * x1 - 0.1 * x2 + 0.3 * male + 0.2 * (region == 1))
    base = 0.5 * x1 + x2 + 0.3 * x2**2 + 0.3 * x1 * x2 - 0.5 * male + region
    gain, risks = 1 + 0.5 * x1 + 0.5 * (region == 2), (expit(base - 2), expit(base - 1.5))
    noise = rng.standard_normal(n) * (1 + 0.5 * a)
    outcomes = {
        "y": base + a * gain + noise,
        "event": rng.random(n) < np.where(a, *risks[::-1]),
        # Its effect is constant, and so the same whoever is left unmatched.
        "local": base + a + noise + 2 * rng.standard_normal(site[-1] + 1)[site],
    }
    truths = {"true y": gain, "true event": risks[1] - risks[0], "true local": 1.0}
    return pd.DataFrame({"x1": x1, "x2": x2, "male": male, "region": region, "site": site, "a": a} | outcomes | truths)


@dataclass(frozen=True)
class MatchingCase:
    """The arguments of ``match``, the outcome, and the arguments of the propensity model."""

    options: dict[str, Any]
    outcome: str = "y"
    model: dict[str, Any] = field(default_factory=dict)


_COVARIATES = {"distance": "mahalanobis", "estimand": "ATT"}
MATCHING_CASES = {
    "exact, ATE": MatchingCase({"exact": "region"}),
    "exact, ATT": MatchingCase({"exact": ["region", "male"], "estimand": "ATT"}),
    "Mahalanobis, ATE": MatchingCase({"distance": "mahalanobis"}),
    "Mahalanobis, ATT": MatchingCase(_COVARIATES),
    "Mahalanobis and exact, ATT, k = 3": MatchingCase({**_COVARIATES, "exact": "region", "k": 3}),
    "Mahalanobis, ATT, no replacement": MatchingCase({**_COVARIATES, "replace": False}),
    "Mahalanobis, ATT, binary outcome": MatchingCase(_COVARIATES, "event"),
    "exact in sites of 8, ATT": MatchingCase({"exact": "site", "estimand": "ATT", "caliper": 0.5}, "local"),
    "the same, clustered by site": MatchingCase(
        {"exact": "site", "estimand": "ATT", "caliper": 0.5}, "local", {"cluster": "site"}
    ),
}


@cache
def _matching_truth(outcome: str, estimand: str) -> float:
    data = draw_for_matching(LARGE_POPULATION, stream(0))
    return float(np.average(data[f"true {outcome}"], weights=data["a"] if estimand == "ATT" else None))


def _matching_scenario(name: str, n: int) -> Scenario:
    check_option("Each of cases", name, MATCHING_CASES)
    case = MATCHING_CASES[name]
    true = _matching_truth(case.outcome, case.options.get("estimand", "ATE"))

    def match(data: pd.DataFrame) -> Any:
        fit = gv.PropensityModel.from_formula("a ~ x1 + x2 + male + C(region)", data, **case.model).fit()
        return fit.match(**case.options)

    return Scenario(
        simulate=partial(draw_for_matching, n),
        fit=match,
        analyses={
            "y": Analysis(lambda design: answer(design.effect(case.outcome)), true),
            "y ~ 1": Analysis(lambda design: answer(design.effect(f"{case.outcome} ~ 1")), true),
        },
    )


def matching_coverage(
    *, reps: int = 1000, seed: int = 0, n_jobs: int | None = None, n: int = 2000, cases: list[str] | None = None
) -> pd.DataFrame:
    """For each case, with the default outcome model and with none: the bias, spread, mean error and coverage."""
    scenarios = {name: _matching_scenario(name, n) for name in cases or MATCHING_CASES}
    return evaluate(scenarios, ["case", "outcome"], reps, seed, n_jobs)[["bias", "sd", "std_err", "coverage"]]


# arms-coverage: three arms.

LEVELS = ["A", "B", "C"]
PAIRS = [(level, reference) for reference, level in combinations(LEVELS, 2)]
# The scores, the estimand and the outcome. The ATT is among those in B.
THREE_ARM_CASES = (
    ("multinomial logit", "ATE", "y"),
    ("multinomial logit", "ATE", "y ~ 1"),
    ("multinomial logit", "ATT", "y ~ x1 + x2 + x3"),
    ("multinomial logit", "ATO", "y ~ 1"),
    ("multinomial logit", "ATE", "event"),
    ("learner, calibrated", "ATE", "y"),
    ("learner, calibrated", "ATE", "y ~ 1"),
)


def three_covariates(rng: Generator, n: int) -> pd.DataFrame:
    """Two that are normal, and one of two values."""
    return pd.DataFrame({"x1": rng.normal(size=n), "x2": rng.normal(size=n), "x3": rng.integers(2, size=n)})


def _chances_and_means(x: pd.DataFrame) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Each row's chance of each arm, and its mean outcomes in each."""
    x1, x2, x3 = x[["x1", "x2", "x3"]].to_numpy().T[..., None]
    chances = softmax([0, -0.2, -0.6] + x1 * [0, 0.5, -0.3] + x2 * [0, 0.2, 0.5] + x3 * [0, -0.4, 0.3], axis=1)
    base = x1 + 0.5 * x2 + 0.5 * x3 + 0.3 * x1 * x2
    return chances, {"y": base + [0, 1, 0.5] + x1 * [0, 0.5, 0], "event": expit(0.6 * base + [-1.2, -0.7, -1.2])}


@cache
def _true_means(outcome: str, estimand: str) -> pd.Series:
    chances, means = _chances_and_means(three_covariates(stream(0), LARGE_POPULATION))
    target = {"ATE": None, "ATT": chances[:, 1], "ATO": 1 / (1 / chances).sum(axis=1)}[estimand]
    return pd.Series(np.average(means[outcome], axis=0, weights=target), LEVELS)


def _three_arms(rng: Generator, true_means: pd.Series, n: int = 1000) -> pd.DataFrame:
    """The outcomes are `y`, an `event`, and `null`, which is `y` less the true mean of the row's arm."""
    data = three_covariates(rng, n)
    chances, means = _chances_and_means(data)
    arm = (rng.random((n, 1)) > chances.cumsum(axis=1)[:, :2]).sum(axis=1)
    y = rng.normal(means["y"][np.arange(n), arm])
    event = rng.random(n) < means["event"][np.arange(n), arm]
    return data.assign(arm=np.take(LEVELS, arm), y=y, event=event, null=y - true_means.to_numpy()[arm])


def _three_arm_scores(data: pd.DataFrame) -> dict[str, Any]:
    formula = "arm ~ x1 + x2 + x3"
    shrunk = require("sklearn.linear_model", extra="ml").LogisticRegression(alpha=100)
    return {
        "multinomial logit": gv.MultinomialModel.from_formula(formula, data).fit(),
        "learner, calibrated": gv.cross_fit(formula, data, shrunk, folds=5).calibrate(),
    }


def _pairwise_differences(source: str, estimand: str, outcome: str) -> Analysis:
    def estimates(scores: dict[str, Any]) -> pd.DataFrame:
        design = scores[source].weight(estimand=estimand, focal="B" if estimand == "ATT" else None)
        effect = design.effect(outcome)
        differences = pd.DataFrame([effect.contrast(*pair) for pair in PAIRS])
        if (estimand, outcome) == ("ATE", "y"):
            differences["rejects"] = float(design.effect("null").test_equal().pvalue < 0.05)
        return differences

    means = _true_means(outcome.split()[0], estimand)
    return Analysis(estimates, [means[level] - means[reference] for level, reference in PAIRS])


def arms_coverage(*, reps: int = 1000, seed: int = 0, n_jobs: int | None = None) -> pd.DataFrame:
    """A row for each analysis of three arms, averaged over the three pairs.

    `band` is how often the band holds all three differences, and `test_equal` how often that test rejects at 5% once
    the arms' true means are made equal.
    """
    scenario = Scenario(
        simulate=partial(_three_arms, true_means=_true_means("y", "ATE")),
        fit=_three_arm_scores,
        analyses={case: _pairwise_differences(*case) for case in THREE_ARM_CASES},
    )
    table = evaluate(scenario, ["scores", "estimand", "outcome"], reps, seed, n_jobs)
    return table[["bias", "rmse", "std_err", "coverage", "band", "rejects"]].rename(columns={"rejects": "test_equal"})
