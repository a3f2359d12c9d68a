"""What is particular to pandas' and polars' own frames."""

from typing import Any

import pandas as pd


def copies_on_write() -> bool:
    """Whether pandas itself keeps the edits of a frame from its shallow copies."""
    return int(pd.__version__.partition(".")[0]) >= 3 or pd.get_option("mode.copy_on_write") is True


def from_polars(column: Any) -> Any:
    """A polars column, in a form that pandas takes."""
    dtype = column.dtype
    if dtype.is_nested() or getattr(dtype, "time_zone", None):  # numpy has no place for either
        return pd.Series(column.to_list())
    kind = dtype.base_type().__name__
    if kind == "Enum":
        return pd.Categorical(column.to_numpy(), dtype.categories.to_list(), ordered=True)
    return pd.Categorical(column.to_numpy()) if kind == "Categorical" else column.to_numpy()
