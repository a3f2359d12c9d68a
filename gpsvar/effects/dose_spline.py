"""The outcome model's spline in the dose: a plain one while terms are chosen, then a smoothed one."""

from dataclasses import replace

import numpy as np

from gpsvar.effects.basis import Spline
from gpsvar.effects.fitted_model import OutcomeModel
from gpsvar.numerics.arrays import FloatArray, blocks
from gpsvar.numerics.linalg import inverse
from gpsvar.numerics.smoothing import average_priors
from gpsvar.numerics.splines import Located, choose_knots, log_origin, waves

MAX_KNOTS = 128


def pilot_spline(dose: FloatArray, weights: FloatArray, size: float) -> Spline:
    """A few smooth functions, on knots close enough to place a corner within the noise of `size` rows."""
    count, logs, used = min(round(12 * size**0.2), MAX_KNOTS), None, weights > 0
    if (origin := log_origin(dose, weights)) is None:
        knots = choose_knots(dose, weights, count)
    else:  # most rows then lie in a sliver of the range, which is where such curves bend most
        side = np.sign(dose[used][0] - origin)
        logs = choose_knots(side * np.log(np.abs(dose[used] - origin)), weights[used], count)
        knots = origin + side * np.exp(side * logs)
    return Spline(Located.of(dose, knots), waves(knots, min(round(size**0.2), int(size / 10))), logs)


def smooth_spline(pilot: OutcomeModel) -> OutcomeModel:
    """Refit with a spline that may change slope at every knot, smoothed as much as the data suggest."""
    basis, k = pilot.basis, len(pilot.basis.terms)
    assert basis.spline is not None
    located = basis.spline.located
    if len(located.knots) < 3:
        return pilot

    # The pilot's working likelihood for the heights at the knots, with the other terms profiled out.
    terms, count = basis.only(basis.terms), len(located.knots)
    products, overlap = np.zeros((count, count)), np.zeros((count, k))
    for rows in blocks(len(pilot.eta)):
        hats = located.basis(rows)
        weighted = hats.T * pilot.precision[rows]
        products += (weighted @ hats).toarray()
        overlap += weighted @ terms[rows]
    profile = inverse(pilot.information[:k, :k])
    information = products - overlap @ profile @ overlap.T
    if np.trace(information) <= 1e-9 * np.trace(products):  # the covariates leave nothing to tell a bend by
        return pilot
    score = located.basis().T @ (pilot.weights * pilot.residuals)
    score += information @ basis.spline.heights @ pilot.coef[k:]

    dispersion = _dispersion(pilot)
    # A corner turns by about one row's noise for each standard deviation of the dose.
    corner = dispersion / pilot.precision[pilot.weights > 0].mean()
    smoothing = average_priors(information / dispersion, score / dispersion, located.knots, corner, basis.spline.logs)
    # Columns that the data cannot tell from a straight line would be lost to rounding, so take that line out.
    line = np.vander(located.knots, 2)
    heights = smoothing.heights - line @ inverse(line.T @ products @ line) @ line.T @ products @ smoothing.heights
    smoothed = replace(basis, spline=Spline(located, heights))
    model = pilot.problem.fit(smoothed, pilot.coef[:k], dispersion * smoothing.ridge)
    # The other terms make up for what they can of an error in the spline.
    response = np.vstack([-profile @ overlap.T @ heights, np.eye(heights.shape[1])])
    return replace(model, bias=response @ smoothing.bias @ response.T)


def _dispersion(pilot: OutcomeModel) -> float:
    """The dispersion along functions of the dose. Clusters raise it, and would else pass for real bends."""
    if pilot.problem.clusters is None:
        return pilot.dispersion
    along = [j for j, term in enumerate(pilot.basis.terms) if term.power and not term.factors]
    along += range(len(pilot.basis.terms), len(pilot.coef))
    directions = pilot.inverse_information[:, along]
    ratio = inverse(directions[along]) @ pilot.score_covariance(pilot.basis, directions)
    return max(float(np.trace(ratio)) / len(along), pilot.dispersion)
