"""Strategies, outcomes and structural models on long data."""

import json

import numpy as np
import pandas as pd
import patsy
import pytest
import statsmodels.formula.api as smf

import gpsvar as gv
from gpsvar.data.outcome import OutcomeOptions
from gpsvar.data.periods import read_period_outcome, read_strategies, read_structural_model, with_treatment
from gpsvar.data.sample import RowOptions, read_formula
from tests.data.long_data import LONG, REFERENCE, columns, model, periods, shift

DATA = periods(300)
LAST = shift(DATA, DATA.a)
SURV = "Surv(period, event)"


def sample_of(data=DATA, formula="a ~ lag(a) + l1", **options):
    return model(formula, data, **options).sample


def options(**given):
    return OutcomeOptions(folds=5, seed=0, small_sample=True, **given)


def outcome_of(text, data=DATA, **given):
    return read_period_outcome(sample_of(data), text, options(**given))


def test_the_records_give_the_weighted_risks_of_r():
    data = periods()
    fit = model("a ~ lag(a) + w1 + l1 + l2", data).fit()._usable
    sample, panel = fit.sample, fit.sample.panel
    outcome = read_period_outcome(sample, f"{SURV} ~ 1", options(over_time=True))
    stays = smf.logit("stays ~ a + l1 + l2", data.assign(stays=1 - outcome.lost_within)).fit(disp=0).predict()
    own = np.where(sample.treatment == 1, fit.scores, 1 - fit.scores)

    strategies = read_strategies(sample, {"always": 1, "never": 0, "if_high": "(l1 > 0.5) | (lag(a) == 1)"})
    for name, expected in json.loads((REFERENCE / "periods.json").read_text())["risks"].items():
        weights = panel.cumprod((strategies[name][:, 0] == sample.treatment) * outcome.observed / own / stays)
        hazards = np.array([np.average(outcome.event[rows], weights=weights[rows]) for rows in panel.by_period])
        np.testing.assert_allclose(1 - np.cumprod(1 - hazards), expected, atol=1e-8)


@pytest.mark.parametrize(
    ("values", "treated"),
    [((0, 1), None), ((False, True), None), (("no", "yes"), None), (("placebo", "drug"), "drug"), ((1, 2), 2)],
)
def test_strategies_however_the_treatment_is_coded(values, treated):
    off, on = values
    sample = sample_of(DATA.assign(a=DATA.a.map(dict(enumerate(values)))), treated=treated)
    grace = f"(a == {on!r}) | (lag(a) == {on!r}) | (period >= 2)"
    read = read_strategies(
        sample, {"on": on, "off": off, "grace": grace, "by level": f"ifelse(l1 > 0, {on!r}, {off!r})"}
    )
    assert (read["on"] == 1).all()
    assert (read["off"] == 0).all()
    np.testing.assert_array_equal(read["grace"], np.c_[(LAST == 1) | (DATA.period >= 2), np.ones(len(DATA))])
    np.testing.assert_array_equal(read["by level"], np.c_[DATA.l1 > 0, DATA.l1 > 0])
    assert {name: arms.mean() for name, arms in read_strategies(sample, None).items()} == {"always": 1, "never": 0}


def test_in_a_rule_only_the_lag_is_zero_at_first():
    read = read_strategies(sample_of(), {"alternate": "lag(a) == 0", "at most two": "cumsum(a) <= 2"})
    np.testing.assert_array_equal(read["alternate"][:, 0], LAST == 0)
    before = DATA.groupby("id").a.cumsum() - DATA.a
    np.testing.assert_array_equal(read["at most two"], np.c_[before <= 2, before <= 1])


@pytest.mark.parametrize(("off", "on"), [(1, 0), (1, 2), (True, False), ("placebo", "drug")])
def test_in_a_rule_everyone_is_untreated_before_the_start(off, on):
    sample = sample_of(DATA.assign(a=DATA.a.map({0: off, 1: on})), treated=on)
    read = read_strategies(sample, {"stay": "lag(a)", "switch": f"ifelse(lag(a) == {on!r}, {off!r}, {on!r})"})
    np.testing.assert_array_equal(read["stay"][:, 0], LAST == 1)
    np.testing.assert_array_equal(read["switch"][:, 0], LAST == 0)


@pytest.mark.parametrize("rule", ["(a == 1) | (period >= 2)", "lag(`a`, 2) != 'Yes'", "baseline(g) == 'P'"])
def test_a_rule_cannot_ask_for_a_level_that_is_not_there(rule):
    sample = sample_of(DATA.assign(a=DATA.a.map({0: "no", 1: "yes"})))
    with pytest.raises(gv.InputError, match=r"is never .* one of its levels: ('no', 'yes'|'p', 'q', 'r')"):
        read_strategies(sample, {"never": 0, "rule": rule})


