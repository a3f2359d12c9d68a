"""Rows with no counterpart in the other arm, and rows with a wild value."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import gpsvar as gv
from gpsvar.numerics.outliers import tame_range

pytestmark = pytest.mark.filterwarnings("ignore:Because of")
FORMULA = "a ~ x + z + place"
SOURCES = {
    "glm": lambda data: gv.PropensityModel.from_formula(FORMULA, data).fit(),
    "learner": lambda data: gv.cross_fit(FORMULA, data, LogisticRegression(), folds=3),
    "imported": lambda data: gv.from_scores(FORMULA, data, "risk"),
}


def cohort(n=1000, stranded=0, arm=1):
    """The effect is 1."""
    rng = np.random.default_rng(0)
    x, z, noise, spread = rng.normal(size=(4, n))
    risk = expit(0.6 * x + 0.4 * z)
    a, place = (rng.random(n) < risk) * 1, rng.choice(["east", "west"], n)
    place[np.flatnonzero(a == arm)[:stranded]] = "isle"
    columns = {"x": x, "z": z, "place": place, "a": a, "risk": risk}
    return pd.DataFrame({**columns, "y": a + x + z + noise, "dose": x + 2 * spread})


def said(result):
    return " ".join(result.summary().notes)


@pytest.mark.slow
@pytest.mark.parametrize("calibration", [None, "logit", "platt", "isotonic"])
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("arm", [0, 1])
def test_rows_with_no_counterpart_stay_in_up_to_two_percent(arm, source, calibration):
    def scores(stranded):
        found = SOURCES[source](cohort(stranded=stranded, arm=arm))
        return found.calibrate(calibration) if calibration else found

    few, many, isle = scores(20), scores(21), cohort(stranded=20, arm=arm).place == "isle"
    for method, options in (("weight", {}), ("weight", {"rebalance": True}), ("match", {}), ("stratify", {})):
        design = getattr(few, method)(**options)
        assert (design.weights[isle] > 0).all()
        assert "'place[isle]' there is no one in the other arm like 20 rows" in said(design)
        for outcome in ("y", "y ~ 1"):
            effect = design.effect(outcome)
            assert abs(effect.estimate - 1) < 3 * effect.std_err < 1
        with pytest.raises(gv.InputError, match=r"place\[isle\].*2\.1%"):
            getattr(many, method)(**options)


def test_the_share_is_of_the_weighted_target_population():
    data = cohort(stranded=15).assign(sw=lambda d: 1 + (d.place == "isle"))
    scores = SOURCES["glm"](data)
    assert "stay in" not in said(scores.weight(estimand="ATC"))
    with pytest.raises(gv.InputError, match='estimand="ATC"'):
        scores.weight(estimand="ATT")
    with pytest.raises(gv.InputError, match="isle"):
        gv.PropensityModel.from_formula(FORMULA, data, sampling_weights="sw").fit().weight()


@pytest.mark.filterwarnings("ignore")
def test_weights_with_stranded_rows_equal_statsmodels():
    data = cohort(stranded=10)
    scores = smf.logit(FORMULA, data).fit(disp=False).predict()
    np.testing.assert_allclose(SOURCES["glm"](data).weight().weights, 1 / np.where(data.a, scores, 1 - scores), 1e-6)


@pytest.mark.parametrize("value", [999, -999])
@pytest.mark.parametrize("arm", [0, 1])
@pytest.mark.parametrize("n", [300, 30_000])
def test_one_wild_value_stops_nothing(n, arm, value):
    data = cohort(n)
    data.loc[data.a.eq(arm).idxmax(), "x"] = value
    scores, gps = SOURCES["glm"](data), gv.GPSModel.from_formula("dose ~ x + z", data).fit()
    designs = scores.weight(), scores.weight(estimand="ATT"), scores.calibrate().weight(), scores.stratify()
    for design in (*designs, scores.match(), gps.weight()):
        assert design.ess > n / 20
    clean = gv.GPSModel.from_formula("dose ~ x + z", cohort(n)).fit()
    assert gps.match(dose_caliper=0.5).ess > clean.match(dose_caliper=0.5).ess / 2
    # Only in a large sample do the other rows keep the slope that rules this one out.
    assert ("Check 'x'" in said(designs[0])) == (n > 300 and (value > 0) != arm)


def test_a_handful_of_normal_values_has_no_wild_one():
    """One such sample in ten has a gap that would be wild among more."""
    for x in np.random.default_rng(0).normal(size=(100, 6)):
        assert tame_range(x) == (x.min(), x.max())


def test_no_row_of_a_small_normal_sample_is_named_as_heavy():
    """In a third of them, some row supplies a quarter of the variance."""
    for rng in map(np.random.default_rng, range(10)):
        x = rng.normal(size=30)
        data = pd.DataFrame({"x": x, "a": 1 * (rng.random(30) < expit(x / 2)), "y": x + rng.normal(size=30)})
        effect = gv.PropensityModel.from_formula("a ~ x", data).fit().weight().effect("y ~ x")
        assert "alone supplies" not in said(effect)
