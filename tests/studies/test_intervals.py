import numpy as np
import pandas as pd
import pytest

import gpsvar as gv
from gpsvar.studies.intervals import ANSWER, attempt, summarize


def test_the_summary_is_over_the_answers_given():
    answers = [[2, 1, 0, 4], [-2, 2, -3, -1], [1, 3, np.nan, np.nan], [np.nan] * 4]
    runs = pd.DataFrame(answers, columns=ANSWER).assign(case="one", rep=range(4), truth=1)
    expected = {"refused": 1, "bias": -2 / 3, "sd": np.sqrt(13 / 3), "rmse": np.sqrt(10 / 3), "worst": 3}
    expected |= {"std_err": 2, "coverage": 1 / 3, "length": 3}
    assert summarize(runs, ["case"]).loc["one"].to_dict() == pytest.approx(expected)


def test_a_fault_is_not_taken_for_a_refusal():
    def analysis(error):
        raise error

    assert np.isnan(attempt(lambda: analysis(gv.InputError()))[0]["estimate"])
    with pytest.raises(np.linalg.LinAlgError):
        attempt(lambda: analysis(np.linalg.LinAlgError()))
