import numpy as np
import pytest

import gpsvar as gv
from gpsvar.numerics.families import LOGIT
from gpsvar.numerics.glm import fit_glm
from gpsvar.studies.survival import simulate, true_curve


def test_pseudo_outcomes_keep_their_mean_and_a_finite_fit():
    x, y = np.eye(3).repeat(4, axis=0), np.array([-0.5, 0, 0.2, 1.5, -0.3, 0, 0, 0, 9, 1, 0, 0])
    fit = fit_glm(x, y, np.ones(12), LOGIT)
    assert fit.converged
    assert LOGIT.mean(fit.coef) == pytest.approx([0.3, 0, 1], abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "seed"),
    [("dependent censoring", 10017), ("dependent censoring", 10077), ("whole years", 173), ("curved treatment", 22)],
)
def test_pseudo_outcomes_above_one_in_far_rows_leave_the_curve_near_the_truth(name, seed):
    data = simulate(name, seed, dose=True)
    design = gv.GPSModel.from_formula("a ~ x1 + x2 + x3 + x4 + x5", data).fit().weight()
    curve = design.dose_response("Surv(time, status)", horizon=5).summary_frame()
    assert curve["estimate"].to_numpy() == pytest.approx(true_curve(name, curve.index), abs=0.15)
    assert curve["std_err"].max() < 0.2