def test_a_rule_may_start_with_not():
    read = read_strategies(sample_of(), {"never": 0, "low": "~(l1 > 0)"})
    np.testing.assert_array_equal(read["low"][:, 0], DATA.l1 <= 0)


def test_strategies_for_several_arms():
    sample = gv.MultinomialModel.from_formula("g ~ lag(g) + l1", DATA, **LONG).sample
    assert {name: arms.mean() for name, arms in read_strategies(sample, None).items()} == {"p": 0, "q": 1, "r": 2}
    read = read_strategies(sample, {"all q": "q", "r if high": "ifelse(l1 > 0, 'r', g)"})
    np.testing.assert_array_equal(read["r if high"], np.where((DATA.l1 > 0).to_numpy()[:, None], 2, [0, 1, 2]))
    with pytest.raises(gv.InputError, match="must give a level of 'g'"):
        read_strategies(sample, {"all q": "q", "high": "l1 > 0"})


@pytest.mark.parametrize(
    ("strategies", "message"),
    [
        ({"only": 1}, "at least two"),
        ([0, 1], "takes a dict"),
        ({"x": 0, "difference": 1}, "cannot be named"),
        ({"x": 0, "z": 2}, "In the strategy 'z'.*2 is neither"),
        ({"x": 0, "z": lambda d: d.l1 > 0}, "is neither"),
        ({"x": 0, "z": "l3 > 0"}, "no column 'l3'"),
        ({"x": 0, "z": "l1"}, "must give True or False"),
        ({"x": 0, "z": "l1 > 0 and l2 == 1"}, "join them with &"),
        ({"x": 0, "z": "l1 > 0 | l2 == 1"}, "in parentheses"),
        ({"x": 0, "z": "l1 >"}, "Cannot read"),
        ({"x": 0, "z": "event == 1"}, "'event' is missing in .* as for id"),
    ],
)
def test_strategies_that_are_refused(strategies, message):
    with pytest.raises(gv.InputError, match=message):
        read_strategies(sample_of(), strategies)


def test_how_follow_up_ends():
    data = DATA[(DATA.id % 5 > 0) | (DATA.period < 2)].assign(period=lambda d: d.period + 2000)
    data["event"] = data.event * (1 + data.id % 2)
    read = outcome_of(SURV, data, cause=2, horizon=2002)
    is_last = data.groupby("id").cumcount(ascending=False) == 0
    np.testing.assert_array_equal(read.event, data.event == 2)
    np.testing.assert_array_equal(read.competing, data.event == 1)
    np.testing.assert_array_equal(read.lost_within, data.event.isna())
    np.testing.assert_array_equal(read.lost_after, is_last & (data.event == 0) & (data.period < 2003))
    assert (read.name, read.horizon, read.as_written) == ("event = 2 by period = 2002", 2, False)


def test_a_measurement_may_have_gaps_and_its_own_lags():
    data = DATA.assign(y=DATA.y.mask((DATA.period == 1) & (DATA.id % 2 == 0)))
    read = outcome_of("y ~ lag(y) + a", data)
    assert (read.horizon, read.is_event, read.family.name) == (3, False, "gaussian")
    np.testing.assert_array_equal(read.observed, data.y.notna())
    np.testing.assert_allclose(columns(read.covariates)["lag(y)"], shift(data, data.groupby("id").y.ffill()))
    assert "even if they died" in read.notes[0]
    assert outcome_of("y ~ 1").covariates is None
    assert outcome_of("dose", family="poisson", horizon=1).family.name == "poisson"


def test_an_event_without_surv_gets_a_warning():
    with pytest.warns(gv.GpsvarWarning, match=r'looks like an event.*"Surv\(period, event\)"'):
        assert "looks like an event" in outcome_of("event ~ l1").notes[-1]
    assert not any("looks like" in note for note in outcome_of("l2").notes)


@pytest.mark.parametrize("text", [SURV, "Surv(period, event == 1)"])
def test_events_that_a_gap_hides_are_counted(text):
    hidden = (DATA.event == 1) & (DATA.id % 2 == 0)
    with pytest.warns(gv.GpsvarWarning, match="A gap ended"):
        sample = sample_of(DATA.assign(l1=DATA.l1.mask(hidden | (DATA.event.isna() & (DATA.id % 3 == 0)))))
    with pytest.warns(gv.GpsvarWarning, match=f"in use, {hidden.sum()} fell in the very row"):
        read = read_period_outcome(sample, text, options(horizon=3))
    assert read.event.sum() + hidden.sum() == DATA.event.sum()


def test_gaps_that_hide_every_event_are_named():
    with pytest.warns(gv.GpsvarWarning, match="A gap ended"), pytest.raises(gv.InputError, match="row with a gap"):
        outcome_of(SURV, DATA.assign(l1=DATA.l1.mask(DATA.event == 1)), horizon=3)


