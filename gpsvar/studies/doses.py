"""Studies of the dose-response curve: its error and coverage, its tests and slopes, and its contrasts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import statsmodels.api as sm
from numpy.random import Generator
from scipy.special import expit

import gpsvar as gv
from gpsvar.data.errors import check_option
from gpsvar.studies.arms import friedman
from gpsvar.studies.poster import DOSE_SLOPES, NAMES, OUTCOME_SLOPES, covariates, simulate_poster, true_curve
from gpsvar.studies.runner import (
    POPULATION,
    Analysis,
    Scenario,
    average,
    covariate_frame,
    evaluate,
    main_effects,
    run,
    stream,
)

# Processes with a known curve.

type Function = Callable[[np.ndarray], np.ndarray]
TERMS = " + ".join(NAMES)
CURVE_POPULATION = 200_000  # rows, over which the truth is averaged at each dose


@dataclass(frozen=True)
class Draw:
    """A data set, with the covariates x1 to x6, a dose `w` and an outcome `y`; and the curve that it stands for."""

    data: pd.DataFrame
    curve: Function


def _wave(w: np.ndarray) -> np.ndarray:
    return 15 + 0.3 * w + 2 * np.sin(w / 2.5)


def _cubic(w: np.ndarray) -> np.ndarray:
    return -(1 + (w - 20) * (0.2 - 0.0169 * (w - 20) ** 2))


def _benchmark(name: str, n: int, rng: Generator) -> Draw:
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
class Process:
    """A plain process, and the ways in which a scenario departs from it. `x` has a row for each covariate."""

    shape: Function = lambda w: np.sin(w) + 0.3 * w
    in_outcome: Callable[[np.ndarray, np.ndarray], np.ndarray | float] = lambda w, x: 0
    in_dose: Callable[[np.ndarray], np.ndarray | float] = lambda x: 0
    recorded: Function = lambda w: w  # from a normal variable to the dose
    family: str = "gaussian"
    cluster_size: int = 1
    dose_shared: float = 0  # how much of the variance of the dose's error a cluster shares; at 1, the dose itself
    sampled: bool = False  # whether rows are kept with a chance that depends on the dose and the outcome

    def draw(self, n: int, rng: Generator) -> Draw:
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
    "no effect, smokers": Process(_flat, recorded=_cigarettes),
    "no effect, rare": Process(lambda w: 0 * w - 4.2, family="binomial"),
    "faint line": Process(lambda w: 0.105 * w),
    "modified line": Process(lambda w: 0.5 * w, lambda w, x: 0.3 * w * x[0]),
    "line of counts": Process(lambda w: -0.5 + 0.5 * w, family="poisson"),
    "U shape": Process(lambda w: 0.12 * (w + 0.16) ** 2),
}
BENCHMARKS = ("poster", "spread", "wu", "misfit")
PROCESSES = {
    "plain": Process(),
    "tangled": Process(lambda w: np.cos(w / 1.5), lambda w, x: _tangle(w, x) + 0.5 * np.sin(w) * x[1]),
    "wrong GPS": Process(
        in_outcome=lambda w, x: 0.7 * x[1] ** 2, in_dose=lambda x: 0.4 * x[1] ** 2 + 0.4 * x[0] * x[3]
    ),
    "very skewed dose": Process(np.log, recorded=lambda w: np.exp(1.2 * w)),
    "skewed dose": Process(lambda w: 3 * w / (1 + w), recorded=lambda w: np.exp(0.6 * w)),
    "heaped dose": Process(recorded=lambda w: np.round(w).clip(-3, 3)),
    "spike at zero": Process(lambda w: np.sqrt(w + 0.5), recorded=lambda w: np.maximum(w + 0.5, 0)),
    "smokers": Process(lambda w: -0.5 * (w > 0) - 0.02 * w, recorded=_cigarettes),
    "kink": Process(lambda w: 1.5 * np.maximum(w - 0.3, 0)),
    "two kinks": Process(lambda w: 1.5 * np.clip(w, -0.8, 0.9)),
    "binary outcome": Process(lambda w: -0.5 + 0.3 * w + 0.3 * np.sin(w), family="binomial"),
    "rare outcome": Process(lambda w: -4.5 + 0.4 * w, family="binomial"),
    "overdispersed counts": Process(lambda w: -0.5 + 0.4 * np.tanh(w), family="poisson"),
    "clusters": Process(cluster_size=10, dose_shared=0.3),
    "dose by cluster": Process(cluster_size=20, dose_shared=1),
    "clustered counts": Process(lambda w: -0.5 + 0.2 * w, family="poisson", cluster_size=10, dose_shared=0.8),
    "sampling weights": Process(in_outcome=lambda w, x: 0.3 * w * x[1], sampled=True),
    "no effect": Process(_flat),
    "no effect, tangled": Process(_flat, _tangle),
    "no effect, binary": Process(_flat, family="binomial"),
    "no effect, clusters": Process(_flat, cluster_size=20, dose_shared=0.8),
    "no effect, sampled": Process(_flat, sampled=True),
    **FOR_TESTS,
}


def simulate(name: str, n: int, seed: int) -> pd.DataFrame:
    """One data set of a scenario in `BENCHMARKS` or `PROCESSES`.

    Examples
    --------
    >>> simulate("misfit", 1000, seed=0).shape
    (1000, 8)
    """
    return _draw(name, n, stream(seed, n, name)).data


def population(name: str) -> Draw:
    """So many rows that their curve is the scenario's."""
    process = PROCESSES.get(name)
    n = CURVE_POPULATION * min(process.cluster_size, 5) if process else CURVE_POPULATION
    return _draw(name, n, stream(0, n, name))


