"""Survey strata, against R's survey and by invariance."""

import json
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.linear_model import LinearRegression, LogisticRegression

import gpsvar as gv

REFERENCE = Path(__file__).parents[1] / "reference"
R = dict(list(pd.read_csv(REFERENCE / "survey.csv", index_col="term").groupby("case")))
SURVEY = {"sampling_weights": "sw", "cluster": "psu", "survey_strata": "stratum"}


@pytest.fixture
def data():
    return pd.read_csv(REFERENCE / "cohort.csv")


@pytest.fixture
def inside(data):
    return (data["x1"] > -0.5) & (data["stratum"] > 3) & ~((data["stratum"] > 12) & (data["psu"] == 2))


def crude(data, **options):
    return gv.PropensityModel.from_formula("a ~ 1", data, **SURVEY | options).fit().weight()


def check_row(row, estimate, error, df):
    reach = stats.t.ppf(0.975, df) * error
    assert_allclose(row[["estimate", "std_err", "ci_upper"]].astype(float), [estimate, error, estimate + reach], 1e-6)


def check_term(row, reference, term):
    check_row(row, *reference.loc[term, ["coef", "std_err", "df"]])


def check_fit(fit, reference):
    coef, error = (reference[key].to_numpy() for key in ("coef", "std_err"))
    assert_allclose(fit.params[: len(coef)], coef, 1e-6)
    assert_allclose(fit.bse[: len(coef)], error, 1e-6)
    assert_allclose(fit.conf_int()[1][: len(coef)], coef + stats.t.ppf(0.975, reference["df"]) * error, 1e-6)


def test_the_crude_difference_is_r_s(data):
    effect = crude(data).effect("y ~ 1")
    check_row(effect.contrast(), *json.loads((REFERENCE / "cohort.json").read_text())["survey_crude"])
    assert "Survey strata" in str(effect.summary())


def test_rows_are_their_own_clusters_and_strata_may_be_uneven(data):
    check_term(crude(data, cluster=None).effect("y ~ 1").contrast(), R["rows_as_clusters"], "a")
    data["psu"] += 2 * ((data["stratum"] % 3 == 0) & (data["x1"] > 0))
    check_term(crude(data).effect("y ~ 1").contrast(), R["uneven_strata"], "a")


def test_coefficients_are_svyglm_s(data):
    check_fit(gv.PropensityModel.from_formula("a ~ x1 + x2 + male", data, **SURVEY).fit(), R["logit"])
    check_fit(gv.GPSModel.from_formula("y ~ x1 + x2 + male", data, variance="~ 1", **SURVEY).fit(), R["linear"])
    fit = gv.MultinomialModel.from_formula("drug ~ 1", data, **SURVEY).fit()
    assert_allclose(fit.bse.iloc[0], R["log_odds"]["std_err"], 1e-6)
    assert fit.df_resid_inference == 15


def test_array_constructors(data):
    exog, given = (
        data.assign(const=1)[["const", "x1", "x2", "male"]],
        {k: data[v].to_numpy() for k, v in SURVEY.items()},
    )
    check_fit(gv.PropensityModel(data["a"], exog, **given).fit(), R["logit"])
    check_fit(gv.GPSModel(data["y"], exog, variance="~ 1", **given).fit(), R["linear"])
    fit = gv.MultinomialModel(data["drug"], exog[["const"]], **given).fit()
    assert_allclose(fit.bse.iloc[0], R["log_odds"]["std_err"], 1e-6)


@pytest.mark.parametrize(("column", "value"), [("sw", 0), ("sw", np.nan), ("a", np.nan)])
def test_rows_that_are_left_out_make_a_domain(data, inside, column, value):
    data[column] = data[column].where(inside, value)
    with nullcontext() if value == 0 else pytest.warns(gv.GpsvarWarning, match="Left out"):
        design, fit = crude(data), gv.PropensityModel.from_formula("a ~ x1 + male", data, **SURVEY).fit()
    check_term(design.effect("y ~ 1").contrast(), R["domain"], "a")
    check_fit(fit, R["domain_logit"])


def test_rows_with_a_gap_in_a_covariate_make_a_domain(data):
    with pytest.warns(gv.GpsvarWarning, match="Left out"):
        fit = gv.PropensityModel.from_formula("a ~ x1 + x2_gaps", data, **SURVEY).fit()
    check_fit(fit, R["logit_complete_rows"])


def test_a_subgroup_is_a_domain(data, inside):
    data["inside"] = inside
    row = crude(data).effect("y ~ 1", by="inside").contrast().loc[True]
    check_term(row, R["domain"], "a")
    trend = gv.GPSModel.from_formula("x2 ~ 1", data, **SURVEY).fit().weight().trend("y ~ 1", by="inside")
    check_term(trend.summary_frame().loc[(True, "difference")], R["domain_slope"], "x2")


def test_subgroups_covary_through_the_design(data):
    effect = crude(data).effect("y ~ 1", by="male")
    for level in (0, 1):
        check_term(effect.contrast().loc[level], R["by_male"], f"factor(male){level}:a")
    trend = gv.GPSModel.from_formula("x2 ~ 1", data, **SURVEY).fit().weight().trend("y ~ 1", by="male")
    for result, reference, term in ((effect, R["interaction"], "male:a"), (trend, R["slope_interaction"], "male:x2")):
        t = reference["coef"][term] / reference["std_err"][term]
        assert_allclose(result.test_interaction().pvalue, 2 * stats.t.sf(abs(t), 15), 1e-6)


