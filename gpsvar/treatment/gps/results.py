"""A fitted GPS, and the step from it to a design.

`FittedDose` is what every one has. `GPSResults` adds a linear mean with statsmodels' inference, and `LearnedDose` a
mean from a cross-fitted learner.
"""

from collections.abc import Hashable
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
from statsmodels.base.model import LikelihoodModelResults
from statsmodels.regression.linear_model import PredictionResults
lazy from matplotlib.figure import Figure

from gpsvar.data.columns import aligned, as_numbers, categorize, clean, snapshot, take
from gpsvar.data.errors import InputError, check_converged, check_number, check_option, counted, listed, suggestion
from gpsvar.data.gaps import filled, gap_level, typical
from gpsvar.data.sample import Sample
from gpsvar.description.treatment import Origin
from gpsvar.design.design import Range
from gpsvar.design.dose_weighting import DoseWeights
from gpsvar.design.matching.exact import Exact, exact_names
from gpsvar.design.matching.gps import Choice, DoseMatching
from gpsvar.design.periods import DoseOverTime, check_options_over_time
from gpsvar.inference.hypothesis import HypothesisTest
from gpsvar.inference.sampling import sampling_of
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.dose_distribution import DoseDistribution
from gpsvar.numerics.moments import mean_and_sd
from gpsvar.numerics.partly_sparse import Block
from gpsvar.report.plots.residuals import Covariate, draw_diagnostics, draw_variance
from gpsvar.report.summary import Reported, Summary
from gpsvar.stages import DoseFit
from gpsvar.treatment.base import Refit, check_not_long, layout_facts
from gpsvar.treatment.gps.covariance import DoseCovariance
from gpsvar.treatment.gps.fitting import DoseSolution
from gpsvar.treatment.gps.variance_tests import constant_variance_test, likelihood_ratio_test
from gpsvar.treatment.labelled import Labelled
lazy from gpsvar.treatment.gps.model import GPSModel


