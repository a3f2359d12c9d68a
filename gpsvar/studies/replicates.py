"""The loop over simulated data sets."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from gpsvar.data.errors import check_count
from gpsvar.numerics.parallel import parallel_map


def replicate(
    run: Callable[[np.random.Generator], pd.DataFrame], label: str, reps: int, seed: int, n_jobs: int | None
) -> pd.DataFrame:
    """Stack the frames of `reps` runs, with a column `rep`.

    Each run has its own stream of random numbers, which depends on neither `reps` nor `n_jobs`.
    """
    check_count("reps", reps, 1)
    frames = parallel_map(lambda rep: run(np.random.default_rng([seed, rep])), range(reps), n_jobs=n_jobs, label=label)
    return stacked(dict(enumerate(frames)), "rep")


def stacked(frames: dict, name: str) -> pd.DataFrame:
    """One frame, whose first column `name` holds the key that each row came from."""
    return pd.concat(frames, names=[name]).reset_index(name).reset_index(drop=True)
