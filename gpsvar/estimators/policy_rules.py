"""The rule d of a modified treatment policy: the dose that it gives each row, and whether the data have such doses."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpsvar.data.errors import InputError, listed
from gpsvar.numerics.arrays import BoolArray, FloatArray
from gpsvar.numerics.dose_distribution import TAIL
from gpsvar.numerics.doses import LEAST_ROWS, DiscreteDose, above_heap, lowest_heap
from gpsvar.numerics.outliers import FEW
from gpsvar.stages import DoseFit

MAX_POLICIES = 100
# The chance of a normal dose six standard deviations out. Needed by
# test_a_dose_that_the_covariates_decide_in_all_rows_but_one_cannot_be_shifted.
NEVER = 1e-9


@dataclass(frozen=True)
class Rule:
    """The dose t becomes multiply·t + shift, held within two limits."""

    shift: float = 0
    multiply: float = 1
    at_least: float = -np.inf
    at_most: float = np.inf

    def apply(self, doses: FloatArray) -> FloatArray:
        return (self.multiply * doses + self.shift).clip(self.at_least, self.at_most)

    def invert(self, doses: FloatArray) -> FloatArray:
        """The doses from which the rule leads to these, were there no limits."""
        return (doses - self.shift) / self.multiply


class PolicyOption(NamedTuple):
    """The one option that the user gave, such as ``shift=[1, 2]``."""

    name: str
    values: FloatArray
    listed: bool  # whether they came as a list

    @property
    def rules(self) -> list[Rule]:
        return [Rule(**{self.name: value}) for value in self.values]


def read_policy(**options: ArrayLike | None) -> PolicyOption:
    given = {name: value for name, value in options.items() if value is not None}
    if len(given) != 1:
        found = f"has {' and '.join(given)}" if given else "has none"
        raise InputError(f"A policy takes one of {', '.join(f'{name}=' for name in options)}, and this {found}.")

    name, value = given.popitem()
    values = np.atleast_1d(value)
    if values.dtype.kind not in "iuf" or values.ndim > 1 or not 1 <= len(values) <= MAX_POLICIES:
        raise InputError(f"{name} must be a number, or a list of up to {MAX_POLICIES} of them, not {value!r}.")
    if not np.isfinite(values).all():
        raise InputError(f"{name} must be finite, but has {listed(values[~np.isfinite(values)].tolist(), 3)}.")
    if name == "multiply" and values.min() <= 0:
        raise InputError(f"multiply must be above 0, not {values.min():g}. To take the dose away, pass at_most=0.")

    _, first_places = np.unique(values, return_index=True)
    return PolicyOption(name, values[np.sort(first_places)].astype(float), np.ndim(value) > 0)


class Positivity(NamedTuple):
    """How far a policy stays among the doses that the data have."""

    moved: float  # the share of the target population whose dose it changes
    unlikely: float  # the share that it moves to a dose that almost no one like them has
    stopped: int  # the rows that it would take beyond the doses seen


class ObservedDoses:
    """The doses of a sample, among which every policy stays.

    Attributes
    ----------
    values : array
        Each row's dose.
    span : (float, float)
        The lowest and the highest.
    discrete : DiscreteDose or None
        The distinct values, if they are few.
    heaps : list of float
        The lowest or the highest dose, where many of the `used` rows have exactly that.
    in_heap : array of bool
        Which rows lie at one of those.
    """

    def __init__(self, fit: DoseFit, used: BoolArray) -> None:
        self.fit = fit
        self.values = fit.sample.treatment
        self.span = self.values.min(), self.values.max()
        self.discrete = DiscreteDose.of(self.values, fit.heap)
        self.heaps = self._heaps(used)
        self.in_heap = np.isin(self.values, self.heaps)

    def under(self, rule: Rule, rows: slice = slice(None)) -> FloatArray:
        """d(T) for some rows. It stops at the lowest and the highest dose observed."""
        return self._unstopped(rule, rows).clip(*self.span)

    def positivity(self, rule: Rule, target: FloatArray) -> Positivity:
        """Refuses a policy that takes most of the `target` population to doses that no one like them has."""
        new = self.under(rule)
        moved = new != self.values
        chance = self._chance_of_going_so_far(new)
        if target @ (moved & (chance < NEVER)) > max((1 - FEW) * target @ moved, target.sum() / 2):
            raise InputError(
                f"The covariates all but decide {self.fit.sample.name!r}, so no one has a dose like those that this "
                "policy would give them. Choose a smaller change, or leave out any term that is computed from the dose."
            )

        between_heap_and_rest = above_heap(new, self.fit.heap) & (new < self.values[~self.in_heap].min())
        unlikely = moved & (between_heap_and_rest | (chance < TAIL))
        stopped = int(np.sum(new != self._unstopped(rule)))
        return Positivity(target @ moved / target.sum(), target @ unlikely / target.sum(), stopped)

    def _unstopped(self, rule: Rule, rows: slice = slice(None)) -> FloatArray:
        new = rule.apply(self.values[rows])
        return new if self.discrete is None else self.discrete.snapped(new)

    def _chance_of_going_so_far(self, new: FloatArray) -> FloatArray:
        """By the GPS, each row's chance of its new dose, or of one further on in the same direction."""
        down = new < self.values
        start, stop = (new, new) if self.discrete is None else self.discrete.around(new)
        below = self.fit.chance_below(np.where(down, stop, start))
        return np.where(down, below, 1 - below)

    def _heaps(self, used: BoolArray) -> list[float]:
        top = None if lowest_heap(-self.values) is None else self.span[1]
        ends = [dose for dose in (self.fit.heap, top) if dose is not None]
        heaps = [dose for dose in ends if np.sum(used & (self.values == dose)) >= LEAST_ROWS]
        return heaps if np.any(used & ~np.isin(self.values, heaps)) else []
