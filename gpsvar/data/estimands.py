"""Estimands: whose effect is estimated.

Each is a tilt h of the sampled population, and weights a row by h over the chance of its own arm (Li, Morgan and
Zaslavsky 2018; Li and Li 2019). Throughout, `chances` is n by K, with each row's chance of arm k in column k, and
`arms` is the arm that each row is in.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gpsvar.data.errors import InputError, check_option, listed
from gpsvar.data.sample import Sample
from gpsvar.numerics.arrays import BoolArray, FloatArray

NO_CHANCE = 1e-100  # the inverse of anything less could not be squared and summed


@dataclass(frozen=True)
class Estimand(ABC):
    """A target population, and the weights that make each arm stand for it."""

    name: str
    focal: int | None = None  # the arm that is the target population itself, if one is
    # Whether the chances define the target, which then moves with them and fades out where an arm is absent.
    follows_chances: ClassVar[bool] = False

    @abstractmethod
    def tilt(self, chances: FloatArray) -> FloatArray:
        """h: the density of the target population over that of the sampled one, up to a factor."""

    @abstractmethod
    def tilt_slope(self, chances: FloatArray) -> FloatArray:
        """The derivative of log h in the log odds of each later arm against arm 0: n by K − 1."""

    @abstractmethod
    def target(self, chances: FloatArray, arms: FloatArray, sampling_weights: FloatArray) -> FloatArray:
        """Each row's weight in the target population."""

    def is_focal(self, arms: FloatArray) -> BoolArray:
        """The rows that are the target population themselves, whose weight is 1."""
        return np.zeros(len(arms), dtype=bool) if self.focal is None else arms == self.focal

    def weights(self, chances: FloatArray, arms: FloatArray) -> FloatArray:
        """h over the chance of the row's own arm. It is infinite where only that chance vanishes."""
        own = chances[:, 0]
        for arm in range(1, chances.shape[1]):
            own = np.where(arms == arm, chances[:, arm], own)
        return _tilt_over_chance(self.tilt(chances), own)

    def weight_slope(self, chances: FloatArray, arms: FloatArray) -> FloatArray:
        """The derivative of the log of each weight, in the same log odds as `tilt_slope`."""
        slope = self.tilt_slope(chances) + chances[:, 1:]
        slope -= arms[:, None] == np.arange(1, chances.shape[1])
        return slope


class Everyone(Estimand):
    """h = 1."""

    def tilt(self, chances: FloatArray) -> FloatArray:
        return np.broadcast_to(1.0, len(chances))

    def tilt_slope(self, chances: FloatArray) -> FloatArray:
        return np.broadcast_to(0.0, chances[:, 1:].shape)

    def target(self, chances: FloatArray, arms: FloatArray, sampling_weights: FloatArray) -> FloatArray:
        return sampling_weights


class OneArm(Estimand):
    """h is the chance of the focal arm. The target is that arm's own rows, which need no model."""

    def tilt(self, chances: FloatArray) -> FloatArray:
        return chances[:, self.focal]

    def tilt_slope(self, chances: FloatArray) -> FloatArray:
        return (np.arange(1, chances.shape[1]) == self.focal) - chances[:, 1:]

    def target(self, chances: FloatArray, arms: FloatArray, sampling_weights: FloatArray) -> FloatArray:
        return sampling_weights * self.is_focal(arms)


class Overlap(Estimand):
    """h = 1/Σ(1/eₖ), which for two arms is e(1 − e)."""

    follows_chances = True

    @np.errstate(divide="ignore", over="ignore")
    def tilt(self, chances: FloatArray) -> FloatArray:
        total = 1 / chances[:, 0]
        for column in chances.T[1:]:
            total += 1 / column
        return np.reciprocal(total, out=total)

    def tilt_slope(self, chances: FloatArray) -> FloatArray:
        return _tilt_over_chance(self.tilt(chances)[:, None], chances[:, 1:]) - chances[:, 1:]

    def target(self, chances: FloatArray, arms: FloatArray, sampling_weights: FloatArray) -> FloatArray:
        return sampling_weights * self.tilt(chances)


@np.errstate(all="ignore")
def _tilt_over_chance(tilt: FloatArray, chance: FloatArray) -> FloatArray:
    """h/e. Where h vanishes along with e, the ratio tends to 1 for every estimand."""
    ratio = tilt / chance
    none = chance < NO_CHANCE
    if none.any():
        ratio[none] = np.where(np.broadcast_to(tilt, none.shape)[none] < NO_CHANCE, 1, np.inf)
    return ratio


ESTIMANDS = {kind.name: kind for kind in (Everyone("ATE"), OneArm("ATT", 1), OneArm("ATC", 0), Overlap("ATO"))}


def read_estimand(name: str, sample: Sample | None = None, focal: Any = None) -> Estimand:
    """Among several arms, the ATT is the effect in the `focal` one."""
    check_option("estimand", name, ESTIMANDS)
    several = sample is not None and sample.several_arms
    if focal is not None and not (several and name == "ATT"):
        remedy = 'Pass estimand="ATT" too.' if several else 'With two arms, pass estimand="ATT" or "ATC" alone.'
        raise InputError(f"focal= names the arm of the ATT, among three or more. {remedy}")
    if sample is None or not several or ESTIMANDS[name].focal is None:
        return ESTIMANDS[name]
    if focal is None:
        levels = list(sample.levels.values())
        raise InputError(
            f"The {name} is the effect in one arm, and {sample.name!r} has {listed(levels)}. Say which, as in "
            f'estimand="ATT", focal={levels[-1]!r}.'
        )
    return OneArm(name, sample.arm_named("focal", focal))
