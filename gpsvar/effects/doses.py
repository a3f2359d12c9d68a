"""The doses at which a curve may be read, and those at which it may be tested."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from gpsvar.data.errors import InputError, listed
from gpsvar.data.records import DoseWeighting, Outcome, Sample
from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.imbalance import unreachable_share
from gpsvar.numerics.moments import quantile

MAX_DOSES = 1000
POOR_OVERLAP = 0.01  # the share of the population that cannot reach a dose


def common_span(designs: Sequence[DoseWeighting]) -> tuple[float, float]:
    """The doses within every design's data."""
    low, high = max(design.span[0] for design in designs), min(design.span[1] for design in designs)
    if low >= high:
        raise InputError("The subgroups have no range of doses in common. Analyse each of them separately.")
    return low, high


def central_doses(samples: Sequence[Sample], span: tuple[float, float]) -> FloatArray:
    """Fifty doses over the central 90% of those observed, and within `span`."""
    doses = np.concatenate([sample.treatment for sample in samples])
    weights = np.concatenate([sample.weights * sample.weight_scale for sample in samples])
    low, high = quantile(doses, [0.05, 0.95], weights).clip(*span)
    return np.linspace(*((low, high) if low < high else span), 50)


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


def unreachable(doses: FloatArray, design: DoseWeighting, outcome: Outcome) -> FloatArray:
    """At each dose, the share of the target population that almost never gets it."""
    return unreachable_share(doses, design.fit.mean, design.fit.sd, design.sample.weights * outcome.person_time)


def testable(doses: FloatArray, shares: FloatArray, most: int) -> tuple[IntArray, str]:
    """The positions of at most `most` doses to test, and words for them: those with good overlap, if enough are."""
    distinct = np.unique(doses, return_index=True)[1]
    if len(distinct) < 2:
        raise InputError("A test of the curve's shape needs two doses or more. Pass more of them as doses=.")
    chosen = distinct[shares[distinct] < POOR_OVERLAP]
    if len(chosen) < max(2, len(distinct) / 5):
        chosen, words = distinct, "all the doses, as too few have good overlap"
    elif len(chosen) == len(distinct):
        words = "all the doses"
    else:
        words = f"the {len(chosen)} doses with good overlap ({doses[chosen[0]]:.4g} to {doses[chosen[-1]]:.4g})"
    return chosen[np.unique(np.linspace(0, len(chosen) - 1, most).round().astype(int))], words
