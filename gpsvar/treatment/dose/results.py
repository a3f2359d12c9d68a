"""A fitted GPS model."""

from typing import Any

import numpy as np
import pandas as pd
from statsmodels.base.model import LikelihoodModelResults
from statsmodels.regression.linear_model import PredictionResults

from gpsvar.data.columns import snapshot
from gpsvar.data.errors import InputError, check_number, check_option, counted, listed
from gpsvar.description.treatment import Origin
from gpsvar.inference.hypothesis import HypothesisTest
from gpsvar.inference.sampling import sampling_of
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.partly_sparse import Block
from gpsvar.report.summary import Summary
from gpsvar.treatment.dose.fitted import FittedDose, density
from gpsvar.treatment.dose.parts import DoseParts
from gpsvar.treatment.dose.solution import DoseSolution
from gpsvar.treatment.dose.variance_tests import likelihood_ratio_test, log_likelihood
from gpsvar.treatment.labelled import Labelled
lazy from gpsvar.treatment.dose.model import GPSModel


class Prediction(PredictionResults):
    """Predicted doses, with intervals for their means and for new doses."""

    def conf_int(self, obs: bool = False, alpha: float = 0.05) -> FloatArray:
        """Limits for the mean, or with `obs` for a new dose under normal errors."""
        return super().conf_int(obs, check_number("alpha", alpha, 0, 1))


