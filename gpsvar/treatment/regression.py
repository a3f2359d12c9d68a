"""The regression behind propensity scores: a logit, a probit or a multinomial logit of the arms.

With K arms it has a linear predictor ηₖ = x'βₖ for each arm but the first, and maximizes Σ w·log P(own arm | x).
It is the first stage of some scores, or on earlier scores their calibration. `ScoreRegression` has its numbers,
and `RegressionResults` and `BinaryResults` present them as statsmodels does.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.discrete.discrete_margins import DiscreteMargins
from statsmodels.genmod import families
from statsmodels.genmod.generalized_linear_model import GLM, GLMResults, GLMResultsWrapper

from gpsvar.data.errors import InputError, check_option, warn
from gpsvar.data.formula.limits import check_dense
from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.sample import ModelData, Sample
from gpsvar.description.treatment import Origin
from gpsvar.inference.coefficients import in_raw_terms, sandwich, variances, whole_inverse
from gpsvar.inference.influence import Chain, Regression, ScoreModel
from gpsvar.inference.sampling import sampling_of
from gpsvar.numerics.arrays import FloatArray, to_array
from gpsvar.numerics.families import LOGIT, PROBIT
from gpsvar.numerics.glm import fit_glm
from gpsvar.numerics.linalg import Square, gram, inverse, on_diagonal, rowwise_product
from gpsvar.numerics.multinomial import fit_multinomial, softmax
from gpsvar.numerics.newton import Maximum
from gpsvar.numerics.parallel import one_thread
from gpsvar.numerics.partly_sparse import Block
from gpsvar.report.summary import Summary
from gpsvar.stages import ScoreFit, two_arms
from gpsvar.treatment.base import Refit, TreatmentModel, check_predictable, layout_facts
from gpsvar.treatment.labelled import Labelled, marginal_effects, new_rows, stock_method
from gpsvar.treatment.separation import Isolation, in_any_arm, isolated_by_fit, report_isolation

_LINKS = {"logit": families.links.Logit, "probit": families.links.Probit}


@dataclass(frozen=True, eq=False)
class ScoreRegression:
    """A fitted regression of the arms. Its covariances run through one arm's coefficients, and then the next's."""

    sample: Sample
    matrix: Matrix
    link: str  # "logit", "probit" or "multinomial"
    maximum: Maximum
    chances: FloatArray  # rows by arms
    stage: ScoreModel  # its estimating equations, which an effect's standard error carries
    expected_information: Square | None = None  # where it is not the observed one

    @property
    def coef(self) -> FloatArray:
        """The coefficients of the standardized columns, with a row for each arm but the first."""
        return self.maximum.coef.reshape(-1, len(self.matrix.columns))

    @property
    def params(self) -> FloatArray:
        """The same for the matrix's own columns."""
        return self.coef @ self.matrix.standardized.to_raw.T

    def params_by_arm(self) -> pd.DataFrame:
        """`params`, labelled, with a column for each arm but the first."""
        return pd.DataFrame(self.params.T, index=self.matrix.names, columns=list(self.sample.levels.values())[1:])

    @cached_property
    @one_thread
    def isolation(self) -> Isolation:
        """The rows that it predicts perfectly."""
        sample = self.sample
        if not sample.several_arms:
            return isolated_by_fit(self.matrix, sample, self.chances[:, 1], self.maximum.coef)
        coef = np.pad(self.coef, ((1, 0), (0, 0)))
        against_average = coef - coef.mean(axis=0)
        return in_any_arm(
            isolated_by_fit(self.matrix, sample.one_against_rest(arm), self.chances[:, arm], against_average[arm])
            for arm in sample.levels
        )

    def report(self) -> tuple[str, ...]:
        """Warn of separation and of a failure to converge. Gives the notes for later stages to repeat."""
        notes = report_isolation(self.sample, self.isolation)
        if not self.maximum.converged:
            notes += (warn(f"The model of {self.sample.name!r} did not converge, so its estimates cannot be trusted."),)
        return notes

    def first_stage(self) -> ScoreFit:
        """What a design needs of it."""
        sample = self.sample
        refit = Refit(ModelData(sample, self.matrix, None), (partial(_refitted, link=self.link),))
        return ScoreFit(
            sample,
            self.chances,
            Chain(sample, (self.stage,)),
            learned=False,
            isolated=self.isolation.rows,
            isolating_terms=self.isolation.terms,
            notes=self.report(),
            without=refit,
            origin=Origin(self.link),
        )

    @cached_property
    def covariance(self) -> FloatArray:
        """The covariance of `params`, as the inverse information."""
        return in_raw_terms(self._to_raw, self._inverse_information.__matmul__)

    @cached_property
    def variances(self) -> FloatArray:
        """The diagonal of that, which a large model can give without the whole."""
        return variances(self._to_raw, self._inverse_information)

    @cached_property
    @one_thread
    def robust_covariance(self) -> FloatArray:
        """The sandwich, under any sampling weights, clusters and strata."""
        equations = self.stage.regression.equations
        return sandwich(sampling_of(self.sample), equations, self.maximum.inverse, self._to_raw)

    @cached_property
    def _inverse_information(self) -> Square:
        observed = self.expected_information is None
        information = self.maximum.information if observed else self.expected_information
        if self.isolation.rows.any():
            return whole_inverse(information)
        return self.maximum.inverse if observed else inverse(information)

    @property
    def _to_raw(self) -> Square:
        return on_diagonal(*[self.matrix.standardized.to_raw] * len(self.coef))


