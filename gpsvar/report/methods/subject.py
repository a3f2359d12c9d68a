"""One data set's result, as the sentences read it."""

from collections.abc import Callable, Iterator
from typing import Any

from gpsvar.data.outcome import Outcome
from gpsvar.data.sample import Sample
from gpsvar.description.treatment import Origin


def is_a(thing: object, name: str) -> bool:
    """`isinstance`, for the classes of the stages, which import this package."""
    return any(kind.__name__ == name for kind in type(thing).__mro__)


def doubly_robust(design: Any) -> bool:
    """Whether, with this design's weights beside an outcome model, one right model of the two is enough.

    Matches and strata leave a bias that only the outcome model removes. The scores define the ATO's population, so
    they must be right.
    """
    return is_a(design, "DoseWeights") or (is_a(design, "ScoreWeights") and design.estimand != "ATO")


class Subject:
    """`design` is the one that the user made, and `designs` those behind the estimates: one for each subgroup."""

    def __init__(self, result: Any, *, pooled: bool) -> None:
        self.result, self.pooled, self.parts = result, pooled, result._parts
        request = self.parts[0].request
        self.design, self.designs = request.whole, [part.request.design for part in self.parts]
        self.outcome: Outcome = request.outcome
        self.sample: Sample = self.design._fit.sample
        self.origin: Origin = self.design._fit.origin
        self.has_arms, self.adjusted = bool(self.sample.levels), self.outcome.covariates is not None
        self.small_sample: bool = self.parts[0].outcome.small_sample
        self.models = [model for model in result._groups.values.values() if model is not None]

    def asks(self, kind: str) -> bool:
        return is_a(self.result, kind)

    def uses(self, kind: str) -> bool:
        return is_a(self.design, kind)

    @property
    def weighs(self) -> bool:
        """Whether the design's weights enter the estimate. A trend and a policy take only its population."""
        return self.has_arms or self.asks("DoseResponse")

    def total(self, count: Callable[[Any], Any]) -> int:
        """Of something in each subgroup's design."""
        return int(sum(map(count, self.designs)))

    def factors(self, kind: str) -> list[Any]:
        """The estimator's weight factors of one class."""
        return [factor for part in self.parts for factor in part.design.factors if is_a(factor, kind)]

    def layers(self, kind: str) -> list[Any]:
        """The outcome models of one class, at any depth."""
        return [layer for model in self.models for layer in _layers(model) if is_a(layer, kind)]


def _layers(model: Any) -> Iterator[Any]:
    yield model
    inner = [getattr(model, name) for name in ("model", "rate") if hasattr(model, name)]
    for each in [*inner, *getattr(model, "models", ())]:
        yield from _layers(each)
