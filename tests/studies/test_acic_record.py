import numpy as np
import pandas as pd
import pytest

import gpsvar as gv
from gpsvar.studies.__main__ import main


@pytest.fixture
def folder(tmp_path):
    """Three instances, of which the last has no treated rows; and an entrant that skips the second."""
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"x_1": rng.standard_normal(200), "x_2": rng.choice(list("ABC"), 200)})
    a = rng.random((3, 200)) < [[0.4], [0.5], [0]]
    y = (2 * a + x["x_1"].to_numpy() + rng.standard_normal((3, 200))) * [[1], [10], [1]]
    x.to_csv(tmp_path / "covariates.csv", index=False)
    np.savez(tmp_path / "instances.npz", a=a, y=y)
    (tmp_path / "truth.csv").write_text("setting,replicate,truth\n1,1,2\n2,1,20\n1,2,2\n")
    (tmp_path / "entrants.csv").write_text(
        "method,setting,replicate,estimate,lower,upper\nrival,1,2,3,2.5,3.5\nrival,1,1,2,1,3\nrival,9,9,0,0,0\n"
    )
    return tmp_path


def record(folder):
    main(["acic-record", "--data", str(folder), "--out", str(folder / "out")])
    return pd.read_csv(folder / "out/acic-record.csv", index_col=0)


def test_figures_are_in_each_outcomes_standard_deviations(folder, capsys):
    table, x = record(folder), pd.read_csv(folder / "covariates.csv")
    with np.load(folder / "instances.npz") as arrays:
        a, y = arrays["a"], arrays["y"]
    sd = y.std(axis=1, ddof=1)
    fits = [gv.PropensityModel.from_formula("a ~ x_1 + x_2", x.assign(a=a[k], y=y[k])).fit() for k in (0, 1)]
    errors = ([fit.weight(estimand="ATT").effect("y").estimate for fit in fits] - np.array([2, 20])) / sd[:2]
    rmse = np.sqrt(np.mean(errors**2))
    assert list(table.loc["gpsvar", :"worst"]) == pytest.approx([3, 1, rmse, abs(errors).max()])
    assert list(table.loc["rival"]) == pytest.approx([3, 1, 0.5**0.5 / sd[2], 1 / sd[2], 0.5, 1 / sd[0] + 0.5 / sd[2]])
    assert f"{rmse:.4f}" in capsys.readouterr().out


def test_entrants_are_optional(folder):
    (folder / "entrants.csv").unlink()
    assert list(record(folder).index) == ["gpsvar"]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("truth.csv", None, "lacks 'truth.csv'"),
        ("truth.csv", "", "cannot be read"),
        ("truth.csv", "setting,truth\n1,2\n", "lacks 'replicate'"),
        ("truth.csv", "setting,replicate,truth\n1,1,two\n", "only numbers in 'truth'"),
        ("truth.csv", "setting,replicate,truth\n1,1,2\n1,1,2\n", "only once"),
        ("truth.csv", "setting,replicate,truth\n1,1,2\n", "That is (1, 200), but 'a' is (3, 200)"),
        ("covariates.csv", "x_1\n", "no rows"),
        ("instances.npz", "text", "arrays 'a' and 'y'"),
        ("instances.npz", {"a": np.ones((3, 200))}, "arrays 'a' and 'y'"),
        ("instances.npz", {"a": np.ones((3, 200)), "y": np.ones((3, 200))}, "vary"),
        ("entrants.csv", "method\nrival\n", "lacks 'setting'"),
    ],
)
def test_a_malformed_folder_is_explained(folder, name, content, words, capsys):
    if content is None:
        (folder / name).unlink()
    elif isinstance(content, dict):
        np.savez(folder / name, **content)
    else:
        (folder / name).write_text(content)
    with pytest.raises(SystemExit):
        record(folder)
    assert words in capsys.readouterr().err
