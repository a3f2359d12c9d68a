"""The effect and the survival curves of strategies, through the public calls."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit

import gpsvar as gv
from gpsvar.studies.periods import simulate

REFERENCE = Path(__file__).parents[1] / "reference"
DATA = pd.read_csv(REFERENCE / "periods.csv")
THREE = {"always": 1, "never": 0, "if_high": "(l1 > 0.5) | (lag(a) == 1)"}
RISK, WEIGHTED, WRITTEN = "Surv(period, event)", "Surv(period, event) ~ 1", "Surv(period, event) ~ w1 + l1"
LIMITS = ["estimate", "std_err", "ci_lower", "ci_upper"]


def weigh(data=DATA, strategies=None, terms="lag(a) + w1 + l1 + l2", **options):
    fit = gv.PropensityModel.from_formula(f"a ~ {terms}", data, id="id", period="period", **options).fit()
    return fit.weight(strategies=strategies)


def by_row(survival, column="estimate"):
    return survival.summary_frame()[column].unstack()


def follows(data, arm):
    return data["a"].eq(arm).groupby(data["id"]).cummin()


# Against other software, and against the estimators for one time.


def test_weighted_curves_are_those_of_r():
    expected = pd.DataFrame(json.loads((REFERENCE / "periods.json").read_text())["risks"])
    design = weigh(strategies=THREE)
    np.testing.assert_allclose(by_row(design.survival(WEIGHTED, censoring="l1 + l2"))[list(THREE)], expected, atol=1e-6)
    effect = design.effect(WEIGHTED, horizon=2, censoring="l1 + l2").summary_frame()
    np.testing.assert_allclose(effect["estimate"][list(THREE)], expected.loc[2], atol=1e-6)


def test_written_terms_are_within_half_a_standard_error_of_ltmle():
    # ltmle 1.3.0, with these terms in each period's models of treatment, loss and outcome.
    risks, errors = np.array([0.1946, 0.3658, 0.2541]), np.array([0.0153, 0.0169, 0.0188])
    terms = "w1 + w2 + l1 + l2 + lag(a)"
    effect = weigh(strategies=THREE, terms=terms).effect(f"{RISK} ~ {terms}", horizon=3, censoring=terms)
    table = effect.summary_frame().loc[list(THREE)]
    assert (np.abs(table["estimate"] - risks) < errors / 2).all()
    np.testing.assert_allclose(table["std_err"], errors, rtol=0.15)


@pytest.mark.parametrize(("over_time", "at_one_time"), [("y", "y"), (RISK, "event")])
def test_one_period_agrees_with_a_treatment_at_one_time(over_time, at_one_time):
    data = DATA.query("period == 0").dropna()
    data["y"] = np.random.default_rng(0).normal(data["a"] + data["l1"] + data["w1"])
    long = weigh(data, terms="w1 + l1 + l2")
    plain = gv.PropensityModel.from_formula("a ~ w1 + l1 + l2", data).fit().weight()

    def tables(terms):
        own = long.effect(over_time + terms, horizon=0).summary_frame()
        return own[LIMITS].to_numpy(), plain.effect(at_one_time + terms).summary_frame()[LIMITS].to_numpy()

    np.testing.assert_allclose(*tables(" ~ 1"), rtol=1e-7)
    for terms in (" ~ w1 + l1 + l2", ""):  # other regressions, so they agree only to a part of the error
        own, other = tables(terms)
        assert (np.abs(own[:, 0] - other[:, 0]) < 0.25 * other[:, 1]).all()
        np.testing.assert_allclose(own[:, 1], other[:, 1], rtol=0.1)


def test_the_restricted_mean_sums_the_curve():
    survival = weigh(DATA.assign(period=DATA["period"] + 2010)).survival(WEIGHTED)
    free = (1 - by_row(survival)[["always", "never"]]).cumsum()
    for horizon in (2010, 2012):
        table = survival.restricted_mean(horizon)["estimate"]
        always, never = free.loc[horizon]
        np.testing.assert_allclose(table, [always, never, always - never, always / never])


def test_with_a_cause_it_is_the_periods_lost_to_that():
    data = DATA.assign(event=DATA["event"] * (1 + DATA["id"] % 2))
    survival = weigh(data).survival(WEIGHTED, cause=2)
    assert survival.restricted_mean(3).loc["never", "estimate"] == pytest.approx(by_row(survival)["never"].sum())
    with pytest.raises(gv.InputError, match="competing events"):
        survival.plot(survival=True)


def test_subgroups_of_a_model_that_is_fitted_apart_in_each_are_separate_analyses():
    alone = weigh(DATA.query("w2 == 1"), terms="l1 + C(period)").effect(WRITTEN, horizon=3, censoring="l1")
    both = weigh(terms="C(w2) * (l1 + C(period))").effect(WRITTEN, horizon=3, by="w2", censoring="l1")
    np.testing.assert_allclose(both.summary_frame().loc[1][LIMITS[:2]], alone.summary_frame()[LIMITS[:2]], rtol=1e-5)
    z = np.diff(both.estimate)[0] / np.hypot(*both.std_err)
    assert both.test_interaction().statistic == pytest.approx(z**2, rel=0.01)


def test_a_pool_follows_rubins_rules():
    rng = np.random.default_rng(0)
    designs = [weigh(DATA.assign(l1=DATA["l1"] + rng.normal(size=len(DATA)))) for _ in range(3)]
    effects = [design.effect(WRITTEN, horizon=3) for design in designs]
    estimates, errors = np.transpose([(effect.estimate, effect.std_err) for effect in effects])
    pool = gv.pool(effects)
    assert pool.estimate == pytest.approx(estimates.mean())
    assert pool.std_err**2 == pytest.approx(np.mean(errors**2) + 4 / 3 * estimates.var(ddof=1))
    assert "Rubin's rules" in str(pool.summary())

    curves = [design.survival(WEIGHTED) for design in designs]
    logits = [logit(by_row(curve)["never"]) for curve in curves]
    np.testing.assert_allclose(logit(by_row(gv.pool(curves))["never"]), np.mean(logits, axis=0))
    with pytest.raises(gv.InputError, match="same strategies"):
        gv.pool([curves[0], weigh(strategies={"always": "l1 > 0", "never": 0}).survival(WEIGHTED)])


# The tables.


def test_of_two_strategies_the_first_is_set_against_the_second():
    effect = weigh(strategies={"off": 0, "on": 1}).effect(WEIGHTED, horizon=3)
    table = effect.summary_frame()["estimate"]
    assert list(table.index) == ["off", "on", "difference", "ratio", "odds_ratio"]
    assert effect.estimate == pytest.approx(table["off"] - table["on"])
    assert effect.contrast(scale="ratio")["estimate"] == pytest.approx(table["off"] / table["on"])
    assert effect.contrast("on", "off")["estimate"] == pytest.approx(-effect.estimate)
    assert effect.e_value()["estimate"] == pytest.approx(
        table["ratio"] + np.sqrt(table["ratio"] * (table["ratio"] - 1))
    )
    with pytest.raises(gv.InputError, match="change their order"):
        weigh().effect(WEIGHTED, horizon=3, reference="always")


def test_more_have_a_reference():
    effect = weigh(strategies=THREE).effect(WEIGHTED, horizon=3, reference="never")
    table = effect.summary_frame()["estimate"]
    assert list(table.index[3:]) == ["always - never", "if_high - never", "always / never", "if_high / never"]
    assert effect.contrast("if_high", "always")["estimate"] == pytest.approx(table["if_high"] - table["always"])
    assert effect.test_equal().pvalue < 1e-6
    with pytest.raises(gv.InputError, match="one of the strategies.*if_high"):
        effect.contrast("if high")


def test_counts_are_of_followers():
    design, always = weigh(), follows(DATA, 1)
    at_risk = by_row(design.survival(WEIGHTED), "at_risk")["always"]
    assert at_risk.tolist() == always.groupby(DATA["period"]).sum().tolist()
    row = gv.compare({"Risk": design.effect(WEIGHTED, horizon=2)}).summary_frame().loc["Risk"]
    assert row["events_treated"] == DATA["event"][always & (DATA["period"] <= 2)].sum()
    assert row["rows_treated"] == at_risk[0]


def test_curves_rise_within_their_band_whatever_the_order_of_the_rows():
    survival = weigh().survival(RISK)
    table = survival.summary_frame()
    assert (by_row(survival)[["always", "never"]].diff().dropna() >= 0).all(axis=None)
    assert ((table.band_lower < table.ci_lower) & (table.ci_upper < table.band_upper)).all()
    assert survival.test_equal().pvalue < 1e-6
    assert survival.outcome_model.fittedvalues[DATA["event"].notna()].mean() == pytest.approx(
        DATA["event"].mean(), 0.01
    )

    shuffled = weigh(DATA.sample(frac=1, random_state=0)).survival(RISK)
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(shuffled)).summary_frame(), table, rtol=1e-5)


def test_the_plot_has_the_tables_risks_and_followers():
    survival = weigh(DATA.assign(period=DATA["period"] + 2010)).survival(WEIGHTED)
    (ax,) = survival.plot(labels={"always": "$On$"}).axes
    np.testing.assert_allclose(ax.lines[1].get_xydata(), by_row(survival)["never"].reset_index())
    texts = {text.get_text() for text in ax.texts}
    assert {r"\$On\$", *(f"{count:,}" for count in by_row(survival, "at_risk")["never"])} <= texts


# Where followers run out.


@pytest.fixture(scope="module")
def dwindling():
    data = simulate("monthly", n=150)
    data["a"] = data["a"].mask(data["period"] == 10 + data["id"] // 6, 1 - data["a"])  # each strays in turn
    counts = [follows(data, arm).groupby(data["period"]).sum() for arm in (0, 1)]
    enough = np.minimum(*counts) >= 5
    return weigh(data), int(enough[enough].index.max())


def test_default_times_are_twelve_and_end_where_followers_run_out(dwindling):
    design, end = dwindling
    times = by_row(design.survival(WEIGHTED)).index
    assert 12 < end < 35
    assert (len(times), times[-1]) == (12, end)
    assert np.ptp(np.diff(times)) <= 1


def test_a_later_period_is_refused_with_the_latest_that_works(dwindling):
    design, end = dwindling
    for call in (
        lambda: design.effect(WEIGHTED, horizon=end + 1),
        lambda: design.survival(WEIGHTED, times=[1, end + 1]),
        lambda: design.survival(WEIGHTED).restricted_mean(100),
    ):
        with pytest.raises(gv.InputError, match=f"The latest period that works is period = {end}"):
            call()
    with pytest.raises(gv.InputError, match="times takes periods"):
        design.survival(WEIGHTED, times=[1.5, 3])


def test_few_followers_get_a_grave_note(dwindling):
    design, end = dwindling
    effect = design.effect(WEIGHTED, horizon=end)
    assert "Its estimate cannot be trusted" in " ".join(str(effect.summary()).split())
    assert "Overlap was poor: only" in effect.methods()
    assert not any("Poor" in note for note in weigh().effect(WEIGHTED, horizon=3).summary(notes="all").notes)


def test_a_strategy_that_some_can_hardly_follow_gets_one_too():
    rng = np.random.default_rng(0)
    barred = DATA["id"] % 5 == 0
    data = DATA.assign(barred=barred, a=np.where(barred, rng.random(len(DATA)) < 0.005, DATA["a"]))
    notes = weigh(data, terms="barred").effect(WRITTEN, horizon=3).summary(notes="all").notes
    (note,) = [note for note in notes if "would reach" in note]
    assert note.startswith("Poor overlap: 20% of the population")
    assert "following 'always'" in note


def test_a_heavy_person_is_named():
    data = DATA.sample(frac=1, random_state=0)
    person = DATA["id"][follows(DATA, 1) & (DATA["period"] == 3)].iloc[7]
    data["y"] = np.random.default_rng(0).normal(size=len(data)) + 100 * (data["id"] == person)
    notes = weigh(data).effect("y ~ 1").summary(notes="all").notes
    assert any(note.startswith(f"One person, id {person}, supplies") for note in notes)


@pytest.mark.parametrize("outcome", [RISK, WRITTEN])
def test_a_model_claims_no_more_than_the_followers_show_when_they_had_no_event(outcome):
    data = DATA.assign(event=DATA["event"].mask(follows(DATA, 1) & (DATA["event"] == 1)))
    design = weigh(data)
    modelled, weighted = (design.effect(each, horizon=2).summary_frame().loc["always"] for each in (outcome, WEIGHTED))
    assert modelled["estimate"] == 0
    assert modelled["ci_upper"] == pytest.approx(weighted["ci_upper"], rel=0.25)


def test_a_result_says_when_its_design_is_not_balanced():
    data = simulate("bent", n=3000)
    notes = weigh(data, terms="lag(a) + w1 + w2 + l1 + l2").effect(WEIGHTED, horizon=2).summary().notes
    assert any(note.startswith("The design is not balanced") for note in notes)
    assert not any("not balanced" in note for note in weigh().effect(WEIGHTED, horizon=2).summary().notes)


def test_clusters_that_are_the_people_change_nothing():
    plain, clustered = (weigh(**given).effect(WEIGHTED, horizon=3) for given in ({}, {"cluster": "id"}))
    pd.testing.assert_frame_equal(plain.summary_frame(), clustered.summary_frame())


def test_a_rule_may_not_read_its_own_periods_outcome():
    design = weigh(DATA.fillna({"event": 0}), {"peeks": "event == 1", "never": 0})
    with pytest.raises(gv.InputError, match=r"a rule may only have lag\(event\)"):
        design.effect(RISK, horizon=2)


def test_a_grace_period_serves_when_everyone_starts_untreated():
    """A first period in which nothing is chosen and nothing happens changes no later risk."""
    waiting = DATA[DATA["period"] == 0].assign(period=-1, a=0, event=0)
    later = weigh(
        pd.concat([waiting, DATA]), {"always": "period >= 0", "never": 0}, "lag(a) + w1 + l1 + I(period == 0)"
    )
    expected = weigh(terms="lag(a) + w1 + l1").effect(WEIGHTED, horizon=3, censoring="1").summary_frame()
    found = later.effect(WEIGHTED, horizon=3, censoring="1").summary_frame()
    pd.testing.assert_frame_equal(found, expected, rtol=1e-5)
