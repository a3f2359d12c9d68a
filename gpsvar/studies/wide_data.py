"""The default analyses on wide data: a factor of many sites, or hundreds of rare flags.

Sites confound as in Li, Zaslavsky and Landrum (2013). Flags have coefficients that are all alike, or that fall off as a
power of their rank, as in Belloni, Chernozhukov and Hansen (2014). Unless a case is clustered, its sites or flags and
their effects are the same in every replicate, and the truth is the effect among the people whom those sites serve. If
it is, the sites are drawn anew, and the truth is the effect over all sites.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy import linalg, sparse
from scipy.special import expit

import gpsvar as gv
from gpsvar.data.errors import check_option
from gpsvar.studies.runner import ANSWER, Analysis, Row, Scenario, answer, evaluate

DOSES = np.array([-1.0, 0.0, 1.0])
BEND = -0.1  # the coefficient of the dose's square
POPULATION = 100  # data sets, over which a truth is averaged


@dataclass(frozen=True)
class Sparse:
    """Some rows' sparse columns, and what they add to the treatment's logit, the outcome and the treatment's effect."""

    columns: dict[str, Any]
    treatment: Any
    outcome: Any
    effect: Any = 0.0
    spread: Any = 1.0  # of the dose


def _sites(
    world: Generator,
    rng: Generator,
    count: int = 200,
    size: int = 20,
    skew: float = 0,
    tails: float = 1000,
    strength: float = 1,
    varying: float = 0,
    by_rate: bool = True,
) -> Sparse:
    """`skew` is the sd of a site's log size, and `tails` the degrees of freedom of its effects.

    Where the treatment's effect is `varying`, the dose's spread goes with the site's rate, or else with that effect.
    """
    rate, level, gain = world.standard_t(tails, (3, count)) * np.sqrt(1 - 2 / tails) * strength
    sizes = np.exp(skew * world.standard_normal(count))
    site = rng.choice(count, count * size, p=sizes / sizes.sum())
    spread = np.exp(0.5 * varying * np.tanh(rate if by_rate else gain))
    level, gain = 0.6 * rate + 0.8 * level, varying * (0.6 * rate + 0.8 * gain)
    return Sparse({"site": pd.Categorical(site)}, 0.7 * rate[site], level[site], gain[site], spread[site])


def _flags(
    world: Generator,
    rng: Generator,
    count: int = 300,
    decay: float = 0,
    strength: float = 1,
    growth: float = 0,
    varying: float = 0,
) -> Sparse:
    """Flags are set in 0.5% to 5% of 4,000 rows, together in the frail. The j-th counts as j to the power −`decay`."""
    shares = np.exp(world.uniform(np.log(0.005), np.log(0.05), count))
    flags = rng.random((4000, count)) < shares * rng.gamma(3, 1 / 3, (4000, 1))
    sizes = np.arange(1.0, count + 1) ** -decay
    coef = strength * sizes / np.sqrt(shares @ sizes**2 + (shares @ sizes) ** 2 / 3)
    treatment, outcome = ((flags - shares) @ (coef * world.normal(1, 0.5, count)) for _ in range(2))
    burden = growth * (flags.sum(axis=1) / shares.sum() - 1)
    columns = {f"flag{j}": flag for j, flag in enumerate(flags.T.astype(np.int8))}
    return Sparse(columns, 0.5 * treatment, outcome + 0.5 * burden**2, burden + varying * outcome)


CASES: dict[str, Callable[[Generator, Generator], Sparse]] = {
    "sites of 5": partial(_sites, count=600, size=5),
    "sites of 20": _sites,
    "sites of 100": partial(_sites, count=110, size=100),
    "uneven sites": partial(_sites, skew=1.2, tails=3),
    "varying effects": partial(_sites, varying=0.7),
    "varying spread": partial(_sites, varying=0.7, by_rate=False),
    "sites of 20, clustered": _sites,
    "varying effects, clustered": partial(_sites, varying=0.7),
    "idle sites": partial(_sites, strength=0),
    "a few strong flags": partial(_flags, decay=1),
    "strong flags vary the effect": partial(_flags, decay=1, varying=0.7),
    "many weak flags": _flags,
    "effect grows with flags": partial(_flags, growth=1),
    "idle flags": partial(_flags, strength=0),
}
OVERLAP_ONLY = ("sites of 5", "uneven sites")  # too many sites lack an arm for the ATE, so these get the ATO


def _draw(case: str, rng: Generator) -> tuple[dict[str, Any], pd.DataFrame]:
    """The covariates, and each row's true chance of treatment, mean outcomes and so on."""
    own = CASES[case](rng if "clustered" in case else np.random.default_rng(0), rng)
    x1, x2 = rng.standard_normal(n := len(own.outcome)), rng.integers(2, size=n)
    index, base, gain = 0.5 * x1 + 0.4 * (x2 - 0.5) + own.treatment, x1 + x2 / 2 + own.outcome, 1 + own.effect
    true = {
        "chance": expit(index - 0.5),
        "dose": index / 2,
        "spread": own.spread,
        "base": base,
        "gain": gain,
        "risk0": expit(base / 2 - 3.6),
        "risk1": expit((base + gain) / 2 - 3.6),
    }
    return {"x1": x1, "x2": x2, **own.columns}, pd.DataFrame(true)


