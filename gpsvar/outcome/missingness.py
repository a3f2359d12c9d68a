"""Weights for missing outcomes: 1 over the chance that a row's outcome is seen (Robins, Rotnitzky and Zhao 1994)."""

from dataclasses import dataclass, replace

import numpy as np

from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.notes import Note, Severity, fact
from gpsvar.data.outcome import Outcome
from gpsvar.data.sample import Sample
from gpsvar.inference.influence import OnRows, WeightDerivatives, WeightFactor, most_weight
from gpsvar.numerics.arrays import BoolArray, Computed
from gpsvar.numerics.families import LOGIT
from gpsvar.numerics.parallel import one_thread
from gpsvar.outcome.glm import LinearModel, Training
from gpsvar.outcome.searched import search_terms
from gpsvar.outcome.written import Ridged, written_basis, written_model
from gpsvar.stages import Weighting

# Follow-up is poor where more than a NOTABLE share of the target has under a RARE chance of being followed, so that
# their outcomes are mostly extrapolated (test_rows_that_are_never_followed_are_noted).
RARE = 0.05
NOTABLE = 0.01


def hardly_followed(share: float, how_far: str) -> str:
    """The sentence for a share of the target that has a RARE chance of being followed."""
    return f"{share:.0%} of the target population has under a {RARE:.0%} chance of {how_far}."


@dataclass(frozen=True, eq=False)
class MissingnessWeights(WeightFactor):
    """The inverse of a logit model's chances, of which those that are not `free` were bounded."""

    model: LinearModel
    free: BoolArray

    def backward(self, slopes: WeightDerivatives) -> tuple[WeightDerivatives, list[OnRows]]:
        n, m = slopes.by_weight.shape
        sample = self.model.training.sample
        slope = -self.values * self.free  # of the log of a row's weight, in its chance
        by_chance = Computed(n, m, lambda rows: slopes.by_weight[rows] * slope[rows, None])
        (fit,) = self.model.backward(lambda rows: sample.treatment[rows, None], None, by_chance)
        influence = Computed(n, m, lambda rows: fit.loadings[rows] * fit.residuals[rows, None])
        return slopes, [OnRows(sample.rows, influence)]


@one_thread
def weigh_missing[Kind: Weighting](design: Kind, outcome: Outcome) -> tuple[Kind, Outcome]:
    """The design with one more factor, and the outcome with notes on it. The design alone gets none unasked."""
    is_modelled = outcome.covariates is not None or outcome.censoring is not None
    if outcome.observed.all() or not outcome.observed.any() or not is_modelled:
        return design, outcome

    sample = design.sample
    model, words = model_of_being_seen(sample, outcome.observed, outcome.censoring, searched=outcome.searched)
    most = most_weight(len(sample), bounded=outcome.settings.bounds_weights)
    chances = model.fitted.clip(1 / most)
    notes = [
        fact(
            "Missing outcomes",
            "rows with an outcome are weighted by the inverse of their chance of having one, "
            f"from a logit model {words}.",
        )
    ]
    if (share := np.average(model.fitted < RARE, weights=design.target)) > NOTABLE:
        notes.append(
            Note(
                f"Poor follow-up: {hardly_followed(share, 'having an outcome')} Theirs rests on the outcome model.",
                Severity.OVERLAP,
                share,
            )
        )
    factor = MissingnessWeights(1 / chances, model, model.fitted >= chances)
    return replace(design, factors=(*design.factors, factor)), replace(outcome, notes=(*outcome.notes, *notes))


def model_of_being_seen(
    sample: Sample, seen: BoolArray, written: Matrix | None, *, searched: bool, rows: BoolArray | bool = True
) -> tuple[LinearModel, str]:
    """A logit on some rows, of any `written` terms or else of the sample's covariates; and some words on its terms."""
    everyone = np.ones(len(sample))
    outcome = Outcome(
        "seen", 1.0 * seen, everyone > 0, everyone, LOGIT, written or sample.covariates, small_sample=False
    )
    if written is not None:
        return written_model(
            sample, outcome, rows=rows, straight=True
        ), f"of {' + '.join([sample.name, *written.terms])}"
    training = Training(sample, outcome, rows)
    if searched:
        return search_terms(training, dose=False), "whose terms are searched for"
    words = f"of the covariates and their products with {sample.name}"
    return Ridged(training, written_basis(training, products=True)), words
