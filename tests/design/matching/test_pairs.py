"""Pairs that are too many to list."""

import numpy as np
import pandas as pd
import pytest

import gpsvar as gv


def test_too_many_tied_pairs_are_refused():
    x, dose = np.divmod(np.arange(60_000) % 4, 2)
    data = pd.DataFrame({"x": x, "dose": dose + 0.1 * x})
    design = gv.GPSModel.from_formula("dose ~ 1", data).fit().match(dose_caliper=0.275)
    with pytest.raises(gv.InputError, match=r"up to 100,000,000 pairs, and there are [\d,]{13}\. .*to_frame"):
        design.matches()
