"""Follow-up that a covariate decides, that events end, or that is foretold all but exactly."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import gpsvar as gv
from gpsvar.estimators.survival import at_horizon
from gpsvar.results.effect import _means

SURV = "Surv(time, status)"


def registry(seed, n=400, *, dose=False, competing=False):
    """No effect, ten years of enrolment and one closing date."""
    rng = np.random.default_rng(seed)
    x, entry = rng.normal(size=n), rng.uniform(0, 10, n)
    a = 0.5 * x + rng.normal(size=n) if dose else 1 * (rng.random(n) < expit(0.5 * x))
    time = rng.exponential(10 * np.exp(-0.5 * x))
    status = (time < 10 - entry) * (1 + competing * (rng.random(n) < 0.4))
    columns = {"x": x, "a": a, "entry": entry, "year": entry // 1, "w": 1.0}
    return pd.DataFrame(columns | {"time": np.minimum(time, 10 - entry), "status": status})


def weights(data, terms="x + year", **options):
    return gv.PropensityModel.from_formula(f"a ~ {terms}", data, **options).fit().weight()


def slopes(estimate, data, rows):
    """In each of some rows' sampling weight."""
    raised = [estimate(data.assign(w=1 + 1e-3 * (data.index == row))) for row in rows]
    return (np.array(raised) - estimate(data)) / 1e-3


def assert_close(influence, slopes):
    """The errors take the baseline in bins and hold the model of censoring fixed, which may cost a tenth or so."""
    assert np.linalg.norm(influence - slopes) < 0.15 * np.linalg.norm(slopes)


def late_rows(data):
    """Those on whom the risk of the late entrants rests."""
    return data.query("time < 7").time.nlargest(5).index.union(data.query("time > 7").index[:2])


@pytest.mark.parametrize("whole_years", [False, True])
def test_influence_on_the_arms_is_the_derivative_in_the_sampling_weights(whole_years):
    data = registry(0, competing=True)
    data = data.assign(time=np.ceil(data.time)) if whole_years else data

    def means(data):
        design = weights(data, sampling_weights="w")
        effect = design.effect(f"{SURV} ~ x + year", horizon=7, cause=1, small_sample=False)
        return _means(effect._findings.first.analysis)[0].means

    rows = late_rows(data)
    assert_close(means(data).influence[rows], slopes(lambda data: means(data).values, data, rows))


def test_influence_on_a_trend_is_the_derivative_in_the_sampling_weights():
    def trend(data):
        design = gv.GPSModel.from_formula("a ~ x + year", data, sampling_weights="w").fit().weight()
        return design.trend(f"{SURV} ~ x + year", horizon=7, small_sample=False)

    data = registry(1, dose=True)
    rows, result = late_rows(data), trend(data)
    assert_close(
        result._influence(result._findings.first.analysis)[rows, 0],
        slopes(lambda data: trend(data).estimate, data, rows),
    )


def test_a_curves_errors_are_the_spread_of_its_estimates():
    """Forty data sets give a spread to within 11%."""
    designs = (gv.GPSModel.from_formula("a ~ x + year", registry(seed, dose=True)).fit().weight() for seed in range(40))
    frames = pd.concat(
        design.dose_response(f"{SURV} ~ x + year", doses=[0], horizon=8).summary_frame() for design in designs
    )
    assert frames.std_err.mean() == pytest.approx(frames.estimate.std(), rel=0.25)


@pytest.mark.parametrize("terms", ["", " ~ x + entry", " ~ x + C(year)"])
def test_the_date_of_entry_as_a_covariate_costs_little(terms):
    design = weights(registry(2, 1000), "x + entry")
    ours, plain = (design.effect(SURV + own, horizon=8).summary_frame()[:2] for own in (terms, " ~ 1"))
    assert (np.abs(ours.estimate - plain.estimate) < 1.5 * plain.std_err).all()
    assert (ours.std_err / plain.std_err).between(0.8, 1.4).all()


def test_default_times_stop_before_follow_up_is_poor():
    design = weights(registry(3, 2000))
    curves = design.survival(f"{SURV} ~ x + year")
    assert 4 <= curves.summary_frame().index[-1][0] <= 5  # half are followed for five years
    assert "Poor follow-up" not in str(curves.summary(notes="all"))
    assert "Poor follow-up" in str(design.effect(f"{SURV} ~ x + year", horizon=8).summary())


@pytest.mark.parametrize("terms", ["", " ~ x"])
@pytest.mark.parametrize("noise", [0, 0.03])
def test_a_good_predictor_narrows_the_interval(terms, noise):
    data, rng = registry(4), np.random.default_rng(0)
    time, lost = np.exp(data.x + noise * rng.normal(size=400)), rng.exponential(4, 400)
    design = weights(data.assign(time=np.minimum(time, lost), status=time < lost), "x")
    ours, plain = (design.effect(SURV + own, horizon=1) for own in (terms, " ~ 1"))
    assert abs(ours.estimate) < 3 * ours.std_err < 1.5 * plain.std_err


