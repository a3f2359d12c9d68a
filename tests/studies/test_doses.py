import numpy as np
import pytest

import gpsvar as gv
from gpsvar.studies.doses import (
    BENCHMARK_CASES,
    CONTRAST_DOSES,
    SURFACES,
    Case,
    accuracy_study,
    curve_contrasts,
    shape_study,
    simulate,
    true_contrasts,
    truth,
)
from gpsvar.studies.runner import main_effects, stream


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


def test_true_contrasts_match_their_closed_forms():
    assert true_contrasts("smooth") == pytest.approx({w: np.sin(w / 2) - np.sin(5) for w in CONTRAST_DOSES})
    assert true_contrasts("modified") == pytest.approx({w: np.tanh(w / 2 - 5) for w in CONTRAST_DOSES}, abs=0.002)


def test_the_data_stay_the_same_so_that_versions_can_be_compared():
    assert SURFACES["smooth"].draw(stream(0, "smooth"))["y"].sum() == pytest.approx(-1124.481279)


def test_the_error_is_that_of_the_curves_contrasts():
    data = SURFACES["binary outcome"].draw(stream(3, "binary outcome"))
    design = gv.GPSModel.from_formula(f"w ~ {main_effects(data)}", data).fit().weight()
    curve = design.dose_response("y", doses=CONTRAST_DOSES, reference=10)
    errors = [curve.contrast(w, 10)["estimate"] - true for w, true in true_contrasts("binary outcome").items()]
    table = curve_contrasts(reps=1, seed=3, cases=["binary outcome"])
    assert table["rmse"].item() == pytest.approx(np.sqrt(np.mean(np.square(errors))))
