"""Studies of what is not seen: outcomes lost to dropout, gaps in a confounder, and a confounder never measured."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.special import expit
from statsmodels.imputation.mice import MICEData

import gpsvar as gv
from gpsvar.data.errors import check_option
from gpsvar.studies.arms import three_covariates
from gpsvar.studies.runner import Analysis, Row, Scenario, along_doses, answer, average, evaluate, run

# dropout-coverage

RIGHT, WRONG = "y ~ x1 + x2 + x3", "y ~ x1 + x3"
WRONG_DROPOUT = "~ x1 + x3"


def _with_dropout(rng: Generator, data: pd.DataFrame, t: np.ndarray) -> pd.DataFrame:
    """A unit of t adds 1 on average. As t rises, a high x2 raises the outcome more, and drives more dropout."""
    x1, x2, x3 = data.to_numpy().T
    y = rng.normal(t + x1 + 0.5 * x3 + (0.5 + 0.5 * t) * x2)
    seen = rng.random(len(data)) < expit(1.3 - 0.3 * t + 0.3 * x1 - 0.8 * t * x2)
    return data.assign(t=t, y=np.where(seen, y, np.nan))


def _arms_and_doses(rng: Generator, n: int = 1000) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The same people, with a binary treatment and with a dose."""
    x = three_covariates(rng, n)
    arms = _with_dropout(rng, x, rng.random(n) < expit(0.5 * x["x1"] - 0.3 * x["x3"]))
    doses = _with_dropout(rng, x, rng.normal(0.5 + 0.2 * x["x1"], 0.5))
    return arms, doses


class Designs(NamedTuple):
    weights: Any
    matches: Any
    doses: Any


def _designs(data: tuple[pd.DataFrame, pd.DataFrame]) -> Designs:
    arms, doses = data
    scores = gv.PropensityModel.from_formula("t ~ x1 + x2 + x3", arms).fit()
    gps = gv.GPSModel.from_formula("t ~ x1 + x2 + x3", doses, variance="~ 1").fit()
    return Designs(scores.weight(), scores.match(), gps.weight())


def _weighted(outcome: str, **options: str) -> Analysis:
    return Analysis(lambda designs: answer(designs.weights.effect(outcome, **options)), truth=1)


DROPOUT = Scenario(
    simulate=_arms_and_doses,
    fit=_designs,
    analyses={
        ("weights", "default"): _weighted("y"),
        ("weights", "both right"): _weighted(RIGHT),
        ("weights", "outcome model wrong"): _weighted(WRONG),
        ("weights", "dropout model wrong"): _weighted(RIGHT, censoring=WRONG_DROPOUT),
        ("weights", "both wrong"): _weighted(WRONG, censoring=WRONG_DROPOUT),
        ("weights", "complete rows alone"): _weighted("y ~ 1"),
        ("matching", "outcome model wrong"): Analysis(lambda designs: answer(designs.matches.effect(WRONG)), truth=1),
        ("trend", "outcome model wrong"): Analysis(lambda designs: answer(designs.doses.trend(WRONG)), truth=1),
        ("shift by 0.2", "outcome model wrong"): Analysis(
            lambda designs: answer(designs.doses.policy(WRONG, shift=0.2)), truth=0.2
        ),
        ("curve", "outcome model wrong"): Analysis(
            lambda designs: along_doses(designs.doses.dose_response(WRONG, doses=[0, 0.5, 1])),
            truth=lambda doses: doses + 0.25,
        ),
    },
)


def dropout_coverage(*, reps: int = 1000, seed: int = 0, n_jobs: int | None = None) -> pd.DataFrame:
    """A row for each analysis and pair of models, where about a quarter of the outcomes are missing."""
    return evaluate(DROPOUT, ["analysis", "models"], reps, seed, n_jobs)[["bias", "rmse", "std_err", "coverage"]]


# imputation: a confounder has gaps, and is imputed as the manual shows.

QUESTIONS = ("effect", "curve")
IMPUTATIONS = 10
DOSES = np.linspace(-1.5, 1.5, 7)


def _with_gaps(question: str, rng: Generator, n: int = 400) -> tuple[pd.DataFrame, list[pd.DataFrame]]:
    """A data set, and its imputed copies.

    A unit of treatment adds 1 to the outcome. The treatment and the outcome make about 30% of x missing.
    """
    x, z = rng.normal(size=(2, n))
    lean = 0.6 * x + 0.3 * z
    a = 1.0 * (rng.random(n) < expit(lean)) if question == "effect" else lean + rng.normal(size=n)
    y = a + x + 0.5 * z + rng.normal(size=n)
    gaps = rng.random(n) < expit(-1 + 0.4 * (a - a.mean()) + 0.4 * (y - y.mean()))
    data = pd.DataFrame({"a": a, "y": y, "x": np.where(gaps, np.nan, x), "z": z})

    imputer, copies = MICEData(data, k_pmm=5, rng=rng), []
    for _ in range(IMPUTATIONS):
        imputer.update_all(1)  # with gaps in one column, each round is a fresh draw
        copies.append(imputer.data.copy())
    return data, copies


