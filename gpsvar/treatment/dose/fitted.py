"""What every fitted model of a dose has, whether its mean is linear or learned."""

from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from gpsvar.data.columns import aligned, as_numbers, categorize, clean, take
from gpsvar.data.errors import InputError, suggestion
from gpsvar.data.gaps import filled, gap_level, typical
from gpsvar.data.records import Sample
from gpsvar.description.treatment import Origin
from gpsvar.inference.hypothesis import HypothesisTest
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.dose_distribution import DoseDistribution, on_scale
from gpsvar.numerics.error_shapes import Residuals
from gpsvar.report import variance_plots
from gpsvar.stages import DoseFit
from gpsvar.treatment.dose.designs import DoseDesigns
from gpsvar.treatment.dose.parts import DoseParts
from gpsvar.treatment.dose.solution import DoseSolution
from gpsvar.treatment.dose.variance_tests import constant_variance_test
from gpsvar.treatment.refitting import Refit


class FittedDose(DoseDesigns):
    """Mixin for a class that sets `_solution`, `_parts`, `_mean_origin` and `converged`.

    The fitted values and residuals are of the modelled part: the rows above any heap, after any transform.
    """

    _solution: DoseSolution
    _parts: DoseParts
    _mean_origin: Origin
    _refit: Refit | None = None

    @property
    def _sample(self) -> Sample:
        return self._solution.problem.sample

    @property
    def _mean(self) -> FloatArray:
        return self._solution.mean

    def _mean_of_all(self) -> FloatArray:
        """For the rows at a heap too: the mean that they would have above it."""
        raise NotImplementedError

    @cached_property
    def _dose_fit(self) -> DoseFit:
        parts, solution = self._parts, self._solution
        mean, sd = self._mean, solution.sd
        if parts.heap is not None:
            mean = self._mean_of_all()
            sd = solution.sd_at(mean, solution.problem.z.transform(parts.frame))
            sd[np.isnan(sd)] = solution.sd.min()
        residuals = Residuals(solution.residuals / solution.sd, self._sample.weights)
        law: dict[str, Any] = vars(self._law(mean, sd)) | {"residuals": residuals, "origin": self._origin}
        return DoseFit(parts.sample, **law, notes=(*parts.notes, *solution.notes), without=self._refit)

    @property
    def _origin(self) -> Origin:
        problem = self._solution.problem
        return replace(
            self._mean_origin,
            mean_terms=tuple(term for term in self._parts.modelled.mean.terms if term != "Intercept"),
            variance="auto" if problem.variance is None else type(problem.variance).__name__,
            variance_terms=tuple(term for term in problem.z.terms if term != "Intercept"),
            floored=bool(self._solution.floor),
        )

    def _law(self, mean: FloatArray, sd: FloatArray, data: Any = None) -> DoseDistribution:
        """From the modelled mean and spread of the whole sample's rows, or of new data."""
        parts, fitted = self._parts, self._solution.sd
        if parts.heap is not None:  # rows like those at the heap may lie far beyond the ones that were fitted
            mean, sd = np.maximum(mean, on_scale(parts.heap, log=parts.log)), sd.clip(fitted.min(), fitted.max())
        return DoseDistribution(mean, sd, log=parts.log, heap=parts.heap, heap_chance=parts.heap_chance(data))

    @property
    def theta(self) -> pd.Series:
        """The parameters of g, named by term."""
        names, first = self._solution.problem.names, len(self._solution.mean_coef)
        return pd.Series(self._solution.params[first : first + len(names)], names, name="theta", copy=True)

    @property
    def sigma(self) -> float:
        """The standard deviation where g is 1."""
        return self._solution.sigma

    @property
    def fittedvalues(self) -> pd.Series:
        """Each unit's mean dose."""
        return self._sample.series(self._mean, "mean")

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
        return density(dose, sample.index, self._dose_fit)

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
        shown: dict[str, variance_plots.Covariate] = {}
        if terms is None and (not names or np.ptp(self._mean) > 1e-9 * solution.sd.min()):
            shown[f"Fitted mean of {sample.name}"] = self._mean
        for name in names if terms is None else [terms] if isinstance(terms, str) else terms or [""]:
            if name not in names:
                raise InputError(f"terms must name covariates' columns, not {name!r}. {suggestion(name, names)}")
            shown[str(name)] = _covariate(sample, name)
        return variance_plots.plot_variance(shown, solution.residuals, solution.sd, sample.weights, ax=ax)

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
        return variance_plots.plot_diagnostics(self._mean, standardized, sample.weights, sample.name, ax=ax)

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
            "Clusters": sample.n_clusters,
            "Survey strata": sample.n_survey_strata,
            "Variance": self._variance_label,
            "Constant variance": test.line if test else None,
            "Converged": self.converged,
        }

    def _notes(self, names: list[str]) -> list[str]:
        test, solution = self._variance_test, self._solution
        return [
            *self._sample.notes,
            *self._parts.notes,
            *solution.notes,
            *solution.inference_notes(names),
            *(test.notes if test else ()),
        ]


def _covariate(sample: Sample, name: Hashable) -> variance_plots.Covariate:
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


def density(dose: Any, index: pd.Index, law: DoseDistribution) -> pd.Series:
    """The GPS at one dose for all rows, or at one for each."""
    column = aligned(pd.DataFrame(index=index), dose if np.ndim(dose) else np.full(len(index), dose), "dose")
    doses = clean(column)
    if doses.dtype != float:  # a missing dose gives NaN, but text is an error
        doses = as_numbers(column.name, doses, "dose")
    return pd.Series(law.density(doses), index, name="gps")
