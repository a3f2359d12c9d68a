import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

import gpsvar as gv
from tests.analyses import TERMS, assert_same, fit


def tied(seed, levels):
    """Levels of very unequal size, each with a score of its own and both arms."""
    rng = np.random.default_rng(seed)
    level = np.repeat(np.arange(levels), 2 + rng.lognormal(2, 2, levels).astype(int))
    score = rng.uniform(0.05, 0.95, levels)[level]
    a = (rng.random(len(level)) < score) * 1
    first = np.searchsorted(level, np.arange(levels))
    a[first], a[first + 1] = 0, 1
    return pd.DataFrame({"level": level, "e": score, "a": a, "sw": rng.uniform(1, 3, len(level))})


@given(st.integers(0, 2**32), st.integers(2, 14), st.integers(1, 12), st.sampled_from(["ATE", "ATT", "ATC", "ATO"]))
def test_distinct_scores_use_every_stratum(seed, levels, strata, estimand):
    data = tied(seed, levels)
    design = gv.from_scores("a ~ level", data, "e", sampling_weights="sw").stratify(strata=strata, estimand=estimand)
    frame = design.to_frame().sort_values("e")
    assert frame.stratum.nunique() == min(levels, strata)
    assert frame.stratum.is_monotonic_increasing
    assert frame.groupby("level").stratum.nunique().max() == 1
    mirrored = gv.from_scores("a ~ level", data.assign(a=1 - data.a, e=1 - data.e), "e", sampling_weights="sw")
    if strata % 2:  # a score on the middle edge has no nearer side
        other = {"ATT": "ATC", "ATC": "ATT"}.get(estimand, estimand)
        assert_same(mirrored.stratify(strata=strata, estimand=other).weights, design.weights)


@pytest.mark.parametrize("estimand", ["ATE", "ATT", "ATC"])
def test_few_scores_give_the_weights_of_a_saturated_model(estimand):
    scores = fit("binary", tied(3, 8), "C(level)")
    assert_same(scores.stratify(estimand=estimand).weights, scores.weight(estimand=estimand).weights)


@pytest.mark.parametrize("estimand", ["ATT", "ATC"])
def test_strata_follow_the_focal_arm(estimand):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(20_000)
    rare = rng.random(len(x)) < expit(2 * x - 6)
    data = pd.DataFrame({"x": x, "a": rare == (estimand == "ATT"), "y": rare + 2 * x + rng.standard_normal(len(x))})
    design = fit("binary", data, "x").stratify(estimand=estimand)
    assert np.ptp(design.to_frame().stratum[rare].value_counts()) <= 2
    assert abs(design.effect("y ~ 1").estimate) == pytest.approx(1, abs=0.25)


def test_controls_like_none_of_the_treated_are_left_out():
    data = tied(3, 5).assign(a=lambda d: d.a * (d.level != 2))
    design = gv.from_scores("a ~ level", data, "e").stratify(estimand="ATT")
    share = data.groupby("level").a.transform("mean")
    assert_same(design.weights, (share / (1 - share)).mask(data.a == 1, 1))
    assert f"Left out {(data.level == 2).sum()} rows" in str(design.summary())


@pytest.mark.parametrize("points", [[0.3, 0.5], (0, 0.3, 0.5, 1), np.array([0.3, 0.5])])
def test_cut_points_of_ones_own(sample, points):
    sample["e"] = sample.risk.round(1).clip(0.1, 0.9)
    design = gv.from_scores(f"a ~ {TERMS}", sample, "e").stratify(strata=points)
    stratum = pd.cut(sample.e, [0, 0.3, 0.5, 1], right=False, labels=False) + 1
    np.testing.assert_array_equal(design.to_frame().stratum, stratum)
    means = sample.pivot_table("y", stratum, "a")
    wanted = np.average(means[1] - means[0], weights=stratum.value_counts().sort_index())
    assert design.effect("y ~ 1").estimate == pytest.approx(wanted)
    assert np.isfinite(design.effect("y ~ 1", by="male").summary_frame()["estimate"]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strata": [0.5, 0.2]}, "rising order"),
        ({"strata": []}, "rising order"),
        ({"strata": [20, 50]}, "from 0 to 1"),
        ({"strata": [0.2, np.nan]}, "from 0 to 1"),
        ({"strata": 0.5}, "whole number"),
        ({"strata": [0.5], "cut": "interval"}, "Leave it out"),
    ],
)
def test_bad_cut_points(sample, options, message):
    with pytest.raises(gv.InputError, match=message):
        fit("binary", sample).stratify(**options)
