"""The Love plot hides no imbalance."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import gpsvar as gv
from gpsvar.report.plots.balance import MOST_ROWS


def drawn(ax, label="After"):
    (line,) = (line for line in ax.lines if line.get_label() == label)
    return pd.Series(line.get_xdata(), [tick.get_text() for tick in ax.get_yticklabels()])


def wide(count, shifted, n=12_000):
    a, x = np.arange(n) % 2, np.random.default_rng(0).normal(size=(n, count))
    x[:, :shifted] += 0.3 * a[:, None]
    return gv.balance("a ~ .", pd.DataFrame(x).add_prefix("x").assign(a=a))


@pytest.fixture
def data():
    rng, n = np.random.default_rng(0), 300
    frame = pd.DataFrame({"x": rng.normal(size=n), "a": rng.integers(0, 2, n), "dose": rng.normal(size=n)})
    frame["ill"], frame["old"] = pd.Categorical(rng.choice(["yes", "no"], n), ["yes", "no"]), rng.integers(0, 2, n)
    frame["sex"], frame["stage"] = rng.choice(["f", "m", None], n), rng.integers(1, 4, n)
    return frame


def test_every_covariate_is_drawn():
    report = wide(60, 5, n=400)
    assert drawn(report.plot().axes[0]).to_dict() == report.table["after"].abs().to_dict()


@pytest.mark.parametrize(("shifted", "shown"), [(10, MOST_ROWS), (125, 125)])
def test_only_the_balanced_are_left_out_and_it_says_so(shifted, shown):
    report = wide(130, shifted)
    ax = report.plot().axes[0]
    assert set(drawn(ax).index) == set(report.table["after"].abs().nlargest(shown).index)
    assert f"Not shown: {130 - shown} of 130" in ax.get_xlabel()


@pytest.mark.parametrize("treatment", ["a", "C(stage)", "dose"])
def test_one_row_for_two_levels(data, treatment):
    report = gv.balance(f"{treatment} ~ ill + sex + old + I(x**2)", data, missing="indicator")
    labels = {"x": "$Size$", ("old", 1): "over 65", "sex": "Sex", ("sex", "m"): "male"}
    names = {
        "ill": "ill[yes]",
        "Sex: male": "sex[m]",
        "Sex, missing": "sex[missing]",
        "old: over 65": "old",
        r"I(\$Size\$ ** 2)": "I(x ** 2)",
    }
    points = drawn(report.plot(labels=labels).axes[0])
    assert points.rename(names).to_dict() == report.table["after"].abs()[list(names.values())].to_dict()
    text = str(report.summary())
    assert all(name in report.table.index and name not in text for name in ("ill[no]", "sex[f]"))
    with pytest.raises(gv.InputError, match="Did you mean 'sex'"):
        report.plot(labels={"sexx": "Sex"})


def test_a_levels_label_does_not_rename_a_number(data):
    assert drawn(gv.balance("a ~ stage", data).plot(labels={("stage", 1): "I"}).axes[0]).index.tolist() == ["stage"]


def test_a_pool_shows_imbalances_that_cancel(data):
    reports = [gv.balance("a ~ x + ill", data.assign(x=sign * (data.x + data.a))) for sign in (1, -1)]
    pooled = gv.pool(reports)
    ax = pooled.plot(ax=plt.subplots()[1]).axes[0]
    assert drawn(ax)["x"] == pytest.approx(0)
    assert drawn(ax, "After, worst data set")["x"] == reports[0].max_abs < ax.get_xlim()[1]
    assert "ill[no]" not in str(pooled.summary())


def test_subgroups_and_what_cannot_be_measured(data):
    data.loc[data.stage == 3, "a"] = 1
    data["lab"] = data.x.where(data.a == 1)
    design = gv.PropensityModel.from_formula("a ~ x", data).fit().weight()
    axes = design.balance(terms="x + lab", by="stage").plot(labels={"stage": "Stage", ("stage", 1): "I"}).axes
    assert [ax.get_title() for ax in axes] == ["Stage = I", "Stage = 2"]
    assert "no design where Stage = 3" in axes[1].get_xlabel()
    assert np.isnan(drawn(axes[0])["lab"])
    assert "too few values" in axes[0].texts[0].get_text()
