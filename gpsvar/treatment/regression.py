"""A statsmodels GLM on checked rows, for a propensity score or for its calibration."""

import functools
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from statsmodels.genmod import families
from statsmodels.genmod.generalized_linear_model import GLM, GLMResults, GLMResultsWrapper

from gpsvar.data.errors import InputError, check_option, warn
from gpsvar.data.formula.limits import check_dense
from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.sample import ModelData, Sample
from gpsvar.description.treatment import Origin
from gpsvar.inference.chain import Chain, Regression, ScoreModel
from gpsvar.inference.coefficients import in_raw_terms, sandwich, variances, whole_inverse
from gpsvar.inference.sampling import sampling_of
from gpsvar.numerics.arrays import FloatArray, to_array
from gpsvar.numerics.families import LOGIT, PROBIT
from gpsvar.numerics.glm import fit_glm
from gpsvar.numerics.linalg import Square, gram, inverse, on_diagonal, rowwise_product
from gpsvar.numerics.multinomial import fit_multinomial, softmax
from gpsvar.numerics.parallel import one_thread
from gpsvar.report.summary import Summary
from gpsvar.stages import ScoreFit, two_arms
from gpsvar.treatment.base import LazyExog, Refit
from gpsvar.treatment.labelled import Labelled, default_cov_type, marginal_effects, new_rows, score_test, stock_method
from gpsvar.treatment.separation import isolated_by_fit, report_isolation

_LINKS = {"logit": families.links.Logit, "probit": families.links.Probit}


class BinaryGLM(LazyExog, GLM):
    """A logit or probit model. Its results read `sample`, `matrix` (the labelled columns) and `link_name`."""

    # statsmodels' scratch array for its Hessian, which it would else hold from the start.
    _tmp_like_exog = property(lambda self: np.empty_like(self.exog), lambda self, given: None)

    @classmethod
    def from_intake(cls, intake: ModelData, link: str) -> Self:
        """The model of rows that have been read and checked already."""
        model = cls.__new__(cls)
        model._set_up(intake, link)
        return model

    def _set_up(self, intake: ModelData, link: str) -> None:
        check_option("link", link, _LINKS)
        self.sample, self.link_name, family = intake.sample, link, families.Binomial(_LINKS[link]())
        self._start(self.sample.treatment, intake.mean, family=family, var_weights=self.sample.weights)
        self.initialize()
        constant = np.flatnonzero(intake.mean.standardized.constant)
        self.k_constant = self.data.k_constant = constant.size
        self.data.const_idx = int(constant[0]) if constant.size else None
        self.data.ynames, self.data.xnames = intake.sample.name, intake.mean.names

    def initialize(self) -> None:
        """Count the degrees of freedom. The columns are known to be independent, so no rank is computed."""
        self.wnobs, columns = self.matrix.values.shape
        self.df_model, self.df_resid = columns - 1, self.wnobs - columns

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.endog_names}, {self.nobs:,} rows, {len(self.matrix.columns)} parameters>"

    def fit_regularized(self, *args: Any, **options: Any) -> None:
        """Not available: use ``cross_fit`` with a penalized classifier."""
        raise InputError("fit_regularized does not apply here. Use cross_fit with LogisticRegression.")

    def fit_constrained(self, *args: Any, **options: Any) -> None:
        """Not available: use ``from_scores`` with the scores of a constrained GLM."""
        raise InputError("fit_constrained does not apply here. Fit statsmodels' GLM, and use from_scores.")


# A fitted GLM for a binary treatment: statsmodels' results, labelled.


def _labelled_rows(name: str) -> property:
    return property(
        lambda self: self._fit.sample.series(getattr(super(BinaryResults, self), name), name), doc=f"{name}, labelled."
    )


