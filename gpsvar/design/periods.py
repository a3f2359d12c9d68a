"""Designs for long data: strategies for arms, and a dose over time."""

from collections.abc import Mapping
from typing import Any

from gpsvar.data.errors import InputError
from gpsvar.data.periods import read_strategies
from gpsvar.data.sample import Sample
from gpsvar.report.summary import Reported
from gpsvar.stages import DoseFit, ScoreFit, StrategyWeighting, TreatmentFit


class PeriodDesign[Fit: TreatmentFit](Reported):
    """Weights for a treatment that changes over time, from the ``weight`` of a model of long data."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit


class Strategies(PeriodDesign[ScoreFit]):
    """Weights for following each of some strategies."""

    def __init__(self, fit: ScoreFit, strategies: Mapping[Any, Any] | None) -> None:
        super().__init__(fit)
        arms_given = read_strategies(fit.sample, strategies)
        self._names = list(arms_given)
        self._weighting = StrategyWeighting.of(fit, list(arms_given.values()))


class DoseOverTime(PeriodDesign[DoseFit]):
    """A dose's model, ready for policies that apply in every period."""


def is_over_time(sample: Sample, strategies: Any, **changed: bool) -> bool:
    """Whether weights are for long data. `changed` says which options of one time point are not at their defaults."""
    if sample.panel is None:
        if strategies is not None:
            raise InputError(
                "strategies= is for a treatment that changes over time. Give the treatment model id= and period=."
            )
        return False
    for option in (option for option in changed if changed[option]):
        raise InputError(
            f"{option}= is for a treatment at one time. Over periods the target is everyone who starts, and the "
            "estimator bounds the product of the weights itself. Leave it out."
        )
    return True
