"""Long data for the tests, and pandas' own way to a person's history."""

from pathlib import Path

import numpy as np
import pandas as pd

import gpsvar as gv

REFERENCE = Path(__file__).parent.parent / "reference"
LONG = {"id": "id", "period": "period"}


def periods(people=2000):
    """The reference data, with a factor and a measurement beside them."""
    data = pd.read_csv(REFERENCE / "periods.csv")
    rng = np.random.default_rng(0)
    data["g"] = rng.choice(["p", "q", "r"], len(data))
    data["y"] = data.l1 + data.a + rng.normal(size=len(data))
    return data[data.id <= people]


def model(formula, data, **options):
    return gv.PropensityModel.from_formula(formula, data, **LONG, **options)


def shift(data, values, k=1, fill=0):
    """Of a frame that is sorted by person and period."""
    return pd.Series(values, data.index).groupby(data.id).shift(k, fill_value=fill)


def columns(matrix):
    return pd.DataFrame(matrix.values, columns=matrix.names)
