import pytest

from gpsvar.studies.missing_data import dropout_coverage, imputation_study


@pytest.mark.slow
def test_dropout_biases_only_the_analyses_with_no_right_model():
    bias = dropout_coverage(reps=8)["bias"]["weights"].abs()
    assert list(bias.index[bias > 0.1]) == ["both wrong", "complete rows alone"]


@pytest.mark.slow
def test_pooling_widens_the_intervals_of_one_imputation():
    table = imputation_study(reps=2, n_jobs=1)
    errors = table["std_err"].unstack()
    assert (errors["pooled"] > errors["one imputation"]).all()
    assert table.loc[("curve", "pooled"), "rmse"] < table.loc[("curve", "complete rows"), "rmse"]
