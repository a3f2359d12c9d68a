"""The step from any model of a dose to a design."""

from typing import Literal

import pandas as pd

from gpsvar.data.errors import check_converged
from gpsvar.design.base import Range
from gpsvar.design.cells import Exact, exact_names
from gpsvar.design.dose_matches import Choice, DoseMatching
from gpsvar.design.dose_weights import DoseWeights
from gpsvar.stages import DoseFit


class DoseDesigns:
    """Mixin for results that have each row's conditional mean and standard deviation."""

    converged: bool

    @property
    def _dose_fit(self) -> DoseFit:
        raise NotImplementedError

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
    ) -> DoseWeights:
        """Weight each row by f(dose) / f(dose | covariates).

        Parameters
        ----------
        density : {"kernel", "normal"}
            The shape of f(dose | covariates): a kernel density of the standardized residuals, or the normal.
        cap : "auto", float or None
            Cap the weights at √n times their median, at this quantile of them, or not at all.
        rebalance : bool
            EntropyBalancing the weights until the dose is uncorrelated with each covariate.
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
        return DoseWeights(
            self._dose_fit,
            density=density,
            cap=cap,
            rebalance=rebalance,
            dose_range=dose_range,
            common_support=common_support,
        )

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
