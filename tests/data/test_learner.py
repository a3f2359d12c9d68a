import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression

import gpsvar as gv
from gpsvar.data.learner import fit_out_of_fold, read_learner
from gpsvar.data.sample import RowOptions, read_formula


def test_fold_models_predict_changed_covariates_as_least_squares_does(sample):
    rows = read_formula("a ~ x1", sample, kinds=("binary",)).sample
    x, y = rows.covariates.values, sample.y.to_numpy()
    learner = read_learner(rows, LinearRegression(), folds=3, seed=0)
    fitted = fit_out_of_fold(learner, rows, x, y, rows.treatment, name="y", columns=["x1"])
    for k in range(3):
        held, train = fitted.fold == k, (fitted.fold != k) & (rows.treatment == 1)
        assert_allclose(fitted.predict(x + 2)[held], np.polyval(np.polyfit(x[train, 0], y[train], 1), x[held, 0] + 2))


@pytest.mark.parametrize("cluster", ["site", "region"])
def test_a_learner_can_adjust_for_sites_that_lie_within_clusters(cluster):
    rng, site = np.random.default_rng(0), np.arange(1200) % 12
    data = pd.DataFrame({"site": site, "region": site // 2, "x": rng.normal(size=1200)})
    data["dose"] = site + rng.normal(size=1200)
    fit = gv.cross_fit("dose ~ x + C(site)", data, LinearRegression(), folds=3, cluster=cluster, variance="~ 1")
    assert np.abs(fit.fittedvalues - site).mean() < 0.2  # a site that was never seen would get the mean, 3 away

    rows = read_formula("dose ~ x", data, RowOptions(cluster=cluster)).sample
    learner = read_learner(rows, LinearRegression(), folds=3, seed=0)
    fitted = fit_out_of_fold(learner, rows, rows.covariates.values, site, rows.weights, name="y", columns=["x"])
    assert (pd.Series(fitted.fold).groupby(data[cluster]).nunique() == 1).all()


def test_a_subgroup_with_no_covariate_that_varies_has_no_estimate(sample):
    data = sample.assign(g=np.arange(len(sample)) % 2)
    design = gv.PropensityModel.from_formula("a ~ g", data).fit().weight()
    with pytest.raises(gv.InputError, match="In the subgroup g = 0: A learner needs covariates"):
        design.effect("y", by="g", learner=LinearRegression())
    design = gv.PropensityModel.from_formula("a ~ I(g * x1)", data).fit().weight()
    assert design.effect("y", by="g", learner=LinearRegression()).estimate.isna().tolist() == [True, False]


def test_a_learner_needs_a_column_and_a_dose_is_one(sample):
    with pytest.raises(gv.InputError, match="A learner needs covariates"):
        gv.cross_fit("dose ~ 1", sample, LinearRegression())
    design = gv.GPSModel.from_formula("dose ~ 1", sample).fit().weight()
    learned, plain = design.trend("y", learner=LinearRegression()), design.trend("y ~ 1")
    # With nothing to adjust for, both estimate the unadjusted slope from the same rows.
    assert abs(learned.estimate - plain.estimate) < plain.std_err
