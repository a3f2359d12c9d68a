"""Doses as they come: a heap at the lowest, a few values, and a skew."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.linear_model import LinearRegression

import gpsvar as gv
from gpsvar.numerics.kernels import Smoother
from tests.analyses import fit


def smokers(n=1500, *, whole=True):
    """85% smoke nothing. Any smoking takes 8 from the outcome, and each cigarette 0.2."""
    rng = np.random.default_rng(0)
    age, poor = rng.normal(size=n), rng.random(n) < 0.3
    amounts = rng.choice([1, 2, 5, 10, 20, 30], n) if whole else rng.gamma(3, 4, n)
    dose = amounts * (rng.random(n) < 0.1 + 0.16 * poor)
    y = 100 - 8 * (dose > 0) - 0.2 * dose + age - 2 * poor + rng.normal(size=n)
    return pd.DataFrame({"age": age, "poor": poor, "dose": dose, "y": y})


def weighted(data, **options):
    return fit("dose", data, "age + poor").weight(**options)


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize(
    ("outcome", "options"),
    [("y", {}), ("y ~ age + poor", {}), ("y ~ 1", {}), ("y", {"learner": LinearRegression(), "folds": 2})],
)
def test_every_curve_jumps_at_a_heap(outcome, options, whole):
    curve = weighted(smokers(whole=whole)).dose_response(outcome, doses=[2, 5, 20], reference=0, **options)
    frame = curve.summary_frame(alpha=0.01)
    true = -8 - 0.2 * frame.index
    assert ((frame.band_lower < true) & (true < frame.band_upper)).all()
    assert np.abs(frame.estimate - true).max() < (1.5 if outcome == "y ~ 1" else 0.6)
    assert curve.test_linear().pvalue < 1e-4


@pytest.mark.parametrize("outcome", ["y", "y ~ age + poor"])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_jump_is_a_named_term(outcome, sign):
    data = smokers().assign(y=lambda d: sign * d.y)
    terms = weighted(data).dose_response(outcome).outcome_model.summary_frame()
    assert abs(terms.coef["(dose > 0)"] + 8 * sign) < 1


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(0, 99), st.sampled_from([30, 6000]), st.floats(0.05, 20))
def test_no_kernel_reaches_across_a_heap(seed, n, bandwidth):
    rng = np.random.default_rng(seed)
    x, y, weights = rng.exponential(size=n) * (np.arange(n) % 2), rng.normal(size=n), rng.uniform(0.1, 2, n)
    points, rest = np.r_[0, 1e-9, rng.random(4)], x > 0
    whole, apart = Smoother.of(x, weights, 0.0), Smoother.of(x[rest], weights[rest])
    found = whole.totals(y) @ whole.tables(points, bandwidth)[1]
    assert found[0] == pytest.approx(np.average(y[~rest], weights=weights[~rest]))
    assert_allclose(found[1:], apart.totals(y[rest]) @ apart.tables(points[1:], bandwidth)[1], atol=0.01)


def test_the_overlap_columns_describe_the_rows_at_that_dose():
    data = smokers()
    design = weighted(data)
    frame, weights = design.dose_response("y").summary_frame(), design.weights[data.dose == 0]
    assert frame.ess[0] == pytest.approx(weights.sum() ** 2 / (weights @ weights))
    assert frame.ess.iloc[1:].max() < (data.dose > 0).sum()
    assert frame.unreachable.max() == 0  # all kinds of people smoke every amount


def test_a_skewed_dose_is_in_reach_of_all_if_nothing_confounds_it():
    data = smokers(4000).assign(dose=np.exp(np.random.default_rng(1).normal(size=4000)))
    assert weighted(data).dose_response("y", doses=[0.3, 1, 8]).summary_frame().unreachable.max() < 0.01


@pytest.mark.parametrize("n", [8000, 30_000])
def test_those_who_almost_never_smoke_cannot_reach_one_a_day(n):
    rng = np.random.default_rng(0)
    age = rng.normal(size=n)
    dose = rng.integers(1, 20, n) * (rng.random(n) < (chance := expit(3 * age - 2)))
    design = fit("dose", {"age": age, "dose": dose, "y": rng.normal(size=n)}, "age").weight()
    found = design.dose_response("y ~ 1", doses=[10, 0, 1]).summary_frame().unreachable
    assert_allclose(found, [np.mean(c < 0.00135) for c in (chance * 10 / 19, 1 - chance, chance)], atol=0.012)


def test_default_doses():
    data, rng = smokers(), np.random.default_rng(1)
    assert list(weighted(data).dose_response("y ~ 1").doses) == [0, 1, 2, 5, 10, 20, 30]
    assert list(weighted(data, dose_range=(1, 20)).dose_response("y ~ 1").doses) == [1, 2, 5, 10, 20]

    data = smokers(whole=False)
    doses = weighted(data).dose_response("y ~ 1", small_sample=False).doses  # which leaves none out for want of rows
    low, high = data.dose[data.dose > 0].quantile([0.05, 0.95])
    assert doses[0] == 0 and 0 <= doses[1] - low < 1 and 0 <= high - doses[-1] < 1 and (doses % 0.5 == 0).all()

    counts = weighted(data.assign(dose=rng.poisson(30, len(data)))).dose_response("y ~ 1").doses
    assert (np.diff(counts) == 1).all() and counts[0] % 1 == 0

    skewed = data.assign(dose=np.exp(1.6 * rng.normal(size=len(data))))
    assert (skewed.dose < weighted(skewed).dose_response("y ~ 1").doses[0]).mean() < 0.1


def test_a_summary_shows_the_heap_the_ends_and_round_doses():
    curve = weighted(smokers(whole=False)).dose_response("y")
    shown = [float(row[0]) for row in curve.summary().tables[-1].data[1:]]
    assert set(shown) == {0, 5, 10, 15, 20, 25, curve.doses[1], curve.doses[-1]} & set(curve.doses)


def test_the_plot_does_not_join_the_heap_to_the_rest():
    (ax,) = weighted(smokers(whole=False)).dose_response("y").plot().axes
    at_heap = [line for line in ax.lines if 0 in list(line.get_xdata())]
    assert [line.get_linestyle() for line in at_heap] == ["None"]


@pytest.mark.filterwarnings("ignore::gpsvar.GpsvarWarning")
def test_smokers_do_not_speak_for_a_heap_without_outcomes():
    design = weighted(smokers(whole=False).assign(y=lambda d: d.y.where(d.dose > 0), dose=lambda d: d.dose**2))
    assert design.dose_response("y ~ 1").doses[0] > 0
    with pytest.raises(gv.InputError, match="no estimate"):
        design.dose_response("y ~ 1", doses=[0])


def test_a_few_rows_at_a_limit_of_detection_are_no_heap():
    """As a heap these dozen rows would have a jump of their own, and four times the error."""
    x, spread, noise = np.random.default_rng(0).normal(size=(3, 2000))
    dose = 0.3 * x + spread
    dose = dose.clip(np.sort(dose)[11])
    data = pd.DataFrame({"x": x, "dose": dose, "y": x + dose + noise})
    curve = gv.GPSModel.from_formula("dose ~ x", data).fit().weight().dose_response("y")
    assert curve.summary_frame().std_err.max() < 0.12
