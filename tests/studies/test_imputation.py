import pytest

from gpsvar.studies.imputation import imputation_study


@pytest.mark.slow
def test_pooling_widens_the_intervals_of_one_imputation():
    table = imputation_study(reps=2, n_jobs=1)
    errors = table["std_err"].unstack()
    assert (errors["pooled"] > errors["one imputation"]).all()
    assert table.loc[("curve", "pooled"), "rmse"] < table.loc[("curve", "complete rows"), "rmse"]
