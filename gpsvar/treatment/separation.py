"""Rows whose covariates occur in one arm alone, so that nobody in the other arm is like them."""

from collections.abc import Iterable
from itertools import chain

import numpy as np

from gpsvar.data.errors import InputError, counted, listed, warn
from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.notes import Note, Severity
from gpsvar.data.sample import Sample
from gpsvar.numerics.arrays import BoolArray, FloatArray, take_rows
from gpsvar.numerics.imbalance import two_valued
from gpsvar.numerics.linalg import gram, inverse, product
from gpsvar.numerics.matrices import rows_beyond

type Isolation = tuple[BoolArray, tuple[str, ...]]  # the rows, and the columns to blame


def isolated_by_level(sample: Sample) -> Isolation:
    """Rows at a level of a factor, or at a value of a two-valued covariate, that one arm never has."""
    if sample.several_arms:
        return in_any_arm(isolated_by_level(sample.one_against_rest(arm)) for arm in sample.levels)
    flags, names = sample.covariates.select(two_valued(sample.covariates.values)), []
    x, ends = flags.values, (flags.values.min(axis=0), flags.values.max(axis=0))
    arms = [take_rows(x, sample.treatment == arm) for arm in (0, 1)]
    low, high = np.max([own.min(axis=0) for own in arms], axis=0), np.min([own.max(axis=0) for own in arms], axis=0)
    for column, no_low, no_high in zip(flags.columns, low > ends[0], high < ends[1], strict=True):
        names += [
            name for name, lacking in ((column.name, no_high), (column.complement or column.name, no_low)) if lacking
        ]
    return rows_beyond(x, low, high), tuple(dict.fromkeys(names))


def in_any_arm(each: Iterable[Isolation]) -> Isolation:
    rows, names = zip(*each, strict=True)
    return np.any(rows, axis=0), tuple(dict.fromkeys(chain(*names)))


def isolated_by_fit(matrix: Matrix, sample: Sample, scores: FloatArray, coef: FloatArray) -> Isolation:
    """Rows that a GLM predicts perfectly, through a direction in which the other rows do not vary.

    A score near 0 or 1 is not enough: poor overlap gives those too, with finite coefficients.
    """
    x, extreme = matrix.standardized, np.abs(sample.treatment - scores) < 1e-6
    if not extreme.any():
        return extreme, ()
    products = gram(x, 1.0 - extreme)
    # What the other rows cannot tell of some coefficients is a direction in which they do not vary.
    probes = np.column_stack([coef, np.cos(np.arange(len(coef)) ** 2)])
    free = probes - inverse(products) @ (products @ probes)
    isolated = extreme & (np.abs(product(x, free)).sum(axis=1) > 1e-3)
    by_level, names = isolated_by_level(sample)
    if (isolated & ~by_level).any():
        blame = np.abs(free[:, 0]) * ~x.constant
        names += tuple(matrix.names[j] for j in np.argsort(-blame) if blame[j] >= 0.3 * blame.max())
    return isolated, tuple(dict.fromkeys(names))


def report_isolation(sample: Sample, isolated: BoolArray, names: tuple[str, ...]) -> tuple[str, ...]:
    """Warn of isolated rows. Whether they matter depends on the estimand, unless there are no others."""
    if isolated.all():
        raise InputError(
            f"The arms are completely separated: {sample.name!r} is predicted perfectly by {listed(names)}, so "
            "nobody is like anyone in the other arm. Drop any term that is a copy or a result of the treatment."
        )
    if not isolated.any():
        return ()
    if sample.several_arms:
        return (
            warn(
                Note(
                    f"Because of {listed(names)}, some arm has no one like {counted(isolated.sum())} (separation).",
                    Severity.NO_COUNTERPART,
                )
            ),
        )
    treated = sample.treatment @ isolated
    who = [
        counted(count, noun)
        for count, noun in ((treated, "treated row"), (isolated.sum() - treated, "control"))
        if count
    ]
    return (
        warn(
            Note(
                f"Because of {listed(names)}, no one in the other arm is like {' and '.join(who)} (separation).",
                Severity.NO_COUNTERPART,
            )
        ),
    )
