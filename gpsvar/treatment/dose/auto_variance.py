"""``variance="auto"``: forward selection of the terms of an exponential variance function."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from gpsvar.data.errors import warn
from gpsvar.data.matrix import Matrix
from gpsvar.data.records import Sample
from gpsvar.numerics.arrays import BoolArray, FloatArray
from gpsvar.numerics.linalg import Standardized, Whitened, gram, solve_scaled
from gpsvar.treatment.dose.equations import DoseEquations
from gpsvar.treatment.dose.fit_checks import collapsed_rows, lone_rows
from gpsvar.treatment.dose.iwls import climb
from gpsvar.treatment.dose.variance_forms import ExponentialForm
from gpsvar.treatment.dose.variance_score import SpreadScores, spread_scores

FEWEST_ROWS = 20  # on either side of a dummy
# A log that spans less than this ratio is a straight line and a square, with an absurd coefficient.
SMALLEST_LOG_RATIO = 1.5


class Candidates:
    """A constant, the covariates, the squares of numeric ones and the logs of positive ones, all centred.

    They are computed a block of rows at a time. A square is taken about the mean, so that it does not depend
    on the covariate's origin.
    """

    def __init__(self, covariates: Matrix) -> None:
        self.covariates, x, names = covariates, covariates.values, covariates.names
        plain, low = covariates.plain, x.min(axis=0)
        self.center, high = x.mean(axis=0), x.max(axis=0)
        # The rows at each dummy's higher value; zero for any other column.
        self.counts = np.array(
            [0 if plain[j] else _count_of_higher(x[:, j], low[j], high[j]) for j in range(len(names))],
            dtype=int,
        )
        rare = (self.counts > 0) & (np.minimum(self.counts, len(x) - self.counts) < FEWEST_ROWS)
        self.lines, self.squares = np.flatnonzero(~rare), np.flatnonzero(plain)
        self.logs = np.flatnonzero(plain & (low > 0) & (high > SMALLEST_LOG_RATIO * low))
        self.sources = np.r_[-1, self.lines, self.squares, self.logs].astype(int)
        self.names = [
            "Intercept",
            *(names[j] for j in self.lines),
            *(f"I(center({names[j]}) ** 2)" for j in self.squares),
            *(f"log({names[j]})" for j in self.logs),
        ]
        self.shape = (len(x), len(self.names))

    def __getitem__(self, rows: slice) -> FloatArray:
        x = self.covariates.values[rows].T
        centred = x - self.center[:, None]
        logs = np.log(x[self.logs] / self.center[self.logs, None])
        return np.concatenate([np.ones((1, x.shape[1])), centred[self.lines], centred[self.squares] ** 2, logs]).T

    def column(self, candidate: int, source: FloatArray) -> FloatArray:
        """A candidate as its name has it, given the values of the covariate that it is made from."""
        if candidate <= len(self.lines):
            return source
        if candidate <= len(self.lines) + len(self.squares):
            return (source - self.center[self.sources[candidate]]) ** 2
        with np.errstate(all="ignore"):
            return np.log(source)

    def is_dummy(self, candidate: int) -> bool:
        return bool(self.counts[self.sources[candidate]])

    def leaves_few(self, chosen: list[int], candidate: int) -> bool:
        """Whether a dummy, with those chosen from its factor, would set a small group of other rows apart."""
        columns, sources = self.covariates.columns, self.sources[[*chosen, candidate]]
        siblings = [j for j in sources if columns[j].term == columns[sources[-1]].term]
        return self.is_dummy(candidate) and self.shape[0] - self.counts[siblings].sum() < FEWEST_ROWS


def _count_of_higher(x: FloatArray, low: float, high: float) -> int:
    count = np.count_nonzero(x == high)
    return int(count) if count + np.count_nonzero(x == low) == len(x) else 0


@dataclass(frozen=True, eq=False)
class SelectedTerms:
    """An intercept and some candidates, as a variance formula's matrix would have them."""

    candidates: Candidates
    positions: list[int]
    values: FloatArray

    @property
    def names(self) -> list[str]:
        return [self.candidates.names[k] for k in (0, *self.positions)]

    @property
    def terms(self) -> dict[str, list[int]]:
        return {name: [k] for k, name in enumerate(self.names)}

    def adding(self, candidate: int) -> "SelectedTerms":
        source = self.candidates.covariates.values[:, self.candidates.sources[candidate]]
        values = np.vstack([self.values.T, self.candidates.column(candidate, source)]).T
        return SelectedTerms(self.candidates, [*self.positions, candidate], np.asfortranarray(values))

    def transform(self, data: Any) -> FloatArray:
        """The same columns for new data."""
        covariates = self.candidates.covariates
        needed, where = np.unique(self.candidates.sources[self.positions], return_inverse=True)
        x = replace(covariates, columns=tuple(covariates.columns[j] for j in needed)).transform(data)
        columns = [self.candidates.column(k, x[:, j]) for k, j in zip(self.positions, where, strict=True)]
        return np.column_stack([np.ones(len(x)), *columns])


