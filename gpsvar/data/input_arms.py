"""The arms of rows that were left out before any arm was coded."""

import numpy as np
import pandas as pd

from gpsvar.data.columns import as_binary, clean, take
from gpsvar.data.errors import InputError
from gpsvar.data.gaps import complete_rows
from gpsvar.data.records import Sample
from gpsvar.data.response import response_values
from gpsvar.numerics.arrays import IntArray


def input_arms(sample: Sample) -> IntArray:
    """For each row of the input, the arm of the rows in use that have its treatment, or −1 if there is none."""
    arms = np.full(len(sample.frame), -1)
    if not sample.levels:
        return arms
    arms[sample.rows] = sample.treatment
    if len(sample) == len(arms) or sample.response is None:
        return arms
    columns = {name: clean(sample.frame[name]) for name in sample.response.columns}
    known = complete_rows(columns.values(), len(arms))
    try:
        values = response_values(sample.response, {name: take(column, known) for name, column in columns.items()})
    except InputError:  # it is undefined in a row that was left out
        return arms
    meaning = None if sample.several_arms else as_binary(values)  # "Yes" and "yes" are one arm
    codes, used = pd.Categorical(values if meaning is None else meaning).codes.astype(np.intp), arms[known] >= 0
    by_code = np.full(codes.max() + 1, -1)
    by_code[codes[used]] = arms[known][used]
    # Arms that are cut at the rows' own quantiles would be other arms on more rows.
    if np.array_equal(by_code[codes[used]], arms[known][used]):
        arms[known] = by_code[codes]
    return arms
