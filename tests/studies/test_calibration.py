"""The calibration paper's experiments, at small sizes."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.special import expit, logit

import gpsvar as gv
from gpsvar import studies
from gpsvar.studies.__main__ import STUDIES
from gpsvar.studies.calibration import load_acic, views
from tests.studies.generators import N, recovers


def test_binary_data_follow_the_paper():
    rng = np.random.default_rng(0)
    case = studies.simulate_binary(rng, N)
    data = case.data.assign(logit=logit(case.data["score"]))
    score = smf.ols("logit ~ x1 + x2 + x3 + x4", data).fit()
    outcome = smf.ols("y ~ a + x1 + x2 + x3 + x4", data).fit()
    assert recovers(score, [0, -0.1, 0.05, 0.2, -0.05])
    assert recovers(outcome, [0, case.effect, 1.2, 3.6, 1.2, 1.2])
    assert recovers(smf.ols("a ~ score", data).fit(), [0, 1])
    assert np.sqrt([score.scale, outcome.scale]) == pytest.approx(0.5, rel=0.02)
    assert data[case.covariates].std().to_numpy() == pytest.approx(3, rel=0.02)
    assert case.effect == 5


def test_views_change_only_what_the_models_see():
    rng = np.random.default_rng(0)
    case = studies.simulate_binary(rng, N)
    seen = views(case, rng)
    assert seen["hidden"].formula == "a ~ x2 + x3 + x4"
    for name, shift in {"noisy proxy": 0, "shifted proxy": 2}.items():
        error = seen[name].data["x1"] - case.data["x1"]
        assert (error.mean(), error.std()) == pytest.approx((shift, 2), abs=0.04)
        assert seen[name].data.drop(columns="x1").equals(case.data.drop(columns="x1"))


def test_a_deformation_run_agrees_with_statsmodels():
    run = studies.deformation_study(n=1000, reps=1, seed=3).set_index("scores").loc["γ = 0.5"]
    data = studies.simulate_binary(np.random.default_rng([3, 0]), 1000).data
    a, y, before = data["a"], data["y"], expit(0.5 * logit(data["score"]))
    after = sm.Logit(a, sm.add_constant(before)).fit(disp=0).predict()
    for stage, e in {"before": before, "after": after}.items():
        assert run[f"error_{stage}"] == pytest.approx(abs(np.mean(a * y / e - (1 - a) * y / (1 - e)) - 5))
        smooth = sm.nonparametric.lowess(a, e, return_sorted=False)
        assert run[f"ici_{stage}"] == pytest.approx(np.abs(smooth - e).mean(), abs=2e-4)


def test_slope_table_on_normal_slopes():
    n = 40_000
    slopes = np.random.default_rng(0).normal(-10, 2, n)
    runs = pd.DataFrame({"scores": "s", "ici_before": 0.3, "ici_after": 0.1, "error_before": 4}, index=range(n))
    row = studies.slope_table(runs.assign(error_after=4 + 0.2 * slopes)).loc["s"]
    assert row[["q1", "median", "q3"]].to_numpy() == pytest.approx([-11.349, -10, -8.651], abs=0.05)
    assert row["median_se"] == pytest.approx(2 * np.sqrt(np.pi / 2 / n), rel=0.25)


def test_change_table_pairs_before_with_after():
    measures = {f"{m}_{stage}": 0.0 for m in ("ici", "imbalance") for stage in ("before", "after")}
    runs = pd.DataFrame({"scores": "s", "error_before": [10, 20, 30], "error_after": [9, 18, 30], **measures})
    row = studies.change_table(runs).loc["s"]
    assert row[["error_before", "error_after", "error_se", "helped"]].tolist() == pytest.approx(
        [20, 19, 3**-0.5, 2 / 3]
    )


@pytest.mark.slow
def test_all_five_learners_track_the_share_treated():
    curves = studies.curve_study(n=600, folds=2)
    assert curves["scores"].nunique() == 6
    for _, curve in curves.groupby(["scores", "stage"]):
        assert curve["score"].corr(curve["treated"]) > 0.8
    assert STUDIES["calibration"].table(curves).loc["γ = 2"].is_monotonic_decreasing
    assert len(STUDIES["calibration"].figures(curves)["curves"].axes) == 6


def test_hiding_a_confounder_biases_the_estimate_by_its_known_amount():
    runs = studies.learner_study(learners=["logistic"], folds=2, n=5000, reps=1)
    errors = runs.query("estimator == 'doubly robust'").groupby("setting")["error_before"].first()
    # x1 differs between the arms by about 0.1 · 3², and its slope is 1.2. The error of that is about 0.1.
    assert errors["hidden"] == pytest.approx(1.2 * 0.9, abs=0.35)
    assert errors["observed"] < 0.06 < errors["noisy proxy"] < errors["hidden"]
    assert all(len(figure.axes) == 4 for figure in STUDIES["learners"].figures(runs).values())


@pytest.mark.slow
def test_calibration_leaves_quantile_strata_as_they_are():
    runs = studies.design_study(learners=["logistic"], folds=2, n=500, reps=1)
    quantile = runs[runs["estimator"].str.contains("quantile")]
    np.testing.assert_allclose(quantile["error_after"], quantile["error_before"])
    assert len(STUDIES["designs"].figures(runs)) == 2


def test_acic_runs_on_a_folder_in_causallibs_form(tmp_path):
    data = studies.simulate_binary(np.random.default_rng(0), 1000).data
    data[["x1", "x2", "x3", "x4"]].assign(kind=[*"AB" * 498, *"CDEF"]).to_csv(tmp_path / "x.csv", index=False)
    untreated = data.y - 5 * data.a
    truth = {"z": data.a, "y0": untreated, "y1": untreated + 5, "mu0": 0, "mu1": 5}
    pd.DataFrame(truth).to_csv(tmp_path / "zymu_1.csv", index=False)
    case = load_acic(tmp_path, 1)
    np.testing.assert_allclose(case.data[["a", "y"]], data[["a", "y"]])
    assert case.effect == 5 and set(case.data.kind) == {"A", "B", "rare"}

    runs = studies.acic_study(tmp_path, learners=["ridge"], folds=2, reps=1)
    errors = runs.groupby("estimator")["error_after"].max()
    assert errors["doubly robust"] < errors["normalised IPW"]
    assert STUDIES["acic"].figures(runs)["error"].axes[0].get_yscale() == "log"


def test_error_plane_joins_each_run_from_before_to_after():
    runs = studies.deformation_study(n=300, reps=1).iloc[:1]
    line = studies.plot_error_plane(runs).axes[0].lines[0]
    expected = runs[["ici_before", "error_before", "ici_after", "error_after"]].to_numpy().reshape(2, 2)
    np.testing.assert_array_equal(line.get_xydata(), expected)


def test_an_unknown_learner_is_refused():
    with pytest.raises(gv.InputError, match="svm"):
        studies.learner_study(learners=["svm"], n=100, reps=1)
