"""The hazard of one way for follow-up to end: an event, a competing event or censoring.

    Λ(t | a, x) = Σ over periods k of  rateₖ(a, x) · [the part of arm a's baseline up to t that falls in period k]

Written terms give Cox's model, which has one period. Given its baseline, Cox's model is a Poisson model of the
failures, with the baseline as the person-time. So the usual search can find the rates, and the period of follow-up is
one more variable among its terms.
"""

from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import pandas as pd

from gpsvar.data.follow_up import FollowUp
from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.outcome import Outcome
from gpsvar.data.sample import Sample
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray, RowBlocks, blocks, over, take_rows
from gpsvar.numerics.families import POISSON
from gpsvar.numerics.glm import WEAK_PRIOR
from gpsvar.numerics.linalg import product
from gpsvar.numerics.matrices import at_hand
from gpsvar.numerics.moments import interquartile_spread
from gpsvar.outcome.basis import coefficient_frame
from gpsvar.outcome.cox import MOST_INDEX, RiskSets, fit_cox, product_limit_steps
from gpsvar.outcome.glm import LinearModel, Offset, Training
from gpsvar.outcome.random_effects import random_columns
from gpsvar.outcome.searched import search_terms
from gpsvar.outcome.written import written_basis

PERIODS = 4  # of a searched model, with equal numbers of failures. It divides a block's rows
# The standard deviation of the log hazard that a search can find with no offset
# (test_a_good_predictor_narrows_the_interval).
SEARCHED_SPREAD = 1.5
MOST_SPREAD = 30  # the same, of any model. It keeps the index within MOST_INDEX, past which rows would lose their order

Terms = Literal["written", "products", "searched"]


def event_hazard(failures: Failures, covariates: Matrix, terms: Terms) -> EventHazard:
    """The hazard of an event, with a model that predicts for every arm and that can be carried into the errors."""
    cox = CoxFit(failures, covariates, terms)
    sample, sets = failures.sample, failures.sets
    if terms == "searched":
        model = search_terms(cox.poisson_data(sample, covariates), dose=sets.shape[0] == 1)
        return EventHazard(cox, model, cox.offset_table() if cox.offset_share else None)

    # An offset gives the index back, to have Cox's coefficients as the model's own.
    training = cox.poisson_data(sample, covariates, np.column_stack([-cox.index, np.zeros(len(sample))]))
    ridge = (np.arange(len(cox.coef)) > 0) / WEAK_PRIOR
    return EventHazard(cox, LinearModel(training, cox.basis, cox.coef, ridge), None)


def censoring_hazard(failures: Failures, covariates: Matrix, terms: Terms) -> Hazard:
    """The hazard of censoring, which is wanted only in each row's own arm, and is held fixed."""
    cox = CoxFit(failures, covariates, terms)
    if terms != "searched":
        return Hazard(cox, cox.offset)
    model = search_terms(cox.poisson_data(*_treatment_as_covariate(failures.sample, covariates)), dose=False)
    return Hazard(cox, cox.rates_of(model))


