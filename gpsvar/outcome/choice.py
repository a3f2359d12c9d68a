"""Which outcome model an analysis gets.

| The caller gave | Arms                                                 | A dose                          |
|-----------------|------------------------------------------------------|---------------------------------|
| "y"             | one searched model for all                           | searched, with a spline         |
| "y ~ terms"     | those terms, in each arm                             | those terms, with a spline      |
| a learner       | a searched model in each arm, with it as the offset  | searched, with it as the offset |
"""

import numpy as np

from gpsvar.data.outcome import Outcome
from gpsvar.data.sample import Sample
from gpsvar.numerics.arrays import BoolArray, FloatArray
from gpsvar.numerics.families import GAUSSIAN, Family
from gpsvar.outcome.learner import ArmOffset, DoseOffset
from gpsvar.outcome.model import Constant, OutcomeModel, PerArm
from gpsvar.outcome.searched import searched_model
from gpsvar.outcome.written import written_model
from gpsvar.stages import ArmWeighting, DoseWeighting


def dose_model(design: DoseWeighting, outcome: Outcome, *, straight: bool = False) -> OutcomeModel:
    """Written terms get a spline in the dose, or if `straight` a line. All but that line may jump at a heap."""
    sample = design.sample
    heap = design.fit.heap
    if not outcome.searched:
        return written_model(sample, outcome, straight=straight, heap=heap)
    offset = None if outcome.learner is None else DoseOffset(sample, outcome, heap)
    return searched_model(sample, outcome, dose=True, offset=offset, heap=heap)


def arm_model(design: ArmWeighting, outcome: Outcome) -> OutcomeModel:
    """One searched model for all the arms, or else a model in each.

    An arm with no events, or nothing else, has no finite coefficient in a shared model. So each then has its own.
    """
    sample = design.sample
    members = [(sample.treatment == arm) & outcome.observed for arm in sorted(sample.levels)]
    at_end = [not np.isnan(end_of_range(outcome.family, outcome.values[rows])) for rows in members]
    if outcome.searched and outcome.learner is None and not any(at_end):
        return searched_model(sample, outcome, dose=False)

    models: list[OutcomeModel] = []
    for arm, rows in enumerate(members):
        # For the arm that is the target population itself, the model's two means would cancel.
        is_target = arm == design.focal and np.array_equal(rows & (design.weights > 0), design.target > 0)
        if is_target or at_end[arm]:
            models.append(Constant(outcome.values[rows].mean(), len(rows)))
        else:
            models.append(_one_arm(sample, outcome, rows))
    return PerArm(sample, models)


def _one_arm(sample: Sample, outcome: Outcome, rows: BoolArray) -> OutcomeModel:
    if not outcome.searched:
        return written_model(sample, outcome, rows=rows)
    offset = None if outcome.learner is None else ArmOffset(sample, outcome, rows)
    return searched_model(sample, outcome, dose=False, rows=rows, offset=offset)


def end_of_range(family: Family, values: FloatArray) -> float:
    """The end of the family's range at which all these outcomes lie, or NaN."""
    if family is GAUSSIAN:
        return np.nan
    return values[0] if values.max() == family.lowest or values.min() == family.highest else np.nan
