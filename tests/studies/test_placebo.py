"""A seeded slice of the placebo study, and checks of the study itself."""

from dataclasses import fields

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from gpsvar.data.errors import quietly
from gpsvar.studies import placebo
from gpsvar.studies.__main__ import main
from gpsvar.studies.placebo import OPTIONS, Scenario, analyse, draw_scenario, placebo_study, simulate

DRAWN = [draw_scenario(1, number) for number in range(300)]


def values(scenario):
    return {(name, getattr(scenario, name)) for name in OPTIONS if name not in ("sites", "rows")}


def covering(scenarios):
    """A few among which every value of every field occurs, so that a new feature joins the slice by itself."""
    wanted, chosen = set().union(*map(values, DRAWN)), []
    while wanted:
        chosen.append(max(scenarios, key=lambda scenario: len(values(scenario) & wanted)))
        assert values(chosen[-1]) & wanted
        wanted -= values(chosen[-1])
    return chosen


def test_every_field_is_drawn():
    assert list(OPTIONS) == [field.name for field in fields(Scenario)]
    assert all(len({getattr(scenario, name) for scenario in DRAWN}) > 1 for name in OPTIONS)
    assert all(eval(f"Scenario({scenario})") == scenario for scenario in DRAWN[:9])


@pytest.mark.slow
@pytest.mark.parametrize("scenario", covering([each for each in DRAWN if each.rows <= 1200]), ids=str)
def test_a_slice_is_answered_and_is_near_the_truth(scenario):
    """Within about four standard errors. The full study judges coverage."""
    for rng in map(np.random.default_rng, range(2)):
        data, truth = simulate(scenario, rng)
        with quietly():
            row = analyse(scenario, data, rng)
        assert abs(row["estimate"] - truth) < row["ci_upper"] - row["ci_lower"]


@pytest.mark.parametrize(
    ("scenario", "truth"),
    [
        (Scenario(effect=True, weighted=True), 2 * 0.4 * 1.2),  # z holds for 40%, among whom the effect is 1.5 times
        (Scenario(effect=True, treatment="dose", question="trend"), 2 * 0.15 * 1.2),
        (Scenario(effect=True, treatment="three arms"), 2 * 0.15 * 2 * 1.2),
        (Scenario(treatment="heap", question="limit"), 0),
    ],
    ids=str,
)
def test_truths_have_their_closed_forms(scenario, truth):
    assert simulate(scenario, np.random.default_rng(0))[1] == pytest.approx(truth, rel=0.01)


@pytest.mark.parametrize(
    ("bias", "error", "verdict"), [(0, 1, ""), (1, 1, "biased"), (0, 0.5, "misses too often"), (np.nan, 1, "refused")]
)
def test_a_wrong_analysis_is_caught(monkeypatch, bias, error, verdict):
    def analysis(scenario, data, rng):
        estimate = rng.normal() + bias
        limits = {"ci_lower": estimate - 1.96 * error, "ci_upper": estimate + 1.96 * error}
        return pd.Series({"estimate": estimate, "pvalue": 2 * stats.norm.sf(abs(estimate) / error), **limits})

    monkeypatch.setattr(placebo, "simulate", lambda scenario, rng: (None, 0))
    monkeypatch.setattr(placebo, "analyse", analysis)
    assert placebo_study(scenarios=[Scenario()]).verdict.iloc[0].partition(":")[0] == verdict


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.setattr(placebo, "draw_scenario", lambda seed, number: Scenario(model="none", by=number > 0))
    main(["placebo", "--designs", "2", "--reps", "3", "--out", str(tmp_path)])
    assert pd.read_csv(tmp_path / "placebo.csv", index_col=0).at["all", "verdict"] == "0 of 2 fail"
