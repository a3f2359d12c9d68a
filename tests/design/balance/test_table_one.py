"""Table 1, against pandas by hand."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpsvar as gv
from gpsvar.numerics.doses import quarters
from gpsvar.report.formats import range_names

TERMS = "bs(age, df=4) + log(cost) + smoker + sex + C(stage) + age:log(cost)"


@pytest.fixture
def data():
    rng, n = np.random.default_rng(0), 600
    age = rng.normal(50, 12, n)
    return pd.DataFrame(
        {
            "age": age,
            "cost": rng.lognormal(5, 1, n),
            "smoker": pd.Categorical(rng.choice(["yes", "no"], n), ["yes", "no"]),
            "sex": rng.choice(["f", "m"], n),
            "stage": rng.integers(1, 4, n),
            "a": 1 * (rng.random(n) < 1 / (1 + np.exp(1 - (age - 50) / 15))),
            "drug": rng.choice(["x", "y", "z"], n),
            "dose": age / 10 + rng.normal(size=n),
            "w": rng.uniform(1, 5, n),
            "y": rng.normal(size=n),
        }
    )


def scores(data, terms=TERMS, **options):
    return gv.PropensityModel.from_formula(f"a ~ {terms}", data, **options).fit()


def test_rows_are_the_datas_own_variables(data):
    table = scores(data).weight().table_one()
    assert table.summary_frame().index.tolist() == [
        ("Rows", "n"),
        ("Rows", "effective size"),
        ("age", "mean (SD)"),
        ("cost", "median (IQR)"),
        ("smoker", "n (%)"),
        ("sex", "m"),
        *(("stage", level) for level in "123"),
    ]
    lines = repr(pickle.loads(pickle.dumps(table))).splitlines()
    heading = next(k for k, line in enumerate(lines) if line.strip() == "stage, n (%)")
    assert lines[heading + 1].startswith("\xa0\xa0\xa01")


@pytest.mark.parametrize("stage", ["Before", "After"])
def test_cells_of_pairs_are_plain_statistics(data, stage):
    design = scores(data).match(estimand="ATT", replace=False, caliper=0.1)
    frame = design.table_one().summary_frame()[stage]
    for arm, rows in (data if stage == "Before" else design.to_frame()).groupby("a"):
        median, low, high = rows.cost.quantile([0.5, 0.25, 0.75])
        flags = [rows.smoker == "yes", rows.sex == "m", *(rows.stage == k for k in (1, 2, 3))]
        assert frame["treated" if arm else "control"].tolist() == [
            str(len(rows)),
            f"{rows.age.mean():.1f} ({rows.age.std():.1f})",
            f"{median:.0f} ({low:.0f}\N{EN DASH}{high:.0f})",
            *(f"{flag.sum()} ({100 * flag.mean():.1f})" for flag in flags),
        ]


def test_weights_and_gaps(data):
    data.loc[::7, "age"], data.loc[::9, "stage"] = np.nan, np.nan
    design = scores(data, sampling_weights="w", missing="indicator").weight()
    frame, rows = design.table_one().summary_frame(), design.to_frame().query("a == 1")
    aged, staged = rows.dropna(subset="age"), rows.dropna(subset="stage")
    for stage, w in (("Before", "w"), ("After", "weights")):
        own = frame[stage, "treated"]
        mean, sd = np.average(aged.age, weights=aged[w]), np.cov(aged.age, aweights=aged[w]) ** 0.5
        assert own["age", "mean (SD)"] == f"{mean:.1f} ({sd:.1f})"
        assert own["Rows", "effective size"] == f"{rows[w].sum() ** 2 / (rows[w] ** 2).sum():.0f}"
        for key, flag in ((("stage", "2"), staged.stage == 2), (("age", "Missing"), rows.age.isna())):
            share = f"{100 * np.average(flag, weights=rows[w][flag.index]):.1f}"
            assert own[key] == (f"{flag.sum()} ({share})" if stage == "Before" else f"{share}%")


@pytest.mark.parametrize("kind", ["ATE", "ATT", "ATO", "strata", "arms", "dose"])
def test_differences_are_the_balance_tables(data, kind):
    data["lab"] = data.y.where(data.index % 5 > 0)
    if kind == "arms":
        design = gv.MultinomialModel.from_formula(f"drug ~ {TERMS}", data).fit().weight()
    elif kind == "dose":
        design = gv.GPSModel.from_formula(f"dose ~ {TERMS}", data).fit().weight(dose_range=(3, 7), rebalance=False)
    else:
        fit = scores(data, sampling_weights="w")
        design = fit.stratify() if kind == "strata" else fit.weight(estimand=kind, score_range=(0.1, 0.9))
    frame = design.table_one(["age", "smoker", "stage", "lab"]).summary_frame().iloc[2:]
    names = ["age", "smoker[yes]", "C(stage)[1]", "C(stage)[2]", "C(stage)[3]", "lab", "missing(lab)"]
    balance = design.balance(terms="age + smoker + C(stage) + lab").table.loc[names]
    shown = frame.xs("Correlation" if kind == "dose" else "SMD", axis=1, level=1).astype(float)
    np.testing.assert_allclose(shown, balance[["before", "after"]], atol=0.0005)


def test_quarters_of_a_dose(data):
    design = gv.GPSModel.from_formula("dose ~ age", data).fit().weight()
    frame = design.table_one().summary_frame()["Before"].iloc[:, :4]
    groups = data.groupby(pd.qcut(data.dose, 4), observed=True)
    assert frame.iloc[2].tolist() == [f"{own.age.mean():.1f} ({own.age.std():.1f})" for _, own in groups]
    limits = [[float(end) for end in name.split("\N{EN DASH}")] for name in frame]
    np.testing.assert_allclose(limits, groups.dose.agg(["min", "max"]), atol=0.005)


@pytest.mark.parametrize(
    ("dose", "sizes"),
    [
        ([0] * 10 + [*range(1, 91)], [10, 30, 30, 30]),
        ([0] * 70 + [*range(1, 31)], [70, 10, 10, 10]),
        ([1] * 5 + [2] * 50 + [3] * 5, [5, 50, 5]),
        ([*range(10)] + [10] * 90, [10, 90]),
    ],
)
def test_heaps_and_few_values_stand_alone(dose, sizes):
    assert np.bincount(quarters(np.array(dose, dtype=float), np.ones(len(dose)))).tolist() == sizes


@given(st.lists(st.integers(-9, 9), min_size=3).filter(lambda x: len(set(x)) > 2), st.sampled_from([1e-6, 1, 1e6]))
def test_groups_rise_with_the_dose_and_have_different_names(steps, unit):
    dose = 1 + unit * np.sort(steps).astype(float)
    group = quarters(dose, np.ones(len(dose)))
    assert set(np.diff(group)) <= {0, 1}
    assert not np.diff(group)[np.diff(dose) == 0].any()
    names = range_names(pd.Series(dose).groupby(group).agg(["min", "max"]).to_numpy())
    assert len(set(names)) == group.max() + 1 > 1


def test_odd_variables(data):
    data["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(data.index, "D")
    data["coded"], data["same"] = 1 + (data.sex == "m"), 7.0
    data["only"] = data.y.where(data.a == 0)
    data["region"] = data.stage // 3 * 10
    with pytest.warns(gv.GpsvarWarning, match="Left out"):
        design = scores(data, "I(day.dt.month) + coded + C(stage) + C(region, levels=[10, 0])").weight()
    assert {("I(day.dt.month)", "mean (SD)"), ("coded", "2"), ("region", "0")} < {
        *design.table_one().summary_frame().index
    }
    frame = design.table_one("same + only + bs(age, df=4) + I(age > 50)").summary_frame()["Before"]
    assert frame.loc["same", "treated"].tolist() == ["7.00 (0.00)"]
    assert frame.loc["only", "treated"].tolist() == ["", f"{data.a.sum()} (100.0)"]
    assert frame.index.unique(0).tolist() == ["Rows", "same", "only", "age", "I(age > 50)"]
    assert len(scores(data, "1").weight().table_one().summary_frame()) == 1


def test_labels_rename_and_stay_text(data):
    labels = {"age": "<b>$5 & up_", ("stage", 1): "I%", ("smoker", "yes"): "now", ("a", 1): "Drug", "control": "None"}
    table = scores(data).weight().table_one(labels={**labels, "y": "not shown"})
    frame = table.summary_frame()
    assert frame["After"].columns.tolist() == ["Drug", "None", "SMD"]
    assert {("<b>$5 & up_", "mean (SD)"), ("stage", "I%"), ("smoker", "now")} < set(frame.index)
    assert "&lt;b&gt;$5 &amp; up_" in table.as_html()
    assert "<b>" not in table._repr_html_()
    assert r"$<$b$>$\$5 \& up\_" in table.as_latex()


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"agee": "Age"}, "Did you mean 'age'"),
        ({("stage", "1"): "I"}, "Its levels are 1, 2, 3"),
        ({("a", 2): "I"}, "no level 2"),
        ({"m": "Male"}, r"write \('sex', 'm'\)"),
        ({"sex": {"m": "Male"}}, "use a pair"),
        ({"treated": "control"}, "different names"),
        (["age"], "takes a dict"),
    ],
)
def test_bad_labels(data, labels, message):
    with pytest.raises(gv.InputError, match=message):
        scores(data, "age + sex + C(stage)").weight().table_one(labels=labels)


def test_a_matrix_constant_gets_no_row(data):
    design = gv.PropensityModel(data.a, data[["age"]].assign(const=1)).fit().weight()
    assert design.table_one().summary_frame().index.unique(0).tolist() == ["Rows", "age"]
