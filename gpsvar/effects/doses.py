"""The doses at which a curve may be read, and those at which it may be tested."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from gpsvar.data.errors import InputError, listed
from gpsvar.data.records import Outcome, Sample
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray
from gpsvar.numerics.imbalance import unreachable_share
from gpsvar.numerics.moments import mean_and_sd, quantile
from gpsvar.stages import DoseWeighting

MAX_DOSES = 1000
NEAR = 0.025  # the share of a range of doses by which the data may fall short of its ends
FEWEST_ROWS = 20  # of a subgroup
SMALL = 0.1  # the share of the rows below which a subgroup does not decide the doses
POOR_OVERLAP = 0.01  # the share of the population that cannot reach a dose


def common_span(designs: Sequence[DoseWeighting]) -> tuple[float, float]:
    """The doses within every design's data."""
    low, high = max(design.span[0] for design in designs), min(design.span[1] for design in designs)
    if low >= high:
        if len(designs) == 1:
            raise InputError(f"A curve needs outcomes at two doses or more, and all are at {low:g}. Fill the gaps.")
        raise InputError("The subgroups have no range of doses in common. Analyse each of them separately.")
    return low, high


def central_doses(samples: Sequence[Sample], span: tuple[float, float]) -> FloatArray:
    """Fifty doses over the central 90% of those observed, and within `span`."""
    doses = np.concatenate([sample.treatment for sample in samples])
    weights = np.concatenate([sample.weights * sample.weight_scale for sample in samples])
    low, high = quantile(doses, [0.05, 0.95], weights).clip(*span)
    return np.linspace(low, high, 50) if low < high else np.linspace(span[0], span[1], 50)


def check_doses(name: str, doses: ArrayLike, designs: Sequence[DoseWeighting]) -> FloatArray:
    values = np.atleast_1d(doses)
    if values.dtype.kind not in "iuf" or values.ndim > 1 or not 1 <= len(values) <= MAX_DOSES:
        raise InputError(f"{name} must be from 1 to {MAX_DOSES:,} numbers, such as np.linspace(5, 15, 50).")
    low, high = common_span(designs)
    slack = 1e-12 * (high - low)
    if (beyond := values[~((values >= low - slack) & (values <= high + slack))]).size:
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
    if (count := outcome.observed.sum()) < FEWEST_ROWS:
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


@dataclass(frozen=True, eq=False)
class Support:
    """How well the data reach each of some doses."""

    unreachable: FloatArray  # the share of the target population that almost never gets the dose
    gap: FloatArray  # the distance to the nearest dose with an outcome, in quarters of the dose's spread

    @property
    def poor(self) -> BoolArray:
        return (self.unreachable >= POOR_OVERLAP) | (self.gap > 1)


def support(doses: FloatArray, design: DoseWeighting, outcome: Outcome) -> Support:
    sample = design.sample
    share = unreachable_share(doses, design.fit.mean, design.fit.sd, sample.weights * outcome.person_time)
    seen = np.sort(sample.treatment[outcome.observed])
    after = np.searchsorted(seen, doses)
    gap = np.abs(seen.take([after - 1, after], mode="clip") - doses).min(axis=0)
    return Support(share, 4 * gap / mean_and_sd(sample.treatment, sample.weights)[1])


def where_observed(design: DoseWeighting, outcome: Outcome) -> DoseWeighting:
    """The design, with its span cut to the doses that have an outcome."""
    seen, (low, high) = design.sample.treatment[outcome.observed], design.span
    if len(seen) in (0, len(design.sample)):
        return design
    ends = ((low, seen.min()), (high, seen.max()))
    low, high = (end if abs(end - last) <= NEAR * (high - low) else last for end, last in ends)
    return replace(design, span=(low, high))


def testable(doses: FloatArray, poor: BoolArray, most: int) -> tuple[IntArray, str]:
    """The positions of at most `most` doses to test, and words for them: those with good overlap, if enough are."""
    distinct = np.unique(doses, return_index=True)[1]
    if len(distinct) < 2:
        raise InputError("A test of the curve's shape needs two doses or more. Pass more of them as doses=.")
    chosen = distinct[~poor[distinct]]
    if len(chosen) < max(2, len(distinct) / 5):
        chosen, words = distinct, "all the doses, as too few have good overlap"
    elif len(chosen) == len(distinct):
        words = "all the doses"
    else:
        words = f"the {len(chosen)} doses with good overlap ({doses[chosen[0]]:.4g} to {doses[chosen[-1]]:.4g})"
    return chosen[np.unique(np.linspace(0, len(chosen) - 1, most).round().astype(int))], words
