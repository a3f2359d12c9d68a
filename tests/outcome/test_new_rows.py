"""Outcome models that are fitted on some rows and predict for others."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.linear_model import LinearRegression

import gpsvar as gv
from gpsvar.data.learner import read_learner
from gpsvar.data.outcome import read_outcome
from gpsvar.data.sample import RowOptions, read_formula
from gpsvar.numerics.arrays import to_array
from gpsvar.numerics.families import GAUSSIAN, LOGIT, POISSON
from gpsvar.outcome.learner import ArmOffset, DoseOffset
from gpsvar.outcome.model import Constant, Events, Given, Inputs, PerArm
from gpsvar.outcome.regression import fit_regression
from gpsvar.outcome.searched import searched_model
from gpsvar.outcome.written import written_model

N = 2000
FIT, NEW = slice(N // 2), slice(N // 2, N)
ROUNDING = 1e-6  # a ridge of 1e-10 decides the effect of a level that no fitted row has, and so enlarges 1e-16
FAMILIES = pytest.mark.parametrize("family", [GAUSSIAN, LOGIT, POISSON], ids=lambda family: family.name)


def simulate(family=GAUSSIAN, arms=2):
    """Three covariates, a treatment, an outcome that bends, and the generator."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(N, 3))
    a = x[:, 0] + rng.normal(size=N) if arms is None else 1.0 * rng.integers(arms, size=N)
    eta = 0.3 * a + 1.2 * (x[:, 0] > 0.5) - np.abs(x[:, 1]) + 0.4 * x[:, 1] * x[:, 2]
    draws = {GAUSSIAN: eta + rng.normal(size=N), LOGIT: rng.random(N) < expit(eta), POISSON: rng.poisson(np.exp(eta))}
    return x, a, 1.0 * draws[family], rng


def as_read(data, terms):
    """The sample of a treatment model of `a`."""
    return read_formula(f"a ~ {terms}", data, RowOptions(), kinds=("binary",)).sample


def assert_halves_agree(x, new, a, y, expected=None, weights=None, **options):
    """A fit to the first half predicts the second as a fit to both does, with the second at weight zero."""
    expected = expected or {}
    weights = np.ones(N) if weights is None else weights
    first = x[FIT] if isinstance(x, np.ndarray) else replace(x, values=x.values[FIT])
    known, later = ({name: values[rows] for name, values in expected.items()} for rows in (FIT, NEW))
    half = fit_regression(first, a[FIT], y[FIT], weights=weights[FIT], expected=known, **options)
    used = np.arange(N) < N // 2
    both = fit_regression(x, a, np.where(used, y, np.nan), weights=weights * used, expected=expected, **options)

    half = pickle.loads(pickle.dumps(half))
    assert_allclose(half.predict_new(new, a[NEW], later), both.fitted[NEW], rtol=0, atol=ROUNDING)
    for treatments in (np.array([[0.0, 1.0]]), np.column_stack([a[FIT], a[NEW]])):
        found = half.predict(treatments, Inputs(new, later))
        assert_allclose(found, both.predict(treatments, NEW), rtol=0, atol=ROUNDING)
    return half


@FAMILIES
@pytest.mark.parametrize("arms", [2, 3, None])
@pytest.mark.parametrize("searched", [True, False])
def test_new_rows_are_predicted_as_rows_of_weight_zero_are(family, arms, searched):
    x, a, y, rng = simulate(family, arms)
    expected, weights = {"fitted(a)": np.tanh(x[:, 0] + x[:, 2])}, rng.uniform(1, 2, N)
    model = assert_halves_agree(x, x[NEW], a, y, expected, weights, family=family, arms=arms, searched=searched)
    assert any("×" in term or "max(" in term for term in model.coefficients().index) == searched


def test_the_index_travels_with_the_model():
    rng = np.random.default_rng(0)
    x, a = rng.normal(size=(N, 8)), np.arange(N) % 2.0
    y = a + np.exp(x.sum(axis=1) / 5) + 0.2 * rng.normal(size=N)
    assert assert_halves_agree(x, x[NEW], a, y, arms=2).describe().uses_index


