"""The studies of trends and policies."""

import numpy as np
import pytest

from gpsvar.studies.policies import PROCESSES, Case, policy_accuracy, variance_gain


def test_the_truths_of_a_straight_line():
    process = PROCESSES["bent dose"]
    assert process.trend() == pytest.approx(0.5)
    assert process.change(lambda dose: dose - 1, 10**6) == pytest.approx(-0.5, abs=1e-4)


def test_every_question_is_near_its_truth():
    table = policy_accuracy(reps=3, cases=[Case("varying effects")])
    assert len(table) == 4
    assert (table["bias"].abs() < 3 * table["std_err"]).all()


@pytest.mark.slow
def test_the_variance_is_set_beside_a_constant_one():
    table = variance_gain(reps=1)
    assert table["rmse"].shape == (12, 2)
    assert np.isfinite(table).all(axis=None)
