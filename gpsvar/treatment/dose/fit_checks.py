"""The ways in which a dose's variance cannot be fitted, and what to tell the caller."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from gpsvar.data.errors import InputError, counted
from gpsvar.data.records import Sample
from gpsvar.numerics.arrays import BoolArray, FloatArray, blocks
from gpsvar.numerics.linalg import cross, gram, inverse
from gpsvar.numerics.standardized import Standardized, Whitened
from gpsvar.treatment.dose.iwls import Root


class Columns(Protocol):
    """The matrix z: a variance formula's, or the terms that were chosen for one."""

    @property
    def values(self) -> Any: ...  # an array

    @property
    def names(self) -> list[str]: ...

    @property
    def terms(self) -> Mapping[str, Sequence[int]]: ...

    def transform(self, data: Any) -> FloatArray: ...


def check_varies(sample: Sample, residual_sd: float) -> None:
    dose = sample.treatment
    if residual_sd <= 1e-10 * np.ptp(dose) + 1e-15 * max(dose.max(), -dose.min()):
        raise InputError(
            f"The dose must vary among units with the same covariates, but they fit {sample.name!r} exactly. "
            "Leave out any term that is computed from the dose."
        )


def check_rows(n: int, mean_size: int, variance_size: int) -> None:
    if n <= mean_size + variance_size:
        raise InputError(
            f"A model needs more rows than parameters, but there are {counted(n)} for "
            f"{mean_size + variance_size} parameters: {mean_size} of the mean and {variance_size} of the "
            "variance. Use fewer terms, or more data."
        )


def lone_rows(z: Whitened) -> BoolArray:
    """The rows that z gives a variance of their own, as it does for a level with one row."""
    lone, bread = np.empty(z.shape[0], dtype=bool), np.linalg.inv(z.products)
    for rows in blocks(z.shape[0]):
        block = z[rows].T
        lone[rows] = z.weights[rows] * np.einsum("pm,pm->m", block, bread @ block) > 1 - 1e-9
    return lone


def collapsed_rows(root: Root, residuals: FloatArray, sd: FloatArray) -> BoolArray:
    """The rows whose standard deviation was on its way to zero when the fit ended."""
    unit = root.equations.form.unit
    if root.converged:
        return sd < 1e-8 * unit
    # Where the mean fits rows exactly, rounding can stall the search long before their spread is tiny.
    exact = np.abs(residuals) < 1e-10 * unit
    return (sd < 1e-4 * unit) | (exact & np.any(sd[exact] < unit / 2))


def zero_variance(z: Columns, rows: BoolArray, variance: object) -> InputError:
    """The error for rows whose variance goes to zero. It names the term that best sets them apart."""

    def explained(term: str) -> float:
        columns = Standardized(np.column_stack([np.ones(len(rows)), z.values[:, z.terms[term]]]))
        totals = cross(columns, rows.astype(float))
        return float(totals @ inverse(gram(columns, np.ones(len(rows)))) @ totals)

    terms = [term for term in z.terms if term != "Intercept"]
    cause = f"the term {max(terms, key=explained)!r}" if terms else repr(variance)
    return InputError(
        f"The variance must stay above zero, but {cause} drives it to zero in {counted(rows.sum())}, which "
        "the mean can fit exactly. That happens in a level with very few rows or only one dose, or at a far "
        "outlier. Merge rare levels, transform the term, leave those rows out, or use a simpler variance."
    )


def changes_sign(sample: Sample, mean: FloatArray) -> InputError:
    return InputError(
        f"Power needs a mean that keeps one sign, but the fitted mean of {sample.name!r} runs from "
        f'{mean.min():.4g} to {mean.max():.4g}. Use variance="auto" or a formula such as "~ age", or model a '
        "dose that is positive and has not been centred."
    )


def not_identified(variance: object) -> InputError:
    return InputError(
        f"Each parameter of the variance must change it in its own way, but those of {variance!r} cannot be "
        "told apart from each other or from σ, which already multiplies g. Drop a parameter that only rescales "
        "g. A power of the mean needs a mean that varies, and not with the variance's own terms alone."
    )


def not_positive(variance: object) -> InputError:
    return InputError(
        f"g must be positive and finite in every row near the start of the search, but that of {variance!r} is "
        "not. Give other values as start=[...]. For a g that crosses zero, use gv.variance.Linear."
    )
