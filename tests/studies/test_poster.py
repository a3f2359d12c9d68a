"""The poster's experiments and the applications, at small sizes."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import gpsvar as gv
from gpsvar import studies
from gpsvar.studies.__main__ import STUDIES
from gpsvar.studies.poster import SETTINGS
from tests.studies.generators import N, recovers

FIRST = ["(0.3, 1.2, 1.2)"]


def test_poster_data_follow_the_poster():
    data = studies.simulate_poster(np.random.default_rng(0), N, (0.5, 1.4, 1.4))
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
def test_true_curve_is_the_mean_outcome_at_a_set_dose(name, terms):
    setting = SETTINGS[name]
    data = setting.simulate(np.random.default_rng(0), N)
    fit = smf.ols(f"y ~ bs(w, df=30) + {terms}", data).fit()
    for dose in data["w"].quantile([0.1, 0.5, 0.9]):
        outcomes = fit.predict(data.assign(w=dose))
        assert abs(outcomes.mean() - setting.curve(dose)) < 4 * np.hypot(outcomes.sem(), 0.03)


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
