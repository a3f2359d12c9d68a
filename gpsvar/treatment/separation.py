"""Separation: rows whose covariates occur in one arm alone, so that nobody in the other arm is like them.

A regression then has no finite maximum, and whether that matters depends on the estimand.
"""

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import numpy as np

from gpsvar.data.errors import InputError, counted, listed, warn
from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.notes import Note, Severity
from gpsvar.data.sample import Sample
from gpsvar.numerics.arrays import BoolArray, FloatArray, take_rows
from gpsvar.numerics.linalg import gram, inverse, product
from gpsvar.numerics.matrices import rows_beyond
from gpsvar.numerics.moments import two_valued


class Isolation(NamedTuple):
    """The separated rows, and the columns to blame."""

    rows: BoolArray
    terms: tuple[str, ...]


def isolated_by_level(sample: Sample) -> Isolation:
    """Rows at a level of a factor, or at a value of a two-valued covariate, that one arm never has."""
    if sample.several_arms:
        return in_any_arm(isolated_by_level(sample.one_against_rest(arm)) for arm in sample.levels)

    flags = sample.covariates.select(two_valued(sample.covariates.values))
    x = flags.values
    controls = take_rows(x, sample.treatment == 0)
    treated = take_rows(x, sample.treatment == 1)
    shared_low = np.maximum(controls.min(axis=0), treated.min(axis=0))
    shared_high = np.minimum(controls.max(axis=0), treated.max(axis=0))

    an_arm_lacks_low = shared_low > x.min(axis=0)
    an_arm_lacks_high = shared_high < x.max(axis=0)
    terms = []
    for j, column in enumerate(flags.columns):
        if an_arm_lacks_high[j]:
            terms.append(column.name)
        if an_arm_lacks_low[j]:
            terms.append(column.complement or column.name)
    return Isolation(rows_beyond(x, shared_low, shared_high), tuple(dict.fromkeys(terms)))


def isolated_by_fit(matrix: Matrix, sample: Sample, scores: FloatArray, coef: FloatArray) -> Isolation:
    """Rows that a GLM predicts perfectly, through a direction in which the other rows do not vary.

    A score near 0 or 1 is not enough: poor overlap gives those too, with finite coefficients.
    """
    x = matrix.standardized
    extreme = np.abs(sample.treatment - scores) < 1e-6
    if not extreme.any():
        return Isolation(extreme, ())

    # What the other rows cannot tell of some coefficients is a direction in which they do not vary.
    products = gram(x, 1.0 - extreme)
    arbitrary = np.cos(np.arange(len(coef)) ** 2)
    probes = np.column_stack([coef, arbitrary])
    free = probes - inverse(products) @ (products @ probes)
    isolated = extreme & (np.abs(product(x, free)).sum(axis=1) > 1e-3)

    by_level, terms = isolated_by_level(sample)
    if (isolated & ~by_level).any():  # name the columns that weigh most in that direction
        blame = np.abs(free[:, 0]) * ~x.constant
        terms += tuple(matrix.names[j] for j in np.argsort(-blame) if blame[j] >= 0.3 * blame.max())
    return Isolation(isolated, tuple(dict.fromkeys(terms)))


def in_any_arm(each: Iterable[Isolation]) -> Isolation:
    """Join what was found for each arm against the rest."""
    rows, terms = zip(*each, strict=True)
    return Isolation(np.any(rows, axis=0), tuple(dict.fromkeys(chain(*terms))))


def report_isolation(sample: Sample, isolation: Isolation) -> tuple[str, ...]:
    """Warn of isolated rows, and give the note. If there are no other rows, refuse."""
    isolated, terms = isolation
    if isolated.all():
        raise InputError(
            f"The arms are completely separated: {sample.name!r} is predicted perfectly by {listed(terms)}, so "
            "nobody is like anyone in the other arm. Drop any term that is a copy or a result of the treatment."
        )
    if not isolated.any():
        return ()

    if sample.several_arms:
        finding = f"some arm has no one like {counted(isolated.sum())}"
    else:
        treated = sample.treatment @ isolated
        counts = {"treated row": treated, "control": isolated.sum() - treated}
        who = " and ".join(counted(count, noun) for noun, count in counts.items() if count)
        finding = f"no one in the other arm is like {who}"
    return (warn(Note(f"Because of {listed(terms)}, {finding} (separation).", Severity.NO_COUNTERPART)),)
