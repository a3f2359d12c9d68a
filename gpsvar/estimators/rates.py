"""Rates whose person-time depends on the treatment, as when it ends at the first event.

The rate under an intervention is then the mean of the events over the mean of the person-time, both under that
intervention. Where the treatment does not change person-time, each row's own is used, which is more precise.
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

LEVEL = 0.05


def estimator_for(design: Weighting, outcome: Outcome, fit: Callable[[Outcome], OutcomeModel]) -> Estimator:
    """The estimator of an outcome's mean or rate, with whatever models it needs from `fit`."""
    model = None if outcome.covariates is None else fit(outcome)
    if model is None or not outcome.is_rate or not changes_person_time(design.sample, outcome, model):
        return Estimator(design, outcome, model)
    plain = replace(outcome, person_time=np.ones(len(outcome.values)), time_name=None)
    time = replace(plain, name=str(outcome.time_name), values=outcome.person_time * outcome.observed, learner=None)
    events, time_model = replace(plain, values=outcome.values * outcome.person_time), fit(time)
    return RateEstimator(design, events, Events(model, time_model, outcome.person_time), time)


def changes_person_time(sample: Sample, outcome: Outcome, model: OutcomeModel) -> bool:
    """Whether person-time may end at a row's one event; or else, whether a test says that the treatment changes it.

    The test is of the treatment, its square and their products with the risk, in a regression of log person-time.
    """
    assert outcome.covariates is not None
    if np.ptp(outcome.person_time) <= 1e-9 * outcome.person_time[0]:
        return False
    events = outcome.values * outcome.person_time
    if np.minimum(events, events.max() - events).max() <= 1e-6 * events.max():
        return True
    n, logs, weights = len(sample), np.log(outcome.person_time), sample.weights * outcome.observed
    ends = np.array([list(sample.levels) or np.quantile(sample.treatment, [0.1, 0.9], method="nearest")], dtype=float)
    rates = np.concatenate([model.predict(ends, rows).mean(axis=1) for rows in blocks(n)])
    risk, powers = np.log(outcome.family.inside(rates)), [x - x.mean() for x in sample.treatment_columns]
    risk -= risk.mean()
    powers += [] if sample.levels else [powers[0] ** 2]
    tested = [*powers, *(power * risk for power in powers)]
    x, k = Standardized(side_by_side(*tested, risk, np.ones(n), outcome.covariates.values)), len(tested)
    fit = fit_glm(x, logs, weights, GAUSSIAN)
    scores, directions = weights * (logs - product(x, fit.coef)), fit.inverse[:, :k]
    if scores @ scores < 1e-12 * n * logs.var():  # person-time is one of the covariates
        return False
    sampling = sampling_of(sample)
    covariance = sampling.covariance(Computed(n, k, lambda rows: x[rows] @ directions * scores[rows, None]))
    return wald_test("", fit.coef[:k], covariance, sampling.df).pvalue < LEVEL


class RateEstimator(Estimator):
    """The estimator of the events, divided by that of the person-time."""

    def __init__(self, design: Weighting, events: Outcome, model: Events, time: Outcome) -> None:
        super().__init__(design, events, model)
        self.time = Estimator(design, time, model.time)

    def means(self, interventions: Interventions, share: float = 1) -> Linearized:
        return super().means(interventions, share).over(self.time.means(interventions, share))

    @property
    def unexplained(self) -> FloatArray:
        events, time = (np.average(each.outcome.values, weights=self.weights) for each in (self, self.time))
        return (super().unexplained - events / time * self.time.unexplained) / time
