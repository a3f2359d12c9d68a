import numpy as np
import pytest

import gpsvar as gv
from gpsvar.studies.curve_contrasts import DOSES, curve_contrasts, simulate, truth
from gpsvar.studies.intervals import main_effects


def test_truths_match_their_closed_forms():
    assert truth("smooth") == pytest.approx({w: np.sin(w / 2) - np.sin(5) for w in DOSES})
    assert truth("modified") == pytest.approx({w: np.tanh(w / 2 - 5) for w in DOSES}, abs=0.002)


def test_the_data_stay_the_same_so_that_versions_can_be_compared():
    assert simulate("smooth", 0)["y"].sum() == pytest.approx(-1124.481279)


def test_the_error_is_that_of_the_curves_contrasts():
    data = simulate("binary outcome", 3)
    design = gv.GPSModel.from_formula(f"w ~ {main_effects(data)}", data).fit().weight()
    curve = design.dose_response("y", doses=DOSES, reference=10)
    errors = [curve.contrast(w, 10)["estimate"] - true for w, true in truth("binary outcome").items()]
    table = curve_contrasts(reps=1, seed=3, cases=["binary outcome"])
    assert table["rmse"].item() == pytest.approx(np.sqrt(np.mean(np.square(errors))))
