"""Example data."""

import pandas as pd

from gpsvar.data.errors import require


def load_nhefs() -> pd.DataFrame:
    """The NHANES I Epidemiologic Follow-up Study: 1,566 smokers seen in 1971 and 1982.

    These are the complete cases of Hernán and Robins, *Causal Inference: What If*, as the causaldata package
    ships them. `qsmk` is quitting, `smkintensity82_71` the change in cigarettes a day, and `wt82_71` the change
    in weight in kilograms. Every column is numeric, so wrap coded ones such as `education` in ``C()``.

    Examples
    --------
    >>> import gpsvar as gv
    >>> len(gv.datasets.load_nhefs())
    1566
    """
    data = require("causaldata", extra="examples").nhefs_complete.load_pandas().data
    data = data.astype(float)
    return data.astype(dict.fromkeys(data.columns[(data % 1 == 0).all()], int))
