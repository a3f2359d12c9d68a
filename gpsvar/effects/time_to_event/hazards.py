"""The hazard of one way for follow-up to end: an event, a competing event or censoring.

Each arm has a baseline of its own. Given that, Cox's model is a Poisson model of the failures, with the baseline as
the person-time. So the usual search finds its terms, among which the period of follow-up is one more variable.
"""

from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Literal

import numpy as np

from gpsvar.data.matrix import Matrix
from gpsvar.data.records import FollowUp, Outcome, Sample
from gpsvar.effects.models.linear import LinearModel, Training
from gpsvar.effects.models.searched import search_terms
from gpsvar.effects.models.written import written_basis
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray, blocks, take_rows
from gpsvar.numerics.families import POISSON
from gpsvar.numerics.glm import WEAK_PRIOR
from gpsvar.numerics.linalg import product
from gpsvar.numerics.risk_sets import RiskSets, fit_cox, product_limit_steps

PERIODS = 4  # of a searched model, with equal numbers of failures. It divides a block's rows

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
        self, sample: Sample, arms: IntArray, follow_up: FollowUp, fails: BoolArray, covariates: Matrix, terms: Terms
    ) -> None:
        sets = RiskSets(follow_up.order, fails, arms, sample.weights)
        self.times, self.arms = follow_up.times[sets.ranks // 2], arms
        self.periods = Periods(sets, PERIODS if terms == "searched" else 1)
        self.model, self.exposure = _fit(sample, covariates, self.periods, terms)
        shape, every = self.exposure.shape, np.arange(sets.shape[0], dtype=float)[None]
        own = self.model.fitted.reshape(shape)
        if sets.shape[0] == 1:
            self.rates = own[None]
        else:
            rates = np.concatenate([self.model.predict(every, rows) for rows in blocks(own.size)])
            self.rates = rates.T.reshape(-1, *shape)
        self.baseline = _baseline(self.periods, own)
        self.at_exit = np.einsum("ip,ip->i", own, self.periods.spans(self.baseline, arms, sets.columns))

    def spans(self, times: FloatArray, arm: int) -> FloatArray:
        return self.periods.spans(self.baseline, arm, np.searchsorted(self.times, times, side="right"))

    def cumulative(self, times: FloatArray, arm: int, rows: slice) -> FloatArray:
        """Up to and at each time, with a column for each of some rows, had they been in an arm."""
        return self.spans(times, arm) @ self.rates[arm, rows].T


def _fit(sample: Sample, covariates: Matrix, periods: Periods, terms: Terms) -> tuple[LinearModel, FloatArray]:
    """The Poisson model, and its person-time."""
    sets = periods.sets
    basis = written_basis(_training(sample, covariates, sets.fails, np.ones(len(sample))), products=terms == "products")
    ridge = np.full(basis.shape[1], 1 / WEAK_PRIOR)
    coef = fit_cox(basis, sets, ridge)
    baseline = sets.breslow(np.exp(product(basis, coef).clip(-50, 50))).cumsum(axis=1)
    exposure, repeated = periods.spans(baseline, sets.strata, sets.columns), periods.repeated(sample, covariates)
    training = _training(repeated, repeated.covariates, periods.failed.ravel(), exposure.ravel())
    if terms == "searched":
        return search_terms(training, dose=sets.shape[0] == 1), exposure
    ridge[0] = 0
    return LinearModel(training, basis, coef, ridge), exposure


def _training(sample: Sample, covariates: Matrix, failed: BoolArray, exposure: FloatArray) -> Training:
    at_risk = exposure > 0
    rates = np.divide(failed, exposure, out=np.zeros(len(exposure)), where=at_risk)
    return Training(sample, Outcome("hazard", rates, at_risk, exposure, POISSON, covariates))


def _baseline(periods: Periods, rates: FloatArray) -> FloatArray:
    """The cumulative baseline under which these rates give a product limit."""
    sets = periods.sets
    at_risk = np.zeros(sets.shape)
    for (start, stop), column in zip(pairwise(periods.cuts + 1), rates.T, strict=True):
        at_risk[:, start:stop] = sets.at_risk(sets.weights * column)[:, start:stop]
    failing = rates[periods.failed].clip(1e-100), sets.weights[sets.fails], sets.cells[sets.fails]
    return product_limit_steps(*failing, at_risk).cumsum(axis=1)
