"""How strong a measured covariate is, in the units of a hidden confounder's shares."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpsvar.data.errors import InputError, listed, suggestion
from gpsvar.estimators.sensitivity import Moments
from gpsvar.numerics.arrays import FloatArray, over
from gpsvar.outcome.expected_treatment import with_expected_treatment
from gpsvar.stages import Analysis


def read_benchmark(benchmark: Any, parts: Sequence[Analysis]) -> frozenset[Hashable]:
    """The columns of the data that it names."""
    names = list(benchmark) if isinstance(benchmark, list | tuple) else [benchmark]
    matrices = [m for part in parts for m in (part.design.sample.covariates, part.outcome.covariates) if m is not None]
    known = sorted({name for matrix in matrices for column in matrix.columns for name in column.made_of}, key=str)
    for name in names or [None]:
        if name not in known:
            raise InputError(
                f"benchmark must name columns among the covariates, unlike {name!r}. {suggestion(name, known)}"
            )
    if parts[0].design.fit.without is None:
        raise InputError(
            f"A benchmark refits the treatment model without {listed(names)}, and these scores were made elsewhere. "
            "Pass outcome_share= and treatment_share= instead."
        )
    return frozenset(names)


def without(parts: Sequence[Analysis], names: frozenset[Hashable]) -> list[Analysis]:
    """The parts as they would be had those columns not been measured. The target population stays as it is."""
    fit, shorter = parts[0].design.fit.without(names), []
    for part in parts:
        design, outcome = part.design, part.outcome
        sample, covariates = design.sample.without(names), outcome.covariates and outcome.covariates.without(names)
        learner = outcome.learner if covariates and covariates.columns else None
        own = replace(design, sample=sample, fit=replace(fit.take(fit.sample.among(sample)), sample=sample))
        if outcome.searched:  # the treatment's predictions would else stand in for the columns
            own = replace(own, sample=with_expected_treatment(sample, own.expected_treatment))
        shorter.append(replace(part, design=own, outcome=replace(outcome, covariates=covariates, learner=learner)))
    return shorter


def shares_of(full: Moments, short: Moments) -> FloatArray:
    """For each contrast, a row with the gains in the outcome's and the treatment's variance."""
    outcome, treatment = (
        over(short.outcome.values, full.outcome.values),
        over(full.steady, short.steady),
    )
    return (np.column_stack(np.broadcast_arrays(outcome, treatment)) - 1).clip(0)
