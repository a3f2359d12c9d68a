import numpy as np
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression

from gpsvar.data.intake import read_formula
from gpsvar.data.learner import fit_out_of_fold, read_learner


def test_fold_models_predict_changed_covariates_as_least_squares_does(sample):
    rows = read_formula("a ~ x1", sample, kinds=("binary",)).sample
    x, y = rows.covariates.values, sample.y.to_numpy()
    learner = read_learner(rows, LinearRegression(), folds=3, seed=0)
    fitted = fit_out_of_fold(learner, rows, x, y, rows.treatment, name="y", columns=["x1"])
    for k in range(3):
        held, train = fitted.fold == k, (fitted.fold != k) & (rows.treatment == 1)
        assert_allclose(fitted.predict(x + 2)[held], np.polyval(np.polyfit(x[train, 0], y[train], 1), x[held, 0] + 2))