def test_the_subgroups_of_a_policy_and_of_a_curve_covary(data):
    """Two subgroups that are copies, but for a tiny effect in one, have errors that nearly cancel."""
    both = pd.concat([data.assign(copy=0), data.assign(copy=1, y=data["y"] + 0.01 * data["x2"])], ignore_index=True)
    design = dose(both, **SURVEY)
    assert design.policy("y ~ x1", shift=0.5, by="copy").test_interaction().pvalue < 1e-6
    assert design.dose_response("y ~ x1", by="copy").test_interaction().pvalue < 1e-6


def arms(data, **options):
    return gv.PropensityModel.from_formula("a ~ x1 + male", data, **options).fit()


def dose(data, **options):
    return gv.GPSModel.from_formula("x2 ~ x1 + male", data, variance="~ 1", **options).fit().weight()


PLAIN = {"small_sample": False}
ANALYSES = {
    "effect": lambda d, o, p: arms(d, **o).weight().effect("y", **p),
    "calibrated": lambda d, o, p: arms(d, **o).calibrate().weight(estimand="ATO").effect("died ~ x1", **p),
    "matched": lambda d, o, p: arms(d, **o).match().effect("y ~ x1", **p),
    "survival": lambda d, o, p: arms(d, **o).weight().survival("Surv(time, died) ~ x1", times=[2, 5], **p),
    "arms": lambda d, o, p: gv.MultinomialModel.from_formula("drug ~ x1", d, **o).fit().weight().effect("y ~ x1", **p),
    "classifier": lambda d, o, p: gv.cross_fit("a ~ x1", d, LogisticRegression(), **o).weight().effect("y ~ x1", **p),
    "regressor": lambda d, o, p: gv.cross_fit("x2 ~ x1", d, LinearRegression(), **o).weight().trend("y ~ x1", **p),
    "given": lambda d, o, p: gv.from_scores("a ~ x1", d, np.full(len(d), 0.4), **o).weight().effect("y ~ x1", **p),
    "curve": lambda d, o, p: dose(d, **o).dose_response("y ~ x1", doses=[3, 4, 5], by="male", **p),
    "policy": lambda d, o, p: dose(d, **o).policy("y ~ x1", shift=0.5, **p),
}


@pytest.mark.parametrize("name", ANALYSES)
def test_one_stratum_gives_the_plain_clustered_errors(data, name):
    data = data.assign(unit=2 * data["stratum"] + data["psu"], one="all")
    options = {"sampling_weights": "sw", "cluster": "unit"}
    survey = ANALYSES[name](data, options | {"survey_strata": "one"}, {})
    plain = ANALYSES[name](data, options, PLAIN)
    pd.testing.assert_frame_equal(survey.summary_frame(), plain.summary_frame(), rtol=1e-6)


def test_the_order_of_rows_and_the_labels_do_not_matter(data):
    other = data.assign(stratum="s" + data["stratum"].astype(str), psu=data["psu"] + 2**60).sample(
        frac=1, random_state=0
    )
    frames = [arms(d, **SURVEY).weight().effect("y ~ x1").summary_frame() for d in (data, other)]
    pd.testing.assert_frame_equal(*frames)


def test_a_stratum_with_one_cluster_is_refused_if_it_is_used(data):
    data.loc[data["stratum"] == 7, "psu"] = 1
    with pytest.raises(gv.InputError, match="'stratum' has only one in 7. Merge"):
        crude(data)
    unused = crude(data.assign(sw=data["sw"] * (data["stratum"] != 7)))
    assert_allclose(unused.effect("y ~ 1").std_err, crude(data[data["stratum"] != 7]).effect("y ~ 1").std_err)


def test_clusters_without_their_strata_are_warned_of(data):
    with pytest.warns(gv.GpsvarWarning, match="only 2 clusters.*survey_strata="):
        effect = crude(data, survey_strata=None).effect("y ~ 1")
    assert "survey_strata=" in str(effect.summary())
    row = effect.contrast()
    assert_allclose((row["ci_upper"] - row["estimate"]) / row["std_err"], stats.t.ppf(0.975, 1), 0.02)


def test_the_bootstrap_of_a_total_has_the_survey_s_variance(data):
    data["psu"] += 2 * ((data["stratum"] % 3 == 0) & (data["x1"] > 0))
    totals = (data["sw"] * data["y"]).groupby([data["stratum"], data["psu"]]).sum().groupby("stratum")
    result = gv.bootstrap(lambda d: d["sw"] @ d["y"], data, reps=1500, **SURVEY)
    assert_allclose(result.summary_frame()["std_err"], np.sqrt(totals.var() @ totals.size()), 0.05)


def test_the_bootstrap_repeats_a_survey_s_analysis_and_needs_its_weights(data):
    assert gv.bootstrap(lambda d: crude(d).effect("y ~ 1").estimate, data, reps=5, **SURVEY).failed == 0
    with pytest.raises(gv.InputError, match="does not use the weights 'sw'"):
        gv.bootstrap(lambda d: d["y"].mean(), data, reps=5, **SURVEY)
    with pytest.raises(gv.InputError, match="go together"):
        gv.bootstrap(lambda d: d["y"].mean(), data, cluster="psu", survey_strata="stratum")
