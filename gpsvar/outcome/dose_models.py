"""The outcome model of a dose."""

from gpsvar.data.outcome import Outcome
from gpsvar.outcome.contract import OutcomeModel
from gpsvar.outcome.learned import learned_along_dose
from gpsvar.outcome.searched import searched_model
from gpsvar.outcome.written import written_model
from gpsvar.stages import DoseWeighting


def dose_model(design: DoseWeighting, outcome: Outcome, *, straight: bool = False) -> OutcomeModel:
    """Written terms get a spline in the dose, or if `straight` a line. All but that line may jump at a heap."""
    sample, heap = design.sample, design.fit.heap
    if outcome.learner is not None:
        return learned_along_dose(sample, outcome, heap)
    if outcome.as_written:
        return written_model(sample, outcome, straight=straight, heap=heap)
    return searched_model(sample, outcome, dose=True, heap=heap)
