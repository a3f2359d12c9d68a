"""The models behind a time to an event: the hazards of each way in which follow-up may end."""

from dataclasses import replace

import numpy as np
import pandas as pd

from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.notes import Note, Severity, fact
from gpsvar.data.outcome import Outcome
from gpsvar.numerics.arrays import BoolArray, FloatArray, blocks
from gpsvar.outcome.cox import CERTAIN
from gpsvar.outcome.hazard_errors import HazardErrors
from gpsvar.outcome.hazards import Hazard, Terms
from gpsvar.outcome.model import Given
from gpsvar.outcome.time_steps import bin_edges
from gpsvar.stages import Weighting

RARE = 0.05  # a chance of being followed, below which a row's risk is mostly extrapolated


class FollowUpModel:
    """The hazards of the event, of any competing event and of censoring. None depends on the times asked for."""

    def __init__(self, design: Weighting, outcome: Outcome, end: float) -> None:
        follow_up, sample, self.arms = outcome.follow_up, design.sample, design.arms
        assert follow_up is not None
        self.follow_up, self.design, nothing = follow_up, design, sample.covariates.without_columns()
        adjusted = outcome.covariates is not None
        terms: Terms = "searched" if outcome.searched else "written"

        def hazard(fails: BoolArray, covariates: Matrix, terms: Terms, *, carried: bool = False) -> Hazard | None:
            # With no covariates to adjust for, the design's weights must do so.
            rows = sample if covariates.columns else replace(sample, weights=design.weights / design.weights.mean())
            if not rows.weights @ fails:
                return None
            return Hazard(rows, self.arms, follow_up, fails, covariates, terms, carried=carried)

        lost = follow_up.censored & (follow_up.time < end)
        if outcome.censoring is None and adjusted:
            self.censoring = hazard(lost, sample.covariates, "searched" if outcome.searched else "products")
            words = "searched in the same way" if outcome.searched else "the covariates and their products"
        else:
            self.censoring = hazard(lost, outcome.censoring or nothing, "written")
            words = f"{' + '.join((outcome.censoring or nothing).terms) or 'no covariates'}, beside {sample.name}"
        self._notes = (*(() if self.censoring is None else [fact("Model of censoring", f"{words}.")]), *outcome.notes)

        endings = follow_up.event, ~follow_up.censored & ~follow_up.event
        causes = (hazard(fails, outcome.covariates or nothing, terms, carried=True) for fails in endings)
        self.causes = [cause for cause in causes if cause]
        self.event = self.causes[0]  # `Exits` has seen that there are some
        self.edges = np.union1d(bin_edges(follow_up), [cause.cuts for cause in self.causes])
        self.errors = [HazardErrors(cause, follow_up.time, self.edges, outcome.small_sample) for cause in self.causes]

    def chances(self, times: FloatArray, rows: slice) -> FloatArray:
        """Some rows' chances of being followed past each time."""
        if self.censoring is None:
            return np.ones((len(times), len(self.arms[rows])))
        return np.exp(-np.minimum(self.censoring.in_own_arm(times, rows), CERTAIN))

    def unfollowed(self, times: FloatArray) -> tuple[FloatArray, BoolArray]:
        """The share of the target that can hardly be followed to each time, and whether most of it would be lost."""
        target, before, totals = self.design.target, np.nextafter(times, -1), np.zeros((2, len(times)))
        for rows in blocks(len(target)):
            chances = self.chances(before, rows)
            totals += [(chances < RARE) @ target[rows], chances @ target[rows]]
        return totals[0] / target.sum(), totals[1] < target.sum() / 2

    def well_followed(self, end: float) -> float:
        """The latest time up to `end` at which follow-up is not poor."""
        times = np.r_[self.edges[(self.edges > 0) & (self.edges < end)], end]
        shares, past_median = self.unfollowed(times)
        return float(times[(shares <= 0.01) | ~past_median].max(initial=times[0]))

    def notes(self, time: float) -> tuple[str, ...]:
        """What bears on the risk by a time."""
        return *self._notes, *self._cautions(time)

    def _cautions(self, time: float) -> tuple[str, ...]:
        """With a closing date some cannot be followed even briefly. That is grave only past the median follow-up."""
        (share,), (past_median,) = self.unfollowed(np.array([time]))
        if share <= 0.01:
            return ()
        words = (
            f"{share:.0%} of the target population has under a {RARE:.0%} chance of staying uncensored until "
            f"{self.follow_up.time_name} = {time:g}. Their risk by then rests on the outcome model."
        )
        return (Note(f"Poor follow-up: {words}", Severity.OVERLAP, share) if past_median else Note(words, size=share),)


class HazardReport(Given):
    """The model of the event's hazard. A row's fit is its cumulative hazard when its follow-up ended."""

    link = "log of the hazard"

    def __init__(self, hazard: Hazard, outcome: Outcome) -> None:
        assert outcome.covariates is not None
        if outcome.searched:
            notes: list[str] = [
                fact(
                    "Outcome model",
                    "of the hazard, with a baseline for each arm, "
                    "and terms that may change over four periods of follow-up.",
                ),
                *hazard.model.notes,
            ]
        else:
            notes = [
                fact("Outcome model", f"Cox's on {' + '.join(outcome.covariates.terms)}, with a baseline for each arm.")
            ]
        super().__init__(hazard.at_exit, *notes)
        self._table = hazard.coefficients()

    def coefficients(self) -> pd.DataFrame:
        return self._table