@cache
def truth(name: str) -> pd.Series:
    """The true curve, at fifty doses over the central 90% of the population's; or at its heaps."""
    everyone = population(name)
    w = everyone.data["w"]
    low, high = w.quantile([0.05, 0.95])
    doses = np.linspace(low, high, 50) if w.nunique() > 50 else np.unique(w[w.between(low, high)])
    return pd.Series(everyone.curve(doses), index=doses)


def _draw(name: str, n: int, rng: Generator) -> Draw:
    check_option("scenario", name, [*BENCHMARKS, *PROCESSES])
    return _benchmark(name, n, rng) if name in BENCHMARKS else PROCESSES[name].draw(n, rng)


# accuracy: how close the curve comes to the truth, and how often its intervals and band hold.


class Case(NamedTuple):
    """A scenario at one size, and a key of `ANALYSES`."""

    scenario: str
    n: int
    analysis: str = "default"


# The design and the outcome.
ANALYSES = {
    "default": ("weight", "y"),
    "matching": ("match", "y"),
    "linear terms only": ("weight", f"y ~ {TERMS}"),
    "x2 left out": ("weight", "y ~ x1 + x3 + x4 + x5 + x6"),
    "no outcome model": ("weight", "y ~ 1"),
}

BENCHMARK_CASES = (Case("poster", 200), *(Case(name, 1000) for name in ("poster", "spread", "wu", "misfit")))
SIZES = {
    "plain": (100, 1000, 10_000),
    "kink": (1000, 5000),
    "two kinks": (5000,),
    "rare outcome": (2000,),
    "dose by cluster": (400, 2000),
    "clustered counts": (2000,),
    "sampling weights": (2000,),
    "no effect": (200, 1000),
    "no effect, sampled": (2000,),
}
CASES = (
    *BENCHMARK_CASES,
    Case("misfit", 5000),
    *(Case(name, n) for name in PROCESSES if name not in FOR_TESTS for n in SIZES.get(name, (1000,))),
    *(Case(name, 1000, "matching") for name in ("misfit", "plain", "binary outcome", "clusters", "no effect")),
    Case("misfit", 1000, "linear terms only"),
    Case("plain", 1000, "x2 left out"),
    *(Case(name, 1000, "no outcome model") for name in ("plain", "binary outcome", "clusters", "no effect")),
    *(Case("smokers", 1000, analysis) for analysis in ("matching", "linear terms only", "no outcome model")),
)


def _fitted_curve(case: Case, doses: pd.Index, data: pd.DataFrame) -> Any:
    """The case's curve, at those of the doses that lie within the data."""
    process = PROCESSES.get(case.scenario, Process())
    design, outcome = ANALYSES[case.analysis]
    fit = gv.GPSModel.from_formula(
        f"w ~ {TERMS}",
        data,
        cluster="site" if process.cluster_size > 1 else None,
        sampling_weights="weight" if process.sampled else None,
    ).fit()
    within = doses[(doses >= data["w"].min()) & (doses <= data["w"].max())]
    years = "years" if process.family == "poisson" else None
    return getattr(fit, design)().dose_response(outcome, doses=within, person_time=years)


