"""Pseudo-outcomes whose weighted mean in an arm is exactly its Kaplan-Meier or Aalen-Johansen curve."""

import numpy as np

from gpsvar.data.records import FollowUp
from gpsvar.effects.time_to_event.questions import Question, Replaced
from gpsvar.numerics.arrays import FloatArray, over
from gpsvar.numerics.risk_sets import RiskSets
from gpsvar.stages import Weighting


def product_limit(design: Weighting, follow_up: FollowUp, question: Question) -> Replaced:
    """With no covariates, a row's sum over the times before its own is one entry of a table of running sums."""
    weights, arms, time, censored = design.weights, design.arms, follow_up.time, follow_up.censored
    sets = RiskSets(follow_up.order, weights > 0, arms, weights)
    at_risk = sets.failures[:, ::-1].cumsum(axis=1)[:, ::-1]
    leaving = over(sets.failures, at_risk)
    lost = leaving * np.r_[False, sets.ranks % 2 == 1]  # the hazard of censoring
    followed = np.cumprod(1 - lost, axis=1)
    inverse = over(np.ones(sets.shape), followed)
    gains = follow_up.event * question.payoff(time) * sets.last(inverse)
    risk = sets.totals(weights * gains).cumsum(axis=1) / at_risk[:, :1]

    # Survival times the chance of being uncensored is the share of the arm that is still at risk.
    scale = over(np.broadcast_to(at_risk[:, :1], sets.shape), at_risk * (1 - leaving))
    slope, level = (lost * scale).cumsum(axis=1), (lost * scale * risk).cumsum(axis=1)
    own_slope: FloatArray = censored * sets.last(scale) - sets.last(slope)
    own_level: FloatArray = gains + sets.last(level) - censored * sets.last(scale * risk)
    own_weight = ~censored * sets.last(inverse)
    ranks = follow_up.rank_after(question.times)
    columns = np.searchsorted(sets.ranks, ranks)
    risks, staying, weight = risk[:, columns].T, (level - risk * slope)[:, columns].T, inverse[:, columns].T

    def block(rows: slice) -> list[FloatArray]:
        own, left = arms[rows], follow_up.order[rows] < ranks[:, None]
        values = np.where(left, own_level[rows] + risks.take(own, 1) * own_slope[rows], staying.take(own, 1))
        return [values, np.where(left, own_weight[rows], weight.take(own, 1))]

    return Replaced.of(len(time), block)
