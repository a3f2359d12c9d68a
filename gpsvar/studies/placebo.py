"""Ordinary studies, drawn at random from the product of gpsvar's features, in which the truth is known.

Every confounder is in the formula, in its right form, so each analysis should centre on the truth and miss it 5% of
the time. In most, the treatment does nothing. The product is far larger than any run, so another seed is another test.

A new feature joins as a field of `Scenario`, or a new value of one. `OPTIONS` says where it may occur, `simulate` makes
its data, and `analyse` asks for it.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy import stats
from scipy.special import expit, softmax

import gpsvar as gv
from gpsvar.data.errors import check_count, quietly, require
from gpsvar.studies.runner import Row, collect, stream

type Plan = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]  # from the own and last treatments, and x

HORIZON, IMPUTATIONS, FOLDS, POPULATION = 6, 5, 5, 50_000
CLUSTERS = 30  # where there are no sites to serve as them
NHEFS = {"x": "age", "z": "sex", "weight": "wt71", "cigarettes": "smokeintensity", "school": "education"}


@dataclass(frozen=True)
class Scenario:
    """A study, and how it is analysed."""

    periods: int = 0  # of long data, in which the treatment and x change. `rows` then counts the people
    sites: int = 0  # each confounds, and is in the formula
    rows: int = 400
    covariates: str = "simulated"
    treatment: str = "two arms"
    outcome: str = "mean"
    effect: bool = False  # whether the treatment does anything
    sampling: str = "simple"
    weighted: bool = False
    gaps: str = "none"
    scores: str = "fitted"
    design: str = "weights"
    question: str = "ATE"
    model: str = "default"
    by: bool = False

    @property
    def has_arms(self) -> bool:
        return self.treatment.endswith("arms")

    @property
    def timed(self) -> bool:
        return self.outcome in ("time", "staggered time", "competing events")

    @property
    def small_sites(self) -> bool:
        """Whether some sites lack an arm. Nor can they bear a coefficient each in every arm."""
        return self.rows < 50 * self.sites

    def __str__(self) -> str:
        """What differs from the plainest scenario, as the call that makes this one."""
        plain = asdict(Scenario())
        return ", ".join(f"{name}={value!r}" for name, value in asdict(self).items() if value != plain[name])


# Each field's values, with how often each is drawn given the fields above it. A 0 or False rules a value out.
SIZES = {0: (400, 2000), 12: (1200,), 48: (480, 2400), 99: (2000,), 120: (2400,), 400: (4800,)}
OPTIONS: dict[str, Callable[[Scenario], Mapping[Any, Any]]] = {
    "periods": lambda s: {0: 5, 3: 1},
    "sites": lambda s: {0: 3, 12: 1} if s.periods else {0: 6, 12: 2, 48: 3, 99: 1, 120: 1, 400: 1},
    "rows": lambda s: dict.fromkeys((1200,) if s.periods else SIZES[s.sites], 1),
    "covariates": lambda s: {"simulated": 3, "NHEFS": 1},
    "treatment": lambda s: {
        "two arms": 5,
        "dose": 2,
        **dict.fromkeys(("three arms", "skewed dose", "short scale", "heap", "top-coded"), not s.periods),
        "three arms": 1,
    },
    "outcome": lambda s: {
        "mean": 2,
        "risk": 1,
        "rate": not s.periods,
        "time": 1,
        "staggered time": 1,
        "competing events": 1,
    },
    "effect": lambda s: {False: 3, True: 2},
    "sampling": lambda s: {"simple": 5, "clusters": 2, "survey": 1},
    "weighted": lambda s: {False: 2 * (s.sampling != "survey"), True: 1},
    "gaps": lambda s: {"none": 3, "outcome": not s.timed, "imputed": _can_impute(s)},
    "scores": lambda s: {"fitted": 5, "learner": 1, "true": s.treatment == "two arms" and not s.periods},
    "design": lambda s: (
        {"weights": 1}
        if s.periods
        else {
            "weights": 4,
            "matches": s.treatment != "three arms" and not (s.has_arms and s.small_sites),
            "strata": s.treatment == "two arms" and not s.small_sites,
        }
    ),
    "question": lambda s: (
        _over_time(s)
        if s.periods
        else {
            "ATE": 2 * (s.has_arms and not s.small_sites),
            "ATT": s.treatment == "two arms" and not s.small_sites,
            "ATO": s.has_arms and s.design == "weights",
            "curve": 2 * (not s.has_arms),
            **dict.fromkeys(
                ("trend", "shift", "limit"), not s.has_arms and s.design == "weights"
            ),  # they use no matches
        }
    ),
    "model": lambda s: {
        "default": 5,
        "written": 2 * (not s.small_sites),
        "learner": 1,
        "none": s.has_arms and not s.timed and (s.gaps, s.scores, s.design) == ("none", "fitted", "weights"),
    },
    "by": lambda s: {False: 3, True: 1},
}


def _over_time(scenario: Scenario) -> dict[str, bool]:
    """For long data the "ATE" is of one arm throughout, and "start" that of starting once x is high."""
    return {"ATE": scenario.has_arms, "start": scenario.treatment == "two arms", "shift": not scenario.has_arms}


def _can_impute(scenario: Scenario) -> bool:
    """Where a normal regression is a sound imputer, so that a failure is gpsvar's own."""
    simple = scenario.covariates == "simulated" and scenario.outcome in ("mean", "risk") and not scenario.small_sites
    return simple and not scenario.periods and (scenario.has_arms or scenario.treatment == "dose")


