"""A curve's trend, its slopes, and its tests."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy.special import expit

import gpsvar as gv
from gpsvar.results.dose_response import _trend_frame
from gpsvar.studies.doses import Case, shape_study
from tests.analyses import fit


def table(n):
    rng = np.random.default_rng(0)
    x, error, noise = rng.normal(size=(3, n))
    return pd.DataFrame({"x": x, "dose": 0.4 * x + error, "noise": x + noise, "group": np.arange(n) % 2}), rng


def weighted(data):
    return fit("dose", data, "x", variance="~ 1").weight()


def trend_of(curve, scale):
    header, *rows = curve.summary().tables[1].data
    printed = pd.DataFrame(rows, columns=header).set_index("trend").drop(columns="pvalue").loc[scale]
    exact = _trend_frame(curve._shapes[0], 0.05).loc[scale]
    assert all(text == f"{exact[name]:.{len(text.partition('.')[2])}f}" for name, text in printed.items())
    return exact


def test_the_summary_leads_with_the_trend():
    data, rng = table(2000)
    data = data.assign(y=0.3 * data.dose + data.noise, count=rng.poisson(np.exp(0.2 * data.dose + 0.3 * data.x)))
    design, line = weighted(data), smf.ols("y ~ dose + x", data).fit(cov_type="HC2")
    trend = trend_of(design.dose_response("y ~ x"), "difference")
    assert trend.estimate == pytest.approx(line.params.dose, abs=5e-5)
    assert trend.std_err == pytest.approx(line.bse.dose, rel=0.01)
    ratio = trend_of(design.dose_response("count", family="poisson"), "ratio")
    assert ratio.ci_lower < np.exp(0.2) < ratio.ci_upper < ratio.ci_lower + 0.12


def test_the_tests_take_no_account_of_the_doses_or_their_unit():
    data = table(500)[0].assign(y=lambda d: 0.1 * d.dose**2 + d.noise)
    first = weighted(data).dose_response("y", doses=[0])
    second = weighted(data.assign(dose=7 + 1000 * data.dose)).dose_response("y")
    assert first.test_flat().pvalue == pytest.approx(second.test_flat().pvalue, rel=1e-4)
    assert first.test_linear().pvalue == pytest.approx(second.test_linear().pvalue, rel=1e-4)


def test_a_u_shape_has_no_trend_and_is_not_flat():
    data = table(1000)[0].assign(y=lambda d: 0.25 * d.dose**2 * d.group + d.noise)
    curve = weighted(data).dose_response("y", by="group")
    assert list(curve.test_flat().pvalue < 0.01) == list(curve.test_linear().pvalue < 0.01) == [False, True]


def test_a_line_is_one_on_the_link_scale():
    data, rng = table(6000)
    design = weighted(data)
    draws = {
        "binomial": lambda: rng.binomial(1, expit(1.5 * data.dose - 2)),
        "poisson": lambda: rng.poisson(np.exp(0.6 * data.dose)),
    }

    def pvalue(values, family):
        return design.dose_response(pd.Series(values), family=family, doses=[0]).test_linear().pvalue

    for family, draw in draws.items():
        assert np.median([pvalue(draw(), family) for _ in range(5)]) > 0.1
        assert pvalue(draw(), "gaussian") < 1e-6


def test_an_exact_line_has_no_bend_and_one_slope():
    data = table(300)[0].assign(y=lambda d: 3 + 2 * d.dose + d.x)
    curve = weighted(data).dose_response("y")
    assert curve.test_linear().pvalue > 0.5
    assert_allclose(curve.slopes().estimate, 2, rtol=1e-6)


@pytest.mark.parametrize(("outcome", "within"), [("y", 0.15), ("y ~ x", 0.3)])
def test_slopes_find_the_derivative(outcome, within):
    data = table(20_000)[0].assign(y=lambda d: np.sin(d.dose) * (1 + d.group) + d.noise)
    slopes = weighted(data).dose_response(outcome, doses=np.linspace(-1.5, 1.5, 7), by="group").slopes()
    true = np.array([(1 + group) * np.cos(dose) for group, dose in slopes.index])
    assert ((slopes.band_lower < true) & (true < slopes.band_upper)).all()
    assert np.abs(slopes.estimate - true).max() < within


def test_slopes_between_few_values_are_contrasts():
    data = table(1000)[0].assign(
        dose=lambda d: d.dose.round().clip(-2, 2) / 100, y=lambda d: d.noise + 200 * d.dose > 0
    )
    curve = weighted(data).dose_response("y")
    columns, slopes = ["estimate", "std_err", "ci_lower", "ci_upper"], curve.slopes()
    assert_allclose(slopes.loc[0, columns], curve.contrast(0.01, -0.01)[columns] / 0.02)  # far above 1 for a risk
    assert_allclose(slopes.loc[0.02, columns], curve.contrast(0.02, 0.01)[columns] / 0.01)
    ratio = curve.contrast(0.01, -0.01, scale="ratio").estimate
    assert np.log(curve.slopes(scale="ratio").estimate[0]) == pytest.approx(np.log(ratio) / 0.02)


def test_a_heap_has_no_slope_and_lends_none():
    data = table(2000)[0].assign(dose=lambda d: d.dose.clip(0), y=lambda d: 5 * (d.dose > 0) + d.dose + d.noise)
    design = weighted(data)
    slopes = design.dose_response("y", doses=[0, 0.01, 1]).slopes()
    assert slopes.loc[0].isna().all()
    assert np.abs(slopes.estimate.iloc[1:] - 1).max() < 0.5
    with pytest.raises(gv.InputError, match="has no slope"):
        design.dose_response("y", doses=[0]).slopes()


@pytest.mark.slow
def test_size_and_power():
    cases = [Case("no effect", 200), Case("faint line", 500)]
    null, line = shape_study(reps=50, cases=cases, n_jobs=1).itertuples()
    assert null.flat <= 0.12 and null.linear <= 0.12 and null.coverage > 0.93
    assert line.flat > line.least_squares - 0.15 > 0.5


@pytest.mark.parametrize("outcome", ["y", "y ~ x"])
def test_a_dose_that_helps_some_and_harms_others_has_a_trend_and_a_flat_curve(outcome):
    x, spread, noise = np.random.default_rng(0).normal(size=(3, 3000))
    data = pd.DataFrame({"x": x, "dose": 0.5 * x + spread * np.exp(0.3 * x)}).assign(y=lambda d: d.dose * x / 2 + noise)
    design = gv.GPSModel.from_formula("dose ~ x", data).fit().weight()
    assert design.trend(outcome).pvalue < 1e-6 and design.dose_response(outcome).test_flat().pvalue > 0.05


def test_flatness_can_be_tested_where_nearly_everyone_has_one_dose():
    data, rng = table(2000)
    data = data.assign(dose=data.dose.where(rng.random(2000) < 0.06, 0)).assign(y=lambda d: 2 * d.dose + d.noise)
    assert weighted(data).dose_response("y", doses=[0]).test_flat().pvalue < 0.01
