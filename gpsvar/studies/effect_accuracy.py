"""How close the effect of a binary treatment comes to the truth, and how often its interval holds."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import pandas as pd

import gpsvar as gv
from gpsvar.studies.effect_scenarios import SCENARIOS, simulate, truth
from gpsvar.studies.intervals import Row, answer, attempt, collect, main_effects, summarize


class Case(NamedTuple):
    """A key of `SCENARIOS`, the argument of ``effect``, and the estimand. ``"y ~ ."`` writes out every covariate."""

    scenario: str
    outcome: str = "y"
    estimand: str = "ATE"


FEW_EVENTS = ("rare", "few events")
SMALL_ARM = ("few treated", "20 treated")
CLUSTERED = ("sites", "10 clusters", "unequal clusters", "one large cluster", "clustered events", "within clusters")
CASES = (
    *(Case(name) for name in SCENARIOS),
    *(Case(name, estimand="ATT") for name in ("exponential", "common events", "few events", "20 treated")),
    *(Case(name, outcome) for outcome in ("y ~ .", "y ~ 1") for name in (*FEW_EVENTS, *SMALL_ARM, *CLUSTERED)),
)


def _replicate(seed: int, case: Case, rep: int) -> list[Row]:
    data = simulate(case.scenario, seed + rep)
    terms = main_effects(data)
    site, weight, years = (name if name in data else None for name in ("site", "weight", "years"))

    def analysis() -> list[Row]:
        fit = gv.PropensityModel.from_formula(f"a ~ {terms}", data, cluster=site, sampling_weights=weight).fit()
        outcome = case.outcome.replace("~ .", f"~ {terms}")
        return [answer(fit.weight(estimand=case.estimand).effect(outcome, person_time=years))]

    return [case._asdict() | row for row in attempt(analysis)]


def effect_accuracy(
    *, reps: int = 400, seed: int = 0, n_jobs: int | None = None, cases: Sequence[Case | str] = CASES
) -> pd.DataFrame:
    """A row for each case, over the data sets with seeds from `seed` to ``seed + reps − 1``.

    The design is weighting by a GLM of main effects. A scenario's name stands for its default case. `refused`
    counts the data sets with no estimate, and the other figures are over the rest.
    """
    chosen = [Case(case) if isinstance(case, str) else case for case in cases]
    truths = {case: truth(case.scenario, case.estimand) for case in chosen}
    runs = collect(partial(_replicate, seed), chosen, reps, n_jobs)
    table = summarize(runs.assign(truth=[truths[case] for case in runs["case"]]), list(Case._fields))
    return table[["bias", "rmse", "std_err", "coverage", "length", "refused"]]
