import numpy as np
import pandas as pd
import pytest

import gpsvar as gv
from tests.analyses import fit


@pytest.mark.slow
def test_errors_agree_with_the_closed_forms(sample):
    def mean(data):
        return data.y.mean()

    plain = gv.bootstrap(mean, sample, reps=1000).summary_frame().iloc[0]
    assert (plain.estimate, plain.std_err) == pytest.approx((sample.y.mean(), sample.y.sem()), rel=0.06)
    assert plain.ci_upper - plain.ci_lower == pytest.approx(3.92 * plain.std_err, rel=0.06)
    totals = (sample.y - sample.y.mean()).groupby(sample.site).sum()
    clustered = gv.bootstrap(mean, sample, reps=1000, cluster="site").summary_frame().iloc[0]
    assert clustered.std_err == pytest.approx(np.linalg.norm(totals) / 600, rel=0.06)


@pytest.mark.slow
def test_a_whole_analysis_agrees_with_its_sandwich(sample):
    def analysis(data):
        return fit("binary", data).calibrate("platt").weight().effect("y").summary_frame()

    frame = gv.bootstrap(lambda data: analysis(data)["estimate"], sample, reps=200).summary_frame()
    pd.testing.assert_series_equal(frame.std_err, analysis(sample).std_err, rtol=0.12)


def test_failures_are_counted(sample):
    def fragile(data):
        return (
            fit("binary", data[data.id <= 2].assign(a=lambda d: d.id - 1), "1").nobs
            if (data.id == 3).sum() > 1
            else 1.0
        )

    with pytest.warns(gv.GpsvarWarning, match="replicates failed"):
        result = gv.bootstrap(fragile, sample, reps=50)
    assert result.failed == 50 - len(result.replicates) > 0
    assert f"{result.failed} of 50" in str(result.summary())


def test_bad_analyses(sample):
    with pytest.raises(gv.InputError, match="not a Effect"):
        gv.bootstrap(lambda data: fit("binary", data).weight().effect("y"), sample)
    with pytest.raises(gv.InputError, match="fix doses="):
        gv.bootstrap(lambda d: fit("dose", d).weight().dose_response("y").summary_frame().estimate, sample, reps=3)


def test_a_series_from_outside_is_never_misaligned(sample):
    with pytest.raises(gv.InputError, match="ambiguous"):
        gv.bootstrap(lambda data: gv.from_scores("a ~ x1", data, sample.risk).scores.mean(), sample, reps=3)
