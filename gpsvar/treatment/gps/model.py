"""The generalized propensity score as a statsmodels likelihood model. Its equations are in ``likelihood.py``."""

from collections.abc import Hashable
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import block_diag
from statsmodels.base.model import LikelihoodModel

from gpsvar.data.errors import InputError, check_option, listed
from gpsvar.data.formula.limits import check_covariance, check_dense
from gpsvar.data.sample import ModelData, read_arrays, read_formula
from gpsvar.description.treatment import Origin
from gpsvar.numerics.arrays import FloatArray, blocks, to_array
from gpsvar.numerics.families import normal_log_density
from gpsvar.numerics.linalg import solve_scaled
from gpsvar.stages import DoseFit
from gpsvar.treatment.base import Refit, TreatmentModel, shared_options
from gpsvar.treatment.gps.fitting import DoseProblem, read_variance
from gpsvar.treatment.gps.results import GPSResults
from gpsvar.treatment.gps.two_part import DoseParts
from gpsvar.variance import VarianceFunction


class GPSModel(TreatmentModel, LikelihoodModel):
    """A model of a continuous treatment whose mean and spread both depend on covariates.

    The dose is T = μ + σ·g(μ, z, θ)·ε, with μ = x'β and ε of mean 0 and variance 1. The generalized propensity
    score (GPS) is the normal density with that mean and standard deviation. Most users build it with
    :meth:`from_formula`.

    A heap at the lowest dose, such as non-smokers, is a state of its own. Its chance gets a logit model, and
    the model above is fitted to the other rows.

    Parameters
    ----------
    endog : array_like
        The dose.
    exog : array_like
        The mean's columns. As in statsmodels, no constant is added.
    variance : str or VarianceFunction
        As in :meth:`from_formula`. A formula names columns of `exog`; those of an array are x1, x2, ...
    transform : {None, "log"}
        As in :meth:`from_formula`.
    id, period, sampling_weights, cluster, survey_strata : array_like, optional
        One value for each row.
    missing : {"drop", "indicator", "raise"}
        What to do with incomplete rows.

    Examples
    --------
    >>> import gpsvar as gv
    >>> data = gv.datasets.load_nhefs()
    >>> exog = data[["age", "ht"]].assign(const=1)
    >>> list(gv.GPSModel(data["wt71"], exog, variance="~ ht").fit().params.index)
    ['age', 'ht', 'const', 'theta[ht]', 'sigma']
    """

    def __init__(
        self,
        endog: ArrayLike,
        exog: ArrayLike,
        *,
        variance: str | VarianceFunction = "auto",
        transform: str | None = None,
        id: Any = None,
        period: Any = None,
        sampling_weights: Any = None,
        cluster: Any = None,
        survey_strata: Any = None,
        missing: str = "drop",
    ) -> None:
        options = shared_options(locals())
        function, spread = read_variance(variance)
        self._set_up(read_arrays(endog, exog, options, variance=spread), function, transform)

    @classmethod
    def from_formula(
        cls,
        formula: str,
        data: Any,
        *,
        variance: str | VarianceFunction = "auto",
        transform: str | None = None,
        id: Hashable | None = None,
        period: Hashable | None = None,
        sampling_weights: Any = None,
        cluster: Any = None,
        survey_strata: Any = None,
        missing: str = "drop",
    ) -> Self:
        """Build the model from a formula for the mean dose.

        Parameters
        ----------
        formula : str
            Such as ``"dose ~ age + C(region)"``.
        data : DataFrame
        variance : str or VarianceFunction
            ``"auto"`` chooses the terms of an exponential g from the covariates, their squares and the logs of
            bounded ones. A formula such as ``"~ age"`` gives those terms, and ``"~ 1"`` a constant variance.
            For other forms see :mod:`gpsvar.variance`.
        transform : {None, "log"}
            Fit the model to the log of the dose. The GPS, the designs and the effects stay in the dose's own units.
        id, period : str, optional
            For long data, with a row for each person and period: the columns that say whose a row is, and of which
            period. Terms may then use ``lag(x, k=1)``, ``cumsum(x)``, ``cummean(x)`` and ``baseline(x)``.
        sampling_weights, cluster, survey_strata : str, optional
            Column names. Every later stage honours them. Clusters are numbered within any strata, as in NHANES.
        missing : {"drop", "indicator", "raise"}
            What to do with rows in which a column in use is missing. With "indicator", a gap in a numeric covariate
            gets the median and a flag, and in a factor a level of its own. In long data a gap ends the person's
            follow-up, or with "indicator" the last value is carried forward, with a flag.

        Examples
        --------
        >>> import gpsvar as gv
        >>> data = gv.datasets.load_nhefs()
        >>> formula = "smkintensity82_71 ~ sex + age + smokeintensity"
        >>> fit = gv.GPSModel.from_formula(formula, data, variance="~ log(smokeintensity)").fit()
        >>> list(fit.theta.index)
        ['log(smokeintensity)']
        """
        options = shared_options(locals())
        function, spread = read_variance(variance)
        model_data = read_formula(formula, data, options, variance=spread)
        model = cls.from_model_data(model_data, variance=function, transform=transform)
        model.formula = formula
        return model

    def _set_up(self, model_data: ModelData, variance: VarianceFunction | None, transform: str | None) -> None:
        self._model_data = model_data
        self._transform = transform
        self._problem = problem = DoseProblem(DoseParts(model_data, transform), variance)
        self._start_statsmodels(problem.sample.treatment, problem.parts.modelled)

        spread = problem.parameter_names
        self.data.xnames = [f'Q("{name}")' if name in spread else name for name in self.matrix.names]
        self.data.param_names = self.data.xnames + spread
        self.nobs = len(problem.sample)
        self.df_model = len(self.data.xnames) - self.k_constant
        self.df_resid = self.nobs - len(self.data.param_names)

    def __repr__(self) -> str:
        return f"<GPSModel: {self.endog_names}, {self.nobs:,} rows, {len(self.data.param_names)} parameters>"

    def fit(self, *, method: str = "iwls", cov_type: str = "robust") -> GPSResults:
        """Estimate β, θ and σ.

        Parameters
        ----------
        method : {"iwls", "ml"}
            Iterated weighted least squares, or maximum likelihood. They differ only if g uses μ. Then "ml" is
            the more precise, but its β is biased if g is wrong.
        cov_type : {"robust", "nonrobust"}
            The one-step jackknife, or the inverse information, which assumes normal errors and the right g.
            With survey strata, "robust" is the survey's sandwich. With 100 columns or more, it is the sandwich
            with residuals enlarged for their leverage.

        Examples
        --------
        >>> import gpsvar as gv
        >>> model = gv.GPSModel.from_formula("wt71 ~ sex + ht", gv.datasets.load_nhefs())
        >>> model.fit(method="ml").converged
        True
        """
        check_option("method", method, ("iwls", "ml"))
        check_option("cov_type", cov_type, ("robust", "nonrobust"))
        step = partial(_refitted, variance=self._problem.variance, transform=self._transform, method=method)
        return GPSResults(self, self._problem.solve(method), method, cov_type, Refit(self._model_data, (step,)))

    def _coef(self, params: ArrayLike) -> tuple[FloatArray, FloatArray]:
        """The solver's coefficients at these parameters, and their derivative in them."""
        values = np.asarray(params, dtype=float)
        names = self.data.param_names
        if values.shape != (len(names),):
            raise InputError(f"params must have {len(names)} values, for {listed(names)}, not {values.size}.")
        check_covariance(len(names))

        x, form = self._problem.equations.x, self._problem.equations.form
        beta, spread = np.split(values, [x.shape[1]])
        from_raw = solve_scaled(to_array(x.to_raw), np.eye(len(beta)))
        mean_coef = (from_raw @ beta - self._problem.beta) / form.unit
        with np.errstate(all="ignore"):
            form_coef, form_slope = form.coef(spread)
        return np.append(mean_coef, form_coef), block_diag(from_raw / form.unit, form_slope)

    def loglikeobs(self, params: ArrayLike) -> FloatArray:
        """Each row's normal log-likelihood at (β, θ, σ), times its sampling weight scaled to a mean of 1."""
        equations = self._problem.equations
        with np.errstate(all="ignore"):
            normal = normal_log_density(*equations.fitted(self._coef(params)[0]))
            return equations.weights * (normal + self._problem.parts.log_jacobian)

    def loglike(self, params: ArrayLike) -> float:
        """The log-likelihood at (β, θ, σ). It never has the floor that a fit of a linear g may add."""
        return float(self.loglikeobs(params).sum())

    def score_obs(self, params: ArrayLike) -> FloatArray:
        """The derivative of each row's log-likelihood: rows by parameters."""
        check_dense("score_obs", self.nobs, len(self.data.param_names))
        coef, slope = self._coef(params)
        parts = (self._problem.equations.of_rows(coef, rows)[1] for rows in blocks(self.nobs))
        return np.concatenate([part.expand(part.score).T @ slope for part in parts])

    def score(self, params: ArrayLike) -> FloatArray:
        """The derivative of the log-likelihood."""
        coef, slope = self._coef(params)
        return self._problem.equations.totals(coef).score @ slope

    def hessian(self, params: ArrayLike) -> FloatArray:
        """The second derivative of the log-likelihood."""
        coef, slope = self._coef(params)
        p = len(self.matrix.columns)
        _, score, curvature = self._problem.equations.totals(coef)
        hessian = -slope.T @ curvature @ slope
        hessian[p:, p:] += self._problem.equations.form.bend(np.asarray(params, float)[p:], (score @ slope)[p:])
        return hessian

    def information(self, params: ArrayLike) -> FloatArray:
        """The expected information under normal errors."""
        coef, slope = self._coef(params)
        return slope.T @ self._problem.equations.information(coef) @ slope

    def predict(self, params: ArrayLike, exog: ArrayLike | None = None) -> FloatArray:
        """The mean dose at (β, θ, σ), for the model's rows or for these rows of its matrix."""
        x = self.matrix.values if exog is None else np.asarray(exog, dtype=float)
        return x @ np.asarray(params, dtype=float)[: len(self.matrix.columns)]


def _refitted(model_data: ModelData, variance: VarianceFunction | None, transform: str | None, method: str) -> DoseFit:
    solution = DoseProblem(DoseParts(model_data, transform), variance).solve(method)
    return solution.dose_fit(Origin("linear", method=method))
