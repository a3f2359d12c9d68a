"""Policies that change each row's own dose (Díaz and van der Laan 2012; Haneuse and Rotnitzky 2013).

A row's weight in the correction is the density of its dose after the policy over that before. Where a policy heaps
rows on one dose there is no such density, and those rows are corrected by a local line, as the curve is there.
Where it moves a count, or the like, to values that many rows have, each new value is corrected by its own rows.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpsvar.data.errors import InputError, listed
from gpsvar.effects.interventions import Interventions
from gpsvar.numerics.arrays import Computed, FloatArray, IntArray, RowBlocks
from gpsvar.numerics.dose_law import TAIL, DoseLaw
from gpsvar.numerics.dose_steps import Steps
from gpsvar.numerics.heaps import above_heap
from gpsvar.numerics.kernels import Smoother
from gpsvar.stages import DoseFit

MAX_POLICIES = 100
ALL = slice(None)
ENOUGH_ROWS, MOST_MOVED = 20, 0.9  # at a value, and the share of the moved rows that must land on such values
NEGLIGIBLE = 1e-12  # of a kernel's height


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

    def origin[Dose: (float, FloatArray)](self, dose: Dose) -> Dose:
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


type RowValues = Callable[[slice], FloatArray]
type Chances = Callable[[DoseLaw], FloatArray]


class _Part(NamedTuple):
    """Rows that a policy treats alike: those that it heaps on one dose, or all the others."""

    members: RowValues
    size: float  # their share of the weights
    ratios: RowValues  # how far each row stands for them, with a weighted mean of 1


class Policies(Interventions):
    """The doses as they are, and then under each rule."""

    def __init__(self, weights: FloatArray, fit: DoseFit, rules: Sequence[Rule], bandwidth: float, most: float) -> None:
        """`most` bounds a ratio of densities."""
        super().__init__(weights / weights.sum(), 1 + len(rules))
        self.fit, self.rules, self.bandwidth, self.most = fit, [Rule(), *rules], bandwidth, np.log(most)
        self.dose = fit.sample.treatment
        self.span, self.own = (self.dose.min(), self.dose.max()), fit.log_density(self.dose)
        self.heaped, self.steps = self.dose == fit.heap, Steps.of(self.dose, fit.heap)
        self.parts = [list(self._parts(rule)) for rule in self.rules]

    def treatments(self, rows: slice) -> FloatArray:
        return np.transpose([self._wanted(rule, self.dose[rows]).clip(*self.span) for rule in self.rules])

    def relevance(self, rows: slice) -> FloatArray:
        return np.transpose([sum(part.size * part.ratios(rows) for part in parts) for parts in self.parts])

    def slopes(self, values: FloatArray) -> RowBlocks:
        """A row moves the mean of each part for which it stands, and the size of its own."""
        weighted = self.row_weights * values
        means = [[weighted @ part.ratios(ALL) for part in parts] for parts in self.parts]

        def column(parts: list[_Part], means: list[float], rows: slice) -> FloatArray:
            whole = np.dot([part.size for part in parts], means)
            return self.row_weights[rows] * sum(
                part.size * part.ratios(rows) * (values[rows] - mean) + part.members(rows) * (mean - whole)
                for part, mean in zip(parts, means, strict=True)
            )

        return Computed(
            *self.shape,
            lambda rows: np.transpose([column(*each, rows) for each in zip(self.parts, means, strict=True)]),
        )

    def reach(self, rule: Rule, target: FloatArray) -> Reach:
        wanted = self._wanted(rule, self.dose)
        new = wanted.clip(*self.span)
        down, moved = new < self.dose, new != self.dose
        start, stop = (new, new) if self.steps is None else self.steps.around(new)
        below = self.fit.chance_below(np.where(down, stop, start))
        in_gap = above_heap(new, self.fit.heap) & (new < self.dose[~self.heaped].min())  # between a heap and the rest
        unlikely = moved & (in_gap | (np.where(down, below, 1 - below) < TAIL))
        return Reach(target @ moved / target.sum(), target @ unlikely / target.sum(), int(np.sum(new != wanted)))

    def _wanted(self, rule: Rule, doses: FloatArray) -> FloatArray:
        return rule.wanted(doses) if self.steps is None else self.steps.snapped(rule.wanted(doses))

    @cached_property
    def _smoother(self) -> Smoother:
        return Smoother.of(self.dose, self.row_weights, self.fit.heap)

    def _parts(self, rule: Rule) -> Iterator[_Part]:
        """Step by step is exact in the shares of the values, but far noisier than a density where they are rare."""
        if self.steps is not None:
            new, values = self._wanted(rule, self.dose).clip(*self.span), self.steps.values
            counts = np.bincount(np.searchsorted(values, self.dose), self.row_weights > 0)
            moved = self.row_weights * (new != self.dose)
            if moved @ np.isin(new, values[counts >= ENOUGH_ROWS]) >= MOST_MOVED * moved.sum():
                return self._parts_by_step(rule, self.steps)
        return self._parts_by_density(rule)

    def _parts_by_density(self, rule: Rule) -> Iterator[_Part]:
        (least, most), has_heap = self.span, self.heaped.any()
        low, high = map(float, np.clip([rule.at_least, rule.at_most], least, most))

        def side(rows: slice) -> FloatArray:
            """Whether the rule stops a row at its lower limit (−1), at its upper one (1), or not at all."""
            unheld = rule.unheld(self.dose[rows])
            return np.sign(unheld - unheld.clip(low, high))

        first = -np.inf if has_heap else least  # the doses that count are above this
        yield from self._heaped_on(low, lambda rows: side(rows) < 0, _between(first, min(rule.origin(low), most)))
        start = rule.origin(high) if rule.origin(high) >= least else first
        yield from self._heaped_on(high, lambda rows: side(rows) > 0, _between(start, most))
        if (rule.shift, rule.multiply) == (0, 1):
            yield from self._part(lambda rows: side(rows) == 0, lambda rows: 1.0 * (side(rows) == 0))
            return
        image = rule.multiply * least + rule.shift
        yield from self._heaped_on(image, lambda rows: (side(rows) == 0) & self.heaped[rows], _between(first, least))

        def ratios(rows: slice) -> FloatArray:
            origin = rule.origin(self.dose[rows])
            possible = (origin > least if has_heap else origin >= least) & (origin <= most) & ~self.heaped[rows]
            logs = self.fit.of_rows(rows).log_density(origin) - self.own[rows] - np.log(rule.multiply)
            return possible * np.exp(np.minimum(logs, self.most))

        yield from self._part(lambda rows: (side(rows) == 0) & ~self.heaped[rows], ratios)

    def _parts_by_step(self, rule: Rule, steps: Steps) -> Iterator[_Part]:
        """The rows that stay stand for themselves, and the others make a part for each new dose."""
        new, narrow = self._wanted(rule, steps.values).clip(*self.span), np.diff(steps.values).min() / 10

        def among(values: FloatArray) -> RowValues:
            return lambda rows: (self.dose[rows] >= values[0]) & (self.dose[rows] <= values[-1])

        def stays(rows: slice) -> FloatArray:
            return 1.0 * (self._wanted(rule, self.dose[rows]).clip(*self.span) == self.dose[rows])

        yield from self._part(stays, stays)
        for dose in np.unique(new[new != steps.values]):
            origins = (new == dose) & (steps.values != dose)
            yield from self._heaped_on(dose, among(steps.values[origins]), partial(steps.chance, origins), narrow)

    def _heaped_on(self, dose: float, members: RowValues, chances: Chances, bandwidth: float = 0) -> Iterator[_Part]:
        """The rows at or near a dose stand for the members, by their own `chances` of being members."""
        if not self.row_weights @ members(ALL):
            return
        typical, smoother = np.log(self.row_weights @ np.exp(self.fit.log_density(dose)) + 1e-300), self._smoother

        bandwidth = bandwidth or self.bandwidth
        window = smoother.tables(np.array([dose]), bandwidth)[0][:, 0]
        near = window > NEGLIGIBLE * window.max()

        def stand_in(rows: IntArray) -> FloatArray:
            inverse = np.exp(np.clip(typical - self.own[rows], -30, self.most))
            return chances(self.fit.of_rows(rows)).clip(1e-12) * inverse

        def ratios(rows: slice) -> FloatArray:
            used = near[smoother.codes[rows]]
            values = np.zeros(len(used))
            values[used] = stand_in(np.flatnonzero(used) + (rows.start or 0))
            return values

        mean, line = replace(smoother, mass=smoother.totals(ratios(ALL))).tables(np.array([dose]), bandwidth)
        kernel = (mean if dose in self.span else line)[:, 0]  # a line's end is mostly noise
        yield from self._part(members, lambda rows: ratios(rows) * kernel[smoother.codes[rows]])

    def _part(self, members: RowValues, ratios: RowValues) -> Iterator[_Part]:
        if not (size := float(self.row_weights @ members(ALL))):
            return
        if not (total := self.row_weights @ ratios(ALL)) > 0:
            raise InputError(
                f"No row with an outcome has a dose like those that this policy gives: {self.fit.sample.name!r} runs "
                f"from {self.span[0]:.4g} to {self.span[1]:.4g}. Choose a smaller change."
            )
        yield _Part(members, size, lambda rows: ratios(rows) / total)


def _between(start: float, stop: float) -> Chances:
    return lambda law: law.chance_below(stop) - (law.chance_below(start) if start > -np.inf else 0)
