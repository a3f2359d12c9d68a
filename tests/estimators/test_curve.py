"""The curve against dense formulas, and what must not change it."""

import pickle

import numpy as np
import pandas as pd
import patsy
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit

import gpsvar as gv
from gpsvar.data.outcome import read_outcome
from gpsvar.estimators.dose_response import fit_curve
from gpsvar.inference.influence import WeightFactor
from gpsvar.stages import DoseFit, DoseWeighting
from tests.analyses import fit

DOSES = np.linspace(-1.2, 1.2, 5)
OUTCOMES = [("y", None), ("event", None), ("count", "years")]


def table(n=500):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(n, 3)), columns=["a", "b", "noise"])
    data["w"] = 0.4 * data.a + rng.normal(size=n)
    data["y"] = np.sin(2 * data.w) + data.a * (1 + data.b) + data.noise
    data["years"], data["sw"], data["design"] = rng.uniform(0.5, 2, (3, n))
    data["event"], data["count"] = rng.random(n) < expit(data.y), rng.poisson(data.years * np.exp(0.3 * data.y))
    return data.assign(site=rng.integers(40, size=n))


def records(data, outcome, terms="a + b", person_time=None, small_sample=True, **options):
    sample = gv.GPSModel.from_formula(f"w ~ {terms}", data, variance="~ 1", **options).fit()._dose_fit.sample
    return sample, read_outcome(sample, outcome, person_time=person_time, small_sample=small_sample)


def weighting(sample, weights):
    law, span = DoseFit(sample, np.zeros(len(sample)), np.ones(len(sample))), (-np.inf, np.inf)
    return DoseWeighting(sample, (WeightFactor(weights),), sample.weights, (), law, span)


def curve(data, outcome="y", bandwidth=None, **options):
    """Under the weights in the column `design`, which no public call takes."""
    sample, outcome = records(data, outcome, **options)
    return fit_curve(weighting(sample, data.design.to_numpy()), outcome, bandwidth)


def smoother_weights(w, weights, doses, bandwidth):
    """Rows by doses."""
    columns = []
    for dose in doses:
        x, kernel = np.vander(w - dose, 2), weights * stats.norm.pdf(w, dose, bandwidth)
        columns.append(np.linalg.solve((x.T * kernel) @ x, x.T * kernel)[1])
    return np.transpose(columns)


def test_the_design_alone_is_a_local_line_with_jackknife_errors():
    data = table().assign(w=lambda d: d.w.round().clip(-2, 2))
    w, y, design = data[["w", "y", "design"]].to_numpy().T
    estimates, smooth = curve(data, "y ~ 1", 1.2).at(DOSES), smoother_weights(w, design, DOSES, 1.2)
    own = smoother_weights(w, design, w, 1.2)
    influence = smooth * ((y - y @ own) / (1 - np.diag(own)))[:, None]
    assert_allclose(estimates.values, y @ smooth)
    assert_allclose(estimates.covariance, influence.T @ influence)
    assert_allclose(estimates.df, np.sum(smooth**2, axis=0) ** 2 / np.sum(smooth**4, axis=0) - 1)
    kernel = design * stats.norm.pdf(w, 0, 1.2)
    assert_allclose(curve(data, "y ~ 1", 1.2).ess(np.zeros(1)), kernel.sum() ** 2 / (kernel @ kernel))


def regressors(data, knots, dose=None):
    """The terms a + b and a natural cubic spline, from patsy."""
    w = data.w.to_numpy() if dose is None else np.full(len(data), dose)
    spline = patsy.cr(w, knots=knots[1:-1], lower_bound=knots[0], upper_bound=knots[-1])
    return np.column_stack([spline, data.a, data.b])


