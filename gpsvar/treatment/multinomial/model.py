"""The scores of several arms as a statsmodels multinomial logit."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from statsmodels.discrete.discrete_model import MNLogit

from gpsvar.data.errors import InputError
from gpsvar.data.intake import Intake, RowOptions, read_arrays, read_formula
from gpsvar.numerics.arrays import FloatArray
from gpsvar.treatment.exog import LazyExog
from gpsvar.treatment.multinomial.results import MultinomialFit


class MultinomialModel(LazyExog, MNLogit):
    """A multinomial logit model of a treatment with three or more arms. Most users build it with `from_formula`.

    Parameters
    ----------
    endog : array_like
        The treatment. Its first level is the base of the coefficients, and any order among the levels is not used.
    exog : array_like
        The covariates. As in statsmodels, no constant is added.
    sampling_weights, cluster, survey_strata : array_like, optional
        One value for each row.
    missing : {"drop", "indicator", "raise"}
    """

    def __init__(
        self,
        endog: ArrayLike,
        exog: ArrayLike,
        *,
        sampling_weights: Any = None,
        cluster: Any = None,
        survey_strata: Any = None,
        missing: str = "drop",
    ) -> None:
        options = RowOptions(sampling_weights, cluster, survey_strata, missing)
        self._set_up(read_arrays(endog, exog, options, kinds=("arms",)))

    @classmethod
    def from_formula(
        cls,
        formula: str,
        data: Any,
        *,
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
        options = RowOptions(sampling_weights, cluster, survey_strata, missing)
        model = cls.__new__(cls)
        model._set_up(read_formula(formula, data, options, kinds=("arms",)))
        model.formula = formula
        return model

    def _set_up(self, intake: Intake) -> None:
        self.sample = intake.sample
        self._start(intake.sample.treatment.astype(np.intp), intake.mean, check_rank=False)
        self.K = len(intake.mean.columns)
        self.df_model, self.df_resid = (self.K - 1.0) * (self.J - 1), float(len(self.sample) - self.K * (self.J - 1))
        self.k_constant = self.data.k_constant = int(intake.mean.standardized.constant.any())
        self.data.ynames, self.data.xnames = intake.sample.name, intake.mean.names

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
        x, weights = self.exog, self.sample.weights
        chances = list(enumerate(self.cdf(x @ np.reshape(np.asarray(params), (self.K, -1), order="F")).T))[1:]
        return np.block([[x.T * (weights * p * (q - (j == k))) @ x for k, q in chances] for j, p in chances])

    def fit(self, *, cov_type: str | None = None) -> MultinomialFit:
        """Estimate the coefficients by Newton's method. `cov_type` is as for :meth:`PropensityModel.fit`."""
        return MultinomialFit(self, cov_type)

    def fit_regularized(self, *args: Any, **options: Any) -> None:
        """Not available: use ``cross_fit`` with a penalized classifier."""
        raise InputError("fit_regularized does not apply here. Use cross_fit with LogisticRegression.")
