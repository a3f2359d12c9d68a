"""What is left out is counted in a warning and in the summary."""

import numpy as np
import pandas as pd
import pytest

import gpsvar as gv
from tests.analyses import TERMS, analyse, assert_same, estimate, fit, numbers


@pytest.mark.parametrize("column", ["x1", "region", "site", "sw"])
def test_missing_values_are_dropped_before_any_transform(sample, kind, column):
    gaps = sample.x1 > 1.5
    options = {"terms": "bs(x1, df=4) + center(x2) + region", "cluster": "site", "sampling_weights": "sw"}
    with pytest.warns(gv.GpsvarWarning, match=f"{gaps.sum()} in '{column}'"):
        result = analyse(kind, sample.assign(**{column: sample[column].mask(gaps)}), **options)
    assert_same(result, analyse(kind, sample[~gaps], **options))


def test_empty_rows_and_blank_text(sample, kind):
    padded = sample.reindex(range(603))
    padded.loc[0, "region"] = " "
    with pytest.warns(gv.GpsvarWarning, match="4 of 603 rows") as caught:
        design = fit(kind, padded).weight()
    assert caught[0].filename.endswith("analyses.py")
    assert_same(design.weights, np.r_[0, fit(kind, sample[1:]).weight().weights, 0, 0, 0])
    assert "4 of 603 rows" in str(estimate(design).summary())


def test_one_mask_covers_the_variance_formula(sample):
    data = sample.assign(z=sample.sw.mask(sample.id <= 5))
    with pytest.warns(gv.GpsvarWarning, match="5 in 'z'"):
        results = fit("dose", data, variance="~ z")
    assert_same(results.params, fit("dose", data[5:], variance="~ z").params)
    assert "z" in results.weight().balance().table.index


def test_missing_can_raise(sample, kind):
    with pytest.raises(gv.InputError, match=r"1 in 'x2'.*Fill"):
        fit(kind, sample.assign(x2=sample.x2.mask(sample.id == 1)), missing="raise")


def test_missing_outcomes_stay_in_the_target_population(sample, kind):
    # With no noise the outcome model is exact, so the estimate is its mean over everyone.
    data = sample.assign(y=sample.x1.mask(sample.x1 > 0.5))
    with pytest.warns(gv.GpsvarWarning, match=f"'y' is missing in {(sample.x1 > 0.5).sum()} rows"):
        result = estimate(fit(kind, data).weight())
    assert_same(numbers(result)[:2, 0], sample.x1.mean())


def test_zero_sampling_weights(sample, kind):
    with pytest.warns(gv.GpsvarWarning, match="50 rows with a sampling weight"):
        result = analyse(kind, sample.assign(sw=sample.sw * (sample.id > 50)), sampling_weights="sw")
    assert_same(result, analyse(kind, sample[50:], sampling_weights="sw"))


@pytest.mark.parametrize("design", ["weight", "match", "stratify"])
def test_zero_person_time(sample, design):
    def rate(data):
        made = getattr(gv.from_scores(f"a ~ {TERMS}", data, "risk"), design)()
        return numbers(made.effect("event", person_time="time"))

    data = sample.assign(time=sample.sw * (sample.id > 50))
    with pytest.warns(gv.GpsvarWarning, match="50 rows with a person-time"):
        result = rate(data)
    assert_same(result, rate(data[50:]))


def test_incomplete_new_rows_predict_nan(sample, kind):
    new = sample[:3].assign(region=["east", None, "west"])
    assert list(pd.isna(fit(kind, sample).predict(new))) == [False, True, False]
