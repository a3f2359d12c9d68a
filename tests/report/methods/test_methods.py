"""The paragraph says what was run, and nothing else."""

import html
import pickle
import re
import warnings

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpsvar as gv
from gpsvar.report.methods.references import REFERENCES
from gpsvar.studies import period_doses
from gpsvar.studies.periods import simulate

SURVEY = {"sampling_weights": "domain", "cluster": "site", "survey_strata": "region"}


def scores(data, terms="x + z", **options):
    return gv.PropensityModel.from_formula(f"a ~ {terms}", data, **options).fit()


def arms(data):
    return gv.MultinomialModel.from_formula("arm ~ x + z", data).fit()


def gps(data, dose="dose", variance="~ z", **options):
    return gv.GPSModel.from_formula(f"{dose} ~ x + z", data, variance=variance, **options).fit()


def learned(data):
    return gv.cross_fit("a ~ x + z", data, make_pipeline(StandardScaler(), LogisticRegression()), folds=3)


def dose_over_time():
    data = period_doses.simulate(n=500).query("period < 2")
    return gv.GPSModel.from_formula("dose ~ lag(dose) + l1", data, id="id", period="period").fit().weight()


def over_time(strategies=None, cohort="routine", terms="lag(a) + w1 + l1"):
    data = simulate(cohort, n=500).query("period < 3")
    fit = gv.PropensityModel.from_formula(f"a ~ {terms}", data, id="id", period="period").fit()
    return fit.weight(strategies=strategies)


def imputed(data):
    return [data.assign(z=data["gappy"].fillna(value)) for value in (-2, 0, 2)]