@pytest.mark.parametrize("terms", ["", " ~ x", " ~ 1"])
def test_an_arm_that_events_empty_is_still_followed(terms):
    data = registry(5)
    data = data.assign(time=data.entry * (6 - 4 * data.a), status=1)
    data.loc[data.time.where(data.a == 1).nlargest(3).index[-1], "status"] = 0
    design = weights(data, "x")
    treated, control = (row for _, row in design.effect(SURV + terms, horizon=30).summary_frame()[:2].iterrows())
    assert treated.estimate == 1 and 0.9 < treated.ci_lower < 0.99
    assert abs(control.estimate - 0.5) < 3 * control.std_err
    assert design.survival(SURV + terms).summary_frame().index[-1][0] >= 50
    lived = design.survival(SURV + terms).restricted_mean(30).loc["treated"]
    assert abs(lived.estimate - 10) < 3 * lived.std_err


def test_an_arm_that_censoring_empties_is_not():
    data = registry(6)
    data.loc[data.groupby("a").time.idxmax(), "status"] = 1
    with pytest.raises(gv.InputError, match="past the follow-up"):
        weights(data).effect(f"{SURV} ~ 1", horizon=11)


def test_competing_events_in_whole_years_agree_with_aalen_and_johansen():
    """Neither covariate has an effect, so the two differ by far less than the noise of either."""
    data, rng = registry(7, 10_000), np.random.default_rng(0)
    time, last, cause = rng.geometric(0.6, 10_000), rng.integers(1, 4, 10_000), rng.integers(1, 3, 10_000)
    design = weights(data.assign(time=np.minimum(time, last), status=cause * (time <= last), year=last))
    ours, plain = (design.effect(SURV + own, horizon=3, cause=1).summary_frame()[:2] for own in (" ~ x + year", " ~ 1"))
    assert abs(np.mean(ours.estimate - plain.estimate)) < plain.std_err.mean() / 2


def heavy(value):
    """One control where all the others were treated."""
    data = registry(8)
    data["a"] = 1 * (np.random.default_rng(0).random(400) < expit(1.5 * data.x))
    data.loc[0, ["x", "a", "time", "status"]] = value, 0, 9.9, 0
    return weights(data, "x")


def test_the_hazard_ratio_does_not_depend_on_the_outcome_model():
    default, plain = (heavy(3.5).survival(SURV + terms).hazard_ratio() for terms in ("", " ~ 1"))
    pd.testing.assert_series_equal(default, plain)


def test_a_hazard_ratio_that_one_row_decides_is_refused():
    curves = heavy(9).survival(f"{SURV} ~ 1")
    with pytest.raises(gv.InputError, match="would turn on a few rows"):
        curves.hazard_ratio()
    assert "no hazard ratio" in str(curves.summary(notes="all"))


def test_heavy_rows_widen_the_hazard_ratios_limits_but_not_its_reported_error():
    ours, plain = (heavy(3.5).survival(f"{SURV} ~ 1", small_sample=small).hazard_ratio() for small in (True, False))
    assert np.log(plain.ci_upper / plain.estimate) == pytest.approx(1.959964 * plain.std_err)
    assert (ours.estimate, ours.std_err) == pytest.approx((plain.estimate, plain.std_err))
    assert ours.ci_lower < plain.ci_lower and plain.ci_upper < ours.ci_upper


def test_subgroups_fit_everyones_hazards_only_when_those_are_wanted(monkeypatch):
    design, sizes = gv.GPSModel.from_formula("a ~ x", registry(9, dose=True).eval("late = year > 1")).fit().weight(), []

    def counted(design, outcome):
        sizes.append(len(outcome.values))
        return at_horizon(design, outcome)

    monkeypatch.setattr("gpsvar.design.doses.at_horizon", counted)
    trend = design.trend(f"{SURV} ~ x", horizon=3, by="late")
    assert sum(sizes) == 400
    assert trend._overall.estimate == pytest.approx(design.trend(f"{SURV} ~ x", horizon=3).estimate)


def test_one_heavy_row_leaves_the_hazard_ratio_limits_that_can_be_read():
    """On the one degree of freedom that it leaves, the upper limit would be 10¹² times the lower."""
    rng = np.random.default_rng(55)
    x = rng.normal(size=400)
    a, time = 1 * (rng.random(400) < expit(2 * x)), rng.exponential(size=400)
    data = pd.DataFrame({"x": x, "a": a, "time": time.clip(0, 1), "status": 1 * (time < 1)})
    ratio = weights(data, "x").survival(f"{SURV} ~ 1").hazard_ratio()
    assert ratio.ci_lower < 1 < ratio.ci_upper < 1000 * ratio.ci_lower