def draw_scenario(seed: int, number: int) -> Scenario:
    """Each field has its own random numbers, so a new one leaves the others as they were."""
    scenario = Scenario()
    for name, options in OPTIONS.items():
        values, odds = zip(*options(scenario).items(), strict=True)
        rng = stream(seed, number, zlib.crc32(name.encode()))
        scenario = replace(scenario, **{name: values[rng.choice(len(values), p=np.divide(odds, sum(odds)))]})
    return scenario


# The data


@cache
def _nhefs() -> pd.DataFrame:
    table = gv.datasets.load_nhefs()[list(NHEFS.values())].set_axis(list(NHEFS), axis=1)
    return table.assign(x=stats.zscore(table["x"]), z=table["z"] == 1)


def _people(scenario: Scenario, sites: np.ndarray, rows: int, rng: Generator) -> pd.DataFrame:
    """Covariates, with how far each row leans to the treatment and how ill it is. `sites` has two rows of effects."""
    if scenario.covariates == "NHEFS":
        data = _nhefs().sample(3 * rows, replace=True, random_state=rng)
    else:
        data = pd.DataFrame({"x": rng.normal(size=3 * rows), "z": rng.random(3 * rows) < 0.4})
    chance = np.where(data["z"] | (not scenario.weighted), 1, 0.5)  # of being sampled
    data = data.assign(w=1 / chance)[rng.random(len(data)) < chance][:rows].reset_index(drop=True)
    site, x, z = np.arange(rows) % sites.shape[1], data["x"], data["z"]
    shared, own = sites[0, site] * bool(scenario.sites), sites[1, site]
    if scenario.covariates == "NHEFS":
        shared = shared + (data["weight"] - 71) / 60 - (data["cigarettes"] - 20) / 40 + (data["school"] == 5) / 2
    return data.assign(
        site=site,
        lean=0.5 * x + 0.4 * z + 0.7 * shared,
        ill=0.5 * x - 0.4 * z + 0.5 * shared + 0.4 * own * bool(scenario.sites or scenario.sampling != "simple"),
    )


def _chances(scenario: Scenario, data: pd.DataFrame) -> np.ndarray:
    """Of each arm."""
    if scenario.treatment == "two arms":
        return softmax(np.outer(data["lean"] - 0.3, [0, 1]), axis=1)
    return softmax(np.outer(data["lean"], [-0.5, 0, 0.5]), axis=1)


def _treatment(scenario: Scenario, data: pd.DataFrame, rng: Generator) -> np.ndarray:
    if scenario.has_arms:
        return np.sum(rng.random((len(data), 1)) > _chances(scenario, data).cumsum(axis=1)[:, :-1], axis=1)
    latent = 1.5 * data["lean"].to_numpy() + rng.normal(size=len(data))
    return {
        "dose": 10 + latent,
        "skewed dose": np.exp(1 + latent / 2),
        "short scale": np.clip(np.round(2 + latent / 1.5), 0, 4),
        "heap": np.maximum(latent + 1, 0),
        "top-coded": np.minimum(latent, 2),
    }[scenario.treatment]


