"""Rows that share a dose and more are refused, and a dose that was merely rounded is not."""

import numpy as np
import pandas as pd
import pytest

import gpsvar as gv


def design(data, **options):
    return gv.GPSModel.from_formula("dose ~ x", data, variance="~ 1", **options).fit().weight(rebalance=False)


def counties(count, size, shared=0.4):
    rng = np.random.default_rng(0)
    county = rng.integers(count, size=count * size)
    x, dose, cause = rng.standard_normal((3, count))[:, county]
    y = x + shared * cause + rng.standard_normal(len(county))
    rows = np.arange(len(county))
    return pd.DataFrame({"county": county, "x": x, "dose": x + dose, "y": y, "sex": rows % 2, "pair": rows // 2})


@pytest.mark.parametrize("data", [counties(20, 200), counties(200, 20), counties(1000, 3, 1)])
def test_every_question_is_refused_until_the_clusters_are_named(data):
    for options in ({}, {"cluster": "pair"}):
        rows = design(data, **options)
        for ask in (rows.trend, rows.dose_response, lambda y, rows=rows: rows.policy(y, shift=1)):
            with pytest.raises(gv.InputError, match=r"share a value of 'dose'.*cluster="):
                ask("y")
    assert design(data, cluster="county").trend("y ~ x").pvalue > 0.01


def test_subgroups_and_risks_are_refused_too():
    data = counties(100, 100).eval("ill = y > 1")
    with pytest.raises(gv.InputError, match="cluster="):
        design(data).trend("ill", by="sex")


def test_rows_that_share_only_the_dose_pass():
    assert design(counties(200, 20, shared=0)).trend("y ~ x").pvalue > 0.01


@pytest.mark.parametrize("scale", [np.positive, np.exp])
@pytest.mark.parametrize("unit", [2, 0.25, 0.01])
def test_a_rounded_dose_passes_whatever_its_curve(unit, scale):
    x, spread, noise = np.random.default_rng(1).standard_normal((3, 20_000))
    dose = unit * np.round((x + 2 * spread) / unit)
    data = pd.DataFrame({"x": x, "dose": scale(dose), "y": 3 * (dose > 0) + np.sin(dose) + x + noise})
    assert design(data).trend("y ~ 1").estimate > 0


@pytest.mark.parametrize("decimals", [2, 9])
def test_the_copies_in_a_bootstrap_sample_pass(decimals):
    x, spread, noise = np.random.default_rng(2).standard_normal((3, 3000))
    data = pd.DataFrame({"x": x, "dose": (x + spread).round(decimals), "y": x + noise})
    for seed in range(5):
        assert design(data.sample(frac=1, replace=True, random_state=seed)).trend("y ~ x").pvalue > 0.001


@pytest.mark.parametrize(
    "values",
    [
        [2.5, 6.2, 8.7, 11.2, 13.7, 17.5, 22.5, 27.5, 35, 45, 55, 67.5, 87.5, 125, 200],
        [0, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10_000, 20_000],
    ],
)
def test_brackets_and_ladders_pass_though_the_curve_jumps(values):
    x, spread, noise = np.random.default_rng(3).standard_normal((3, 10_000))
    step = np.clip(np.round(7 + x + 3 * spread), 0, 14).astype(int)
    data = pd.DataFrame({"x": x, "dose": np.take(values, step), "y": 1.0 * (step > 5) + (step > 9) + x + noise})
    assert design(data).trend("y ~ 1").estimate > 0


def test_values_with_no_event_are_no_sign_of_clusters():
    rng = np.random.default_rng(7)
    x, sizes = rng.standard_normal(30_000), rng.lognormal(sigma=1.5, size=300)
    county = rng.choice(300, len(x), p=sizes / sizes.sum())
    data = pd.DataFrame({"x": x, "dose": rng.standard_normal(300)[county], "y": rng.random(len(x)) < 0.015})
    assert design(data).trend("y ~ 1").pvalue > 0.001


def test_clustering_that_is_sure_but_slight_passes():
    """Among so many counties, a variance that is a sixth too large is significant."""
    assert design(counties(10_000, 3, shared=0.27)).trend("y ~ x").pvalue > 0.001


def test_years_of_school_pass_though_each_degree_is_a_jump():
    for rng in map(np.random.default_rng, range(4)):
        x, spread, noise = rng.standard_normal((3, 5000))
        years = np.round(13 + x + 3 * spread).clip(6, 20)
        degrees = np.digitize(years, [12, 16, 18])
        data = pd.DataFrame({"x": x, "dose": years, "y": x + 0.1 * years + 0.6 * degrees + noise})
        assert design(data).trend("y ~ x").estimate > 0.1


def test_two_jumps_on_a_long_grid_pass():
    """At the level for irregular doses, one such sample in twelve would be refused."""
    for rng in map(np.random.default_rng, range(30)):
        x, dose = rng.standard_normal(3000), rng.uniform(0, 32, 3000).round()
        y = x + 0.5 * np.digitize(dose, [10, 21]) + rng.standard_normal(3000)
        assert design(pd.DataFrame({"x": x, "dose": dose, "y": y})).trend("y ~ x").estimate > 0
