"""What gpsvar assumes of scikit-learn and statsmodels."""

import joblib
import numpy as np
import pytest
import sklearn
from scipy import stats
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import StackingClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier
from statsmodels.graphics.regressionplots import plot_fit

import gpsvar as gv
from tests.effects.cohorts import cohort

DATA = cohort(300)[0].assign(
    sw=1 + np.arange(300) % 3, site=np.arange(300) % 8, sex=lambda d: np.where(d.z > 0, "F", "M")
)
TREE = DecisionTreeClassifier(min_samples_leaf=20)


def scores(learner, **options):
    return gv.cross_fit("a ~ x + sex", DATA, learner, folds=3, sampling_weights="sw", **options).scores


@pytest.mark.parametrize(
    "learner",
    [
        StackingClassifier([("linear", LogisticRegression()), ("tree", TREE)], cv=2),
        GridSearchCV(TREE, {"max_depth": [1, 2, 3]}, cv=KFold(3, shuffle=True)),
    ],
)
def test_ensembles_and_shuffled_searches_repeat(learner):
    assert scores(learner).equals(scores(learner))


def test_metadata_routing_changes_nothing():
    pipeline = make_pipeline(StandardScaler(), LogisticRegression())
    with sklearn.config_context(enable_metadata_routing=True):
        routed = scores(pipeline)
    assert routed.equals(scores(pipeline))


def test_the_config_reaches_the_workers():
    def check(x):
        assert sklearn.get_config()["working_memory"] == 77
        return x

    with sklearn.config_context(working_memory=77), joblib.parallel_config("threading"):
        assert len(scores(make_pipeline(FunctionTransformer(check), LogisticRegression()), n_jobs=2)) == 300


def test_an_outcomes_learner_gets_named_columns():
    design = gv.PropensityModel.from_formula("a ~ x + z", DATA).fit().weight()
    named = make_pipeline(make_column_transformer(("passthrough", ["x"])), LinearRegression())
    assert design.effect("y", learner=named).estimate == pytest.approx(
        design.effect("y ~ x", learner=LinearRegression()).estimate
    )


def test_a_selector_of_text_must_not_drop_the_factors():
    text = OneHotEncoder(), make_column_selector(dtype_include=object)
    with pytest.raises(gv.InputError, match="passthrough"):
        scores(make_pipeline(make_column_transformer((StandardScaler(), ["x"]), text), LogisticRegression()))
    numbers = "passthrough", make_column_selector(dtype_include="number")
    np.testing.assert_allclose(
        scores(make_pipeline(make_column_transformer(numbers, text), LogisticRegression())),
        scores(LogisticRegression()),
    )


def test_predictions_and_margins_have_the_clusters_degrees_of_freedom():
    fit, t = gv.PropensityModel.from_formula("a ~ x", DATA, cluster="site").fit(), stats.t.ppf(0.975, 7)
    linear = fit.get_prediction(DATA[:3]).linpred
    np.testing.assert_allclose(
        fit.get_prediction(DATA[:3]).conf_int()[:, 1], 1 / (1 + np.exp(-linear.predicted_mean - t * linear.se_mean))
    )
    margins = fit.get_margeff()
    np.testing.assert_allclose(margins.conf_int()[:, 1], margins.margeff + t * margins.margeff_se)
    np.testing.assert_allclose(margins.pvalues, 2 * stats.t.sf(abs(margins.tvalues), 7))


@pytest.mark.parametrize(
    ("model", "treatment"), [(gv.PropensityModel, "a"), (gv.GPSModel, "dose"), (gv.MultinomialModel, "site")]
)
def test_predict_takes_statsmodels_name_for_new_rows(model, treatment):
    fit = model.from_formula(f"{treatment} ~ x", DATA).fit()
    assert fit.predict(exog=DATA[:5]).equals(fit.predict(DATA[:5]))


@pytest.mark.parametrize(("model", "treatment"), [(gv.PropensityModel, "a"), (gv.GPSModel, "dose")])
def test_statsmodels_plots_keep_the_rows_in_order(model, treatment):
    fit = model.from_formula(f"{treatment} ~ x", DATA.sort_values("z")).fit()
    _, fitted = plot_fit(fit, "x", vlines=False).axes[0].lines[1].get_data()
    assert (np.diff(fitted) > 0).all()
