"""A contrast is the same whether or not its doses are among those reported."""

import numpy as np
import pytest
from pandas.testing import assert_frame_equal

import gpsvar as gv


@pytest.mark.parametrize("cluster", [None, "site"])
@pytest.mark.parametrize("outcome", ["y", "event", "y ~ x1", "event ~ 1"])
def test_a_contrast_does_not_depend_on_the_doses_reported(sample, outcome, cluster):
    rows = np.arange(len(sample))
    data = sample.assign(site=rows % 25, group=rows % 2, event=sample.y > sample.y.quantile(0.9))
    design = gv.GPSModel.from_formula("dose ~ x1 + x2", data, cluster=cluster).fit().weight()
    low, middle, high = data.dose.quantile([0.3, 0.5, 0.7])
    among, apart = (design.dose_response(outcome, doses=doses, by="group") for doses in ([low, middle, high], [middle]))
    assert_frame_equal(among.contrast(high, low), apart.contrast(high, low), rtol=1e-8)
    first, second = (curve.summary_frame(reference=low).xs(middle, level=1) for curve in (among, apart))
    assert_frame_equal(first.iloc[:, :5], second.iloc[:, :5], rtol=1e-8)
