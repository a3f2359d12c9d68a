"""Matching where the other doses lie far from a heap."""

import numpy as np
import pandas as pd
import pytest

import gpsvar as gv


def test_the_levels_span_the_doses_above_the_heap():
    rng = np.random.default_rng(0)
    x, spread, noise = rng.standard_normal((3, 2000))
    exposed = x + 2 * spread > 0
    data = pd.DataFrame({"x": x, "dose": exposed * (1000 + rng.random(2000)), "y": x + exposed + noise})
    design = gv.GPSModel.from_formula("dose ~ x", data).fit().match()
    assert design.tuning["levels"].tolist() == [21, 41, 81]
    curve = design.dose_response("y", doses=[0, 1000.5]).summary_frame()
    assert curve["estimate"].tolist() == pytest.approx([0, 1], abs=0.2)
