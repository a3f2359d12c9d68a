"""Inference and prediction from a fitted GPS model."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.iolib.summary2 import summary_col
from statsmodels.stats.diagnostic import het_breuschpagan

import gpsvar as gv
from gpsvar.data.errors import GpsvarWarning, InputError

FORMULA = "dose ~ x1 + x2 + x3 + male + region"


def fit_with(variance, data, formula=FORMULA, **options):
    return gv.GPSModel.from_formula(formula, data, variance=variance, **options).fit()


@pytest.fixture
def fit(sample):
    return fit_with("~ x1 + region", sample)


def test_parameters_are_named_and_can_be_tested_by_name(fit):
    names = ["theta[region[T.north]]", "theta[region[T.west]]", "theta[x1]", "sigma"]
    assert list(fit.params.index) == [*fit.beta.index, *names]
    assert fit.t_test("theta[x1] = 0").pvalue == pytest.approx(fit.pvalues["theta[x1]"])
    theta, covariance = fit.params[names[:2]], fit.cov_params().loc[names[:2], names[:2]]
    wald = theta @ np.linalg.solve(covariance, theta)
    assert fit.wald_test(", ".join(names[:2])).statistic == pytest.approx(wald)
    table = fit.wald_test_terms().table
    assert list(table.index[-3:]) == ["male", "theta[region]", "theta[x1]"]
    assert table.loc["theta[region]", "statistic"] == pytest.approx(wald)


def test_columns_named_like_parameters_stay_distinct(sample):
    data = sample.assign(sigma=sample["x1"], mu=sample["x2"])
    names = fit_with(gv.variance.Power("~ mu"), data, "dose ~ sigma + mu").params.index
    assert list(names) == ["Intercept", 'Q("sigma")', "mu", "theta[mu]", 'theta[Q("mu")]', "sigma"]


def test_summary_and_summary_col(fit, sample):
    summary = fit.summary(alpha=0.1)
    for text in (summary.as_text(), summary.as_html(), summary.as_latex()):
        assert f"{fit.theta['x1']:.3f}" in text and f"{fit.conf_int(0.1).loc['x2', 0]:.3f}" in text
    table = summary_col([fit, fit_with("~ 1", sample)], stars=False).tables[0]
    assert list(table.loc["theta[x1]"]) == [f"{fit.theta['x1']:.4f}", ""]
    assert f"({fit.bse['sigma']:.4f})" in table.iloc[:, 0].tolist()


def test_changing_what_was_returned_changes_nothing(fit):
    before = fit.summary().as_text()
    for series in (fit.beta, fit.theta, fit.fitted_sd, fit.resid, fit.fittedvalues, fit.predict(which="sd")):
        series.iloc[:] = 1.0
    assert fit.summary().as_text() == before


def test_prediction_intervals_are_those_of_weighted_least_squares(sample):
    fit = gv.GPSModel.from_formula("dose ~ x1 + x2", sample, variance="~ x1").fit(cov_type="nonrobust")
    new = pd.DataFrame({"x1": [-2.0, 2.0], "x2": 0.5}, index=["low", "high"])
    frame, x = fit.get_prediction(new).summary_frame(alpha=0.1), np.column_stack([np.ones(2), new])
    assert list(frame) == list(smf.ols("dose ~ x1", sample).fit().get_prediction().summary_frame())
    mean, sd = x @ fit.beta, fit.sigma * np.exp(fit.theta["x1"] * new["x1"])
    variance = np.diag(x @ fit.cov_params().to_numpy()[:3, :3] @ x.T)
    assert_allclose([frame["mean"], frame["mean_se"] ** 2], [mean, variance])
    assert_allclose(frame["obs_ci_upper"], mean + stats.norm.ppf(0.95) * np.sqrt(variance + sd**2))
    assert_allclose(fit.density([9, 12], new), stats.norm.pdf([9, 12], mean, sd))
    assert list(frame.index) == ["low", "high"]
    with pytest.raises(InputError, match="alpha"):
        fit.get_prediction().summary_frame(alpha=5)


def test_missing_values_in_new_data_give_nan(sample):
    fit, new = fit_with("~ x2", sample, "dose ~ x1"), sample.head(3).assign(x2=[0, np.nan, 1])
    assert list(fit.predict(new, which="sd").isna()) == [False, True, False]
    assert_allclose(fit.predict(new[["x1"]]), fit.fittedvalues[:3])


def test_new_data_beyond_a_power_are_an_error(sample):
    with pytest.raises(InputError, match="gives none in 1 row of the new data"):
        fit_with(gv.variance.Power(), sample, "dose ~ x1").predict({"x1": [0, -50]}, which="sd")


def test_density_aligns_doses_when_rows_were_dropped(sample):
    sample.loc[[3, 8], "x1"] = np.nan
    with pytest.warns(GpsvarWarning, match="Left out 2"):
        fit = fit_with("~ x1", sample)
    for dose in (sample["dose"].iloc[::-1], sample["dose"].to_numpy(), sample.dropna()["dose"].iloc[::-1]):
        pd.testing.assert_series_equal(fit.density(dose), fit.gps)
    assert_allclose(fit.density(11), stats.norm.pdf(11, fit.fittedvalues, fit.fitted_sd))


def test_variance_test_is_koenkers(sample):
    ols = smf.ols(FORMULA, sample).fit()
    x = sample[["x1", "x2", "x3"]]
    dummies = pd.get_dummies(sample["region"], drop_first=True, dtype=float)
    zero = x["x3"].min() - 0.1 * (x["x3"].mean() - x["x3"].min())  # the only end within two SDs of its mean
    candidates = np.column_stack([x, x**2, np.log(x["x3"] - zero), sample["male"], dummies])
    for variance, z in [
        ("~ x2 + male", sample[["x2", "male"]]),
        (gv.variance.Linear("~ x2"), sample["x2"]),
        (gv.variance.Power("~ x2"), np.column_stack([np.log(ols.fittedvalues), sample["x2"]])),
        ("auto", candidates),
        ("~ 1", candidates),
    ]:
        exog = sm.add_constant(z)
        expected = (*het_breuschpagan(ols.resid, exog, robust=True)[:2], exog.shape[1] - 1)
        assert tuple(fit_with(variance, sample).test_variance()) == pytest.approx(expected, rel=1e-7)
    with pytest.raises(InputError, match="no terms"):
        fit_with("auto", sample, "dose ~ 1").test_variance()


def test_copies_within_a_cluster_add_no_evidence(sample):
    once = fit_with("~ x2 + male", sample, cluster="id")
    thrice = fit_with("~ x2 + male", pd.concat([sample] * 3), cluster="id")
    assert tuple(thrice.test_variance()) == pytest.approx(tuple(once.test_variance()))
    assert_allclose(thrice.bse, fit_with("~ x2 + male", sample).bse, rtol=1e-6)


def test_likelihood_ratio_test(fit, sample):
    flat = fit_with("~ 1", sample)
    test, statistic = fit.compare_lr_test(flat), 2 * (fit.llf - smf.ols(FORMULA, sample).fit().llf)
    assert tuple(test) == pytest.approx((statistic, stats.chi2.sf(statistic, 3), 3))
    assert "normal errors" in repr(test)
    for other, message in [
        (fit_with("~ x1 + x2 + x3 + region", sample), "special case"),
        (fit_with("~ 1", sample.iloc[1:]), "same rows"),
        (fit_with("~ 1", sample, cluster="site"), "wald_test"),
        (smf.ols(FORMULA, sample).fit(), "must be a fitted GPSModel"),
    ]:
        with pytest.raises(InputError, match=message):
            fit.compare_lr_test(other)


@pytest.mark.parametrize("cluster", [None, "site"])
def test_a_level_with_one_row_is_flagged(sample, cluster):
    sample.loc[5, "region"] = "south"
    fit = fit_with("~ x1", sample, cluster=cluster)
    (note,) = (note for note in fit.summary().notes if "too small" in note)
    assert "1 coefficient" in note and "region[T.south]" in note
    assert fit.bse["x1"] == pytest.approx(fit_with("~ x1", sample.drop(5), cluster=cluster).bse["x1"], rel=0.01)
