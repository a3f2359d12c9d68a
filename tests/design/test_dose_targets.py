"""Designs for a dose with a heap or a range, and the verdict on their balance."""

import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import gpsvar as gv
from gpsvar.data.errors import InputError


def cohort(dose, n=3000, seed=0):
    rng = np.random.default_rng(seed)
    x, z, e = rng.standard_normal((3, n))
    t = dose(x, e, rng)
    return pd.DataFrame({"x": x, "z": z, "t": t, "y": t + 2 * x + rng.standard_normal(n)})


def fit(data, **options):
    return gv.GPSModel.from_formula("t ~ x + z", data, **options).fit()


def text(report):
    return " ".join(report.summary().as_text().split())


def normal(x, e, _):
    return 0.6 * x + e


def heaped(x, e, rng):
    return np.exp(1 + 0.2 * x + 0.5 * e) * (rng.random(len(x)) < special.expit(x))


@pytest.mark.parametrize("limits", [None, (0, 3), (0.1, None)])
@pytest.mark.parametrize("make", ["kernel", "normal", "match"])
def test_a_heap_and_the_rest_each_stand_for_the_population(make, limits):
    data = cohort(heaped, 20_000)
    model = fit(data, transform="log")
    if make == "match":
        design = model.match(dose_range=limits, dose_caliper=0.2)
    else:
        design = model.weight(density=make, rebalance=False, dose_range=limits)
    low, high = limits or (0, None)
    kept = data[data.t.between(low, high or np.inf)]
    for rows in (kept[kept.t == 0], kept[kept.t.between(1, 2)], kept[kept.t.between(2, 3)]):
        if len(rows):
            assert np.average(rows.x, weights=design.weights[rows.index]) == pytest.approx(kept.x.mean(), abs=0.1)


def test_rebalancing_balances_the_heap_itself():
    data = cohort(heaped)
    weights = fit(data).weight().weights * (data.t == 0)
    assert np.average(data.x, weights=weights) == pytest.approx(data.x.mean(), abs=0.005)


def test_a_heap_is_matched_within_itself_on_its_chance():
    data = cohort(heaped, 300)
    model = fit(data)
    pairs, chance = model.match(dose_caliper=1).matches(), model.density(0).to_numpy()
    assert ((data.t[pairs["match"]].to_numpy() == 0) == (pairs.level == 0)).all()
    heap = np.flatnonzero(data.t == 0)
    assert pairs["match"][pairs.level == 0].tolist() == heap[np.abs(chance[:, None] - chance[heap]).argmin(1)].tolist()


def test_matching_in_a_range_divides_the_gps_by_the_chance_of_it():
    data = cohort(lambda x, e, _: np.exp(0.6 * x + e), 300)
    model = fit(data, transform="log")
    kept, law = data.t.between(0.5, 3), stats.lognorm(model.fitted_sd, scale=np.exp(model.fittedvalues))
    low = (data.t[kept].min() + data.t[data.t < 0.5].max()) / 2
    high = (data.t[kept].max() + data.t[data.t > 3].min()) / 2
    chance = law.cdf(high) - law.cdf(low)
    for level, pairs in model.match(dose_range=(0.5, 3), dose_caliper=0.25).matches().groupby("level"):
        near = np.flatnonzero(kept & (abs(data.t - level) <= 0.25))
        gaps = np.abs((law.pdf(level) / chance)[kept, None] - (law.pdf(data.t) / chance)[near])
        assert pairs["match"].tolist() == near[gaps.argmin(axis=1)].tolist()


@pytest.mark.parametrize("make", ["weight", "match"])
def test_common_support_keeps_those_within_reach_of_both_ends(make):
    data = cohort(lambda x, e, _: 2 * x + e)
    model = fit(data)
    design = getattr(model, make)(dose_range=(-1.5, 1.5), common_support=True)
    in_range = data.t.between(-1.5, 1.5)
    able = in_range & (model.fittedvalues.abs() + 1.5 <= 3 * model.fitted_sd)
    assert_allclose(design._weighting.sample.rows, np.flatnonzero(able))
    assert f"left out {np.sum(in_range & ~able)} who could not" in text(design)
    assert not design.dose_response("y ~ x").summary_frame()["unreachable"].any()


