"""What weighting and matching for a dose have in common."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
lazy import pandas as pd
lazy from matplotlib.figure import Figure

from gpsvar.data.errors import InputError, check_flag, counted
from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.labels import GivenLabels, Labels, treatment_name
from gpsvar.data.notes import Note, Severity
from gpsvar.data.outcome import Outcome
from gpsvar.data.rows import Loss
from gpsvar.description.design import DesignSettings, WeightsDescription
from gpsvar.design.balance import THRESHOLD, Tables, sentences
from gpsvar.design.balance_tables import describe_dose_balance, dose_counts, dose_tables
from gpsvar.design.base import Range, exceeding, in_range
from gpsvar.design.dose_balance import DoseBalance
from gpsvar.design.dose_questions import DoseQuestions
from gpsvar.estimators.dose_grid import NEAR
from gpsvar.numerics.arrays import BoolArray, FloatArray
from gpsvar.numerics.dose_distribution import TAIL
from gpsvar.numerics.imbalance import more_than_two_values
from gpsvar.report.plots.scores import draw_dose_weights
from gpsvar.stages import DoseFit, DoseWeighting


@dataclass(eq=False, repr=False, kw_only=True)
class DoseDesign(DoseQuestions):
    """A design for a dose."""

    dose_range: Range | None
    common_support: bool
    _ends: tuple[float, float] | None = None  # of common support. Subgroups keep those of the whole sample

    def _trim(self) -> tuple[DoseFit, BoolArray, tuple[float, float], tuple[str, ...]]:
        """The fit of the rows with any common support; those of them in range, with their span; and notes."""
        check_flag("common_support", self.common_support)
        fit, dose = self._fit, self._fit.sample.treatment
        keep, notes = in_range("dose_range", self.dose_range, dose)
        span = self._span(keep)
        if not self.common_support:
            return fit, keep, span, notes
        if self.dose_range is None:
            raise InputError("common_support=True needs the doses that all must be able to get. Pass dose_range= too.")
        low, high = self._ends = self._ends or span
        able = (fit.chance_below(low) >= TAIL) & (fit.chance_below(high) <= 1 - TAIL)
        if len(np.unique(dose[keep & able])) < 3:
            raise InputError(
                f"common_support=True keeps those who could have had any dose from {low:g} to {high:g}, and only "
                f"{np.sum(keep & able)} of the {counted(keep.sum())} in that range could. Narrow the dose_range."
            )
        note = (
            f"Of the {counted(keep.sum())} in range, left out {np.sum(keep & ~able):,} who could not have had every "
            f"dose from {low:g} to {high:g}. The target population is the other {np.sum(keep & able):,}."
        )
        return fit.take(able), keep[able], self._span(keep & able), (*notes, note)

    def _out_of_range(self) -> list[Loss]:
        sample = self._fit.sample
        inside = in_range("dose_range", self.dose_range, sample.treatment)[0]
        kept = sample.among(self._weighting.sample)
        return [Loss("dose out of range", sample.rows[~inside]), Loss("no common support", sample.rows[~kept])]

    def _span(self, keep: BoolArray) -> tuple[float, float]:
        """The doses that count as within the data of these rows."""
        dose = self._fit.sample.treatment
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
        return float(low), float(high)

    def plot(self, *, labels: GivenLabels = None, ax: Any = None) -> Figure:
        """The weights against the dose, which `labels` may rename."""
        sample = self._weighting.sample
        name = treatment_name(sample, Labels(labels, sample.frame, sample.names))
        return draw_dose_weights(sample.treatment, self._weighting.weights, name, ax)

    def _added_columns(self) -> dict[str, Any]:
        return {"gps": self._weighting.fit.density(self._weighting.sample.treatment)}

    def _balance(self, covariates: Matrix, time: FloatArray | float = 1.0) -> DoseBalance:
        design = self._weighting
        sample = replace(design.sample, weights=design.sample.weights * time)
        return DoseBalance(covariates, sample, design.weights * time, design.span, design.fit.heap)

    def _tables(self, covariates: Matrix) -> Tables:
        return dose_tables(self._balance(covariates))

    def _imbalance(self) -> FloatArray:
        return np.nan_to_num(self._own_balance.correlations[0])

    @cached_property
    def _own_balance(self) -> DoseBalance:
        return self._balance(self._weighting.sample.covariates)

    @property
    def _doubly_robust(self) -> bool:
        return False

    @cached_property
    def _settings(self) -> DesignSettings:
        return DesignSettings(self._name, self._options, self._doubly_robust, self.dose_range, self.common_support)

    def _describe_weights(self, used: DoseWeighting, outcome: Outcome) -> WeightsDescription:
        balance = describe_dose_balance(self._own_balance) if self._weighting.sample.covariates.columns else None
        return WeightsDescription(self._describe_method(used), balance, np.array([self.ess]))

    def _counts(self) -> pd.DataFrame:
        return dose_counts(self._weighting.sample, self._weighting.weights)

    def _cautions(self) -> list[str]:
        sample = self._weighting.sample
        notes = sentences(self._own_balance.findings(), THRESHOLD)
        if self.ess < min(100, len(sample) / 2):
            notes.append(
                Note(
                    f"The effective sample size is small: {self.ess:.0f} of {counted(len(sample))}.",
                    Severity.SMALL,
                    -self.ess,
                )
            )
        return notes

    def _outcome_cautions(self, outcome: Outcome) -> list[str]:
        """A rate is that of the person-time, in which the design need not be balanced."""
        if np.ptp(outcome.person_time) == 0:
            return []
        covariates = self._weighting.sample.covariates
        opening = f"Weighted by {outcome.time_name or outcome.trials_name}, the design is"
        balance = self._balance(covariates, outcome.person_time)
        notes, sizes = sentences(balance.findings(), THRESHOLD, opening), np.abs(balance.correlations[0])
        if sizes.max(initial=0) <= THRESHOLD:
            return notes
        verdict = "not balanced" if balance.correlation_excess() > 0 else "uneven, though within chance"
        return [Note(f"{opening} {verdict}: {exceeding(sizes, covariates)}.", Severity.IMBALANCE, sizes.max()), *notes]