def score_facts(fit: ScoreFit) -> dict[str, Any]:
    """The lines with which any summary of scores begins."""
    sample, scores = fit.sample, fit.chances if fit.sample.several_arms else fit.scores
    counts = np.bincount(sample.treatment.astype(np.intp))
    arms = ", ".join(f"{level} ({counts[arm]:,})" for arm, level in sample.levels.items())
    return {
        "Treatment": sample.name,
        "Rows": len(sample),
        **({"Arms": arms} if sample.several_arms else {"Treated": int(counts[1])}),
        "Clusters": sample.n_clusters,
        "Survey strata": sample.n_survey_strata,
        "Scores": f"{scores.min():.4g} to {scores.max():.4g}",
    }


def score_headline(fit: ScoreFit) -> str:
    return "{Treatment}, {Rows:,} rows, scores from {Scores}".format_map(score_facts(fit))


class BinaryResults(Labelled, GLMResults):
    """A fitted logit or probit model: a ``GLMResults`` with labels."""

    _title: str

    @one_thread
    def __init__(self, model: BinaryGLM, cov_type: str | None) -> None:
        sample, matrix, x = model.sample, model.matrix, model.matrix.standardized
        family, y, weights = LOGIT if model.link_name == "logit" else PROBIT, sample.treatment, sample.weights
        cov_type = default_cov_type(sample, cov_type)
        maximum = fit_glm(x, y, weights, family)
        eta = rowwise_product(x, maximum.coef)
        scores = family.mean(eta)
        isolated, names = isolated_by_fit(matrix, sample, scores, maximum.coef)
        notes = report_isolation(sample, isolated, names)
        self.converged = maximum.converged
        if not self.converged:
            notes += (warn(f"The model of {sample.name!r} did not converge, so its estimates cannot be trusted."),)

        logit_slope, information = None, maximum.information
        if family is PROBIT:
            bounded = eta.clip(-30, 30)
            logit_slope = PROBIT.slope(bounded) / (PROBIT.mean(bounded) * PROBIT.mean(-bounded))
            information = gram(x, weights * logit_slope * PROBIT.slope(bounded))  # expected, as statsmodels has it
        self._regression = Regression(
            x, maximum.inverse, weights * (y - scores) * (1 if logit_slope is None else logit_slope)
        )
        chain = Chain(sample, (ScoreModel(self._regression, logit_slope),))
        again = Refit(ModelData(sample, matrix, None), (functools.partial(_scores, link=model.link_name),))
        self._fit = ScoreFit(sample, two_arms(scores), chain, False, isolated, names, notes=notes, without=again)
        self._fit = self._fit.made_by(Origin(model.link_name))

        self._information = information
        GLMResults.__init__(self, model, pd.Series(x.to_raw @ maximum.coef, index=matrix.names), None, 1.0)
        del self.normalized_cov_params  # it is computed on first use
        self.cov_type, self.method = cov_type, "Newton"
        self.cov_kwds = {"description": f"Standard errors are {cov_type}."}
        self.fit_history = {"iteration": maximum.iterations}
        if cov_type == "robust" and np.isfinite(df := sampling_of(sample).df):
            self.use_t, self.df_resid_inference = True, df

    @functools.cached_property
    def _inverse(self) -> Square:
        return (whole_inverse if self._fit.isolated.any() else inverse)(self._information)

    @functools.cached_property
    def normalized_cov_params(self) -> FloatArray:
        return in_raw_terms(self.model.matrix.standardized.to_raw, self._inverse.__matmul__)

    @functools.cached_property
    @one_thread
    def cov_params_default(self) -> FloatArray:
        if self.cov_type == "nonrobust":
            return self.normalized_cov_params
        x, stage = self.model.matrix.standardized, self._regression
        return sandwich(sampling_of(self._fit.sample), stage.equations, stage.inverse, x.to_raw)

    @property
    def _variances(self) -> FloatArray:
        if self.cov_type == "nonrobust":
            return variances(self.model.matrix.standardized.to_raw, self._inverse)
        return super()._variances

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
    get_margeff = marginal_effects
    plot_added_variable = stock_method(GLMResults, "plot_added_variable")
    plot_ceres_residuals = stock_method(GLMResults, "plot_ceres_residuals")
    plot_partial_residuals = stock_method(GLMResults, "plot_partial_residuals")
    score_test = score_test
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

    def _new_rows(self, data: Any) -> Any:
        return data

    def predict(self, data: Any = None, *, which: str = "mean", exog: Any = None) -> pd.Series:
        """Scores for new data, or with ``which="linear"`` the linear predictor. An incomplete row gets NaN.

        `exog` is statsmodels' name for `data`.
        """
        check_option("which", which, ("mean", "linear"))
        data, matrix = exog if data is None else data, self.model.matrix
        x, index = (matrix.values, self._fit.sample.index) if data is None else new_rows(matrix, self._new_rows(data))
        linear = x @ self.params.to_numpy()
        return pd.Series(self.family.fitted(linear) if which == "mean" else linear, index=index)

    def get_prediction(self, data: Any = None, **options: Any) -> Any:
        """Scores for new data with their intervals, as statsmodels' method gives them."""
        if data is None:
            stock = self._results
        else:  # statsmodels then reads none of the fit's rows, so two stand in for them
            x, index = new_rows(self.model.matrix, self._new_rows(data))
            check_dense("get_prediction", *x.shape)
            data = pd.DataFrame(to_array(x), index)
            stock = self._stock_of(GLM(np.arange(2.0), np.eye(2, x.shape[1]), self.family, hasconst=False))._results
        stock.df_resid = stock.df_resid_inference  # it takes no notice of the latter
        return stock.get_prediction(data, **options)

    def summary(self, alpha: float = 0.05) -> Summary:
        """The coefficients, and the range of the scores."""
        facts = score_facts(self._fit) | {
            "Link": self.model.link_name,
            "Log-likelihood": float(self.llf),
            "AIC": float(self.aic),
            "Covariance": self.cov_type,
            "Converged": self.converged,
        }
        notes = [*self._fit.notes, *self._fit.sample.notes]
        if self._fit.isolated.any():
            notes.append("Separated terms have no finite coefficient: disregard their estimates and errors.")
        return Summary(self._title, facts, {"": self._coefficient_frame(alpha)}, notes)


