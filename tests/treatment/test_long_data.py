"""Treatment models of long data, against the same models of columns that pandas lagged."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

import gpsvar as gv
from tests.data.long_data import LONG, model, periods, shift

DATA = periods(400).assign(
    last=lambda d: shift(d, d.a), last_dose=lambda d: shift(d, d.dose), first=lambda d: 1 * (d.period == 0)
)
FORMULA = "a ~ lag(a) + w1 + l1"


def test_the_fit_is_one_logit_with_errors_by_person():
    fit = model(FORMULA, DATA).fit()
    by_person = {"groups": DATA.id, "use_correction": False}
    expected = smf.logit("a ~ last + w1 + l1 + first", DATA).fit(disp=0, cov_type="cluster", cov_kwds=by_person)
    np.testing.assert_allclose(fit.params, expected.params, rtol=1e-7)
    np.testing.assert_allclose(fit.bse, expected.bse * np.sqrt(400 / 399), rtol=1e-6)
    np.testing.assert_allclose(fit.predict(DATA[DATA.id < 9]), expected.predict(DATA[DATA.id < 9]), rtol=1e-7)


def test_a_model_of_arrays():
    exog = DATA[["last", "w1", "l1", "period"]].assign(const=1)
    fit = gv.PropensityModel(DATA.a, exog, id=DATA.id.to_numpy(), period=DATA.period).fit()
    np.testing.assert_allclose(fit.bse, gv.PropensityModel(DATA.a, exog, cluster=DATA.id).fit().bse)
    with pytest.raises(gv.InputError, match="Rename one"):
        gv.PropensityModel(DATA.a, exog, id=DATA.id, period=DATA.period + 1)


@settings(max_examples=10)
@given(st.integers(0, 99), st.sampled_from([str, float, "category", "Int64"]))
def test_row_order_and_the_type_of_ids_do_not_matter(seed, kind):
    fit = model(FORMULA, DATA).fit()
    other = model(FORMULA, DATA.sample(frac=1, random_state=seed).astype({"id": kind})).fit()
    pd.testing.assert_series_equal(other.scores.sort_index(), fit.scores)
    pd.testing.assert_series_equal(other.bse, fit.bse)


@pytest.mark.parametrize("floor", [0, 8], ids=["no heap", "heap"])
def test_a_dose(floor):
    data = DATA.assign(dose=DATA.dose.clip(floor), last_dose=shift(DATA, DATA.dose.clip(floor)))
    fit = gv.GPSModel.from_formula("dose ~ lag(dose) + l1", data, variance="~ l1", **LONG).fit()
    plain = gv.GPSModel.from_formula("dose ~ last_dose + l1 + first", data, variance="~ l1", cluster="id").fit()
    np.testing.assert_allclose(fit.params, plain.params)
    np.testing.assert_allclose(fit.bse, plain.bse)
    np.testing.assert_allclose(fit.gps, plain.gps)
    assert len(fit._dose_fit.sample.panel.person) == len(data)


@pytest.mark.parametrize(
    ("run", "words"),
    [("cummax", "No one ever stops a,"), ("cummin", "No one ever starts a after"), ("first", "or stops")],
)
@pytest.mark.parametrize("calibrated", [False, True])
def test_rows_whose_treatment_is_determined_leave_the_fit(run, words, calibrated):
    data = DATA.assign(a=DATA.groupby("id").a.transform(run))
    free = (data.period == 0) | (shift(data, data.a) == {"cummax": 0, "cummin": 1, "first": -1}[run])
    fit = model(FORMULA, data).fit()
    expected = smf.logit("a ~ w1 + l1" + " + first" * (run != "first"), data[free]).fit(disp=0).predict()
    scores = fit.calibrate() if calibrated else fit

    np.testing.assert_allclose(scores.scores[free], expected, rtol=1e-6)
    np.testing.assert_array_equal(scores.scores[~free], data.a[~free])
    assert (len(scores._usable.sample), len(scores._usable.chain.sample)) == (len(data), free.sum())
    assert words in " ".join(str(scores.summary()).split())
    with pytest.raises(gv.InputError, match="cannot predict for new data"):
        fit.predict(data)


def test_an_arm_that_no_one_leaves():
    ever = (DATA.g == "r").groupby(DATA.id).cummax()
    data = DATA.assign(g=DATA.g.mask(ever, "r"))
    last = shift(data, data.g, fill="p")
    free = last != "r"
    fit = gv.MultinomialModel.from_formula("g ~ lag(g) + l1", data, **LONG).fit()
    rows = data.assign(arm=data.g.map({"p": 0, "q": 1, "r": 2}), was=last)[free]
    np.testing.assert_allclose(
        fit.scores[free], smf.mnlogit("arm ~ was + l1 + first", rows).fit(disp=0).predict(), 1e-6
    )
    assert (fit.scores[~free] == [0, 0, 1]).all(axis=None)
    assert len(fit.resid_pearson) == free.sum()
    assert (fit.calibrate().scores[~free] == [0, 0, 1]).all(axis=None)


@pytest.mark.parametrize("method", ["logit", "platt", "isotonic"])
def test_a_learner_with_calibration(method):
    data = DATA.assign(a=DATA.groupby("id").a.cummax())
    free = shift(data, data.a) == 0
    scores = gv.cross_fit(FORMULA, data, LogisticRegression(), folds=3, **LONG).calibrate(method).scores
    assert (scores[~free] == 1).all()
    assert scores[free].mean() == pytest.approx(data.a[free].mean())


@pytest.mark.parametrize(("terms", "cluster"), [("w1", None), ("w1 + C(site)", "site")])
def test_folds_keep_a_person_whole(terms, cluster):
    # The nearest row is the person's own, if the learner has it. That would give the treatment away.
    data = DATA.assign(a=np.random.default_rng(0).integers(2, size=401)[DATA.id], site=DATA.id % 10)
    data.loc[data.id.isin([2, 3]), "a"] = [0, 1, 0, 1] * 2
    fit = gv.cross_fit(f"a ~ {terms}", data, KNeighborsClassifier(1), folds=3, cluster=cluster, **LONG)
    assert np.mean(fit.scores == data.a) < 0.6


def test_a_learner_of_a_dose():
    fit = gv.cross_fit("dose ~ lag(dose) + l1", DATA, LinearRegression(), variance="~ 1", **LONG)
    plain = gv.cross_fit("dose ~ last_dose + l1 + first", DATA, LinearRegression(), variance="~ 1", cluster="id")
    np.testing.assert_allclose(fit.gps, plain.gps)


def test_scores_made_elsewhere():
    data = DATA.assign(a=DATA.groupby("id").a.cummax(), score=0.3)
    scores = gv.from_scores(FORMULA, data, "score", **LONG).scores
    np.testing.assert_array_equal(scores, np.where(shift(data, data.a) == 1, 1, 0.3))


def test_matching_and_strata_are_refused():
    two = model(FORMULA, DATA).fit()
    several = gv.MultinomialModel.from_formula("g ~ l1", DATA, **LONG).fit()
    dose = gv.GPSModel.from_formula("dose ~ l1", DATA, **LONG).fit()
    for design in (two.match, two.stratify, several.match, several.stratify, dose.match):
        with pytest.raises(gv.InputError, match="does not apply to long data"):
            design()


def test_the_bootstrap_resamples_people():
    def long(data):
        return model(FORMULA, data).fit().params.to_numpy()

    def plain(data):
        return gv.PropensityModel.from_formula("a ~ last + w1 + l1 + first", data).fit().params.to_numpy()

    found, expected = (gv.bootstrap(analysis, DATA, reps=5, cluster="id") for analysis in (long, plain))
    pd.testing.assert_frame_equal(found.replicates, expected.replicates)
    with pytest.raises(gv.InputError, match="Pass cluster='id' to gv.bootstrap"):
        gv.bootstrap(long, DATA, reps=5)


@pytest.mark.parametrize("never_stops", [False, True])
def test_a_first_period_that_everyone_spends_in_one_arm_leaves_the_fit(never_stops):
    data = DATA.assign(a=DATA.a * (DATA.period > 0))
    if never_stops:
        data["a"] = data.groupby("id").a.cummax()
    data["last"] = shift(data, data.a)
    free = (data.period > 0) & ~(never_stops & (data["last"] == 1))
    fit = model("a ~ lag(a) + w1 + l1", data).fit()
    expected = smf.logit("a ~ w1 + l1" + " + last" * (not never_stops), data[free]).fit(disp=0).predict()
    np.testing.assert_allclose(fit.scores[free], expected, rtol=1e-6)
    np.testing.assert_array_equal(fit.scores[~free], data.a[~free])
    assert "Everyone starts with the same a" in " ".join(str(fit.summary()).split())