class GPSResults(FittedDose, Labelled, LikelihoodModelResults):
    """The estimates of a :class:`GPSModel`, with their inference and the designs that they give.

    Attributes
    ----------
    params : Series
        β named by term, then ``theta[<term>]``, then ``sigma``.
    converged : bool
        A fit that did not converge has no standard errors, and cannot be made into a design.
    scale : float
        σ².

    Examples
    --------
    >>> import gpsvar as gv
    >>> fit = gv.GPSModel.from_formula("wt71 ~ sex + ht", gv.datasets.load_nhefs(), variance="~ age").fit()
    >>> test = fit.t_test("theta[age] = 0")
    >>> list(fit.conf_int().index[-2:])
    ['theta[age]', 'sigma']
    """

    def __init__(self, model: GPSModel, solution: DoseSolution, parts: DoseParts, method: str) -> None:
        df = sampling_of(solution.problem.sample).df if solution.cov_type == "robust" else np.inf
        params = pd.Series(solution.params, index=model.data.param_names, copy=True)
        super().__init__(model, params, scale=solution.sigma**2, use_t=df < np.inf)
        self._solution, self._parts, self.method, self.cov_type = solution, parts, method, solution.cov_type
        self.converged, self.iterations = solution.root.converged, solution.root.iterations
        self.nobs, self.df_model, self.df_resid = model.nobs, model.df_model, model.df_resid
        self._mean_origin = Origin("linear", method=method)
        if self.use_t:
            self.df_resid_inference = df

    @property
    def cov_params_default(self) -> FloatArray:
        return self._solution.covariance

    @property
    def _terms(self) -> dict[str, list[int]]:
        problem, first = self._solution.problem, len(self.beta)
        terms = dict(self.model.matrix.terms)
        term_of = {problem.z.names[j]: term for term, columns in problem.z.terms.items() for j in columns}
        for position, name in enumerate(problem.names, first):
            terms.setdefault(f"theta[{term_of.get(name, name)}]", []).append(position)
        return terms

    @property
    def _results(self) -> LikelihoodModelResults:
        """What statsmodels' plots unwrap, and then index by position."""
        twin = self._unlabelled
        twin.fittedvalues, twin.resid = self.fittedvalues.to_numpy(), self.resid.to_numpy()
        return twin

    @property
    def beta(self) -> pd.Series:
        """The coefficients of the mean, named by term."""
        return self.params.iloc[: len(self.model.matrix.columns)].rename("beta").copy()

    @property
    def llf(self) -> float:
        """The normal log-likelihood: in the dose's own units, of the rows above any heap, with any sampling weights."""
        return log_likelihood(self._solution) + float(np.sum(self._sample.weights * self._parts.log_jacobian))

    @property
    def aic(self) -> float:
        """Akaike's criterion, counting β, θ and σ."""
        return -2 * self.llf + 2 * len(self.params)

    @property
    def bic(self) -> float:
        """Schwarz's criterion, counting β, θ and σ."""
        return -2 * self.llf + float(np.log(self.nobs)) * len(self.params)

    def _mean_of_all(self) -> FloatArray:
        return self._solution.mean_at(self.model.matrix.transform(self._parts.frame))

    def _frame(self, data: Any) -> pd.DataFrame:
        """New data as a frame. A model built from arrays also takes rows of its matrix."""
        if hasattr(self.model, "formula") or not isinstance(data, np.ndarray | list):
            return data if isinstance(data, pd.DataFrame) else snapshot(data)
        columns, rows = self.model.matrix.frame.columns[:-1], np.asarray(data)
        rows = rows[:, None] if rows.ndim == 1 and len(columns) == 1 else np.atleast_2d(rows)
        if rows.shape[1:] != (len(columns),):
            raise InputError(f"New rows need a column for each of {listed(columns)}, not the shape {rows.shape}.")
        return pd.DataFrame(rows, columns=columns)

    def _moments(self, data: Any) -> tuple[pd.Index, Block, FloatArray, FloatArray]:
        """The labels, the mean's matrix, the mean and the standard deviation of new data or of the sample."""
        solution = self._solution
        if data is None:
            return self._sample.index, self.model.matrix.values, self._mean, solution.sd.copy()
        frame = self._frame(data)
        x, z = self.model.matrix.transform(frame), solution.problem.z.transform(frame)
        mean = solution.mean_at(x)
        known = ~np.isnan(z).any(axis=1) & ~(solution.form.uses_mean & np.isnan(mean))
        sd = np.full(len(frame), np.nan)
        sd[known] = solution.sd_at(mean[known], z[known])
        if (outside := known & ~(np.isfinite(sd) & (sd > 0))).any():
            raise InputError(
                f"The standard deviation must be positive and finite, but the variance ({self._variance_label}) "
                f"gives none in {counted(outside.sum())} of the new data: {listed(frame.index[outside])}. They "
                "lie beyond the data that were fitted. Leave them out."
            )
        return frame.index, x, mean, sd

    def predict(self, data: Any = None, *, which: str = "mean", exog: Any = None) -> pd.Series:
        """The mean or the standard deviation of the dose as it is modelled: above any heap, after any transform.

        Parameters
        ----------
        data : DataFrame, optional
            By default the rows that were fitted. A row with a missing value gives NaN.
        which : {"mean", "sd"}
        exog : DataFrame, optional
            statsmodels' name for `data`.

        Examples
        --------
        >>> import gpsvar as gv
        >>> data = gv.datasets.load_nhefs()
        >>> fit = gv.GPSModel.from_formula("wt71 ~ ht", data, variance="~ ht").fit()
        >>> fit.predict({"ht": [150, 190]}, which="sd").is_monotonic_increasing
        True
        """
        check_option("which", which, ("mean", "sd"))
        data = exog if data is None else data
        if which == "mean" and data is not None:  # the variance's columns need not be there
            frame = self._frame(data)
            return pd.Series(self._solution.mean_at(self.model.matrix.transform(frame)), frame.index, name=which)
        index, _, mean, sd = self._moments(data)
        return pd.Series(mean if which == "mean" else sd, index, name=which)

    def get_prediction(self, data: Any = None) -> Prediction:
        """Predicted doses with intervals, as OLS gives them. That for a new dose widens and narrows with g.

        Examples
        --------
        >>> import gpsvar as gv
        >>> fit = gv.GPSModel.from_formula("wt71 ~ ht", gv.datasets.load_nhefs(), variance="~ ht").fit()
        >>> list(fit.get_prediction({"ht": [170]}).summary_frame(alpha=0.1))
        ['mean', 'mean_se', 'mean_ci_lower', 'mean_ci_upper', 'obs_ci_lower', 'obs_ci_upper']
        """
        index, x, mean, sd = self._moments(data)
        df = self.df_resid_inference if self.use_t else None
        return Prediction(mean, self._solution.mean_variance_at(x), sd**2, df, "t" if df else "norm", index)

    def density(self, dose: Any, data: Any = None) -> pd.Series:
        """The GPS at any dose, in the dose's own units. At a heap it is the chance of the heap.

        Parameters
        ----------
        dose : float or array_like
            One dose for all rows, or one for each. A Series is aligned on its index.
        data : DataFrame, optional
            By default the rows that were fitted.

        Examples
        --------
        >>> import gpsvar as gv
        >>> data = gv.datasets.load_nhefs()
        >>> fit = gv.GPSModel.from_formula("wt71 ~ sex + ht", data).fit()
        >>> np.allclose(fit.density(data["wt71"]), fit.gps)
        True
        """
        if data is None:
            return super().density(dose)
        index, _, mean, sd = self._moments(data)
        return density(dose, index, self._law(mean, sd, self._frame(data)))

    def compare_lr_test(self, restricted: GPSResults) -> HypothesisTest:
        """The likelihood ratio test against a special case of this model, on the same rows.

        It assumes normal errors, and under heavy-tailed or skewed ones it rejects far too often.
        :meth:`test_variance` and :meth:`wald_test` do not.

        Returns
        -------
        HypothesisTest
            It unpacks as ``statistic, pvalue, df``.

        Examples
        --------
        >>> import gpsvar as gv
        >>> data = gv.datasets.load_nhefs()
        >>> full, flat = (gv.GPSModel.from_formula("wt71 ~ ht", data, variance=v).fit() for v in ("~ ht", "~ 1"))
        >>> statistic, pvalue, df = full.compare_lr_test(flat)
        """
        if not isinstance(restricted, GPSResults):
            raise InputError(
                f"restricted must be a fitted GPSModel, not a {type(restricted).__name__}. For a constant "
                'variance, fit one with variance="~ 1".'
            )
        return likelihood_ratio_test(self._solution, restricted._solution)

    def summary(self, alpha: float = 0.05) -> Summary:
        """A table for β and one for θ and σ, with a test of constant variance."""
        table, p = self._coefficient_frame(alpha), len(self.beta)
        if self._solution.form.has_sigma:  # σ = 0 is no hypothesis
            table.iloc[-1, 2:4] = ""
        method = {"iwls": "iterated WLS", "ml": "maximum likelihood"}[self.method]
        facts = self._facts() | {
            "Method": f"{method}, with a floor" if self._solution.floor else method,
            "Covariance": "robust (one-step jackknife)" if self.cov_type == "robust" else "nonrobust",
            "Log-likelihood": f"{self.llf:.2f}",
            "AIC, BIC": f"{self.aic:.2f}, {self.bic:.2f}",
        }
        tables = {"Mean (β)": table.iloc[:p], "Standard deviation (θ, σ)": table.iloc[p:]}
        return Summary("GPS model", facts, tables, self._notes(list(self.params.index)))

    def _headline(self) -> str:
        failed = "" if self.converged else ", not converged"
        return f"{self._sample.name}, {counted(self.nobs)}, variance {self._variance_label}{failed}"
