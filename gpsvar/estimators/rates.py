"""Rates whose person-time depends on the treatment, as when it ends at the first event.

    rate = mean events / mean person-time,

each the doubly robust mean under the intervention. Where the treatment does not change person-time, each row's own is
used, which is more precise.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpsvar.data.outcome import Outcome
from gpsvar.data.sample import Sample
from gpsvar.estimators.augmented import Estimator, Interventions
from gpsvar.inference.hypothesis import wald_test
from gpsvar.inference.influence import Linearized
from gpsvar.inference.sampling import sampling_of
from gpsvar.numerics.arrays import Computed, FloatArray, blocks
from gpsvar.numerics.families import GAUSSIAN
from gpsvar.numerics.glm import fit_glm
from gpsvar.numerics.linalg import product
from gpsvar.numerics.matrices import side_by_side
from gpsvar.numerics.standardized import Standardized
from gpsvar.outcome.model import Events, OutcomeModel
from gpsvar.stages import Weighting

# Of the test in `changes_person_time` (test_the_person_time_of_a_count_is_modelled_if_the_treatment_changes_it).
LEVEL = 0.05


class RateEstimator(Estimator):
    """The estimator of the events, divided by that of the person-time. Its outcome and model are the events'."""

    denominator: Estimator

    def __init__(self, events: Estimator, person_time: Estimator) -> None:
        super().__init__(events.design, events.outcome, events.model)
        self._events, self.denominator = events, person_time

    @property
    def numerator(self) -> Estimator:
        return self._events

    def means(self, interventions: Interventions, share: float = 1) -> Linearized:
        events = self.numerator.means(interventions, share)
        return events.over(self.denominator.means(interventions, share))

    @property
    def unexplained(self) -> FloatArray:
        events = np.average(self.numerator.outcome.values, weights=self.weights)
        time = np.average(self.denominator.outcome.values, weights=self.weights)
        return (self.numerator.unexplained - events / time * self.denominator.unexplained) / time


def estimator_for(design: Weighting, outcome: Outcome, fit: Callable[[Outcome], OutcomeModel]) -> Estimator:
    """The estimator of an outcome's mean or rate, with whatever models it needs from `fit`."""
    model = None if outcome.covariates is None else fit(outcome)
    if model is None or not outcome.is_rate or not changes_person_time(design.sample, outcome, model):
        return Estimator(design, outcome, model)

    per_row = replace(outcome, person_time=np.ones(len(outcome.values)), time_name=None)
    events = replace(per_row, values=outcome.values * outcome.person_time)
    time = replace(per_row, name=str(outcome.time_name), values=outcome.person_time * outcome.observed, learner=None)
    time_model = fit(time)
    events_model = Events(model, time_model, outcome.person_time)
    return RateEstimator(Estimator(design, events, events_model), Estimator(design, time, time_model))


def changes_person_time(sample: Sample, outcome: Outcome, model: OutcomeModel) -> bool:
    """Whether person-time may end at a row's one event; or else, whether a test says that the treatment changes it."""
    if np.ptp(outcome.person_time) <= 1e-9 * outcome.person_time[0]:
        return False
    events = outcome.values * outcome.person_time
    at_most_one = np.minimum(events, events.max() - events).max() <= 1e-6 * events.max()
    return at_most_one or _person_time_pvalue(sample, outcome, _log_risk(sample, outcome, model)) < LEVEL


def _log_risk(sample: Sample, outcome: Outcome, model: OutcomeModel) -> FloatArray:
    """The centred log of each row's rate, averaged over the arms or over a low and a high dose."""
    levels = list(sample.levels) or np.quantile(sample.treatment, [0.1, 0.9], method="nearest")
    treatments = np.array([levels], dtype=float)
    rates = np.concatenate([model.predict(treatments, rows).mean(axis=1) for rows in blocks(len(sample))])
    logs = np.log(outcome.family.inside(rates))
    return logs - logs.mean()


def _person_time_pvalue(sample: Sample, outcome: Outcome, risk: FloatArray) -> float:
    """Wald's test of the treatment, a dose's square and their products with risk, in a model of log person-time."""
    assert outcome.covariates is not None
    powers = [column - column.mean() for column in sample.treatment_columns]
    if not sample.levels:
        powers.append(powers[0] ** 2)
    tested = [*powers, *(power * risk for power in powers)]
    n, count = len(sample), len(tested)

    x = Standardized(side_by_side(*tested, risk, np.ones(n), outcome.covariates.values))
    log_time = np.log(outcome.person_time)
    weights = sample.weights * outcome.observed
    fit = fit_glm(x, log_time, weights, GAUSSIAN)
    scores = weights * (log_time - product(x, fit.coef))
    if scores @ scores < 1e-12 * n * log_time.var():  # person-time is one of the covariates
        return 1

    sampling = sampling_of(sample)
    influence = Computed(n, count, lambda rows: x[rows] @ fit.inverse[:, :count] * scores[rows, None])
    return wald_test("", fit.coef[:count], sampling.covariance(influence), sampling.df).pvalue
