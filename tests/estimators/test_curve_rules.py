"""Each rule of the default curve, in a case that goes wrong without it."""

import re

import numpy as np
import pandas as pd
import pytest

import gpsvar as gv
from tests.analyses import fit
from tests.estimators.cohorts import cohort, rms, said


def share(curve):
    return float(re.search(r"correction has a weight of ([\d.]+)", said(curve))[1])


def test_a_right_model_takes_little_of_the_correction():
    data, rng = cohort(600)
    design = fit("dose", data.assign(dose=data.dose + data.x), "x + z").weight()
    assert np.mean([share(design.dose_response(data.x + rng.normal(size=600))) for _ in range(8)]) < 0.5


def test_a_wrong_model_takes_nearly_all_of_the_correction(monkeypatch):
    monkeypatch.setattr("gpsvar.outcome.mars.search.ROUNDS", 0)  # so that the model misses the square
    rng = np.random.default_rng(0)
    x, spread, noise = rng.uniform(-1.7, 1.7, (3, 4000))
    dose = np.exp(0.25 * x**2) * rng.normal(size=4000) + 0.1 * spread
    data = pd.DataFrame({"x": x, "dose": dose, "y": x**2 + 0.3 * noise})
    curve = fit("dose", data, "x", variance="~ I(x^2)").weight().dose_response("y", doses=[0, 2.5])
    assert share(curve) > 0.9
    assert abs(curve.contrast(2.5, 0).estimate) < 0.25


def test_a_share_of_the_correction_brings_that_share_of_its_variance(monkeypatch):
    # The influence is then linear in the share's root, and the variance a parabola in it.
    design, frames = fit("dose", cohort(400)[0], "x + z").weight(), []
    for root in np.linspace(0, 1, 4):
        monkeypatch.setattr("gpsvar.estimators.dose_response._correction_share", lambda *_, root=root: root**2)
        frames.append(design.dose_response("along", doses=[8], bandwidth=0.3).summary_frame())
    estimates, errors = pd.concat(frames)[["estimate", "std_err"]].to_numpy().T
    assert estimates == pytest.approx(estimates[0] + np.linspace(0, 1, 4) ** 2 * (estimates[3] - estimates[0]))
    assert errors[3] > 1.1 * errors[0]
    assert np.diff(errors**2, 3) == pytest.approx(0, abs=1e-9)


def test_a_dose_without_events_gets_half_of_one():
    rng = np.random.default_rng(0)
    dose = np.arange(300) % 3
    data = {"dose": dose, "event": (dose > 0) & (rng.random(300) < 0.3)}
    curve = fit("dose", data, "1").weight().dose_response("event ~ 1", doses=[0], bandwidth=0.01)
    assert curve.summary_frame().estimate.iloc[0] == pytest.approx(0.5 / 101)


def errors_along(dose, shape, noise, doses, draws):
    """Of the outcome model's own curve at the rows nearest some doses, over several outcomes."""
    rng, design = np.random.default_rng(1), gv.GPSModel.from_formula("dose ~ 1", {"dose": dose}).fit().weight()
    rows = np.abs(dose[:, None] - doses).argmin(axis=0)
    for _ in range(draws):
        curve = design.dose_response(pd.Series(shape(dose) + rng.normal(0, noise, len(dose))), doses=doses)
        yield (curve.outcome_model.fittedvalues - shape(dose))[rows]


def test_two_corners_both_stay_sharp():
    dose = np.random.default_rng(0).uniform(-2, 2, 10_000)
    errors = errors_along(dose, lambda w: 2 * np.clip(w, -0.4, 0.4), 1, np.linspace(-1.8, 1.8, 50), 10)
    assert rms(list(errors)) < 0.031


def test_a_skewed_dose_is_smoothed_along_its_log():
    dose = np.exp(1.5 * np.random.default_rng(0).normal(size=2000))
    errors = errors_along(dose, np.log, 1, np.exp(np.linspace(-2.4, 2.4, 50)), 8)
    assert rms(list(errors)) < 0.06


def test_noise_shared_by_a_cluster_is_not_taken_for_bends():
    site, wiggles = np.arange(60).repeat(30), []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        dose, shared = rng.uniform(-2, 2, (2, 60))[:, site]
        data = {"site": site, "dose": dose, "y": shared + 0.5 * rng.normal(size=1800)}
        curve = fit("dose", data, "1", variance="~ 1", cluster="site").weight().dose_response("y")
        wiggles.append(rms(curve.outcome_model.fittedvalues))
    assert rms(wiggles) < 0.4  # the clusters' own means are off by 1.15


def test_one_large_cost_does_not_pass_for_two_jumps():
    """Uncut, it puts a spike of 27 in a curve that is level at 3.1."""
    rng = np.random.default_rng(32)
    x, spread, noise = rng.normal(size=(3, 1000))
    data = pd.DataFrame({"x": x, "dose": 0.5 * x + spread, "cost": np.exp(1.5 * noise)})
    design = gv.GPSModel.from_formula("dose ~ x", data).fit().weight()
    curve = design.dose_response("cost", doses=np.linspace(-1.5, 1.5, 61)).summary_frame()
    assert np.abs(curve.estimate - np.exp(1.5**2 / 2)).max() < 2


def test_a_window_in_a_thin_tail_widens_to_hold_several_rows():
    """Windows of a row or two miss in 6 of these 60 intervals."""
    misses = 0
    for rng in map(np.random.default_rng, range(30)):
        x = rng.normal(size=300)
        data = pd.DataFrame({"x": x, "dose": 0.3 * x + rng.standard_t(4, size=300), "y": rng.normal(size=300)})
        design = gv.GPSModel.from_formula("dose ~ x", data).fit().weight()
        curve = design.dose_response("y ~ 1", doses=np.quantile(data.dose, [0.01, 0.99])).summary_frame()
        misses += np.sum((curve.ci_lower > 0) | (curve.ci_upper < 0))
    assert misses <= 3
