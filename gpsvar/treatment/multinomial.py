"""The scores of several arms, log(eₖ/e₀) = x'βₖ, as a statsmodels multinomial logit.

The fit is in ``regression.py``, and what can be done with its scores in ``scores.py``.
"""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special
from statsmodels.base.model import LikelihoodModelResults
from statsmodels.discrete.discrete_model import MNLogit, MultinomialResults, MultinomialResultsWrapper

from gpsvar.data.errors import InputError
from gpsvar.data.sample import ModelData, read_arrays, read_formula
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.multinomial import softmax
from gpsvar.report.summary import Summary
from gpsvar.treatment.base import TreatmentModel, check_predictable, shared_options
from gpsvar.treatment.labelled import new_rows, stock_method
from gpsvar.treatment.regression import RegressionResults, ScoreRegression, read_cov_type, regress_arms
from gpsvar.treatment.scores import ArmScores


class MultinomialModel(TreatmentModel, MNLogit):
    """A multinomial logit model of a treatment with three or more arms. Most users build it with `from_formula`.

    Parameters
    ----------
    endog : array_like
        The treatment. Its first level is the base of the coefficients, and any order among the levels is not used.
    exog : array_like
        The covariates. As in statsmodels, no constant is added.
    id, period, sampling_weights, cluster, survey_strata : array_like, optional
        One value for each row.
    missing : {"drop", "indicator", "raise"}
    """

    def __init__(
        self,
        endog: ArrayLike,
        exog: ArrayLike,
        *,
        id: Any = None,
        period: Any = None,
        sampling_weights: Any = None,
        cluster: Any = None,
        survey_strata: Any = None,
        missing: str = "drop",
    ) -> None:
        self._set_up(read_arrays(endog, exog, shared_options(locals()), kinds=("arms",)))

    @classmethod
    def from_formula(
        cls,
        formula: str,
        data: Any,
        *,
        id: Hashable | None = None,
        period: Hashable | None = None,
        sampling_weights: Any = None,
        cluster: Any = None,
        survey_strata: Any = None,
        missing: str = "drop",
    ) -> Self:
        """Build the model from a formula, such as ``"drug ~ age + C(region)"``.

        The options are those of :meth:`PropensityModel.from_formula`.

        Examples
        --------
        >>> import gpsvar as gv
        >>> fit = gv.MultinomialModel.from_formula("exercise ~ age + sex", gv.datasets.load_nhefs()).fit()
        >>> list(fit.weight().effect("wt82_71").summary_frame().index)
        [0, 1, 2, '1 - 0', '2 - 0']
        """
        model = cls.from_model_data(read_formula(formula, data, shared_options(locals()), kinds=("arms",)))
        model.formula = formula
        return model

    def _set_up(self, model_data: ModelData) -> None:
        self.sample = model_data.sample
        self._start_statsmodels(model_data.sample.treatment.astype(np.intp), model_data, check_rank=False)
        self.K = len(model_data.mean.columns)
        self.df_model = (self.K - 1.0) * (self.J - 1)
        self.df_resid = float(len(self.sample) - self.K * (self.J - 1))

    def __repr__(self) -> str:
        return f"<MultinomialModel: {self.endog_names}, {len(self.sample):,} rows, {self.J} arms>"

    # statsmodels' MNLogit has no weights, so these put them in.

    def loglikeobs(self, params: ArrayLike) -> FloatArray:
        """Each row's weighted log-likelihood, in the column of its arm."""
        return super().loglikeobs(np.asarray(params)) * self.sample.weights[:, None]

    def loglike(self, params: ArrayLike) -> float:
        """The log-likelihood, under sampling weights scaled to a mean of 1."""
        return float(self.loglikeobs(params).sum())

    def score_obs(self, params: ArrayLike) -> FloatArray:
        """The gradient of each row's weighted log-likelihood."""
        return super().score_obs(np.asarray(params)) * self.sample.weights[:, None]

    def score(self, params: ArrayLike) -> FloatArray:
        """The gradient of the log-likelihood."""
        return self.score_obs(params).sum(axis=0)

    def loglike_and_score(self, params: ArrayLike) -> tuple[float, FloatArray]:
        """The log-likelihood and its gradient."""
        return self.loglike(params), self.score(params)

    def hessian(self, params: ArrayLike) -> FloatArray:
        """The second derivatives of the log-likelihood."""
        x = self.exog
        chances = self.cdf(x @ np.reshape(np.asarray(params), (self.K, -1), order="F")).T

        def block(j: int, k: int) -> FloatArray:
            return x.T * (self.sample.weights * chances[j] * (chances[k] - (j == k))) @ x

        later_arms = range(1, self.J)
        return np.block([[block(j, k) for k in later_arms] for j in later_arms])

    def fit(self, *, cov_type: str | None = None) -> MultinomialFit:
        """Estimate the coefficients by Newton's method. `cov_type` is as for :meth:`PropensityModel.fit`."""
        cov_type = read_cov_type(self.sample, cov_type)
        return MultinomialFit(self, regress_arms(self.sample, self.matrix, "multinomial"), cov_type)

    def fit_regularized(self, *args: Any, **options: Any) -> None:
        """Not available: use ``cross_fit`` with a penalized classifier."""
        raise InputError("fit_regularized does not apply here. Use cross_fit with LogisticRegression.")


