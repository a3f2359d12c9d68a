"""The harness that runs every study.

A `Scenario` is data: how to simulate a data set, the analyses of it, and the truth that each should find. `run` draws
and analyses the replicates, and `summarize` makes the table of bias, error and coverage. So a new study is a table of
scenarios, a function that hands it to `evaluate`, and a line in ``__main__.STUDIES``.

Examples
--------
>>> def simulate(rng):
...     x, noise, spread = rng.normal(size=(3, 500))
...     a = x + spread > 0
...     return pd.DataFrame({"x": x, "a": a, "y": 2 * a + x + noise})
>>> scenario = Scenario(
...     simulate,
...     fit=lambda data: gv.PropensityModel.from_formula("a ~ x", data).fit().weight(),
...     analyses={
...         "doubly robust": Analysis(lambda design: answer(design.effect("y ~ x")), truth=2),
...         "weights alone": Analysis(lambda design: answer(design.effect("y ~ 1")), truth=2),
...     },
... )
>>> table = evaluate({"linear": scenario}, ["scenario", "analysis"], reps=3, seed=0, n_jobs=None)
>>> bool(table.loc[("linear", "doubly robust"), "rmse"] < 0.3)
True
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator

import gpsvar as gv
from gpsvar.data.errors import check_count, quietly
from gpsvar.numerics.parallel import parallel_map

type Row = dict[str, Any]
# One thing, or several under labels. A label is a value, or a tuple with a value for each of some columns.
type Labelled[Item] = Item | Mapping[Any, Item]

ANSWER = ["estimate", "std_err", "ci_lower", "ci_upper"]
POPULATION = 1_000_000  # rows, from which a truth with no closed form is found


# Scenarios


@dataclass(frozen=True)
class Analysis:
    """A question that is put to each data set, and its true answer.

    Attributes
    ----------
    estimates : callable
        From the scenario's fit to a row or a frame, with the columns of `ANSWER`. Other numbers are kept. With
        `band_lower` and `band_upper` the band is judged too, and `rejects` is for the verdict of a test.
    truth : float, sequence or callable
        One value, one for each row, or a function that gives them from the frame's index of doses or times.
    """

    estimates: Callable[[Any], Row | pd.Series | pd.DataFrame]
    truth: Any


@dataclass(frozen=True)
class Scenario:
    """A process that makes data sets, and the analyses of each.

    Attributes
    ----------
    simulate : callable
        From random numbers to a data set.
    analyses : Analysis or mapping
    fit : callable
        From a data set to what its analyses share, such as a design. By default they are given the data set.
    may_refuse : bool
        Whether an ``InputError`` is counted as a refusal, and not raised. Any other error is a fault, and is raised.
    key : tuple of int and str
        Scenarios with the same key draw on the same random numbers.
    consecutive_seeds : bool
        Whether replicate r has the seed ``seed + r``, so that a later seed continues a run. Otherwise it has the
        pair ``(seed, r)``, and each seed is an independent run.
    """

    simulate: Callable[[Generator], Any]
    analyses: Labelled[Analysis]
    fit: Callable[[Any], Any] = lambda data: data
    may_refuse: bool = False
    key: tuple[int | str, ...] = ()
    consecutive_seeds: bool = False

    def draw(self, seed: int, rep: int) -> Any:
        """A replicate's data set, which depends on neither the number of replicates nor the number of workers."""
        seeds = (seed + rep,) if self.consecutive_seeds else (seed, rep)
        return self.simulate(stream(*seeds, *self.key))


def stream(*key: int | str) -> Generator:
    """Random numbers that depend on the key alone."""
    return np.random.default_rng([n for part in key for n in (part.encode() if isinstance(part, str) else [part])])


def covariate_frame(x: np.ndarray) -> pd.DataFrame:
    """The columns of a matrix, named x1, x2 and so on."""
    return pd.DataFrame(x, columns=[f"x{j + 1}" for j in range(x.shape[1])])


def main_effects(data: pd.DataFrame) -> str:
    """The right side of a formula with every simulated covariate: those whose names start with x."""
    return " + ".join(name for name in data if name.startswith("x"))


def answer(effect: Any) -> Row:
    """An effect's difference in means, under the names in `ANSWER`."""
    return dict(zip(ANSWER, (effect.estimate, effect.std_err, *effect.conf_int()), strict=True))


def along_doses(curve: Any) -> pd.DataFrame:
    """A curve's estimates, with its doses as the index."""
    return curve.summary_frame().set_axis(curve.doses)


# Replicates


def collect[Case](
    trial: Callable[[Case, int], pd.DataFrame],
    cases: Sequence[Case],
    reps: int,
    n_jobs: int | None,
    label: str = "Replicates",
) -> pd.DataFrame:
    """The frames of ``trial(case, rep)``, run in parallel and stacked, with `case_number` and `rep` in front."""
    check_count("reps", reps, 1)
    if not cases:
        raise gv.InputError("cases is empty. Name at least one.")

    tasks = list(product(range(len(cases)), range(reps)))
    frames = parallel_map(lambda task: trial(cases[task[0]], task[1]), tasks, n_jobs=n_jobs, label=label)
    return stacked(dict(zip(tasks, frames, strict=True)), "case_number", "rep")


