"""The treatment's own predictions, which a searched model has as lines that are never shrunk.

A model that is shrunk and searched to predict the outcome leaves out what predicts it weakly, even if that confounds
it strongly. Beside the predictions, the treatment is credited only with what the covariates leave of it (Hahn,
Carvalho, Puelz and He 2018; Hahn, Murray and Carvalho 2020).
"""

from dataclasses import replace

import numpy as np

from gpsvar.data.errors import InputError
from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.outcome import Outcome
from gpsvar.data.sample import Sample
from gpsvar.numerics.arrays import BoolArray, FloatArray, group_totals, over, to_array
from gpsvar.numerics.families import GAUSSIAN, LOGIT
from gpsvar.outcome.basis import Basis
from gpsvar.outcome.glm import LinearModel, Training
from gpsvar.outcome.random_effects import random_columns
lazy from gpsvar.outcome.mars.search import STAGES, search

# Treated whole. Among fewer, one more free line costs more than a search can find
# (test_a_search_among_a_dozen_treated_sites_would_only_add_noise).
FEWEST_CLUSTERS = 50
# Rows in another arm than their covariates say
# (test_a_treatment_that_a_rule_decides_is_refused_unless_terms_are_written).
FEWEST_EXCEPTIONS = 5


def with_expected_treatment(sample: Sample, modelled: dict[str, FloatArray]) -> Sample:
    """The sample, with two means of each of its `indicators`: the treatment model's, and a searched one.

    The first shrinks no covariate, and the second finds the bends and products that the formula lacks.
    """
    expected = {f"fitted({name})": mean for name, mean in modelled.items()}
    covariates, weights, rows = _as_assigned(sample)
    few_clusters = np.count_nonzero(rows) < min(FEWEST_CLUSTERS, len(sample))
    for name, treatment in sample.indicators.items():
        searched = modelled[name] if few_clusters else _searched(sample, treatment, covariates, weights, rows)
        expected[f"searched({name})"] = searched
        if sample.levels:
            _check_chance(name, treatment, searched)
    return replace(sample, expected=expected)


def was_searched(sample: Sample) -> bool:
    """Whether the sample has means from a search. Among few treated clusters they only repeat the treatment model's."""
    expected = sample.expected
    return bool(expected) and not all(
        np.array_equal(expected[f"searched({name})"], expected[f"fitted({name})"]) for name in sample.indicators
    )


def searched_chances(sample: Sample) -> list[FloatArray]:
    """Each arm's, in a sample that has its expected treatment."""
    found = [sample.expected[f"searched({name})"] for name in sample.indicators]
    return found if len(found) > 1 else [1 - found[0], found[0]]


def _searched(
    sample: Sample, treatment: FloatArray, covariates: Matrix, weights: FloatArray, rows: BoolArray
) -> FloatArray:
    """The outcome's own search, with the treatment in its place."""
    n = len(sample)
    family = LOGIT if sample.levels else GAUSSIAN
    flipped = _leans_low(treatment, covariates)
    values = 1 - treatment if flipped else treatment
    outcome = Outcome(sample.name, values, np.ones(n, dtype=bool), np.ones(n), family, covariates)
    training = Training(replace(sample, treatment=np.zeros(n), weights=weights), outcome, rows)
    # What these rows do not show, and the outcome's longer search misses too, is too weak to confound.
    found = search(training.variables(), training.data, stages=STAGES[:1])
    fitted = LinearModel(training, Basis(found.variables, found.terms), found.coef, found.penalty).fitted
    return 1 - fitted if flipped else fitted


def _as_assigned(sample: Sample) -> tuple[Matrix, FloatArray, BoolArray]:
    """The covariates to search, the weights, and the rows to fit.

    If whole clusters are treated, one row stands for each, with its means. A search would else learn each by heart.
    """
    covariates = sample.covariates.as_dense(~random_columns(sample.covariates))
    if sample.clusters is not None:
        _, first, cluster = np.unique(sample.clusters, return_index=True, return_inverse=True)
        if len(first) < len(sample) and np.array_equal(sample.treatment[first][cluster], sample.treatment):
            mass = np.bincount(cluster, sample.weights)
            totals = group_totals(to_array(covariates.values) * sample.weights[:, None], cluster, len(first))
            means = replace(covariates, values=(totals / mass[:, None])[cluster])
            return means, np.ones(len(sample)), np.isin(np.arange(len(sample)), first)
    return covariates, sample.weights, np.ones(len(sample), dtype=bool)


def _leans_low(treatment: FloatArray, covariates: Matrix) -> bool:
    """Whether its long tail, or its smaller arm, is the low one. Of equal arms, the one with more spread decides.

    A search breaks ties by the direction of its outcome, which must not depend on which arm is called the treated.
    """
    deviations = treatment - treatment.mean()
    skew = np.sum(deviations**3)
    if skew:
        return bool(skew < 0)
    x = to_array(covariates.values)
    distances = over((x - x.mean(axis=0)) ** 2, x.var(axis=0)).sum(axis=1)
    return bool(deviations @ distances < 0)


def _check_chance(name: str, arm: FloatArray, chance: FloatArray) -> None:
    """Refuse an arm that the covariates decide, but for a handful of rows."""
    if np.sum((arm - chance) ** 2) < min(FEWEST_EXCEPTIONS, 0.05 * len(arm) * arm.var()):
        raise InputError(
            f"The covariates all but decide {name}, by bends or products that its formula lacks, so no one is like "
            "anyone in another arm. Use rows in which it could have gone either way, or if whole sites got one arm, "
            "pass cluster=. To extrapolate by a model that you trust, write the outcome's terms."
        )
