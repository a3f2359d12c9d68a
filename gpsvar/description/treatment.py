"""How the treatment was modelled."""

from dataclasses import dataclass
from typing import Self

from gpsvar.data.learner import Learner
from gpsvar.numerics.folds import innermost


@dataclass(frozen=True)
class Origin:
    """How a treatment was modelled, for a Methods paragraph. No estimate depends on it."""

    model: str = "given"  # or "logit", "probit", "multinomial", "linear" or "learner"
    learner: str = ""
    folds: int = 0
    unfilled: bool = False  # whether the learner was given the gaps as they were
    calibrations: tuple[str, ...] = ()  # their methods, first to last
    mean_terms: tuple[str, ...] = ()  # of a dose, as are the rest
    variance: str = ""  # "auto", or the class of the function
    variance_terms: tuple[str, ...] = ()
    floored: bool = False
    method: str = "iwls"

    @classmethod
    def of(cls, learner: Learner) -> Self:
        """A pipeline or a search is known by the estimator within it."""
        return cls("learner", type(innermost(learner.estimator)[0]).__name__, learner.folds)
