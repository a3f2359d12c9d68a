from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import gpsvar as gv
from gpsvar.studies.runner import ANSWER, Analysis, Scenario, average, evaluate, run, score, summarize


def interval(estimate):
    return {"estimate": estimate, "std_err": 1, "ci_lower": estimate - 2, "ci_upper": estimate + 2}


def fail(error):
    def step(_):
        raise error

    return step


NORMAL = Scenario(lambda rng: rng.normal(), Analysis(interval, truth=0))


def test_the_summary_is_over_the_answers_given():
    answers = [[2, 1, 0, 4], [-2, 2, -3, -1], [1, 3, np.nan, np.nan], [np.nan] * 4]
    runs = pd.DataFrame(answers, columns=ANSWER).assign(case="one", rep=range(4), truth=1)
    expected = {"refused": 1, "bias": -2 / 3, "sd": np.sqrt(13 / 3), "rmse": np.sqrt(10 / 3), "worst": 3}
    expected |= {"std_err": 2, "coverage": 1 / 3, "length": 3}
    assert summarize(score(runs), ["case"]).loc["one"].dropna().to_dict() == pytest.approx(expected)


def test_each_data_set_counts_once_in_an_average():
    runs = pd.DataFrame({"case": "one", "rep": [0, 0, 0, 1], "band": [True, True, True, False]})
    assert average(runs, ["case"], ["band"])["band"].item() == 0.5


@pytest.mark.parametrize(
    ("options", "seeds"),
    [
        ({}, [[5, 0], [5, 1]]),
        ({"consecutive_seeds": True}, [5, 6]),
        ({"key": (9, "ab")}, [[5, 0, 9, 97, 98], [5, 1, 9, 97, 98]]),
    ],
)
def test_a_replicate_has_the_seed_that_its_scenario_names(options, seeds):
    runs = run({"normal": replace(NORMAL, **options)}, ["case"], reps=2, seed=5, n_jobs=None)
    assert runs["estimate"].tolist() == [np.random.default_rng(seed).normal() for seed in seeds]


def test_a_refusal_is_counted_against_what_it_stops():
    analyses = {"refused": Analysis(fail(gv.InputError()), 0), "answered": NORMAL.analyses}
    scenario = replace(NORMAL, analyses=analyses, may_refuse=True)
    scenarios = {"fitted": scenario, "not fitted": replace(scenario, fit=fail(gv.InputError()))}
    table = evaluate(scenarios, ["case", "analysis"], reps=3, seed=0, n_jobs=None)
    assert table["refused"].tolist() == [3, 0, 3, 3]
    assert table["coverage"].isna().tolist() == [True, False, True, True]


@pytest.mark.parametrize(("error", "may_refuse"), [(np.linalg.LinAlgError, True), (gv.InputError, False)])
def test_a_fault_is_not_taken_for_a_refusal(error, may_refuse):
    scenario = replace(NORMAL, analyses=Analysis(fail(error()), 0), may_refuse=may_refuse)
    with pytest.raises(error):
        run(scenario, [], reps=1, seed=0, n_jobs=None)


def test_a_band_fails_if_it_misses_anywhere():
    frame = pd.DataFrame(0.0, [1, 2], [*ANSWER, "band_lower"]).assign(band_upper=1)
    truths = {"inside": [0.5, 0.5], "outside at the second dose": lambda doses: doses - 0.5}
    scenario = Scenario(lambda rng: frame, {name: Analysis(lambda data: data, true) for name, true in truths.items()})
    assert evaluate(scenario, ["truth is"], reps=1, seed=0, n_jobs=None)["band"].tolist() == [1, 0]
