"""Policies that change each row's own dose (Díaz and van der Laan 2012; Haneuse and Rotnitzky 2013).

A row's weight in the correction is the density of its dose after the policy over that before. Where a policy heaps
rows on one dose there is no such density, and those rows are corrected by a local line, as the curve is there.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpsvar.data.errors import InputError, listed
from gpsvar.effects.interventions import Interventions
from gpsvar.numerics.arrays import BoolArray, FloatArray, RowBlocks
from gpsvar.numerics.kernels import Smoother
from gpsvar.stages import DoseFit

MAX_POLICIES = 100
UNLIKELY = 0.00135  # the chance of lying three standard deviations out on one side, for a normal dose


@dataclass(frozen=True)
class Rule:
    """The dose t becomes multiply·t + shift, held within two limits."""

    shift: float = 0
    multiply: float = 1
    at_least: float = -np.inf
    at_most: float = np.inf

    def wanted(self, dose: FloatArray) -> FloatArray:
        return self.unheld(dose).clip(self.at_least, self.at_most)

    def unheld(self, dose: FloatArray) -> FloatArray:
        return self.multiply * dose + self.shift

    def origin(self, dose: FloatArray) -> FloatArray:
        return (dose - self.shift) / self.multiply


def read_policy(**options: ArrayLike | None) -> tuple[str, FloatArray, bool]:
    """The one option that was given, its values, and whether they came as a list."""
    given = {name: value for name, value in options.items() if value is not None}
    if len(given) != 1:
        found = f"has {' and '.join(given)}" if given else "has none"
        raise InputError(f"A policy takes one of {', '.join(f'{name}=' for name in options)}, and this {found}.")
    ((name, value),) = given.items()
    values = np.atleast_1d(value)
    if values.dtype.kind not in "iuf" or values.ndim > 1 or not 1 <= len(values) <= MAX_POLICIES:
        raise InputError(f"{name} must be a number, or a list of up to {MAX_POLICIES} of them, not {value!r}.")
    if not np.isfinite(values).all():
        raise InputError(f"{name} must be finite, but has {listed(values[~np.isfinite(values)].tolist(), 3)}.")
    if name == "multiply" and values.min() <= 0:
        raise InputError(f"multiply must be above 0, not {values.min():g}. To take the dose away, pass at_most=0.")
    return name, values[np.sort(np.unique(values, return_index=True)[1])].astype(float), np.ndim(value) > 0


class Reach(NamedTuple):
    """What a policy does to the rows."""

    moved: float  # the share of the target population
    unlikely: float  # the share that it moves to a dose that almost no one like them has
    stopped: int  # the rows that it would take beyond the doses seen


class Policies(Interventions):
    """The doses as they are, and then under each rule."""

    def __init__(self, weights: FloatArray, fit: DoseFit, rules: Sequence[Rule], bandwidth: float, most: float) -> None:
        """`most` bounds a ratio of densities."""
        super().__init__(weights / weights.sum(), 1 + len(rules))
        self.fit, self.rules, self.bandwidth, self.most = fit, [Rule(), *rules], bandwidth, most
        self.dose, self.heap = fit.sample.treatment, fit.heap
        self.span, self.own = (self.dose.min(), self.dose.max()), fit.log_density(self.dose)
        self.heaped = self.dose == self.heap
        # Each policy parts the rows, by whether and where it heaps them. Other rows then stand for each part.
        self.parts = [list(self._parts(rule)) for rule in self.rules]

    def treatments(self, rows: slice) -> FloatArray:
        return np.transpose([rule.wanted(self.dose[rows]).clip(*self.span) for rule in self.rules])

    def relevance(self, rows: slice) -> FloatArray:
        return np.transpose([sum(part.size * part.ratios[rows] for part in parts) for parts in self.parts])

    def slopes(self, values: FloatArray) -> RowBlocks:
        """A row moves the mean of each part for which it stands, and the size of its own."""
        columns = []
        for parts, whole in zip(self.parts, self.mean(values), strict=True):
            means = [(self.row_weights * part.ratios) @ values for part in parts]
            columns.append(
                sum(
                    part.size * part.ratios * (values - mean) + part.members * (mean - whole)
                    for part, mean in zip(parts, means, strict=True)
                )
            )
        return (self.row_weights * np.array(columns)).T

    def reach(self, rule: Rule, target: FloatArray) -> Reach:
        wanted = rule.wanted(self.dose)
        new = wanted.clip(*self.span)
        below = self.fit.chance_below(new)
        unlikely = np.where(new < self.dose, below, 1 - below) < UNLIKELY
        shares = (np.average(rows & (new != self.dose), weights=target) for rows in (True, unlikely))
        return Reach(*shares, stopped=int(np.count_nonzero(new != wanted)))  # type: ignore[misc]

    def _parts(self, rule: Rule) -> Iterator["_Part"]:
        (least, most), unheld, fit = self.span, rule.unheld(self.dose), self.fit
        low, high = np.clip([rule.at_least, rule.at_most], least, most)
        below, above = unheld < low, unheld > high
        free = ~below & ~above
        floor = 0 if self.heaped.any() else fit.chance_below(least)
        if below.any():
            yield from self._heaped_on(low, below, fit.chance_below(min(rule.origin(low), most)) - floor)
        if above.any():
            start = fit.chance_below(rule.origin(high)) if rule.origin(high) >= least else floor
            yield from self._heaped_on(high, above, fit.chance_below(most) - start)
        if (rule.shift, rule.multiply) == (0, 1):
            yield from self._part(free, free * 1.0)
            return
        if (free & self.heaped).any():
            yield from self._heaped_on(rule.multiply * least + rule.shift, self.heaped, fit.chance_below(least))
        origin = rule.origin(self.dose)
        possible = (origin > least if self.heaped.any() else origin >= least) & (origin <= most) & ~self.heaped
        logs = np.where(possible, fit.log_density(np.where(possible, origin, most)) - self.own, -np.inf)
        yield from self._part(free & ~self.heaped, np.exp(np.minimum(logs - np.log(rule.multiply), np.log(self.most))))

    def _heaped_on(self, dose: float, members: BoolArray, chances: FloatArray) -> Iterator["_Part"]:
        """The rows at or near a dose stand for the members, by their own chance of being one."""
        at_heap = dose == self.heap
        typical = np.log(self.row_weights @ np.exp(self.fit.log_density(dose)) + 1e-300)
        ratios = (
            chances.clip(1e-12) * np.exp(np.clip(typical - self.own, -30, np.log(self.most))) * (self.heaped == at_heap)
        )
        if not at_heap and self.row_weights @ ratios > 0:
            smoother = Smoother.of(self.dose, self.row_weights * ratios / (self.row_weights @ ratios))
            mean, line = smoother.tables(np.array([dose]), self.bandwidth)
            ratios *= (mean if dose in self.span else line)[smoother.codes, 0]  # a line's end is mostly noise
        yield from self._part(members, ratios)

    def _part(self, members: BoolArray, ratios: FloatArray) -> Iterator["_Part"]:
        size, total = self.row_weights @ members, self.row_weights @ ratios
        if size > 0 and not total > 0:
            raise InputError(
                f"No row with an outcome has a dose like those that this policy gives: {self.fit.sample.name!r} runs "
                f"from {self.span[0]:.4g} to {self.span[1]:.4g}. Choose a smaller change."
            )
        if size > 0:
            yield _Part(members, float(size), ratios / total)


class _Part(NamedTuple):
    members: BoolArray
    size: float  # their share of the weights
    ratios: FloatArray  # how far each row stands for them, with a weighted mean of 1