# An analysis; the phrases that its paragraph must have; and those that it must not. Phrases are split at "|".
CASES = {
    "default": (
        lambda d: scores(d).weight().effect("y"),
        "500 observations|(a = 1)|logistic regression on x and z|(ATE)|doubly robust|adaptive regression splines|"
        "estimation of the outcome model, and treated the propensity scores as fixed|leverage|gpsvar",
        "excluded|missing|recalibrated|entropy|cluster|Sampling weights|ratios|Simultaneous|censor|learner",
    ),
    "a large factor": (
        lambda d: scores(d.assign(ward=d.index % 100), "x + C(ward)").weight(estimand="ATO").effect("y"),
        "(C(ward)) entered as normal random effects|regression of the treatment|Mundlak 1978",
        "truncated|stood out",
    ),
    "weights alone": (
        lambda d: scores(d, link="probit").weight(stabilize=True).effect("sick ~ 1"),
        "probit regression|stabilized|weighted risk|no outcome model|normal distribution|log scale|Newcombe",
        "augmented|splines|leverage|t distribution|truncated",
    ),
    "every option of weights": (
        lambda d: scores(d).weight(estimand="ATT", cap=0.95, rebalance=True, score_range=(0.1, 0.9)).effect("sick ~ x"),
        "(ATT)|0.95 quantile|entropy balancing|between 0.1 and 0.9|control group only|logistic regression on x.",
        "splines|Gruber|came close",
    ),
    "options that change nothing": (
        lambda d: scores(d).weight(cap=1, score_range=(0, 1)).effect("y ~ x", small_sample=False),
        "in each group, was a linear regression|no small-sample correction",
        "truncated|restricted|leverage",
    ),
    "overlap": (lambda d: scores(d).weight(estimand="ATO").effect("y ~ x"), "overlap weights", "doubly robust"),
    "bound": (
        lambda d: gv.from_scores("a ~ x", d, 1 / (1 + np.exp(-4 * d["x"]))).weight().effect("y"),
        "estimated separately|In that correction|Gruber|treated the propensity scores as fixed",
        "logistic regression",
    ),
    "learners": (
        lambda d: learned(d).calibrate().weight().effect("y", learner=LinearRegression(), folds=4),
        "LogisticRegression with 3-fold|on their logit|LinearRegression with 4-fold|"
        "Its offset came from|the propensity scores and the learner's predictions as fixed",
        "the outcome model as fixed",
    ),
    "learned scores alone": (lambda d: learned(d).weight().effect("y ~ 1"), "can bias the estimate", "recalibrated"),
    "isotonic": (
        lambda d: scores(d).calibrate("platt").calibrate("isotonic").weight().effect("y ~ x"),
        "on the scores and then by isotonic regression|treated the propensity scores as fixed",
        "logistic recalibration",
    ),
    "pairs": (
        lambda d: (
            scores(d)
            .match(estimand="ATT", replace=False, caliper=0.1, exact="sex", ties="random", seed=3)
            .effect("y ~ 1")
        ),
        "without replacement|caliper of 0.1|exact agreement on sex|seed 3|found no match|what was matched",
        "inverse probability|shared|Abadie",
    ),
    "corrected matching": (
        lambda d: scores(d).match(k=3, distance="mahalanobis").effect("y ~ x"),
        "up to 3|Mahalanobis|with replacement|Abadie|treated the matches as fixed",
        "caliper|no match|doubly robust|estimation of the propensity|what was matched",
    ),
    "strata": (
        lambda d: scores(d).stratify(strata=[0.3, 0.6]).effect("y ~ 1"),
        "3 strata|cut at 0.3 and 0.6|strata as fixed",
        "quantiles|merged",
    ),
    "no covariates": (
        lambda d: scores(d, "1").weight().effect("y"),
        "intercept alone|no covariates",
        "same cov|largest",
    ),
    "gaps in a factor": (
        lambda d: (
            scores(d.assign(arm=d["arm"].mask(d.index < 40)), "x + arm", missing="indicator").weight().effect("y ~ x")
        ),
        "Missing values of arm",
        "excluded",
    ),
    "gaps dropped": (
        lambda d: scores(d, "x + gappy").weight().effect("lost ~ 1"),
        "excluded 30 with a missing value of gappy, which left 470|missing in 40|not to the estimate",
        "missing-indicator|being observed",
    ),
    "gaps filled": (
        lambda d: scores(d, "x + gappy", missing="indicator").weight().effect("lost ~ x", censoring="sex"),
        "Missing values of gappy|missing in 40|logistic regression on a and sex|model for missing outcomes",
        "excluded",
    ),
    "survey": (
        lambda d: scores(d, **SURVEY).weight().effect("sick ~ x", by="sex"),
        "10 with a sampling weight of zero,|(domain)|20 primary sampling units (site) in 5 strata|level of sex|Wald",
        "leverage|Newcombe|normal distribution|missing",
    ),
    "clusters": (
        lambda d: scores(d, cluster="site").weight().effect("y ~ 1"),
        "20 clusters (site)|effective number of clusters",
        "Taylor|leverage|normal distribution",
    ),
    "no events": (lambda d: scores(d).weight().effect("untreated_only ~ x"), "had no events|Donner", "ridge"),
    "rates": (
        lambda d: scores(d).weight().effect("dead ~ x", person_time="t"),
        "rate of dead|Poisson|person-time (t)|mean events over mean person-time",
        "unaffected",
    ),
    "trials": (lambda d: scores(d).weight().effect("visits ~ x", trials="offered"), "out of offered", "person-time"),
    "several arms": (
        lambda d: arms(d).calibrate().weight(estimand="ATT", focal="C").effect("y ~ x", reference="B"),
        "multinomial logistic|their logarithms|in the group C|reference group was B|over pairs of groups",
        "controls",
    ),
    "Kaplan-Meier": (
        lambda d: scores(d).weight().survival("Surv(t, dead) ~ 1"),
        "Kaplan-Meier|independent of the event within each group|hazard ratio|over times",
        "competing|censoring weights|isotonic|censoring model",
    ),
    "Aalen-Johansen": (
        lambda d: scores(d).weight().effect("Surv(t, cause) ~ 1", cause=1, horizon=3),
        "Aalen-Johansen|by time 3|competing risks",
        "hazard|Simultaneous",
    ),
    "censoring alone": (
        lambda d: scores(d).weight().survival("Surv(t, dead) ~ 1", censoring="sex"),
        "Cox model given a and sex|censoring model as fixed",
        "Kaplan-Meier",
    ),
    "hazards": (
        lambda d: scores(d).weight().survival("Surv(t, cause)", cause=1),
        "four periods|censoring weights|limited to|cause-specific|isotonic|"
        "model for competing events, and treated|censoring model as fixed",
        "Kaplan-Meier|Aalen",
    ),
    "before any censoring": (
        lambda d: scores(d).weight().effect("Surv(t, dead) ~ x", horizon=0.9),
        "Cox model on x|No observation was censored",
        "censoring weights|censoring model",
    ),
    "curve": (
        lambda d: gps(d, "smoked", "auto", transform="log").weight(cap=0.9).dose_response("y"),
        "logarithm of smoked|forward selection|two-part|0.9 quantile|tilting|Kennedy|F²|a jump|weights as fixed",
        "matched|natural cubic",
    ),
    "written curve": (
        lambda d: (
            gps(d, variance="~ 1")
            .weight(density="normal", cap=None, rebalance=False, dose_range=(9, 11), common_support=True)
            .dose_response("sick ~ x", doses=[9.5, 10.5], reference=10, scale="ratio")
        ),
        "variance was constant.|normal errors|could have had any|natural cubic|9.5 and 10.5|ratio against dose = 10",
        "F²|truncated|tilting|two-part|Carroll|jump",
    ),
    "matched curve": (
        lambda d: gps(d).match(method="variance_metric", dose_caliper=0.5, variance_weight=0.2).dose_response("y ~ 1"),
        "Wu et al.|within 0.5|weight of 0.2|Kim and Kim|no outcome model|matches as fixed",
        "chosen from|Kennedy|Stabilized",
    ),
    "trend": (
        lambda d: gps(d).weight().trend("Surv(t, dead) ~ x", per=2, horizon=3),
        "log-linear in z|increase of 2|g-estimation|Dukes|censoring weights",
        "Stabilized|tilting|effective sample size|correlation",
    ),
    "plain trend": (
        lambda d: gv.cross_fit("dose ~ x + z", d, LinearRegression(), folds=3).weight().trend("y ~ 1"),
        "LinearRegression with 3-fold|no outcome model",
        "Dukes|ratio|least squares",
    ),
    "policies": (
        lambda d: gps(d).weight().policy("y", shift=[-1, 1]),
        "modified treatment policy|each of -1 and 1|stopped at|calibrated|over policies",
        "Stabilized|tilting",
    ),
    "plain policy": (lambda d: gps(d).weight().policy("y ~ 1", at_most=11), "to 11|no outcome model", "limited|Simult"),
    "pool": (
        lambda d: gv.pool([scores(each).weight().effect("y ~ 1") for each in imputed(d)]),
        "3 imputed data sets|Rubin's rules|Barnard",
        "normal distribution|of the 3 data sets",
    ),
    "pool with gaps in one data set": (
        lambda d: gv.pool([scores(each).weight().effect("y ~ x") for each in (d, d.assign(y=d.y.mask(d.index < 30)))]),
        " (in 1 of the 2 data sets)",
        "Barnard and Rubin 1999) (in",
    ),
    "pooled curves": (
        lambda d: gv.pool([gps(each).weight().dose_response("y ~ x") for each in imputed(d)]),
        "Rubin's rules|Kennedy",
        "F²",
    ),
    "pooled survival": (
        lambda d: gv.pool([scores(each).weight().survival("Surv(t, dead) ~ 1") for each in imputed(d)]),
        "Rubin's rules|Kaplan-Meier",
        "isotonic",
    ),
    "pooled trends": (
        lambda d: gv.pool([gps(each).weight().trend("y ~ x", by="sex") for each in imputed(d)]),
        "Rubin's rules|g-estimation|Wald",
        "Dukes",
    ),
    "strategies": (
        lambda d: over_time().effect("Surv(period, event)", horizon=2),
        '500 people|person-periods|1 under "always" and 0 under "never"|by the end of period 2|sequential regression|'
        "One hazard for all|chance of not having been lost|every regression of the outcome, and treated the propensity",
        "observations|cluster|reference was|Simultaneous|learner|competing|excluded",
    ),
    "a policy over time": (
        lambda d: dose_over_time().policy("Surv(period, event) ~ l1", horizon=1, shift=-0.5),
        "500 people|person-periods|natural course|sequential regression",
        "strategies",
    ),
    "strategies by their weights": (
        lambda d: over_time({"on": 1, "off": 0, "if": "l1 > 0"}).survival("Surv(period, event) ~ 1"),
        'l1 > 0 under "if"|the strategy "on"|product-limit|estimation of the propensity score model|'
        "over times and pairs of strategies|independent of the outcome among",
        "sequential|truncated|chance of not having been lost|hazard ratio|isotonic",
    ),
    "a structural model": (
        lambda d: over_time().msm("Surv(period, event) ~ a"),
        "500 people|marginal structural Cox model|stabilized",
        "strategies|sequential",
    ),
    "pooled policies": (
        lambda d: gv.pool([gps(each).weight().policy("y ~ x", multiply=0.9) for each in imputed(d)]),
        "Rubin's rules|multiplied by 0.9",
        "limited to",
    ),
}


