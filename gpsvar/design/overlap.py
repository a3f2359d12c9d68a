"""The plot of some scores in each arm."""

from typing import Any

lazy from matplotlib.figure import Figure

from gpsvar.data.labels import GivenLabels, Labels, arm_names, treatment_name
from gpsvar.numerics.arrays import FloatArray
from gpsvar.report.plots.scores import draw_arms_overlap, draw_overlap
from gpsvar.stages import ScoreFit


def plot_overlap(fit: ScoreFit, after: FloatArray | None, labels: GivenLabels, ax: Any) -> Figure:
    """Under the sampling weights, and under any weights `after` a design. Several arms get only the later."""
    sample = fit.sample
    words = Labels(labels, sample.frame, sample.names)
    name, arms = treatment_name(sample, words), arm_names(sample, words, capital=True)
    if not sample.several_arms:
        return draw_overlap(fit.scores, sample.treatment, sample.weights, after, name, ax, arms)
    weights, levels = sample.weights if after is None else after, dict(zip(sample.levels, arms, strict=True))
    return draw_arms_overlap(fit.chances, sample.treatment, weights, name, levels, ax)