class MultinomialFit(ArmScores, RegressionResults, MultinomialResults):
    """A fitted :class:`MultinomialModel`: a ``MultinomialResults`` with labels, and the interface of all scores.

    `params`, `bse`, `tvalues` and `pvalues` have a column for each arm but the first. Elsewhere, as in ``t_test``, a
    coefficient is named like ``"B:age"``.
    """

    def __init__(self, model: MultinomialModel, regression: ScoreRegression, cov_type: str) -> None:
        self._regression = regression
        self._fit = regression.first_stage()
        MultinomialResults.__init__(self, model.with_dense_columns(), self._maximum(model, regression.params_by_arm()))
        self.model = model
        self._set_inference(cov_type)

    def _maximum(self, model: Any, params: Any) -> LikelihoodModelResults:
        """What statsmodels' own solver hands to its results."""
        maximum = LikelihoodModelResults(model, params, use_t=False)
        maximum.mle_retvals = {
            "converged": self._regression.maximum.converged,
            "iterations": self._regression.maximum.iterations,
        }
        maximum.mle_settings = {"optimizer": "newton"}
        return maximum

    @property
    def _flat(self) -> pd.Series:
        names = [f"{level}:{name}" for level in self.params.columns for name in self.params.index]
        return pd.Series(self._regression.params.ravel(), index=names)

    def _by_parameter(self, values: Any) -> pd.DataFrame:
        return pd.DataFrame(np.reshape(values, self.params.shape, order="F"), self.params.index, self.params.columns)

    @property
    def _terms(self) -> Mapping[str, Sequence[int]]:
        starts = range(0, self.params.size, len(self.params))
        return {term: [start + j for start in starts for j in at] for term, at in self.model.matrix.terms.items()}

    @property
    def llf(self) -> float:
        """The log-likelihood, under sampling weights scaled to a mean of 1."""
        return self._regression.maximum.value

    @cached_property
    def llnull(self) -> float:
        """That of the model with no covariates."""
        sizes = np.bincount(self.model.endog, self._fit.sample.weights)
        return float(sizes @ np.log(sizes / sizes.sum()))

    @property
    def _stock(self) -> MultinomialResultsWrapper:
        sample = self._fit.sample
        arms = pd.Categorical.from_codes(self.model.endog, list(map(str, sample.levels.values())))
        model = MNLogit(
            pd.Series(arms, sample.index, name=sample.name),
            pd.DataFrame(self.model.exog, sample.index, self.params.index),
        )
        maximum = self._maximum(model, self.params.to_numpy())
        maximum.normalized_cov_params = self.cov_params_default
        results = MultinomialResults(model, maximum)
        results.use_t, results.df_resid_inference = self.use_t, self._unlabelled.df_resid
        results._cache.update(llf=self.llf, llnull=self.llnull)  # its model knows of no sampling weights
        if not self._has_plain_likelihood:
            results._cache["llr_pvalue"] = np.nan
        return MultinomialResultsWrapper(results)

    summary2 = stock_method(MultinomialResults, "summary2")

    @property
    def llr_pvalue(self) -> float:
        """That of the likelihood ratio test against the model with no covariates. It needs a nonrobust fit."""
        self._check_plain_likelihood("llr_pvalue")
        return float(special.chdtrc(self.df_model, self.llr))

    def pred_table(self) -> FloatArray:
        """The rows in each arm (down) by their likeliest arm (across), under sampling weights with a mean of 1."""
        cells = self.J * self.model.endog + self._fit.chances.argmax(axis=1)
        return np.bincount(cells, self._fit.sample.weights, self.J**2).reshape(self.J, self.J)

    def get_influence(self) -> None:
        """Not available: statsmodels has no measures of influence for several arms."""
        raise InputError("get_influence does not apply to several arms. Fit a PropensityModel to each pair of them.")

    def get_prediction(self, *args: Any, **options: Any) -> None:
        """Not available: use `predict`."""
        raise InputError("get_prediction does not apply to several arms. Use predict, which has no intervals.")

    def get_distribution(self, *args: Any, **options: Any) -> None:
        """Not available: use `predict`."""
        raise InputError("get_distribution does not apply to several arms. Use predict for each arm's chance.")

    @property
    def resid_pearson(self) -> pd.DataFrame:
        """`resid_response` over its standard deviation."""
        return self.resid_response / np.sqrt(self.fittedvalues * (1 - self.fittedvalues))

    @property
    def resid_response(self) -> pd.DataFrame:
        """Whether each row is in each arm, less its score."""
        return self.model.wendog - self.fittedvalues

    @property
    def resid_misclassified(self) -> pd.Series:
        """1 for a row whose own arm is not its likeliest."""
        return self._fit.sample.series(1.0 * (self._fit.chances.argmax(axis=1) != self.model.endog), "misclassified")

    @property
    def fittedvalues(self) -> pd.DataFrame:
        """The scores of the rows that were fitted."""
        return self._labelled(self._fit.chances, self._fit.sample.index)

    def predict(self, data: Any = None, *, exog: Any = None) -> pd.DataFrame:
        """Scores for new `data`, or `exog`, with a column for each level. An incomplete row gets NaN."""
        if data is None and exog is None:
            return self.fittedvalues
        check_predictable(self._fit.sample)
        x, index = new_rows(self.model.matrix, exog if data is None else data)
        return self._labelled(softmax((x @ self._regression.params.T).T).T, index)

    def summary(self, alpha: float = 0.05) -> Summary:
        """Each arm's coefficients against the first, and the range of the scores."""
        table = self._coefficient_frame(alpha)
        size = len(self.params)
        first = self._fit.sample.levels[0]
        tables = {
            f"{level} against {first}": table.iloc[k * size : (k + 1) * size].set_axis(self.params.index)
            for k, level in enumerate(self.params.columns)
        }
        return self._summary("Multinomial propensity score model", {"Log-likelihood": self.llf}, tables)
