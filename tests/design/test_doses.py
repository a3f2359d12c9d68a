import numpy as np
import pandas as pd
import pytest
from scipy import stats

import gpsvar as gv
from tests.analyses import assert_same, fit


@pytest.fixture
def model(sample):
    return fit("dose", sample, variance="~ x1 + log(x3) + region")


@pytest.mark.parametrize("weight", [0.5, 1])
def test_match_counts_equal_causalgps(model, expected_rows, weight):
    design = model.match(dose_caliper=0.5, gps_weight=weight)
    np.testing.assert_array_equal(design.weights, expected_rows[f"gps_match_{weight}"])


@pytest.mark.parametrize("method", ["standard", "variance_metric", "variance_caliper"])
def test_the_search_keeps_the_best_balance(model, method):
    design = model.match(method=method)
    tuning = design.tuning
    (best,) = tuning[tuning.chosen].to_dict("records")
    assert best["imbalance"] == pytest.approx(tuning.imbalance[tuning.unmatched <= 0.1].min())
    assert best["imbalance"] == pytest.approx(design.balance().table.whitened_correlation_after.abs().mean())
    settings = {name: best[name] for name in tuning.columns[: tuning.columns.get_loc("levels")]}
    assert_same(model.match(method=method, **settings).weights, design.weights, 1e-12)


def test_pairs_give_the_weights_and_the_level_means(model, sample):
    design = model.match(method="variance_caliper", dose_caliper=1, gps_weight=0.7, variance_caliper=0.05)
    pairs = design.matches()
    assert (np.abs(sample.dose[pairs["match"]].to_numpy() - pairs.level) <= 1 + 1e-9).all()
    assert_same(pairs.groupby("match").share.sum().reindex(sample.index, fill_value=0), design.weights)
    means = pairs.assign(y=sample.y[pairs["match"]].to_numpy()).groupby("level").y.mean()
    pd.testing.assert_series_equal(design.dose_response("y").levels, means, check_names=False)
    assert f"{600 * len(means) - len(pairs):,} of" in str(design.summary())


def test_raw_weights_are_the_density_ratio(model, sample):
    spread = min(sample.dose.std(ddof=0), stats.iqr(sample.dose) / 1.349)
    marginal = stats.norm.pdf(sample.dose.to_numpy()[:, None], sample.dose, 0.9 * spread * 600**-0.2).mean(axis=1)
    assert_same(model.weight(density="normal", cap=None, rebalance=False).weights, marginal / model.gps, 1e-3)


@pytest.mark.parametrize("design", ["weight", "match"])
def test_dose_range_removes_rows_from_the_target_too(sample, design):
    inside = sample.dose.between(9, 13)
    made = getattr(fit("dose", sample.assign(y=sample.x1)), design)(dose_range=(9, 13))
    assert not made.weights[~inside].any()
    assert_same(made.dose_response("y", doses=[9, 11, 13]).summary_frame().estimate, sample.x1[inside].mean())
    with pytest.raises(gv.InputError, match="14.*from 9 to 13"):
        made.dose_response("y", doses=[10, 14])


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("match", {"variance_weight": 0.2}, "does not use variance_weight.*'variance_metric'"),
        ("match", {"method": "variance_metric", "variance_caliper": 0.2}, "does not use variance_caliper"),
        ("match", {"method": "standrad"}, "Did you mean 'standard'"),
        ("match", {"gps_weight": [0.5, 2]}, "from 0 to 1, not 2"),
        ("match", {"gps_weight": []}, "from 0 to 1"),
        ("match", {"dose_caliper": 1e-9}, r"choose it from 0\.008\d+ to 17"),
        ("match", {"dose_caliper": 100}, "choose it from"),
        ("weight", {"density": "gaussian"}, "'kernel', 'normal'"),
        ("weight", {"cap": 20}, "quantile"),
        ("weight", {"dose_range": (100, 200)}, "within the observed"),
    ],
)
def test_bad_options(model, method, options, message):
    with pytest.raises(gv.InputError, match=message):
        getattr(model, method)(**options)
