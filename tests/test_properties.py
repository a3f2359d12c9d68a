"""What must hold for any data."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit

import gpsvar as gv
from tests.analyses import fit, numbers

TERMS = "x + z + g"
DESIGNS = {
    "binary": [
        ("weight", {}),
        ("weight", {"estimand": "ATO", "rebalance": True}),
        ("weight", {"estimand": "ATT", "cap": 0.9}),
        ("match", {"k": 2, "caliper": 1}),
        ("match", {"estimand": "ATT", "replace": False}),
        ("stratify", {"strata": 5}),
        ("stratify", {"estimand": "ATC", "cut": "interval"}),
    ],
    "dose": [
        ("weight", {}),
        ("weight", {"density": "normal", "cap": 0.95, "rebalance": False}),
        ("match", {}),
        ("match", {"method": "variance_metric", "gps_weight": 0.5, "variance_weight": 0.3}),
        ("match", {"method": "variance_caliper", "gps_weight": 1, "variance_caliper": 0.5}),
    ],
}
OUTCOMES = [("y", {}), ("y ~ 1", {}), ("y ~ x + g", {}), ("event", {}), ("count", {"person_time": "time"})]
OPTIONS = [{}, {"sampling_weights": "sw"}, {"cluster": "site"}]

plans = st.one_of(
    st.tuples(st.just(kind), st.sampled_from(designs), st.sampled_from(OUTCOMES), st.sampled_from(OPTIONS))
    for kind, designs in DESIGNS.items()
)


@st.composite
def frames(draw):
    """Ordinary data, at times with heavy ties in the covariates and the dose."""
    rng, n, digits = (
        np.random.default_rng(draw(st.integers(0, 10**6))),
        draw(st.integers(200, 400)),
        draw(st.sampled_from([0, 8])),
    )
    x, z, g = rng.normal(size=n).round(digits), rng.integers(1, 4, n), rng.choice(["p", "q", "r"], n)
    dose = (0.5 * x + (g == "q") + np.exp(0.2 * x) * rng.normal(size=n)).round(digits + 1)
    a = rng.random(n) < expit(0.5 * x - 0.2 * z)
    signal = 0.3 * (a + dose + x)
    outcomes = {"y": rng.normal(signal), "event": rng.random(n) < expit(signal), "count": rng.poisson(np.exp(signal))}
    rest = {"time": rng.uniform(1, 3, n), "sw": rng.uniform(1, 3, n), "site": rng.integers(30, size=n)}
    return pd.DataFrame({"x": x, "z": z, "g": g, "dose": dose, "a": a, **outcomes, **rest})


def run(plan, data, terms=TERMS, **more):
    kind, (method, settings), (outcome, how), options = plan
    design = getattr(fit(kind, data, terms, **options, **more), method)(**settings)
    return design, (design.effect if kind == "binary" else design.dose_response)(outcome, **how)


def assert_alike(plan, data, changed, unit=1):
    """Round doses are round in their own unit, so the second curve is read at the first's."""
    design, result = run(plan, data)
    kind, how, (outcome, asked), options = plan
    if kind == "dose" and unit != 1:
        plan = kind, how, (outcome, asked | {"doses": result.doses * unit}), options
    other_design, other = run(plan, changed)
    np.testing.assert_allclose(numbers(other), numbers(result), rtol=1e-5, atol=1e-7)
    assert other_design.balance().max_abs == pytest.approx(design.balance().max_abs, abs=1e-6)


@given(plans, frames())
def test_row_order(plan, data):
    assert_alike(plan, data, data.sample(frac=1, random_state=0))


@given(plans, frames(), st.sampled_from([1e-6, 7, 1e8]))
def test_units(plan, data, factor):
    assert_alike(plan, data, data.assign(x=data.x * factor, z=data.z / factor, dose=data.dose * factor), factor)


def bent(data):
    """With terms for the search to find."""
    bend = 2 * data.x.clip(0.3) + (data.x > -0.5) * (data.z - 2)
    return data.assign(y=data.y + bend, count=data["count"] + (data.x.abs() > 1))