@pytest.fixture(scope="module")
def texts(cohort):
    with warnings.catch_warnings(action="ignore", category=gv.GpsvarWarning):
        results = {name: analysis(cohort) for name, (analysis, _, _) in CASES.items()}
    return {name: result.methods() for name, result in results.items()}


def split(text):
    paragraph, references = text.split("\n\nReferences\n")
    return paragraph, references.splitlines()


@pytest.mark.parametrize("name", CASES)
def test_it_says_what_was_run_and_nothing_else(texts, name):
    (_, present, absent), (paragraph, _) = CASES[name], split(texts[name])
    assert [phrase for phrase in present.split("|") if phrase not in paragraph] == [], paragraph
    assert [phrase for phrase in absent.split("|") if phrase in paragraph] == [], paragraph
    assert not re.search(r"\b(None|nan)\b|  | [.,]|[{}]", paragraph)
    if "no outcome model" in paragraph:
        assert "doubly" not in texts[name].lower()


def test_every_citation_is_listed_and_every_entry_is_cited(texts):
    for paragraph, references in map(split, texts.values()):
        cited = set(re.findall(r"(?:\(|; )([A-Z]\w+|van)([^();]*) (\d{4}|n\.d\.)(?=[;)])", paragraph))
        listed = [re.match(r"(\w+).*? \((\d{4}|n\.d\.)\)\. ", entry).groups() for entry in references]
        assert sorted((author, year) for author, _, year in cited) == sorted(listed)


