"""Pooled results against Rubin's rules, applied by hand to the rows of the separate results."""

import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn.linear_model import Ridge

import gpsvar as gv
from gpsvar.report.merging import merged_facts, merged_notes

M, N = 3, 500
PLAIN = {"small_sample": False}  # so that the members' degrees of freedom are infinite, and limits are Wald's
COLUMNS = ["estimate", "std_err", "ci_lower", "ci_upper"]


@cache
def imputed():
    """Data sets that differ in a third of x."""
    rng = np.random.default_rng(1)
    x, z = rng.normal(size=(2, N))
    a, w = rng.random(N) < special.expit(0.7 * x), 5 + 0.5 * x + rng.normal(size=N)
    time, end = rng.exponential(3 * np.exp(0.4 * a - 0.5 * x)), rng.uniform(1, 8, N)
    data = pd.DataFrame({"a": 1 * a, "w": w, "z": z, "t": np.minimum(time, end), "d": 1 * (time < end)})
    data["y"], data["b"] = 5 + a + w + x + rng.normal(size=N), 1 * (rng.random(N) < special.expit(x + 0.5 * a - 1))
    data["g"], data["arm"] = rng.choice(["f", "m"], N), np.array(["A", "B", "C"])[a + rng.integers(2, size=N)]
    return [data.assign(x=x + (np.arange(N) % 3 == 0) * rng.normal(size=N)) for _ in range(M)]


def design(treatment, data, **options):
    model = {"a": gv.PropensityModel, "w": gv.GPSModel, "arm": gv.MultinomialModel}[treatment]
    return model.from_formula(f"{treatment} ~ x + z", data).fit().weight(**options)


@cache
def designs(treatment):
    return [design(treatment, data) for data in imputed()]


def check(pool, frames, link):
    """`link` is "log", "logit" or "plain", or a function from the last part of a row's label to one of them."""
    pool, frames = (pd.DataFrame([pool]), [pd.DataFrame([f]) for f in frames]) if pool.ndim == 1 else (pool, frames)
    assert len(pool.dropna(how="all"))
    for label, row in pool.dropna(how="all").iterrows():
        q, se = np.transpose([frame.loc[label, COLUMNS[:2]].to_numpy(float) for frame in frames])
        kind = link if isinstance(link, str) else link(label[-1] if isinstance(label, tuple) else label)
        q, se = {"log": (np.log(abs(q) + 1e-300), se), "plain": (q, se)}.get(kind) or (
            special.logit(q),
            se / q / (1 - q),
        )
        between = (1 + 1 / len(q)) * q.var(ddof=1)
        total = np.mean(se**2) + between
        reach = stats.t.ppf(0.975, (len(q) - 1) / max(between / (total or 1), 1e-9) ** 2) * np.sqrt(total)
        back = {"log": np.exp, "logit": special.expit, "plain": np.array}[kind]
        middle, lower, upper = back(q.mean() + np.array([0, -reach, reach]))
        error = np.sqrt(total) * (middle * (1 - middle) if kind == "logit" else 1)
        np.testing.assert_allclose(row[COLUMNS].to_numpy(float), [middle, error, lower, upper], 1e-7, 1e-12)


def of_risks(label):
    if "ratio" in label or "/" in label:
        return "log"
    return "plain" if label in ("difference", "total") or " - " in label else "logit"


CASES = {
    "amount": ("a", lambda d, **o: d.effect("y ~ x + z", **o), "plain"),
    "risk": ("a", lambda d, **o: d.effect("b ~ x + z", **o), of_risks),
    "horizon": ("a", lambda d, **o: d.effect("Surv(t, d) ~ x", horizon=2, **o), of_risks),
    "three arms": ("arm", lambda d, **o: d.effect("b ~ x + z", **o), of_risks),
    "survival": ("a", lambda d, **o: d.survival("Surv(t, d) ~ x", times=[1, 2], **o), of_risks),
    "survival of three": ("arm", lambda d, **o: d.survival("Surv(t, d) ~ 1", times=[1, 2], **o), of_risks),
    "curve": ("w", lambda d, **o: d.dose_response("b ~ x + z", doses=[4, 5, 6], **o), "logit"),
    "trend": ("w", lambda d, **o: d.trend("b ~ x + z", per=2, **o), of_risks),
    "policy": ("w", lambda d, **o: d.policy("b ~ x + z", shift=0.3, **o), of_risks),
    "policies": ("w", lambda d, **o: d.policy("b ~ x + z", at_most=[5, 6], **o), of_risks),
}


@cache
def members(case, by=None):
    treatment, ask, _ = CASES[case]
    return [ask(each, by=by, **PLAIN) for each in designs(treatment)]


