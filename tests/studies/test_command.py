"""What every study promises: one command, and numbers that depend only on the seed."""

import inspect
from functools import partial

import pandas as pd
import pytest

from gpsvar import studies
from gpsvar.studies.__main__ import STUDIES, main
from gpsvar.studies.survey_coverage import survey_coverage


@pytest.mark.parametrize(
    "study",
    [
        partial(studies.curve_study, learners=["boosted trees"], folds=2, n=300),
        partial(studies.poster_study, settings=["(0.3, 1.2, 1.2)"]),
        survey_coverage,
    ],
    ids=["calibration", "poster", "scenarios"],
)
@pytest.mark.slow
def test_workers_change_nothing(study):
    pd.testing.assert_frame_equal(study(reps=2, n_jobs=1), study(reps=2, n_jobs=2))


def test_data_sets_depend_on_the_seed_and_not_on_their_number():
    study = partial(studies.deformation_study, n=200)
    one, two = study(reps=1), study(reps=2)
    pd.testing.assert_frame_equal(one, two.query("rep == 0"))
    assert pd.concat([two, study(reps=1, seed=1)])["error_before"].is_unique


def test_every_study_takes_the_commands_options():
    for study in STUDIES.values():
        takes = set(inspect.signature(study.run).parameters)
        assert {"reps", "seed", "n_jobs"} <= takes or {"data", "n_jobs"} <= takes


@pytest.mark.slow
def test_command_prints_the_table_and_saves_the_figures(tmp_path, capsys):
    main(["deformation", "--reps", "1", "--seed", "4", "--n-jobs", "1", "--out", str(tmp_path / "new")])
    expected = studies.slope_table(studies.deformation_study(reps=1, seed=4))
    assert f"{expected['median'].iloc[0]:.3f}" in capsys.readouterr().out
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "new/deformation.csv", index_col=0), expected)
    assert [path.read_bytes()[:4] for path in tmp_path.glob("new/*.png")] == [b"\x89PNG"] * 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["postre"], "invalid choice"),
        (["poster", "--reps", "0"], "at least 1"),
        (["acic", "--data", "folder", "--reps", "11"], "from 1 to 10"),
        (["acic", "--data", "folder"], "lacks x.csv"),
        (["poster", "--seed", "-1"], "negative"),
        (["poster", "--n-jobs", "0"], "not be 0"),
        (["poster", "--data", "folder"], "does not take --data"),
        (["acic-record"], "needs --data"),
        (["acic-record", "--data", "no such folder"], "There is no folder"),
        (["acic-record", "--data", "folder", "--reps", "2"], "does not take --reps"),
    ],
)
def test_command_explains_bad_arguments(arguments, words, tmp_path, capsys):
    with pytest.raises(SystemExit):
        main([*arguments, "--out", str(tmp_path)])
    assert words in capsys.readouterr().err