@pytest.mark.parametrize("small_sample", [False, True])
def test_the_written_curve_and_its_covariance_match_the_dense_formula(small_sample):
    data = table()
    data.loc[:30, "y"] = np.nan
    with pytest.warns(gv.GpsvarWarning, match="missing"):
        estimates = curve(data, "y ~ a + b", 0.5, sampling_weights="sw", small_sample=small_sample).at(DOSES)
    seen = data.y.notna().to_numpy()
    y, target, weights = data.y.fillna(0).to_numpy(), (data.sw / data.sw.sum()).to_numpy(), data.sw.to_numpy() * seen
    ordered = data[seen].sort_values("w")
    positions = ordered.sw.cumsum() - ordered.sw / 2
    knots = np.interp(np.linspace(positions.min(), positions.max(), round(seen.sum() ** 0.2) + 2), positions, ordered.w)
    basis, at = regressors(data, knots), [regressors(data, knots, dose) for dose in DOSES]
    hat = np.linalg.solve(basis.T * weights @ basis, basis.T * weights)
    residuals, predicted = (y - basis @ hat @ y) * seen, np.transpose([rows @ hat @ y for rows in at])
    smooth = smoother_weights(data.w.to_numpy(), data.design.to_numpy() * seen, DOSES, 0.5)
    assert_allclose(estimates.values, target @ predicted + residuals @ smooth)

    gap = np.transpose([target @ rows for rows in at]) - basis.T @ smooth
    influence = (smooth + hat.T @ gap) * (residuals / np.sqrt(1 - small_sample * np.diag(basis @ hat)))[:, None]
    influence += target[:, None] * (predicted - target @ predicted)
    assert_allclose(estimates.covariance, influence.T @ influence)


@pytest.mark.parametrize(("outcome", "family"), [("y", "Gaussian"), ("event", "Binomial"), ("count", "Poisson")])
def test_written_terms_give_kennedys_curve_in_every_family(outcome, family):
    data, family = table(), getattr(sm.families, family)()
    design, y = fit("dose", data, "a + b", "w").weight(), data[outcome].to_numpy(float)
    size = 500
    if outcome == "event":  # the information lies in the rarer outcome
        size = min(y.sum(), 500 - y.sum())
    elif outcome == "count":
        size = min(y.sum() * y.mean() / y.var(), 500)
    knots = np.quantile(data.w, np.linspace(0, 1, round(size**0.2) + 2))
    model = sm.GLM(y, regressors(data, knots), family=family).fit(tol=1e-12)
    smooth = smoother_weights(data.w.to_numpy(), design.weights.to_numpy(), DOSES, 0.5)
    expected = [model.predict(regressors(data, knots, dose)).mean() for dose in DOSES] + model.resid_response @ smooth
    found = design.dose_response(f"{outcome} ~ a + b", doses=DOSES, bandwidth=0.5, family=family)
    assert_allclose(found.summary_frame().estimate, expected, rtol=1e-6)


@pytest.mark.parametrize(("outcome", "multiple"), [("y", 2), ("y ~ a + b", 2), ("y ~ 1", 0.5)])
def test_passing_the_default_bandwidth_changes_nothing(outcome, multiple):
    data = table()
    design = fit("dose", data, "a + b", "w").weight()
    bandwidth = multiple * min(data.w.std(ddof=0), stats.iqr(data.w) / 1.349) * 500**-0.2
    default, passed, other = (
        design.dose_response(outcome, doses=DOSES, bandwidth=value).summary_frame()
        for value in (None, bandwidth, bandwidth / 2)
    )
    assert_allclose(passed, default)
    assert not np.allclose(other.estimate, default.estimate)


@pytest.mark.parametrize("terms", ["", " ~ 1"])
@pytest.mark.parametrize(("outcome", "person_time"), OUTCOMES)
def test_row_order_units_and_the_scale_of_weights_do_not_matter(outcome, person_time, terms):
    data = table()
    other = data.sample(frac=1, random_state=0).assign(
        w=lambda d: 1e4 - 50 * d.w, a=lambda d: 7 - 1e5 * d.a, design=lambda d: d.design * 1e-9, sw=lambda d: 3 * d.sw
    )
    options = {"person_time": person_time, "cluster": "site", "sampling_weights": "sw"}
    unit = 365 if person_time else 1
    first = curve(data, outcome + terms, **options).at(DOSES)
    second = curve(other.assign(years=other.years * 365), outcome + terms, **options).at(1e4 - 50 * DOSES)
    assert_allclose(second.values * unit, first.values, atol=1e-7)
    # The smooth behind the residuals of "y ~ 1" is interpolated, on a grid that runs from the lowest dose.
    assert_allclose(np.diag(second.covariance) * unit**2, np.diag(first.covariance), rtol=5e-3 if terms else 1e-6)