def _curve_scenario(case: Case, estimates: Callable[[Any, pd.DataFrame], pd.DataFrame], true: pd.Series) -> Scenario:
    """`estimates` takes the fitted curve and its data set, and gives a row for each dose."""

    def analyse(data: pd.DataFrame) -> pd.DataFrame:
        curve = _fitted_curve(case, true.index, data)
        return estimates(curve, data).set_axis(curve.doses).assign(dose=curve.doses)

    return Scenario(
        simulate=lambda rng: _draw(case.scenario, case.n, rng).data,
        analyses=Analysis(analyse, lambda doses: true.loc[doses]),
        key=(case.n, case.scenario),
        consecutive_seeds=True,
    )


def _curve_accuracy(runs: pd.DataFrame) -> pd.Series:
    """One case's row of `accuracy_study`."""
    overlap = runs["unreachable"] < 0.01
    inside_band = runs["truth"].between(runs["band_lower"], runs["band_upper"])
    by_dose = runs[["error", "square", "covered"]].assign(overlap=overlap).groupby(runs["dose"]).mean()
    return pd.Series(
        {
            "rmse": np.sqrt(by_dose["square"]).mean(),
            "bias": by_dose["error"].abs().mean(),
            "coverage": by_dose["covered"].mean(),
            "lowest": by_dose["covered"].min(),
            "band": inside_band.groupby(runs["rep"]).all().mean(),
            "band_overlap": inside_band[overlap].groupby(runs["rep"]).all().mean(),
            "overlap": by_dose["overlap"].mean(),
        }
    )


def accuracy_study(
    *, reps: int = 500, seed: int = 0, n_jobs: int | None = None, cases: Sequence[Case] = CASES
) -> pd.DataFrame:
    """A row for each case, over the data sets with seeds from `seed` to ``seed + reps − 1``.

    `rmse`, the absolute `bias` and the pointwise `coverage` are averaged over doses, and `lowest` is the coverage
    at the worst dose. `overlap` is the share of doses that under 1% of the population cannot reach. `band` is how
    often the band covers the whole curve, and `band_overlap` how often it covers those doses.
    """
    scenarios = {
        case: _curve_scenario(case, lambda curve, _: curve.summary_frame(), truth(case.scenario)) for case in cases
    }
    runs = run(scenarios, Case._fields, reps, seed, n_jobs)
    return runs.groupby(list(Case._fields), sort=False).apply(_curve_accuracy)


# curve-shape: the size and power of the curve's tests, and the coverage of its slopes.

SHAPE_CASES = (
    Case("no effect", 200),
    *(Case(f"no effect, {kind}", 1000) for kind in ("tangled", "binary", "clusters", "smokers")),
    Case("no effect, rare", 2000),
    Case("no effect", 500, "linear terms only"),
    Case("no effect", 500, "no outcome model"),
    *(Case(name, 500) for name in ("faint line", "U shape", "modified line", "line of counts", "plain")),
    *(Case(name, 1000) for name in ("kink", "smokers", "binary outcome")),
    Case("plain", 1000, "linear terms only"),
    Case("plain", 1000, "no outcome model"),
)


