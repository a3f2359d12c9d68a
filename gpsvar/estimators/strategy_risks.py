"""Each strategy's risk by the end of some periods, for as long as people follow it.

Periods are numbered here as in the data. The estimator, in `sequential`, counts them from 0.
"""

import numpy as np

from gpsvar.data.errors import InputError, listed
from gpsvar.estimators.arm_risks import made_to_rise
from gpsvar.estimators.arms import ArmMeans
from gpsvar.estimators.sequential import FEWEST_FOLLOWERS, StrategyMeans, strategy_estimates
from gpsvar.inference.contrasts import ArmEstimates
from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.stages import PeriodAnalysis


class Followers:
    """How long each strategy is followed. It refuses a design in which one has no estimate in any period.

    Attributes
    ----------
    counts
        The people who followed each strategy through each period: periods by strategies.
    end
        The last period through which every strategy has enough followers.
    """

    def __init__(self, analysis: PeriodAnalysis) -> None:
        design = analysis.design
        self._analysis, self._panel = analysis, design.panel
        self._names = list(analysis.settings.design.strategies)
        self.counts = design.followers

        periods = int(np.sum(self.counts.min(axis=1) >= FEWEST_FOLLOWERS))
        if not periods:
            raise InputError(
                f"{self._too_few(self.counts[0])} even in the first period. Leave that strategy out, give it a grace "
                "period, or use more data."
            )
        self.end = self._panel.start + periods - 1

    def at(self, periods: FloatArray) -> IntArray:
        """A row for each period, and a column for each strategy."""
        return self.counts[self.places(periods)]

    def places(self, periods: FloatArray) -> IntArray:
        """The periods, counted from 0."""
        return (np.asarray(periods) - self._panel.start).astype(np.intp)

    def check(self, option: str, period: float) -> None:
        """Refuse a period, which the caller gave as an `option`, that has no estimate."""
        panel = self._panel
        if period < panel.start or period % 1:
            raise InputError(
                f"{option} takes periods, which are the values of {panel.period_name!r} from {panel.start} on, not "
                f"{period:g}. A risk is that by the end of its period."
            )
        if period > self.end:
            place = int(period) - panel.start
            why = f"{self._too_few(self.counts[place])} by then" if place < panel.count else "The data end before then"
            raise InputError(
                f"{option}={period:g} is past the follow-up. {why}. The latest period that works is "
                f"{panel.period_name} = {self.end}."
            )
        self._check_outcomes(int(period) - panel.start)

    def _check_outcomes(self, place: int) -> None:
        """Refuse followers who lack the outcome, or the clusters for a standard error."""
        design, outcome = self._analysis.design, self._analysis.outcome
        rows = self._panel.by_period[place]
        known = design.following[rows] & outcome.observed[rows, None]
        when = f"at {self._panel.period_name} = {self._panel.start + place}"
        if not self._analysis.period_outcome.is_event and known.sum(axis=0).min() < FEWEST_FOLLOWERS:
            raise InputError(
                f"{self._too_few(known.sum(axis=0))} whose outcome is known {when}. Pass another horizon=."
            )

        if design.sample.clusters is None or not self._panel.clustered:
            return
        for name, follows in zip(self._names, design.following[rows].T, strict=True):
            if not np.ptp(design.sample.clusters[rows[follows]]):
                raise InputError(
                    f"Clustered errors need each strategy in at least two clusters, but the followers of {name!r} are "
                    f"in one {when}. Use more clusters, cluster on smaller units, or ask about an earlier period."
                )

    def _too_few(self, counts: IntArray) -> str:
        name = self._names[counts.argmin()]
        return (
            f"An estimate needs {FEWEST_FOLLOWERS} followers of each strategy, and {listed([name])} has {counts.min()}"
        )


class StrategyRisks:
    """The fitted models of an event in long data, from which the strategies' risks are read."""

    def __init__(self, analysis: PeriodAnalysis, followers: Followers) -> None:
        self.design, self.outcome, self.followers = analysis.design, analysis.period_outcome, followers
        if not self.outcome.event.any():
            raise InputError(f"No one has the event {self.outcome.event_name!r}. Use more data.")
        self.means = StrategyMeans(self.design, self.outcome)
        self._curves: dict[tuple[int, ...], ArmEstimates] = {}  # each takes a pass backward for every period

    def curves(self, periods: FloatArray) -> ArmEstimates:
        """The risks, with each strategy's made to rise."""
        horizons = tuple(self.followers.places(periods).tolist())
        if horizons not in self._curves:
            self._curves[horizons] = self._estimates(made_to_rise(self.means.at(horizons)))
        return self._curves[horizons]

    def restricted_shares(self, period: float) -> ArmEstimates:
        """The shares of the periods up to this one: those lost to one cause, or else completed free of the event."""
        lost = self._estimates(self.means.at(self.followers.places(np.array([period])).tolist(), time_lost=True))
        return lost if self.outcome.by_cause else lost.complement()

    def _estimates(self, means: ArmMeans) -> ArmEstimates:
        return strategy_estimates([means], self.design, self.outcome)
