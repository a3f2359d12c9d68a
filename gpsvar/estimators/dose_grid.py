"""The doses at which a curve may be read, those at which it is reported and tested, and how well the data reach each.

A curve at the dose t needs positivity: everyone in the population must have had some chance of about that dose.
`support` measures how nearly that holds.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from gpsvar.data.errors import InputError, listed
from gpsvar.data.outcome import Outcome
from gpsvar.data.sample import Sample
from gpsvar.estimators.dose_response import Curve
from gpsvar.inference.contrasts import critical_t
from gpsvar.inference.estimates import Estimates
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray
from gpsvar.numerics.dose_distribution import TAIL
from gpsvar.numerics.doses import above_heap, round_grid, shared_values
from gpsvar.numerics.moments import mean_and_sd, quantile
from gpsvar.stages import DoseFit, DoseWeighting

MAX_DOSES = 1000
NEAR = 0.025  # the share of a range of doses by which the data may fall short of its ends
FEWEST_ROWS = 20  # of a subgroup
# The share of the rows below which a subgroup does not decide the doses
# (test_a_small_subgroup_does_not_narrow_the_others_doses).
SMALL = 0.1
FEW_VALUES = 25  # of a dose that is reported at its own values
BAND_ALPHA = 0.005  # about that of the intervals which make up a 95% band
# Of a default dose. A band reaches 7 standard errors on three, 14 on two and 130 on one
# (test_default_doses_leave_out_those_that_one_cluster_carries).
FEWEST_DF = 3
GRID = 50  # the most doses of an even grid
POOR_OVERLAP = 0.01  # the share of the population that cannot reach a dose
MOST_ROWS = 10_000  # that stand for the population in `unreachable`


# The doses at which a curve is reported and tested


def default_doses(designs: Sequence[DoseWeighting]) -> FloatArray:
    """A dose's own values if they are few. Else any heap, and round numbers over the central 90% of the rest."""
    doses, weights = _doses_and_weights([design.sample for design in designs])
    first, last = common_span(designs)
    values = few_values(doses[(doses >= first) & (doses <= last)])
    if values is not None:
        return values

    heap = first if first in [design.fit.heap for design in designs] else None
    rest = above_heap(doses, heap)
    doses, weights = doses[rest], weights[rest]
    low, high = quantile(doses, [0.05, 0.95], weights).clip(first, last)
    if low >= high:
        low, high = max(first, doses.min()), last

    grid = few_values(doses[(doses >= low) & (doses <= high)])
    if grid is None:
        grid = round_grid(low, high, GRID)
        # Much of a skewed dose lies within the first step or the last, which then gets finer ones.
        for start, end in ((low, grid[0]), (grid[-1], high)):
            if weights @ ((doses > start) & (doses < end)) > 0.05 * weights.sum():
                grid = np.union1d(grid, round_grid(start, end, 10))
    return grid if heap is None else np.union1d(heap, grid)


def has_readable_band(curve: Estimates) -> BoolArray:
    """Which doses have the degrees of freedom for a band that can be read, or a band no wider than such a one's."""
    reach = critical_t(curve.df, BAND_ALPHA) * curve.std_err
    return reach <= reach.max(where=curve.df >= FEWEST_DF, initial=0)


def typical_doses(
    sample: Sample, outcome: Outcome, heap: float | None, span: tuple[float, float], tail: float
) -> tuple[FloatArray, FloatArray]:
    """Ascending doses that stand for those with an outcome, and the share of the rows that each stands for.

    A share `tail` of the rows lies beyond each end.
    """
    kept = outcome.observed & (sample.treatment >= span[0]) & (sample.treatment <= span[1])
    doses, weights = sample.treatment[kept], sample.weights[kept]
    values = few_values(doses)
    if values is None:
        rest = above_heap(doses, heap)
        values = np.unique(quantile(doses[rest], np.linspace(tail, 1 - tail, 19), weights[rest]))
        values = values if heap is None else np.union1d(heap, values)
        if len(values) == 1:  # nearly everyone has one dose, and a line needs another
            values = np.union1d(values, quantile(doses, [0.5], weights * (doses != values[0])))

    edges = (values[1:] + values[:-1]) / 2
    if heap is not None:
        edges[:1] = heap
    return values, np.bincount(np.searchsorted(edges, doses), weights, len(values)) / weights.sum()