@given(plans, frames(), st.sampled_from([-1, 1e-3, -40]), st.sampled_from([0, 7, -2000]))
@settings(max_examples=25)
def test_origin_sign_and_unit_of_covariates(plan, data, factor, origin):
    data = bent(data)
    assert_alike(plan, data, data.assign(x=factor * (data.x + origin), z=origin - data.z))


@pytest.mark.slow
@given(plans, frames(), st.permutations(["x", "z", "g"]))
@settings(max_examples=25)
def test_order_of_terms(plan, data, terms):
    kind, design, (outcome, how), options = plan
    other = kind, design, (outcome.replace("x + g", "g + x"), how), options
    first, second = run(plan, bent(data))[1], run(other, bent(data), " + ".join(terms))[1]
    np.testing.assert_allclose(numbers(second), numbers(first), rtol=1e-5, atol=1e-7)


@pytest.mark.slow
@given(plans, frames())
def test_names_of_levels(plan, data):
    assert_alike(plan, data, data.assign(g=data.g.map({"p": "zed", "q": "em", "r": "ay"}), site=-data.site))


@pytest.mark.slow
@given(plans, frames(), st.sampled_from([1e-6, 3, 1e7]))
def test_scale_of_the_sampling_weights(plan, data, factor):
    assert_alike((*plan[:3], {"sampling_weights": "sw"}), data, data.assign(sw=data.sw * factor))


@given(st.sampled_from(DESIGNS["binary"]), st.sampled_from(OUTCOMES), st.sampled_from(OPTIONS), frames())
def test_swapping_the_arms_flips_the_effect(design, outcome, options, data):
    method, settings = design
    mirrored = {key: {"ATT": "ATC", "ATC": "ATT"}.get(value, value) for key, value in settings.items()}
    effect = run(("binary", design, outcome, options), data)[1]
    swapped = run(("binary", (method, mirrored), outcome, options), data, treated=False)[1]
    assert (swapped.estimate, swapped.std_err) == pytest.approx((-effect.estimate, effect.std_err), rel=1e-5, abs=1e-8)


@st.composite
def small_frames(draw):
    n = draw(st.integers(1, 30))

    def column(*values):
        pool = (
            draw(st.lists(st.sampled_from(values), min_size=1, max_size=8)) if draw(st.integers(0, 3)) == 3 else values
        )
        return np.random.default_rng(draw(st.integers(0, 99))).choice(np.array(pool, dtype=object), n)

    reals = (0, 1, -1, 0.1, 2, 3, 0.5, 7, -2.5)
    columns = {
        name: column(*reals, *draw(st.sampled_from([(), (), (1e6,), (None,)]))) for name in ("x", "z", "dose", "y")
    }
    columns |= {"g": column("p", "q"), "a": column(0, 1), "event": column(0, 1), "count": column(0, 0, 1, 2, 50)}
    return pd.DataFrame(
        columns | {"time": column(1, 2, 0.01), "sw": column(1, 2, 1, 50, 0), "site": column(1, 2, 3, 4, 5)}
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::gpsvar.GpsvarWarning")
@given(plans, small_frames())
@settings(max_examples=400)
def test_any_small_frame_gives_finite_results_or_our_error(plan, data):
    try:
        design, result = run(plan, data)
    except gv.InputError:
        return
    assert np.isfinite(design.weights).all()
    assert np.isfinite(design.balance().table[["before", "after"]]).all(axis=None)
    frame = result.summary_frame().drop(columns="pvalue", errors="ignore")
    if "ratio" in frame.index and "throughout the" in " ".join(result.summary().notes):
        # An arm has no events, or nothing else. Its ratios may be 0 or infinite, but they still have limits.
        ratios, frame = frame.iloc[3:], frame.iloc[:3]
        assert ((ratios.ci_lower >= 0) & (ratios.ci_lower <= ratios.ci_upper)).all()
        assert not ((ratios.estimate < ratios.ci_lower) | (ratios.estimate > ratios.ci_upper)).any()
    assert np.isfinite(frame).all(axis=None)
    assert "nan" not in f"{result.summary()} {design.summary()}".split()