def _predictor(scenario: Scenario, data: pd.DataFrame, a: Any) -> np.ndarray:
    """The outcome's, under a treatment. Any effect is half as large again where z holds, so the population matters."""
    size = {"two arms": 0.4 * a, "dose": 0.15 * (a - 10), "skewed dose": 0.3 * np.log1p(np.abs(a))}
    return np.asarray(data["ill"] + scenario.effect * size.get(scenario.treatment, 0.15 * a) * (1 + data["z"] / 2))


def _hazards(scenario: Scenario, data: pd.DataFrame, a: Any) -> tuple[np.ndarray, np.ndarray]:
    """Of the event, and of any that competes."""
    competing = np.exp(0.3 * data["x"].to_numpy()) / 15 * (scenario.outcome == "competing events")
    return np.exp(_predictor(scenario, data, a)) / 10, competing


def _mean(scenario: Scenario, data: pd.DataFrame, a: Any) -> np.ndarray:
    """Each row's expected outcome under a treatment."""
    if scenario.timed:
        event, competing = _hazards(scenario, data, a)
        return -np.expm1(-HORIZON * (event + competing)) * event / (event + competing)
    eta = _predictor(scenario, data, a)
    return {"mean": 2 * eta, "risk": expit(eta - 1), "rate": np.exp(eta)}[scenario.outcome]