def _complete_analysis(question: str, data: pd.DataFrame) -> Any:
    if question == "effect":
        return gv.PropensityModel.from_formula("a ~ x + z", data).fit().weight().effect("y ~ x + z")
    design = gv.GPSModel.from_formula("a ~ x + z", data).fit().weight()
    return design.dose_response("y ~ x + z", doses=DOSES.clip(data["a"].min(), data["a"].max()))


def _imputed_results(question: str, drawn: tuple[pd.DataFrame, list[pd.DataFrame]]) -> dict[str, Any]:
    data, copies = drawn
    members = [_complete_analysis(question, copy) for copy in copies]
    return {
        "pooled": gv.pool(members),
        "one imputation": members[0],
        "complete rows": _complete_analysis(question, data.dropna()),
    }


def _imputation_scenario(question: str) -> Scenario:
    check_option("Each of questions", question, QUESTIONS)

    def analysis(name: str) -> Analysis:
        if question == "effect":
            return Analysis(lambda results: answer(results[name]), truth=1)
        return Analysis(lambda results: along_doses(results[name]), truth=lambda doses: doses)

    return Scenario(
        simulate=partial(_with_gaps, question),
        fit=partial(_imputed_results, question),
        analyses={name: analysis(name) for name in ("pooled", "one imputation", "complete rows")},
    )


def imputation_study(
    *, reps: int = 1000, seed: int = 0, n_jobs: int | None = None, questions: Sequence[str] = QUESTIONS
) -> pd.DataFrame:
    """A row for each question and analysis. A curve's figures are over its doses, and `band` for them all at once."""
    scenarios = {question: _imputation_scenario(question) for question in questions}
    table = evaluate(scenarios, ["question", "analysis"], reps, seed, n_jobs)
    return table[["bias", "rmse", "std_err", "coverage", "band"]]


# hidden-confounder: how often the limits of a sensitivity analysis hold the truth, at the confounder's true strength.
#
# The confounder u adds to the outcome, and to the treatment's log odds or the dose. The treatment's effect is 1.

ON_TREATMENT, ON_OUTCOME, SHIFT = 0.4, 0.5, 0.5
TRUTHS = {"effect": 1, "effect, clustered and weighted": 1, "trend": 1, "shift": SHIFT}


def _confounded(rng: Generator, n: int = 1000) -> pd.DataFrame:
    """For the arms the confounder is ±1, and for the dose normal."""
    x, z, u, spread, noise = rng.standard_normal((5, n))
    site = np.arange(n) % 50
    a, dose = rng.random(n) < expit(0.5 * x + ON_TREATMENT * np.sign(u)), x / 2 + ON_TREATMENT * u + spread
    y = a + x + z + ON_OUTCOME * np.sign(u)
    outcomes = {
        "y": y + noise,
        "shared": y + np.sqrt(0.8) * noise + np.sqrt(0.2) * rng.standard_normal(50)[site],
        "along": dose + x + z + ON_OUTCOME * u + noise,
    }
    return pd.DataFrame(
        {"x": x, "z": z, "a": a, "dose": dose, "site": site, "weight": rng.uniform(1, 3, n), **outcomes}
    )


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


def _confounded_result(question: str, data: pd.DataFrame) -> Any:
    if question == "effect":
        return gv.PropensityModel.from_formula("a ~ x + z", data).fit().weight().effect("y")
    if question == "effect, clustered and weighted":
        model = gv.PropensityModel.from_formula("a ~ x + z", data, cluster="site", sampling_weights="weight")
        return model.fit().weight().effect("shared")
    design = gv.GPSModel.from_formula("dose ~ x + z", data).fit().weight()
    return design.trend("along") if question == "trend" else design.policy("along", shift=SHIFT)


def _sensitivity(question: str) -> Analysis:
    shares, truth = true_shares(question), TRUTHS[question]

    def estimates(data: pd.DataFrame) -> Row:
        result = _confounded_result(question, data)
        bounds = result.sensitivity(*shares).summary_frame()
        return answer(result) | {
            "bound": bounds.at["upper", "estimate"] - result.estimate,
            "limits cover": bounds.at["lower", "ci_lower"] <= truth <= bounds.at["upper", "ci_upper"],
        }

    return Analysis(estimates, truth)


def hidden_confounder(*, reps: int = 400, seed: int = 0, n_jobs: int | None = None) -> pd.DataFrame:
    """For each question: the true `bias`, the `bound` on it, and the coverage of the usual interval and the limits."""
    scenario = Scenario(_confounded, {question: _sensitivity(question) for question in TRUTHS}, consecutive_seeds=True)
    runs = run(scenario, ["question"], reps, seed, n_jobs)
    table = average(runs, ["question"], ["error", "bound", "covered", "limits cover"])
    return table.rename(columns={"error": "bias", "covered": "interval covers"})