def with_event(value):
    return DATA.assign(event=DATA.event.mask((DATA.id == 2) & (DATA.period == 1), value))


@pytest.mark.parametrize(
    ("text", "given", "message"),
    [
        (SURV, {"data": with_event(1), "horizon": 3}, "rows follow 'event' for id 2 in period 1. Drop"),
        (SURV, {"data": with_event(np.nan), "horizon": 3}, "missing 'event' for id 2 in period 1. Make it 0"),
        (SURV, {"data": DATA.assign(event=DATA.groupby("id").event.transform("max"))}, "in all of a person's rows"),
        (SURV, {}, "needs horizon="),
        (SURV, {"horizon": 4}, "from 0 to 3, not 4"),
        (SURV, {"horizon": 1.5}, "from 0 to 3, not 1.5"),
        (SURV, {"horizon": 3, "family": "poisson"}, "family= does not go"),
        (SURV, {"horizon": 3, "censoring": "cumsum(a)"}, "is the treatment"),
        ("Surv(dose, event)", {"horizon": 3}, "first argument of Surv is the period"),
        ("Surv(period, period + 1, event)", {"horizon": 3}, "gv.to_periods"),
        ("y", {"person_time": "dose"}, "person_time= does not go with long data"),
        ("y", {"trials": "dose"}, "trials= does not go with long data"),
        ("y", {"over_time": True}, "survival takes an event"),
        ("y", {"cause": 1}, "cause= does not go"),
        ("y ~ cummean(y)", {}, r"may only have lag\(y\)"),
        ("l1", {}, r"may only have lag\(l1\)"),
        ("a", {}, "also the treatment"),
        ("z", {}, "no column 'z'"),
    ],
)
def test_outcomes_that_are_refused(text, given, message):
    with pytest.raises(gv.InputError, match=message):
        outcome_of(text, **given)


@pytest.mark.parametrize("name", ["a", "dose"])
def test_a_treatment_is_replaced_in_each_row_alone(name):
    data = periods(40)
    sample = read_formula(f"{name} ~ l1", data, RowOptions(**LONG), kinds=("binary", "dose")).sample
    terms = "T + lag(T) + cumsum(T):l2 + T:l1 + cummean(T * l1) + baseline(T) + I(T * lag(T)) + center(T):w1"
    matrix = read_period_outcome(sample, f"y ~ {terms.replace('T', name)}", options()).covariates
    other = 1 - sample.treatment if name == "a" else sample.treatment - 0.5
    found = with_treatment(sample, matrix, other)
    for period in range(4):
        rows = (data.period == period).to_numpy()
        changed = data.assign(**{name: np.where(rows, other, data[name])})
        np.testing.assert_allclose(found[rows], matrix.transform(changed)[rows], atol=1e-12)
    assert not np.allclose(found, matrix.values)

    keep = (data.id % 2 == 0).to_numpy()
    np.testing.assert_allclose(with_treatment(sample.take(keep), matrix.take(keep), other[keep]), found[keep])


def test_a_treatment_with_levels_is_replaced():
    sample = gv.MultinomialModel.from_formula("g ~ l1", DATA, **LONG).sample
    matrix = read_period_outcome(sample, "y ~ g + cumsum(g == 'r')", options()).covariates
    before = shift(DATA, (DATA.g == "r").groupby(DATA.id).cumsum())
    np.testing.assert_array_equal(
        with_treatment(sample, matrix, 2), np.c_[np.tile([0, 0, 1], (len(DATA), 1)), before + 1]
    )


def test_a_treatment_that_is_computed_cannot_be_replaced():
    sample = sample_of(formula="I(dose > 10) ~ lag(dose)")
    with pytest.raises(gv.InputError, match="Make the treatment a column"):
        read_period_outcome(sample, "y ~ dose", options())


def test_a_structural_model_has_patsys_columns_and_knows_their_kinds():
    read = read_structural_model(sample_of(), f"{SURV} ~ C(period) + a * w1 + l1", options())
    expected = patsy.dmatrix("C(period) + a * w1 + l1", DATA, return_type="dataframe")
    pd.testing.assert_frame_equal(columns(read.matrix), expected)
    kinds = ["intercept", "period", "treatment", "baseline", "treatment", "varying"]
    assert read.kinds == dict(zip(["Intercept", "C(period)", "a", "w1", "a:w1", "l1"], kinds, strict=True))

    read = read_structural_model(sample_of(), "y ~ lag(a) + baseline(l1) + cumsum(a * l1) + period:w1", options())
    assert list(read.kinds.values()) == ["intercept", "treatment", "baseline", "varying", "period", "period"]
