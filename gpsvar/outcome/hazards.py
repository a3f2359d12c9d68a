"""The hazard of one way for follow-up to end: an event, a competing event or censoring.

Each arm has a baseline of its own. Given that, Cox's model is a Poisson model of the failures, with the baseline as
the person-time. So the usual search finds its terms, among which the period of follow-up is one more variable.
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
from gpsvar.outcome.basis import Basis, coefficient_frame
from gpsvar.outcome.cox import MOST_INDEX, RiskSets, fit_cox, product_limit_steps
from gpsvar.outcome.glm import LinearModel, Training
from gpsvar.outcome.random_effects import random_columns
from gpsvar.outcome.searched import search_terms
from gpsvar.outcome.written import written_basis

PERIODS = 4  # of a searched model, with equal numbers of failures. It divides a block's rows
SEARCHED_SPREAD, MOST_SPREAD = 1.5, 30  # standard deviations of the log hazard

Terms = Literal["written", "products", "searched"]


class Periods:
    """Follow-up cut into periods. Its matrices have a row for each row of the data, and a column for each period."""

    def __init__(self, sets: RiskSets, count: int) -> None:
        inner = np.quantile(sets.columns[sets.fails], np.arange(1, count) / count, method="inverted_cdf")
        self.sets, self.count, self.cuts = sets, count, np.r_[0, inner, sets.shape[1] - 1].astype(np.intp)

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


class Hazard:
    """A cumulative hazard, which is a sum over periods of the baseline's part times the row's `rates`."""

    def __init__(
        self,
        sample: Sample,
        arms: IntArray,
        follow_up: FollowUp,
        fails: BoolArray,
        covariates: Matrix,
        terms: Terms,
        *,
        carried: bool,
    ) -> None:
        """Only one that is `carried` into the errors has a `model`, and so `rates` in other arms than a row's own."""
        # At a tie the event comes first, then any that compete with it, and then censoring.
        sets = RiskSets(2 * follow_up.order + ~follow_up.event, fails, arms, sample.weights)
        self.times, self.arms = follow_up.times[sets.ranks // 4], arms
        self.every_arm = range(sets.shape[0])
        self.periods = Periods(sets, PERIODS if terms == "searched" else 1)
        self.cuts = self.times[self.periods.cuts[1:] - 1]  # the time at which each period ends
        # Levels that a search shrinks would be overfitted here, and pass for a strong predictor.
        lines = covariates.as_dense(~random_columns(covariates)) if terms == "searched" else covariates
        basis, coef, index, spread = _cox(sample, lines, sets, terms == "products")
        spans = self.periods.spans(sets.breslow(np.exp(index)).cumsum(axis=1), arms, sets.columns)

        # Under a strong predictor the baseline spans many orders of magnitude, and a few rows would have all the
        # person-time. So that takes a share of Cox's index: what a search can do without, or else the whole.
        share = 1 - SEARCHED_SPREAD / max(spread, SEARCHED_SPREAD) if terms == "searched" else 1
        self._known = own = np.exp(share * index)[:, None]
        self.exposure, self._offset = spans * self._known, None
        if terms == "searched" and not carried:
            sample, covariates = _treatment_as_covariate(sample, covariates)
        repeated = self.periods.repeated(sample, covariates)
        data = repeated, repeated.covariates, self.periods.failed.ravel(), self.exposure.ravel()
        if terms == "searched":
            model = search_terms(_training(*data), dose=carried and sets.shape[0] == 1)
            own = model.fitted.reshape(spans.shape) * self._known
            if carried:
                self.model = model
                self._offset = coefficient_frame(basis, share * coef, sample, lines.names) if share else None
        elif carried:  # an offset gives the index back, to have Cox's coefficients as the model's own
            training = _training(*data, lines=np.column_stack([-index, np.zeros(len(index))]))
            self.model = LinearModel(training, basis, coef, (np.arange(len(coef)) > 0) / WEAK_PRIOR)
            own = self.model.fitted[:, None] * self._known

        self.own_rates = own
        self.baseline = _baseline(self.periods, own)
        self.at_exit = np.einsum("ip,ip->i", own, self.periods.spans(self.baseline, arms, sets.columns))

    @cached_property
    def rates(self) -> FloatArray:
        """In each arm, for each row and period."""
        if len(self.every_arm) == 1:
            return self.own_rates[None]
        rates = np.concatenate(
            [self.model.predict(np.array([self.every_arm], float), rows) for rows in blocks(self.exposure.size)]
        )
        return rates.T.reshape(-1, *self.exposure.shape) * self._known

    @cached_property
    def own_columns(self) -> RowBlocks:
        """The model's, for the repeated sample."""
        return at_hand(self.model.basis)

    def coefficients(self) -> pd.DataFrame:
        """All but the constant and the arms, which the baselines hold."""
        first = 1 + len(self.model.basis.variables.treatments)
        table = self.model.coefficients().iloc[first:]
        if self._offset is None:
            return table
        return pd.concat([self._offset.iloc[first:].rename("{} (offset)".format).assign(shrunk=0.0), table])

    def spans(self, times: FloatArray, arm: int) -> FloatArray:
        return self.periods.spans(self.baseline, arm, np.searchsorted(self.times, times, side="right"))

    def cumulative(self, times: FloatArray, arm: int, rows: slice) -> FloatArray:
        """Up to and at each time, with a column for each of some rows, had they been in an arm."""
        return self.spans(times, arm) @ self.rates[arm, rows].T

    def in_own_arm(self, times: FloatArray, rows: slice) -> FloatArray:
        """The same, in the arm that each row was in."""
        rates = self.own_rates[rows].T * (self.arms[rows] == np.reshape(self.every_arm, (-1, 1, 1)))
        return np.hstack([self.spans(times, arm) for arm in self.every_arm]) @ np.vstack(rates)

    def period_of(self, times: FloatArray) -> IntArray:
        return np.searchsorted(self.cuts[:-1], times)

    def columns(self, arm: int, repeated: slice) -> Any:
        """The model's, for some rows of the repeated sample had they been in an arm. A dose stays as it is."""
        if len(self.every_arm) == 1:
            return self.own_columns[repeated]
        return self.model.basis.under(np.full(repeated.stop - repeated.start, float(arm)), repeated)


def _treatment_as_covariate(sample: Sample, covariates: Matrix) -> tuple[Sample, Matrix]:
    """A model that only predicts each row's own hazard needs none of the costly care for the treatment's effect."""
    for name, column in zip(sample.treatment_names, sample.treatment_columns, strict=True):
        covariates = covariates.beside(name, column)
    return replace(sample, treatment=np.zeros(len(sample)), expected={}), covariates


def _cox(
    sample: Sample, covariates: Matrix, sets: RiskSets, products: bool
) -> tuple[Basis, FloatArray, FloatArray, float]:
    """Cox's model of the terms as they stand: its columns, its coefficients, its log hazards and their spread."""
    basis = written_basis(_training(sample, covariates, sets.fails, np.ones(len(sample))), products=products)
    coef = fit_cox(columns := at_hand(basis), sets, np.full(basis.shape[1], 1 / WEAK_PRIOR))
    spread = float(np.ptp(np.quantile(index := product(columns, coef), [0.25, 0.75]))) / 1.349  # a normal's, in SDs
    # A date of entry may set the order of the exits exactly, and then has no finite coefficient.
    kept = MOST_SPREAD / max(spread, MOST_SPREAD)
    return basis, kept * coef, (kept * index).clip(-MOST_INDEX, MOST_INDEX), kept * spread


def _training(
    sample: Sample, covariates: Matrix, failed: BoolArray, exposure: FloatArray, lines: FloatArray | None = None
) -> Training:
    rates, everyone = over(failed, exposure), np.ones(len(exposure), dtype=bool)
    return Training(sample, Outcome("hazard", rates, everyone, exposure, POISSON, covariates), lines=lines)


def _baseline(periods: Periods, rates: FloatArray) -> FloatArray:
    """The cumulative baseline under which these rates give a product limit."""
    sets = periods.sets
    at_risk = np.zeros(sets.shape)
    for (start, stop), column in zip(pairwise(periods.cuts + 1), rates.T, strict=True):
        at_risk[:, start:stop] = sets.at_risk(sets.weights * column)[:, start:stop]
    failing = rates[periods.failed].clip(1e-100), sets.weights[sets.fails], sets.cells[sets.fails]
    return product_limit_steps(*failing, at_risk).cumsum(axis=1)
