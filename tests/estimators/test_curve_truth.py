"""The curve against known truths, on samples large enough for a bias to show."""

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression

import gpsvar as gv
from gpsvar.studies.doses import TERMS, simulate, truth


def fit(data, **options):
    return gv.GPSModel.from_formula(f"w ~ {TERMS}", data, **options).fit()


def check(design, true, outcome="y", *, within, **options):
    frame = design.dose_response(outcome, doses=true.index, **options).summary_frame(alpha=0.01).set_axis(true.index)
    assert true.between(frame["band_lower"], frame["band_upper"]).all()
    assert (frame["estimate"] - true).abs().max() < within


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "within"),
    [("misfit", 0.2), ("wrong GPS", 0.08), ("kink", 0.08), ("skewed dose", 0.08), ("binary outcome", 0.03)],
)
def test_the_default_finds_the_curve(name, within):
    check(fit(simulate(name, 20_000, 0)).weight(), truth(name), within=within)


def test_rates_with_person_time():
    name = "overdispersed counts"
    check(fit(simulate(name, 20_000, 0)).weight(), truth(name), within=0.06, person_time="years")


def test_sampling_weights_restore_the_population():
    name = "sampling weights"
    check(fit(simulate(name, 40_000, 0), sampling_weights="weight").weight(), truth(name), within=0.1)


def test_the_design_corrects_an_outcome_model_that_omits_a_confounder():
    data, true, outcome = simulate("plain", 20_000, 0), truth("plain"), "y ~ x2 + x3 + x4 + x5 + x6"
    check(fit(data).weight(), true, outcome, within=0.12)
    blind = gv.GPSModel.from_formula(outcome.replace("y", "w"), data).fit().weight()
    assert (
        np.abs(blind.dose_response(outcome, doses=true.index).summary_frame()["estimate"].to_numpy() - true).max() > 0.4
    )


def test_the_curve_bends_between_heaps():
    doses = np.array([-1.5, -0.5, 0.5, 1.5])
    true = pd.Series(np.sin(doses) + 0.3 * doses + 0.4, index=doses)
    check(fit(simulate("heaped dose", 50_000, 0)).weight(), true, within=0.06)  # a straight line is off by 0.12


def test_a_learner_and_the_search_remove_confounding_that_straight_lines_miss(monkeypatch):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.uniform(-1, 1, (4000, 2)), columns=["a", "b"])
    ripple = np.sign(np.sin(9 * data.a)) * (1 + (data.b > 0))
    data["w"] = 0.4 * ripple + rng.normal(size=4000)
    data["y"] = data.w + ripple + rng.normal(0, 0.5, 4000)
    design = gv.GPSModel.from_formula("w ~ a + b", data).fit().weight()
    assert design.dose_response("y ~ a + b").contrast(1, -1)["estimate"] > 2.5
    assert design.dose_response("y").contrast(1, -1)["estimate"] == pytest.approx(2, abs=0.15)
    monkeypatch.setattr("gpsvar.outcome.mars.search.ROUNDS", 0)  # which leaves the work to the learner
    learned = design.dose_response("y", learner=HistGradientBoostingRegressor(max_iter=60, max_leaf_nodes=15), folds=3)
    assert learned.contrast(1, -1)["estimate"] == pytest.approx(2, abs=0.15)


def test_a_classifier_as_the_learner():
    name = "binary outcome"
    check(fit(simulate(name, 10_000, 0)).weight(), truth(name), within=0.04, learner=LogisticRegression(), folds=2)


def curve_of(outcome, seed, rows=1500):
    rng = np.random.default_rng(seed)
    x, spread, noise = rng.normal(size=(3, rows))
    data = pd.DataFrame({"x": x, "dose": 10 + x + 2 * spread}).assign(y=lambda d: outcome(d.dose) + x + noise)
    return gv.GPSModel.from_formula("dose ~ x", data, variance="~ 1").fit().weight(), data


@pytest.mark.parametrize(
    "truth",
    [lambda dose: 2.0 * (dose > 10.3), lambda dose: 2.0 * ((dose > 8.7) & (dose < 10.3)) + 0.2 * dose],
    ids=["one", "two"],
)
def test_a_jump_is_drawn_as_a_jump(truth):
    """A ramp would be off by about 1 at the doses beside it, where the error of a level is about 0.06."""
    doses = np.array([7, 8.6, 8.8, 10.2, 10.4, 13])
    frame = curve_of(truth, 0)[0].dose_response("y", doses=doses).summary_frame()
    assert np.abs(frame.estimate - truth(doses)).max() < 0.2
    assert ((frame.band_lower < truth(doses)) & (truth(doses) < frame.band_upper)).all()


def test_one_large_outcome_is_not_taken_for_two_jumps():
    data = curve_of(lambda dose: 0 * dose, 0)[1]
    row = (data.dose - 10).abs().idxmin()
    data.loc[row, "y"] += 15
    design = gv.GPSModel.from_formula("dose ~ x", data, variance="~ 1").fit().weight()
    assert abs(design.dose_response("y", doses=[data.dose[row]]).summary_frame().estimate.iloc[0]) < 0.2


@pytest.mark.parametrize("recorded", [np.round, lambda dose: dose + np.sign(dose - 10)], ids=["whole", "gap"])
def test_a_far_residual_leaves_the_errors_between_the_doses_alone(recorded):
    data = curve_of(lambda dose: 0 * dose, 0)[1].assign(dose=lambda d: recorded(d.dose.clip(8, 12)))
    far = data.assign(y=data.y + 6 * (data.index < 3))
    before, after = (
        gv.GPSModel.from_formula("dose ~ x", each, variance="~ 1").fit().weight().dose_response("y", doses=[9.5, 10.5])
        for each in (data, far)
    )
    assert (after.summary_frame().std_err < 2 * before.summary_frame().std_err).all()


def test_a_curve_may_jump_at_a_heap_at_the_top_dose():
    """Over ten data sets the mean error of the jump has a standard error of about 0.05. A ramp is short by 0.25."""

    def jump(seed):
        data = curve_of(lambda dose: 0.5 * (dose >= 12), seed, rows=800)[1]
        data = data.assign(dose=data.dose.clip(upper=12))
        design = gv.GPSModel.from_formula("dose ~ x", data, variance="~ 1").fit().weight()
        return design.dose_response("y", doses=[11.8, 12]).contrast(12, 11.8)["estimate"]

    assert np.mean([jump(seed) for seed in range(10)]) == pytest.approx(0.5, abs=0.15)
