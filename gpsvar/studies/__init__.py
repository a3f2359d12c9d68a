"""Simulations that can be run again, among them both papers' experiments. They use only the public names.

``python -m gpsvar.studies --help`` lists them.
"""

from gpsvar.report.calibration_study_plots import calibration_curves as plot_calibration_curves
from gpsvar.report.calibration_study_plots import error_plane as plot_error_plane
from gpsvar.report.calibration_study_plots import slope_graph as plot_slope_graph
from gpsvar.report.dose_study_plots import balance as plot_balance
from gpsvar.report.dose_study_plots import metrics as plot_metrics
from gpsvar.studies.applications import application_study, application_table, load_mroz
from gpsvar.studies.calibration import acic_study, curve_study, deformation_study, design_study, learner_study
from gpsvar.studies.calibration_data import simulate_binary
from gpsvar.studies.calibration_tables import change_table, slope_table
from gpsvar.studies.poster import balance_study, matching_study, poster_study
from gpsvar.studies.poster_data import simulate_poster
from gpsvar.studies.poster_tables import balance_table, matching_table, metric_table

__all__ = [
    "acic_study",
    "application_study",
    "application_table",
    "balance_study",
    "balance_table",
    "change_table",
    "curve_study",
    "deformation_study",
    "design_study",
    "learner_study",
    "load_mroz",
    "matching_study",
    "matching_table",
    "metric_table",
    "plot_balance",
    "plot_calibration_curves",
    "plot_error_plane",
    "plot_metrics",
    "plot_slope_graph",
    "poster_study",
    "simulate_binary",
    "simulate_poster",
    "slope_table",
]