class Failures:
    """The rows whose follow-up ended in one way, and who was at risk in their arm at each of those `times`."""

    def __init__(self, sample: Sample, arms: IntArray, follow_up: FollowUp, fails: BoolArray) -> None:
        self.sample, self.arms = sample, arms
        # At a tie the event comes first, then any that compete with it, and then censoring.
        self.sets = RiskSets(2 * follow_up.order + ~follow_up.event, fails, arms, sample.weights)
        self.times = follow_up.times[self.sets.ranks // 4]


class CoxFit:
    """Cox's model of the terms as they stand, and the person-time that it gives a Poisson model of the failures.

    Attributes
    ----------
    index
        Each row's log relative hazard.
    offset
        The part of each row's relative hazard that its person-time holds, as a column.
    exposure
        That person-time, in each period.
    """

    def __init__(self, failures: Failures, covariates: Matrix, terms: Terms) -> None:
        sample, sets, searched = failures.sample, failures.sets, terms == "searched"
        self.failures = failures
        self.periods = Periods(sets, PERIODS if searched else 1)

        # Levels that a search shrinks would be overfitted here, and pass for a strong predictor.
        self.covariates = covariates.as_dense(~random_columns(covariates)) if searched else covariates
        ones = np.ones(len(sample))
        self.basis = written_basis(_training(sample, self.covariates, sets.fails, ones), products=terms == "products")
        columns = at_hand(self.basis)
        coef = fit_cox(columns, sets, np.full(self.basis.shape[1], 1 / WEAK_PRIOR))
        index = product(columns, coef)
        spread = interquartile_spread(index, ones)

        # A date of entry may set the order of the exits exactly, and then has no finite coefficient.
        kept = MOST_SPREAD / max(spread, MOST_SPREAD)
        self.coef = kept * coef
        self.index = (kept * index).clip(-MOST_INDEX, MOST_INDEX)

        # Under a strong predictor the baseline spans many orders of magnitude, and a few rows would have all the
        # person-time. So that takes a share of Cox's index: what a search can do without, or else the whole.
        self.offset_share = 1 - SEARCHED_SPREAD / max(kept * spread, SEARCHED_SPREAD) if searched else 1
        self.offset = np.exp(self.offset_share * self.index)[:, None]
        baseline = sets.breslow(np.exp(self.index)).cumsum(axis=1)
        self.exposure = self.periods.spans(baseline, failures.arms, sets.columns) * self.offset

    def poisson_data(self, sample: Sample, covariates: Matrix, lines: FloatArray | None = None) -> Training:
        """The failures and the person-time, with a row for each period of each row."""
        repeated = self.periods.repeated(sample, covariates)
        return _training(repeated, repeated.covariates, self.periods.failed.ravel(), self.exposure.ravel(), lines)

    def rates_of(self, model: LinearModel) -> FloatArray:
        """Each row's rate in each period, under a model of the `poisson_data`."""
        return model.fitted.reshape(self.exposure.shape) * self.offset

    def offset_table(self) -> pd.DataFrame:
        """The coefficients of the offset."""
        return coefficient_frame(self.basis, self.offset_share * self.coef, self.failures.sample, self.covariates.names)


class Hazard:
    """Each row's cumulative hazard in its own arm, given its rate in each period."""

    def __init__(self, cox: CoxFit, own_rates: FloatArray) -> None:
        sets = cox.failures.sets
        self.times, self.arms, self.periods = cox.failures.times, cox.failures.arms, cox.periods
        self.every_arm = range(sets.shape[0])
        self.cuts = self.times[self.periods.cuts[1:] - 1]  # the time at which each period ends
        self.own_rates = own_rates
        self.baseline = _baseline(self.periods, own_rates)
        self.at_exit = np.einsum("ip,ip->i", own_rates, self.periods.spans(self.baseline, self.arms, sets.columns))

    def spans(self, times: FloatArray, arm: int) -> FloatArray:
        """The part of an arm's baseline, up to and at each time, that falls in each period."""
        return self.periods.spans(self.baseline, arm, np.searchsorted(self.times, times, side="right"))

    def in_own_arm(self, times: FloatArray, rows: slice) -> FloatArray:
        """The cumulative hazard up to and at each time, with a column for each of some rows."""
        rates = self.own_rates[rows].T * (self.arms[rows] == np.reshape(self.every_arm, (-1, 1, 1)))
        return np.hstack([self.spans(times, arm) for arm in self.every_arm]) @ np.vstack(rates)

    def period_of(self, times: FloatArray) -> IntArray:
        return np.searchsorted(self.cuts[:-1], times)


class EventHazard(Hazard):
    """A hazard with its Poisson `model`, which gives each row's rates in the other arms too."""

    def __init__(self, cox: CoxFit, model: LinearModel, offset_table: pd.DataFrame | None) -> None:
        super().__init__(cox, cox.rates_of(model))
        self.model, self.exposure = model, cox.exposure
        self._offset, self._offset_table = cox.offset, offset_table

    @cached_property
    def rates(self) -> FloatArray:
        """In each arm, for each row and period."""
        if len(self.every_arm) == 1:
            return self.own_rates[None]
        rates = np.concatenate(
            [self.model.predict(np.array([self.every_arm], float), rows) for rows in blocks(self.exposure.size)]
        )
        return rates.T.reshape(-1, *self.exposure.shape) * self._offset

    @cached_property
    def own_columns(self) -> RowBlocks:
        """The model's, for the repeated sample."""
        return at_hand(self.model.basis)

    def coefficients(self) -> pd.DataFrame:
        """All but the constant and the arms, which the baselines hold."""
        first = 1 + len(self.model.basis.variables.treatments)
        table = self.model.coefficients().iloc[first:]
        if self._offset_table is None:
            return table
        offsets = self._offset_table.iloc[first:].rename("{} (offset)".format).assign(shrunk=0.0)
        return pd.concat([offsets, table])

    def cumulative(self, times: FloatArray, arm: int, rows: slice) -> FloatArray:
        """As `in_own_arm`, had the rows been in an arm."""
        return self.spans(times, arm) @ self.rates[arm, rows].T

    def columns(self, arm: int, repeated: slice) -> Any:
        """The model's, for some rows of the repeated sample had they been in an arm. A dose stays as it is."""
        if len(self.every_arm) == 1:
            return self.own_columns[repeated]
        return self.model.basis.under(np.full(repeated.stop - repeated.start, float(arm)), repeated)


class Periods:
    """Follow-up cut into periods. Its matrices have a row for each row of the data, and a column for each period."""

    def __init__(self, sets: RiskSets, count: int) -> None:
        inner = np.quantile(sets.columns[sets.fails], np.arange(1, count) / count, method="inverted_cdf")
        self.sets, self.count = sets, count
        self.cuts = np.r_[0, inner, sets.shape[1] - 1].astype(np.intp)  # columns of the risk sets' tables

    @cached_property
    def entered(self) -> BoolArray:
        return self.sets.columns[:, None] > self.cuts[:-1]

    @cached_property
    def failed(self) -> BoolArray:
        return self.sets.fails[:, None] & self.entered & (self.sets.columns[:, None] <= self.cuts[1:])

    def spans(self, baseline: FloatArray, arms: IntArray | int, columns: IntArray) -> FloatArray:
        """The part of a cumulative baseline, up to some of its columns, that falls in each period."""
        return np.diff(baseline[np.reshape(arms, (-1, 1)), np.minimum(columns[:, None], self.cuts)])

    def rows(self, rows: slice) -> slice:
        """Those of the repeated sample that stand for some rows."""
        return slice(rows.start * self.count, rows.stop * self.count)

    def repeated(self, sample: Sample, covariates: Matrix) -> Sample:
        """A row for each period of each row, with the period among the covariates."""
        if self.count == 1:
            return replace(sample, covariates=covariates)
        each = np.arange(len(sample)).repeat(self.count)
        periods = np.tile(np.arange(1.0, self.count + 1), len(sample))
        return replace(
            sample,
            rows=sample.rows[each],
            treatment=sample.treatment[each],
            covariates=replace(covariates, values=take_rows(covariates.values, each)).beside("period", periods),
            weights=sample.weights[each],
            clusters=None if sample.clusters is None else sample.clusters[each],
            expected={name: mean[each] for name, mean in sample.expected.items()},
        )


def _treatment_as_covariate(sample: Sample, covariates: Matrix) -> tuple[Sample, Matrix]:
    """A model that only predicts each row's own hazard needs none of the costly care for the treatment's effect."""
    for name, column in zip(sample.treatment_names, sample.treatment_columns, strict=True):
        covariates = covariates.beside(name, column)
    return replace(sample, treatment=np.zeros(len(sample)), expected={}), covariates


def _training(
    sample: Sample, covariates: Matrix, failed: BoolArray, exposure: FloatArray, lines: FloatArray | None = None
) -> Training:
    rates, everyone = over(failed, exposure), np.ones(len(exposure), dtype=bool)
    offset = None if lines is None else Offset(lines)
    return Training(sample, Outcome("hazard", rates, everyone, exposure, POISSON, covariates), offset=offset)


def _baseline(periods: Periods, rates: FloatArray) -> FloatArray:
    """The cumulative baseline under which these rates give a product limit."""
    sets = periods.sets
    at_risk = np.zeros(sets.shape)
    for (start, stop), column in zip(pairwise(periods.cuts + 1), rates.T, strict=True):
        at_risk[:, start:stop] = sets.at_risk(sets.weights * column)[:, start:stop]
    failing_rates = rates[periods.failed].clip(1e-100)
    steps = product_limit_steps(failing_rates, sets.weights[sets.fails], sets.cells[sets.fails], at_risk)
    return steps.cumsum(axis=1)