@pytest.mark.parametrize(("outcome", "person_time"), OUTCOMES)
def test_a_dose_reads_the_same_alone_and_after_pickling(outcome, person_time):
    fitted = curve(table(), outcome, person_time=person_time)
    together, alone = fitted.at(DOSES), pickle.loads(pickle.dumps(fitted)).at(DOSES[3:4])
    assert_allclose([alone.values[0], alone.covariance[0, 0]], [together.values[3], together.covariance[3, 3]])


def test_clusters_of_one_row_are_rows():
    data = table().assign(site=np.arange(500))
    data["y"] = data.w + data.a + data.noise
    rows, clusters = (curve(data, bandwidth=0.5, cluster=cluster).at(DOSES) for cluster in (None, "site"))
    assert_allclose(np.diag(clusters.covariance), np.diag(rows.covariance), rtol=0.03)
    assert_allclose(clusters.df, rows.df, rtol=0.03)


def test_a_few_large_clusters_leave_few_degrees_of_freedom():
    data = table().assign(site=np.repeat(np.arange(103), [100, 100, 100] + [2] * 100))
    smooth = smoother_weights(data.w.to_numpy(), data.design.to_numpy(), DOSES, 0.5)
    variances = pd.DataFrame(smooth**2).groupby(data.site).sum()
    df = variances.sum() ** 2 / (variances**2).sum() - 1
    assert_allclose(curve(data, "y ~ 1", 0.5, cluster="site").at(DOSES).df, df, rtol=1e-6)
    assert curve(data, "y ~ a + b", cluster="site").at(DOSES).df.max() < 10  # the sizes alone give 7.2


@pytest.mark.parametrize("heaped", [False, True])
def test_an_outcome_without_noise_is_fitted_exactly(heaped):
    data = table().assign(w=lambda d: d.w.round() if heaped else d.w, y=lambda d: 3 + d.w * (2 + d.b) + d.a**2)
    fitted = curve(data)
    assert_allclose(fitted.at(DOSES).values, 3 + DOSES * (2 + data.b.mean()) + np.mean(data.a**2), atol=1e-8)
    free = fitted.model.coefficients().query("shrunk == 0")
    assert free.coef.abs().min() > 1e-3  # no term was found in the rounding error


def test_a_stretch_without_events_keeps_a_positive_risk_and_the_binomial_variance():
    data = table().assign(w=lambda d: d.w.round().clip(-1, 1), design=1.0, event=lambda d: (d.w > 0) & d.event)
    estimates, n = curve(data, "event ~ 1", 0.01).at(np.array([-1.0])), np.sum(data.w == -1)
    risk = 0.5 / (n + 1)
    assert_allclose([estimates.values[0], estimates.covariance[0, 0]], [risk, risk * (1 - risk) / n])


def test_an_outlying_covariate_does_not_swamp_a_rate():
    data = table()
    options = {"terms": "a + noise + sw", "person_time": "years"}
    clean = {outcome: curve(data, outcome, **options).at(DOSES) for outcome in ("count", "count ~ a + noise + sw")}
    data.loc[0, "sw"] = 300
    for outcome, estimates in clean.items():
        assert_allclose(np.log(curve(data, outcome, **options).at(DOSES).values), np.log(estimates.values), atol=0.1)


def test_what_cannot_give_a_curve_is_refused():
    data = table()
    with pytest.raises(gv.InputError, match=r"no estimate at the dose 1\.2"):
        curve(data.assign(design=1.0 * (data.w < 0)), "y ~ 1").at(DOSES[-1:])
    with pytest.raises(gv.InputError, match="two doses or more"):
        curve(data.assign(design=1.0 * (data.index == 0)))
    sample, outcome = records(data, "event")
    sample, outcome = sample.take(keep := ~data.event.to_numpy()), outcome.take(keep)
    with pytest.raises(gv.InputError, match="is 0 in all"):
        fit_curve(weighting(sample, sample.weights), outcome, None)
