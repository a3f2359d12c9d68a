"""The poster's experiments and the applications, at small sizes."""

import numpy as np
import pandas as pd
import pytest

import gpsvar as gv
from gpsvar import studies
from gpsvar.studies.catalog import STUDIES

FIRST = ["(0.3, 1.2, 1.2)"]


def by_loops(runs):
    """The poster's two metrics, a dose at a time."""
    rows = []
    for _, at in runs.groupby("dose"):
        errors = at["estimate"] - at["truth"]
        rows.append((abs(errors.mean()), np.sqrt((errors**2).mean()), at["weight"].iloc[0]))
    rows = np.array(rows)
    return rows[:, 2] @ rows[:, :2] / rows[:, 2].sum()


def test_metrics_count_each_dose_over_the_data_sets_that_reach_it():
    rng = np.random.default_rng(0)
    runs = pd.MultiIndex.from_product([["a", "b"], range(5), range(4)], names=["method", "rep", "dose"])
    runs = runs.to_frame(index=False).query("dose <= rep and (dose < 3 or rep == 4)")
    runs = runs.assign(
        setting="s", weight=1 + runs["dose"], truth=runs["dose"] ** 2, estimate=rng.normal(size=len(runs))
    )
    table = studies.metric_table(runs).loc["s"]

    left_out = {}
    for method, part in runs.groupby("method"):
        assert table.loc[method, ["bias", "rmse"]].to_numpy() == pytest.approx(by_loops(part))
        left_out[method] = np.array([by_loops(part[part["rep"] != rep]) for rep in range(5)])
        assert table.loc[method, ["bias_se", "rmse_se"]].to_numpy() == pytest.approx(2 * left_out[method].std(axis=0))
    assert table.loc["b", "rmse_gap_se"] == pytest.approx(2 * np.std((left_out["b"] - left_out["a"])[:, 1]))


@pytest.mark.slow
def test_the_default_halves_the_error_of_the_posters_methods():
    runs = studies.poster_study(settings=FIRST, reps=4)
    rmse = studies.metric_table(runs).loc[FIRST[0], "rmse"]
    assert rmse["default"] < rmse[["Prev", "Method 1", "Method 2"]].min() / 2
    assert len(STUDIES["poster"].figures(runs)["metrics"].axes) == 2


@pytest.mark.slow
def test_full_range_weights_are_the_density_of_the_dose():
    runs = studies.poster_study(settings=FIRST, full_range=True, reps=1).query("method == 'default'")
    doses = studies.simulate_poster(np.random.default_rng([0, 0]))["w"]
    assert doses.min() <= runs["dose"].min() < doses.min() + 0.5
    assert doses.max() >= runs["dose"].max() > doses.max() - 0.5
    assert np.average(runs["dose"], weights=runs["weight"]) == pytest.approx(10, abs=0.2)


def test_bias_correction_helps_every_method_of_matching():
    runs = studies.matching_study(settings=["spread only"], reps=1)
    rmse = studies.matching_table(runs)["rmse"]
    assert (rmse["corrected"] < rmse["alone"]).all()
    assert list(STUDIES["matching"].figures(runs)) == ["alone", "corrected"]


def test_unadjusted_balance_is_the_plain_correlation():
    runs = studies.balance_study(reps=1)
    data = studies.simulate_poster(np.random.default_rng([0, 0]))
    expected = data.drop(columns=["w", "y"]).corrwith(data["w"]).abs()
    np.testing.assert_allclose(runs.query("method == 'unadjusted'")["correlation"], expected)
    assert studies.balance_table(runs).loc["unadjusted", "correlation"] == pytest.approx(expected.mean())
    assert len(studies.plot_balance(runs).axes) == 2


@pytest.mark.slow
def test_both_applications_are_heteroskedastic():
    runs = studies.application_study(reps=2)
    table = studies.application_table(runs)
    assert (table["variance_pvalue"] < 0.01).all()
    aic = table["aic"].unstack()
    assert (aic["weighting, fitted variance"] < aic["weighting, constant variance"]).all()
    assert len(STUDIES["applications"].figures(runs)["curves"].axes) == 2


def test_an_unknown_setting_is_refused():
    with pytest.raises(gv.InputError, match="settings must be among"):
        studies.poster_study(settings=["eighth"])
