"""Where the default estimator departs from the textbook's. Each choice is made here, once, from the outcome's form.

Written terms and ``"y ~ 1"`` get the textbook's estimators, which can be checked against other software. A searched
outcome model is trusted further, so the weights beside it may be tamed. docs/methods.md has the reasons.

A few safeguards hold for every form, and bind only at extremes: a wild weight is capped, the inverse of the chance of
staying uncensored is bounded, a correction stops short of the ends of a range, and a curve gets half an event.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class EstimatorSettings:
    """The choices that the estimators read."""

    bounds_weights: bool  # by Gruber and others' (2022) rule
    corrects_on_link_scale: bool  # and not by a plain sum
    shrinks_curve_correction: bool  # by the evidence that the outcome model is wrong
    leaves_out_own_dose: bool  # from the expected dose that a trend takes from it
    calibrates_policies_exactly: bool  # even for moved rows that have almost no one like them


TEXTBOOK = EstimatorSettings(
    bounds_weights=False,
    corrects_on_link_scale=False,
    shrinks_curve_correction=False,
    leaves_out_own_dose=False,
    calibrates_policies_exactly=True,
)
DEFAULT = EstimatorSettings(
    bounds_weights=True,
    corrects_on_link_scale=True,
    shrinks_curve_correction=True,
    leaves_out_own_dose=True,
    calibrates_policies_exactly=False,
)
