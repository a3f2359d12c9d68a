"""Which outcome model an analysis gets."""

from functools import partial

import numpy as np

from gpsvar.data.outcome import Outcome
from gpsvar.numerics.arrays import BoolArray
from gpsvar.numerics.families import GAUSSIAN
from gpsvar.outcome.learner import learned_along_dose, learned_arm
from gpsvar.outcome.model import Given, OutcomeModel, PerArm
from gpsvar.outcome.searched import searched_model
from gpsvar.outcome.written import written_model
from gpsvar.stages import ArmWeighting, DoseWeighting


def dose_model(design: DoseWeighting, outcome: Outcome, *, straight: bool = False) -> OutcomeModel:
    """Written terms get a spline in the dose, or if `straight` a line. All but that line may jump at a heap."""
    sample, heap = design.sample, design.fit.heap
    if outcome.learner is not None:
        return learned_along_dose(sample, outcome, heap)
    if outcome.as_written:
        return written_model(sample, outcome, straight=straight, heap=heap)
    return searched_model(sample, outcome, dose=True, heap=heap)


def end_of_range(outcome: Outcome, rows: BoolArray) -> float:
    """The end of the family's range at which all these rows' outcomes lie, or NaN."""
    if outcome.family is GAUSSIAN:
        return np.nan
    values = outcome.values[rows]
    return values[0] if values.max() == outcome.family.lowest or values.min() == outcome.family.highest else np.nan


def arm_model(design: ArmWeighting, outcome: Outcome) -> OutcomeModel:
    """One searched model for all the arms, or else one in each."""
    sample = design.sample
    members = [(sample.treatment == arm) & outcome.observed for arm in sorted(sample.levels)]
    ends = [end_of_range(outcome, rows) for rows in members]
    fit = (
        learned_arm if outcome.learner else written_model if outcome.as_written else partial(searched_model, dose=False)
    )
    if not (outcome.learner or outcome.as_written) and np.isnan(ends).all():
        return searched_model(sample, outcome, dose=False)

    def model(arm: int, rows: BoolArray) -> OutcomeModel:
        # For the arm that is the target population itself, the model's two means would cancel.
        whole = arm == design.focal and np.array_equal(rows & (design.weights > 0), design.target > 0)
        if whole or not np.isnan(ends[arm]):
            return Given(np.full(len(rows), outcome.values[rows].mean()))
        return fit(sample, outcome, rows=rows)

    return PerArm(sample, [model(*pair) for pair in enumerate(members)])
