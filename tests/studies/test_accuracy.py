import numpy as np
import pytest

from gpsvar.studies.accuracy import BENCHMARK_CASES, Case, accuracy_study
from gpsvar.studies.curve_shape import shape_study
from gpsvar.studies.scenarios import simulate, truth


@pytest.mark.slow
def test_the_benchmark_errors_stay_below_the_best_of_the_r_packages():
    best = np.array([0.51, 0.24, 0.24, 1.20, 0.34])  # from tests/peers/accuracy.py, on the same data sets
    ratios = accuracy_study(reps=60, cases=BENCHMARK_CASES)["rmse"] / best
    assert ratios.max() < 1
    assert np.exp(np.log(ratios).mean()) < 0.85


@pytest.mark.slow
def test_intervals_and_bands_hold():
    table = accuracy_study(reps=80, cases=[Case("kink", 1000), Case("no effect, clusters", 1000)])
    assert table["coverage"].between(0.92, 0.985).all()
    assert table["band"].min() > 0.87


@pytest.mark.slow
def test_flatness_is_rejected_for_a_kink_and_not_for_clusters():
    table = shape_study(reps=50, cases=[Case("kink", 1000), Case("no effect, clusters", 1000)])
    assert table["flat"].iloc[0] == 1
    assert table["flat"].iloc[1] <= 0.1 < table["least_squares"].iloc[1]


def test_a_true_curve_matches_its_closed_form():
    true = truth("plain")
    assert true.to_numpy() == pytest.approx(np.sin(true.index) + 0.3 * true.index + 0.4, abs=0.01)


def test_clusters_share_their_dose():
    assert simulate("dose by cluster", 400, 0).groupby("site")["w"].std().max() < 1e-12
