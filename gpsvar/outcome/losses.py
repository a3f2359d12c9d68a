"""Losses to follow-up in long data, and the weights that make up for them (Robins and Finkelstein 2000).

A person may be lost within a period, whose event is then unknown, or after it. Each kind has one logit, pooled over
the periods. A measurement that is missing at its horizon is lost within that period.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gpsvar.data.notes import Note, Severity, fact
from gpsvar.data.panel import Panel
from gpsvar.data.periods import PeriodOutcome
from gpsvar.data.sample import Sample
from gpsvar.inference.influence import WeightFactor, most_weight
from gpsvar.numerics.arrays import BoolArray, FloatArray
from gpsvar.outcome.missingness import NOTABLE, RARE, MissingnessWeights, model_of_being_seen


@dataclass(frozen=True, eq=False)
class Staying:
    """Who stays past one kind of loss. `weights` are 0 for those who do not, and 1 over its chance for the others."""

    stays: BoolArray  # it is True too for a row that is not at risk of that loss
    factor: WeightFactor
    words: str | None = None  # on the terms of its model, if it has one
    hardly_followed: float = 0  # the share of the rows at risk whose chance of staying is rare

    @property
    def weights(self) -> FloatArray:
        return self.factor.values * self.stays


@dataclass(frozen=True, eq=False)
class Losses:
    within: Staying
    after: Staying

    @classmethod
    def fit(cls, sample: Sample, outcome: PeriodOutcome) -> Self:
        """With "~ 1" and no terms for them, losses are taken to be at random."""
        panel = sample.layout
        if outcome.is_event:
            last = panel.count - 1
            at_risk_within = np.ones(len(sample), dtype=bool)
            at_risk_after = outcome.observed & ~outcome.event & ~outcome.competing & (panel.period < last)
        else:
            # With no horizon, a measurement is wanted in every period in which anyone has it.
            wanted = np.unique(panel.period[outcome.observed]) if outcome.horizon is None else [outcome.horizon]
            at_risk_within = np.isin(panel.period, wanted)
            at_risk_after = panel.period < max(wanted)
        within = _staying(sample, outcome, at_risk_within, ~outcome.observed)
        return cls(within, _staying(sample, outcome, at_risk_after, outcome.lost_after))

    def weights(self, panel: Panel) -> FloatArray:
        """Each row's for having been followed into its period, and through it."""
        return panel.cumprod(self.within.weights) * self.into_period(panel)

    def into_period(self, panel: Panel) -> FloatArray:
        """The part of those that is for the losses after earlier periods."""
        return np.where(panel.period > 0, panel.lag(panel.cumprod(self.after.weights)), 1)

    @property
    def kinds(self) -> dict[str, Staying]:
        return {"within a period": self.within, "after a period": self.after}

    @property
    def notes(self) -> list[str]:
        kinds = self.kinds
        notes: list[str] = [
            fact("Model of losses", f"{when}, a pooled logit {kind.words}.")
            for when, kind in kinds.items()
            if kind.words
        ]
        share = max(kind.hardly_followed for kind in kinds.values())
        if share > NOTABLE:
            words = (
                f"Poor follow-up: in {share:.0%} of the rows at risk, the chance of not being lost is under "
                f"{RARE:.0%}. What would have followed rests on the outcome model."
            )
            notes.append(Note(words, Severity.OVERLAP, share))
        return notes


def _staying(sample: Sample, outcome: PeriodOutcome, at_risk: BoolArray, lost: BoolArray) -> Staying:
    stays = ~(lost & at_risk)
    is_modelled = outcome.covariates is not None or outcome.censoring is not None
    if stays.all() or not stays[at_risk].any() or not is_modelled:
        return Staying(stays, WeightFactor(np.ones(len(sample))))

    panel = sample.layout
    with_period = replace(
        sample,
        covariates=sample.covariates.beside(str(panel.period_name), 1.0 * panel.period),
        clusters=sample.clusters if panel.clustered else None,  # a person's own losses are uncorrelated
    )
    model, words = model_of_being_seen(with_period, stays, outcome.censoring, searched=outcome.searched, rows=at_risk)
    least = 0 if outcome.covariates is None else 1 / most_weight(panel.n_people, bounded=True)
    chances = np.where(at_risk, model.fitted.clip(least + 1e-100), 1)
    factor = WeightFactor(1 / chances)  # beside outcome models it is held fixed, and its own model can go
    if outcome.covariates is None:
        factor = MissingnessWeights(factor.values, model, at_risk)
    return Staying(stays, factor, words, float(np.mean(model.fitted[at_risk] < RARE)))
