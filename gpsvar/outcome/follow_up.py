"""The models behind a time to an event: the hazards of each way in which follow-up may end."""

from dataclasses import replace

import numpy as np
import pandas as pd

from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.notes import Note, Severity, fact
from gpsvar.data.outcome import Outcome
from gpsvar.data.sample import Sample
from gpsvar.numerics.arrays import BoolArray, FloatArray, blocks
from gpsvar.outcome.cox import CERTAIN
from gpsvar.outcome.hazard_errors import HazardErrors
from gpsvar.outcome.hazards import EventHazard, Failures, Terms, censoring_hazard, event_hazard
from gpsvar.outcome.missingness import NOTABLE, RARE, hardly_followed
from gpsvar.outcome.model import Given
from gpsvar.outcome.time_steps import bin_edges
from gpsvar.stages import Weighting


class FollowUpModel:
    """The hazards of the event, of any competing event and of censoring. None depends on the times asked for.

    Attributes
    ----------
    causes
        The hazard of the event, and then of those that compete with it, if any row had one.
    errors
        How the fit of each of those moves an estimate.
    censoring
        The hazard of censoring, if any row was censored before `end`.
    edges
        The ends of the bins into which follow-up is cut.
    """

    def __init__(self, design: Weighting, outcome: Outcome, end: float) -> None:
        follow_up = outcome.follow_up
        assert follow_up is not None
        self.follow_up, self.design, self.arms = follow_up, design, design.arms

        covariates, terms, words = _censoring_terms(design.sample, outcome)
        censorings = self._failures(follow_up.censored & (follow_up.time < end), covariates)
        self.censoring = censoring_hazard(censorings, covariates, terms) if censorings else None
        self._notes = (fact("Model of censoring", f"{words}."), *outcome.notes) if censorings else outcome.notes

        covariates = outcome.covariates or design.sample.covariates.without_columns()
        terms = "searched" if outcome.searched else "written"
        competing = ~follow_up.censored & ~follow_up.event
        endings = [self._failures(fails, covariates) for fails in (follow_up.event, competing)]
        self.causes = [event_hazard(failures, covariates, terms) for failures in endings if failures]
        self.event = self.causes[0]  # `Exits` has seen that there are some

        self.edges = np.union1d(bin_edges(follow_up), [cause.cuts for cause in self.causes])
        self.errors = [HazardErrors(cause, follow_up.time, self.edges, outcome.small_sample) for cause in self.causes]

    def _failures(self, fails: BoolArray, covariates: Matrix) -> Failures | None:
        """Those to which a hazard on some covariates is fitted, if there are any."""
        design, sample = self.design, self.design.sample
        if not covariates.columns:  # then the design's weights must adjust for them
            sample = replace(sample, weights=design.weights / design.weights.mean())
        return Failures(sample, self.arms, self.follow_up, fails) if sample.weights @ fails else None

    def chances(self, times: FloatArray, rows: slice) -> FloatArray:
        """Some rows' chances of being followed past each time."""
        if self.censoring is None:
            return np.ones((len(times), len(self.arms[rows])))
        return np.exp(-np.minimum(self.censoring.in_own_arm(times, rows), CERTAIN))

    def unfollowed(self, times: FloatArray) -> tuple[FloatArray, BoolArray]:
        """The share of the target that can hardly be followed to each time, and whether most of it would be lost."""
        target, just_before = self.design.target, np.nextafter(times, -1)
        hardly, followed = np.zeros((2, len(times)))
        for rows in blocks(len(target)):
            chances = self.chances(just_before, rows)
            hardly += (chances < RARE) @ target[rows]
            followed += chances @ target[rows]
        return hardly / target.sum(), followed < target.sum() / 2

    def well_followed(self, end: float) -> float:
        """The latest time up to `end` at which follow-up is not poor."""
        times = np.r_[self.edges[(self.edges > 0) & (self.edges < end)], end]
        shares, past_median = self.unfollowed(times)
        is_poor = (shares > NOTABLE) & past_median
        return float(times[~is_poor].max(initial=times[0]))

    def notes(self, time: float) -> tuple[str, ...]:
        """What bears on the risk by a time."""
        (share,), (past_median,) = self.unfollowed(np.array([time]))
        if share <= NOTABLE:
            return self._notes
        how_far = f"staying uncensored until {self.follow_up.time_name} = {time:g}"
        words = f"{hardly_followed(share, how_far)} Their risk by then rests on the outcome model."
        # With a closing date some cannot be followed even briefly. That is grave only past the median follow-up.
        caution = Note(f"Poor follow-up: {words}", Severity.OVERLAP, share) if past_median else Note(words, size=share)
        return *self._notes, caution


def _censoring_terms(sample: Sample, outcome: Outcome) -> tuple[Matrix, Terms, str]:
    """The covariates of the model of censoring, how they enter it, and the words for that."""
    if outcome.censoring is not None or outcome.covariates is None:
        covariates = outcome.censoring or sample.covariates.without_columns()
        return covariates, "written", f"{' + '.join(covariates.terms) or 'no covariates'}, beside {sample.name}"
    if outcome.searched:
        return sample.covariates, "searched", "searched in the same way"
    return sample.covariates, "products", "the covariates and their products"


class HazardReport(Given):
    """The model of the event's hazard. A row's fit is its cumulative hazard when its follow-up ended."""

    link = "log of the hazard"

    def __init__(self, hazard: EventHazard, outcome: Outcome) -> None:
        assert outcome.covariates is not None
        if outcome.searched:
            words = "of the hazard, with a baseline for each arm, and terms that may change over four periods of "
            notes = [fact("Outcome model", words + "follow-up."), *hazard.model.notes]
        else:
            terms = " + ".join(outcome.covariates.terms)
            notes = [fact("Outcome model", f"Cox's on {terms}, with a baseline for each arm.")]
        super().__init__(hazard.at_exit, *notes)
        self._table = hazard.coefficients()

    def coefficients(self) -> pd.DataFrame:
        return self._table
