"""The searched model's spline in the dose: a plain one while terms are chosen, then a smoothed one.

The pilot has a few smooth functions of the dose. Its working likelihood for the heights at many knots goes to
`smoothing`, whose answer is a ridge regression, and the model is fitted again with that.
"""

from dataclasses import replace

import numpy as np

from gpsvar.inference.sampling import sampling_of
from gpsvar.numerics.arrays import Computed, FloatArray, blocks
from gpsvar.numerics.doses import lowest_heap
from gpsvar.numerics.families import GAUSSIAN
from gpsvar.numerics.linalg import inverse
from gpsvar.numerics.matrices import sparse_product
from gpsvar.numerics.smoothing import average_priors
from gpsvar.numerics.splines import LinearSpline, choose_knots, hat_functions, log_origin, waves
from gpsvar.outcome.basis import standardized_dose
from gpsvar.outcome.glm import LinearModel

MAX_KNOTS = 128
# A jump is a ramp from one knot to the next. Where one is this likely, the ramp is cut in parts, a few times over.
LIKELY = 0.15
PARTS = 8
CUTS = 3  # test_a_jump_is_drawn_as_a_jump
# Standard deviations, beyond which a residual counts for no more in choosing the smoothness
# (test_one_large_cost_does_not_pass_for_two_jumps).
FAR = 4


def pilot_spline(dose: FloatArray, weights: FloatArray, size: float) -> tuple[LinearSpline, FloatArray | None]:
    """A few smooth functions, on knots close enough to place a corner within the noise of `size` rows.

    If the dose is skewed, the knots come on a log scale too.
    """
    count = min(round(12 * size**0.2), MAX_KNOTS)
    origin = log_origin(dose, weights)
    if origin is None:
        log_knots = None
        knots = choose_knots(dose, weights, count)
    else:  # most rows then lie in a sliver of the range, which is where such curves bend most
        used = weights > 0
        side = np.sign(dose[used][0] - origin)
        log_knots = choose_knots(side * np.log(np.abs(dose[used] - origin)), weights[used], count)
        knots = origin + side * np.exp(side * log_knots)
    functions = min(round(size**0.2), int(size / 10))
    return LinearSpline(knots, waves(knots, functions)), log_knots


def smooth_spline(pilot: LinearModel, log_knots: FloatArray | None) -> LinearModel:
    """Refit with a spline that may change slope at every knot, smoothed as much as the data suggest."""
    spline = pilot.basis.spline
    assert isinstance(spline, LinearSpline)
    if len(spline.knots) < 3:
        return pilot

    k = pilot.basis.sparse_columns.stop  # the columns before the spline's
    of_others = inverse(pilot.information[:k, :k])
    dispersion = _dispersion(pilot)
    # A corner turns by about one row's noise for each standard deviation of the dose.
    corner = dispersion / pilot.precision[pilot.weights > 0].mean()
    scores, by_others = _trimmed_scores(pilot, dispersion)
    others_moved = of_others @ by_others  # or a direction with no information would have a score
    heaped = _heaped_ends(pilot)

    knots = spline.knots
    for cuts_left in range(CUTS, -1, -1):
        # The pilot's working likelihood for the heights at the knots, with the other terms profiled out.
        products, overlap, score = _sums(pilot, knots, scores)
        information = products - overlap @ of_others @ overlap.T
        if np.trace(information) <= 1e-9 * np.trace(products):  # the covariates leave nothing to tell a bend by
            return pilot
        score += information @ spline(knots) @ pilot.coef[k:] - overlap @ others_moved
        logs = None if log_knots is None else np.interp(knots, spline.knots, log_knots)
        smoothing = average_priors(information / dispersion, score / dispersion, knots, corner, logs, heaped)

        has_rows = np.diag(products, 1) > 1e-9 * np.trace(products)  # between one knot and the next
        ramps = np.flatnonzero((smoothing.jump_chances > LIKELY) & has_rows)
        if not ramps.size or not cuts_left:
            break
        knots = np.union1d(knots, np.linspace(knots[ramps], knots[ramps + 1], PARTS + 1))

    # Columns that the data cannot tell from a straight line would be lost to rounding, so take that line out.
    line = np.vander(knots, 2)
    heights = smoothing.heights - line @ inverse(line.T @ products @ line) @ line.T @ products @ smoothing.heights
    basis = replace(pilot.basis, spline=LinearSpline(knots, heights))
    penalty = np.concatenate([pilot.penalty[:k], dispersion * smoothing.ridge])

    # The other terms make up for what they can of an error in the spline.
    directions = np.vstack([of_others @ (-overlap.T @ heights), np.eye(heights.shape[1])])
    allowance = replace(pilot.allowance, smoothing=(directions, smoothing.bias))
    return LinearModel(pilot.training, basis, pilot.coef[:k], penalty, allowance=allowance, notes=pilot.notes)


def _trimmed_scores(pilot: LinearModel, dispersion: float) -> tuple[FloatArray, FloatArray]:
    """Each row's score, cut down if it is far; and what that changes in the scores of the terms before the spline.

    One large cost would else pass for two jumps. A single event is never cut down.
    """
    most = FAR * np.sqrt(dispersion * pilot.precision)
    if pilot.family is not GAUSSIAN:
        most = np.maximum(most, dispersion)
    scores = pilot.weights * pilot.residuals
    trimmed = np.clip(scores, -most, most)

    k = pilot.basis.sparse_columns.stop
    far = np.flatnonzero(trimmed - scores)
    if not far.size:
        return trimmed, np.zeros(k)
    return trimmed, ((trimmed - scores)[far] @ pilot.basis.take(far)[:])[:k]


def _heaped_ends(pilot: LinearModel) -> tuple[bool, bool]:
    """Whether many rows share the spline's first dose, and its last, as when doses are top-coded."""
    dose = standardized_dose(pilot.basis.variables)
    dose = dose[(pilot.weights > 0) & (dose == dose.clip(*pilot.basis.bounds))]
    return lowest_heap(dose) is not None, lowest_heap(-dose) is not None


def _sums(pilot: LinearModel, knots: FloatArray, scores: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """The weighted products of the knots' hat functions with themselves, the other terms and the rows' scores."""
    terms = replace(pilot.basis, spline=None)
    precision = pilot.precision
    dose = standardized_dose(terms.variables).clip(*terms.bounds)

    products = np.zeros((len(knots), len(knots)))
    overlap = np.zeros((len(knots), terms.shape[1]))
    score = np.zeros(len(knots))
    for rows in blocks(len(dose)):
        hats = hat_functions(dose[rows], knots)
        weighted = hats.T * precision[rows]
        products += (weighted @ hats).toarray()
        overlap += sparse_product(weighted, terms[rows])
        score += scores[rows] @ hats
    return products, overlap, score


def _dispersion(pilot: LinearModel) -> float:
    """The dispersion along functions of the dose. Clusters raise it, and would else pass for real bends."""
    sample = pilot.training.sample
    if sample.clusters is None:
        return pilot.dispersion
    along = [1, *range(pilot.basis.sparse_columns.stop, len(pilot.coef))]  # the line, and the spline
    directions = pilot.inverse[:, along]
    sampling = sampling_of(sample)
    scores = sampling.left_out(pilot.basis, pilot.inverse, pilot.precision, pilot.weights * pilot.residuals)
    influence = Computed(len(sample), len(along), lambda rows: pilot.basis[rows] @ directions * scores[rows, None])
    ratio = inverse(directions[along]) @ sampling.covariance(influence)
    return max(float(np.trace(ratio)) / len(along), pilot.dispersion)
