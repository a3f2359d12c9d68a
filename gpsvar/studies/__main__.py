"""Run a study: ``python -m gpsvar.studies NAME --reps 100 --seed 0 --n-jobs 2 --out FOLDER``."""

import argparse
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd
lazy from matplotlib.figure import Figure

import gpsvar as gv
from gpsvar.studies import arms, calibration, doses, missing_data, placebo, policies, poster, survival, variance_model
from gpsvar.studies.acic_record import acic_record, record_table
from gpsvar.studies.period_doses import period_doses
from gpsvar.studies.periods import period_accuracy
from gpsvar.studies.skewed_costs import skewed_costs
from gpsvar.studies.survey_coverage import survey_coverage
from gpsvar.studies.wide_data import wide_data


@dataclass(frozen=True)
class Study:
    """`run` takes `n_jobs`, and any of `reps`, `seed` and `data`. `table` and `figures` take its frame."""

    about: str
    run: Callable[..., pd.DataFrame]
    table: Callable[[pd.DataFrame], pd.DataFrame] = lambda frame: frame
    figures: Callable[[pd.DataFrame], dict[str, Figure]] = lambda frame: {}
    decimals: int = 3


STUDIES = {
    "deformation": Study(
        "calibrating deformed true scores (eTable 1)",
        calibration.deformation_study,
        calibration.slope_table,
        calibration.deformation_figures,
    ),
    "learners": Study(
        "calibrating five learners, with a confounder observed, hidden or noisy",
        calibration.learner_study,
        calibration.change_table,
        partial(calibration.weighting_figures, by="setting"),
    ),
    "calibration": Study(
        "the learners' calibration curves",
        calibration.curve_study,
        calibration.curve_table,
        lambda curves: {"curves": calibration.plot_calibration_curves(curves)},
    ),
    "designs": Study(
        "calibration before matching and stratification",
        calibration.design_study,
        calibration.change_table,
        calibration.design_figures,
    ),
    "acic": Study(
        "calibration on ACIC 2016; needs --data",
        calibration.acic_study,
        calibration.change_table,
        partial(calibration.weighting_figures, by="scores", log=True),
    ),
    "poster": Study("the poster's seven settings", poster.poster_study, poster.metric_table, poster.metric_figures),
    "poster-full-range": Study(
        "the same over every dose, weighted by its density",
        partial(poster.poster_study, full_range=True),
        poster.metric_table,
        poster.metric_figures,
    ),
    "poster-balance": Study(
        "balance in the poster's first setting",
        poster.balance_study,
        poster.balance_table,
        lambda runs: {"correlations": poster.plot_balance(runs)},
    ),
    "matching": Study(
        "the three methods of match", poster.matching_study, poster.matching_table, poster.matching_figures
    ),
    "applications": Study(
        "two real data sets with a variance that is not constant",
        poster.application_study,
        poster.application_table,
        lambda runs: {"curves": poster.plot_applications(runs)},
    ),
    "placebo": Study(
        "ordinary designs drawn from the product of all the features", placebo.placebo_study, placebo.placebo_table
    ),
    "variance": Study("how well the GPS model recovers its parameters", variance_model.variance_study),
    "constant-variance": Study(
        "how often a constant variance is taken for another", variance_model.constant_variance_study
    ),
    "accuracy": Study("the error and coverage of the dose-response curve", doses.accuracy_study),
    "binary-coverage": Study("the coverage of intervals for a binary treatment", arms.binary_coverage),
    "effect-accuracy": Study(
        "the error and coverage of the effect, on hard scenarios", arms.effect_accuracy, decimals=4
    ),
    "curve-contrasts": Study("the error and coverage of contrasts between doses", doses.curve_contrasts),
    "policy-accuracy": Study("the error and coverage of trends and policies", policies.policy_accuracy, decimals=4),
    "variance-gain": Study("shifts and curves, with the nonconstant variance and without", policies.variance_gain),
    "wide-data": Study("the error and coverage of the defaults, with many sites or rare flags", wide_data, decimals=4),
    "skewed-costs": Study("the coverage of bands and intervals on log-normal costs", skewed_costs),
    "survival-accuracy": Study(
        "the coverage of risks over time, for arms and doses", survival.survival_accuracy, decimals=4
    ),
    "periods": Study("the error and coverage of strategies over time", period_accuracy, decimals=4),
    "period-doses": Study("the error and coverage of policies for a dose over time", period_doses, decimals=4),
    "curve-shape": Study("the size and power of the curve's tests, and the coverage of its slopes", doses.shape_study),
    "matching-coverage": Study(
        "the coverage of intervals after exact and Mahalanobis matching", arms.matching_coverage
    ),
    "survey-coverage": Study("coverage in a stratified, clustered and weighted survey", survey_coverage),
    "hidden-confounder": Study("the coverage of a sensitivity analysis's limits", missing_data.hidden_confounder),
    "arms-coverage": Study("the coverage of intervals and bands for three arms", arms.arms_coverage),
    "dropout-coverage": Study("the coverage of intervals when outcomes are missing", missing_data.dropout_coverage),
    "imputation": Study("the coverage of results pooled over imputed data sets", missing_data.imputation_study),
    "acic-record": Study(
        "the default ATT beside ACIC 2016's entrants; needs --data", acic_record, record_table, decimals=4
    ),
}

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
