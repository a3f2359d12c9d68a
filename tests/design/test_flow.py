"""The flow of rows, against counts by hand."""

import numpy as np
import pandas as pd
import pytest

import gpsvar as gv

pytestmark = pytest.mark.filterwarnings("ignore::gpsvar.GpsvarWarning")


@pytest.fixture
def data():
    rng, n = np.random.default_rng(1), 600
    x, z = rng.normal(size=(2, n))
    treated = rng.random(n) < 1 / (1 + np.exp(1 - 1.5 * x))
    frame = pd.DataFrame({"x": x, "z": z, "a": np.where(treated, "drug", "none"), "dose": 2 * x + rng.normal(size=n)})
    frame["arm"], frame["w"] = rng.choice(["p", "q", "r"], n), rng.integers(0, 9, n)
    frame["site"] = np.where(~treated & (z > 1), "far", "near")
    frame.loc[::10, "x"], frame.loc[::15, "z"], frame.loc[::25, ["a", "dose", "arm"]] = np.nan, np.nan, np.nan
    return frame.set_axis(np.arange(n) // 2)


def scores(data):
    return gv.PropensityModel.from_formula("a ~ x + z", data, treated="drug", sampling_weights="w").fit()


def checked(design):
    frame, counts = design.flow().summary_frame(), design.balance().counts
    left = frame.iloc[0]
    for name, row in frame.iloc[1:].iterrows():
        if name.startswith("Left out"):
            left = left - row
        else:
            assert row.tolist() == left.tolist()
    arms = list(map(str, counts.index))
    assert frame.loc["In range" if "In range" in frame.index else "In the treatment model", arms].tolist() == [
        *counts.rows
    ]
    assert frame.iloc[-1][arms].tolist() == counts.used.tolist()
    assert (frame["all"].iloc[0], frame["all"].iloc[-1]) == (len(design.weights), len(design.to_frame()))
    assert frame.shape[1] == 1 or frame.iloc[:, :-1].sum(axis=1).equals(frame["all"])
    return frame.rename(lambda name: name.removeprefix("Left out: "))


def test_each_loss_by_hand(data):
    fit = scores(data)
    design = fit.match(estimand="ATT", replace=False, caliper=0.05, exact="site", score_range=(0.05, 0.9))
    score = np.full(len(data), np.nan)
    score[data[["a", "x", "z"]].notna().all(axis=1) & (data.w > 0)] = fit.scores
    unused = design.weights.to_numpy() == 0
    reasons = {
        "missing a": data.a.isna(),
        "missing x": data.x.isna(),
        "missing z": data.z.isna(),
        "sampling weight of zero": data.w == 0,
        "score out of range": (score < 0.05) | (score > 0.9),
        "exact cell lacks the other arm": data.site == "far",
        "no match found": unused & (data.a == "drug"),
        "not used as a match": unused,
    }
    reason = np.select(list(reasons.values()), list(reasons), "In the design")
    table = pd.crosstab(reason, data.a.fillna("gap").to_numpy())[["drug", "none", "gap"]]
    assert len(table) == len(reasons) + 1
    assert checked(design).loc[table.index, ["treated", "control", "no arm"]].to_numpy().tolist() == [
        *table.to_numpy().tolist()
    ]


def test_every_design_adds_up(data):
    fit = scores(data)
    assert "In range" not in checked(fit.weight()).index
    assert "no match found" in checked(fit.match(estimand="ATE", caliper=0.01)).index
    assert "not used as a match" in checked(fit.calibrate().match(estimand="ATC", k=2)).index
    assert "stratum with none of the target population" in checked(fit.stratify(strata=[0.02], estimand="ATT")).index
    arms = checked(gv.MultinomialModel.from_formula("arm ~ x + z", data).fit().weight(score_range=(0.3, 1)))
    assert arms.iloc[0, :3].tolist() == data.arm.value_counts().sort_index().tolist()


@pytest.mark.parametrize("method", ["weight", "match"])
def test_a_dose(data, method):
    fit = gv.GPSModel.from_formula("dose ~ x + z", data).fit()
    frame = checked(getattr(fit, method)(dose_range=(-2, 2), common_support=True))
    assert frame.columns.tolist() == ["all"]
    assert frame.loc["dose out of range", "all"] == (data.dropna().dose.abs() > 2).sum()
    assert frame.loc["no common support", "all"] > 0


def test_a_value_that_is_no_arm(data):
    data.iloc[10, data.columns.get_loc("a")] = "other"
    assert checked(scores(data).weight()).loc["missing x", "no arm"] == 1


def test_the_diagram_holds_its_words(data):
    flow = scores(data).match(estimand="ATT", caliper=0.01).flow(labels={"x": "$x$ <i>", ("a", "drug"): "Drug"})
    assert "missing $x$ &lt;i&gt;" in flow.as_html()
    figure = flow.plot()
    figure.canvas.draw()
    ax, frame = figure.axes[0], flow.summary_frame()
    texts = [text for text in ax.texts if text.get_text()]
    assert {f"In the design: {frame['all'].iloc[-1]}", f"Drug: {frame['Drug'].iloc[0]}"} < {t.get_text() for t in texts}
    for text in texts:
        corners = text.get_window_extent().corners()
        assert any(all(box.get_window_extent().contains(*corner) for corner in corners) for box in ax.patches)
