"""An outcome model from plain arrays, for a method that fits many and has no design for each."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from gpsvar.data.errors import InputError, counted, listed
from gpsvar.data.formula.matrix import Column, Matrix
from gpsvar.data.outcome import Outcome
from gpsvar.data.sample import Sample
from gpsvar.data.treatment import TWO_ARMS
from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.families import GAUSSIAN, Family
from gpsvar.outcome.model import Constant, OutcomeModel
from gpsvar.outcome.searched import searched_model
from gpsvar.outcome.written import written_model


def fit_regression(
    covariates: Matrix | FloatArray,
    treatment: FloatArray,
    y: FloatArray,
    *,
    weights: FloatArray | None = None,
    family: Family = GAUSSIAN,
    clusters: IntArray | None = None,
    arms: int | None = None,
    searched: bool = True,
    expected: Mapping[str, FloatArray] | None = None,
) -> OutcomeModel:
    """One regression of `y` on the treatment and the covariates, which predicts for any rows.

    Parameters
    ----------
    covariates : Matrix or ndarray
        With no constant column. A `Matrix` knows its factors, so a search can make the large ones random effects.
    treatment : ndarray
        The dose, or the number of the arm.
    y : ndarray
        The outcome or a pseudo-outcome, such as a fraction under the binomial family.
    weights : ndarray, optional
        Sampling weights. A row of weight zero is predicted and not fitted, and its `y` may be NaN.
    family : Family
    clusters : ndarray, optional
        Codes from 0.
    arms : int, optional
        How many there are, numbered from 0. None for a dose.
    searched : bool
        If False the model has a line in each covariate, beside the arms or a natural spline in the dose.
    expected : mapping of str to ndarray, optional
        Predictions of the treatment, which a searched model never shrinks. New rows then need theirs.

    Examples
    --------
    >>> x = np.arange(8.0)[:, None]
    >>> a = np.arange(8) % 2
    >>> model = fit_regression(x, a, 3 * x[:, 0] + a, arms=2, searched=False)
    >>> model.predict_new(np.array([[10.0], [20.0]]), 1).round(6)
    array([31., 61.])
    """
    n = len(y)
    matrix = covariates if isinstance(covariates, Matrix) else _unnamed(covariates)
    treatment = np.asarray(treatment, dtype=float)
    weights = np.ones(n) if weights is None else np.asarray(weights, dtype=float)
    _check(matrix, treatment, y, weights, arms)

    in_fit = weights > 0
    values = np.where(in_fit, y, 0.0)
    if not np.ptp(values[in_fit]):
        return Constant(values[in_fit][0], n)

    # A sample's weights are all positive, so the other rows are those whose outcome was not observed.
    scale = float(weights[in_fit].mean())
    sample = Sample(
        frame=pd.DataFrame(index=pd.RangeIndex(n)),
        rows=np.arange(n),
        name="treatment",
        treatment=treatment,
        covariates=matrix,
        weights=np.where(in_fit, weights / scale, 1),
        weight_scale=scale,
        clusters=clusters,
        roles={},
        notes=(),
        levels=TWO_ARMS if arms == 2 else {arm: arm for arm in range(arms or 0)},
        expected=expected or {},
    )
    outcome = Outcome("y", values, in_fit, np.ones(n), family, matrix, as_written=not searched)
    is_dose = arms is None and np.ptp(treatment[in_fit]) > 0
    if searched:
        return searched_model(sample, outcome, dose=is_dose)
    return written_model(sample, outcome, straight=not is_dose)


def _unnamed(x: FloatArray) -> Matrix:
    """An array as a model matrix, in which each column is a term."""
    columns = tuple(Column(f"x{j}", f"x{j}", ()) for j in range(x.shape[1]))
    return Matrix(np.asfortranarray(x, dtype=float), columns, pd.DataFrame(), np.arange(len(x)))


def _check(covariates: Matrix, treatment: FloatArray, y: FloatArray, weights: FloatArray, arms: int | None) -> None:
    x = covariates.values
    lengths = [len(x), len(treatment), len(y), len(weights)]
    if len(set(lengths)) > 1:
        raise InputError(f"The covariates, treatment, outcome and weights must have one length, not {lengths}.")
    if not ((weights >= 0).all() and weights.any()):
        raise InputError("The weights of a regression must be zero or more, and some must be positive.")
    gaps = ~np.isfinite(x @ np.ones(x.shape[1]) + treatment + weights) | ((weights > 0) & ~np.isfinite(y))
    if gaps.any():
        raise InputError(f"A regression takes finite values, but has others in {counted(gaps.sum())}. Leave those out.")
    if arms is not None and not np.isin(treatment, range(arms)).all():
        others = np.setdiff1d(treatment, range(arms))
        raise InputError(f"{arms} arms are numbered from 0 to {arms - 1}, but the treatment has {listed(others)}.")
