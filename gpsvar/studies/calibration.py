"""The experiments in the appendix of Gutman, Karavani and Shimoni's paper on calibrating propensity scores.

Most return *runs*: a row for each data set (`rep`), source of `scores`, `calibration` and `estimator`. Each row
has the calibration error (`ici`), the absolute `error` of the effect and the largest absolute standardized mean
difference (`imbalance`), as columns that end in ``_before`` and ``_after``.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, logit

import gpsvar as gv
from gpsvar.numerics.parallel import parallel_map
from gpsvar.studies.calibration_data import ACIC_INSTANCES, Case, load_acic, simulate_binary, views
from gpsvar.studies.learners import LEARNERS, learned_scores
from gpsvar.studies.replicates import replicate, stacked

GAMMAS = (2, 1.75, 1.5, 1, 0.75, 0.5, 0.25)
PAPER_IPW = "unnormalised IPW"
# The paper's calibration error uses lowess with statsmodels' default of three robustness iterations.
PAPER_ITERATIONS = 3

# From scores to a design and its estimate.
type Estimator = Callable[[Case, Any], tuple[Any, float]]


def _horvitz_thompson(case: Case, scores: Any) -> tuple[Any, float]:
    design = scores.weight()
    return design, float((design.weights * (2 * case.data["a"] - 1) * case.data["y"]).mean())


def _effect(design: Any, outcome: str = "y ~ 1") -> tuple[Any, float]:
    return design, design.effect(outcome).estimate


def _strata(count: int, cut: str, case: Case, scores: Any) -> tuple[Any, float]:
    if cut == "range":  # equal intervals between the smallest score and the largest
        low, high = scores.scores.min(), scores.scores.max()
        scores = gv.from_scores(case.formula, case.data, (scores.scores - low) / (high - low))
    return _effect(scores.stratify(strata=count, cut="quantile" if cut == "quantile" else "interval"))


WEIGHTING: dict[str, Estimator] = {
    PAPER_IPW: _horvitz_thompson,
    "normalised IPW": lambda case, scores: _effect(scores.weight()),
    "doubly robust": lambda case, scores: _effect(scores.weight(), "y"),
}
COARSENING: dict[str, Estimator] = {
    "matching": lambda case, scores: _effect(scores.match(distance="score")),
    **{
        f"{count} {cut} strata": partial(_strata, count, cut)
        for cut in ("quantile", "range", "interval")
        for count in (10, 20, 30)
    },
}


def _deformed(case: Case, gammas: Iterable[float] = GAMMAS) -> dict[str, Any]:
    true = logit(case.data["score"])
    return {f"γ = {g:g}": gv.from_scores(case.formula, case.data, expit(g * true)) for g in gammas}


def _compare(
    case: Case,
    sources: Mapping[str, Any],
    estimators: Mapping[str, Estimator],
    calibrations: Sequence[str] = ("platt",),
    robust_iterations: int = PAPER_ITERATIONS,
) -> pd.DataFrame:
    """One data set's runs."""

    def measure(scores: Any, stage: str) -> list[dict[str, float]]:
        ici = scores.check_calibration(robust_iterations=robust_iterations).ici
        return [
            {
                f"ici_{stage}": ici,
                f"error_{stage}": abs(estimate - case.effect),
                f"imbalance_{stage}": design.balance().max_abs,
            }
            for design, estimate in (estimator(case, scores) for estimator in estimators.values())
        ]

    rows = []
    for source, scores in sources.items():
        raw = measure(scores, "before")
        for method in calibrations:
            calibrated = measure(scores.calibrate(method), "after")
            for name, before, after in zip(estimators, raw, calibrated, strict=True):
                rows.append({"scores": source, "calibration": method, "estimator": name, **before, **after})
    return pd.DataFrame(rows)