def simulate(scenario: Scenario, rng: Generator) -> tuple[pd.DataFrame, float]:
    """A data set, and the true value of what `analyse` asks of it."""
    n, sites = scenario.rows, rng.normal(size=(2, scenario.sites or CLUSTERS))
    if scenario.periods:
        return _simulate_periods(scenario, sites, rng)
    data = _people(scenario, sites, n, rng)
    data["a"] = a = _treatment(scenario, data, rng)
    entry, mean = rng.uniform(0, 10, n), _mean(scenario, data, a)
    data = data.assign(
        w=data["w"] * np.exp(0.4 * rng.normal(size=n)),
        stratum=data["site"] % (sites.shape[1] // 3),
        group=rng.integers(3, size=n),
        year=entry.astype(int),
        years=rng.uniform(0.5, 2, n),
        score=_chances(scenario, data)[:, 1],
    )
    if scenario.timed:
        event, competing = _hazards(scenario, data, a)
        end, cause = rng.exponential(1 / (event + competing)), 1 + (rng.random(n) < competing / (event + competing))
        lost = 10 - entry if scenario.outcome == "staggered time" else rng.exponential(15 * np.exp(-0.3 * data["x"]))
        data = data.assign(time=np.minimum(end, lost), event=cause * (end < lost))
    elif scenario.outcome == "rate":
        data["y"] = rng.poisson(data["years"] * mean)
    else:
        data["y"] = 1 * (rng.random(n) < mean) if scenario.outcome == "risk" else rng.normal(mean)
    if scenario.gaps == "outcome":
        data["y"] = data["y"].where(rng.random(n) < expit(1.2 + 0.5 * data["x"]))
    elif scenario.gaps == "imputed":
        data["x"] = data["x"].where(rng.random(n) < expit(1.2 + 0.5 * stats.zscore(data["y"])))
    # Clustered errors speak of all the sites that might have been drawn, and others of those that were.
    every = sites if scenario.sampling == "simple" else rng.normal(size=(2, POPULATION))
    return data.drop(columns=["lean", "ill"]), _truth(scenario, data, every, rng) if scenario.effect else 0.0


def _periods(scenario: Scenario, people: pd.DataFrame, rng: Generator, plan: Plan | None) -> Iterator[pd.DataFrame]:
    """Everyone's rows, period by period. Any effect of the treatment is on the outcome, and on the next x too."""
    data, last, usual = people, np.zeros(len(people)), 0.5 if scenario.has_arms else 10
    for period in range(scenario.periods):
        if period:
            change = -0.4 * data["x"] + 0.8 * rng.normal(size=len(data)) - 0.2 * scenario.effect * (last - usual)
            data = data.assign(x=data["x"] + change, lean=data["lean"] + change / 2, ill=data["ill"] + change / 2)
        habit = (last - usual) * (1 if scenario.has_arms else 0.2) * (period > 0)
        a = _treatment(scenario, data.assign(lean=data["lean"] + habit), rng)
        last = a if plan is None else plan(a, last, data["x"].to_numpy())
        yield data.assign(period=period, a=last)


def _simulate_periods(scenario: Scenario, sites: np.ndarray, rng: Generator) -> tuple[pd.DataFrame, float]:
    n = scenario.rows
    people = _people(scenario, sites, n, rng)
    people = people.assign(
        id=np.arange(n),
        w=people["w"] * np.exp(0.4 * rng.normal(size=n)),
        stratum=people["site"] % (sites.shape[1] // 3),
        group=rng.integers(3, size=n),
        year=rng.integers(10, size=n),
    )
    frames, followed = [], np.ones(n, dtype=bool)
    for data in _periods(scenario, people, rng, None):
        lost = rng.random(n) < expit(-2.5 + 0.5 * data["x"].to_numpy())
        if scenario.timed:
            event, competing = _period_hazards(scenario, data)
            draw = rng.random(n)
            data["event"] = np.select([lost, draw < event, draw < event + competing], [np.nan, 1, 2], 0)
            closed = (scenario.outcome == "staggered time") & (data["year"] + data["period"] >= 10)
            ends = (data["event"] != 0) | closed
        else:
            mean = _mean(scenario, data, data["a"])
            data["y"] = 1.0 * (rng.random(n) < mean) if scenario.outcome == "risk" else rng.normal(mean)
            ends = lost & (scenario.gaps == "outcome")
        frames.append(data[followed])
        followed &= ~np.asarray(ends)

    every = sites if scenario.sampling == "simple" else rng.normal(size=(2, POPULATION))
    return pd.concat(frames).drop(columns=["lean", "ill"]), _period_truth(
        scenario, every, rng
    ) if scenario.effect else 0.0


def _period_hazards(scenario: Scenario, data: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """The chances of the event in a period, and of any that competes."""
    event = expit(_predictor(scenario, data, data["a"]) - 2)
    return event, (1 - event) * expit(0.3 * data["x"].to_numpy() - 2.5) * (scenario.outcome == "competing events")


def _period_truth(scenario: Scenario, sites: np.ndarray, rng: Generator) -> float:
    everyone, seed, means = _people(replace(scenario, weighted=False), sites, POPULATION, rng), rng.integers(2**32), []
    highest = 1 + (scenario.treatment == "three arms")
    plans: dict[str, Plan] = {
        "ATE": lambda own, last, x: np.full(len(own), highest),
        "start": lambda own, last, x: 1 * ((x > 0) | (last == 1)),
        "shift": lambda own, last, x: own - 0.5,
    }
    for plan in (plans[scenario.question], (lambda own, last, x: 0 * own) if scenario.has_arms else None):
        mean, free = 0.0, np.ones(len(everyone))
        for data in _periods(scenario, everyone, stream(int(seed)), plan):
            if scenario.timed:
                event, competing = _period_hazards(scenario, data)
                mean, free = mean + np.mean(free * event), free * (1 - event - competing)
            else:
                mean = _mean(scenario, data, data["a"]).mean()
        means.append(mean)
    return float(means[0] - means[1])


def _quartiles(data: pd.DataFrame) -> list[float]:
    return data["a"].quantile([0.25, 0.75], interpolation="nearest").tolist()


def _truth(scenario: Scenario, data: pd.DataFrame, sites: np.ndarray, rng: Generator) -> float:
    """The contrast, in a large draw from the same population."""
    everyone = _people(replace(scenario, weighted=False), sites, POPULATION, rng)

    def change(to: Any, start: Any) -> np.ndarray:
        return _mean(scenario, everyone, to) - _mean(scenario, everyone, start)

    if scenario.has_arms:
        chances = _chances(scenario, everyone)
        tilt = {"ATE": None, "ATT": chances[:, 1], "ATO": 1 / np.sum(1 / chances, axis=1)}[scenario.question]
        return float(np.average(change(chances.shape[1] - 1, 0), weights=tilt))
    (low, high), a = _quartiles(data), _treatment(scenario, everyone, rng)
    if scenario.question == "trend":  # the covariance with the dose over its variance, both given the covariates
        other = _treatment(scenario, everyone, rng)
        return float((a - other) @ change(a, other) / np.sum((a - other) ** 2))
    lowered = np.maximum(a - 1, np.minimum(a, data["a"].min()))
    ends = {"curve": (high, low), "shift": (lowered, a), "limit": (np.minimum(a, high), a)}
    return float(change(*ends[scenario.question]).mean())


# The analysis


def analyse(scenario: Scenario, data: pd.DataFrame, rng: Generator) -> pd.Series:
    """The row of one difference: in the first subgroup, if there are any."""
    if scenario.gaps == "imputed":
        result = gv.pool([_result(scenario, _imputed(scenario, data, rng)) for _ in range(IMPUTATIONS)])
    else:
        result = _result(scenario, data)
    if scenario.treatment == "three arms":
        rows = result.contrast(2, 0)
    elif scenario.question == "curve":
        rows = result.contrast(*_quartiles(data)[::-1])
    else:
        table = result.summary_frame()
        rows = table[table.index.get_level_values(-1) == "difference"]
    return rows if rows.ndim == 1 else rows.iloc[0]


def _result(scenario: Scenario, data: pd.DataFrame) -> Any:
    terms = "x + z" + " + weight + cigarettes + C(school)" * (scenario.covariates == "NHEFS")
    terms += " + C(site)" * bool(scenario.sites) + " + year" * (scenario.outcome == "staggered time")
    terms += " + lag(a)" * bool(scenario.periods)
    fit = _scores(scenario, f"a ~ {terms}", data)
    make = getattr(fit, {"weights": "weight", "matches": "match", "strata": "stratify"}[scenario.design])
    if scenario.question == "start":
        design = make(strategies={"start": "(x > 0) | (lag(a) == 1)", "never": 0})
    else:
        design = make(estimand=scenario.question) if scenario.has_arms else make()

    outcome = f"Surv({'period' if scenario.periods else 'time'}, event)" if scenario.timed else "y"
    outcome += {"written": f" ~ {terms}", "none": " ~ 1"}.get(scenario.model, "")
    options: dict[str, Any] = {
        "horizon": scenario.periods - 1 if scenario.periods else HORIZON if scenario.timed else None,
        "cause": 1 if scenario.outcome == "competing events" else None,
        "by": "group" if scenario.by else None,
    }
    if scenario.outcome == "rate":
        options["person_time"] = "years"
    if scenario.model == "learner":
        options |= {"learner": _learner(classifies=scenario.outcome == "risk"), "folds": FOLDS}
    if scenario.has_arms:
        return design.effect(outcome, **options)
    if scenario.question in ("curve", "trend"):
        return (design.trend if scenario.question == "trend" else design.dose_response)(outcome, **options)
    rule = (
        {"shift": -0.5 if scenario.periods else -1}
        if scenario.question == "shift"
        else {"at_most": _quartiles(data)[1]}
    )
    return design.policy(outcome, **rule, **options)


def _scores(scenario: Scenario, formula: str, data: pd.DataFrame) -> Any:
    sampling: dict[str, Any] = {
        "sampling_weights": "w" if scenario.weighted else None,
        "cluster": None if scenario.sampling == "simple" else "site",
        "survey_strata": "stratum" if scenario.sampling == "survey" else None,
    }
    if scenario.periods:
        sampling |= {"id": "id", "period": "period"}
    if scenario.scores == "true":
        return gv.from_scores(formula, data, "score", **sampling)
    if scenario.scores == "learner":
        return gv.cross_fit(formula, data, _learner(classifies=scenario.has_arms), folds=FOLDS, **sampling)
    model: Any = {"two arms": gv.PropensityModel, "three arms": gv.MultinomialModel}.get(
        scenario.treatment, gv.GPSModel
    )
    return model.from_formula(formula, data, **sampling).fit()


def _learner(*, classifies: bool) -> Any:
    """A quick one, with scikit-learn's usual penalty."""
    linear = require("sklearn.linear_model", extra="ml")
    return linear.LogisticRegression(solver="newton-cholesky") if classifies else linear.Ridge()


def _imputed(scenario: Scenario, data: pd.DataFrame, rng: Generator) -> pd.DataFrame:
    """A draw of the missing x, from a Bayesian normal regression on all that the analysis uses (Rubin 1987)."""
    a = pd.get_dummies(data["a"]) if scenario.has_arms else data["a"]
    own = np.column_stack([np.ones(len(data)), a, data["y"]])
    sites = pd.get_dummies(data["site"] * bool(scenario.sites or scenario.sampling != "simple"))
    columns, seen = np.column_stack([own, own * data[["z"]].to_numpy(), sites]), data["x"].notna().to_numpy()
    solver = np.linalg.pinv(columns[seen], rtol=1e-10)
    x = data["x"].to_numpy()[seen]
    residuals = x - columns[seen] @ (solver @ x)
    sd = np.sqrt(residuals @ residuals / rng.chisquare(len(x) - np.sum(solver.T * columns[seen])))
    coef = solver @ rng.normal(x, sd)
    return data.assign(x=data["x"].where(seen, rng.normal(columns @ coef, sd)))


# The verdicts


def placebo_study(
    *,
    designs: int = 100,
    reps: int = 40,
    seed: int = 0,
    n_jobs: int | None = None,
    scenarios: Sequence[Scenario] | None = None,
) -> pd.DataFrame:
    """Analyse `reps` data sets in each of so many `designs` drawn with `seed`, or else in the `scenarios` given.

    Each has a row with the share `answered`, the share of those that `missed` the truth, the `bias` in standard
    deviations, and a `verdict` that is empty if all is well. A sound analysis fails about one time in 200.
    """
    check_count("designs", designs, 1)
    chosen = [draw_scenario(seed, number) for number in range(designs)] if scenarios is None else scenarios

    def run(number: int, rep: int) -> pd.DataFrame:
        return pd.DataFrame([_trial(chosen[number], stream(seed, number, rep))])

    runs = collect(run, range(len(chosen)), reps, n_jobs)
    rows = [_judged(own) for _, own in runs.groupby("case_number")]
    return pd.DataFrame(rows, index=pd.Index(map(str, chosen), name="scenario"))


def _trial(scenario: Scenario, rng: Generator) -> Row:
    data, truth = simulate(scenario, rng)
    try:
        with quietly():
            row = analyse(scenario, data, rng).astype(float)
    except gv.InputError as error:
        return {"error": np.nan, "missed": np.nan, "refusal": str(error)}
    except Exception as error:
        error.add_note(f"It arose in Scenario({scenario}).")
        raise
    if row[["estimate", "ci_lower", "ci_upper", "pvalue"]].isna().any():
        return {"error": np.nan, "missed": np.nan, "refusal": "The result has empty cells."}
    missed = not row["ci_lower"] <= truth <= row["ci_upper"] or (not scenario.effect and row["pvalue"] < 0.05)
    return {"error": row["estimate"] - truth, "missed": float(missed), "refusal": None}


def _judged(runs: pd.DataFrame) -> Row:
    """A refusal counts against a design, which is an ordinary one."""
    found = runs.dropna(subset="error")
    count, missed, bias = len(found), found["missed"].mean(), found["error"].mean() / found["error"].std()
    if count < 0.8 * len(runs):
        verdict = f"refused: {runs['refusal'].dropna().iloc[0][:90]}"
    elif abs(bias) > 0.2 + stats.t.ppf(0.999, count - 1) / np.sqrt(count):
        verdict = "biased"
    else:
        verdict = "misses too often" if stats.binom.sf(found["missed"].sum() - 1, count, 0.06) < 0.004 else ""
    return {"answered": count / len(runs), "missed": missed, "bias": bias, "verdict": verdict}


def placebo_table(verdicts: pd.DataFrame) -> pd.DataFrame:
    """The designs that fail, and a last row for all the designs."""
    failed = verdicts[verdicts["verdict"] != ""]
    overall = verdicts.mean(numeric_only=True).to_dict() | {"verdict": f"{len(failed)} of {len(verdicts)} fail"}
    return pd.concat([failed, pd.DataFrame(overall, index=["all"])]).rename_axis("scenario")
