"""Each generator has the parameters that its source gives, and the truth that it claims."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from scipy.special import logit

from gpsvar.studies import simulate_binary, simulate_poster
from gpsvar.studies.calibration_data import views
from gpsvar.studies.dose_settings import SETTINGS

N = 50_000


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def recovers(fit, truth):
    """Whether each coefficient is within four standard errors of the truth."""
    return bool((np.abs(fit.params - truth) < 4 * fit.bse).all())


def test_binary_data_follow_the_paper(rng):
    case = simulate_binary(rng, N)
    data = case.data.assign(logit=logit(case.data["score"]))
    score = smf.ols("logit ~ x1 + x2 + x3 + x4", data).fit()
    outcome = smf.ols("y ~ a + x1 + x2 + x3 + x4", data).fit()
    assert recovers(score, [0, -0.1, 0.05, 0.2, -0.05])
    assert recovers(outcome, [0, case.effect, 1.2, 3.6, 1.2, 1.2])
    assert recovers(smf.ols("a ~ score", data).fit(), [0, 1])
    assert np.sqrt([score.scale, outcome.scale]) == pytest.approx(0.5, rel=0.02)
    assert data[case.covariates].std().to_numpy() == pytest.approx(3, rel=0.02)
    assert case.effect == 5


def test_views_change_only_what_the_models_see(rng):
    case = simulate_binary(rng, N)
    seen = views(case, rng)
    assert seen["hidden"].formula == "a ~ x2 + x3 + x4"
    for name, shift in {"noisy proxy": 0, "shifted proxy": 2}.items():
        error = seen[name].data["x1"] - case.data["x1"]
        assert (error.mean(), error.std()) == pytest.approx((shift, 2), abs=0.04)
        assert seen[name].data.drop(columns="x1").equals(case.data.drop(columns="x1"))


def test_poster_data_follow_the_poster(rng):
    data = simulate_poster(rng, N, (0.5, 1.4, 1.4))
    terms = "x1 + x2 + x3 + x4 + x5 + x6"
    assert recovers(smf.ols(f"w ~ {terms}", data).fit(cov_type="HC0"), [10, 0.9, 1.8, -0.9, 0.9, 0.9, 0.9])
    errors = data.eval("(w - 10 - 0.9 * (x1 + 2 * x2 - x3 + x4 + x5 + x6)) / (0.5 * x4**2 + 1.4 * x4 + 1.68 * x6)")
    assert errors.std() == pytest.approx(1, rel=0.02)
    outcome = smf.ols(f"y ~ {terms} + w + I(w**2) + x2:w + x5:w", data).fit()
    assert recovers(outcome, [15, 1.2, 1.2, 1.2, 1.2, 1.2, 1, 0.1, 0.1, 0.25, 0.1])
    assert np.sqrt(outcome.scale) == pytest.approx(1.5, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "terms"),
    [
        ("(1.0, 2.0, 2.0)", "x1 + x2 + x3 + x4 + x5 + x6 + x2:w + x5:w"),
        ("skewed", "x1 * x3 + x2"),
        ("spread only", "x1 * x2 + x3 + x4 + x5 + x6 + x7 + x8 + x9 + x10"),
    ],
)
def test_true_curve_is_the_mean_outcome_at_a_set_dose(name, terms, rng):
    setting = SETTINGS[name]
    data = setting.simulate(rng, N)
    fit = smf.ols(f"y ~ bs(w, df=30) + {terms}", data).fit()
    for dose in data["w"].quantile([0.1, 0.5, 0.9]):
        outcomes = fit.predict(data.assign(w=dose))
        assert abs(outcomes.mean() - setting.curve(dose)) < 4 * np.hypot(outcomes.sem(), 0.03)