def replicate(
    trial: Callable[[Generator], pd.DataFrame], label: str, reps: int, seed: int, n_jobs: int | None
) -> pd.DataFrame:
    """The frames of one experiment, repeated on the random numbers of each pair ``(seed, rep)``."""
    runs = collect(lambda _, rep: trial(stream(seed, rep)), [label], reps, n_jobs, label)
    return runs.drop(columns="case_number")


def stacked(frames: dict, *names: str) -> pd.DataFrame:
    """One frame, whose first columns hold the key that each row came from."""
    return pd.concat(frames, names=list(names)).reset_index(list(names)).reset_index(drop=True)


def run(scenarios: Labelled[Scenario], by: Sequence[str], reps: int, seed: int, n_jobs: int | None) -> pd.DataFrame:
    """A row for each estimate in each replicate (`rep`), with its `truth` and the columns of `score`.

    `by` names the columns for the labels: those of the scenarios, and then those of their analyses.
    """

    def trial(case: tuple[tuple, Scenario], rep: int) -> pd.DataFrame:
        scenario_label, scenario = case
        answers = _analyse(scenario, scenario.draw(seed, rep))
        return pd.DataFrame(
            row | dict(zip(by, scenario_label + label, strict=True)) for label, rows in answers.items() for row in rows
        )

    return score(collect(trial, list(_by_label(scenarios).items()), reps, n_jobs))


def _by_label[Item](items: Labelled[Item]) -> dict[tuple, Item]:
    if not isinstance(items, Mapping):
        return {(): items}
    return {label if isinstance(label, tuple) else (label,): item for label, item in items.items()}


def _analyse(scenario: Scenario, data: Any) -> dict[tuple, list[Row]]:
    """The rows of each analysis. One that is refused, or whose fit is, has a single row of gaps."""
    analyses: dict[tuple, Analysis] = _by_label(scenario.analyses)
    refusals = (gv.InputError,) if scenario.may_refuse else ()
    answers = {label: [dict.fromkeys([*ANSWER, "truth"], np.nan)] for label in analyses}

    with quietly(), suppress(*refusals):
        fit = scenario.fit(data)
        for label, analysis in analyses.items():
            with suppress(*refusals):
                answers[label] = _beside_truth(analysis.estimates(fit), analysis.truth)
    return answers


def _beside_truth(estimates: Row | pd.Series | pd.DataFrame, truth: Any) -> list[Row]:
    """The estimates, each with its `truth`. `band` is whether the band, if there is one, holds it throughout."""
    if not isinstance(estimates, pd.DataFrame):
        return [dict(estimates) | {"truth": truth}]

    # Plain rows, since pandas would take as long over them as a quick study takes over its fit.
    truths = np.broadcast_to(truth(estimates.index) if callable(truth) else truth, len(estimates))
    names = [*estimates.columns, "truth"]
    rows = [dict(zip(names, values, strict=True)) for values in np.c_[estimates.to_numpy(float), truths].tolist()]
    if "band_lower" not in names:
        return rows
    holds = all(row["band_lower"] <= row["truth"] <= row["band_upper"] for row in rows)
    return [row | {"band": float(holds)} for row in rows]


# Tables


def score(runs: pd.DataFrame) -> pd.DataFrame:
    """Add each estimate's `error`, its `square`, the interval's `length`, and whether it `covered` the truth.

    An estimate with no interval counts as not covered. A refusal has gaps.
    """
    error = runs["estimate"] - runs["truth"]
    covered = runs["truth"].between(runs["ci_lower"], runs["ci_upper"])
    return runs.assign(
        error=error,
        square=error**2,
        covered=covered.astype(float).mask(runs["estimate"].isna()),
        length=runs["ci_upper"] - runs["ci_lower"],
    )


def average(runs: pd.DataFrame, by: Sequence[str], columns: Sequence[str]) -> pd.DataFrame:
    """The columns' means in each group. Each data set counts once, however many estimates it has."""
    values = runs.set_index([*by, "rep"])[list(columns)].astype(float)
    by_data_set = values.groupby([*by, "rep"], sort=False).mean()
    return by_data_set.groupby(list(by), sort=False).mean()


def summarize(runs: pd.DataFrame, by: Sequence[str]) -> pd.DataFrame:
    """A row for each group of scored runs.

    `refused` counts the replicates with no estimate, and the other figures are over the rest: the errors' mean
    (`bias`), `sd`, `rmse` and `worst`, the mean `std_err`, and the intervals' `coverage` and mean `length`.
    `band` is the coverage of any band, and `rejects` how often any test does.
    """
    runs = runs.assign(refused=runs["rep"].where(runs["estimate"].isna()), size=runs["error"].abs())
    table = runs.groupby(list(by), sort=False).agg(
        refused=("refused", "nunique"),
        bias=("error", "mean"),
        sd=("error", "std"),
        rmse=("square", "mean"),
        worst=("size", "max"),
        std_err=("std_err", "mean"),
        coverage=("covered", "mean"),
        length=("length", "mean"),
    )
    verdicts = ["band", "rejects"]  # which are gaps for analyses that have none
    shares = average(runs.reindex(columns=[*by, "rep", *verdicts]), by, verdicts)
    return table.assign(rmse=np.sqrt(table["rmse"]), **shares)


def evaluate(
    scenarios: Labelled[Scenario], by: Sequence[str], reps: int, seed: int, n_jobs: int | None
) -> pd.DataFrame:
    """`run` the scenarios, and `summarize` each analysis of each."""
    return summarize(run(scenarios, by, reps, seed, n_jobs), by)