@one_thread
def regress_arms(sample: Sample, matrix: Matrix, link: str) -> ScoreRegression:
    """Fit the regression of a sample's arms on a matrix, by Newton's method."""
    return {"logit": _logit, "probit": _probit, "multinomial": _multinomial_logit}[link](sample, matrix)


def _logit(sample: Sample, matrix: Matrix) -> ScoreRegression:
    x = matrix.standardized
    maximum = fit_glm(x, sample.treatment, sample.weights, LOGIT)
    scores = LOGIT.mean(rowwise_product(x, maximum.coef))

    stage = ScoreModel(Regression(x, maximum.inverse, sample.weights * (sample.treatment - scores)))
    return ScoreRegression(sample, matrix, "logit", maximum, two_arms(scores), stage)


def _probit(sample: Sample, matrix: Matrix) -> ScoreRegression:
    x = matrix.standardized
    maximum = fit_glm(x, sample.treatment, sample.weights, PROBIT)
    eta = rowwise_product(x, maximum.coef)
    scores = PROBIT.mean(eta)

    eta = eta.clip(-30, 30)  # much further out, the normal's tail underflows
    logit_slope = PROBIT.slope(eta) / (PROBIT.mean(eta) * PROBIT.mean(-eta))
    residuals = sample.weights * (sample.treatment - scores) * logit_slope
    stage = ScoreModel(Regression(x, maximum.inverse, residuals), logit_slope)
    expected = gram(x, sample.weights * logit_slope * PROBIT.slope(eta))  # statsmodels' errors are from this
    return ScoreRegression(sample, matrix, "probit", maximum, two_arms(scores), stage, expected)


def _multinomial_logit(sample: Sample, matrix: Matrix) -> ScoreRegression:
    x = matrix.standardized
    arms = sample.treatment.astype(np.intp)
    maximum = fit_multinomial(x, arms, sample.weights)
    log_odds = np.array([rowwise_product(x, coef) for coef in maximum.coef.reshape(-1, x.shape[1])])
    chances = softmax(log_odds)

    in_later_arm = arms == np.arange(1, len(sample.levels))[:, None]
    residuals = sample.weights * (in_later_arm - chances[1:])
    stage = ScoreModel(Regression(x, maximum.inverse, residuals.T))
    return ScoreRegression(sample, matrix, "multinomial", maximum, chances.T, stage)


def _refitted(model_data: ModelData, link: str) -> ScoreFit:
    return regress_arms(model_data.sample, model_data.mean, link).first_stage()


def read_cov_type(sample: Sample, cov_type: str | None) -> str:
    """By default the inverse information, unless sampling weights or clusters call for the sandwich."""
    if cov_type is None:
        return "nonrobust" if sample.clusters is None and np.ptp(sample.weights) == 0 else "robust"
    check_option("cov_type", cov_type, ("robust", "nonrobust"))
    return cov_type


def score_facts(fit: ScoreFit) -> dict[str, Any]:
    """The lines with which any summary of scores begins."""
    sample = fit.sample
    counts = np.bincount(sample.treatment.astype(np.intp))
    facts: dict[str, Any] = {"Treatment": sample.name, "Rows": len(sample)}
    if sample.several_arms:
        scores = fit.chances
        facts["Arms"] = ", ".join(f"{level} ({counts[arm]:,})" for arm, level in sample.levels.items())
    else:
        scores = fit.scores
        facts["Treated"] = int(counts[1])
    return facts | {
        **layout_facts(sample),
        "Survey strata": sample.n_survey_strata,
        "Scores": f"{scores.min():.4g} to {scores.max():.4g}",
    }


