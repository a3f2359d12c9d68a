"""Matched pairs, labelled."""

import pandas as pd

from gpsvar.data.errors import InputError
from gpsvar.data.sample import Sample
from gpsvar.numerics.arrays import FloatArray, IntArray

MOST_PAIRS = 10**8  # which take some 12 GB


def check_pairs(count: int) -> None:
    """Tied rows are each matched to all the others, so the pairs can grow with the square of the rows."""
    if count > MOST_PAIRS:
        raise InputError(
            f"matches() lists up to {MOST_PAIRS:,} pairs, and there are {count:,}. "
            "For how much each row is used, read the design's weights or to_frame()."
        )


def pair_frame(sample: Sample, units: IntArray, matches: IntArray, shares: FloatArray) -> pd.DataFrame:
    """Pairs of a sample's rows, by their index labels and, as labels may repeat, their positions in the data."""
    labels = sample.frame.index.to_flat_index()
    units, matches = sample.rows[units], sample.rows[matches]
    return pd.DataFrame(
        {"unit": labels[units], "match": labels[matches], "share": shares, "unit_row": units, "match_row": matches}
    )
