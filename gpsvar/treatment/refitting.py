"""How a treatment model is fitted again without some of its covariates, to measure their strength."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from gpsvar.data.errors import quietly
from gpsvar.data.intake import Intake
from gpsvar.stages import TreatmentFit


@dataclass(frozen=True, eq=False)
class Refit:
    """A model's data, and the steps from them to its fit. It is what `TreatmentFit.without` holds."""

    intake: Intake
    steps: tuple[Callable[[Any], Any], ...]

    def __call__(self, names: frozenset[Hashable]) -> TreatmentFit:
        sample, mean, variance = self.intake.sample, self.intake.mean, self.intake.variance
        made: Any = Intake(sample.without(names), mean.without(names), variance and variance.without(names))
        with quietly():  # they were given for the whole model
            for step in self.steps:
                made = step(made)
        return made


def then(refit: Any, step: Callable[[Any], Any]) -> Refit | None:
    """With a further step, such as a calibration."""
    return None if refit is None else Refit(refit.intake, (*refit.steps, step))