class FittedDose:
    """A fitted mean and variance of a dose.

    The fitted values and residuals are of the modelled part: the rows above any heap, after any transform.
    """

    def _hold(self, solution: DoseSolution, cov_type: str, mean_origin: Origin, refit: Refit | None) -> None:
        self._solution = solution
        self._covariance = DoseCovariance(solution, cov_type)
        self._sample = solution.problem.sample
        self._parts = solution.problem.parts
        self._mean_origin = mean_origin
        self._refit = refit
        self.converged = solution.root.converged

    @cached_property
    def _dose_fit(self) -> DoseFit:
        return self._solution.dose_fit(self._mean_origin, self._refit)

    @property
    def gps(self) -> pd.Series:
        """The generalized propensity score: the fitted normal density at each row's own dose, or a heap's chance."""
        fit = self._dose_fit
        return fit.sample.series(fit.density(fit.sample.treatment), "gps")

    def weight(
        self,
        *,
        density: str = "kernel",
        cap: Literal["auto"] | float | None = "auto",
        rebalance: bool = True,
        dose_range: Range | None = None,
        common_support: bool = False,
    ) -> Any:
        """Weight each row by f(dose) / f(dose | covariates).

        Parameters
        ----------
        density : {"kernel", "normal"}
            The shape of f(dose | covariates): a kernel density of the standardized residuals, or the normal.
        cap : "auto", float or None
            Cap the weights at √n times their median, at this quantile of them, or not at all.
        rebalance : bool
            Tilt the weights until the dose is uncorrelated with each covariate.
        dose_range : (low, high), optional
            Keep only the rows with these doses, in the target population too. Either limit may be None.
        common_support : bool
            Of those rows, keep only the ones who could have had any dose in the range: by the GPS, neither
            end is further out than three standard deviations are in a normal distribution.

        Examples
        --------
        >>> import gpsvar as gv
        >>> fit = gv.GPSModel.from_formula("smokeintensity ~ age + sex", gv.datasets.load_nhefs()).fit()
        >>> fit.weight().balance().balanced
        True
        """
        check_converged(self.converged)
        options: dict[str, Any] = {
            "density": density,
            "cap": cap,
            "rebalance": rebalance,
            "dose_range": dose_range,
            "common_support": common_support,
        }
        if self._dose_fit.sample.panel is None:
            return DoseWeights(self._dose_fit, **options)
        check_options_over_time(self.weight, options)
        return DoseOverTime(self._dose_fit)

    def match(
        self,
        *,
        method: str = "standard",
        dose_caliper: Choice = "auto",
        gps_weight: Choice = "auto",
        variance_weight: Choice = "auto",
        variance_caliper: Choice = "auto",
        exact: Exact = None,
        dose_range: Range | None = None,
        common_support: bool = False,
        n_jobs: int | None = None,
    ) -> DoseMatching:
        """At each of several doses, match every row to one that got about that dose and has a like GPS.

        Each of the four settings is a number, a list to search, or "auto": 20, 40 and 80 levels, λ = 1, and
        three values of α or γ. The search keeps the best balanced of those that leave at most a tenth of the
        units unmatched.

        Parameters
        ----------
        method : {"standard", "variance_metric", "variance_caliper"}
            Match on the GPS and the dose; add the fitted variance to the distance; or put a caliper on it.
        dose_caliper : float, list or "auto"
            δ, in units of the dose: levels are 2δ apart, and a match's dose is within δ of its level.
        gps_weight : float, list or "auto"
            λ, from 0 to 1: the share of the distance that is in the GPS, and not in the dose.
        variance_weight : float, list or "auto"
            α, from 0 to 1, for "variance_metric": the share of the distance that is in the variance.
        variance_caliper : float, list or "auto"
            γ, for "variance_caliper": the largest gap in variance, as a share of its range.
        exact : str or list of str, optional
            Columns in which a unit and its matches must agree.
        dose_range : (low, high), optional
            Keep only the rows with these doses, in the target population too. Either limit may be None.
        common_support : bool
            Of those rows, keep only the ones who could have had any dose in the range: by the GPS, neither
            end is further out than three standard deviations are in a normal distribution.
        n_jobs : int, optional
            Workers for the search, on the current joblib backend.

        Examples
        --------
        >>> import gpsvar as gv
        >>> fit = gv.GPSModel.from_formula("smkintensity82_71 ~ age + smokeintensity", gv.datasets.load_nhefs()).fit()
        >>> len(fit.match(dose_caliper=[2, 4], gps_weight=1).tuning)
        2
        """
        check_converged(self.converged)
        check_not_long(self._parts.sample, "Matching")
        return DoseMatching(
            self._dose_fit,
            method=method,
            dose_caliper=dose_caliper,
            gps_weight=gps_weight,
            variance_weight=variance_weight,
            variance_caliper=variance_caliper,
            exact=exact_names(exact),
            dose_range=dose_range,
            common_support=common_support,
            n_jobs=n_jobs,
        )

    @property
    def theta(self) -> pd.Series:
        """The parameters of g, named by term."""
        names = self._solution.problem.names
        first = len(self._solution.mean_coef)
        return pd.Series(self._solution.params[first : first + len(names)], names, name="theta", copy=True)

    @property
    def sigma(self) -> float:
        """The standard deviation where g is 1."""
        return self._solution.sigma

    @property
    def fittedvalues(self) -> pd.Series:
        """Each unit's mean dose."""
        return self._sample.series(self._solution.mean, "mean")

    @property
    def fitted_sd(self) -> pd.Series:
        """The standard deviation of each unit's dose, σ·g."""
        return self._sample.series(self._solution.sd, "sd")

    @property
    def resid(self) -> pd.Series:
        """Each dose minus its mean."""
        return self._sample.series(self._solution.residuals, "resid")

    @property
    def resid_pearson(self) -> pd.Series:
        """Each residual over its standard deviation."""
        return self._sample.series(self._solution.residuals / self._solution.sd, "resid_pearson")

    def density(self, dose: Any) -> pd.Series:
        """The GPS at one dose for all units, or at one for each."""
        sample = self._parts.sample
        if np.ndim(dose) and len(dose) == len(sample.frame) > len(sample):  # given for the dropped rows too
            dose = aligned(sample.frame, dose, "dose").to_numpy()[sample.rows]
        return _density(dose, sample.index, self._dose_fit)

    @cached_property
    def _variance_test(self) -> HypothesisTest | None:
        return constant_variance_test(self._solution.problem)

    def test_variance(self) -> HypothesisTest:
        """Test for a constant variance, by the studentized (Koenker) score test.

        The alternative is the model's variance function. After ``variance="auto"`` or ``"~ 1"`` it is all the
        terms that ``"auto"`` chooses from. Errors need not be normal.

        Returns
        -------
        HypothesisTest
            With ``statistic``, ``pvalue`` and ``df``.

        Examples
        --------
        >>> import gpsvar as gv
        >>> fit = gv.GPSModel.from_formula("wt71 ~ sex + ht", gv.datasets.load_nhefs(), variance="~ age").fit()
        >>> fit.test_variance().df
        1
        """
        if self._variance_test is None:
            raise InputError("There are no terms to test the variance against. Add covariates to the formula.")
        return self._variance_test

    def plot_variance(self, *, terms: str | list[str] | None = None, ax: Any = None) -> Figure:
        """Plot the absolute residuals against the fitted mean and each covariate.

        Each panel has their smooth, and the same smooth of what the fitted variance function expects of them.
        Where the two part, g is missing something.

        Parameters
        ----------
        terms : str or list of str, optional
            The columns to show. By default the fitted mean, then every covariate.
        ax : matplotlib Axes, or an array of them, optional
            One for each panel. If there are fewer, or without `ax` more than twelve panels, the covariates
            most related to the spread are shown.

        Examples
        --------
        >>> import gpsvar as gv
        >>> fit = gv.GPSModel.from_formula("wt71 ~ sex + ht", gv.datasets.load_nhefs()).fit()
        >>> len(fit.plot_variance().axes)
        3
        """
        sample, solution = self._sample, self._solution
        names = [name for name, role in sample.roles.items() if role == "covariate"]
        shown: dict[str, Covariate] = {}
        if terms is None and (not names or np.ptp(self._solution.mean) > 1e-9 * solution.sd.min()):
            shown[f"Fitted mean of {sample.name}"] = self._solution.mean

        if isinstance(terms, str):
            terms = [terms]
        for name in names if terms is None else terms or [""]:
            if name not in names:
                raise InputError(f"terms must name covariates' columns, not {name!r}. {suggestion(name, names)}")
            shown[str(name)] = _covariate(sample, name)
        return draw_variance(shown, solution.residuals, solution.sd, sample.weights, ax=ax)

    def plot_diagnostics(self, *, ax: Any = None) -> Figure:
        """Plot the standardized residuals against normal quantiles, and against the fitted mean.

        Parameters
        ----------
        ax : pair of matplotlib Axes, optional
            A single one gets the first plot.

        Examples
        --------
        >>> import gpsvar as gv
        >>> fit = gv.GPSModel.from_formula("wt71 ~ sex + ht", gv.datasets.load_nhefs()).fit()
        >>> len(fit.plot_diagnostics().axes)
        2
        """
        sample, solution = self._sample, self._solution
        standardized = solution.residuals / solution.sd
        return draw_diagnostics(self._solution.mean, standardized, sample.weights, sample.name, ax=ax)

    @property
    def _variance_label(self) -> str:
        problem = self._solution.problem
        if problem.variance is not None:
            return repr(problem.variance)
        return f"auto, which chose {' + '.join(problem.names) or 'a constant variance'}"

    def _facts(self) -> dict[str, Any]:
        """The lines that every summary has."""
        sample, test = self._sample, self._variance_test
        return {
            "Dose": sample.name,
            "Rows": len(sample),
            "Rows at the heap": len(self._parts.sample) - len(sample) or None,
            **layout_facts(sample if self._parts.sample.panel is None else self._parts.sample),
            "Survey strata": sample.n_survey_strata,
            "Variance": self._variance_label,
            "Constant variance": test.line if test else None,
            "Converged": self.converged,
        }

    def _notes(self, names: list[str]) -> list[str]:
        test = self._variance_test
        return [
            *self._sample.notes,
            *self._solution.notes,
            *self._covariance.notes(names),
            *(test.notes if test else ()),
        ]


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

    def __init__(self, model: GPSModel, solution: DoseSolution, method: str, cov_type: str, refit: Refit) -> None:
        df = sampling_of(solution.problem.sample).df if cov_type == "robust" else np.inf
        params = pd.Series(solution.params, index=model.data.param_names, copy=True)
        super().__init__(model, params, scale=solution.sigma**2, use_t=df < np.inf)
        self._hold(solution, cov_type, Origin("linear", method=method), refit)

        self.method = method
        self.cov_type = cov_type
        self.iterations = solution.root.iterations
        self.nobs = model.nobs
        self.df_model = model.df_model
        self.df_resid = model.df_resid
        if self.use_t:
            self.df_resid_inference = df

    @property
    def cov_params_default(self) -> FloatArray:
        return self._covariance.matrix

    @property
    def _terms(self) -> dict[str, list[int]]:
        problem = self._solution.problem
        terms = dict(self.model.matrix.terms)
        term_of = {problem.z.names[j]: term for term, columns in problem.z.terms.items() for j in columns}
        for position, name in enumerate(problem.names, len(self.beta)):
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
        return self._solution.loglike + float(np.sum(self._sample.weights * self._parts.log_jacobian))

    @property
    def aic(self) -> float:
        """Akaike's criterion, counting β, θ and σ."""
        return -2 * self.llf + 2 * len(self.params)

    @property
    def bic(self) -> float:
        """Schwarz's criterion, counting β, θ and σ."""
        return -2 * self.llf + float(np.log(self.nobs)) * len(self.params)

    def _frame(self, data: Any) -> pd.DataFrame:
        """New data as a frame. A model built from arrays also takes rows of its matrix."""
        if hasattr(self.model, "formula") or not isinstance(data, np.ndarray | list):
            return data if isinstance(data, pd.DataFrame) else snapshot(data)
        columns = self.model.matrix.frame.columns[:-1]
        rows = np.asarray(data)
        rows = rows[:, None] if rows.ndim == 1 and len(columns) == 1 else np.atleast_2d(rows)
        if rows.shape[1:] != (len(columns),):
            raise InputError(f"New rows need a column for each of {listed(columns)}, not the shape {rows.shape}.")
        return pd.DataFrame(rows, columns=columns)

    def _moments(self, data: Any) -> tuple[pd.Index, Block, FloatArray, FloatArray]:
        """The labels, the mean's matrix, the mean and the standard deviation of new data or of the sample."""
        solution = self._solution
        if data is None:
            return self._sample.index, self.model.matrix.values, self._solution.mean, solution.sd.copy()
        frame = self._frame(data)
        x, z = self.model.matrix.transform(frame), solution.problem.z.transform(frame)
        mean = solution.mean_at(x)
        known = ~np.isnan(z).any(axis=1) & ~(solution.form.uses_mean & np.isnan(mean))
        sd = np.full(len(frame), np.nan)
        sd[known] = solution.sd_at(mean[known], z[known])

        outside = known & ~(np.isfinite(sd) & (sd > 0))
        if outside.any():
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
        return Prediction(mean, self._covariance.of_mean_at(x), sd**2, df, "t" if df else "norm", index)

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
        return _density(dose, index, self._solution.distribution(mean, sd, self._frame(data)))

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
        table = self._coefficient_frame(alpha)
        p = len(self.beta)
        if self._solution.form.has_sigma:  # σ = 0 is no hypothesis
            table.iloc[-1, 2:4] = ""
        method = {"iwls": "iterated WLS", "ml": "maximum likelihood"}[self.method]
        facts = self._facts() | {
            "Method": f"{method}, with a floor" if self._solution.floor else method,
            "Covariance": self._covariance.label,
            "Log-likelihood": f"{self.llf:.2f}",
            "AIC, BIC": f"{self.aic:.2f}, {self.bic:.2f}",
        }
        tables = {"Mean (β)": table.iloc[:p], "Standard deviation (θ, σ)": table.iloc[p:]}
        return Summary("GPS model", facts, tables, self._notes(list(self.params.index)))

    def _headline(self) -> str:
        failed = "" if self.converged else ", not converged"
        return f"{self._sample.name}, {counted(self.nobs)}, variance {self._variance_label}{failed}"


