import subprocess
import sys
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from gpsvar.design.matching.nearest_gps import Gps, Setting, dose_pairs, match_doses
from gpsvar.numerics.dose_distribution import DoseDistribution

SETTINGS = [
    Setting(0.5, 1),
    Setting(0.5, 0.5),
    Setting(0.5, 0),
    Setting(0.5, 1, variance_weight=0.5),
    Setting(0.5, 0.5, variance_weight=0.3),
    Setting(0.5, 0.5, variance_caliper=0.2),
    Setting(0.5, 0, variance_caliper=0.2),
]


def simulate(seed, n, *, heaped=False, discrete_mean=False, discrete_sd=False):
    """Doses within a few standard deviations of every mean, where brute force loses no digits."""
    rng = np.random.default_rng(seed)
    mean = rng.integers(3, size=n) / 2 if discrete_mean else rng.uniform(0, 1, n)
    sd = np.sqrt(1.0 + rng.integers(3, size=n)) if discrete_sd else rng.uniform(1, 2, n)
    dose = mean + rng.uniform(-2, 2, n)
    return np.round(2 * dose) / 2 if heaped else dose, mean, sd


def match(dose, mean, sd, setting, weights=None, cells=None):
    weights = np.ones(len(dose)) if weights is None else weights
    return match_doses(dose, Gps.of(DoseDistribution(mean, sd)), weights, (dose.min(), dose.max()), [setting], cells)[0]


def brute_force(dose, mean, sd, setting, cells=None):
    """The levels, and the share of each target that goes to each row at each of them."""
    delta, gps_weight, alpha = setting.dose_caliper, setting.gps_weight, setting.variance_weight
    levels = dose.min() + (2 * np.arange(int(np.ptp(dose) / (2 * delta) + 0.5)) + 1) * delta
    gps = stats.norm.pdf(dose, mean, sd)
    variance_gap = np.abs(sd[:, None] ** 2 - sd**2) / (np.ptp(sd**2) or 1)
    shares = np.zeros((len(levels), len(dose), len(dose)))
    for share, level in zip(shares, levels, strict=True):
        gps_gap = np.abs(stats.norm.pdf(level, mean, sd)[:, None] - gps) / (np.ptp(gps) or np.inf)
        gap = np.abs(dose - level)
        distance = (1 - alpha) * (gps_weight * gps_gap + (1 - gps_weight) * gap / np.ptp(dose))
        distance += alpha * variance_gap
        allowed = (gap <= delta + 1e-13) & (variance_gap < setting.variance_caliper - 1e-13)
        if cells is not None:
            allowed &= cells[:, None] == cells
        distance[~allowed] = np.inf
        nearest = allowed & (distance <= distance.min(axis=1, keepdims=True) + 1e-13)
        share[:] = nearest / np.maximum(nearest.sum(axis=1, keepdims=True), 1)
    return levels, shares


@pytest.mark.slow
@settings(max_examples=300)
@given(
    seed=st.integers(0, 2**32),
    n=st.integers(1, 70),
    n_cells=st.sampled_from([0, 0, 2, 9]),
    ties=st.fixed_dictionaries(dict.fromkeys(["heaped", "discrete_mean", "discrete_sd"], st.booleans())),
    setting=st.builds(
        Setting,
        st.sampled_from([0.125, 0.25, 0.5, 0.75, 2]),
        st.sampled_from([0, 0.2, 0.5, 1]),
        st.sampled_from([0, 0, 0.3, 0.5, 1]),
        st.sampled_from([np.inf, np.inf, 0.05, 0.5, 1]),
    ),
)
def test_equals_brute_force(seed, n, n_cells, ties, setting):
    dose, mean, sd = simulate(seed, n, **ties)
    cells = (
        np.unique(np.random.default_rng(seed).integers(n_cells, size=n), return_inverse=True)[1] if n_cells else None
    )
    levels, shares = brute_force(dose, mean, sd, setting, cells)
    for weights in np.ones(n), np.random.default_rng(seed).uniform(0.1, 3, n):
        found = match(dose, mean, sd, setting, weights, cells)
        assert_allclose(found.levels, levels, atol=1e-14)
        assert_allclose(found.uses.toarray(), weights @ shares, rtol=1e-11)
        assert_array_equal(found.unmatched, (shares.sum(axis=2) == 0).sum(axis=1))
    problem = dose, Gps.of(DoseDistribution(mean, sd)), (dose.min(), dose.max()), setting, cells
    level, target, row, share = dose_pairs(*problem)
    assert found.pairs == len(share)
    assert_array_equal([found.levels.searchsorted(level), target, row], shares.nonzero())
    assert_allclose(share, shares[shares > 0], rtol=1e-14)


@pytest.mark.parametrize("gps_weight", [0.5, 1])
def test_counts_equal_causalgps(sample, expected, expected_rows, gps_weight):
    fit = expected["exponential"]
    terms = sample.assign(
        **{"(Intercept)": 1, "log(x3)": np.log(sample["x3"])},
        **{f"region{name}": sample["region"] == name for name in ("north", "west")},
    )
    mean, log_g = (sum(terms[k] * v for k, v in fit[part].items()).to_numpy() for part in ("beta", "theta"))
    found = match(sample["dose"].to_numpy(), mean, fit["sigma"] * np.exp(log_g), Setting(0.5, gps_weight))
    assert_array_equal(found.uses.sum(axis=0), expected_rows[f"gps_match_{gps_weight}"])


