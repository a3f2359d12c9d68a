"""Policies that change each row's own dose (Díaz and van der Laan 2012; Haneuse and Rotnitzky 2013).

A row's weight in the correction is the density of its dose after the policy over that before. Where a policy heaps
rows on one dose there is no such density, and those rows are corrected by a local line, as the curve is there.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from gpsvar.data.errors import InputError, listed
from gpsvar.effects.interventions import Interventions
from gpsvar.numerics.arrays import Computed, FloatArray, RowBlocks
from gpsvar.numerics.dose_law import TAIL
from gpsvar.numerics.kernels import Smoother
from gpsvar.stages import DoseFit

MAX_POLICIES = 100
ALL = slice(None)
Dose = TypeVar("Dose", float, FloatArray)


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

    def origin(self, dose: Dose) -> Dose:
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


RowValues = Callable[[slice], FloatArray]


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
        self.heaped = self.dose == fit.heap
        self.parts = [list(self._parts(rule)) for rule in self.rules]

    def treatments(self, rows: slice) -> FloatArray:
        return np.transpose([rule.wanted(self.dose[rows]).clip(*self.span) for rule in self.rules])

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
        wanted = rule.wanted(self.dose)
        new = wanted.clip(*self.span)
        below, moved = self.fit.chance_below(new), new != self.dose
        unlikely = moved & (np.where(new < self.dose, below, 1 - below) < TAIL)
        return Reach(target @ moved / target.sum(), target @ unlikely / target.sum(), int(np.sum(new != wanted)))

    @cached_property
    def _smoother(self) -> Smoother:
        return Smoother.of(self.dose, self.row_weights, self.fit.heap)

    def _parts(self, rule: Rule) -> Iterator[_Part]:
        (least, most), has_heap = self.span, self.heaped.any()
        low, high = map(float, np.clip([rule.at_least, rule.at_most], least, most))

        def side(rows: slice) -> FloatArray:
            """Whether the rule stops a row at its lower limit (−1), at its upper one (1), or not at all."""
            unheld = rule.unheld(self.dose[rows])
            return np.sign(unheld - unheld.clip(low, high))

        first = -np.inf if has_heap else least  # the doses that count are above this
        yield from self._heaped_on(low, lambda rows: side(rows) < 0, first, min(rule.origin(low), most))
        start = rule.origin(high) if rule.origin(high) >= least else first
        yield from self._heaped_on(high, lambda rows: side(rows) > 0, start, most)
        if (rule.shift, rule.multiply) == (0, 1):
            yield from self._part(lambda rows: side(rows) == 0, lambda rows: 1.0 * (side(rows) == 0))
            return
        image = rule.multiply * least + rule.shift
        yield from self._heaped_on(image, lambda rows: (side(rows) == 0) & self.heaped[rows], first, least)

        def ratios(rows: slice) -> FloatArray:
            origin = rule.origin(self.dose[rows])
            possible = (origin > least if has_heap else origin >= least) & (origin <= most) & ~self.heaped[rows]
            logs = self.fit.of_rows(rows).log_density(origin) - self.own[rows] - np.log(rule.multiply)
            return possible * np.exp(np.minimum(logs, self.most))

        yield from self._part(lambda rows: (side(rows) == 0) & ~self.heaped[rows], ratios)

    def _heaped_on(self, dose: float, members: RowValues, start: float, stop: float) -> Iterator[_Part]:
        """The rows at or near a dose stand for the members, by their own chance of a dose from `start` to `stop`."""
        if not self.row_weights @ members(ALL):
            return
        typical, smoother = np.log(self.row_weights @ np.exp(self.fit.log_density(dose)) + 1e-300), self._smoother

        def ratios(rows: slice) -> FloatArray:
            law = self.fit.of_rows(rows)
            chances = law.chance_below(stop) - (law.chance_below(start) if start > -np.inf else 0)
            return chances.clip(1e-12) * np.exp(np.clip(typical - self.own[rows], -30, self.most))

        mean, line = replace(smoother, mass=smoother.totals(ratios(ALL))).tables(np.array([dose]), self.bandwidth)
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
