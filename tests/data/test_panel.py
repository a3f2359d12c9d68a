"""The layout of long data, against pandas' groupby."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpsvar as gv
from gpsvar.data.later_columns import read_groups
from gpsvar.data.panel import read_panel
from tests.data.long_data import model, periods


@given(st.lists(st.integers(1, 6), min_size=1, max_size=8), st.integers(-3, 2020), st.integers(0, 99))
def test_histories_are_those_of_groupby_in_any_order(lengths, start, seed):
    rng = np.random.default_rng(seed)
    rows = [(f"p{i}", start + t) for i, length in enumerate(lengths) for t in range(length)]
    data = pd.DataFrame(rows, columns=["id", "t"]).assign(u=rng.normal(size=len(rows)), v=rng.normal(size=len(rows)))
    by = data.groupby("id")[["u", "v"]]
    mixed = data.sample(frac=1, random_state=seed)
    panel = read_panel(mixed, "id", "t")
    x = mixed[["u", "v"]].to_numpy()

    assert (panel.start, panel.count) == (start, max(lengths))
    np.testing.assert_allclose(panel.lag(x), by.shift(fill_value=0).loc[mixed.index])
    np.testing.assert_allclose(panel.cumsum(x), by.cumsum().loc[mixed.index])
    np.testing.assert_allclose(panel.cumprod(x[:, 0]), by.cumprod().u[mixed.index])
    np.testing.assert_array_equal(panel.is_last, (by.cumcount(ascending=False) == 0)[mixed.index])
    for t, at in enumerate(panel.by_period):
        assert mixed.index[at].tolist() == data.index[data.t == start + t].tolist()


def test_a_subset_has_a_layout_if_it_keeps_first_rows():
    data = periods(200).sample(frac=1, random_state=0)
    sample = model("a ~ l1", data).sample
    keep = ((data.w2 == 1) & (data.period < 2 + data.id % 2)).to_numpy()
    part, fresh = sample.take(keep).panel, read_panel(data[keep], "id", "period")
    for name in ("person", "period", "previous", "is_last", "ids"):
        np.testing.assert_array_equal(getattr(part, name), getattr(fresh, name))
    assert sample.take(data.period.to_numpy() != 1).panel is None


def test_people_are_the_first_period():
    data = periods(200).assign(site=lambda d: d.id % 20)
    people = model("a ~ lag(a) + l1", data).sample.people
    assert (len(people), people.panel, people.clusters, people.covariates.names) == (200, None, None, ["l1"])
    assert model("a ~ l1", data, cluster="site").sample.people.n_clusters == 20


def of_2(data, period):
    return (data.id == 2) & (data.period == period)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: pd.concat([d, d[of_2(d, 1)]]), "several for id 2 in period 1. Keep one"),
        (lambda d: d[~of_2(d, 1)], "no row for id 2 in period 1. Add the rows"),
        (lambda d: d[~of_2(d, 0)], "later for id 2 in period 1. Count the periods"),
        (lambda d: d.assign(period=d.period * 6), "more people.*steps of 6"),
        (lambda d: d.assign(period=d.period + 0.5 * of_2(d, 1)), "for id 2, 'period' is 1.5"),
        (lambda d: d.assign(period=d.period.mask(of_2(d, 1))), "for id 2, 'period' is missing"),
        (lambda d: d.assign(period=pd.to_datetime(d.period, unit="D")), "holds dates.*to_periods"),
        (lambda d: d.assign(period=d.period.astype(str)), "holds text.*to_numeric"),
        (lambda d: d.assign(id=d.id.mask(of_2(d, 1))), "'id' is missing in 1 row"),
        (lambda d: d[d.id == 2], "at least two people"),
    ],
)
def test_a_wrong_layout_is_refused(change, message):
    with pytest.raises(gv.InputError, match=message):
        model("a ~ l1", change(periods(50)))


@pytest.mark.parametrize("option", ["cluster", "sampling_weights", "survey_strata"])
@pytest.mark.parametrize("odd", [7, np.nan])
def test_how_a_person_was_sampled_cannot_change(option, odd):
    data = periods(50)
    data["s"] = (1.0 + data.id % 5).mask(of_2(data, 2), odd)
    with pytest.raises(gv.InputError, match=f"{option}= must be the same.*id 2 in period 2. Give each"):
        model("a ~ l1", data, **{option: "s"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"id": "id"}, "only id= was given"),
        ({"period": "period"}, "only period= was given"),
        ({"id": "id", "period": "id"}, "different columns"),
        ({"id": ["id", "w2"], "period": "period"}, "name of one column"),
        ({}, r"lag\(\) works.*Pass id= and period="),
    ],
)
def test_id_and_period_go_together(options, message):
    with pytest.raises(gv.InputError, match=message):
        gv.PropensityModel.from_formula("a ~ lag(a)", periods(50), **options)


def test_subgroups_are_of_whole_people():
    sample = model("a ~ l1", periods(50)).sample
    assert list(read_groups(sample, "w2")[1]) == [0, 1]
    with pytest.raises(gv.InputError, match="by= must be the same in all of a person's rows"):
        read_groups(sample, "l2")


@pytest.mark.parametrize("column", ["l1", "a"])
def test_a_gap_ends_follow_up(column):
    data = periods(100)
    data[column] = data[column].mask(of_2(data, 1) | (data.id == 3) & (data.period == 0))
    with pytest.warns(gv.GpsvarWarning, match="2 of 100 people, 1 of them in the first period, which left out 7 rows"):
        sample = model("a ~ l1", data).sample
    assert sample.index.equals(data.index[~((data.id == 3) | (data.id == 2) & (data.period > 0))])
    assert [(loss.reason, len(loss.rows)) for loss in sample.losses] == [("missing", 2), ("after a gap", 5)]
    with pytest.raises(gv.InputError, match="as for id 2 in period 1"):
        model("a ~ l1", data, missing="raise")