@pytest.mark.parametrize("gps_weight", [0.5, 1])
@pytest.mark.parametrize("variance_caliper", [np.inf, 0.5])
def test_tiny_densities_are_told_apart_as_in_exact_arithmetic(gps_weight, variance_caliper):
    """At a top-coded dose the densities are far below the rounding error of the distance's other terms."""
    dose, mean, sd = simulate(0, 60)
    sd = 1 + sd / 100
    dose[:15], dose[-1], mean[-5:] = 11.8, -2, 9
    gaps = [
        [abs(Fraction(target) - Fraction(gps)) for gps in stats.norm.pdf(11.8, mean[:15], sd[:15])]
        for target in stats.norm.pdf(11.5, mean, sd)
    ]
    allowed = np.abs(sd[:, None] ** 2 - sd[:15] ** 2) < variance_caliper * np.ptp(sd**2)
    wanted = np.bincount(np.where(allowed, gaps, np.inf).argmin(axis=1), minlength=60)
    found = match(dose, mean, sd, Setting(0.5, gps_weight, variance_caliper=variance_caliper))
    assert_array_equal(found.uses.toarray()[-1], wanted)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize(("factor", "shift"), [(1e6, 0), (0.1, 0), (1e-7, 0), (0.3, 70.1)])
@pytest.mark.parametrize("caliper", [0.5, 0.75, 1])
def test_units_of_a_heaped_dose_do_not_matter(setting, factor, shift, caliper):
    dose, mean, sd = simulate(1, 300, heaped=True, discrete_mean=True, discrete_sd=True)
    assert np.ptp(dose) == 5  # so that δ = 1 gives exactly 2.5 + ½ levels
    plain = match(dose, mean, sd, replace(setting, dose_caliper=caliper))
    setting = replace(setting, dose_caliper=caliper * factor)
    moved = match(dose * factor + shift, mean * factor + shift, sd * factor, setting)
    assert_allclose(moved.uses.toarray(), plain.uses.toarray(), rtol=1e-12)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("constant_sd", [False, True])
def test_row_order_and_last_digits_do_not_matter(setting, constant_sd):
    dose, mean, sd = simulate(2, 400, heaped=True, discrete_mean=True, discrete_sd=True)
    sd = np.full(400, 1.3) if constant_sd else sd
    rng = np.random.default_rng(0)
    order, noise = rng.permutation(400), 1 + 2e-16 * rng.integers(-3, 4, (3, 400))
    shuffled = match(*(np.array([dose, mean, sd]) * noise)[:, order], setting)
    assert_allclose(shuffled.uses.toarray(), match(dose, mean, sd, setting).uses.toarray()[:, order])


@pytest.mark.parametrize("setting", SETTINGS)
def test_many_rows_equal_brute_force(setting):
    dose, mean, sd = simulate(5, 700)
    assert_allclose(match(dose, mean, sd, setting).uses.toarray(), brute_force(dose, mean, sd, setting)[1].sum(1))


@pytest.mark.parametrize("setting", SETTINGS)
def test_copies_of_each_row_share_its_uses(setting):
    """With 2,000 identical candidates, a search that listed every tie would not finish."""
    rows = simulate(3, 40, heaped=True)
    copies = match(*np.tile(rows, 2000), setting)
    assert_allclose(copies.uses.toarray(), np.tile(match(*rows, setting).uses.toarray(), 2000))


def test_a_grid_equals_its_settings_one_by_one():
    dose, mean, sd = simulate(4, 200)
    weights = np.linspace(1, 2, 200)
    grid = match_doses(dose, Gps.of(DoseDistribution(mean, sd)), weights, (dose.min(), dose.max()), SETTINGS)
    for found, setting in zip(grid, SETTINGS, strict=True):
        assert_array_equal(found.uses.toarray(), match(dose, mean, sd, setting, weights).uses.toarray())


def test_levels_follow_the_span_and_empty_ones_are_counted():
    dose, same = np.array([2.4, 2.6, 4.5]), np.ones(3)
    found = match_doses(dose, Gps.of(DoseDistribution(dose, same)), same, (1, 5), [Setting(0.5, 1)])[0]  # one GPS
    assert_array_equal(found.levels, [1.5, 2.5, 3.5, 4.5])
    assert_array_equal(found.unmatched, [3, 0, 3, 0])
    assert_array_equal(found.uses.toarray(), [[0, 0, 0], [1.5, 1.5, 0], [0, 0, 0], [0, 0, 3]])


@pytest.mark.slow
def test_standard_matching_does_not_import_numba():
    code = (
        "import sys, numpy as np; x = np.arange(1.0, 9);"
        "from gpsvar.design.matching.nearest_gps import Gps, Setting, match_doses;"
        "from gpsvar.numerics.dose_distribution import DoseDistribution; "
        "match_doses(x, Gps.of(DoseDistribution(x[::-1], x)), x, (1, 8), [Setting(1, 0.5)]);"
        "sys.exit('numba' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
