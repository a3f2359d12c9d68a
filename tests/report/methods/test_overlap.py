"""Paragraphs, summaries and refusals say what poor overlap has done."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import gpsvar as gv
from gpsvar.numerics.moments import effective_sample_size


def table(strength):
    rng = np.random.default_rng(0)
    x, noise, spread = rng.normal(size=(3, 600))
    a = 1 * (rng.random(600) < expit(strength * x))
    data = pd.DataFrame({"x": x, "a": a, "dose": strength * x + spread, "y": x + noise, "g": np.arange(600) % 2})
    return data.assign(arm=a * (1 + (spread > 0)), t=np.exp(noise), d=x > -1)


def design(treatment, data):
    model = {"a": gv.PropensityModel, "arm": gv.MultinomialModel, "dose": gv.GPSModel}[treatment]
    return model.from_formula(f"{treatment} ~ x", data).fit().weight()


RESULTS = {
    "effect": lambda data: design("a", data).effect("y"),
    "no model": lambda data: design("a", data).effect("y ~ 1"),
    "subgroups": lambda data: design("arm", data).effect("y ~ x", by="g"),
    "survival": lambda data: design("a", data).survival("Surv(t, d) ~ x", times=[1]),
    "curve": lambda data: design("dose", data).dose_response("y ~ x", doses=data.dose.quantile([0.2, 0.8])),
    "policy": lambda data: design("dose", data).policy("y ~ x", at_most=data.dose.quantile(0.6)),
    "pool": lambda data: gv.pool([design("a", data[k:]).effect("y ~ x") for k in (0, 30)]),
}


@pytest.mark.parametrize("name", RESULTS)
def test_methods_own_up_to_poor_overlap(name):
    poor, good = (RESULTS[name](table(strength)).methods() for strength in (3, 0.1))
    assert "Overlap was poor" in poor and "Overlap was poor" not in good
    assert "Consider" not in poor and ("extrapolation" in poor) == (name != "no model")


def test_a_summary_says_why_its_effective_sizes_are_not_the_designs():
    data = table(3)
    data.loc[data.x.idxmin(), "a"] = 1
    weighted = design("a", data)
    size = effective_sample_size(weighted.weights[data.a == 1].to_numpy())
    text = " ".join(str(weighted.effect("y").summary()).split())
    assert f"Design's own sizes: {size:.0f} treated" in text and "weights are bounded" in text
    assert "own sizes" not in str(weighted.effect("y ~ 1").summary())


@pytest.mark.filterwarnings("ignore::gpsvar.GpsvarWarning")
@pytest.mark.parametrize(("term", "remedy"), [("pills", r"\)\. Drop those rows"), ("C(pills)", "Merge rare levels")])
def test_only_a_factor_is_to_have_its_levels_merged(term, remedy):
    data = table(0).assign(pills=lambda d: d.a * (d.index % 10).where(d.index % 10 < 3, 0))
    with pytest.raises(gv.InputError, match=remedy):
        gv.PropensityModel.from_formula(f"a ~ x + {term}", data).fit().weight()


@pytest.mark.filterwarnings("ignore:The outcome .partly. is missing")
def test_a_matched_design_says_so_too():
    data = table(0.5).assign(partly=lambda rows: rows.y.mask(rows.index % 4 == 0))
    matched = gv.PropensityModel.from_formula("a ~ x", data).fit().match(estimand="ATT")
    text = " ".join(str(matched.effect("partly ~ x").summary()).split())
    assert f"Design's own sizes: {data.a.sum()} treated" in text
    assert "For the estimate, rows with no outcome drop out" in text
    assert "own sizes" not in str(matched.effect("y ~ x").summary())