class Prediction(PredictionResults):
    """Predicted doses, with intervals for their means and for new doses."""

    def conf_int(self, obs: bool = False, alpha: float = 0.05) -> FloatArray:
        """Limits for the mean, or with `obs` for a new dose under normal errors."""
        return super().conf_int(obs, check_number("alpha", alpha, 0, 1))


class LearnedDose(FittedDose, Reported):
    """Out-of-fold mean doses, with a variance function fitted to their residuals.

    Examples
    --------
    >>> import gpsvar as gv
    >>> from sklearn.linear_model import Ridge
    >>> fit = gv.cross_fit("wt71 ~ sex + ht", gv.datasets.load_nhefs(), Ridge(), variance="~ ht")
    >>> list(fit.theta.index)
    ['ht']
    """

    def __init__(self, solution: DoseSolution, learner: str, origin: Origin, refit: Refit) -> None:
        self._hold(solution, "robust", origin, refit)
        self._learner = learner

    def summary(self) -> Summary:
        """How well the learner predicts the dose, and a table for θ and σ."""
        sample, solution = self._sample, self._solution
        squared_error = sample.weights @ solution.residuals**2 / len(sample)
        _, sd = mean_and_sd(sample.treatment, sample.weights)
        facts = self._facts() | {"Learner": self._learner, "Out-of-fold R²": float(1 - squared_error / sd**2)}

        names = solution.problem.parameter_names
        table = pd.DataFrame({"coef": solution.params, "std err": np.sqrt(np.diag(self._covariance.matrix))}, names)
        notes = [
            *self._notes(names),
            "The standard errors hold the learner's means fixed, and the spread includes the error of those means.",
        ]
        return Summary("GPS from cross-fitted means", facts, {"Standard deviation (θ, σ)": table}, notes)

    def _headline(self) -> str:
        return f"{self._sample.name}, {counted(len(self._sample))}, {self._learner}"


def _covariate(sample: Sample, name: Hashable) -> Covariate:
    """A column on the sample's rows: its levels if it is a factor or has few values, or else its numbers.

    A gap is shown as the model has it: at the median, or as a level of its own.
    """
    values = take(clean(sample.frame[name]), sample.rows)
    factors = {factor for column in sample.covariates.columns for factor, _ in column.parts if factor.levels}
    widths = [factor.width for factor in factors if tuple(factor.expression.columns) == (name,)]
    few = max([6, *widths])
    if values.dtype == float and (len(np.unique(values[:1000])) > few or len(pd.unique(values)) > few):
        return filled(values, typical(values))
    levels = categorize(values)
    return filled(levels, gap_level(levels.categories)) if levels.isna().any() else levels


def _density(dose: Any, index: pd.Index, distribution: DoseDistribution) -> pd.Series:
    """The GPS at one dose for all rows, or at one for each."""
    column = aligned(pd.DataFrame(index=index), dose if np.ndim(dose) else np.full(len(index), dose), "dose")
    doses = clean(column)
    if doses.dtype != float:  # a missing dose gives NaN, but text is an error
        doses = as_numbers(column.name, doses, "dose")
    return pd.Series(distribution.density(doses), index, name="gps")
