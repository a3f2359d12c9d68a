"""The dose's law in its own units: after a log, with a heap, and with errors that are not normal."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import integrate, special, stats
from sklearn.linear_model import LinearRegression, LogisticRegression

import gpsvar as gv
from gpsvar.data.errors import InputError
from gpsvar.numerics.doses import lowest_heap
from gpsvar.numerics.error_shapes import NORMAL, Residuals


def cohort(n=1500, seed=0):
    rng = np.random.default_rng(seed)
    x, z = rng.standard_normal((2, n))
    chance, skewed = special.expit(0.8 * x - 0.3), np.exp(1 + 0.4 * x + 0.6 * rng.standard_normal(n))
    heaped = np.where(rng.random(n) < chance, 0, skewed)
    return pd.DataFrame({"x": x, "z": z, "skewed": skewed, "heaped": heaped, "limited": np.maximum(skewed, 1.5)})


def fit(dose, data, terms="x + z", **options):
    return gv.GPSModel.from_formula(f"{dose} ~ {terms}", data, **options).fit()


def test_a_log_gives_the_lognormal_density():
    data = cohort()
    logged, written = (fit(d, data, variance="~ x", transform=t) for d, t in (("skewed", "log"), ("log(skewed)", None)))
    assert_allclose(logged.params, written.params)
    law = stats.lognorm(written.fitted_sd, scale=np.exp(written.fittedvalues))
    assert_allclose(logged.gps, law.pdf(data.skewed))
    assert_allclose(logged.density(2.5, data), law.pdf(2.5))
    assert not logged.density(0).any()
    assert_allclose(logged._dose_fit.expected, law.mean())
    assert_allclose([logged.llf, logged.model.loglike(logged.params)], law.logpdf(data.skewed).sum())
    assert_allclose(logged.weight(rebalance=False).weights, written.weight(rebalance=False).weights)
    arrays = gv.GPSModel(data.skewed, data[["x", "z"]].assign(const=1), variance="~ x", transform="log").fit()
    assert_allclose(arrays.gps, logged.gps)


def test_a_heap_is_a_logit_model_beside_a_fit_to_the_rest():
    data = cohort()
    both, rest = (fit("heaped", d, variance="~ 1", transform="log") for d in (data, data[data.heaped > 0]))
    chance = smf.logit("none ~ x + z", data.assign(none=1 * (data.heaped == 0))).fit(disp=0).predict()
    assert_allclose(both.params, rest.params)
    assert_allclose(both.density(0), chance, rtol=1e-5)
    assert_allclose(both.density(3, data), (1 - chance) * rest.density(3, data), rtol=1e-5)
    assert_allclose(both.gps, both.density(data.heaped, data))
    assert_allclose(pickle.loads(pickle.dumps(both)).gps, both.gps)
    for report in (both, both.weight(), both.match()):
        assert "state of its own" in " ".join(report.summary().as_text().split())


@pytest.mark.parametrize("transform", [None, "log"])
@pytest.mark.parametrize("dose", ["skewed", "heaped", "limited"])
def test_the_density_integrates_to_the_chance_below(dose, transform):
    whole = fit(dose, cohort(), transform=transform)._dose_fit
    law = whole.take(np.arange(1500) < 4)
    assert law.heap == {"skewed": None, "heaped": 0, "limited": 1.5}[dose]
    assert_allclose(law.log_density(2.0), whole.log_density(2.0)[:4])
    start = -60.0 if law.heap is None else law.heap
    grid = np.linspace(start + 1e-9, 5, 20001)
    total = integrate.trapezoid(np.exp(law.log_density(grid[:, None])), grid, axis=0)
    assert_allclose(law.chance_below(5.0), total + np.exp(law.log_density(start)), atol=1e-5)
    assert_allclose(law.chance_below(1e9), 1)
    if law.heap is not None:
        assert_allclose(law.chance_below(law.heap), np.exp(law.log_density(law.heap)))
    if law.heap is not None or transform:
        assert np.isneginf(law.log_density(-1.0)).all()
        assert not law.chance_below(-1.0).any()


def test_the_expected_dose_is_in_its_own_units():
    data = cohort(20_000)
    truth = special.expit(0.3 - 0.8 * data.x) * np.exp(1 + 0.4 * data.x + 0.18)
    assert np.mean(np.abs(fit("heaped", data, transform="log")._dose_fit.expected / truth - 1)) < 0.03


def test_a_long_left_tail_of_the_log_does_not_inflate_the_expected_dose():
    data = cohort(3000).assign(t=lambda d: np.exp(0.3 * d.x) * stats.gamma(0.3).rvs(len(d), random_state=0))
    expected = fit("t", data, transform="log", variance="~ 1")._dose_fit.expected
    assert expected.mean() == pytest.approx(data.t.mean(), rel=0.03)


@pytest.mark.parametrize("law", [stats.t(4), stats.gamma(4), stats.logistic()])
def test_the_ratio_of_a_shift_follows_the_errors(law):
    errors = law.rvs(20_000, random_state=0)
    z, truth = (errors - law.mean()) / law.std(), law.pdf(errors - 0.3 * law.std()) / law.pdf(errors)
    fitted, normal = (
        np.abs(np.exp(shape.log_density(z - 0.3) - shape.log_density(z)) - truth).mean()
        for shape in (Residuals(z, np.ones(len(z))).mixture, NORMAL)
    )
    assert fitted < min(0.06, normal / 2)


@pytest.mark.parametrize("n", [50, 1000, 50_000])
def test_normal_errors_get_the_normal_itself(n):
    result = fit("log(skewed)", cohort(n))
    assert_allclose(np.exp(result._dose_fit.log_density(1.0)), result.density(1.0))


def test_sampling_weights_decide_the_shape():
    """Normal errors, drawn so that the sample is skewed."""
    rng = np.random.default_rng(0)
    z = rng.standard_normal(20_000)
    z = z[rng.random(len(z)) < np.where(z > 0.5, 0.3, 1)]
    assert Residuals(z, np.where(z > 0.5, 1 / 0.3, 1)).mixture is NORMAL
    assert Residuals((z - z.mean()) / z.std(), np.ones(len(z))).mixture is not NORMAL


def test_the_first_step_of_a_coarse_scale_is_no_heap():
    assert lowest_heap(np.repeat([1.0, 2, 3, 4, 5], 50)) is None
    assert lowest_heap(np.repeat([1.0, 2, 3, 4, 5], [200, 50, 50, 50, 50])) == 1


def test_a_level_that_is_always_at_the_heap():
    data = cohort().assign(group=lambda d: np.where(d.z > 1, "never", np.where(d.z > 0, "b", "a")))
    data["heaped"] *= data.group != "never"
    result = fit("heaped", data, "x + group", variance="~ group", transform="log")
    assert "group[T.never]" in result.summary().as_text()
    assert result.density(0)[data.group == "never"].min() > 0.999
    assert not result.weight().balance().balanced
    kept = result.weight(dose_range=(0, 4), common_support=True).to_frame()
    assert set(kept.group) == {"a", "b"}


def test_a_learner_gets_the_log_of_the_doses_above_the_heap():
    data = cohort()
    learned = gv.cross_fit("heaped ~ x + z", data, LinearRegression(), transform="log", variance="~ 1")
    linear = fit("heaped", data, transform="log", variance="~ 1")
    assert_allclose(learned.density(3), linear.density(3), atol=0.01)
    with pytest.raises(InputError, match="transform= is for a dose"):
        gv.cross_fit("I(x > 0) ~ z", data, LogisticRegression(), transform="log")


def test_errors_give_the_remedy():
    data = cohort(200)
    with pytest.raises(InputError, match=r"zero or less in 3 rows.*add a constant"):
        fit("skewed", data.assign(skewed=data.skewed * (data.index > 2)), transform="log")
    with pytest.raises(InputError, match="'log'"):
        fit("skewed", data, transform="sqrt")
    with pytest.raises(InputError, match="12 rows above the heap at 0"):
        fit("few", data.assign(few=data.skewed * (data.index < 12)), "bs(x, df=6) + bs(z, df=4)")
