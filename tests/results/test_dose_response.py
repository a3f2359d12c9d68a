import numpy as np
import pandas as pd
import pytest
from scipy.special import logit

import gpsvar as gv
from tests.analyses import DOSES, assert_same, fit


@pytest.fixture
def design(sample):
    return fit("dose", sample).weight()


def test_default_doses_and_nested_limits(design, sample):
    frame = design.dose_response("y").summary_frame()
    low, high = sample.dose.quantile([0.05, 0.95])
    assert list(frame.index) == [k / 5 for k in range(100) if low <= k / 5 <= high]
    ordered = frame[["band_lower", "ci_lower", "estimate", "ci_upper", "band_upper"]]
    assert (ordered.diff(axis=1).iloc[:, 1:] > 0).all(axis=None)
    assert (design.dose_response("y").summary_frame(alpha=0.01).ci_lower < frame.ci_lower).all()


def test_unreachable_by_brute_force(sample):
    model = fit("dose", sample, sampling_weights="sw")
    frame = model.weight().dose_response("y", doses=[15, 6, 11]).summary_frame()
    far = [
        np.average(np.abs(dose - model.fittedvalues) > 3 * model.fitted_sd, weights=sample.sw) for dose in frame.index
    ]
    assert_same(frame.unreachable, far)


@pytest.mark.parametrize(("scale", "link"), [("difference", lambda p: p), ("ratio", np.log), ("odds_ratio", logit)])
def test_relative_curves_and_contrasts_agree(design, scale, link):
    curve = design.dose_response("event", doses=DOSES)
    risks = link(curve.summary_frame().estimate)
    relative = curve.summary_frame(reference=11, scale=scale)
    assert_same(relative.estimate if scale == "difference" else np.log(relative.estimate), risks - risks[11])
    assert list(relative.loc[11, ["std_err", "pvalue"]]) == [0, 1]
    row = curve.contrast(12.5, 11, scale=scale)
    assert_same(row, relative.loc[12.5, row.index])
    assert_same(design.dose_response("event", doses=DOSES, reference=11, scale=scale).summary_frame(), relative)
    back = curve.contrast(11, 12.5, scale=scale)
    assert (back.std_err, back.pvalue) == pytest.approx((row.std_err, row.pvalue))


@pytest.mark.slow
def test_a_contrasts_error_agrees_with_the_bootstrap(sample):
    def contrast(data):
        return fit("dose", data, variance="~ x1").weight().dose_response("y", doses=[11]).contrast(12, 10)

    resampled = gv.bootstrap(lambda data: contrast(data).estimate, sample, reps=120).summary_frame()
    assert contrast(sample).std_err == pytest.approx(resampled.std_err.iloc[0], rel=0.3)


def test_flatness_and_interaction_find_what_is_there():
    rng = np.random.default_rng(0)
    x, group = rng.normal(size=3000), rng.integers(2, size=3000)
    dose, noise = 0.3 * x + rng.normal(size=3000), x + group + rng.normal(size=3000)
    data = {"x": x, "group": group, "dose": dose, "flat": noise, "both": noise + dose, "one": noise + dose * group}
    design = fit("dose", data, "x").weight()
    assert (
        design.dose_response("flat").test_flat().pvalue > 0.05 > 1e-6 > design.dose_response("both").test_flat().pvalue
    )
    assert design.dose_response("both", by="group").test_interaction().pvalue > 0.05
    one = design.dose_response("one", by="group")
    assert one.test_interaction().pvalue < 1e-6
    assert list(one.test_flat().pvalue < 0.05) == [False, True]
    assert one.summary_frame().index.names == ["group", "dose"]


def test_subgroups_that_share_clusters_covary():
    # Two copies of each cluster, but for a little noise: their curves differ by far less than either's error.
    rng = np.random.default_rng(0)
    half = pd.DataFrame({"site": np.arange(400), "x": rng.normal(size=400), "dose": rng.normal(size=400)})
    half["y"] = rng.normal(size=400)
    data = pd.concat([half.assign(copy=0), half.assign(copy=1, y=half.y + 0.05 * half.dose + rng.normal(0, 0.02, 400))])
    clustered, naive = (
        fit("dose", data, "x", variance="~ 1", cluster=cluster)
        .weight()
        .dose_response("y ~ 1", by="copy")
        .test_interaction()
        for cluster in ("site", None)
    )
    assert clustered.pvalue < 0.01 < 0.5 < naive.pvalue


