"""lmtp on the data sets of the variance-gain study: ``python tests/peers/shift.py [RSCRIPT]``."""

import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

from gpsvar.studies.policies import POLICIES, SPREADS, N, Process
from gpsvar.studies.runner import score, stream, summarize

REPS = 50


def lmtp(spread: float, rscript: str) -> pd.DataFrame:
    process = Process(spread=spread)
    with tempfile.TemporaryDirectory() as name:
        for seed in range(REPS):
            process.simulate(N, stream(seed)).to_csv(Path(name, f"data_{seed}.csv"), index=False)
        subprocess.run([rscript, Path(__file__).with_suffix(".R"), name], check=True, stdout=subprocess.DEVNULL)
        answers = pd.read_csv(Path(name, "answers.csv")).reset_index(names="rep")
    answers = answers.eval("ci_lower = estimate - 1.96 * std_err").eval("ci_upper = estimate + 1.96 * std_err")
    return answers.assign(spread=spread, truth=process.change(POLICIES["shift"][1], N))


def main(rscript: str = "Rscript") -> None:
    runs = pd.concat([lmtp(spread, rscript) for spread in SPREADS])
    print(summarize(score(runs), ["spread"])[["bias", "rmse", "coverage"]].round(3).to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