@pytest.mark.parametrize("sites", [30, 150], ids=["dense", "sparse"])
@pytest.mark.parametrize("arms", [2, None])
@pytest.mark.parametrize("searched", [True, False])
def test_the_effects_of_many_levels_travel_with_the_model(sites, arms, searched):
    x, a, y, rng = simulate(arms=arms)
    site = np.where(np.arange(N) < N - 5, np.arange(N) % (sites - 1), sites - 1)  # the last is only in new rows
    data = pd.DataFrame({"x": x[:, 0], "z": x[:, 1], "site": pd.Categorical(site), "a": np.arange(N) % 2})
    matrix, y = as_read(data, "x + z + site").covariates, y + rng.normal(size=sites)[site]
    assert isinstance(matrix.values, np.ndarray) == (sites == 30)

    model = assert_halves_agree(matrix, matrix.values[NEW], a, y, arms=arms, searched=searched)
    if searched:
        assert len(model.describe().random_columns) == sites
        assert "mean(treatment)" in " ".join(model.coefficients().index)
    stored = matrix.values[NEW]
    assert_allclose(model.predict_new(to_array(stored), 1), model.predict_new(stored, 1), rtol=1e-10)


@pytest.mark.parametrize(
    ("family", "theirs"),
    [(GAUSSIAN, sm.families.Gaussian), (LOGIT, sm.families.Binomial), (POISSON, sm.families.Poisson)],
)
def test_written_terms_predict_as_statsmodels_does(family, theirs):
    x, a, y, rng = simulate(family)
    weights, far = rng.uniform(1, 2, N // 2), 3 * x[NEW]
    model = fit_regression(x[FIT], a[FIT], y[FIT], weights=weights, family=family, arms=2, searched=False)
    columns = sm.add_constant(np.column_stack([a, x]))
    expected = sm.GLM(y[FIT], columns[FIT], theirs(), var_weights=weights).fit(tol=1e-12)
    assert_allclose(model.predict_new(far, a[NEW]), expected.predict(np.column_stack([columns[NEW, :2], far])), 1e-7)


def test_each_arms_model_and_a_rate_times_person_time_predict_as_statsmodels_does():
    x, a, y, rng = simulate(POISSON)
    data = pd.DataFrame({"x": x[:, 0], "z": x[:, 1], "a": a, "y": y, "time": rng.uniform(1, 2, N) + a})
    sample = as_read(data[FIT], "x + z")
    outcomes = [read_outcome(sample, f"{name} ~ x + z", family="poisson") for name in ("y", "time")]
    rate, time = (
        PerArm(sample, [written_model(sample, outcome, rows=sample.treatment == arm) for arm in (0, 1)])
        for outcome in outcomes
    )
    found = Events(rate, time, data.time[FIT].to_numpy()).predict(np.array([[0.0, 1.0]]), Inputs(x[NEW, :2]))
    for arm, rows in data[FIT].groupby("a"):
        fits = [sm.GLM.from_formula(f"{y} ~ x + z", rows, family=sm.families.Poisson()).fit() for y in ("y", "time")]
        assert_allclose(found[:, int(arm)], fits[0].predict(data[NEW]) * fits[1].predict(data[NEW]), rtol=1e-6)


@pytest.mark.parametrize("dose", [False, True])
def test_a_learners_offset_travels_with_the_model(dose):
    """With no noise every fold's least squares is the truth, so a new row is predicted as its twin in the sample."""
    x, a, *_ = simulate()
    data = pd.DataFrame({"x": x[:, 0], "z": x[:, 1], "a": a, "y": 3 * x[:, 0] - x[:, 1] + 2 * a})
    sample = as_read(data, "x + z")
    outcome = read_outcome(sample, "y", learner=read_learner(sample, LinearRegression(), folds=3, seed=0))
    offset = DoseOffset(sample, outcome, None) if dose else ArmOffset(sample, outcome, a == 1)
    assert_allclose(offset.lines_for(x[::-1, :2]), offset.lines[::-1], atol=1e-9)
    assert offset.lines[:, 0].std() > 3

    model = searched_model(sample, outcome, dose=dose, rows=dose or a == 1, offset=offset)
    assert_allclose(model.predict_new(np.array([[1.0, 2.0], [0.5, -1.0]]), 1), [3, 4.5], atol=1e-6)


def test_a_searched_model_extrapolates_no_further_than_its_rows_range():
    x, a, y, _ = simulate()
    low, high = x.min(axis=0), x.max(axis=0)
    model = fit_regression(x, a, x[:, 0] + 0.01 * y, arms=2)
    edge, far = model.predict_new(np.array([[2 * high[0] - low[0], 0, 0], [1e6, 0, 0]]), 0)
    assert far == pytest.approx(edge)
    assert high[0] < far <= model.fitted.max() + np.ptp(model.fitted)


def test_a_wild_outcome_is_not_handed_on_to_a_new_row():
    x, a, y, _ = simulate()
    wild = fit_regression(x, a, np.r_[1e6, y[1:]], arms=2)
    without = fit_regression(x[1:], a[1:], y[1:], arms=2)
    assert wild.fitted[0] == 1e6
    assert_allclose(wild.predict_new(x[:5], 1), without.predict_new(x[:5], 1))


def test_new_rows_may_be_many_or_none():
    x, a, y, _ = simulate(arms=None)
    model = fit_regression(x, a, y)
    assert_allclose(model.predict_new(np.tile(x, (5, 1)), np.tile(a, 5)), np.tile(model.fitted, 5), atol=1e-10)
    assert model.predict_new(x[:0], 1).shape == (0,)


@pytest.mark.parametrize("searched", [True, False])
@pytest.mark.parametrize("arms", [2, None])
def test_what_a_late_period_may_hold(searched, arms):
    """Fractions, few rows, one treatment for all, no covariates, and one outcome for all."""
    x, a, y, _ = simulate(arms=arms)
    options = {"family": LOGIT, "arms": arms, "searched": searched}
    for own, treatment in [(x[:30], a[:30]), (x[:30], np.ones(30)), (x[:30, :0], a[:30])]:
        model = fit_regression(own, treatment, expit(y[:30]), clusters=np.arange(30) // 2, **options)
        assert model.predict_new(own, treatment).mean() == pytest.approx(expit(y[:30]).mean())
    assert list(fit_regression(x, a, np.zeros(N), **options).predict_new(x[:2], 1)) == [0, 0]


def test_backward_gives_the_derivative_in_each_outcome():
    x, a, y, _ = simulate()
    y, options = expit(y), {"family": LOGIT, "arms": 2, "searched": False}
    (influence,) = fit_regression(x, a, y, **options).backward(lambda _: np.ones((1, 1)), np.ones((N, 1)) / N, None)
    step = 1e-4 * (np.arange(N) == 7)
    high, low = (fit_regression(x, a, y + change, **options).predict_new(x, 1).mean() for change in (step, -step))
    assert influence.loadings[7, 0] == pytest.approx((high - low) / 2e-4, rel=1e-5)


def test_rows_that_are_not_laid_out_as_the_fits_are_refused():
    x, a, y, _ = simulate()
    expected = {"fitted(a)": np.tanh(x[:, 0])}
    model = fit_regression(x, a, y, arms=2, expected=expected)
    with pytest.raises(gv.InputError, match="need the fit's 3 columns"):
        model.predict_new(x[:, :2], 1, expected)
    with pytest.raises(gv.InputError, match=r"need them too: .fitted\(a\)"):
        model.predict_new(x, 1)
    with pytest.raises(gv.InputError, match="one for each of 2,000 rows, not 5"):
        model.predict_new(x, a[:5], expected)
    with pytest.raises(gv.InputError, match="number of an arm"):
        model.predict_new(x, 2, expected)
    with pytest.raises(TypeError, match="say nothing of new rows"):
        Given(y).predict_new(x, 1)
    assert list(Constant(2.0, N).predict_new(x[:2], 1)) == [2, 2]


def test_what_cannot_be_fitted_is_refused():
    x, a, y, _ = simulate()
    with pytest.raises(gv.InputError, match="one length"):
        fit_regression(x, a[1:], y)
    with pytest.raises(gv.InputError, match="some must be positive"):
        fit_regression(x, a, y, weights=np.zeros(N))
    with pytest.raises(gv.InputError, match="others in 1 row"):
        fit_regression(x, a, np.r_[np.nan, y[1:]])
    with pytest.raises(gv.InputError, match="numbered from 0 to 1"):
        fit_regression(x, a + 1, y, arms=2)