def test_an_air_pollution_study():
    rng = np.random.default_rng(0)
    data = pd.MultiIndex.from_product(
        [range(800), range(2010, 2015), ["F", "M"]], names=["zip", "year", "sex"]
    ).to_frame(index=False)
    poverty, air, frailty = rng.normal(size=(3, 800))[:, data.zip]
    data = data.assign(poverty=poverty, years=rng.uniform(200, 2000, len(data)))
    data["pm25"] = 10 + poverty - 0.2 * (data.year - 2012) + 1.5 * air + np.repeat(rng.normal(size=4000), 2)
    slope = data.sex.map({"F": 0.02, "M": 0.06})
    data["deaths"] = rng.poisson(data.years * np.exp(-4 + slope * (data.pm25 - 10) + 0.2 * poverty + 0.1 * frailty))

    model = gv.GPSModel.from_formula("pm25 ~ poverty + C(year) + sex", data, cluster="zip").fit()
    design = model.weight(dose_range=tuple(data.pm25.quantile([0.01, 0.99])))
    curve = design.dose_response("deaths", person_time="years", by="sex")
    table = curve.summary_frame(reference=8, scale="ratio").reset_index()

    truth = np.exp(table.sex.map({"F": 0.02, "M": 0.06}) * (table.pm25 - 8))
    assert ((table.band_lower <= truth) & (truth <= table.band_upper)).all()
    assert np.abs(np.log(table.estimate / truth)).max() < 0.06
    assert curve.test_interaction(scale="ratio").pvalue < 0.001


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"doses": [10, 99]}, r"doses has 99.*'dose' runs from 4\.\d+ to"),
        ({"doses": [10, np.nan]}, "nan"),
        ({"doses": []}, "from 1 to 1,000 numbers"),
        ({"doses": "all"}, "from 1 to 1,000 numbers"),
        ({"reference": 0}, "reference has 0"),
        ({"reference": 10, "scale": "odds_ratio"}, "needs a binary outcome"),
        ({"reference": 10, "scale": "diference"}, "Did you mean 'difference'"),
        ({"bandwidth": 0}, "above 0"),
    ],
)
def test_bad_options(design, options, message):
    with pytest.raises(gv.InputError, match=message):
        design.dose_response("y", **options)


def test_a_ratio_needs_a_reference_and_levels_need_matching(design):
    curve = design.dose_response("event")
    with pytest.raises(gv.InputError, match="reference="):
        curve.summary_frame(scale="ratio")
    assert not hasattr(curve, "levels")


def test_a_gap_in_the_doses_is_marked():
    rng = np.random.default_rng(0)
    data = {
        "x": rng.normal(size=2000),
        "dose": rng.choice([0, 10], 2000) + rng.random(2000),
        "y": rng.normal(size=2000),
    }
    curve = fit("dose", data, "x").weight().dose_response("y", doses=[0.5, 5.5, 10.5])
    assert list(curve.summary_frame().ess > 1) == [True, False, True]
    assert "No row has a dose near 1 of the 3" in str(curve.summary())


@pytest.mark.filterwarnings("ignore::gpsvar.GpsvarWarning")
def test_there_is_no_curve_where_there_are_no_outcomes(sample):
    design = fit("dose", sample.assign(y=sample.y.mask(sample.dose < 10))).weight()
    assert design.dose_response("y").doses.min() >= 10
    with pytest.raises(gv.InputError, match="runs from 10"):
        design.dose_response("y", doses=[9])


def test_the_design_alone_can_find_a_clear_effect():
    rng = np.random.default_rng(0)
    x = rng.normal(size=2000)
    dose = 0.5 * x + rng.normal(size=2000)
    design = fit("dose", {"x": x, "dose": dose, "event": dose + rng.logistic(size=2000) > 0}, "x").weight()
    assert design.dose_response("event ~ 1").test_flat().pvalue < 0.001


@pytest.mark.parametrize("side", [1, -1])
def test_a_log_curve_along_a_very_skewed_dose(side):
    rng = np.random.default_rng(0)
    x, chance, noise = rng.normal(size=(3, 20_000))
    logs = 0.4 * x + 1.4 * chance
    design = fit("dose", {"x": x, "dose": side * np.exp(logs), "y": logs + x + noise}, "x").weight()
    frame = design.dose_response("y").summary_frame()
    assert (np.abs(frame.estimate - np.log(side * frame.index)) < 3 * frame.std_err).all()
    assert frame.std_err.max() < 0.06


def test_imbalance_along_the_dose_reaches_the_summary(design):
    rng = np.random.default_rng(0)
    x = rng.normal(size=5000)
    wrong = fit("dose", {"x": x, "dose": np.exp(0.5 * x) * rng.normal(size=5000), "y": x}, "x", variance="~ 1").weight()
    for summary in (wrong.balance().summary(), wrong.dose_response("y ~ 1").summary()):
        assert any("not balanced along the dose" in note for note in summary.notes)
    assert design.balance().verdict == "cannot tell"
    assert not any("not balanced" in note for note in design.balance().summary().notes)


def test_ratios_of_amounts_do_not_depend_on_their_unit(sample, kind):
    def ratio(unit):
        design = fit(kind, sample.assign(cost=np.exp(sample.y / 5) * unit)).weight()
        if kind == "binary":
            return design.effect("cost", family="poisson").summary_frame().loc["ratio"]
        return design.dose_response("cost", family="poisson").contrast(12, 10, scale="ratio")

    assert_same(ratio(1e-6), ratio(1e3))


def test_an_exact_outcome_with_no_effect_is_flat(design):
    assert design.dose_response(2 * design.to_frame().x1).test_flat().pvalue > 0.5
