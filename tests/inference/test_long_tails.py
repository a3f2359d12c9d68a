import numpy as np
import pytest
from scipy import stats

import gpsvar as gv
from gpsvar.inference.small_samples import excess_over_poisson, long_tails
from gpsvar.studies.skewed_costs import EFFECT, SLOPE, base_mean, simulate, skewed_costs


def test_the_spread_and_kurtosis_are_those_of_a_scaled_exponential():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 100_000)
    tails = long_tails(np.exp(x) * (rng.exponential(size=len(x)) - 1), [x, 2 * x, 0 * x], np.ones(len(x)))
    np.testing.assert_allclose(tails.sd, np.exp(x), rtol=0.05)
    assert tails.kurtosis == pytest.approx(6, abs=0.6)


def test_symmetric_or_no_residuals_are_left_alone():
    rng = np.random.default_rng(0)
    x, noise = rng.standard_normal((2, 2000))
    for residuals in (noise, noise * np.exp(x), rng.standard_t(4, 2000), 0 * noise):
        assert long_tails(residuals, [x], np.ones(2000)) is None


def test_the_curves_errors_ignore_the_costs_unit_and_sign():
    data = simulate(np.random.default_rng(0), 1.5, 800)
    design = gv.GPSModel.from_formula("dose ~ x + z", data).fit().weight()
    plain, other = (design.dose_response(y).summary_frame()["std_err"] for y in ("cost", "I(7 - 1000 * cost)"))
    np.testing.assert_allclose(other, 1000 * plain, rtol=1e-4)


def test_a_costly_arm_lends_the_other_no_spread():
    data = simulate(np.random.default_rng(0), 1)
    data["dear"] = data["bill"] * np.where(data["treated"], 100, 1)
    design = gv.PropensityModel.from_formula("treated ~ x + z", data).fit().weight()
    usual, dear = (design.effect(f"{y} ~ x + z").summary_frame()["std_err"] for y in ("bill", "dear"))
    assert dear["control"] == pytest.approx(usual["control"], rel=0.05)


def test_the_studys_truth_is_the_mean_of_its_costs():
    data = simulate(np.random.default_rng(0), 1, 400_000)
    assert np.mean(data["cost"] / np.exp(SLOPE * (data["dose"] - 8))) == pytest.approx(base_mean(1), rel=0.01)
    assert np.mean(data["bill"] / np.exp(EFFECT * data["treated"])) == pytest.approx(base_mean(1), rel=0.01)


@pytest.mark.slow
def test_the_band_covers_a_skewed_cost_more_often_than_the_sandwichs_own(monkeypatch):
    moderated = skewed_costs(reps=50, log_sds=[1.5])["band"].item()
    monkeypatch.setattr("gpsvar.inference.small_samples.LONG", np.inf)
    assert moderated >= 0.92
    assert moderated > skewed_costs(reps=50, log_sds=[1.5])["band"].item()


@pytest.mark.parametrize("mean", [0.01, 0.3, 20])
def test_counts_of_events_have_no_excess_and_log_normal_costs_have(mean):
    rng = np.random.default_rng(0)
    means = mean * np.exp(0.3 * rng.normal(size=20_000))
    assert excess_over_poisson(rng.poisson(means) - means, means) == 0
    residuals = means * (rng.lognormal(-0.5, 1, 20_000) - 1)
    assert excess_over_poisson(residuals, means) == pytest.approx(stats.kurtosis(residuals / means**0.5), rel=0.02)