@pytest.mark.slow
@pytest.mark.parametrize("by", [None, "g"])
@pytest.mark.parametrize("case", CASES)
def test_every_row_follows_the_rules(case, by):
    results = members(case, by)
    frames = [result.summary_frame() for result in results]
    pool = pickle.loads(pickle.dumps(gv.pool(results)))
    assert type(pool) is type(results[0])
    assert pool.summary_frame().index.equals(frames[0].index)
    check(pool.summary_frame(), frames, CASES[case][2])
    pd.testing.assert_frame_equal(results[0].summary_frame(), frames[0])
    assert not results[0].members
    if by:
        text = str(pool.summary())
        assert "over 3 imputed data sets" in text
        assert "Fraction of missing information" in text
        assert pool.plot().axes


def test_the_other_questions_follow_the_rules():
    for case, ask, link in [
        ("amount", lambda r: r.contrast(scale="ratio"), "log"),
        ("three arms", lambda r: r.contrast("C", "B", scale="odds_ratio"), "log"),
        ("survival", lambda r: r.hazard_ratio(), "log"),
        ("survival", lambda r: r.restricted_mean(3).loc[["difference", "ratio"]], of_risks),
        ("curve", lambda r: r.slopes(), "plain"),
        ("curve", lambda r: r.contrast(6.2, 4.1, scale="ratio"), "log"),
        ("curve", lambda r: r.summary_frame(reference=5, scale="odds_ratio"), "log"),
    ]:
        check(ask(gv.pool(members(case))), [ask(result) for result in members(case)], link)


def test_tests_of_one_contrast_are_its_pooled_t_test():
    pool = gv.pool(members("amount"))
    assert pool.test_equal().pvalue == pytest.approx(pool.pvalue, rel=1e-6, abs=0)
    results = members("trend", "g")
    gaps, variances = np.transpose([(r.estimate.diff().iloc[1], (r.std_err**2).sum()) for r in results])
    total = variances.mean() + (between := (1 + 1 / M) * gaps.var(ddof=1))
    expected = 2 * stats.t.sf(abs(gaps.mean()) / np.sqrt(total), (M - 1) * (total / between) ** 2)
    assert gv.pool(results).test_interaction().pvalue == pytest.approx(expected)


@pytest.mark.parametrize(
    ("case", "by", "test"),
    [
        ("curve", None, "test_linear"),
        ("curve", None, "test_flat"),
        ("curve", "g", "test_interaction"),
        ("survival", None, "test_equal"),
        ("three arms", None, "test_equal"),
        ("three arms", "g", "test_interaction"),
        ("policy", "g", "test_interaction"),
    ],
)
def test_tests_read_every_member(case, by, test):
    results = members(case, by)
    alone, copies, forward, backward = (
        getattr(result, test)().pvalue
        for result in (results[0], gv.pool(results[:1] * 2), gv.pool(results), gv.pool(results[::-1]))
    )
    assert copies == pytest.approx(alone, rel=1e-6)
    assert forward == pytest.approx(backward, rel=1e-6)
    assert forward != pytest.approx(alone, rel=1e-3)


def test_copies_keep_their_band_and_are_pointed_out():
    curve = members("curve")[0]
    pool = gv.pool([curve, curve])
    pd.testing.assert_frame_equal(pool.summary_frame(), curve.summary_frame())
    assert "separate imputations" in pool.summary().notes[0]


def test_newcombes_limits_are_near_the_rules_when_events_are_many():
    results = [each.effect("b ~ x + z") for each in designs("a")]
    pool, values = gv.pool(results), np.array([result.estimate for result in results])
    error = np.sqrt(np.mean([result.std_err**2 for result in results]) + (1 + 1 / M) * values.var(ddof=1))
    assert (pool.estimate, pool.std_err) == pytest.approx((values.mean(), error))
    assert pool.conf_int() == pytest.approx(values.mean() + np.array([-1.97, 1.97]) * error, abs=0.1 * error)