class RegressionResults(Labelled):
    """Mixin for the statsmodels results of a `ScoreRegression`, of two arms or of more."""

    _fit: ScoreFit
    _regression: ScoreRegression

    def _set_inference(self, cov_type: str) -> None:
        """To be called after statsmodels' constructor, whose choices it replaces."""
        del self.normalized_cov_params  # it is computed on first use
        self.cov_type = cov_type
        df = sampling_of(self._fit.sample).df if cov_type == "robust" else np.inf
        if np.isfinite(df):
            self.use_t = True
            self.df_resid_inference = df

    @property
    def _stock(self) -> Any:
        """The same fit as statsmodels' own wrapped results, on a dense matrix."""
        raise NotImplementedError

    @cached_property
    def normalized_cov_params(self) -> FloatArray:
        return self._regression.covariance

    @property
    def cov_params_default(self) -> FloatArray:
        return self._regression.robust_covariance if self.cov_type == "robust" else self._regression.covariance

    @property
    def _variances(self) -> FloatArray:
        return super()._variances if self.cov_type == "robust" else self._regression.variances

    @property
    def _has_plain_likelihood(self) -> bool:
        """Whether the χ² distributions of likelihood tests hold, as they do for independent rows of equal weight."""
        return self.cov_type == read_cov_type(self._fit.sample, None) == "nonrobust"

    def _check_plain_likelihood(self, test: str) -> None:
        if not self._has_plain_likelihood:
            raise InputError(
                f"{test} does not apply here: it needs independent rows of equal weight, and this fit has clusters, "
                "sampling weights or robust errors. Put the terms in the model, and use wald_test."
            )

    def score_test(self, *args: Any, **options: Any) -> Any:
        """A score test of further columns, with the arguments of statsmodels' method. It needs a nonrobust fit."""
        self._check_plain_likelihood("score_test")
        return self._stock.score_test(*args, **options)

    def get_margeff(
        self, at: str = "overall", method: str = "dydx", atexog: Any = None, dummy: bool = False, count: bool = False
    ) -> DiscreteMargins:
        """Marginal effects, as statsmodels' method gives them, but under any sampling weights and clusters."""
        df = self.df_resid_inference if self.use_t else None
        weights = self._fit.sample.weights
        return marginal_effects(self._stock._results, weights, df, at.lower(), method, atexog, dummy, count)

    def _summary(self, title: str, facts: Mapping[str, Any], tables: dict[str, pd.DataFrame]) -> Summary:
        fit = self._fit
        facts = {
            **score_facts(fit),
            **facts,
            "Covariance": self.cov_type,
            "Converged": self._regression.maximum.converged,
        }
        notes = [*fit.notes, *fit.sample.notes]
        if fit.isolated.any():
            notes.append("Separated terms have no finite coefficient: disregard their estimates and errors.")
        return Summary(title, facts, tables, notes)


class BinaryGLM(TreatmentModel, GLM):
    """A logit or probit model as a statsmodels GLM, for a propensity score or for its calibration."""

    # statsmodels' scratch array for its Hessian, which it would else hold from the start.
    _tmp_like_exog = property(lambda self: np.empty_like(self.exog), lambda self, given: None)

    def _set_up(self, model_data: ModelData, link: str) -> None:
        check_option("link", link, _LINKS)
        self.sample = sample = model_data.sample
        self.link_name = link
        family = families.Binomial(_LINKS[link]())
        self._start_statsmodels(sample.treatment, model_data, family=family, var_weights=sample.weights)
        self.initialize()
        self.data.const_idx = int(model_data.mean.standardized.constant.argmax()) if self.k_constant else None

    def initialize(self) -> None:
        """Count the degrees of freedom. The columns are known to be independent, so no rank is computed."""
        rows, columns = self.matrix.values.shape
        self.wnobs = rows
        self.df_model = columns - 1
        self.df_resid = rows - columns

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.endog_names}, {self.nobs:,} rows, {len(self.matrix.columns)} parameters>"

    def fit_regularized(self, *args: Any, **options: Any) -> None:
        """Not available: use ``cross_fit`` with a penalized classifier."""
        raise InputError("fit_regularized does not apply here. Use cross_fit with LogisticRegression.")

    def fit_constrained(self, *args: Any, **options: Any) -> None:
        """Not available: use ``from_scores`` with the scores of a constrained GLM."""
        raise InputError("fit_constrained does not apply here. Fit statsmodels' GLM, and use from_scores.")


def _labelled_rows(name: str) -> property:
    """An inherited attribute with a value for each row, as a Series."""

    def values(self: BinaryResults) -> pd.Series:
        return self.model.sample.series(getattr(super(BinaryResults, self), name), name)

    return property(values, doc=f"{name}, labelled.")


