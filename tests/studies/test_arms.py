import numpy as np
import pytest

import gpsvar as gv
from gpsvar.studies.arms import CASES, PROCESSES, Case, arms_coverage, effect_accuracy, effect_in, simulate, truth
from gpsvar.studies.runner import stream

SUMS = {
    "linear": 378.129038,
    "small": 43.136996,
    "dense": 533.136456,
    "kang-schafer": 209726.969617,
    "smooth": 29831.198752,
    "null": 715.019121,
    "few treated": 341.090748,
    "costs": 4471.716164,
    "rare": 15,
    "sites": 180.747777,
}


def test_data_sets_stay_the_same_so_that_versions_can_be_compared():
    assert {name: simulate(name, 0)["y"].sum() for name in SUMS} == pytest.approx(SUMS)


@pytest.mark.parametrize("name", PROCESSES)
def test_the_truth_is_that_of_the_outcomes_drawn(name):
    process = PROCESSES[name]
    data = process.draw(stream(0, name), 40_000)
    if process.ate is not None:
        assert effect_in(data, "ATE") == pytest.approx(process.ate, abs=0.05)
    for arm, rows in data.groupby("a"):
        for seen, expected in (("y", f"mean{arm}"), ("years", f"years{arm}")):
            if seen in rows:
                gaps = (rows[seen] - rows[expected]).groupby(rows.get("site", rows.index)).mean()
                assert abs(gaps.mean()) <= 4 * gaps.sem()


def test_the_rate_to_a_first_event_is_mean_events_over_mean_time():
    z, weights = np.polynomial.hermite_e.hermegauss(60)
    hazards = np.outer([0.1, 0.2], np.exp(z * np.linalg.norm([0.8, 0.4, 0.3, 0.3])))
    risks = 1 - np.exp(-5 * hazards)
    treated, control = (risks @ weights) / (risks / hazards @ weights)
    assert truth("first event") == pytest.approx(treated - control, rel=0.005)


def test_a_case_is_the_analysis_that_it_names():
    data = simulate("10 clusters", 5)
    fit = gv.PropensityModel.from_formula("a ~ x1 + x2 + x3 + x4", data, cluster="site").fit()
    effect = fit.weight(estimand="ATT").effect("y ~ x1 + x2 + x3 + x4")
    row = effect_accuracy(reps=1, seed=5, cases=[Case("10 clusters", "y ~ .", "ATT")]).iloc[0]
    assert [row["bias"], row["std_err"]] == pytest.approx(
        [effect.estimate - truth("10 clusters", "ATT"), effect.std_err]
    )


def test_weights_and_person_time_reach_the_estimator():
    table = effect_accuracy(reps=4, cases=["sampling weights", "populations"])
    assert (table["bias"].abs() < 2 * table["std_err"]).all()


def test_every_case_has_a_scenario():
    assert {case.scenario for case in CASES} == set(PROCESSES)


@pytest.mark.parametrize(
    ("cases", "words"), [(["smoth"], "Did you mean 'smooth'"), ([Case("null", "y", "ATO")], "estimand"), ([], "empty")]
)
def test_bad_cases_are_explained(cases, words):
    with pytest.raises(gv.InputError, match=words):
        effect_accuracy(reps=1, cases=cases)


@pytest.mark.slow
def test_three_arms_are_near_their_truths():
    table = arms_coverage(reps=2)
    assert (table["bias"].abs() < 3 * table["std_err"]).all()
    assert table["test_equal"].count() == 2
