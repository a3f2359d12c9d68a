"""Time gpsvar. From the root of a clone: python -m tests.benchmarks [PART ...]"""

import argparse
import shutil
import time
from functools import partial

import matplotlib
import pandas as pd

from gpsvar import InputError
from tests.benchmarks import calls, peers
from tests.benchmarks.largest import ROWS, run_alone
from tests.benchmarks.measure import megabytes, seconds
from tests.benchmarks.tables import SHAPES


def time_calls(n, shape, only):
    """CPU seconds and peak megabytes of each call. One that is refused has none."""
    scope, rows = calls.scope(n, shape), {}
    for code in calls.CALLS:
        call = partial(exec, compile(code, code, "exec"), scope)
        if only in code:
            try:
                rows[code] = {"MB": megabytes(call), "s": seconds(call, time.process_time)}
            except InputError:
                rows[code] = {"MB": None, "s": None}
        elif code.partition(" = ")[0].isidentifier():  # later calls need what it makes
            call()
    return pd.DataFrame.from_dict(rows, orient="index", columns=["s", "MB"], dtype=float)


def show(title, frame):
    print(f"\n{title}\n{frame.to_string(float_format=lambda x: f'{x:.3g}' if x < 100 else f'{x:,.0f}')}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="any of peers, calls, shapes and largest; by default all")
    parser.add_argument("--sizes", type=float, nargs="+", help="numbers of rows, in place of each part's own")
    parser.add_argument("--only", default="", help="time only the calls, jobs or peers that contain this text")
    parser.add_argument("--rscript", default=shutil.which("Rscript"), help="where R is, if not on the PATH")
    args = parser.parse_args()
    parts = args.parts or ["peers", "calls", "shapes", "largest"]
    if unknown := set(parts) - {"peers", "calls", "shapes", "largest"}:
        parser.error(f"no part named {unknown}")
    matplotlib.use("Agg")

    def sizes(*default):
        return [int(n) for n in args.sizes or default]

    if "peers" in parts:
        for n in sizes(1e4, 1e5, 1e6):
            if rows := list(peers.compare(n, args.rscript, args.only)):
                show("Seconds, side by side", pd.DataFrame(rows))
        if not args.only:
            print(
                "\nThe default curve at 200 rows: {:.4f} s, or {:.1f} formula OLS fits".format(*peers.small_analysis())
            )
    if "calls" in parts:
        frames = {n: time_calls(n, "plain", args.only) for n in sizes(1e3, 1e5, 1e6)}
        if {10**5, 10**6} <= set(frames):
            frames["growth"] = frames[10**6] / frames[10**5]
        show("Every call, by rows", pd.concat(frames, axis=1))
    if "shapes" in parts:
        for n in sizes(1e3, 1e5):
            show(
                f"Other shapes, at {n:,} rows", pd.concat({s: time_calls(n, s, args.only) for s in SHAPES[1:]}, axis=1)
            )
    if "largest" in parts:
        runs = {(name, n): run_alone(name, n) for name in ROWS if args.only in name for n in sizes(ROWS[name])}
        if runs:
            show("Whole default analyses, by rows", pd.DataFrame(runs).T)


if __name__ == "__main__":
    main()
