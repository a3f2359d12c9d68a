import numpy as np
import pandas as pd
import pytest
from scipy import linalg, stats

import gpsvar as gv
from tests.analyses import TERMS, assert_same, fit


@pytest.mark.parametrize("estimand", ["ATE", "ATT", "ATC", "ATO"])
def test_table_equals_cobalts(sample, expected, estimand):
    design = fit("binary", sample).weight(estimand=estimand)
    wanted = pd.DataFrame(expected["balance"][estimand], dtype=float).T
    wanted.index = wanted.index.str.replace(r"region_(.*)", r"region[\1]", regex=True)
    for report in (design.balance(), gv.balance(f"a ~ {TERMS}", sample, weights=design.weights, estimand=estimand)):
        assert set(report.table.index) == set(wanted.index)
        np.testing.assert_allclose(report.table.loc[wanted.index, wanted.columns], wanted, atol=1e-9)
        assert report.max_abs == pytest.approx(wanted.after.abs().max(), abs=1e-9)


def test_table_one_and_both_levels_of_a_factor(sample):
    data = sample.assign(male=sample.male.map({0: "F", 1: "M"}), x2=sample.x2.round())
    report = gv.balance("a ~ male + x2", data)
    table, (controls, treated) = report.table, (part for _, part in data.groupby("a"))
    assert table.loc["male[F]", "mean_treated_before"] == pytest.approx((treated.male == "F").mean())
    assert table.loc["male[F]", "before"] == -table.loc["male[M]", "before"]
    assert table.loc["x2", "sd_control_before"] == pytest.approx(controls.x2.std())
    assert table.loc["x2", "ks_before"] == pytest.approx(stats.ks_2samp(treated.x2, controls.x2).statistic)
    assert list(report.counts.rows) == [len(treated), len(controls)]
    assert not report.balanced
    assert gv.balance("a ~ male + x2", data, threshold=0.5).balanced


def test_dose_table_by_dense_formulas(sample):
    x, w, dose = sample[["x1", "x2", "x3"]].to_numpy(), sample.sw.to_numpy(), sample.dose.to_numpy()
    covariance = np.cov([*x.T, dose, (dose - np.average(dose, weights=w)) ** 2], aweights=w)
    r = covariance / np.sqrt(np.outer(np.diag(covariance), np.diag(covariance)))
    report = gv.balance("dose ~ x1 + x2 + x3", sample, weights="sw")
    assert_same(report.table.before, sample[["x1", "x2", "x3"]].corrwith(sample.dose))
    assert_same(report.table.after, r[:3, 3])
    assert_same(report.table.spread_correlation_after, r[:3, 4])
    assert_same(report.table.whitened_correlation_after, np.linalg.solve(linalg.sqrtm(r[:3, :3]), r[:3, 3]))


def test_balance_along_the_dose_shows_what_correlations_hide():
    rng = np.random.default_rng(0)
    x = rng.normal(size=20_000)
    report = gv.balance("dose ~ x", {"x": x, "dose": np.exp(0.5 * x) * rng.normal(size=len(x))})
    assert report.max_abs < 0.01
    assert not report.balanced
    assert report.table.spread_correlation_after["x"] > 0.3
    assert report.by_dose.x.iloc[[0, -1]].min() > 0.3 > -0.2 > report.by_dose.x.iloc[25]


def test_other_terms_and_subgroups(sample, kind):
    design = fit(kind, sample).weight()
    name = "a" if kind == "binary" else "dose"
    wanted = gv.balance(f"{name} ~ I(x1**2) + sw", sample, weights=design.weights).table
    pd.testing.assert_frame_equal(design.balance(terms="~ I(x1^2) + sw").table, wanted)
    pd.testing.assert_frame_equal(design.balance(terms=["I(x1**2)", "sw"]).table, wanted)
    table = design.balance(by="male").table
    assert table.index.names == ["male", "covariate"]
    assert_same(
        table.loc[1].before, gv.balance(f"{name} ~ x1 + x2 + x3 + region", sample[sample.male == 1]).table.before
    )


@pytest.mark.parametrize(("weights", "message"), [("x1", "cannot be negative"), ("a", "must differ in 'a'")])
def test_bad_weights(sample, weights, message):
    with pytest.raises(gv.InputError, match=message):
        gv.balance("a ~ x2", sample, weights=weights)


def test_ks_with_ties_across_many_blocks():
    rng = np.random.default_rng(0)
    a = rng.random(30_000) < 0.4
    data = pd.DataFrame({"a": a, "x": rng.normal(0.1 * a), "few": rng.poisson(0.5 + 0.1 * a)})
    wanted = [stats.ks_2samp(data[name][a], data[name][~a]).statistic for name in ("x", "few")]
    assert_same(gv.balance("a ~ x + few", data).table.ks_before, wanted, 1e-9)
