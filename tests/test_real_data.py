"""Whole analyses of published data, as it comes, against experiments and against statsmodels."""

import causaldata
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import gpsvar as gv

TRAINING = "treat ~ age + educ + black + hisp + marr + nodegree + re74 + re75"
DEHEJIA_WAHBA = f"{TRAINING} + I(age^2) + I(age^3) + I(educ^2) + I(re74 == 0) + I(re75 == 0) + educ:re74"
EXPERIMENTAL_GAIN = 1794


def load(source):
    return source.load_pandas().data


def propensity(formula, data, **options):
    return gv.PropensityModel.from_formula(formula, data, **options).fit()


def text(result):
    """The summary, without its line breaks."""
    return " ".join(str(result.summary()).split())


@pytest.fixture(scope="module")
def lalonde():
    """The trainees of the experiment, with survey respondents for controls: int8, float32 and a repeated index."""
    return pd.concat([load(causaldata.nsw_mixtape).query("treat == 1"), load(causaldata.cps_mixtape)])


@pytest.fixture(scope="module")
def lalonde_scores(lalonde):
    return propensity(DEHEJIA_WAHBA, lalonde)


def test_the_job_training_experiment_gives_its_raw_difference():
    data = load(causaldata.nsw_mixtape)
    ols = smf.ols("re78 ~ treat", data).fit(cov_type="HC0")
    raw = propensity("treat ~ 1", data).weight().effect("re78", small_sample=False)
    assert round(raw.estimate) == EXPERIMENTAL_GAIN
    assert raw.std_err == pytest.approx(ols.bse["treat"])


def test_survey_controls_recover_the_experimental_gain(lalonde, lalonde_scores):
    assert lalonde.groupby("treat")["re78"].mean().diff()[1] < -8000
    design = lalonde_scores.weight(estimand="ATT")
    for outcome in ("re78 ~ 1", DEHEJIA_WAHBA.replace("treat", "re78")):
        effect = design.effect(outcome)
        assert effect.estimate == pytest.approx(EXPERIMENTAL_GAIN, abs=300)
        assert 500 < effect.std_err < 1000  # the experiment's own is 670
    searched = design.effect("re78")
    assert abs(searched.estimate - EXPERIMENTAL_GAIN) < 670 < searched.std_err < 1000
    lower, upper = lalonde_scores.match(estimand="ATT", replace=False, caliper=0.2).effect("re78").conf_int()
    assert lower < EXPERIMENTAL_GAIN < upper


def test_an_effect_in_the_whole_survey_says_that_the_data_cannot_support_it(lalonde_scores):
    summary = text(lalonde_scores.weight().effect("re78"))
    for caution in ("Poor overlap", "not balanced", "effective sample size"):
        assert caution in summary


def test_randomized_incentives_with_gaps_match_clustered_least_squares():
    data = load(causaldata.thornton_hiv)
    complete = data.dropna(subset=["got", "any", "villnum"])
    clusters = {"groups": complete["villnum"].astype(int), "use_correction": False}
    ols = smf.ols("got ~ any", complete).fit(cov_type="cluster", cov_kwds=clusters)
    villages = complete["villnum"].nunique()

    with pytest.warns(gv.GpsvarWarning, match="missing"):
        raw = propensity("any ~ 1", data, cluster="villnum").weight().effect("got ~ 1", small_sample=False)
    assert raw.estimate == pytest.approx(ols.params["any"])
    assert raw.std_err == pytest.approx(ols.bse["any"] * np.sqrt(villages / (villages - 1)))

    with pytest.warns(gv.GpsvarWarning, match="missing"):
        adjusted = propensity("any ~ age + distvct", data, cluster="villnum").weight().effect("got")
    assert adjusted.estimate == pytest.approx(raw.estimate, abs=raw.std_err / 2)


