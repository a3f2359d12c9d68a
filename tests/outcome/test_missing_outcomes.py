"""Weights for missing outcomes, against R, the textbook, known truths and numerical derivatives."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import gpsvar as gv
from tests.analyses import assert_same, nudged_errors, numbers

pytestmark = pytest.mark.filterwarnings("ignore:The outcome .* is missing")
MODELS = {"binary": gv.PropensityModel, "arms": gv.MultinomialModel, "dose": gv.GPSModel}


def dropout(kind, n):
    """Each unit of t adds 1. As t rises, more of the rows with a high z, and so a high outcome, are lost."""
    rng = np.random.default_rng(0)
    x, z, noise = rng.normal(size=(3, n))
    latent = 0.5 * x + rng.logistic(size=n)
    t = {"binary": latent > 0, "arms": np.digitize(latent, [-1, 1]), "dose": 0.3 * x + rng.normal(size=n)}[kind] * 1.0
    y, seen = t + x + z + noise / 2, rng.random(n) < expit(1.2 - (0.9 if kind == "binary" else 0.5) * t * z)
    data = {"x": x, "z": z, "t": t, "whole": y, "y": np.where(seen, y, np.nan)}
    return pd.DataFrame(data | {"site": np.arange(n) % 5, "sw": rng.uniform(1, 2, n)})


def fit(kind, data, **options):
    return MODELS[kind].from_formula("t ~ x + z", data, **options).fit()


def test_written_terms_equal_r(cohort, in_r):
    terms = "x1 + x2 + male + region"
    effect = (
        gv.PropensityModel.from_formula(f"a ~ {terms}", cohort).fit().weight().effect("y_gaps ~ 1", censoring=terms)
    )
    assert_same(effect.estimate, in_r["weighted_for_missing_outcomes"])


def test_the_whole_nhefs_gives_the_textbooks_estimate():
    """Hernán and Robins, Causal Inference: What If, section 12.6."""
    data = pytest.importorskip("causaldata").nhefs.load_pandas().data.astype(float)
    squared = " + ".join(f"{name} + I({name}**2)" for name in ("age", "smokeintensity", "smokeyrs", "wt71"))
    terms = f"sex + race + C(education) + C(exercise) + C(active) + {squared}"
    design = gv.PropensityModel.from_formula(f"qsmk ~ {terms}", data).fit().weight()
    assert len(design.weights) == 1629
    assert design.effect("wt82_71 ~ 1", censoring=terms).estimate == pytest.approx(3.4965, abs=5e-5)


@pytest.mark.parametrize(
    ("kind", "question"),
    [
        ("binary", lambda fit, y, **o: fit.weight().effect(y, **o).estimate),
        ("binary", lambda fit, y, **o: fit.weight(estimand="ATT").effect(y, **o).estimate),
        ("binary", lambda fit, y, **o: fit.match().effect(y, **o).estimate),
        ("binary", lambda fit, y, **o: fit.stratify(strata=20).effect(y, **o).estimate),
        ("arms", lambda fit, y, **o: fit.weight().effect(y, **o).estimate.iloc[1] / 2),
        ("dose", lambda fit, y, **o: np.diff(numbers(fit.weight().dose_response(y, doses=[-1, 1], **o))[:, 0])[0] / 2),
        ("dose", lambda fit, y, **o: fit.weight().policy(y, shift=0.5, **o).estimate * 2),
    ],
    ids=["ATE", "ATT", "matching", "strata", "arms", "curve", "policy"],
)
def test_either_model_is_enough(kind, question):
    scores = fit(kind, dropout(kind, 30_000))
    assert question(scores, "y ~ x") == pytest.approx(1, abs=0.04)
    assert question(scores, "y ~ x + z", censoring="x") == pytest.approx(1, abs=0.04)
    assert question(scores, "y ~ x", censoring="x") < 0.92


def test_the_trend_is_everyones_and_not_that_of_those_followed():
    data = dropout("dose", 30_000)
    seen = np.random.default_rng(1).random(len(data)) < expit(1 + data.z)
    design = fit("dose", data.assign(y=(data.whole + data.t * data.z).where(seen))).weight()
    assert design.trend("y ~ x").estimate == pytest.approx(1, abs=0.04)
    assert design.trend("y ~ 1").estimate > 1.15


@pytest.mark.parametrize("kind", ["binary", "arms"])
@pytest.mark.parametrize("outcome", ["y ~ 1", "y ~ x"])
def test_errors_equal_the_derivatives_in_the_sampling_weights(kind, outcome):
    def analysis(data):
        design = fit(kind, data, sampling_weights="sw", cluster="site").weight(estimand="ATO")
        return numbers(design.effect(outcome, censoring="x + z", small_sample=False))

    assert_same(*nudged_errors(analysis, dropout(kind, 400)), rtol=1e-4)


@pytest.mark.parametrize("right", ["", " ~ x"])
def test_one_missing_outcome_changes_little(right):
    data = dropout("binary", 1000)
    design = fit("binary", data.assign(y=data.whole[1:])).weight()
    lacking, whole = (design.effect(name + right) for name in ("y", "whole"))
    assert lacking.estimate == pytest.approx(whole.estimate, abs=0.1 * whole.std_err)
    assert lacking.std_err == pytest.approx(whole.std_err, rel=0.02)


def test_rows_that_are_never_followed_are_noted():
    data = dropout("binary", 1000)
    effect = fit("binary", data.assign(y=data.whole.where(data.x < 1))).weight().effect("y")
    assert any(note.startswith("Poor follow-up") for note in effect.summary().notes)