def test_every_reference_is_used_and_has_its_own_label(texts):
    assert {entry for text in texts.values() for entry in split(text)[1]} == set(map(str, REFERENCES.values()))
    assert len({reference.label for reference in REFERENCES.values()}) == len(REFERENCES)


def test_its_numbers_are_those_of_the_design(cohort):
    fit = scores(cohort)
    design, plain = fit.weight(cap=0.9), fit.weight()
    text, treated = design.effect("y ~ 1").methods(), design.weights[cohort["a"] == 1]
    assert f"quantile, which affected {(design.weights < plain.weights).sum()} observations" in text
    assert f"and {design.balance().max_abs:.3f} after" in text
    assert f"{treated.sum() ** 2 / (treated**2).sum():.0f} in the treated group" in text


def test_a_pool_gives_the_range_over_its_data_sets(cohort):
    designs = [scores(each).weight() for each in imputed(cohort)]
    after = [design.balance().max_abs for design in designs]
    text = gv.pool([design.effect("y ~ x") for design in designs]).methods()
    assert f"and {min(after):.3f} to {max(after):.3f} after" in text


def test_it_is_a_string_in_which_labels_stay_text(cohort):
    name = "<b>$y$ & {z}</b>"
    result = scores(cohort.rename(columns={"y": name})).weight().effect(name)
    text = result.methods()
    assert isinstance(text, str) and name in text
    assert html.escape(name) in text._repr_html_() and "<b>" not in text._repr_html_()
    assert pickle.loads(pickle.dumps(result)).methods() == text


def test_a_model_from_arrays_is_described(cohort):
    exog = np.column_stack([np.ones(len(cohort)), cohort["x"]])
    fit = gv.PropensityModel(cohort["a"].to_numpy(), exog, sampling_weights=cohort["w"].to_numpy()).fit()
    assert "Sampling weights were applied" in fit.weight().effect(cohort["y"]).methods()
