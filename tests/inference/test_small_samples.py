"""Errors and limits from little information, against closed forms and statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.stats import multivariate
from statsmodels.stats.proportion import confint_proportions_2indep, proportion_confint
from statsmodels.stats.rates import confint_poisson

import gpsvar as gv
from gpsvar.estimators.dose_grid import has_readable_band
from gpsvar.inference.estimates import Estimates
from gpsvar.inference.sampling import Clustered, Independent
from tests.analyses import fit
from tests.estimators.cohorts import cohort, said, trial

LIMITS = ["ci_lower", "ci_upper"]


def degrees_of_freedom(row):
    """Those that a row's 95% limits imply."""
    grid = np.geomspace(1e4, 1, 20_000)
    return np.interp((row.ci_upper - row.estimate) / row.std_err, stats.t.ppf(0.975, grid), grid)


def test_enlarged_scores_give_hc2_and_hc3():
    rng = np.random.default_rng(0)
    x = sm.add_constant(rng.normal(size=(30, 3)))
    model, inverse = sm.OLS(rng.normal(size=30), x).fit(), np.linalg.inv(x.T @ x)
    for power, expected in ((0.5, model.cov_HC2), (1, model.cov_HC3)):
        scores = Independent(30).left_out(x, inverse, np.ones(30), model.resid, power)
        assert_allclose(Independent(30).covariance(x @ inverse * scores[:, None]), expected)


def test_enlarged_scores_give_cr2_and_the_jackknife_for_covariates_of_the_cluster():
    rng = np.random.default_rng(0)
    site = np.repeat(np.arange(12), rng.integers(1, 7, 12))
    x, y = sm.add_constant(rng.normal(size=(12, 2)))[site], rng.normal(size=len(site))
    residuals, inverse = sm.OLS(y, x).fit().resid, np.linalg.inv(x.T @ x)
    half, whole = (Clustered(site).left_out(x, inverse, np.ones(len(y)), residuals, power) for power in (0.5, 1))
    for own in site == np.arange(12)[:, None]:
        values, vectors = np.linalg.eigh(np.eye(own.sum()) - x[own] @ inverse @ x[own].T)
        assert half[own].sum() == pytest.approx(np.sum(vectors / np.sqrt(values) @ vectors.T @ residuals[own]))
        assert whole[own].sum() == pytest.approx(np.sum(y[own] - x[own] @ sm.OLS(y[~own], x[~own]).fit().params))


def test_a_cluster_draws_a_mean_toward_itself_by_its_share():
    site, y = np.repeat(np.arange(4), [20, 4, 3, 3]), np.random.default_rng(0).normal(size=30)
    influence = (y - y.mean())[:, None] / 30
    estimates = Clustered(site).corrected(np.zeros(1), influence, np.ones((30, 1)), np.array([False]))[0]
    shares, totals = np.bincount(site) / 30, np.bincount(site, influence[:, 0])
    assert estimates.covariance[0, 0] == pytest.approx(np.sum(totals**2 / (1 - shares)))  # CR2
    assert estimates.df[0] == pytest.approx(1 / np.sum(shares**2) - 1)


def randomized_clusters(size, outcome="y ~ 1"):
    """Four treated clusters and seven controls, with the effect and the clusters' means in each arm.

    The covariate x has the same values in every cluster, and nothing to do with the outcome.
    """
    rng, site = np.random.default_rng(0), np.arange(11).repeat(size)
    data = pd.DataFrame({"site": site, "a": site < 4, "y": rng.normal(size=11)[site], "x": np.arange(11 * size) % size})
    means = data.groupby("site").y.mean()
    return fit("binary", data, "1", cluster="site").weight().effect(outcome), means[:4], means[4:]


def test_an_arm_in_equal_clusters_has_one_degree_of_freedom_fewer():
    frame = randomized_clusters(5)[0].summary_frame()
    assert [degrees_of_freedom(frame.loc[arm]) for arm in ("treated", "control")] == pytest.approx([3, 6], rel=1e-4)


