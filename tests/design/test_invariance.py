"""The GPS, weights and matches do not depend on how the covariates are written down."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import gpsvar as gv

MAIN = ["x", "skewed", "flat", "flag", "g"]
EXTRAS = [[], ["I(skewed**2)"], ["x:flat"], ["x:g", "x:flag"]]
changes = st.tuples(st.sampled_from([0, 7, -100]), st.sampled_from([1, -1, 0.1, -300]))


def simulate(seed, n=500):
    rng = np.random.default_rng(seed)
    x, skewed, flat = rng.normal(size=n), rng.lognormal(0, 0.6, n), rng.uniform(1, 10, n)
    flag, g = rng.integers(2, size=n), rng.choice(list("pqr"), n)
    sd = np.sqrt(skewed * flat) * np.exp(0.08 * x * (flat - 5) + 0.4 * (g == "q"))
    dose = 0.5 * x + 0.3 * skewed + flag + sd * rng.normal(size=n)
    return pd.DataFrame({"x": x, "skewed": skewed, "flat": flat, "flag": flag, "g": g, "dose": dose, "a": dose > 1})


def numbers(data, terms):
    gps = gv.GPSModel.from_formula(f"dose ~ {' + '.join(terms)}", data).fit()
    assert not gps.theta.empty
    assert_allclose(gps.predict(data, which="sd"), gps.fitted_sd)
    scores = gv.PropensityModel.from_formula(f"a ~ {' + '.join(terms)}", data).fit()
    designs = gps.weight(), gps.match(), scores.weight(), scores.match(), scores.stratify()
    return [gps.gps, *(design.weights for design in designs)]


@pytest.mark.slow
@given(st.integers(0, 10**6), st.sampled_from(EXTRAS), st.lists(changes, min_size=4, max_size=4), st.data())
def test_order_origin_sign_and_unit_change_nothing(seed, extras, moves, draws):
    data, terms = simulate(seed), MAIN + extras
    moved = {name: unit * (data[name] + origin) for name, (origin, unit) in zip(MAIN[:4], moves, strict=True)}
    assert_allclose(numbers(data.assign(**moved), draws.draw(st.permutations(terms))), numbers(data, terms), rtol=1e-5)
