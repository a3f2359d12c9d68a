"""Forward selection of the variance's terms."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gpsvar as gv
from gpsvar.data.errors import GpsvarWarning


def simulate(n, sd, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"a": rng.normal(5, 1, n) - 20, "b": rng.lognormal(0, 0.7, n), "c": rng.normal(size=n)})
    data["group"] = rng.choice(list("pqr"), n)
    return data.assign(dose=data["a"] + sd(data) * rng.standard_normal(n))


def auto(data, **options):
    return gv.GPSModel.from_formula("dose ~ a + b + c + group", data, **options).fit()


def test_finds_a_square_a_log_and_a_level_and_names_them():
    data = simulate(5000, lambda d: np.exp(0.15 * (d["a"] + 15) ** 2 + 0.5 * (d["group"] == "p")) * d["b"] ** 0.5)
    fit = auto(data)
    zero = data["b"].min() - 0.1 * (data["b"].mean() - data["b"].min())
    log = f"log(b - {zero:.3f})" if zero > 0 else f"log(b + {-zero:.3f})"
    truth = {"I(center(a) ** 2)": 0.15, log: 0.5, "group[p]": 0.5}
    truth["b"] = 0  # selection only goes forward, and b scores before its log does
    assert fit.theta.to_dict() == pytest.approx(truth, abs=0.05)
    assert all(name in fit.summary().as_text() for name in truth)
    columns = data.assign(p=data["group"] == "p", c0=data["b"] - zero)
    written = auto(columns, variance="~ I(center(a) ** 2) + log(c0) + p + b")
    assert_allclose(fit.fitted_sd, written.fitted_sd, rtol=1e-8)
    assert_allclose([fit.sigma, fit.bse[f"theta[{log}]"]], [written.sigma, written.bse["theta[log(c0)]"]])
    assert np.isfinite(fit.predict(data.head().assign(b=-1), which="sd")).all()
    assert_allclose(fit.predict(data.head(), which="sd"), fit.fitted_sd.head())


def test_usually_keeps_a_constant_variance():
    assert np.mean([auto(simulate(200, lambda d: 1, seed)).theta.empty for seed in range(100)]) >= 0.86


def test_a_spread_that_clusters_share_is_not_put_down_to_their_covariates():
    def chosen(seed, **options):
        rng = np.random.default_rng(seed)
        site = np.repeat(np.arange(40), 30)
        data = pd.DataFrame({"site": site, "x": rng.normal(size=40)[site]})
        data["dose"] = rng.lognormal(0, 0.4, 40)[site] * rng.standard_normal(1200)
        fit = gv.GPSModel.from_formula("dose ~ x", data, **options).fit()
        return not fit.theta.empty, fit.test_variance().pvalue < 0.05

    assert np.all(np.mean([chosen(seed) for seed in range(30)], axis=0) > 0.4)
    assert np.all(np.mean([chosen(seed, cluster="site") for seed in range(30)], axis=0) < 0.2)


def test_never_sets_apart_fewer_than_twenty_rows():
    data = simulate(3000, lambda d: np.where(d["group"] == "p", 2, 1))
    data.loc[data["group"] == "r", "group"] = "q"
    data.loc[:9, "group"] = "r"
    data.loc[:9, "dose"] += np.tile([-8, 8], 5)
    assert auto(data).fitted_sd.round(9).value_counts().min() >= 20


def test_a_level_with_one_dose_is_left_out_with_a_warning():
    data = simulate(600, lambda d: 1).assign(dose=lambda d: np.where(d["group"] == "p", 0, d["dose"] + 15))
    with pytest.warns(GpsvarWarning, match=r"left out 'group\[.*does not vary"):
        fit = gv.GPSModel.from_formula("dose ~ group", data).fit()
    assert fit.converged and fit.fitted_sd.min() > 0.1


def test_few_clusters_seldom_find_a_term_in_a_constant_variance():
    """By the clusters' own estimate of the scores' variance, nearly a third of these samples would."""
    found = 0
    for rng in map(np.random.default_rng, range(30)):
        data = pd.DataFrame(rng.normal(size=(400, 5))).add_prefix("x")
        data = data.assign(dose=data.x0 + rng.normal(size=400), site=np.arange(400) // 50)
        found += len(gv.GPSModel.from_formula("dose ~ x0 + x1 + x2 + x3 + x4", data, cluster="site").fit().theta) > 0
    assert found <= 4
