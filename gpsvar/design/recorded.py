"""Balance on covariates with gaps: each is measured among the rows that have it, as cobalt does."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.sample import Sample
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.imbalance import dose_correlations
from gpsvar.numerics.partly_sparse import Block

# From some columns, their rows and the weights after a design, to statistics whose last axis runs over those columns.
type Measure = Callable[[Block, Sample, FloatArray], dict[str, FloatArray]]


def among_recorded(measure: Measure, covariates: Matrix, sample: Sample, weights: FloatArray) -> dict[str, FloatArray]:
    """The statistics of every covariate. They are NaN if the rows that have it leave nothing to compare."""
    statistics = measure(covariates.values, sample, weights)
    for columns, present in covariates.recorded(sample.rows):
        own = {}
        if len(np.unique(sample.treatment[present & (weights > 0)])) >= max(len(sample.levels), 2):
            rows = replace(sample, covariates=covariates.without_columns()).take(present)
            own = measure(covariates.values[:, columns][present], rows, weights[present])
        for name, values in statistics.items():
            values[..., columns] = own.get(name, np.nan)
    return statistics


def recorded_correlations(covariates: Matrix, sample: Sample, weights: FloatArray) -> FloatArray:
    """The two rows of `dose_correlations`."""

    def measure(x: Block, rows: Sample, after: FloatArray) -> dict[str, FloatArray]:
        return {"": dose_correlations(x, rows.treatment, after)}

    return among_recorded(measure, covariates, sample, weights)[""]
