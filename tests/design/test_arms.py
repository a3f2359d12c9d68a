import numpy as np
import pytest

import gpsvar as gv
from tests.analyses import TERMS, assert_same, fit


@pytest.fixture
def model(sample):
    return fit("binary", sample)


@pytest.mark.parametrize("estimand", ["ATE", "ATT", "ATC", "ATO"])
def test_weights_are_the_formula(sample, estimand):
    e, a = sample.risk, sample.a
    h = {"ATE": 1, "ATT": e, "ATC": 1 - e, "ATO": e * (1 - e)}[estimand]
    scores = gv.from_scores(f"a ~ {TERMS}", sample, "risk", sampling_weights="sw")
    wanted = sample.sw * h * (a / e + (1 - a) / (1 - e))
    design = scores.weight(estimand=estimand)
    assert_same(design.weights, wanted, 1e-12)
    assert design.ess == pytest.approx(wanted.sum() ** 2 / (wanted**2).sum())
    stable, share = scores.weight(estimand=estimand, stabilize=True), np.average(a, weights=sample.sw)
    assert_same(stable.weights, wanted * np.where(a, share, 1 - share), 1e-12)
    assert_same(stable.effect("y").summary_frame().iloc[:, :4], design.effect("y").summary_frame().iloc[:, :4], 1e-10)


def test_cap_and_range_are_counted(model):
    raw = model.weight().weights
    capped = model.weight(cap=0.95)
    assert_same(capped.weights, raw.clip(upper=raw.quantile(0.95)))
    assert "30 rows were capped" in str(capped.summary())
    trimmed, inside = model.weight(score_range=(0.2, 0.6)), model.scores.between(0.2, 0.6)
    assert_same(trimmed.weights, raw * inside)
    assert f"Left out {(~inside).sum()} rows" in str(trimmed.effect("y").summary())
    assert trimmed.to_frame().index.equals(inside.index[inside])


@pytest.mark.parametrize("estimand", ["ATE", "ATT", "ATC", "ATO"])
def test_rebalancing_reaches_the_target_means(sample, estimand):
    design = gv.from_scores(f"a ~ {TERMS}", sample, "risk").weight(estimand=estimand, rebalance=True)
    target = {"ATE": 0 * sample.a + 1, "ATT": sample.a, "ATC": 1 - sample.a, "ATO": sample.risk * (1 - sample.risk)}
    means = design.balance().table.loc["x1", ["mean_treated_after", "mean_control_after"]]
    assert_same(means, np.average(sample.x1, weights=target[estimand]))
    assert design.balance().max_abs < 1e-8


def test_impossible_rebalancing_is_refused_unless_it_comes_close(sample):
    with pytest.raises(gv.InputError, match="No weights give the control arm.*'z'"):
        gv.from_scores("a ~ z", sample.assign(z=sample.x1 + 20 * sample.a), "risk").weight(rebalance=True)
    just_beyond = sample.assign(z=sample.x1.clip(upper=0).mask(sample.a == 1, 0.02))
    design = gv.from_scores("a ~ z", just_beyond, "risk").weight(estimand="ATT", rebalance=True)
    assert "only come close" in str(design.summary())
    assert design.balance().balanced


def test_the_focal_arm_is_never_capped(model, sample):
    raw, capped = (model.weight(estimand="ATT", cap=cap).weights for cap in (None, 0.6))
    assert_same(capped, raw.clip(upper=raw[sample.a == 0].quantile(0.6)).mask(sample.a == 1, 1))


def test_matches_equal_matchits(model, sample, expected_rows):
    weights = model.match(estimand="ATT").weights
    used = (sample.a == 0) & (weights > 0)
    assert_same(weights.mask(used, weights / weights[used].mean()), expected_rows.match_replace, 1e-12)
    greedy = model.match(estimand="ATT", replace=False, caliper=0.2)
    np.testing.assert_array_equal(greedy.weights, expected_rows.match_greedy)
    assert f"{sample.a.sum() - greedy.weights.sum() / 2:.0f} of {sample.a.sum()} units" in str(greedy.summary())


@pytest.mark.parametrize("distance", ["logit", "score"])
def test_ate_matching_equals_imputation_by_brute_force(sample, distance):
    scores = gv.from_scores(f"a ~ {TERMS}", sample, "risk", sampling_weights="sw")
    d = (sample.risk if distance == "score" else np.log(sample.risk / (1 - sample.risk))).to_numpy()
    a, y = sample.a.to_numpy(), sample.y.to_numpy()
    nearest = np.argsort(np.where(a[:, None] == a, np.inf, np.abs(d[:, None] - d)), axis=1)[:, :3]
    design = scores.match(k=3, distance=distance)
    gaps = (2 * a - 1) * (y - y[nearest].mean(axis=1))
    assert design.effect("y ~ 1").estimate == pytest.approx(np.average(gaps, weights=sample.sw))
    pairs = design.matches().sort_values(["unit", "match"])
    np.testing.assert_array_equal(pairs["match"].to_numpy().reshape(-1, 3), np.sort(nearest))


@pytest.mark.parametrize(("cut", "estimand"), [("quantile", "ATE"), ("quantile", "ATT"), ("interval", "ATC")])
def test_strata_average_their_differences(sample, cut, estimand):
    design = gv.from_scores(f"a ~ {TERMS}", sample, "risk").stratify(strata=3, cut=cut, estimand=estimand)
    among = sample.risk[sample.a == 1] if estimand == "ATT" else sample.risk
    low, high = among.quantile([1 / 3, 2 / 3]) if cut == "quantile" else (1 / 3, 2 / 3)
    stratum = 1 * (sample.risk >= low - 1e-12) + (sample.risk > high + 1e-12)
    means = sample.pivot_table("y", stratum, "a")
    sizes = {"ATE": sample.a * 0 + 1, "ATT": sample.a, "ATC": 1 - sample.a}[estimand].groupby(stratum).sum()
    assert design.effect("y ~ 1").estimate == pytest.approx(np.average(means[1] - means[0], weights=sizes))


def test_a_stratum_without_an_arm_is_merged(model, sample):
    design = model.stratify(strata=100)
    frame = design.to_frame()
    assert len(frame) == len(sample)
    assert (frame.groupby("stratum").a.nunique() == 2).all()
    assert f"({100 - frame.stratum.nunique()}) were merged" in str(design.summary())


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("weight", {"estimand": "att"}, "Did you mean 'ATT'"),
        ("weight", {"cap": 10}, "quantile"),
        ("weight", {"stabilize": "no"}, "True or False"),
        ("weight", {"score_range": (0.98, 0.99)}, "leaves no rows.*0.0"),
        ("weight", {"score_range": 0.1}, "a pair"),
        ("match", {"caliper": 1e-9}, "at least"),
        ("match", {"replace": False}, 'estimand="ATT"'),
        ("match", {"estimand": "ATO"}, "weight"),
        ("match", {"k": 1.5}, "whole number"),
        ("stratify", {"cut": "quantiles"}, "Did you mean 'quantile'"),
    ],
)
def test_bad_options(model, method, options, message):
    with pytest.raises(gv.InputError, match=message):
        getattr(model, method)(**options)


def test_the_caliper_that_the_error_offers_works(model):
    with pytest.raises(gv.InputError) as error:
        model.match(caliper=1e-9)
    assert model.match(caliper=float(str(error.value).split()[-1].rstrip("."))).weights.sum() >= 2
