"""Simulations that can be run again, among them both papers' experiments. They use only the public names.

``python -m gpsvar.studies --help`` lists them.
"""

from gpsvar.studies.calibration import (
    acic_study,
    change_table,
    curve_study,
    deformation_study,
    design_study,
    learner_study,
    plot_calibration_curves,
    plot_error_plane,
    plot_slope_graph,
    simulate_binary,
    slope_table,
)
from gpsvar.studies.poster import (
    application_study,
    application_table,
    balance_study,
    balance_table,
    load_mroz,
    matching_study,
    matching_table,
    metric_table,
    plot_balance,
    plot_metrics,
    poster_study,
    simulate_poster,
)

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
