"""Run a study: ``python -m gpsvar.studies NAME --reps 100 --seed 0 --n-jobs 2 --out FOLDER``."""

import argparse
import inspect
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import gpsvar as gv
from gpsvar.studies.catalog import STUDIES

OPTIONS = ("reps", "seed", "data", "designs")  # which a study may take


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m gpsvar.studies",
        description="Run a study, print its table, and save the table and its figures.",
        epilog="studies:\n" + "\n".join(f"  {name:19}{study.about}" for name, study in STUDIES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", choices=STUDIES, metavar="NAME", help="one of the studies below")
    parser.add_argument("--reps", type=int, help="the number of replicates (default: the study's own)")
    parser.add_argument("--designs", type=int, help="for placebo: how many to draw (default: 100)")
    parser.add_argument("--seed", type=int, help="default: 0")
    parser.add_argument(
        "--data",
        type=Path,
        metavar="FOLDER",
        help="for acic: a folder with causallib's x.csv and zymu_*.csv. For acic-record: one with covariates.csv, "
        "instances.npz, truth.csv and perhaps entrants.csv",
    )
    parser.add_argument("--n-jobs", type=int, help="worker processes, which change no result (default: 1)")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("gpsvar-studies"),
        metavar="FOLDER",
        help="where to save, over an earlier run's files (default: gpsvar-studies)",
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    given = parser.parse_args(arguments)
    if (given.reps is not None and given.reps < 1) or (given.seed or 0) < 0 or given.n_jobs == 0:
        parser.error("--reps must be at least 1, --seed must not be negative, and --n-jobs must not be 0.")
    study = STUDIES[given.name]
    options = {name: value for name in OPTIONS if (value := getattr(given, name)) is not None}
    takes = inspect.signature(study.run).parameters
    if unused := [f"--{name}" for name in options if name not in takes]:
        parser.error(f"{given.name} does not take {' or '.join(unused)}.")
    if "data" in takes and given.data is None:
        parser.error(f"{given.name} needs --data FOLDER.")
    try:
        given.out.mkdir(parents=True, exist_ok=True)  # fail now, and not after a long run
        frame = study.run(n_jobs=given.n_jobs, **options)
    except (gv.InputError, ModuleNotFoundError, OSError) as error:
        parser.error(str(error))

    table = study.table(frame)
    print(table.to_string(float_format=partial(_number, decimals=study.decimals)), end="\n\n")
    table.to_csv(path := given.out / f"{given.name}.csv")
    print(f"Saved {path}")
    for name, figure in study.figures(frame).items():
        figure.savefig(path := given.out / f"{given.name}-{name}.png", dpi=200)
        print(f"Saved {path}")


def _number(value: float, decimals: int) -> str:
    """Fixed decimals, unless they would show a small p-value as 0."""
    return f"{value:.0e}" if 1e-300 < abs(value) < 0.5 / 10**decimals else f"{value:z.{decimals}f}"


if __name__ == "__main__":
    main()
