"""The data sets of Gutman, Karavani and Shimoni's study of calibration."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

from gpsvar.data.errors import InputError, listed

ACIC_INSTANCES = 10


@dataclass(frozen=True, eq=False)
class Case:
    """A frame with a treatment `a` and an outcome `y`, the covariates that models may see, and the true ATE."""

    data: pd.DataFrame
    covariates: list[str]
    effect: float

    @property
    def formula(self) -> str:
        return f"a ~ {' + '.join(self.covariates)}"


def simulate_binary(rng: np.random.Generator, n: int = 10_000) -> Case:
    """Four normal confounders and an effect of 5. The column `score` is the true probability of treatment.

    Examples
    --------
    >>> list(simulate_binary(np.random.default_rng(0), 100).data)
    ['x1', 'x2', 'x3', 'x4', 'score', 'a', 'y']
    """
    names, effect = ["x1", "x2", "x3", "x4"], 5.0
    x = rng.normal(0, 3, (n, 4))
    score = expit(x @ [-0.1, 0.05, 0.2, -0.05] + rng.normal(0, 0.5, n))
    a = rng.binomial(1, score)
    y = effect * a + x @ [1.2, 3.6, 1.2, 1.2] + rng.normal(0, 0.5, n)
    return Case(pd.DataFrame(x, columns=names).assign(score=score, a=a, y=y), names, effect)


def views(case: Case, rng: np.random.Generator) -> dict[str, Case]:
    """The same units with x1 observed, hidden, or measured with an error of mean 0 or 2 and sd 2."""

    def proxy(shift: float) -> Case:
        return replace(case, data=case.data.assign(x1=case.data["x1"] + rng.normal(shift, 2, len(case.data))))

    return {
        "observed": case,
        "hidden": replace(case, covariates=case.covariates[1:]),
        "noisy proxy": proxy(0),
        "shifted proxy": proxy(2),
    }


def load_acic(folder: str | Path, instance: int) -> Case:
    """One of the ten data sets of the 2016 Atlantic Causal Inference Conference that causallib ships.

    They have real covariates, and a simulated treatment and outcome (Dorie, Hill, Shalit, Scott and Cervone, 2019).
    Levels with under 50 rows are pooled: some fall in one arm by chance, and gpsvar then refuses an ATE.
    """
    paths = Path(folder, "x.csv"), Path(folder, f"zymu_{instance}.csv")
    if absent := [path.name for path in paths if not path.is_file()]:
        raise InputError(
            f"The folder must hold x.csv and zymu_1.csv to zymu_{ACIC_INSTANCES}.csv, but {folder} lacks {absent[0]}. "
            "They are in causallib's wheel, under datasets/data/acic_challenge_2016."
        )
    x, truth = map(pd.read_csv, paths)
    if not {"z", "y0", "y1", "mu0", "mu1"} <= set(truth) or len(truth) != len(x):
        raise InputError(
            f"{paths[1]} must have the columns z, y0, y1, mu0 and mu1, and the {len(x):,} rows of x.csv. It has "
            f"{listed(truth)}, and {len(truth):,} rows. Pass causallib's files as they are."
        )
    for name in x.select_dtypes(exclude="number"):
        x[name] = x[name].where(x[name].map(x[name].value_counts()) >= 50, "rare")
    data = x.assign(a=truth["z"], y=truth["y1"].where(truth["z"] == 1, truth["y0"]))
    return Case(data, list(x), float((truth["mu1"] - truth["mu0"]).mean()))