class BinaryResults(RegressionResults, GLMResults):
    """A fitted logit or probit model: a ``GLMResults`` with labels."""

    _title: str

    def __init__(self, model: BinaryGLM, regression: ScoreRegression, fit: ScoreFit, cov_type: str) -> None:
        self._regression = regression
        self._fit = fit
        GLMResults.__init__(self, model, pd.Series(regression.params[0], index=model.matrix.names), None, 1.0)
        self._set_inference(cov_type)

        self.converged = regression.maximum.converged
        self.method = "Newton"
        self.cov_kwds = {"description": f"Standard errors are {cov_type}."}
        self.fit_history = {"iteration": regression.maximum.iterations}

    @property
    def mu(self) -> FloatArray:
        return self._fit.scores.copy()

    @property
    def _terms(self) -> Mapping[str, Sequence[int]]:
        return self.model.matrix.terms

    @property
    def _stock(self) -> GLMResultsWrapper:
        sample = self._fit.sample
        return self._stock_of(
            GLM(
                sample.series(sample.treatment, sample.name),
                pd.DataFrame(self.model.exog, index=sample.index, columns=self.params.index),
                self.family,
                var_weights=sample.weights if np.ptp(sample.weights) else None,
            )
        )

    def _stock_of(self, model: GLM) -> GLMResultsWrapper:
        model.scale = 1.0
        results = GLMResults(model, self.params.to_numpy(), self.normalized_cov_params, 1.0, use_t=self.use_t)
        for name in ("cov_params_default", "cov_type", "cov_kwds", "method", "fit_history"):
            setattr(results, name, getattr(self, name))
        results.df_resid_inference = self._unlabelled.df_resid
        return GLMResultsWrapper(results)

    @property
    def _results(self) -> GLMResults:
        """What statsmodels' plots unwrap, and then index by position."""
        return self._stock._results

    get_distribution = stock_method(GLMResults, "get_distribution")
    get_influence = stock_method(GLMResults, "get_influence")
    plot_added_variable = stock_method(GLMResults, "plot_added_variable")
    plot_ceres_residuals = stock_method(GLMResults, "plot_ceres_residuals")
    plot_partial_residuals = stock_method(GLMResults, "plot_partial_residuals")
    summary2 = stock_method(GLMResults, "summary2")
    resid_anscombe = _labelled_rows("resid_anscombe")
    resid_deviance = _labelled_rows("resid_deviance")
    resid_pearson = _labelled_rows("resid_pearson")
    resid_response = _labelled_rows("resid_response")
    resid_working = _labelled_rows("resid_working")

    @property
    def fittedvalues(self) -> pd.Series:
        """The scores."""
        return self._fit.sample.series(self._fit.scores, "score")

    def _new_rows(self, data: Any) -> tuple[Block, pd.Index | None]:
        check_predictable(self._fit.sample)
        return new_rows(self.model.matrix, data)

    def predict(self, data: Any = None, *, which: str = "mean", exog: Any = None) -> pd.Series:
        """Scores for new data, or with ``which="linear"`` the linear predictor. An incomplete row gets NaN.

        `exog` is statsmodels' name for `data`.
        """
        check_option("which", which, ("mean", "linear"))
        data = exog if data is None else data
        if data is None:
            x, index = self.model.matrix.values, self._fit.sample.index
        else:
            x, index = self._new_rows(data)
        linear = x @ self.params.to_numpy()
        return pd.Series(self.family.fitted(linear) if which == "mean" else linear, index=index)

    def get_prediction(self, data: Any = None, **options: Any) -> Any:
        """Scores for new data with their intervals, as statsmodels' method gives them."""
        if data is None:
            stock = self._results
        else:  # statsmodels then reads none of the fit's rows, so two stand in for them
            x, index = self._new_rows(data)
            check_dense("get_prediction", *x.shape)
            data = pd.DataFrame(to_array(x), index)
            stock = self._stock_of(GLM(np.arange(2.0), np.eye(2, x.shape[1]), self.family, hasconst=False))._results
        stock.df_resid = stock.df_resid_inference  # it takes no notice of the latter
        return stock.get_prediction(data, **options)

    def summary(self, alpha: float = 0.05) -> Summary:
        """The coefficients, and the range of the scores."""
        facts = {"Link": self.model.link_name, "Log-likelihood": float(self.llf), "AIC": float(self.aic)}
        return self._summary(self._title, facts, {"": self._coefficient_frame(alpha)})
