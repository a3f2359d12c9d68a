"""The study of many sites and rare flags."""

import numpy as np
import pytest
import statsmodels.formula.api as smf

from gpsvar.studies.wide_data import fixed_effects, simulate, wide_data


@pytest.mark.slow
def test_every_analysis_is_near_its_truth():
    table = wide_data(reps=2, cases=["uneven sites"])
    assert len(table) == 7
    assert (table["bias"].abs() < 3 * table["std_err"]).all()


def test_fixed_effects_are_those_of_least_squares():
    data = simulate("sites of 20", np.random.default_rng(0))
    fit, found = smf.ols("response ~ dose + x1 + x2 + site", data).fit(cov_type="HC1"), fixed_effects(data, False)
    assert found["trend"]["estimate"] == pytest.approx(fit.params["dose"])
    assert found["trend"]["std_err"] == pytest.approx(fit.bse["dose"], rel=1e-3)
