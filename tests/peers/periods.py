"""Treatments over time, timed beside lmtp in CPU seconds: ``python -m tests.peers.periods [RSCRIPT]``."""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import pandas as pd

import gpsvar as gv
from gpsvar.studies import period_doses, periods
from tests.benchmarks.measure import seconds

RISK = "Surv(period, event)"


def lmtp_seconds(job: str, long: pd.DataFrame, rscript: str) -> float:
    """lmtp takes a row for each person, in which an event is carried forward. It has no loss after a period."""
    leaves = ~long["id"].duplicated(keep="last") & (long["event"] == 0) & (long["period"] < long["period"].max())
    event = long["event"].mask(leaves)
    wide = long.assign(event=event, seen=1.0 * event.notna()).pivot(index="id", columns="period")
    had_event = wide["event"].cummax(axis=1).ffill(axis=1).eq(1)
    wide["event"] = wide["event"].mask(had_event, 1)
    wide["seen"] = wide["seen"].fillna(0).mask(had_event, 1)
    wide.columns = [f"{name}_{period}" for name, period in wide.columns]
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        wide.to_csv(file.name, index=False)
        command = [rscript, Path(__file__).with_suffix(".R"), job, file.name, str(long["period"].nunique())]
        return float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()[-1])


def main(rscript: str = "Rscript") -> None:
    arms, doses = periods.simulate("routine"), period_doses.simulate(n=2000)
    long = {"id": "id", "period": "period"}

    def strategies():
        return gv.PropensityModel.from_formula(f"a ~ {periods.REGISTRY}", arms, **long).fit().weight()

    def shift():
        design = gv.GPSModel.from_formula("dose ~ lag(dose) + w1 + w2 + l1 + l2", doses, **long).fit().weight()
        return design.policy(RISK, horizon=4, shift=-0.5).summary_frame()

    ours = partial(seconds, clock=time.process_time)
    peer = lmtp_seconds("strategies", arms, rscript)
    times = {
        "one horizon": (ours(lambda: strategies().effect(RISK, horizon=9).summary_frame()), peer),
        "whole curves": (ours(lambda: strategies().survival(RISK).summary_frame()), peer),
        "shift": (ours(shift), lmtp_seconds("shift", doses, rscript)),
    }
    print(pd.DataFrame(times, index=["gpsvar", "lmtp"]).T.eval("ratio = lmtp / gpsvar").round(2))


if __name__ == "__main__":
    main(*sys.argv[1:])
