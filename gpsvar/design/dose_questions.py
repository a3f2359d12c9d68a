"""What can be asked of a design for a dose."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from numpy.typing import ArrayLike

from gpsvar.data.errors import check_number
from gpsvar.design.base import Design
from gpsvar.effects.dose_response import DoseResponse
from gpsvar.effects.result import Part
from gpsvar.effects.subgroups import Subgroups
from gpsvar.effects.time_to_event.pseudo_outcomes import at_horizon
from gpsvar.numerics.threads import one_thread
from gpsvar.stages import DoseFit, DoseWeighting


class DoseQuestions(Design[DoseFit, DoseWeighting]):
    """The curve, its trend, and policies."""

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
        trials: str | None = None,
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
        trials : str, optional
            A column. The outcome then counts events out of that many.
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
            "trials": trials,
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
