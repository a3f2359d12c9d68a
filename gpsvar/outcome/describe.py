"""What was seen of an outcome in one subgroup, and fitted to it."""

from dataclasses import replace

import numpy as np

from gpsvar.data.follow_up import FollowUp
from gpsvar.data.odd_values import wild_notes
from gpsvar.data.outcome import Outcome
from gpsvar.description.outcome import EndingsDescription, FollowUpDescription, ModelDescription, OutcomeDescription
from gpsvar.inference.influence import most_weight
from gpsvar.outcome.expected_treatment import was_searched
from gpsvar.outcome.losses import Losses
from gpsvar.outcome.missingness import MissingnessWeights
from gpsvar.outcome.model import OutcomeModel
from gpsvar.stages import PeriodAnalysis, Weighting


def describe_outcome(design: Weighting, outcome: Outcome, model: OutcomeModel | None) -> OutcomeDescription:
    fitted = ModelDescription() if model is None else model.describe()
    fitted = replace(fitted, treatment_searched=was_searched(design.sample))
    factors = [factor for factor in design.factors if isinstance(factor, MissingnessWeights)]
    return OutcomeDescription(
        notes=outcome.notes,
        wild_value_notes=wild_notes(design.sample, outcome),
        model_notes=() if model is None else model.notes,
        model=fitted,
        random_terms=_random_terms(outcome, fitted),
        missing_rows=int(np.sum(~outcome.observed)),
        weighted_for_missing=bool(factors),
        bounded_for_missing=sum(int(np.sum(~factor.free & outcome.observed)) for factor in factors),
        follow_up=None if outcome.follow_up is None else _follow_up(design, outcome.follow_up),
    )


def describe_period_outcome(
    analysis: PeriodAnalysis, losses: Losses, hazard: OutcomeModel | None
) -> OutcomeDescription:
    """Of long data. `hazard` is any model that was fitted to all the periods at once."""
    outcome = analysis.period_outcome
    fitted = ModelDescription() if hazard is None else hazard.describe()
    endings = EndingsDescription(
        events=int(outcome.event.sum()),
        competing_events=int(outcome.competing.sum()),
        lost_within=int(np.sum(~losses.within.stays)),
        lost_after=int(np.sum(~losses.after.stays)),
        losses_modelled=bool(losses.within.words or losses.after.words),
    )
    return OutcomeDescription(
        notes=(*outcome.notes, *losses.notes),
        wild_value_notes=wild_notes(analysis.design.sample, analysis.outcome),
        model_notes=() if hazard is None else hazard.notes,
        model=fitted,
        random_terms=_random_terms(analysis.outcome, fitted),
        missing_rows=0,
        weighted_for_missing=False,
        bounded_for_missing=0,
        follow_up=None,
        endings=endings,
    )


def _random_terms(outcome: Outcome, model: ModelDescription) -> dict[str, int]:
    if outcome.covariates is None or not model.random_columns:
        return {}
    random = np.array([name in model.random_columns for name in outcome.covariates.names])
    return {term: len(columns) for term, columns in outcome.covariates.terms.items() if random[columns].any()}


def _follow_up(design: Weighting, follow_up: FollowUp) -> FollowUpDescription:
    competing = ~follow_up.event & ~follow_up.censored
    used = design.weights > 0
    by_arm = [np.bincount(design.arms, used & ending) for ending in (follow_up.event, competing, follow_up.censored)]
    return FollowUpDescription(
        first_censoring=follow_up.time.min(where=follow_up.censored, initial=np.inf),
        competing_events=int(competing.sum()),
        endings=np.array(by_arm, dtype=np.intp)[:, list(design.sample.levels) or [0]],
        weight_bound=most_weight(len(design.sample), bounded=True),
    )
