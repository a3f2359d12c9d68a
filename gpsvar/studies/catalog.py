"""Each study by name: how to run it, and the table and figures that its frame gives."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pandas as pd
lazy from matplotlib.figure import Figure

from gpsvar.report import calibration_study_plots, dose_study_plots
from gpsvar.report.calibration_study_plots import error_plane, slope_graph
from gpsvar.studies import applications, calibration, poster
from gpsvar.studies.accuracy import accuracy_study
from gpsvar.studies.acic_record import acic_record, record_table
from gpsvar.studies.binary_coverage import binary_coverage
from gpsvar.studies.calibration_tables import change_table, curve_table, slope_table
from gpsvar.studies.cohort_coverage import arms_coverage, dropout_coverage
from gpsvar.studies.curve_contrasts import curve_contrasts
from gpsvar.studies.curve_shape import shape_study
from gpsvar.studies.effect_accuracy import effect_accuracy
from gpsvar.studies.hidden_confounder import hidden_confounder
from gpsvar.studies.imputation import imputation_study
from gpsvar.studies.matching_coverage import matching_coverage
from gpsvar.studies.placebo import placebo_study, placebo_table
from gpsvar.studies.policy_accuracy import policy_accuracy, variance_gain
from gpsvar.studies.poster_tables import balance_table, matching_table, metric_table
from gpsvar.studies.skewed_costs import skewed_costs
from gpsvar.studies.survey_coverage import survey_coverage
from gpsvar.studies.survival_accuracy import survival_accuracy
from gpsvar.studies.variance_model import constant_variance_study, variance_study
from gpsvar.studies.wide_data import wide_data

type Figures = dict[str, Figure]


@dataclass(frozen=True)
class Study:
    """`run` takes `n_jobs`, and any of `reps`, `seed` and `data`. `table` and `figures` take its frame."""

    about: str
    run: Callable[..., pd.DataFrame]
    table: Callable[[pd.DataFrame], pd.DataFrame] = lambda frame: frame
    figures: Callable[[pd.DataFrame], Figures] = lambda frame: {}
    decimals: int = 3


def _deformation_figures(runs: pd.DataFrame) -> Figures:
    return {"plane": error_plane(runs), "slopes": slope_graph(runs)}


def _weighting_figures(runs: pd.DataFrame, by: str, log: bool = False) -> Figures:
    runs = runs[(runs["calibration"] == "platt") & (runs["estimator"] == calibration.PAPER_IPW)]
    return {measure: error_plane(runs, measure=measure, by=by, log=log) for measure in ("error", "imbalance")}


def _design_figures(runs: pd.DataFrame) -> Figures:
    runs = runs[runs["estimator"].str.match("matching|10 ")]
    deformed = runs["scores"].str.startswith("γ")
    return {
        "learners": slope_graph(runs[~deformed], by="estimator"),
        "deformed": slope_graph(runs[deformed], by="estimator"),
    }


def _metric_figures(runs: pd.DataFrame) -> Figures:
    return {"metrics": dose_study_plots.metrics(metric_table(runs))}


def _matching_figures(runs: pd.DataFrame) -> Figures:
    table = matching_table(runs)
    return {name: dose_study_plots.metrics(table.loc[name]) for name in table.index.unique("matching")}


def _application_figures(runs: pd.DataFrame) -> Figures:
    labels = {name: application.labels for name, application in applications.APPLICATIONS.items()}
    return {"curves": dose_study_plots.applications(runs, labels)}


STUDIES = {
    "deformation": Study(
        "calibrating deformed true scores (eTable 1)",
        calibration.deformation_study,
        slope_table,
        _deformation_figures,
    ),
    "learners": Study(
        "calibrating five learners, with a confounder observed, hidden or noisy",
        calibration.learner_study,
        change_table,
        partial(_weighting_figures, by="setting"),
    ),
    "calibration": Study(
        "the learners' calibration curves",
        calibration.curve_study,
        curve_table,
        lambda curves: {"curves": calibration_study_plots.calibration_curves(curves)},
    ),
    "designs": Study(
        "calibration before matching and stratification", calibration.design_study, change_table, _design_figures
    ),
    "acic": Study(
        "calibration on ACIC 2016; needs --data",
        calibration.acic_study,
        change_table,
        partial(_weighting_figures, by="scores", log=True),
    ),
    "poster": Study("the poster's seven settings", poster.poster_study, metric_table, _metric_figures),
    "poster-full-range": Study(
        "the same over every dose, weighted by its density",
        partial(poster.poster_study, full_range=True),
        metric_table,
        _metric_figures,
    ),
    "poster-balance": Study(
        "balance in the poster's first setting",
        poster.balance_study,
        balance_table,
        lambda runs: {"correlations": dose_study_plots.balance(runs)},
    ),
    "matching": Study("the three methods of match", poster.matching_study, matching_table, _matching_figures),
    "applications": Study(
        "two real data sets with a variance that is not constant",
        applications.application_study,
        applications.application_table,
        _application_figures,
    ),
    "placebo": Study("ordinary designs drawn from the product of all the features", placebo_study, placebo_table),
    "variance": Study("how well the GPS model recovers its parameters", variance_study),
    "constant-variance": Study("how often a constant variance is taken for another", constant_variance_study),
    "accuracy": Study("the error and coverage of the dose-response curve", accuracy_study),
    "binary-coverage": Study("the coverage of intervals for a binary treatment", binary_coverage),
    "effect-accuracy": Study("the error and coverage of the effect, on hard scenarios", effect_accuracy, decimals=4),
    "curve-contrasts": Study("the error and coverage of contrasts between doses", curve_contrasts),
    "policy-accuracy": Study("the error and coverage of trends and policies", policy_accuracy, decimals=4),
    "variance-gain": Study("shifts and curves, with the nonconstant variance and without", variance_gain),
    "wide-data": Study("the error and coverage of the defaults, with many sites or rare flags", wide_data, decimals=4),
    "skewed-costs": Study("the coverage of bands and intervals on log-normal costs", skewed_costs),
    "survival-accuracy": Study("the coverage of risks over time, for arms and doses", survival_accuracy, decimals=4),
    "curve-shape": Study("the size and power of the curve's tests, and the coverage of its slopes", shape_study),
    "matching-coverage": Study("the coverage of intervals after exact and Mahalanobis matching", matching_coverage),
    "survey-coverage": Study("coverage in a stratified, clustered and weighted survey", survey_coverage),
    "hidden-confounder": Study("the coverage of a sensitivity analysis's limits", hidden_confounder),
    "arms-coverage": Study("the coverage of intervals and bands for three arms", arms_coverage),
    "dropout-coverage": Study("the coverage of intervals when outcomes are missing", dropout_coverage),
    "imputation": Study("the coverage of results pooled over imputed data sets", imputation_study),
    "acic-record": Study(
        "the default ATT beside ACIC 2016's entrants; needs --data", acic_record, record_table, decimals=4
    ),
}
