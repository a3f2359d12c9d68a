"""The curve's RMSE beside the R packages', on the same data sets: ``python tests/peers/accuracy.py [RSCRIPT]``."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from gpsvar.studies.doses import BENCHMARK_CASES, Case, accuracy_study, simulate, truth

REPS = 60


def best_of_peers(case: Case, rscript: str) -> pd.Series:
    """Each package's RMSE at its best setting, which is picked with knowledge of the truth."""
    true = truth(case.scenario)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        pd.DataFrame({"w": true.index}).to_csv(folder / "doses.csv", index=False)
        for seed in range(REPS):
            simulate(case.scenario, case.n, seed).to_csv(folder / f"data_{seed}.csv", index=False)
        subprocess.run([rscript, Path(__file__).with_suffix(".R"), folder], check=True, stdout=subprocess.DEVNULL)
        curves = pd.read_csv(folder / "curves.csv", index_col=["file", "package", "setting"])
    squares = ((curves - true.to_numpy()) ** 2).groupby(["package", "setting"]).mean()
    return (squares**0.5).mean(axis=1).groupby("package").min()


def main(rscript: str = "Rscript") -> None:
    table = accuracy_study(reps=REPS, cases=BENCHMARK_CASES)[["rmse"]].rename(columns={"rmse": "gpsvar"})
    table = table.join(pd.DataFrame([best_of_peers(case, rscript) for case in BENCHMARK_CASES], index=table.index))
    print(table.round(3).to_string(), "\nGeometric means:", np.exp(np.log(table).mean()).round(3).to_string(), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
