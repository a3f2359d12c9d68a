"""Matched pairs, labelled."""

import pandas as pd

from gpsvar.data.records import Sample
from gpsvar.numerics.arrays import FloatArray, IntArray


def pair_frame(sample: Sample, units: IntArray, matches: IntArray, shares: FloatArray) -> pd.DataFrame:
    """Pairs of a sample's rows, by their index labels and, as labels may repeat, their positions in the data."""
    labels = sample.frame.index.to_flat_index()
    units, matches = sample.rows[units], sample.rows[matches]
    return pd.DataFrame(
        {"unit": labels[units], "match": labels[matches], "share": shares, "unit_row": units, "match_row": matches}
    )
