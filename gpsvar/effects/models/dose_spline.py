"""The searched model's spline in the dose: a plain one while terms are chosen, then a smoothed one."""

from dataclasses import replace

import numpy as np

from gpsvar.effects.models.basis import standardized_dose
from gpsvar.effects.models.linear import LinearModel
from gpsvar.inference.sampling import sampling_of
from gpsvar.numerics.arrays import Computed, FloatArray, blocks
from gpsvar.numerics.linalg import inverse
from gpsvar.numerics.matrices import sparse_product
from gpsvar.numerics.smoothing import average_priors
from gpsvar.numerics.splines import LinearSpline, choose_knots, hat_functions, log_origin, waves

MAX_KNOTS = 128


def pilot_spline(dose: FloatArray, weights: FloatArray, size: float) -> tuple[LinearSpline, FloatArray | None]:
    """A few smooth functions, on knots close enough to place a corner within the noise of `size` rows.

    If the dose is skewed, the knots come on a log scale too.
    """
    count, logs, used = min(round(12 * size**0.2), MAX_KNOTS), None, weights > 0
    if (origin := log_origin(dose, weights)) is None:
        knots = choose_knots(dose, weights, count)
    else:  # most rows then lie in a sliver of the range, which is where such curves bend most
        side = np.sign(dose[used][0] - origin)
        logs = choose_knots(side * np.log(np.abs(dose[used] - origin)), weights[used], count)
        knots = origin + side * np.exp(side * logs)
    return LinearSpline(knots, waves(knots, min(round(size**0.2), int(size / 10)))), logs


def smooth_spline(pilot: LinearModel, logs: FloatArray | None) -> LinearModel:
    """Refit with a spline that may change slope at every knot, smoothed as much as the data suggest."""
    basis, k, spline = pilot.basis, pilot.basis.sparse_columns.stop, pilot.basis.spline
    assert isinstance(spline, LinearSpline)
    knots, dose, precision = spline.knots, standardized_dose(basis.variables).clip(*basis.bounds), pilot.precision
    if len(knots) < 3:
        return pilot

    # The pilot's working likelihood for the heights at the knots, with the other terms profiled out.
    terms, score = replace(basis, spline=None), np.zeros(len(knots))
    products, overlap = np.zeros((len(knots), len(knots))), np.zeros((len(knots), k))
    for rows in blocks(len(dose)):
        hats = hat_functions(dose[rows], knots)
        weighted = hats.T * precision[rows]
        products += (weighted @ hats).toarray()
        overlap += sparse_product(weighted, terms[rows])
        score += (pilot.weights[rows] * pilot.residuals[rows]) @ hats
    profile = inverse(pilot.information[:k, :k])
    information = products - overlap @ profile @ overlap.T
    if np.trace(information) <= 1e-9 * np.trace(products):  # the covariates leave nothing to tell a bend by
        return pilot
    score += information @ spline.heights @ pilot.coef[k:]

    dispersion = _dispersion(pilot)
    # A corner turns by about one row's noise for each standard deviation of the dose.
    corner = dispersion / precision[pilot.weights > 0].mean()
    smoothing = average_priors(information / dispersion, score / dispersion, knots, corner, logs)
    # Columns that the data cannot tell from a straight line would be lost to rounding, so take that line out.
    line = np.vander(knots, 2)
    heights = smoothing.heights - line @ inverse(line.T @ products @ line) @ line.T @ products @ smoothing.heights
    penalty = np.concatenate([pilot.penalty[:k], dispersion * smoothing.ridge])
    model = LinearModel(pilot.training, replace(basis, spline=LinearSpline(knots, heights)), pilot.coef[:k], penalty)
    # The other terms make up for what they can of an error in the spline.
    response = np.vstack([profile @ (-overlap.T @ heights), np.eye(heights.shape[1])])
    model.bias = response, smoothing.bias
    return model


def _dispersion(pilot: LinearModel) -> float:
    """The dispersion along functions of the dose. Clusters raise it, and would else pass for real bends."""
    sample = pilot.training.sample
    if sample.clusters is None:
        return pilot.dispersion
    along = [1, *range(pilot.basis.sparse_columns.stop, len(pilot.coef))]  # the line, and the spline
    directions, sampling = pilot.inverse[:, along], sampling_of(sample)
    scores = sampling.left_out(pilot.basis, pilot.inverse, pilot.precision, pilot.weights * pilot.residuals)
    influence = Computed(len(sample), len(along), lambda rows: pilot.basis[rows] @ directions * scores[rows, None])
    ratio = inverse(directions[along]) @ sampling.covariance(influence)
    return max(float(np.trace(ratio)) / len(along), pilot.dispersion)