def central_doses(samples: Sequence[Sample], span: tuple[float, float]) -> FloatArray:
    """Fifty doses over the central 90% of those observed, and within `span`."""
    doses, weights = _doses_and_weights(samples)
    low, high = quantile(doses, [0.05, 0.95], weights).clip(*span)
    return np.linspace(low, high, 50) if low < high else np.linspace(span[0], span[1], 50)


def neighbours(doses: FloatArray, seen: FloatArray) -> tuple[FloatArray, FloatArray]:
    """The nearest of the ascending `seen` below each dose and above it, or the dose itself where there is none."""
    below = seen.take(np.searchsorted(seen, doses) - 1, mode="clip")
    above = seen.take(np.searchsorted(seen, doses, side="right"), mode="clip")
    return np.minimum(below, doses), np.maximum(above, doses)


def _doses_and_weights(samples: Sequence[Sample]) -> tuple[FloatArray, FloatArray]:
    doses = np.concatenate([sample.treatment for sample in samples])
    return doses, np.concatenate([sample.weights * sample.weight_scale for sample in samples])


def few_values(doses: FloatArray) -> FloatArray | None:
    """The distinct doses, if they are few and rows share them."""
    return shared_values(doses, most=FEW_VALUES, rows_each=2)


# The doses at which it may be read


def common_span(designs: Sequence[DoseWeighting]) -> tuple[float, float]:
    """The doses within every design's data."""
    low, high = max(design.span[0] for design in designs), min(design.span[1] for design in designs)
    if low >= high:
        if len(designs) == 1:
            raise InputError(f"A curve needs outcomes at two doses or more, and all are at {low:g}. Fill the gaps.")
        raise InputError("The subgroups have no range of doses in common. Analyse each of them separately.")
    return low, high


def where_observed(design: DoseWeighting, outcome: Outcome) -> DoseWeighting:
    """The design, with its span cut to the doses that have an outcome."""
    seen = design.sample.treatment[outcome.observed]
    if len(seen) in (0, len(design.sample)):
        return design

    low, high = design.span
    slack = NEAR * (high - low)
    if abs(low - seen.min()) > slack:
        low = seen.min()
    if abs(high - seen.max()) > slack:
        high = seen.max()
    return replace(design, span=(seen.min() if low == design.fit.heap else low, high))


def check_doses(name: str, doses: ArrayLike, designs: Sequence[DoseWeighting]) -> FloatArray:
    values = np.atleast_1d(doses)
    if values.dtype.kind not in "iuf" or values.ndim > 1 or not 1 <= len(values) <= MAX_DOSES:
        raise InputError(f"{name} must be from 1 to {MAX_DOSES:,} numbers, such as np.linspace(5, 15, 50).")
    low, high = common_span(designs)
    slack = 1e-12 * (high - low)
    beyond = values[~((values >= low - slack) & (values <= high + slack))]
    if beyond.size:
        within = "the design's data" if len(designs) == 1 else "every subgroup's data"
        raise InputError(
            f"There is no estimate beyond the observed doses, and {name} has {listed(beyond.tolist(), 3)}. "
            f"Keep within {within}: {designs[0].sample.name!r} runs from {low:.7g} to {high:.7g}."
        )
    return values.astype(float)


def check_subgroup(
    design: DoseWeighting, outcome: Outcome, everyone: Sequence[Sample], doses: ArrayLike | None
) -> None:
    """Refuse a small subgroup that would deny the others the doses asked for, or the middle half of them all."""
    count = outcome.observed.sum()
    if count < FEWEST_ROWS:
        raise InputError(f"A subgroup's curve needs {FEWEST_ROWS} rows, and it has {count}. Merge subgroups.")
    if count >= SMALL * sum(map(len, everyone)):
        return
    design = where_observed(design, outcome)
    if doses is not None:
        check_doses("doses", doses, [design])
        return
    low, high = np.quantile(np.concatenate([sample.treatment for sample in everyone]), [0.25, 0.75])
    if design.span[0] > low or design.span[1] < high:
        raise InputError(
            f"Its doses run only from {design.span[0]:.4g} to {design.span[1]:.4g}, and the middle half of all from "
            f"{low:.4g} to {high:.4g}. Analyse it separately."
        )


