import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import gpsvar as gv


def fit(n, slope=0.5, **options):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.uniform(-1.7, 1.7, n), "sw": rng.uniform(0.5, 2, n)})
    data["dose"] = slope * data.x + rng.normal(size=n)
    return data, gv.GPSModel.from_formula("dose ~ x", data, variance="~ 1", **options).fit()


def density(x, weights):
    mean = np.average(x, weights=weights)
    sd = np.sqrt(np.average((x - mean) ** 2, weights=weights))
    spread = min(sd, stats.iqr(x) / 1.349)
    return stats.norm.pdf(x[:, None], x, 0.9 * spread * len(x) ** -0.2) @ weights / weights.sum()


@pytest.mark.parametrize("kind", ["kernel", "normal"])
def test_raw_weights_are_the_ratio_of_densities(kind):
    data, model = fit(400)
    ones, sd = np.ones(400), model.fitted_sd.to_numpy()
    residual = (data.dose - model.fittedvalues).to_numpy() / sd
    conditional = (density(residual, ones) if kind == "kernel" else stats.norm.pdf(residual)) / sd
    weights = model.weight(density=kind, cap=None, rebalance=False).weights
    assert_allclose(weights, density(data.dose.to_numpy(), ones) / conditional, rtol=2e-3)


def test_caps_are_applied_and_counted():
    _, model = fit(400, slope=3)
    raw = model.weight(density="normal", cap=None, rebalance=False).weights
    for cap, limit in (("auto", 20 * raw.median()), (0.9, raw.quantile(0.9))):
        design = model.weight(density="normal", cap=cap, rebalance=False)
        assert_allclose(design.weights, raw.clip(upper=limit))
        assert f"weights of {(raw > limit).sum()} row" in str(design.summary())


def test_rebalancing_keeps_the_sampling_weighted_means_and_removes_the_correlation():
    data, model = fit(3000, sampling_weights="sw")
    weights, columns = model.weight().weights, data[["x", "dose"]]
    assert_allclose(np.average(columns, 0, weights), np.average(columns, 0, data.sw), atol=1e-4)
    assert abs(np.cov(columns.T, aweights=weights)[0, 1]) < 1e-4


@pytest.mark.parametrize("kind", ["kernel", "normal"])
def test_in_a_dose_range_each_dose_stands_for_the_rows_kept(kind):
    # Weights that ignored the trimming would give each dose the whole sample's mean of x, which is 0.
    data, model = fit(40_000)
    weights = model.weight(density=kind, cap=None, rebalance=False, dose_range=(0.3, 2)).weights
    kept = data.x[data.dose.between(0.3, 2)].mean()
    assert kept > 0.35
    for low, high in ((0.3, 0.8), (1.5, 2)):
        assert np.average(data.x, weights=weights * data.dose.between(low, high)) == pytest.approx(kept, abs=0.04)
    assert weights[weights > 0].mean() == pytest.approx(1, abs=0.02)
