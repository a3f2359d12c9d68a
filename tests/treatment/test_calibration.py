import numpy as np
import pytest
from scipy.special import expit, logit
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from statsmodels.genmod.generalized_linear_model import GLMResults
from statsmodels.nonparametric.smoothers_lowess import lowess

import gpsvar as gv
from tests.analyses import TERMS, assert_same, fit

FORMULA = f"a ~ {TERMS}"


@pytest.fixture
def risk(sample):
    return gv.from_scores(FORMULA, sample, "risk")


@pytest.mark.parametrize("method", ["logit", "platt"])
def test_coefficients_equal_rs(risk, expected, method):
    calibrated = risk.calibrate(method)
    assert isinstance(calibrated, GLMResults)
    assert_same(calibrated.params, expected["calibration"][method])


def test_platt_scores_equal_weightits(risk, expected_rows):
    assert_same(risk.calibrate("platt").scores, expected_rows.platt_score)


def test_a_correct_logistic_model_is_left_as_it_is(sample):
    model = fit("binary", sample)
    assert_same(model.calibrate().scores, model.scores, 1e-10)
    assert model.calibrate().weight().effect("y").std_err == pytest.approx(model.weight().effect("y").std_err)


def test_isotonic_equals_scikit_learns_but_for_the_ends(sample, risk):
    ours, theirs = risk.calibrate("isotonic").scores, IsotonicRegression().fit_transform(sample.risk, sample.a)
    inner = (ours > ours.min()) & (ours < ours.max())
    assert (theirs.min(), theirs.max()) == (0, 1)
    assert 0 < ours.min() < ours.max() < 1
    assert_same(ours[inner], theirs[inner])
    assert ours.mean() == pytest.approx(sample.a.mean())


@pytest.mark.parametrize("method", ["logit", "platt", "isotonic"])
def test_transform(sample, risk, method):
    calibrated = risk.calibrate(method)
    assert_same(calibrated.transform(sample.risk[::-1]).sort_index(), calibrated.scores)
    low, high = calibrated.transform([0, 1])
    assert 0 < low <= calibrated.scores.min() < calibrated.scores.max() <= high < 1
    with pytest.raises(gv.InputError, match="from 0 to 1"):
        calibrated.transform([45])


def test_check_equals_its_definitions(sample, risk, expected):
    check = risk.check_calibration()
    assert [check.intercept, check.slope] == pytest.approx(expected["calibration"]["logit"])
    assert check.brier == pytest.approx(((sample.a - sample.risk) ** 2).mean())
    for iterations in (0, 3):
        smooth = lowess(sample.a, sample.risk, it=iterations, return_sorted=False)
        ici = risk.check_calibration(robust_iterations=iterations).ici
        assert ici == pytest.approx(np.abs(smooth - sample.risk).mean(), abs=1e-4)


def test_scores_of_zero_and_one(sample):
    scores = sample.risk.mask(sample.risk < 0.3, 0).mask(sample.risk > 0.6, 1)
    given = gv.from_scores(FORMULA, sample, scores)
    wrong = (scores == 1 - sample.a).sum()
    with pytest.raises(gv.InputError, match=f"infinite in {wrong} rows.*Calibrate.*score_range"):
        given.weight()
    assert np.isfinite(given.weight(score_range=(0.01, 0.99)).effect("y").estimate)
    inner = scores[(scores > 0) & (scores < 1)]
    moved = gv.from_scores(FORMULA, sample, scores.clip(inner.min() / 2, (1 + inner.max()) / 2))
    assert_same(given.calibrate().scores, moved.calibrate().scores)
    assert_same(given.match().weights, moved.match().weights)
    assert f"({600 - len(inner)}) were moved" in str(given.calibrate().weight().effect("y").summary())


@pytest.mark.parametrize("method", ["logit", "platt", "isotonic"])
def test_scores_that_cannot_be_calibrated(sample, method):
    with pytest.raises(gv.InputError, match="separate the arms.*out-of-fold"):
        gv.from_scores(FORMULA, sample, (sample.a + sample.risk) / 2).calibrate(method)
    with pytest.raises(gv.InputError, match="nothing to calibrate"):
        gv.from_scores(FORMULA, sample, np.full(600, 0.3)).calibrate(method)


def test_calibration_undoes_a_deformation(sample):
    model = fit("binary", sample)
    assert_same(gv.from_scores(FORMULA, sample, expit(2 * logit(model.scores) + 1)).calibrate().scores, model.scores)


class Remembers(ClassifierMixin, BaseEstimator):
    """Scores 0.9 if it was fitted to a row with the same first covariate, and otherwise 0.1."""

    def fit(self, x, y):
        self.seen_, self.classes_ = x[:, 0], np.unique(y)
        return self

    def predict_proba(self, x):
        return np.where(np.isin(x[:, :1], self.seen_), [0.1, 0.9], [0.9, 0.1])

    predict = predict_proba


def test_no_row_is_scored_by_a_model_that_saw_it_or_its_cluster(sample):
    assert (gv.cross_fit("a ~ id", sample, Remembers()).scores == 0.1).all()
    assert (gv.cross_fit("a ~ site", sample, Remembers()).scores == 0.9).all()
    assert (gv.cross_fit("a ~ site", sample, Remembers(), cluster="site").scores == 0.1).all()


def test_a_pipeline_gets_the_sampling_weights(sample):
    data, learner = sample.assign(sw=1 + 3 * sample.a), make_pipeline(StandardScaler(), LogisticRegression())
    scores = gv.cross_fit(FORMULA, data, learner, sampling_weights="sw").scores
    assert np.abs(scores - fit("binary", data, sampling_weights="sw").scores).mean() < 0.02
    assert not hasattr(learner[-1], "coef_")


def test_the_seed_decides_the_folds_and_the_learner(sample):
    first, again, other = (
        gv.cross_fit(FORMULA, sample, RandomForestClassifier(3), folds=2, seed=seed).scores for seed in (0, 0, 1)
    )
    assert first.equals(again)
    assert not first.equals(other)


@pytest.mark.parametrize(
    ("learner", "options", "message"),
    [
        (LogisticRegression, {}, "Pass an instance"),
        (LinearSVC(), {}, "gives no probabilities"),
        (LinearRegression(), {}, "with a classifier"),
        (LogisticRegression(), {"variance": "~ x1"}, "for a dose"),
        (LogisticRegression(), {"folds": 1}, "at least 2"),
        (LogisticRegression(), {"cluster": "region"}, "only 3 clusters for 10 folds"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*has only 3 clusters")
def test_bad_learners(sample, learner, options, message):
    with pytest.raises(gv.InputError, match=message):
        gv.cross_fit(FORMULA, sample, learner, **options)


def test_reversed_scores_are_refused(sample):
    with pytest.raises(gv.InputError, match="1 - scores"):
        gv.from_scores(FORMULA, sample, 1 - sample.risk)


def test_a_search_over_a_pipeline_that_names_its_columns(sample):
    by_name = make_pipeline(make_column_transformer((StandardScaler(), ["x2"])), LogisticRegression())
    search = GridSearchCV(by_name, {"logisticregression__max_iter": [100]}, cv=2)
    plain = make_pipeline(StandardScaler(), LogisticRegression())
    options = {"folds": 2, "sampling_weights": "sw"}
    assert_same(
        gv.cross_fit(FORMULA, sample, search, **options).scores, gv.cross_fit("a ~ x2", sample, plain, **options).scores
    )