@pytest.mark.parametrize("events", [(0, 0, 0), (0, 1, 2)])
def test_an_arm_with_no_events(events):
    results = []
    for data, count in zip(imputed(), events, strict=True):
        rare = data["b"].where(data["a"] == 0, 1 * (data["a"].cumsum() <= count))
        results.append(design("a", data.assign(b=rare)).effect("b ~ 1", small_sample=False))
    frame, own = gv.pool(results).summary_frame(), pd.concat([result.summary_frame() for result in results])
    assert frame.loc["treated", "estimate"] == pytest.approx(own.loc["treated", "estimate"].mean())
    for row in ("treated", "difference", "ratio"):
        assert frame.loc[row, "ci_lower"] <= frame.loc[row, "estimate"] < frame.loc[row, "ci_upper"]
    (risk, error, _, upper), own = frame.loc["treated", COLUMNS], own.loc["treated"]
    between = (1 + 1 / M) * own["estimate"].var()
    assert error**2 == pytest.approx(np.mean(own["std_err"] ** 2) + between)
    if any(events):  # Wilson's limit, on the rows that would give that error
        t = stats.t.ppf(0.975, (M - 1) * (error**2 / between) ** 2)
        assert upper - risk == pytest.approx(t * error * np.sqrt(upper * (1 - upper) / (risk * (1 - risk))))
    else:
        assert own["ci_upper"].min() < upper < own["ci_upper"].max()


def test_default_doses_and_times_become_common():
    sets = [data.assign(w=data["w"] * (1 + k / 5), t=data["t"] * (1 + k / 2)) for k, data in enumerate(imputed())]
    doses, arms = ([design(treatment, data) for data in sets] for treatment in "wa")
    curves = [each.dose_response("y ~ x", **PLAIN) for each in doses]
    pool = gv.pool(curves)
    assert not np.array_equal(curves[0].doses, pool.doses)
    again = [each.dose_response("y ~ x", doses=pool.doses, **PLAIN).summary_frame() for each in doses]
    check(pool.summary_frame(), again, "plain")
    np.testing.assert_allclose(pool.summary_frame()["ess"], sum(frame["ess"] for frame in again) / M)
    assert 0 <= pool.test_linear().pvalue <= 1
    with pytest.raises(gv.InputError, match="beyond the observed"):
        gv.pool(curves[::-1]).contrast(sets[-1]["w"].max(), 6)

    frame = gv.pool([each.survival("Surv(t, d) ~ 1", **PLAIN) for each in arms[::-1]]).summary_frame()
    again = [each.survival("Surv(t, d) ~ 1", times=frame.index.unique(0), **PLAIN).summary_frame() for each in arms]
    check(frame, again, of_risks)
    counts = sum(own["at_risk"] for own in again) / M
    assert (frame["at_risk"] - counts).loc[:, ["treated", "control"]].abs().max() <= 0.5


@pytest.mark.parametrize("case", ["amount", "survival", "curve", "trend", "policy"])
def test_a_subgroup_that_fails_in_one_member_is_empty(case):
    treatment, ask, link = CASES[case]
    sets = [
        data.assign(g=data["g"].mask(data.index < count, "e")) for data, count in zip(imputed(), (150, 1), strict=False)
    ]
    results = [ask(design(treatment, data), by="g", **PLAIN) for data in sets]
    assert results[0].summary_frame().loc["e", "estimate"].notna().all()
    pool = gv.pool(results)
    assert pool.summary_frame().loc["e"].isna().all(axis=None)
    check(pool.summary_frame(), [result.summary_frame() for result in results], link)
    assert sum("where g is e. It has none in 1 of the 2" in note for note in pool.summary().notes) == 1


@pytest.mark.parametrize(("treatment", "by"), [("a", None), ("arm", "g"), ("w", None), ("w", "g")])
def test_balance_has_the_mean_and_the_worst(treatment, by):
    reports = [each.balance(by=by) for each in designs(treatment)]
    pool = pickle.loads(pickle.dumps(gv.pool(reports)))
    pd.testing.assert_frame_equal(pool.table.iloc[:, :-2], sum(report.table for report in reports) / M)
    np.testing.assert_allclose(pool.table["worst_after"], np.abs([r.table["after"] for r in reports]).max(axis=0))
    assert "worst_after" in str(pool.summary())
    assert pool.plot().axes


def test_imbalances_that_cancel_are_not_balance():
    sets = [imputed()[0].assign(v=sign * imputed()[0]["y"]) for sign in (1, -1)]
    pool = gv.pool([design("a", data).balance(terms="~ v") for data in sets])
    assert pool.max_abs < 1e-9
    assert not pool.balanced


