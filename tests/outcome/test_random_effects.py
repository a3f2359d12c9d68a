"""Sparse covariates in the default outcome model, against fixed effects, closed forms and known truths."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import gpsvar as gv
from gpsvar.outcome.random_effects import PRIOR_DF, _log_spreads


def sites(count, size, *, level=1.0, slope=0.0, spread=0.0, seed=0):
    """A site's `level` goes with its mean dose, and its `slope` with the `spread` of its doses."""
    rng, site = np.random.default_rng(seed), np.arange(count).repeat(size)
    rate, kind = rng.normal(size=count)[site], np.resize([-1, 1], count)[site]
    dose = rng.normal(rate / 2, np.exp(spread * kind))
    mean = level * rate + (1 + slope * kind) * dose
    return pd.DataFrame({"site": pd.Categorical(site), "dose": dose, "mean": mean, "y": rng.normal(mean)})


def curve(data, doses=(-0.5, 0.5)):
    design = gv.GPSModel.from_formula("dose ~ site", data, variance="~ 1").fit().weight()
    return design.dose_response("y", doses=list(doses))


def rise(result):
    return np.diff(result.summary_frame()["estimate"])[0]


def distance(result, data):
    return np.sqrt(np.mean((result.outcome_model.fittedvalues - data["mean"]) ** 2))


def test_shrinking_small_sites_leaves_the_slope_of_fixed_effects():
    data = sites(1000, 4)
    within = data[["dose", "y"]] - data.groupby("site", observed=True)[["dose", "y"]].transform("mean")
    fixed = within["dose"] @ within["y"] / (within["dose"] @ within["dose"])
    assert rise(curve(data, (-1, 1))) / 2 == pytest.approx(fixed, abs=0.02)


def test_the_curve_counts_sites_by_their_rows_and_not_by_their_spread():
    data = sites(1000, 10, level=0, slope=0.5, spread=0.4)
    assert rise(curve(data, (-1, 1))) / 2 == pytest.approx(1, abs=0.03)


def test_each_site_has_its_own_slope():
    data = sites(100, 40, slope=1)
    assert distance(curve(data), data) < 1.2 * np.sqrt(2 / 40)  # that of a line in each site, by least squares


@pytest.mark.parametrize("sd", [0, 0.25, 1])
def test_sites_are_shrunk_by_the_share_of_noise_in_their_means(sd):
    data, rng = sites(400, 10, level=0), np.random.default_rng(1)
    data["y"] += rng.normal(0, sd, 400).repeat(10)
    shrunk = curve(data).outcome_model.summary_frame()["shrunk"].filter(regex=r"^site\[\d+\]$")
    assert len(shrunk) == 400
    noise = (data["y"] - data["mean"]).groupby(data["site"], observed=True)
    assert shrunk.mean() == pytest.approx(min(noise.var().mean() / (10 * noise.mean().var()), 1), abs=0.1)  # ANOVA's


def test_a_strong_flag_may_change_the_effect():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(1 * (rng.random((3000, 120)) < 0.04)).add_prefix("flag")
    formula, treated = "treated ~ " + " + ".join(data), rng.random(3000) < 0.5
    mean = treated * (1 + 5 * data["flag7"])
    data = pd.concat([data, pd.DataFrame({"treated": treated, "y": rng.normal(mean)})], axis=1)
    fitted = gv.PropensityModel.from_formula(formula, data).fit().weight().effect("y").outcome_model.fittedvalues
    assert (fitted - mean)[data["flag7"] == 1].abs().mean() < 0.4


def test_the_curve_forgets_the_order_of_rows_and_the_unit_of_dose():
    data = sites(120, 10, slope=0.5, spread=0.4)
    other = data.sample(frac=1, random_state=0).assign(dose=lambda frame: 50 + 10 * frame["dose"])
    columns = ["estimate", "std_err"]
    expected = curve(data).summary_frame()[columns]
    np.testing.assert_allclose(curve(other, (45, 55)).summary_frame()[columns], expected, rtol=1e-4)


def test_a_level_keeps_its_own_variance_as_far_as_its_rows_allow():
    rng, level = np.random.default_rng(0), np.arange(4).repeat([1, 2, 10, 200])
    values = pd.Series(rng.normal(0, 1 + level))
    groups = values.groupby(level)
    variance, df = groups.var().fillna(0), groups.size() - 1
    common = variance @ df / df.sum()
    moderated = (df * variance + PRIOR_DF * common) / (df + PRIOR_DF)
    members, residuals = sparse.csr_array(level[:, None] == np.arange(4)), values - groups.transform("mean")
    found = _log_spreads(members, residuals.to_numpy(), np.full(len(level), 3.0))
    np.testing.assert_allclose(found, np.log(moderated / common), atol=1e-12)


def test_a_trend_counts_the_rows_of_small_sites_in_full():
    """Half the rows are in sites of two with a slope of 2, and the others have none. Least squares gives 0.68."""
    rng, site = np.random.default_rng(0), np.r_[np.arange(3000) // 2, 1500 + np.arange(3000) // 50]
    dose = rng.normal(size=len(site))
    data = pd.DataFrame({"site": site, "dose": dose, "y": 2 * dose * (site < 1500) + rng.normal(0, 0.1, len(site))})
    design = gv.GPSModel.from_formula("dose ~ C(site)", data, variance="~ 1").fit().weight(rebalance=False)
    assert design.trend("y").estimate == pytest.approx(1, abs=0.1)
    assert design.trend("y ~ C(site)").estimate == pytest.approx(2 * 0.5 / (0.5 + 0.98), abs=0.1)


def test_scores_from_many_sites_are_held_fixed_beside_the_searched_model():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"site": rng.integers(100, size=3000), "a": rng.integers(2, size=3000), "y": rng.random(3000)})
    fit = gv.PropensityModel.from_formula("a ~ C(site)", data).fit()
    effect, given = fit.weight().effect("y"), gv.from_scores("a ~ C(site)", data, fit.scores).weight().effect("y")
    assert effect.std_err == pytest.approx(given.std_err, rel=1e-9)
    assert "treated the propensity scores as fixed" in effect.methods()


@pytest.mark.slow
def test_sites_that_confound_a_bend_leave_a_flat_curve_straight():
    """A site's outcome follows its mean dose's square. Without the bends' means, the error is 0.2."""
    bends = []
    for rng in map(np.random.default_rng, range(8)):
        site = np.repeat(np.arange(300), 4)
        x = rng.normal(size=1500)[300:]
        level = rng.normal(size=300)[site]
        spread, noise = rng.normal(size=(2, 1200))
        data = pd.DataFrame({"site": site, "x": x, "dose": level + 0.3 * x + spread, "y": x + level**2 / 2 + noise})
        design = gv.GPSModel.from_formula("dose ~ x + C(site)", data).fit().weight()
        bends.append(design.dose_response("y", doses=[-2, 0, 2]).summary_frame().estimate @ [0.5, -1, 0.5])
    assert np.sqrt(np.mean(np.square(bends))) < 0.15
