import pickle

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import stats
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsRegressor

import gpsvar as gv
from tests.analyses import TERMS, assert_same, fit, numbers


@pytest.mark.parametrize(
    ("case", "options", "estimand"),
    [
        *((estimand, {}, estimand) for estimand in ("ATE", "ATT", "ATC", "ATO")),
        ("cluster", {"cluster": "site"}, "ATE"),
        ("sampling_weights", {"sampling_weights": "sw"}, "ATE"),
        ("probit", {"link": "probit"}, "ATE"),
    ],
)
def test_plain_weighting_equals_weightit(sample, expected, case, options, estimand):
    effect = fit("binary", sample, **options).weight(estimand=estimand).effect("y ~ 1", small_sample=False)
    assert {"estimate": effect.estimate, "std_err": effect.std_err} == pytest.approx(expected["ipw"][case], abs=1e-6)


@pytest.mark.parametrize(("row", "case"), [("ratio", "log_risk_ratio"), ("odds_ratio", "log_odds_ratio")])
def test_ratios_equal_weightit(sample, expected, row, case):
    design, wanted = fit("binary", sample).weight(), expected["ipw"][case]
    for small_sample in (True, False):
        line = design.effect("event ~ 1", small_sample=small_sample).summary_frame().loc[row]
        assert {"estimate": np.log(line.estimate), "std_err": line.std_err} == pytest.approx(wanted, abs=1e-6)
    assert np.log(line.ci_upper) == pytest.approx(wanted["estimate"] + 1.959964 * wanted["std_err"], abs=1e-5)


def test_nhefs_gives_the_textbook_estimate():
    squared = " + ".join(f"{x} + I({x}^2)" for x in ("age", "smokeintensity", "smokeyrs", "wt71"))
    formula = f"qsmk ~ sex + race + C(education) + C(exercise) + C(active) + {squared}"
    design = gv.PropensityModel.from_formula(formula, gv.datasets.load_nhefs()).fit().weight()
    assert design.effect("wt82_71 ~ 1").estimate == pytest.approx(3.4405, abs=5e-5)


@pytest.mark.parametrize("estimand", ["ATE", "ATT"])
@pytest.mark.parametrize(("outcome", "family"), [("y", "Gaussian"), ("event", "Binomial"), ("count", "Poisson")])
def test_written_terms_give_the_augmented_estimator(sample, estimand, outcome, family):
    data = sample.assign(count=np.random.default_rng(0).poisson(np.exp(0.3 * sample.x1 + 0.4 * sample.a)))
    formula, family = f"{outcome} ~ x1 + region", getattr(sm.families, family)()
    score = smf.logit(f"a ~ {TERMS}", data).fit(disp=0).predict()
    weights = (1 if estimand == "ATE" else score) / np.where(data.a, score, 1 - score)
    target, means = data if estimand == "ATE" else data[data.a == 1], []
    for arm in (1, 0):
        model = smf.glm(formula, data[data.a == arm], family=family).fit(tol=1e-12)
        means.append(model.predict(target).mean() + np.average(model.resid_response, weights=weights[data.a == arm]))
    frame = fit("binary", data).weight(estimand=estimand).effect(formula, family=family).summary_frame()
    assert_same(frame.estimate[:3], [*means, means[0] - means[1]])


def test_rates_equal_a_weighted_poisson_model(sample):
    design = fit("binary", sample).weight()
    model = smf.glm("event ~ a", sample, family=sm.families.Poisson(), exposure=sample.sw, var_weights=design.weights)
    frame = design.effect("event ~ 1", person_time="sw", family=sm.families.Poisson()).summary_frame()
    assert_same(frame.estimate[["control", "ratio"]], np.exp(model.fit().params))


def test_clusters_use_t_quantiles(sample):
    effect = fit("binary", sample, cluster="site").weight().effect("y", small_sample=False)
    assert effect.conf_int(0.1) == pytest.approx(stats.t.interval(0.9, 39, effect.estimate, effect.std_err))
    assert effect.pvalue == pytest.approx(2 * stats.t.sf(effect.estimate / effect.std_err, 39))


