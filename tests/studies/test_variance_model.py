"""A short run of the simulation. The margins allow for its few replicates."""

import pytest

from gpsvar.studies.variance_model import variance_study


@pytest.mark.slow
def test_theta_is_recovered_on_the_posters_simulation():
    for n, reps, limit in ((200, 60, 0.08), (5000, 12, 0.015)):
        table = variance_study(forms=["poster"], errors=["normal"], sizes=[n], reps=reps)
        assert table["theta_error"].item() <= limit and table["converged"].item() == 1


@pytest.mark.slow
def test_intervals_cover():
    means = variance_study(forms=["exponential", "power"], sizes=[200], reps=60).mean()
    assert 0.93 <= means["beta_coverage"] <= 0.98 and 0.93 <= means["theta_coverage"] <= 0.98
