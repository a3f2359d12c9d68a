"""What weighting and matching for a dose have in common."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from gpsvar.data.errors import InputError, check_number, counted
from gpsvar.data.matrix import Matrix
from gpsvar.design.balance import Tables
from gpsvar.design.balance_tables import along_dose, dose_counts, dose_tables
from gpsvar.design.base import Design, Range, in_range
from gpsvar.effects.dose_response import DoseResponse
from gpsvar.effects.doses import NEAR, central_doses
from gpsvar.effects.result import Part
from gpsvar.effects.subgroups import Subgroups
from gpsvar.effects.time_to_event.pseudo_outcomes import at_horizon
from gpsvar.numerics.arrays import BoolArray, FloatArray
from gpsvar.numerics.imbalance import dose_correlations, more_than_two_values
from gpsvar.numerics.threads import one_thread
from gpsvar.report import design_plots
from gpsvar.stages import DoseFit, DoseWeighting

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclass(eq=False, repr=False, kw_only=True)
class DoseDesign(Design[DoseFit, DoseWeighting]):
    """A design for a dose."""

    dose_range: Range | None

    def _trim(self) -> tuple[BoolArray, tuple[float, float], tuple[str, ...]]:
        """The rows in range, the doses that they span, and a note on the others."""
        dose = self._fit.sample.treatment
        keep, notes = in_range("dose_range", self.dose_range, dose)
        if not more_than_two_values(dose[keep]):
            raise InputError(
                f"A dose must have more than two values, and the {counted(keep.sum())} in use do not. "
                f"Use more of the observed doses, {dose.min():.7g} to {dose.max():.7g}."
            )
        low, high = dose[keep].min(), dose[keep].max()
        # A limit of the range is within the data if doses lie close to it on both sides.
        near, (below, above) = (NEAR * (high - low), (None, None) if self.dose_range is None else self.dose_range)
        if below is not None and max(low - near, dose.min()) <= below:
            low = below
        if above is not None and above <= min(high + near, dose.max()):
            high = above
        return keep, (float(low), float(high)), notes

    def dose_response(
        self,
        outcome: str,
        *,
        doses: ArrayLike | None = None,
        bandwidth: float | None = None,
        reference: float | None = None,
        scale: str = "difference",
        family: Any = None,
        person_time: str | None = None,
        horizon: float | None = None,
        cause: int | None = None,
        censoring: str | None = None,
        learner: Any = None,
        folds: int = 10,
        seed: int = 0,
        by: Hashable | None = None,
        small_sample: bool = True,
    ) -> DoseResponse:
        """Estimate the mean outcome had everyone been given each dose.

        Parameters
        ----------
        outcome : str
            ``"y"`` is doubly robust, with a searched outcome model. ``"y ~ age + bs(bmi, df=4)"`` uses those
            terms and a regression spline in the dose. ``"y ~ 1"`` uses the design alone.
        doses : array_like, optional
            Where to report the curve. By default, 50 points over the central 90% of the observed doses.
        bandwidth : float, optional
            The standard deviation of the smoother's kernel, in units of the dose.
        reference : float, optional
            A dose against which to report the others.
        scale : {"difference", "ratio", "odds_ratio"}
            How to compare them.
        family : {"gaussian", "binomial", "poisson"} or statsmodels family, optional
            A 0/1, boolean or yes/no outcome is binomial, and any other Gaussian.
        person_time : str, optional
            A column. The outcome is then a count, and the curve is in events for each unit of person-time.
        horizon : float, optional
            For ``"Surv(time, event)"`` in the place of ``"y"``. The outcome is then the risk by that time.
        cause : int, optional
            With competing events, the value of `event` that counts. 0 is censored.
        censoring : str, optional
            Terms for the model of censoring. By default it has the covariates and their products with the treatment.
        learner : scikit-learn estimator, optional
            An outcome model, cross-fitted in `folds` folds drawn with `seed`.
        by : str, optional
            A column. The design and the outcome model are redone within each of its subgroups. One that cannot
            be estimated gets empty cells and a note.
        small_sample : bool
            Whether the errors allow for leverage and for few events or clusters. False gives the plain sandwich.

        Examples
        --------
        >>> import gpsvar as gv
        >>> smokers = gv.datasets.load_nhefs().query("qsmk == 0")
        >>> fit = gv.GPSModel.from_formula("smkintensity82_71 ~ age + sex + smokeintensity", smokers).fit()
        >>> fit.weight().dose_response("wt82_71", doses=[-10, 0, 10]).summary_frame().shape
        (3, 8)
        """
        if bandwidth is not None:
            check_number("bandwidth", bandwidth, 0)
        kind = {
            "family": family,
            "person_time": person_time,
            "horizon": horizon,
            "cause": cause,
            "censoring": censoring,
        }
        parts = self._parts(outcome, learner=learner, folds=folds, seed=seed, by=by, small_sample=small_sample, **kind)
        return DoseResponse(parts, doses=doses, bandwidth=bandwidth, reference=reference, scale=scale)

    @one_thread
    def _parts(self, outcome: str, **options: Any) -> Subgroups[Part[DoseWeighting]]:
        """A time to an event is replaced by its pseudo-outcome, which is then like any other."""
        return (
            super()
            ._parts(outcome, **options)
            .map(
                lambda part: (
                    replace(part, outcome=at_horizon(part.design, part.outcome)) if part.outcome.follow_up else part
                )
            )
        )

    def plot(self, *, ax: Any = None) -> "Figure":
        """The weights against the dose."""
        design = self._weighting
        return design_plots.dose_weights(design.sample.treatment, design.weights, design.sample.name, ax)

    def _added_columns(self) -> dict[str, Any]:
        return {"gps": self._weighting.fit.density(self._weighting.sample.treatment)}

    def _tables(self, covariates: Matrix) -> Tables:
        design = self._weighting
        return dose_tables(covariates, design.sample, design.weights, central_doses([design.sample], design.span))

    def _imbalance(self) -> FloatArray:
        sample = self._weighting.sample
        return dose_correlations(sample.covariates.values, sample.treatment, self._weighting.weights)[0]

    def _counts(self) -> "pd.DataFrame":
        return dose_counts(self._weighting.sample, self._weighting.weights)

    def _cautions(self) -> list[str]:
        design, sample = self._weighting, self._weighting.sample
        notes = along_dose(sample.covariates, sample, design.weights, central_doses([sample], design.span))[1]
        if self.ess < min(100, len(sample) / 2):
            notes.append(f"The effective sample size is small: {self.ess:.0f} of {counted(len(sample))}.")
        return notes