def simulate(case: str, rng: Generator) -> pd.DataFrame:
    """Covariates; then `treated`, with its outcomes `y` and the rare `event`; and a `dose`, with its `response`."""
    covariates, true = _draw(case, rng)
    treated, dose = rng.random(len(true)) < true["chance"], rng.normal(true["dose"], true["spread"])
    drawn = {
        "treated": treated,
        "y": rng.normal(true["base"] + true["gain"] * treated),
        "event": rng.random(len(true)) < np.where(treated, true["risk1"], true["risk0"]),
        "dose": dose,
        "response": rng.normal(true["base"] + true["gain"] * dose / 2 + BEND * dose**2),
    }
    return pd.DataFrame(covariates | drawn)


@cache
def truths(case: str) -> dict[str, Any]:
    """The true value for each analysis. A trend counts each row by the variance of its dose."""
    rng = np.random.default_rng(1)
    true = pd.concat([_draw(case, rng)[1] for _ in range(POPULATION * (10 if "clustered" in case else 1))])
    target = true["chance"] * (1 - true["chance"]) if case in OVERLAP_ONLY else None
    return {
        "y": np.average(true["gain"], weights=target),
        "event": np.average(true["risk1"] - true["risk0"], weights=target),
        "trend": np.average(true["gain"] / 2 + 2 * BEND * true["dose"], weights=true["spread"] ** 2),
        "curve": true["base"].mean() + true["gain"].mean() * DOSES / 2 + BEND * DOSES**2,
    }


def fixed_effects(data: pd.DataFrame, clustered: bool) -> dict[str, Row]:
    """Least squares with a coefficient for each site or flag, and HC1 or clustered errors."""
    x = sparse.csr_array(pd.get_dummies(data.loc[:, :"treated"].assign(treated=1), drop_first=True).to_numpy(float))
    values, (n, p) = data.loc[:, "treated":].astype(float), x.shape
    left = values - x @ linalg.solve((x.T @ x).toarray() + 1e-8 * np.eye(p), x.T @ values.to_numpy(), assume_a="pos")

    def slope(y: pd.Series, t: pd.Series) -> Row:
        estimate = t @ y / (t @ t)
        influence = t * (y - estimate * t) / (t @ t)
        influence = influence.groupby(data["site"].to_numpy()).sum() if clustered else influence * np.sqrt(n / (n - p))
        error = np.linalg.norm(influence)
        return dict(zip(ANSWER, (estimate, error, estimate - 1.96 * error, estimate + 1.96 * error), strict=True))

    pairs = {"y": ("y", "treated"), "event": ("event", "treated"), "trend": ("response", "dose")}
    return {analysis: slope(left[y], left[t]) for analysis, (y, t) in pairs.items()}


class Fits(NamedTuple):
    """The designs are made when first called for, so that one's refusal leaves the other analyses their answers."""

    arms: Callable[[], Any]
    doses: Callable[[], Any]
    fixed_effects: dict[str, Row]


def _fits(case: str, data: pd.DataFrame) -> Fits:
    terms = " + ".join(data.loc[:, :"treated"].columns[:-1])
    cluster = "site" if "clustered" in case else None
    scores = gv.PropensityModel.from_formula(f"treated ~ {terms}", data, cluster=cluster).fit()
    gps = gv.GPSModel.from_formula(f"dose ~ {terms}", data, cluster=cluster).fit()
    arms = partial(scores.weight, estimand="ATO" if case in OVERLAP_ONLY else "ATE")
    return Fits(cache(arms), cache(gps.weight), fixed_effects(data, cluster is not None))


# By the name of the truth, and the method.
ANALYSES: dict[tuple[str, str], Callable[[Fits], Any]] = {
    ("y", "default"): lambda fits: answer(fits.arms().effect("y")),
    ("event", "default"): lambda fits: answer(fits.arms().effect("event")),
    ("trend", "default"): lambda fits: answer(fits.doses().trend("response")),
    ("curve", "default"): lambda fits: fits.doses().dose_response("response", doses=DOSES).summary_frame(),
    ("y", "fixed effects"): lambda fits: fits.fixed_effects["y"],
    ("event", "fixed effects"): lambda fits: fits.fixed_effects["event"],
    ("trend", "fixed effects"): lambda fits: fits.fixed_effects["trend"],
}


def _scenario(case: str) -> Scenario:
    check_option("cases", case, CASES)
    true = truths(case)
    return Scenario(
        simulate=partial(simulate, case),
        fit=partial(_fits, case),
        analyses={(name, method): Analysis(estimates, true[name]) for (name, method), estimates in ANALYSES.items()},
        may_refuse=True,
    )


def wide_data(
    *, reps: int = 1000, seed: int = 0, n_jobs: int | None = None, cases: Sequence[str] = tuple(CASES)
) -> pd.DataFrame:
    """A row for each case, analysis and method. The curve's figures are over three doses."""
    table = evaluate({case: _scenario(case) for case in cases}, ["case", "analysis", "method"], reps, seed, n_jobs)
    return table.drop(columns=["band", "rejects"])
