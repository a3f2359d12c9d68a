"""The survey study, at a small size."""

import pytest

from gpsvar.studies.survey_coverage import survey_coverage


@pytest.mark.slow
def test_the_estimates_are_of_the_population_and_the_errors_are_of_the_right_size():
    table = survey_coverage(reps=20)
    assert (table["bias"].abs() < 4 * table["std_err"] / 20**0.5).all()
    assert (table["std_err"] / table["sd"]).between(0.5, 2).all()
    assert table.loc["effect, strata ignored", "length"] > 3 * table.loc["effect", "length"]