@pytest.mark.parametrize("design", ["weight", "match", "stratify"])
def test_subgroups_are_separate_analyses_on_the_same_scores(sample, design):
    def effect(data, terms, **options):
        return getattr(gv.from_scores(f"a ~ {terms}", data, "risk", cluster="site"), design)().effect(
            "event", **options
        )

    by = effect(sample, "x1 + male", by="male")
    for male, rows in sample.groupby("male"):
        assert_same(by.summary_frame().loc[male].iloc[:, :4], effect(rows, "x1").summary_frame().iloc[:, :4])
    assert list(by.estimate.index) == list(by.conf_int().index) == [0, 1]


@pytest.mark.parametrize("outcome", ["y", "event"])
def test_an_effect_reads_the_same_after_pickling(sample, outcome):
    effect = fit("binary", sample).weight().effect(outcome)
    assert_same(pickle.loads(pickle.dumps(effect)).conf_int(), effect.conf_int())


def test_interaction(sample):
    scores = gv.from_scores("a ~ x1 + x2", sample.assign(high=sample.x1 > 0), "risk")
    by = scores.weight().effect("y", by="high", small_sample=False)
    statistic, pvalue, df = by.test_interaction()
    assert statistic == pytest.approx(by.estimate.diff().iloc[1] ** 2 / (by.std_err**2).sum())
    assert (pvalue, df) == pytest.approx((stats.chi2.sf(statistic, 1), 1))
    with pytest.raises(gv.InputError, match="Pass by="):
        scores.weight().effect("y").test_interaction()


@pytest.mark.filterwarnings("ignore:'region' has only 3 clusters")
def test_subgroup_errors_name_the_subgroup(sample):
    effect = fit("binary", sample[sample.site.isin([16, 17, 18])], "x1").weight().effect("y", by="site")
    assert np.isnan(effect.estimate[16])
    assert any("where site is 16" in note and "is in the treated arm" in note for note in effect.summary().notes)
    with pytest.raises(gv.InputError, match="In the subgroup region = 'east'.*two clusters"):
        fit("binary", sample, cluster="region").weight().effect("y", by="region")


def test_an_outcome_learner_removes_what_a_straight_line_leaves():
    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, 4000)
    bump = np.cos(3 * x)
    a = rng.random(4000) < 1 / (1 + np.exp(-bump))
    design = fit("binary", {"x": x, "a": a, "y": a + 2 * bump + rng.normal(size=4000)}, "x").weight()
    assert design.effect("y ~ x").estimate > 1.5
    learned = design.effect("y", learner=HistGradientBoostingRegressor(max_iter=40), folds=3)
    assert learned.estimate == pytest.approx(1, abs=3 * learned.std_err)


def test_learners_suit_the_outcome(sample):
    design = fit("binary", sample).weight()
    for outcome, learner in ((f"y ~ {TERMS}", LinearRegression()), (f"event ~ {TERMS}", LogisticRegression())):
        own = design.effect(outcome)
        assert design.effect(outcome, learner=learner).estimate == pytest.approx(own.estimate, abs=own.std_err / 3)
    with pytest.raises(gv.InputError, match="classifier needs a binary outcome"):
        design.effect("y", learner=LogisticRegression())
    with pytest.raises(gv.InputError, match="no outcome model"):
        design.effect("y ~ 1", learner=LinearRegression())
    with pytest.raises(gv.InputError, match="takes no sample_weight"):
        fit("binary", sample, sampling_weights="sw").weight().effect("y", learner=KNeighborsRegressor())


def test_rare_outcomes_stay_in_range(sample):
    data = sample.assign(rare=sample.id % 100 == 1, only=(sample.a == 1) & (sample.x1 > 1))
    design = fit("binary", data).weight()
    limits = design.effect("rare").summary_frame().loc[["treated", "control"], ["ci_lower", "ci_upper"]]
    assert ((limits > 0) & (limits < 1)).all(axis=None)
    control = design.effect("only").summary_frame().loc["control"]
    assert control.estimate == control.ci_lower == 0 < control.ci_upper < 0.02