def test_subgroups_have_the_common_support_of_the_whole():
    data = cohort(lambda x, e, _: 2 * x + e).assign(high=lambda d: d.t > 0.5)
    design = fit(data).weight(dose_range=(-1.5, 1.5), common_support=True)
    assert design.balance(by="high").counts["rows"].sum() == len(design.to_frame())


def test_common_support_needs_a_range_that_some_can_span():
    model = fit(cohort(lambda x, e, _: 2 * x + e, 500))
    with pytest.raises(InputError, match="Pass dose_range="):
        model.weight(common_support=True)
    with pytest.raises(InputError, match="Narrow the dose_range"):
        model.match(dose_range=(-4, 4), common_support=True)


@pytest.mark.parametrize(
    "dose",
    [
        lambda x, e, _: np.exp(0.8 * x) * e,
        lambda x, e, _: (1 + 2 * (x > 1)) * e,
        lambda x, e, _: (0.3 + abs(x)) * e,
        lambda x, e, _: 0.5 * x**2 + e,
        lambda x, e, rng: np.exp(e) * (rng.random(len(x)) < special.expit(1 - x**2)),
    ],
)
def test_a_dose_that_is_confounded_and_yet_uncorrelated_is_not_balanced(dose):
    data = cohort(dose)
    design = fit(data, variance="~ 1").weight()
    for report in (design.balance(), gv.balance("t ~ x + z", data, weights=design.weights)):
        assert report.max_abs < 0.02
        assert (report.balanced, report.verdict) == (False, "not balanced")
    assert "not balanced" in text(design)
    assert design.balance(threshold=5).balanced


@pytest.mark.parametrize("n", [60, 400, 10_000])
def test_a_right_model_is_not_called_imbalanced(n):
    for seed in range(4):
        assert fit(cohort(normal, n, seed)).weight().balance().verdict != "not balanced"
        assert fit(cohort(heaped, n, seed), transform="log").weight().balance().verdict != "not balanced"


def test_balance_takes_evidence():
    few, many = (fit(cohort(normal, n)).weight().balance() for n in (60, 30_000))
    assert (few.balanced, few.verdict, many.balanced, many.verdict) == (False, "cannot tell", True, "balanced")
    assert gv.pool([few, few]).verdict == "cannot tell"


def test_chance_allows_for_clusters():
    site = np.arange(3000) % 20
    for seed in range(5):
        rng = np.random.default_rng(seed)
        x, z, shared = rng.standard_normal((3, 20))[:, site]
        data = pd.DataFrame({"x": x, "z": z, "t": shared + 0.5 * rng.standard_normal(3000), "site": site})
        assert fit(data, cluster="site").weight().balance().verdict == "cannot tell"


def test_a_rate_is_checked_under_its_person_time():
    data = cohort(normal).assign(events=np.arange(3000) % 3)
    data = data.assign(related=np.exp(np.tanh(data.x * data.t)), unrelated=1 + np.arange(3000) % 2)
    design = fit(data).weight()
    related, unrelated = (text(design.dose_response("events ~ 1", person_time=t)) for t in ("related", "unrelated"))
    covariance = np.cov(data.x, data.t, aweights=design.weights * data.related)
    worst = covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1])
    assert (
        f"related, the design is not balanced: 1 of 2 covariates exceed 0.1, the worst being x at {worst:.3f}"
        in related
    )
    assert "Weighted by" not in unrelated


def test_the_note_on_a_cap_has_the_largest_weight_after_rebalancing():
    design = fit(cohort(normal)).weight(cap=0.9)
    (largest,) = re.findall(r"After rebalancing, the largest is ([\d.]+)\.", text(design))
    assert float(largest) == pytest.approx(design.weights.max(), rel=0.005)
