"""Rows whose covariates occur in one arm alone, so that nobody in the other arm is like them."""

from collections.abc import Iterable
from itertools import chain

import numpy as np

from gpsvar.data.errors import InputError, counted, listed, warn
from gpsvar.data.matrix import Matrix
from gpsvar.data.notes import Gravity, Note
from gpsvar.data.records import Sample
from gpsvar.numerics.arrays import BoolArray, FloatArray, take_rows
from gpsvar.numerics.imbalance import two_valued
from gpsvar.numerics.linalg import COLLINEAR, gram

Isolation = tuple[BoolArray, tuple[str, ...]]  # the rows, and the columns to blame


def isolated_by_level(sample: Sample) -> Isolation:
    """Rows at a level of a factor, or at a value of a two-valued covariate, that one arm never has."""
    if sample.several_arms:
        return in_any_arm(isolated_by_level(sample.one_against_rest(arm)) for arm in sample.levels)
    covariates, isolated, names = sample.covariates, np.zeros(len(sample), dtype=bool), []
    for j in np.flatnonzero(two_valued(covariates.values)):
        column, high = covariates.columns[j], covariates.values[:, j] == covariates.values[:, j].max()
        for rows, name in ((high, column.name), (~high, column.complement or column.name)):
            if sample.treatment @ rows in (0, np.count_nonzero(rows)):
                isolated |= rows
                names.append(name)
    return isolated, tuple(dict.fromkeys(names))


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
    values, vectors = np.linalg.eigh(gram(x, 1.0 - extreme))
    free = vectors[:, values <= COLLINEAR * len(sample)]
    isolated = extreme.copy()
    isolated[extreme] = np.abs((take_rows(matrix.values, extreme) - x.center) / x.scale @ free).sum(axis=1) > 1e-6
    by_level, names = isolated_by_level(sample)
    if (isolated & ~by_level).any():
        blame = np.abs(free @ (free.T @ coef)) * ~x.constant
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
                    Gravity.NO_COUNTERPART,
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
                Gravity.NO_COUNTERPART,
            )
        ),
    )