def deformation_study(*, n: int = 10_000, reps: int = 1000, seed: int = 0, n_jobs: int | None = None) -> pd.DataFrame:
    """Bend the true score e to expit(γ·logit e), and calibrate it back (section B).

    `slope_table` turns these runs into eTable 1.

    Examples
    --------
    >>> runs = deformation_study(n=2000, reps=2).query("scores == 'γ = 0.25'")
    >>> bool((runs["ici_after"] < runs["ici_before"]).all())
    True
    """

    def run(rng: np.random.Generator) -> pd.DataFrame:
        case = simulate_binary(rng, n)
        return _compare(case, _deformed(case), {PAPER_IPW: _horvitz_thompson})

    return replicate(run, "Deformation", reps, seed, n_jobs)


def learner_study(
    *,
    learners: Sequence[str] = LEARNERS,
    folds: int = 10,
    n: int = 10_000,
    reps: int = 20,
    seed: int = 0,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Weight by learners' scores, with x1 observed, hidden or measured with error (sections D, F and G).

    The runs have a further column, `setting`. Beside the paper's unnormalised IPW and `platt` calibration stand
    this library's estimators and its default calibration, `logit`.
    """

    def run(rng: np.random.Generator) -> pd.DataFrame:
        frames = {
            setting: _compare(case, learned_scores(case, learners, folds, rng), WEIGHTING, ("platt", "logit"))
            for setting, case in views(simulate_binary(rng, n), rng).items()
        }
        return stacked(frames, "setting")

    return replicate(run, "Learners", reps, seed, n_jobs)


def design_study(
    *,
    learners: Sequence[str] = LEARNERS,
    folds: int = 10,
    n: int = 10_000,
    reps: int = 10,
    seed: int = 0,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Match and stratify on learners' scores and on deformed ones (section E).

    Strata are cut at quantiles, into equal parts of the scores' own `range`, or into equal `interval`s of [0, 1].
    """

    def run(rng: np.random.Generator) -> pd.DataFrame:
        case = simulate_binary(rng, n)
        return _compare(case, learned_scores(case, learners, folds, rng) | _deformed(case), COARSENING)

    return replicate(run, "Designs", reps, seed, n_jobs)


def acic_study(
    data: str | Path,
    *,
    learners: Sequence[str] = LEARNERS,
    folds: int = 10,
    reps: int = ACIC_INSTANCES,
    seed: int = 0,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Weight by learners' scores on the first `reps` of causallib's ACIC 2016 instances (sections F and G).

    `data` is the folder of its CSV files. The calibration error has no robustness iterations here. A minority is
    treated, and they would be taken for outliers.
    """
    if not 1 <= reps <= ACIC_INSTANCES:
        raise gv.InputError(f"reps must be from 1 to {ACIC_INSTANCES}, the number of instances, not {reps!r}.")

    def run(rep: int) -> pd.DataFrame:
        case, rng = load_acic(data, rep + 1), np.random.default_rng([seed, rep])
        sources = learned_scores(case, learners, folds, rng, deep=True)
        return _compare(case, sources, WEIGHTING, ("platt", "logit"), robust_iterations=0)

    return stacked(dict(enumerate(parallel_map(run, range(reps), n_jobs=n_jobs, label="ACIC"))), "rep")


def curve_study(
    *,
    learners: Sequence[str] = LEARNERS,
    folds: int = 10,
    n: int = 10_000,
    reps: int = 1,
    seed: int = 0,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """The smoothed share `treated` at each `score`, before and after `platt` calibration (section D).

    The smooth has no robustness iterations, so that calibrated scores lie on the diagonal.
    """

    def curves(scores: Any) -> pd.DataFrame:
        checks = {"before": scores.check_calibration(), "after": scores.calibrate("platt").check_calibration()}
        return stacked({k: check.curve.reset_index().assign(ici=check.ici) for k, check in checks.items()}, "stage")

    def run(rng: np.random.Generator) -> pd.DataFrame:
        case = simulate_binary(rng, n)
        sources = learned_scores(case, learners, folds, rng) | _deformed(case, [2])
        return stacked({name: curves(scores) for name, scores in sources.items()}, "scores")

    return replicate(run, "Curves", reps, seed, n_jobs)
