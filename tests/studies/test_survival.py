import numpy as np
import pytest
from statsmodels.duration.survfunc import SurvfuncRight

import gpsvar as gv
from gpsvar.studies.survival import (
    CASES,
    PROCESSES,
    Case,
    simulate,
    survival_accuracy,
    true_curve,
    true_risks,
    true_time_lost,
)

TERMS = "x1 + x2 + x3 + x4 + x5"
Z, WEIGHTS = np.polynomial.hermite_e.hermegauss(40)
FRAILTY, WEIGHTS = Z * np.linalg.norm([0.5, 0.4, 0.3, 0.3]), WEIGHTS / WEIGHTS.sum()


def test_true_risks_and_time_lost_are_those_of_quadrature():
    rates, times = np.exp(FRAILTY - 1) / 5, np.array([1, 5, 10])
    risks = -np.expm1(-np.outer(times, rates))
    assert true_risks("dependent censoring", 1, times) == pytest.approx(risks @ WEIGHTS, abs=0.0015)
    assert true_time_lost("dependent censoring", 1) == pytest.approx(5 - risks[1] / rates @ WEIGHTS, abs=0.005)


@pytest.mark.slow
def test_the_true_curve_is_that_of_quadrature():
    doses = np.array([-0.4, 0.6, 1.4])
    risks = -np.expm1(-np.exp(FRAILTY - 0.4 * doses[:, None] - 0.6)) @ WEIGHTS
    assert true_curve("dependent censoring", doses) == pytest.approx(risks, abs=0.0015)


def test_the_crossing_hazards_make_the_risks_cross():
    early, late = true_risks("crossing hazards", 1, [2, 9]) - true_risks("crossing hazards", 0, [2, 9])
    assert early > 0.05 and late < -0.05


def test_the_censored_data_have_the_true_risks():
    data = simulate("no effect", 0, n=40_000)
    curve = SurvfuncRight(data["time"], data["status"])
    some = slice(1000, None, 3000)
    assert 1 - curve.surv_prob[some] == pytest.approx(true_risks("no effect", 0, curve.surv_times[some]), abs=0.01)


def test_fifty_events_are_about_fifty():
    assert simulate("50 events", 0, n=100_000)["status"].sum() / 100 == pytest.approx(50, abs=5)


def test_a_case_is_the_analysis_that_it_names():
    data = simulate("competing cause", 5)
    design = gv.PropensityModel.from_formula(f"a ~ {TERMS}", data).fit().weight()
    treated = design.survival(f"Surv(time, status) ~ {TERMS}", cause=1).summary_frame().xs("treated", level=1)
    table = survival_accuracy(reps=1, seed=5, cases=[Case("competing cause", terms="~ .")]).droplevel([0, 1, 2])
    errors = treated["estimate"] - true_risks("competing cause", 1, treated.index)
    assert table.loc["treated", ["bias", "std_err"]].tolist() == pytest.approx(
        [errors.mean(), treated["std_err"].mean()]
    )
    assert (table["rmse"] < 3 * table["std_err"]).all()


@pytest.mark.slow
def test_doses_matching_and_the_hazard_ratio_reach_the_table():
    table = survival_accuracy(reps=2, cases=[Case("dependent censoring", "dose", "~ ."), CASES[-1]])
    assert {"curve", "hazard ratio"} <= set(table.index.unique("quantity"))
    assert (table["rmse"] < 3 * table["std_err"]).all()


def test_every_scenario_is_run_for_arms_and_doses():
    assert {case[:2] for case in CASES} >= {(name, design) for name in PROCESSES for design in ("weights", "dose")}


@pytest.mark.parametrize(
    ("case", "words"), [("whole yeers", "Did you mean 'whole years'"), (Case("no effect", "strata"), "design")]
)
def test_bad_cases_are_explained(case, words):
    with pytest.raises(gv.InputError, match=words):
        survival_accuracy(reps=1, cases=[case])
