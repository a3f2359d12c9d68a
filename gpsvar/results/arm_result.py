"""What the effect and the survival curves of arms have in common."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpsvar.data.notes import Note, Severity
from gpsvar.data.outcome import Outcome
from gpsvar.data.sample import Sample
from gpsvar.estimators.arms import ArmMeans
from gpsvar.inference.arm_contrasts import ArmEstimates
from gpsvar.inference.linearized import Linearized, side_by_side
from gpsvar.inference.sampling import sampling_of
from gpsvar.numerics.arrays import FloatArray, stored
from gpsvar.numerics.families import GAUSSIAN, LOGIT
from gpsvar.results.comparisons import Comparisons
from gpsvar.results.poolable import Poolable
from gpsvar.stages import Analysis, ArmWeighting

SMALL_ARM = 100  # an effective size below which the plain sandwich runs short
UNTRUSTED = Note(
    "This interval cannot be trusted: noise in learned or imported scores biases an estimate that has no outcome "
    'model, calibrated or not. To add one, leave out "~ 1".',
    Severity.UNTRUSTED,
)


class ArmResult(Poolable[ArmWeighting]):
    """Estimates for each arm, and their contrasts."""

    _compared: Comparisons

    def _settings(self) -> dict[str, Any]:
        part, compared = self._parts[0], self._compared
        sample, focal = part.design.sample, part.design.focal
        return super()._settings() | {
            "arms": compared.names,
            "treated arm": None if compared.several else _treated(sample),
            "reference": compared.names[compared.reference],
            "estimand": part.request.whole.estimand,
            "focal arm": None if focal is None else sample.levels[focal],
        }

    def _estimates(self, arms: Sequence[ArmMeans]) -> ArmEstimates:
        """Those of several subgroups share the treatment model, so every row can move every one of them."""
        outcome, means = self._outcome, side_by_side([each.means for each in arms])
        if outcome.covariates is not None or self._parts[0].design.sample.clusters is not None:
            return self._with_errors(arms, means, outcome)
        # The design alone, on independent rows, reports the plain errors that users can check against WeightIt's.
        plain = self._with_errors(arms, means, replace(outcome, small_sample=False))
        if not outcome.small_sample:
            return plain
        if self._family is LOGIT and np.isin(outcome.values[outcome.observed], (0, 1)).all():
            # The variance of a yes or no follows from its risk, so the limits need no t.
            scored = self._with_errors(arms, means, outcome)
            normal = replace(scored.means, concentration=plain.means.concentration)
            return replace(scored, means=normal, plain=plain)
        # The rows that weigh most have the most extreme covariates, and so often the largest residuals too.
        means = replace(means.enlarged(), uneven=self._family is GAUSSIAN)
        return replace(self._with_errors(arms, means, outcome), plain=plain)

    def _with_errors(self, arms: Sequence[ArmMeans], linearized: Linearized, outcome: Outcome) -> ArmEstimates:
        everyone = self._parts[0].design.fitted_sample
        sampling = sampling_of(everyone)
        means = linearized.estimates(sampling, outcome)
        if everyone.survey_strata is not None:  # a domain has the degrees of freedom of its own clusters and strata
            own = [sampling.take(np.flatnonzero(stored(each.means.loadings).any(axis=1))).df for each in arms]
            scale = np.sqrt(sampling.df / np.repeat(own, len(arms[0].means.values)))
            means = replace(means, concentration=means.concentration * np.outer(scale, scale))
        at_end, exposures = np.vstack([each.at_end for each in arms]), np.vstack([each.exposures for each in arms])
        # Follow-up that ends at an event makes counts seem less variable than they are.
        event_size = max(outcome.event_size, float(outcome.is_rate))
        return ArmEstimates(means, self._family, at_end, exposures, outcome.small_sample).allowing_for_ends(event_size)

    @property
    def _pair_names(self) -> list[str]:
        compared = self._compared
        return [f"{self._treatment} {compared.versus(pair)}" if compared.several else "" for pair in compared.pairs]

    def _arm_overview(
        self, notes: Sequence[Sequence[str]], sizes: Sequence[FloatArray]
    ) -> tuple[dict[str, Any], list[str]]:
        """The facts and notes of a summary, given each subgroup's own notes and effective sizes."""
        narrow = "" if self._outcome.small_sample else ", so these plain intervals may be too narrow"
        small = [
            [
                Note(
                    f"The effective sample size of the {name} arm is small, {size:.0f}{narrow}.", Severity.SMALL, -size
                )
                for name, size in zip(self._compared.names, own, strict=True)
                if size < SMALL_ARM
            ]
            for own in sizes
        ]
        facts, merged = self._overview([[*first, *second] for first, second in zip(small, notes, strict=True)])
        facts["Effective sizes"] = self._compared.counted(np.sum(sizes, axis=0))
        facts["Largest weight"] = f"{max(map(_weight_spread, self._parts)):,.1f} times the mean of its arm"
        if self._outcome.covariates is None and self._parts[0].design.fit.learned:
            merged.insert(0, UNTRUSTED)
        return facts, merged


def _weight_spread(part: Analysis[ArmWeighting]) -> float:
    """Among the rows that have a weight and an outcome."""
    weights, arms = part.design.weights * part.outcome.observed, part.design.arms
    return float(np.max(weights / (np.bincount(arms, weights) / np.bincount(arms, weights > 0))[arms]))


def _treated(sample: Sample) -> Any:
    """The value that marks the treated, if the treatment is a column."""
    if sample.name not in sample.frame:
        return None
    return sample.frame[sample.name].iloc[[sample.rows[sample.treatment.argmax()]]].tolist()[0]