def test_what_cannot_be_pooled_is_refused():
    arms, dose, data = designs("a")[0], designs("w")[0], imputed()[0]
    effect, flipped = arms.effect("b ~ x"), gv.PropensityModel.from_formula("a ~ x", data, treated=0).fit().weight()
    for results, words in [
        (effect, "a list"),
        ([effect], "two results or more"),
        ([arms, arms], "whole analysis"),
        ([gv.pool([effect, effect]), effect], "pooled again"),
        ([effect, arms.balance()], "same kind"),
        ([effect, arms.effect("d ~ x")], "same outcome"),
        ([effect, arms.effect("b ~ x", family="poisson")], "same family"),
        ([effect, arms.effect("b ~ x", by="g")], "same by"),
        ([effect, design("a", data, estimand="ATO").effect("b ~ x")], "same estimand"),
        ([effect, flipped.effect("b ~ x")], "same treated arm"),
        ([design("arm", d).effect("b ~ x") for d in (data, data.replace({"arm": {"C": "D"}}))], "same arms"),
        ([arms.effect("Surv(t, d) ~ 1", horizon=h) for h in (1, 2)], "same horizon"),
        ([dose.trend("y ~ x", per=per) for per in (1, 2)], "same per"),
        ([dose.dose_response("y ~ x", bandwidth=each) for each in (None, 2)], "same bandwidth"),
        ([dose.policy("y ~ x", shift=1), dose.policy("y ~ x", multiply=1)], "same policy"),
        ([arms.balance(), dose.balance()], "same treatment"),
    ]:
        with pytest.raises(gv.InputError, match=words):
            gv.pool(results)
    with pytest.raises(AttributeError, match=r"members\[0\]"):
        _ = gv.pool([effect, effect]).outcome_model


def test_near_copies_are_said_once_and_subgroups_and_arms_stay_apart():
    small = "Where g is {}: The effective sample size of the {} arm is small, {}.".format
    notes = [["Same.", small(1, 2, 80)], ["Same.", small(2, 2, 70), small(1, 3, 60), small(1, 2, 75)]]
    assert merged_notes(notes, "g") == [
        "Same.",
        f"{small(1, 2, 80)} (From data set 1; the like holds in all 2.)",
        f"{small(2, 2, 70)} (In 1 of the 2 data sets.)",
        f"{small(1, 3, 60)} (In 1 of the 2 data sets.)",
    ]
    facts = [{"Sizes": "1,020 treated, 7 controls", "Gone": None}, {"Sizes": "980 treated, 7 controls", "Gone": None}]
    assert merged_facts(facts) == {"Sizes": "980 to 1,020 treated, 7 controls", "Gone": None}


def scores(terms="x + z", k=1, **options):
    return gv.PropensityModel.from_formula(f"a ~ {terms}", imputed()[k].assign(site=np.arange(N) % 9), **options).fit()


UNLIKE = {
    "design": lambda: scores().stratify().effect("y ~ x"),
    "cap": lambda: scores().weight(cap=0.9).effect("y ~ x"),
    "score_range": lambda: scores().weight(score_range=(0.2, 0.8)).effect("y ~ x"),
    "treatment model": lambda: scores(link="probit").weight().effect("y ~ x"),
    "calibration": lambda: scores().calibrate().weight().effect("y ~ x"),
    "covariates": lambda: scores("x").weight().effect("y ~ x"),
    "terms in the treatment model": lambda: scores("x * z").weight().effect("y ~ x"),
    "sampling weights": lambda: scores(sampling_weights="t").weight().effect("y ~ x"),
    "outcome model": lambda: scores().weight().effect("y"),
    "terms in the outcome model": lambda: scores().weight().effect("y ~ x + z"),
    "learner": lambda: scores().weight().effect("y ~ x", learner=Ridge(), folds=2),
}


@pytest.mark.parametrize("name", UNLIKE)
def test_a_pool_is_of_one_analysis(name):
    with pytest.raises(gv.InputError, match=f"the same {name},"):
        gv.pool([scores(k=0).weight().effect("y ~ x"), UNLIKE[name]()])


def test_a_pool_of_doses_is_of_one_design():
    with pytest.raises(gv.InputError, match="the same dose_range"):
        gv.pool([designs("w")[0].trend("y ~ x"), design("w", imputed()[1], dose_range=(4, 6)).trend("y ~ x")])
    fits = [gv.GPSModel.from_formula("t ~ x", imputed()[0], transform=each).fit() for each in (None, "log")]
    with pytest.raises(gv.InputError, match="the same transform"):
        gv.pool([fit.weight().trend("y ~ x") for fit in fits])


@pytest.mark.filterwarnings("ignore:Left out")
def test_seeds_may_differ_and_so_may_a_term_that_one_imputation_made_constant():
    sets = [data.assign(rare=np.arange(N) < 40 * k) for k, data in enumerate(imputed())]
    members = [
        design("a", data).effect("y ~ x + rare", learner=Ridge(), folds=2, seed=k) for k, data in enumerate(sets)
    ]
    assert gv.pool(members).estimate == pytest.approx(np.mean([member.estimate for member in members]))
