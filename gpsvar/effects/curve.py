"""The dose-response curve of a design. Its errors hold the design's weights fixed."""

from gpsvar.data.errors import InputError, counted
from gpsvar.data.records import Outcome, Sample
from gpsvar.effects.robust_curve import RobustCurve
from gpsvar.effects.smoothed_curve import Curve, DesignCurve
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.kernels import Smoother, reference_bandwidth

__all__ = ["Curve", "fit_curve"]


def fit_curve(sample: Sample, outcome: Outcome, design_weights: FloatArray, *, bandwidth: float | None) -> Curve:
    """Fit the curve. `design_weights` are GPS weights or match counts, times sampling weights, on any scale.

    With an outcome model, the design's correction is scaled by the evidence that it is needed. A `bandwidth`
    asks for all of it.
    """
    weights = design_weights / design_weights.max() * outcome.person_time * outcome.observed
    _check_data(sample, outcome, weights)
    smoother = Smoother.of(sample.treatment, weights / weights.sum())
    reference = reference_bandwidth(sample.treatment, sample.weights)
    if outcome.covariates is None:
        # The outcome itself bends more than residuals do, and must be smoothed less.
        return DesignCurve(sample, outcome, smoother, bandwidth or 0.5 * reference)
    return RobustCurve(sample, outcome, smoother, bandwidth or 2 * reference, in_full=bandwidth is not None)


def _check_data(sample: Sample, outcome: Outcome, weights: FloatArray) -> None:
    doses, name = sample.treatment[weights > 0], outcome.name
    if not doses.size or doses.min() == doses.max():
        raise InputError(
            f"A curve needs outcomes at two doses or more, but the design has {counted(doses.size)} with a "
            f"value of {name!r}, at {counted(doses.size > 0, 'dose')}. Widen the design, or fill the gaps."
        )
    values, family = outcome.values[outcome.observed], outcome.family.name
    if (family != "gaussian" and not values.any()) or (family == "binomial" and values.min() == 1):
        raise InputError(
            f"The outcome {name!r} is {values[0]:g} in all {counted(len(values))}, so its curve has no "
            "interval. Use rows among which it varies."
        )