@cache
def true_slopes(name: str) -> pd.Series:
    """At a dozen of the doses of `truth`, but for the lowest, which may be a heap."""
    doses, curve, step = truth(name).index.to_numpy()[1:], population(name).curve, 1e-4
    doses = doses[:: max(len(doses) // 12, 1)]
    return pd.Series((curve(doses + step) - curve(doses - step)) / (2 * step), index=doses)


def _slopes_and_tests(curve: Any, data: pd.DataFrame) -> pd.DataFrame:
    line = sm.OLS(data["y"].astype(float), sm.add_constant(data[["w", *NAMES]])).fit()
    return curve.slopes().assign(
        flat=curve.test_flat().pvalue < 0.05,
        least_squares=line.pvalues["w"] < 0.05,
        linear=curve.test_linear().pvalue < 0.05,
    )


def shape_study(
    *, reps: int = 500, seed: int = 0, n_jobs: int | None = None, cases: Sequence[Case] = SHAPE_CASES
) -> pd.DataFrame:
    """A row for each case, over the data sets with seeds from `seed` to ``seed + reps − 1``.

    `flat` and `linear` are how often those tests reject at 5%, and `least_squares` how often the dose's t test does
    in a linear regression. The other columns are of the slopes.
    """
    scenarios = {case: _curve_scenario(case, _slopes_and_tests, true_slopes(case.scenario)) for case in cases}
    runs = run(scenarios, Case._fields, reps, seed, n_jobs)
    table = average(runs, Case._fields, ["flat", "least_squares", "linear", "covered", "band", "square", "std_err"])
    table = table.rename(columns={"covered": "coverage", "square": "rmse"})
    return table.assign(rmse=np.sqrt(table["rmse"]))


# curve-contrasts: how well the default curve compares one dose with another, when the outcome is not additive.

REFERENCE = 10
CONTRAST_DOSES = (7, 8, 9, 11, 12, 13)


@dataclass(frozen=True)
class Surface:
    """The dose is normal about ``REFERENCE + shift(x)``, with a standard deviation of 2."""

    covariates: Callable[[Generator, int], np.ndarray]
    shift: Callable[[np.ndarray], np.ndarray]
    mean: Callable[[np.ndarray | float, np.ndarray], np.ndarray]
    n: int = 2000
    binary: bool = False

    def draw(self, rng: Generator) -> pd.DataFrame:
        """The covariates x1…, the dose `w` and the outcome `y`."""
        x = self.covariates(rng, self.n)
        w = REFERENCE + self.shift(x) + 2 * rng.standard_normal(self.n)
        mean = self.mean(w, x)
        y = rng.random(self.n) < mean if self.binary else mean + rng.standard_normal(self.n)
        return covariate_frame(x).assign(w=w, y=y.astype(float))


def _steps(x: np.ndarray) -> np.ndarray:
    return 1.5 * ((x[:, 0] > 0.5) & (x[:, 1] > 0)) + 0.5 * x[:, 2] * x[:, 3] + np.abs(x[:, 4]) - 1


def _modified(w: np.ndarray | float, x: np.ndarray) -> np.ndarray:
    """The dose levels off, and does more where x1 is positive and where x6 is high."""
    return 1.5 * _steps(x) + 0.5 * x[:, 5] + np.tanh((w - REFERENCE) / 2) * (0.5 + (x[:, 0] > 0) + 0.3 * x[:, 5])


def _bends(x: np.ndarray) -> np.ndarray:
    return np.sin(1.5 * x[:, 0]) + 0.6 * x[:, 1] * x[:, 2] + 0.8 * (x[:, 3] > 0.5) + 0.4 * x[:, 4]


def _risk(w: np.ndarray | float, x: np.ndarray) -> np.ndarray:
    """The risk rises only above a dose of about 9, and faster where x5 is high."""
    return expit(-1.8 + _bends(x) + np.logaddexp(0, w - 9) * (0.25 + 0.08 * x[:, 4]))


SURFACES = {
    "smooth": Surface(
        lambda rng, n: rng.random((n, 10)),
        lambda x: (friedman(x) - 14.4) / 5,
        lambda w, x: friedman(x) - 14.4 + np.sin(w / 2),
    ),
    "modified": Surface(
        lambda rng, n: rng.standard_normal((n, 8)), lambda x: 0.7 * _steps(x) + 0.4 * x[:, 5], _modified
    ),
    "binary outcome": Surface(
        lambda rng, n: rng.standard_normal((n, 6)), lambda x: 0.8 * _bends(x), _risk, n=4000, binary=True
    ),
}


@cache
def true_contrasts(name: str) -> dict[int, float]:
    """The mean outcome at each of `CONTRAST_DOSES` less that at `REFERENCE`, from a million rows."""
    check_option("scenario", name, SURFACES)
    surface = SURFACES[name]
    x = surface.covariates(stream(0, f"population of {name}"), POPULATION)
    reference = surface.mean(REFERENCE, x).mean()
    return {dose: float(surface.mean(dose, x).mean() - reference) for dose in CONTRAST_DOSES}


def _contrasts(data: pd.DataFrame) -> pd.DataFrame:
    design = gv.GPSModel.from_formula(f"w ~ {main_effects(data)}", data).fit().weight()
    return design.dose_response("y", doses=CONTRAST_DOSES, reference=REFERENCE).summary_frame()


def _contrast_scenario(name: str) -> Scenario:
    analysis = Analysis(_contrasts, list(true_contrasts(name).values()))
    return Scenario(SURFACES[name].draw, analysis, may_refuse=True, key=(name,), consecutive_seeds=True)


def curve_contrasts(
    *, reps: int = 200, seed: int = 0, n_jobs: int | None = None, cases: Sequence[str] = tuple(SURFACES)
) -> pd.DataFrame:
    """A row for each scenario, over the data sets with seeds from `seed` to ``seed + reps − 1``.

    The figures pool the differences between a dose of 10 and each other whole dose from 7 to 13.
    """
    table = evaluate({name: _contrast_scenario(name) for name in cases}, ["case"], reps, seed, n_jobs)
    return table[["rmse", "std_err", "coverage", "length", "refused"]]
