"""Weighting on the generalized propensity score."""

from dataclasses import dataclass
from typing import Any, Literal

from gpsvar.data.errors import check_flag, check_number, check_option
from gpsvar.description.design import DensityRatioWeights
from gpsvar.design.density_ratio import dose_weights
from gpsvar.design.dose_design import DoseDesign
from gpsvar.inference.influence import WeightFactor
from gpsvar.stages import DoseWeighting


@dataclass(eq=False, repr=False, kw_only=True)
class DoseWeights(DoseDesign):
    """Weights for a dose, from a GPS model's ``weight``."""

    density: str
    cap: Literal["auto"] | float | None
    rebalance: bool

    def _build(self) -> DoseWeighting:
        check_option("density", self.density, ("kernel", "normal"))
        check_flag("rebalance", self.rebalance)
        if isinstance(self.cap, str):
            check_option("cap", self.cap, ("auto",))
        elif self.cap is not None:
            check_number("cap, a quantile of the weights,", self.cap, 0.5, 1, closed=True)
        eligible, keep, span, trimmed = self._trim()
        weights, self._capped, notes = dose_weights(
            eligible, density=self.density, cap=self.cap, rebalance=self.rebalance, within=keep
        )
        fit = eligible.take(keep)
        return DoseWeighting(fit.sample, (WeightFactor(weights),), fit.sample.weights, (*notes, *trimmed), fit, span)

    @property
    def _name(self) -> str:
        return "rebalanced GPS weights" if self.rebalance else "GPS weights"

    @property
    def _doubly_robust(self) -> bool:
        return True

    def _describe_method(self, used: DoseWeighting) -> DensityRatioWeights:
        return DensityRatioWeights(self.density, self.cap, self._capped, self.rebalance)

    def _facts(self) -> dict[str, Any]:
        weights = self._weighting.weights
        return {"Density": self.density, "Largest weight / mean": float(weights.max() / weights.mean())}
