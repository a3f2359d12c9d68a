"""Rubin's (1987) rules, by which the estimates from m imputed data sets become one.

The estimate is their mean. Its covariance is T = U + (1 + 1/m)·B, where U is the mean of their own covariances and B
the covariance between them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from gpsvar.inference.contrasts import ArmEstimates, Pair
from gpsvar.inference.estimates import Estimates
from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.linalg import inverse


def pooled[Answer](answers: Sequence[Answer]) -> Answer:
    """One answer from each data set's. Estimates go by Rubin's rules, and plain numbers by their mean."""
    if len(answers) == 1:
        return answers[0]
    rules: dict[type, Any] = {Estimates: rubin, ArmEstimates: PooledArms.of}
    rule = rules.get(type(answers[0]), partial(np.mean, axis=0))
    return rule(answers)


@dataclass(frozen=True, eq=False)
class PooledEstimates(Estimates):
    between: FloatArray = field(kw_only=True)  # λ: the share of each variance that is due to the gaps

    @property
    def missing_information(self) -> FloatArray:
        """Rubin's (1987) fraction, which allows for the finite number of data sets."""
        return self.between + (1 - self.between) * 2 / (self.df + 3)


def rubin(members: Sequence[Estimates]) -> PooledEstimates:
    """T = U + (1 + 1/m)B, with Barnard and Rubin's (1999) degrees of freedom. What is NaN in any member stays so.

    The members' own degrees of freedom may differ, and their harmonic mean stands for those of complete data.
    """
    m = len(members)
    values = np.array([each.values for each in members])
    mean = values[0] + np.mean(values - values[0], axis=0)  # exact where they agree
    deviations = np.nan_to_num(values - mean)
    within = np.mean([each.covariance for each in members], axis=0)
    total = within + (1 + 1 / m) * deviations.T @ deviations / (m - 1)

    # 1/df = λ²/(m − 1) + 1/df_observed, and df_observed = (1 − λ)·df_complete·(df_complete + 1)/(df_complete + 3)
    kept = np.divide(np.diag(within), np.diag(total), out=np.ones(len(mean)), where=np.diag(total) > 0)  # 1 − λ
    complete = np.mean([np.diag(each.inverse_df) for each in members], axis=0)
    observed = np.divide(complete * (1 + 3 * complete) / (1 + complete), kept, out=np.zeros(len(mean)), where=kept > 0)
    root = np.sqrt((1 - kept) ** 2 / (m - 1) + observed)

    skew = sum(each.skew for each in members) / m
    return PooledEstimates(mean, total, np.outer(root, root), skew=skew, between=1 - kept)


def pooled_jointly(members: Sequence[Estimates], df: float) -> tuple[FloatArray, FloatArray, float]:
    """The values, covariance and degrees of freedom of Li, Raghunathan and Rubin's (1991) test, D₁.

    A few data sets cannot estimate the whole of B, so it is taken to be a multiple of U. `df` is that of complete
    data, and enters as in Barnard and Rubin (1999).
    """
    m = len(members)
    if m == 1:
        return members[0].values, members[0].covariance, df

    values = np.array([each.values for each in members])
    within = np.mean([each.covariance for each in members], axis=0)
    k = len(within)
    t = k * (m - 1)
    r = (1 + 1 / m) * np.trace(np.cov(values.T) @ inverse(within)) / k  # the mean relative increase in variance
    with np.errstate(divide="ignore", over="ignore"):
        imputed = 4 + (t - 4) * (1 + (1 - 2 / t) / r) ** 2 if t > 4 else t * (1 + 1 / k) * (1 + 1 / r) ** 2 / 2
        return values.mean(axis=0), (1 + r) * within, 1 / (1 / imputed + (1 + r) * (1 + 2 / (df + 1)) / df)


@dataclass(frozen=True, eq=False)
class PooledArms(ArmEstimates):
    """Each arm and each contrast is pooled on the scale of its own limits.

    Wilson's and Newcombe's limits have no such scale. They take the `means`, which are pooled as they are.
    """

    members: Sequence[ArmEstimates]

    @classmethod
    def of(cls, members: Sequence[ArmEstimates]) -> Self:
        """An arm with no events in some member has no log or logit there, and so counts as `at_end`."""
        first = members[0]
        means = rubin([each.means for each in members])
        sizes = pooled([each.sizes for each in members])

        at_end = np.array([each.at_end for each in members])
        mixed = at_end.any(axis=0) & ~at_end.all(axis=0)
        sizes[mixed] = first.family.variance(means.values[mixed.ravel()]) / means.std_err[mixed.ravel()] ** 2
        plain = first.plain and cls.of([each.plain or each for each in members])
        return cls(means, first.family, mixed | first.at_end, sizes, first.small_sample, members, plain=plain)

    def take(self, sets: slice | IntArray) -> Self:
        return replace(super().take(sets), members=[each.take(sets) for each in self.members])

    def linked_arm(self, k: int) -> Estimates:
        return rubin([each.linked_arm(k) for each in self.members])

    def contrast(self, pairs: Sequence[Pair], scale: str) -> Estimates:
        return rubin([each.contrast(pairs, scale) for each in self.members])