def test_arms_within_equal_clusters_have_one_degree_of_freedom_fewer():
    data = trial(80, 1)[0].assign(site=np.arange(80) // 10)
    row = fit("binary", data, "1", cluster="site").weight().effect("noise ~ 1").summary_frame().loc["difference"]
    assert degrees_of_freedom(row) == pytest.approx(7, rel=1e-4)


@pytest.mark.parametrize(("size", "outcome"), [(1, "y ~ 1"), (5, "y ~ 1"), (5, "y ~ x")])
def test_randomized_equal_clusters_have_welchs_error(size, outcome):
    effect, treated, controls = randomized_clusters(size, outcome)
    # An outcome model's mean in each arm adds its own leverage, 1/G, which makes that the jackknife's error.
    errors = [arm.sem() * np.sqrt(len(arm) / (len(arm) - (outcome != "y ~ 1"))) for arm in (treated, controls)]
    assert effect.std_err == pytest.approx(np.hypot(*errors))


def bell_and_mccaffrey(x, site, combination):
    """Their degrees of freedom for a combination of least-squares coefficients, from the eigenvalues of G'G."""
    weights, leaves = combination @ np.linalg.pinv(x), np.eye(len(x)) - x @ np.linalg.pinv(x)
    columns = []
    for own in site == np.unique(site)[:, None]:
        values, vectors = np.linalg.eigh(leaves[np.ix_(own, own)])
        columns.append(leaves[:, own] @ (vectors / np.sqrt(values) @ vectors.T) @ weights[own])
    values = np.linalg.eigvalsh(np.array(columns) @ np.transpose(columns))
    return values.sum() ** 2 / (values @ values)


@pytest.mark.parametrize("spread", [0.01, 0.3, 1, 5])
def test_a_few_treated_clusters_have_the_fewer_of_bell_and_mccaffreys_and_welchs_degrees_of_freedom(spread):
    site = np.arange(33).repeat(4)
    treated, level = site < 3, np.random.default_rng(0).normal(size=33)[site]
    data = pd.DataFrame({"site": site, "a": treated, "y": level * np.where(treated, spread, 1)})
    frame = fit("binary", data, "1", cluster="site").weight().effect("y ~ 1").summary_frame()
    variances = frame.std_err[:2] ** 2
    welch = variances.sum() ** 2 / (variances**2 / [2, 29]).sum()
    design = bell_and_mccaffrey(sm.add_constant(1.0 * treated), site, np.array([0, 1]))
    assert degrees_of_freedom(frame.loc["difference"]) == pytest.approx(min(design, welch), rel=1e-4)


def test_the_design_alone_has_the_plain_error_and_the_limits_of_a_small_arm():
    rng, treated = np.random.default_rng(0), np.arange(45) < 5
    data = pd.DataFrame({"a": treated, "y": rng.normal(size=45)})
    data.loc[treated, "y"] = [-2, -1, 0, 1, 2]
    effect = fit("binary", data, "1").weight().effect("y ~ 1")
    assert effect.std_err == pytest.approx(sm.OLS(data.y, sm.add_constant(1.0 * treated)).fit().HC0_se.iloc[1])
    assert_allclose(effect.conf_int(), stats.ttest_ind(data.y[:5], data.y[5:], equal_var=False).confidence_interval())


def test_the_design_alone_has_newcombes_limits_on_few_events():
    effect = fit("binary", two_by_two(2, 9), "1").weight().effect("event ~ 1")
    assert_allclose(effect.conf_int(), confint_proportions_2indep(2, 40, 9, 60, method="newcomb"), atol=1e-9)
    assert effect.std_err == pytest.approx(np.sqrt(0.05 * 0.95 / 40 + 0.15 * 0.85 / 60))


def arms_in_every_cluster(clusters, arms=4):
    rng, rows = np.random.default_rng(0), np.arange(clusters * arms * 3)
    data = pd.DataFrame({"site": rows % clusters, "a": rows // clusters % arms, "y": rng.normal(size=len(rows))})
    return gv.MultinomialModel.from_formula("a ~ 1", data, cluster="site").fit().weight().effect("y ~ 1"), data


def test_arms_within_equal_clusters_are_compared_by_hotellings_test():
    effect, data = arms_in_every_cluster(8)
    gaps = np.diff(data.pivot_table("y", "site", "a"), axis=1)
    assert effect.test_equal().pvalue == pytest.approx(multivariate.test_mvmean(gaps).pvalue)


def test_more_arms_than_clusters_have_no_joint_test():
    with pytest.warns(gv.GpsvarWarning, match="only 3 clusters"):
        effect = arms_in_every_cluster(3)[0]
    with pytest.raises(gv.InputError, match="3 differences at once"):
        effect.test_equal()
    assert "one mean" not in str(effect.summary())


def test_default_doses_leave_out_those_that_one_cluster_carries():
    rng, site = np.random.default_rng(0), np.arange(800) % 40
    data = pd.DataFrame({"site": site, "x": rng.normal(size=800), "y": rng.normal(size=800)})
    data["site"] = np.where(site < 5, 0, site)
    data["dose"] = rng.uniform(0, 5, 800) + 5 * (site < 5)
    design = gv.GPSModel.from_formula("dose ~ x", data, cluster="site").fit().weight()
    curve, asked = design.dose_response("y ~ x", reference=2), design.dose_response("y ~ x", doses=[2, 7.5])
    assert 4 < curve.doses.max() < 6 and "leaves out" in said(curve)
    assert list(asked.doses) == [2, 7.5]
    same = design.dose_response("y ~ x", reference=2, doses=curve.doses)
    assert_allclose(curve.summary_frame(), same.summary_frame(), atol=1e-9)
    apart = gv.GPSModel.from_formula("dose ~ x", data.assign(site=site), cluster="site").fit().weight()
    other = apart.dose_response("y ~ x", reference=2)
    assert other.doses.max() > 6
    pool = gv.pool([curve, other])
    assert list(pool.summary_frame().index) == sorted(set(curve.doses) & set(other.doses))
    assert curve.plot().axes[0].get_xlim()[1] < 6.5


def two_by_two(treated, controls, sizes=(40, 60)):
    events = np.r_[np.arange(sizes[0]) < treated, np.arange(sizes[1]) < controls]
    return pd.DataFrame({"a": np.repeat([1, 0], sizes), "event": events, "years": 2.5})


@pytest.mark.parametrize(("treated", "controls"), [(0, 7), (5, 0), (40, 31), (12, 60), (40, 0), (0, 60)])
def test_an_arm_at_an_end_gets_wilsons_and_newcombes_limits(treated, controls):
    effect = fit("binary", two_by_two(treated, controls), "1").weight().effect("event ~ 1")
    frame = effect.summary_frame(alpha=0.1)
    for arm, events, rows in (("treated", treated, 40), ("control", controls, 60)):
        if events in (0, rows):
            assert_allclose(frame.loc[arm, LIMITS], proportion_confint(events, rows, 0.1, "wilson"), atol=1e-9)
    expected = confint_proportions_2indep(treated, 40, controls, 60, method="newcomb", alpha=0.1)
    assert_allclose(frame.loc["difference", LIMITS], expected, atol=1e-9)
    with np.errstate(divide="ignore"):
        assert frame.estimate["ratio"] == pytest.approx(np.divide(treated / 40, controls / 60))
    ratios = frame.iloc[3:]
    assert ((ratios.ci_lower <= ratios.estimate) & (ratios.estimate <= ratios.ci_upper)).all()
    assert ratios.std_err.isna().all()
    assert "Wilson" in said(effect)


def test_a_difference_of_few_events_gets_newcombes_limits():
    data = two_by_two(4, 12, (4000, 6000)).assign(x=np.arange(10_000) % 2)
    effect = fit("binary", data, "x").weight().effect("event ~ x")
    expected = confint_proportions_2indep(4, 4000, 12, 6000, method="newcomb")
    assert_allclose(effect.conf_int(), expected, rtol=2e-3)  # t quantiles and leverage add of the order of 1/n


def test_a_rate_with_no_events_gets_the_score_limit():
    frame = fit("binary", two_by_two(0, 7), "1").weight().effect("event ~ 1", person_time="years").summary_frame()
    assert_allclose(frame.loc["treated", LIMITS], confint_poisson(0, 100, method="score"), atol=1e-9)
    assert frame.estimate["ratio"] == frame.ci_lower["ratio"] == 0 < frame.ci_upper["ratio"] < np.inf


@pytest.mark.parametrize(
    ("outcome", "options"),
    [
        ("y", {}),
        ("event", {}),
        ("event ~ x", {}),
        ("event", {"person_time": "years"}),
        ("none", {}),
        ("none ~ x", {"person_time": "years"}),
        ("every", {}),
    ],
)
@pytest.mark.parametrize("cluster", [None, "site"])
def test_a_p_value_is_the_level_at_which_a_limit_reaches_no_effect(outcome, options, cluster):
    data, rng = cohort(200)
    event = rng.random(200) < 0.08
    data = data.assign(y=data.noise, event=event, none=event & (data.a == 0), every=~event | (data.a == 1))
    data = data.assign(site=np.arange(200) % 15, years=rng.uniform(1, 3, 200))
    effect = fit("binary", data, "x + z", cluster=cluster).weight().effect(outcome, **options)
    for scale, row in effect.summary_frame()[2:].iterrows():
        if scale != "odds_ratio" or 0 < row.estimate < np.inf:  # the next test has the others
            limits = effect.summary_frame(alpha=row.pvalue).loc[scale, LIMITS]
            assert np.abs(limits - (scale != "difference")).min() < 1e-6


@pytest.mark.parametrize(("treated", "controls"), [(0, 7), (40, 45)])
def test_an_odds_ratio_of_zero_or_infinity_has_the_p_value_of_its_limit(treated, controls):
    effect = fit("binary", two_by_two(treated, controls), "1").weight().effect("event ~ 1")
    limits = effect.summary_frame(alpha=effect.summary_frame().pvalue["odds_ratio"]).loc["odds_ratio", LIMITS]
    assert np.abs(limits - 1).min() < 1e-6


@pytest.mark.parametrize("person_time", [None, "years"])
@pytest.mark.parametrize("outcome", ["event", "event ~ x", "event ~ 1"])
def test_subgroups_with_no_events_in_one_arm_or_in_both(outcome, person_time):
    data, rng = cohort(600)
    data["unit"], data["years"] = np.arange(600) % 4, 2.0
    data["event"] = (rng.random(600) < 0.2) & ((data.unit == 2) | (data.unit == data.a))
    effect = fit("binary", data, "x + z").weight().effect(outcome, by="unit", person_time=person_time)
    limits, ratios = effect.conf_int(), effect.summary_frame().xs("ratio", level=1)
    assert ((limits.ci_lower < effect.estimate) & (effect.estimate < limits.ci_upper)).all()
    assert (effect.estimate[3], effect.pvalue[3]) == (0, 1)
    assert list(ratios.estimate[:2]) == [0, np.inf]
    assert list(ratios.loc[3, LIMITS]) == [0, np.inf]
    assert effect.test_interaction().pvalue < 0.01
    with pytest.raises(gv.InputError, match="has no ratio"):
        effect.test_interaction(scale="ratio")
    effect.plot().canvas.draw()
    effect.plot(scale="ratio").canvas.draw()


@pytest.mark.parametrize(("treated", "controls"), [(0, 7), (5, 0)])
def test_a_plot_shows_the_one_limit_that_a_ratio_has(treated, controls):
    effect = fit("binary", two_by_two(treated, controls), "1").weight().effect("event ~ 1")
    (ax,) = effect.plot(scale="ratio").axes
    limit = effect.summary_frame().loc["ratio", "ci_lower" if treated else "ci_upper"]
    drawn = [x for lines in ax.collections for segment in lines.get_segments() for x in segment.reshape(-1, 2)[:, 0]]
    assert len(drawn) == 2  # a line needs two finite ends
    assert limit in drawn


def test_a_sandwich_on_few_events_is_drawn_up_toward_the_binomial_variance():
    # Ten rows have half of the treated arm's weight, and none of its four events.
    data = two_by_two(4, 8, (200, 200))
    scores = np.where(data.index.isin(range(190, 200)), 0.6 / 19, np.where(data.a, 0.6, 0.4))
    design = gv.from_scores("a ~ x", data.assign(x=data.index % 2), scores).weight()
    plain, row = (design.effect("event ~ x", small_sample=s).summary_frame().loc["treated"] for s in (False, True))
    shares = design.weights[:200] / design.weights[:200].sum()
    binomial = np.sqrt(0.02 * 0.98 * shares @ shares)  # the model gives every treated row a risk of 4/200
    assert plain.std_err < binomial / 2
    assert 0.9 * binomial < row.std_err < 1.05 * binomial


def test_a_dose_of_few_degrees_of_freedom_stays_if_its_band_is_no_wider_than_another():
    """The 99.75% points of t on 2 and 30 degrees of freedom are 14.1 and 3.03."""
    errors, df = np.array([1, 0.21, 0.22, 0.5]), np.array([30, 2, 2, 30])
    assert has_readable_band(Estimates(np.zeros(4), np.diag(errors**2), np.diag(1 / df))).tolist() == [
        True,
        True,
        False,
        True,
    ]
