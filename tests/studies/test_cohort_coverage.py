"""The studies of three arms and of missing outcomes."""

import pytest

from gpsvar.studies.cohort_coverage import arms_coverage, dropout_coverage


@pytest.mark.slow
def test_three_arms_are_near_their_truths():
    table = arms_coverage(reps=2)
    assert (table["bias"].abs() < 3 * table["std_err"]).all()
    assert table["test_equal"].count() == 2


@pytest.mark.slow
def test_dropout_biases_only_the_analyses_with_no_right_model():
    bias = dropout_coverage(reps=8)["bias"]["weights"].abs()
    assert list(bias.index[bias > 0.1]) == ["both wrong", "complete rows alone"]