def test_subgroups_of_an_audit_experiment_match_saturated_glms():
    data = load(causaldata.black_politicians)
    effect = propensity("treat_out ~ leg_black", data).weight().effect("responded ~ 1", by="leg_black")
    links = sm.families.links
    for scale, link in {"ratio": links.Log(), "odds_ratio": links.Logit()}.items():
        family = sm.families.Poisson(link) if scale == "ratio" else sm.families.Binomial(link)
        glm = smf.glm("responded ~ treat_out * leg_black", data, family=family).fit(cov_type="HC0")
        row = effect.summary_frame().loc[(0, scale)]
        assert row["estimate"] == pytest.approx(np.exp(glm.params["treat_out"]))
        assert row["std_err"] == pytest.approx(glm.bse["treat_out"], rel=1e-4)
        assert effect.test_interaction(scale=scale).pvalue == pytest.approx(
            glm.pvalues["treat_out:leg_black"], rel=1e-3
        )


def test_homicide_rates_match_a_poisson_glm_with_exposure():
    data = load(causaldata.castle).assign(law=lambda d: d["post"] > 0)
    data["deaths"] = (data["homicide"] * data["popwt"] / 1e5).round()
    model = smf.glm("deaths ~ law", data, family=sm.families.Poisson(), exposure=data["popwt"].astype(float))
    glm = model.fit(cov_type="cluster", cov_kwds={"groups": data["sid"].astype(int), "use_correction": False})
    design = propensity("law ~ 1", data, cluster="sid").weight()
    effect = design.effect("deaths ~ 1", person_time="popwt", small_sample=False)
    ratio = effect.summary_frame().loc["ratio"]
    assert ratio["estimate"] == pytest.approx(np.exp(glm.params.iloc[1]), rel=1e-5)
    assert ratio["std_err"] == pytest.approx(glm.bse.iloc[1] * np.sqrt(50 / 49), rel=1e-4)


def test_randomized_coinsurance_gives_each_plans_mean_visits():
    data = load(sm.datasets.randhie)
    plans = data.groupby("lncoins")["mdvis"].agg(["mean", "sem"]).iloc[:3]  # the last two doses all but coincide
    fit = gv.GPSModel.from_formula("lncoins ~ physlm + disea + hlthg + hlthf + hlthp", data).fit()
    curve = fit.weight().dose_response("mdvis", family="poisson", doses=plans.index)
    assert (np.abs(curve.summary_frame()["estimate"] - plans["mean"]) < 2 * plans["sem"]).all()
    assert curve.test_flat().pvalue < 0.001


def test_the_return_to_college_is_near_that_of_least_squares():
    data, terms = load(causaldata.close_college), "exper + black + smsa + south + C(married)"
    ols = smf.ols(f"lwage ~ educ + {terms}", data).fit()
    with pytest.warns(gv.GpsvarWarning, match="7 in 'married'"):
        fit = gv.GPSModel.from_formula(f"educ ~ {terms}", data).fit()
    curve = fit.weight().dose_response("lwage")
    college = curve.contrast(16, 12)
    assert college["ci_lower"] < 4 * ols.params["educ"] < college["ci_upper"]
    assert college["ci_lower"] > 4 * smf.ols("lwage ~ educ", data).fit().params["educ"]  # experience confounds
    assert "Poor overlap" in text(curve)


def test_a_five_point_dose_matches_a_standardized_logit():
    data, terms = load(sm.datasets.fair), "age + yrs_married + children + religious + educ + C(occupation)"
    logit = smf.logit(f"affair ~ C(rate_marriage) + {terms}", data.assign(affair=1 * (data["affairs"] > 0))).fit(disp=0)
    doses = [2.0, 3.0, 4.0, 5.0]
    risks = [logit.predict(data.assign(rate_marriage=dose)).mean() for dose in doses]
    design = gv.GPSModel.from_formula(f"rate_marriage ~ {terms}", data).fit().weight()
    frame = design.dose_response("I(affairs > 0)", doses=doses).summary_frame()
    assert (np.abs(frame["estimate"] - risks) < 2 * frame["std_err"]).all()
