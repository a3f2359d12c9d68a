"""Simulated cohorts, and what a user can read of the search."""

import re

import numpy as np
import pandas as pd
from scipy.special import expit

import gpsvar as gv


def cohort(n=1000, seed=0):
    """Two confounders, and the treatments `a` and `dose`, which raise `y` and `along` by 1."""
    rng = np.random.default_rng(seed)
    x, z, noise, spread = rng.normal(size=(4, n))
    a, dose = 1 * (rng.random(n) < expit(0.6 * x + 0.4 * z)), 10 + x + 2 * spread
    outcomes = {"y": a + x + z + noise, "along": dose + x + z + noise}
    return pd.DataFrame({"x": x, "z": z, "a": a, "dose": dose, "noise": noise, **outcomes}), rng


def trial(n, p, seed=0):
    """Normal covariates x0, x1, ..., and arms that take turns."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(n, p))).add_prefix("x")
    return data.join(pd.DataFrame({"a": np.arange(n) % 2, "noise": rng.normal(size=n)})), rng


def even(data, **options):
    """Equal weights, which leave all adjustment for the columns x... to the outcome model."""
    terms = " + ".join(data.filter(regex="^x"))
    return gv.from_scores(f"a ~ {terms}", data, np.full(len(data), 0.5), **options).weight()


def added(result):
    """How many terms the search added."""
    return int(re.search(r"search added ([\d,]+) term", said(result.outcome_model))[1])


def said(result):
    """The summary, without its line breaks."""
    return " ".join(str(result.summary()).split())


def rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


def predicted(model, data):
    """The linear predictor, from the terms' labels read as arithmetic."""
    names = {**data, "max": np.maximum, "Intercept": 1}
    names |= {name.removesuffix("(a)"): lambda _, mean=mean: mean for name, mean in model.expected_treatment.items()}
    terms = model.params.items()
    return sum(coef * eval(label.replace("×", "* 1.0 *").replace("−", "-"), names) for label, coef in terms)