def test_the_summary_says_what_bears_on_the_estimate(sample):
    extreme = sample.risk**6 / (sample.risk**6 + (1 - sample.risk) ** 6)
    text = " ".join(
        str(gv.from_scores(f"a ~ {TERMS}", sample, extreme).weight().effect("y ~ 1").summary(notes="all")).split()
    )
    for words in ("cannot be trusted", "not balanced", "treated arm is small", "Poor overlap", "hold the scores"):
        assert words in text
    assert not fit("binary", sample).weight().effect("y ~ 1").summary().notes


def test_matching_errors_shrink_to_the_doubly_robust_ones(sample):
    # The outcome is almost a function of the score, so matching on it leaves almost no noise.
    model = fit("binary", sample)
    logit = np.log(model.scores / (1 - model.scores))
    data = sample.assign(y=5 * logit + np.random.default_rng(0).normal(size=600))
    design = fit("binary", data).match(estimand="ATT")
    assert design.effect("y ~ 1").std_err == pytest.approx(numbers(design.effect("y"))[2, 1], rel=0.15)


def test_an_arm_in_few_clusters(sample):
    with pytest.raises(gv.InputError, match="treated arm is in one"):
        fit("binary", sample.assign(a=sample.site == 1), "x1", cluster="site").weight(estimand="ATT").effect("y")
    effect = fit("binary", sample.assign(a=sample.site <= 4), "1", cluster="site").weight().effect("y ~ 1")
    row, sizes = effect.summary_frame().loc["treated"], sample.site[sample.site <= 4].value_counts()
    df = sizes.sum() ** 2 / (sizes**2).sum() - 1
    assert (row.ci_lower, row.ci_upper) == pytest.approx(stats.t.interval(0.95, df, row.estimate, row.std_err))
    assert any("Few rows or clusters" in note for note in effect.summary().notes)


def test_a_small_arm_gets_errors_that_allow_for_leverage(sample):
    # With constant scores the estimate is the mean prediction, whose error is then that of a regression.
    data = sample[:60]
    design = gv.from_scores("a ~ x1 + x2 + x3", data, np.full(60, 0.3)).weight()
    model = smf.ols("y ~ x1 + x2 + x3", data[data.a == 1]).fit()
    x, fitted, leverage = model.model.exog, model.predict(data), model.get_influence().hat_matrix_diag
    through_model = x @ np.linalg.solve(x.T @ x, [1, *data[["x1", "x2", "x3"]].mean()]) * model.resid
    hc0, hc2, hc3 = (
        np.linalg.norm(((fitted - fitted.mean()) / 60).add(through_model / (1 - leverage) ** power, fill_value=0))
        for power in (0, 0.5, 1)
    )
    plain, corrected = (design.effect("y ~ x1 + x2 + x3", small_sample=flag) for flag in (False, True))
    assert plain.summary_frame().std_err["treated"] == pytest.approx(hc0)
    assert hc2 * (1 - 1e-9) < corrected.summary_frame().std_err["treated"] < hc3


def test_few_outcomes_make_an_arm_small(sample):
    data = sample.assign(y=sample.y.mask((sample.a == 1) & (sample.id > 60)))
    with pytest.warns(gv.GpsvarWarning, match="only the others count"):
        assert "treated arm is small" in str(fit("binary", data).weight().effect("y ~ 1").summary())


def test_one_far_row_in_the_other_arm_does_not_carry_a_square_away():
    rng = np.random.default_rng(0)
    a, x = np.arange(2000) % 2, rng.normal(size=2000)
    x[1] = 300  # a treated row, far beyond every control
    data = {"a": a, "x": x, "y": a + np.minimum(x**2, 9) + rng.normal(size=2000)}
    assert gv.from_scores("a ~ x", data, np.full(2000, 0.5)).weight().effect("y").estimate == pytest.approx(1, abs=0.2)
