"""What gpsvar assumes of scikit-learn and statsmodels."""

import inspect

import joblib
import numpy as np
import pytest
import sklearn
from scipy import stats
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import BaggingClassifier, StackingClassifier, VotingClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier
from statsmodels.graphics.regressionplots import plot_fit

import gpsvar as gv
from tests.estimators.cohorts import cohort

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
    by_place = make_pipeline(FunctionTransformer(lambda columns: columns[:, :1]), LinearRegression())
    assert design.effect("y", learner=named).estimate == pytest.approx(design.effect("y", learner=by_place).estimate)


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


class Weighed(LogisticRegression):
    def fit(self, X, y, sample_weight=None):
        assert np.ptp(sample_weight) > 0
        return super().fit(X, y, sample_weight)


LINE = make_pipeline(StandardScaler(), Weighed())


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize(
    "learner",
    [
        StackingClassifier([("line", LINE), ("tree", TREE)], Weighed(), cv=2),
        make_pipeline(StandardScaler(), StackingClassifier([("line", LINE)], cv=2)),
        VotingClassifier([("line", GridSearchCV(LINE, {}, cv=2, scoring="neg_log_loss"))], voting="soft"),
        GridSearchCV(BaggingClassifier(LINE, 2), {}, cv=2),
        CalibratedClassifierCV(LINE, cv=2),
    ],
)
def test_weights_reach_a_pipeline_within_an_ensemble(learner, routing):
    with sklearn.config_context(enable_metadata_routing=routing):
        assert scores(learner).between(0, 1).all()


def test_an_ensemble_of_one_pipeline_is_that_pipeline():
    np.testing.assert_allclose(scores(VotingClassifier([("line", LINE)], voting="soft")), scores(LINE))


def test_a_member_that_takes_no_weights_is_refused():
    with pytest.raises(gv.InputError, match="KNeighborsClassifier takes no sample_weight"):
        scores(StackingClassifier([("line", LINE), ("near", make_pipeline(KNeighborsClassifier()))]))


SURVEY = DATA.assign(sw=1 + 3 * (DATA.x.abs() > 1), arm=DATA.a + (DATA.z > 0.5), income=1e5 * DATA.x)
REPEATED = SURVEY.loc[SURVEY.index.repeat(SURVEY.sw)]


def weighted_and_repeated(model, treatment, **options):
    formula = f"{treatment} ~ income + I(site > 3)"
    weighted = model.from_formula(formula, SURVEY, sampling_weights="sw", **options).fit(cov_type="nonrobust")
    return weighted, model.from_formula(formula, REPEATED, **options).fit()


@pytest.mark.parametrize(
    "options",
    [{}, {"at": "mean"}, {"at": "median"}, {"method": "eydx"}, {"dummy": True}, {"atexog": {1: 1}}, {"at": "zero"}],
    ids=str,
)
@pytest.mark.parametrize(("model", "treatment"), [(gv.PropensityModel, "a"), (gv.MultinomialModel, "arm")])
def test_weighted_margins_are_those_of_repeated_rows(model, treatment, options):
    ours, theirs = (fit.get_margeff(**options) for fit in weighted_and_repeated(model, treatment))
    np.testing.assert_allclose(ours.margeff, theirs.margeff, rtol=1e-5)
    np.testing.assert_allclose(ours.margeff_se, theirs.margeff_se * SURVEY.sw.mean() ** 0.5, rtol=1e-4)
    assert ours.summary_frame().shape == theirs.summary_frame().shape


def test_a_weighted_multinomial_likelihood_is_that_of_repeated_rows():
    (ours, theirs), scale = weighted_and_repeated(gv.MultinomialModel, "arm"), SURVEY.sw.mean()
    stock, params = theirs._stock, 1.1 * ours.params.to_numpy()
    for name in ("loglike", "score", "hessian"):
        np.testing.assert_allclose(scale * getattr(ours.model, name)(params), getattr(stock.model, name)(params))
    np.testing.assert_allclose(scale * ours.pred_table(), stock.pred_table())
    np.testing.assert_allclose(theirs.resid_pearson, stock.resid_pearson)
    assert f"{ours.prsquared:.3f}" in str(ours.summary2())


@pytest.mark.parametrize("options", [{}, {"sampling_weights": "sw", "cluster": "site"}], ids=["plain", "survey"])
@pytest.mark.parametrize(
    ("model", "treatment"), [(gv.PropensityModel, "a"), (gv.GPSModel, "dose"), (gv.MultinomialModel, "arm")]
)
def test_every_inherited_name_works_or_says_that_it_does_not_apply(model, treatment, options):
    fit = model.from_formula(f"{treatment} ~ x", SURVEY, **options).fit()
    given = {"r_matrix": np.eye(fit.params.size)[1:], "crit": "aic", "exog_extra": SURVEY[["z"]].to_numpy()}
    bases = [kind for kind in type(fit).__mro__ if kind.__module__.startswith("statsmodels")]
    names = {name for kind in bases for name in vars(kind) if not name.startswith(("_", "plot"))}
    for name in names - {"initialize", "load", "save", "margeff"}:
        try:
            if inspect.ismethod(value := getattr(fit, name)):
                takes = {"exog_extra"} if name == "score_test" else inspect.signature(value).parameters
                value(**{key: given[key] for key in takes if key in given and name != "cov_params"})
        except gv.InputError as error:
            assert "does not apply" in str(error)