# How well the data reach each dose


@dataclass(frozen=True, eq=False)
class Support:
    """Each array has an entry for each dose."""

    ess: FloatArray  # the effective number of rows near it
    unreachable: FloatArray  # the share of the target population that almost never gets it
    gap: FloatArray  # the distance to the nearest dose with an outcome, in quarters of the dose's spread

    @property
    def poor(self) -> BoolArray:
        return (self.unreachable >= POOR_OVERLAP) | (self.gap > 1)


def support(curve: Curve, doses: FloatArray) -> Support:
    """How well the data reach each dose. A heap is near no dose but its own."""
    sample, outcome, heap = curve.design.sample, curve.outcome, curve.heap
    after = np.searchsorted(curve.seen, doses)
    either_side = curve.seen.take([after - 1, after], mode="clip")
    gap = np.abs(either_side - doses).min(axis=0) * above_heap(doses, heap)
    _, sd = mean_and_sd(sample.treatment, sample.weights * above_heap(sample.treatment, heap))
    gap *= 4 / sd

    # The smoother bridges a gap with the rows at its ends, which count for less the further they are.
    ess = curve.ess(doses) * np.exp(1 - gap.clip(1, 20) ** 2)
    return Support(ess, _unreachable(doses, curve.design.fit, sample.weights * outcome.person_time), gap)


def _unreachable(doses: FloatArray, fit: DoseFit, weights: FloatArray) -> FloatArray:
    """The share of the rows whose chance of at most the dose, or of at least the dose, is below `TAIL`."""
    ascending, back = np.unique(doses, return_inverse=True)
    count = len(ascending)
    seen = np.sort(fit.sample.treatment)

    # A dose that several rows share stands for all that round to it. A heap stands for itself alone.
    shared = np.searchsorted(seen, ascending, side="right") - np.searchsorted(seen, ascending) > 1
    shared &= above_heap(ascending, fit.heap)
    previous, following = neighbours(ascending, seen)
    start = np.where(shared, (ascending + previous) / 2, ascending)
    end = np.where(shared, (ascending + following) / 2, ascending)
    lowest = ascending <= seen[0]  # every row has at least this dose

    # A row reaches the doses from the one numbered `first`, up to but not including `stop`.
    fit, weights = _thinned(fit, weights)
    first = _leading(lambda k: fit.chance_below(end[k]) < TAIL, count, len(weights))
    stop = _leading(lambda k: lowest[k] | (fit.chance_below(start[k]) <= 1 - TAIL), count, len(weights))
    too_low = np.cumsum(np.bincount(first, weights, count + 1)[::-1])[-2::-1]
    too_high = np.cumsum(np.bincount(stop, weights, count + 1))[:-1]
    return (too_low + too_high)[back] / weights.sum()


def _thinned(fit: DoseFit, weights: FloatArray) -> tuple[DoseFit, FloatArray]:
    """Of many rows, some that are evenly spaced by weight along the mean dose, and the weights that they stand for."""
    if len(weights) <= MOST_ROWS:
        return fit, weights
    order = np.argsort(fit.expected)
    total = np.cumsum(weights[order])
    chosen = order[np.searchsorted(total, (np.arange(MOST_ROWS) + 0.5) / MOST_ROWS * total[-1])]
    counts = np.bincount(chosen, minlength=len(weights)).astype(float)
    return fit.take(counts > 0), counts[counts > 0]


def _leading(holds: Callable[[IntArray], BoolArray], count: int, rows: int) -> IntArray:
    """By bisection, at how many of `count` positions something holds for each row. Those come first."""
    found = np.zeros(rows, dtype=np.intp)
    for step in 2 ** np.arange(count.bit_length())[::-1]:
        found += step * ((found + step <= count) & holds(np.minimum(found + step, count) - 1))
    return found