def select(constant: DoseEquations, sample: Sample) -> tuple[SelectedTerms, DoseEquations, FloatArray, list[str]]:
    """Add terms to a constant variance. Gives them, their equations, coefficients near the root, and notes."""
    n, p = constant.x.shape
    candidates = Candidates(sample.covariates)
    chosen, equations, coef = SelectedTerms(candidates, [], constant.z), constant, np.zeros(p + 1)
    count, standardized = candidates.shape[1] - 1, constant.residuals
    notes: list[str] = []
    threshold = max(np.log(n), special.chdtri(1, 0.05 / max(count, 1)))
    products, free = gram(candidates, sample.weights), np.arange(count + 1) > 0
    while free.any() and n > len(coef) + 1:
        scores = spread_scores(candidates, products, [0, *chosen.positions], standardized, sample)
        statistics = _statistics(scores, products, free, sample)
        while statistics.max() > threshold:
            # Dummies of one factor can tie exactly, and rounding must not choose between them.
            best = int(np.argmax(statistics >= statistics.max() * (1 - 1e-8)))
            free[best], statistics[best] = False, 0
            if candidates.leaves_few(chosen.positions, best):
                continue
            wider = chosen.adding(best)
            if step := _refit(equations, coef, wider.values):
                chosen, (equations, coef, standardized) = wider, step
                break
            notes.append(_skipped(candidates, best))
        else:
            break
    return chosen, equations, coef, notes


def _statistics(scores: SpreadScores, products: FloatArray, free: BoolArray, sample: Sample) -> FloatArray:
    """Each candidate's statistic, or zero for one that adds nothing to those chosen."""
    variance = np.diag(scores.covariance)
    share = variance / np.diag(products)
    usable = free & (share > 1e-9 * share.max()) & (share > 1e-13)
    if scores.sampled is not None:
        # With few clusters their own estimate is too noisy to be trusted when it is the smaller.
        variance = np.maximum(variance * np.mean(sample.weights**2), np.diag(scores.sampled))
    return np.where(usable, scores.values**2 / np.where(usable, variance, 1), 0)


def _refit(
    equations: DoseEquations, coef: FloatArray, z: FloatArray
) -> tuple[DoseEquations, FloatArray, FloatArray] | None:
    """With one more column in z: the equations, a rough root and its standardized residuals, if it has one."""
    p, narrow = equations.x.shape[1], equations.form
    whitened = Whitened(Standardized(z), equations.weights)
    if lone_rows(whitened).any():
        return None
    form = ExponentialForm(whitened, narrow.unit)
    start = solve_scaled(form.to_raw, np.insert(narrow.to_raw @ coef[p:], -1, 0))
    root = climb(replace(equations, z=z, form=form), np.append(coef[:p], start), tolerance=0.05)
    residuals, sd = root.equations.fitted(root.coef)
    if not root.converged or collapsed_rows(root, residuals, sd).any():
        return None
    residuals /= sd
    return root.equations, root.coef, residuals


def _skipped(candidates: Candidates, candidate: int) -> str:
    note = f'variance="auto" left out {candidates.names[candidate]!r}, which would drive the variance to zero.'
    if not candidates.is_dummy(candidate):
        return note
    return warn(f"{note} The dose does not vary at one of its levels: leave those rows out of the analysis.")
