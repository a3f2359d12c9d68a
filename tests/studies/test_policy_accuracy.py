"""The studies of trends and policies."""

import numpy as np
import pytest

from gpsvar.studies.policy_accuracy import Case, policy_accuracy, variance_gain
from gpsvar.studies.policy_scenarios import SCENARIOS


def test_the_truths_of_a_straight_line():
    scenario = SCENARIOS["bent dose"]
    assert scenario.trend() == pytest.approx(0.5)
    assert scenario.change(lambda dose: dose - 1, 10**6) == pytest.approx(-0.5, abs=1e-4)


def test_every_question_is_near_its_truth():
    table = policy_accuracy(reps=3, cases=[Case("varying effects")])
    assert len(table) == 4
    assert (table["bias"].abs() < 3 * table["std_err"]).all()


@pytest.mark.slow
def test_the_variance_is_set_beside_a_constant_one():
    table = variance_gain(reps=1)
    assert table["rmse"].shape == (12, 2)
    assert np.isfinite(table).all(axis=None)
