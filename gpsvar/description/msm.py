"""A marginal structural model, and its weights."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from gpsvar.data.notes import Note, Severity
from gpsvar.description.treatment import TreatmentDescription

# Stabilized weights have a mean near 1 if the models are right and anyone could have had any treatment (Cole and
# Hernán 2008). Both limits are rules of thumb, which test_wild_weights_get_the_gravest_note needs.
MEAN_WITHIN = 0.15
LEAST_EFFECTIVE = 0.1  # as a share of the rows


@dataclass(frozen=True)
class StabilizedWeights:
    """Those of some rows. The mean and the largest are without any sampling weights."""

    mean: float
    largest: float
    effective_size: float
    size_before: float  # under the sampling weights alone

    @property
    def words(self) -> str:
        return f"mean {self.mean:.3g}, largest {self.largest:,.4g}, effective size {self.effective_size:,.0f} rows"

    @property
    def notes(self) -> list[str]:
        share = self.effective_size / self.size_before
        if abs(self.mean - 1) <= MEAN_WITHIN and share >= LEAST_EFFECTIVE:
            return []
        words = (
            f"The stabilized weights are wild: their mean is {self.mean:.3g}, where it should be near 1, and they "
            f"keep {share:.1%} of the effective size. A model under them may be far off, with intervals that are too "
            "short. Check the treatment model, use fewer periods, or estimate a strategy or a policy, which is "
            "doubly robust."
        )
        return [Note(words, Severity.WILD, -share)]


@dataclass(frozen=True)
class StructuralDescription:
    """What was asked of one data set."""

    treatment: TreatmentDescription
    outcome: str
    model: str  # "Cox", "linear", "logistic" or "Poisson"
    terms: tuple[str, ...]
    numerator: tuple[str, ...]  # those of them that stabilize the weights
    losses: Mapping[str, str]  # words on the terms of each model of losses, by when they happen
    censoring: tuple[str, ...] | None  # the terms written for those
    cap: float | None
    small_sample: bool
    by: Hashable | None
    clustered: bool  # on units other than people
    competing: bool
    filled_columns: tuple[Hashable, ...]  # the covariates whose gaps were filled