def _scores(intake: ModelData, link: str) -> ScoreFit:
    return BinaryResults(BinaryGLM.from_intake(intake, link), None)._fit


# A multinomial logit of the arms, as the first stage of some scores or as their calibration.


class MultinomialLogit:
    """`coef` is of the standardized columns and `params` of the matrix's own. Each has a row for each later arm."""

    @one_thread
    def __init__(self, sample: Sample, matrix: Matrix) -> None:
        self.sample, self.x, arms = sample, matrix.standardized, sample.treatment.astype(np.intp)
        self.maximum = fit_multinomial(self.x, arms, sample.weights)
        self.coef = self.maximum.coef.reshape(-1, self.x.shape[1])
        self.params = self.coef @ self.x.to_raw.T
        self.chances = softmax(np.array([rowwise_product(self.x, coef) for coef in self.coef])).T
        residuals = (arms == np.arange(1, len(sample.levels))[:, None]) - self.chances.T[1:]
        self.regression = Regression(self.x, self.maximum.inverse, (sample.weights * residuals).T)
        failure = f"The model of {sample.name!r} did not converge, so its estimates cannot be trusted."
        self.notes = () if self.maximum.converged else (warn(failure),)

    @cached_property
    def covariance(self) -> FloatArray:
        """Of `params`, arm by arm, as the inverse information."""
        return in_raw_terms(self._to_raw, self._inverse.__matmul__)

    @cached_property
    def variances(self) -> FloatArray:
        """The diagonal of that."""
        return variances(self._to_raw, self._inverse)

    @cached_property
    def _inverse(self) -> Square:
        return whole_inverse(self.maximum.information)

    @cached_property
    @one_thread
    def sandwich(self) -> FloatArray:
        return sandwich(sampling_of(self.sample), self.regression.equations, self.maximum.inverse, self._to_raw)

    @property
    def _to_raw(self) -> Square:
        return on_diagonal(*[self.x.to_raw] * len(self.coef))
