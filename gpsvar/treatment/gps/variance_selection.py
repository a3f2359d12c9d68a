"""``variance="auto"``: forward selection of the terms of an exponential variance function.

From a constant variance, each step adds the candidate with the largest studentized score statistic (Koenker 1981) and
fits again. It stops when no statistic exceeds both log n, which is Schwarz's penalty, and Bonferroni's 5% point.

The candidates are the covariates, their squares and the logs of bounded ones. A change of a covariate's origin, sign
or unit changes each by a factor and a constant at most, so it changes neither the choice nor the fit.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from operator import mul
from typing import Any

import numpy as np
from scipy import special

from gpsvar.data.errors import warn
from gpsvar.data.formula.matrix import Column, Matrix
from gpsvar.data.sample import Sample
from gpsvar.inference.sampling import sampling_of
from gpsvar.numerics.arrays import BoolArray, Computed, FloatArray, RowBlocks, to_array
from gpsvar.numerics.linalg import cross, gram, inverse, solve_scaled
from gpsvar.numerics.matrices import all_sparse, rare_columns
from gpsvar.numerics.screening import strongest
from gpsvar.numerics.standardized import Standardized, Whitened
from gpsvar.treatment.base import is_complex
from gpsvar.treatment.gps.likelihood import DoseEquations, collapsed_rows, lone_rows, maximize_unimodal
from gpsvar.treatment.gps.variance_forms import ExponentialForm

FEWEST_ROWS = 20  # on either side of a dummy. See test_never_sets_apart_fewer_than_twenty_rows
# A covariate that stops within this many standard deviations of its mean has a bound there, as a positive one
# has at zero. The excess keeps rounding from deciding for whole numbers.
NEAR = 2 + 1e-6
# A log's zero lies beyond such an end, by this share of that end's distance from the mean.
# test_finds_a_square_a_log_and_a_level_and_names_them needs both.
MARGIN = 0.1
MOST_RARE = 10  # candidates among a wide model's rare columns, as each costs a dense one


@dataclass(frozen=True, eq=False)
class VarianceSelection:
    """The terms chosen so far, and a rough fit with them."""

    terms: SelectedTerms
    equations: DoseEquations
    coef: FloatArray  # near the root
    standardized: FloatArray  # the residuals there
    notes: list[str]


def select_variance(constant: DoseEquations, sample: Sample) -> VarianceSelection:
    """Add terms to the equations of a constant variance, for as long as one is called for."""
    n, p = constant.x.shape
    candidates = Candidates(_offered(sample, constant.residuals))
    count = len(candidates.terms)
    threshold = max(np.log(n), special.chdtri(1, 0.05 / max(count, 1)))
    products = gram(candidates, sample.weights)

    notes: list[str] = []
    no_terms = SelectedTerms(candidates, [], constant.z)
    chosen = VarianceSelection(no_terms, constant, np.zeros(p + 1), constant.residuals, notes)
    untried = np.arange(count + 1) > 0
    while untried.any() and n > len(chosen.coef) + 1:
        scores = spread_scores(candidates, products, [0, *chosen.terms.positions], chosen.standardized, sample)
        statistics = _statistics(scores, products, untried, sample)

        for best in _strongest_first(statistics, threshold, candidates.names):
            untried[best] = False
            if candidates.leaves_few(chosen.terms.positions, best):
                continue
            wider = _with_term(chosen, best)
            if wider is not None:
                chosen = wider
                break
            notes.append(_skipped(candidates, best))
        else:
            break
    return chosen


def _strongest_first(statistics: FloatArray, threshold: float, names: list[str]) -> Iterator[int]:
    """The candidates whose statistics exceed the threshold."""
    left = statistics.copy()
    while left.max() > threshold:
        # Dummies of one factor can tie exactly, and neither rounding nor the formula's order may choose.
        tied = np.flatnonzero(left >= left.max() * (1 - 1e-8)).tolist()
        best = min(tied, key=names.__getitem__)
        left[best] = 0
        yield best


def _with_term(chosen: VarianceSelection, candidate: int) -> VarianceSelection | None:
    """The fit with one more term, unless that drives some variance to zero."""
    terms = chosen.terms.adding(candidate)
    z = Whitened(Standardized(terms.values), chosen.equations.weights)
    if lone_rows(z).any():
        return None

    p = chosen.equations.x.shape[1]
    narrow = chosen.equations.form
    form = ExponentialForm(z, narrow.unit)
    same_variance = solve_scaled(form.to_raw, np.insert(narrow.to_raw @ chosen.coef[p:], -1, 0))
    equations = replace(chosen.equations, z=terms.values, form=form)
    root = maximize_unimodal(equations, np.append(chosen.coef[:p], same_variance), tolerance=0.05)

    residuals, sd = equations.fitted(root.coef)
    if not root.converged or collapsed_rows(root, residuals, sd).any():
        return None
    residuals /= sd
    return VarianceSelection(terms, equations, root.coef, residuals, chosen.notes)


def _skipped(candidates: Candidates, candidate: int) -> str:
    note = f'variance="auto" left out {candidates.names[candidate]!r}, which would drive the variance to zero.'
    if not candidates.is_dummy(candidates.terms[candidate - 1]):
        return note
    return warn(f"{note} The dose does not vary at one of its levels: leave those rows out of the analysis.")


def _offered(sample: Sample, residuals: FloatArray) -> Matrix:
    """The covariates, but of rare columns only the few in whose rows the spread differs most."""
    rare = rare_columns(sample.covariates.values)
    offered = ~rare
    if rare.any():
        excess = residuals**2 - np.average(residuals**2, weights=sample.weights)
        columns = all_sparse(sample.covariates.select(rare).values).sparse
        best = strongest(columns, (sample.weights * excess)[None], MOST_RARE)
        offered[np.flatnonzero(rare)[best]] = True
    return sample.covariates.as_dense(offered)


@dataclass(frozen=True, eq=False)
class SpreadScores:
    """The scores of the columns' coefficients in the log variance, given those of some held columns."""

    values: FloatArray
    covariance: FloatArray  # Koenker's: for independent rows of equal weight and kurtosis
    sampled: FloatArray | None  # from the rows or clusters themselves, if there are weights or clusters


def spread_scores(
    columns: RowBlocks, products: FloatArray, held: list[int], standardized: FloatArray, sample: Sample
) -> SpreadScores:
    """Regress the squared residuals on the columns, whose X'WX is `products`. `held` includes a constant."""
    n, weights = len(sample), sample.weights
    excess = standardized**2
    excess -= weights @ excess / n
    slopes = inverse(products[np.ix_(held, held)]) @ products[held]
    weighted = weights * excess
    values = cross(columns, weighted)
    values -= values[held] @ slopes
    # The floor is for squares that are all alike but for rounding.
    covariance = (products - products[:, held] @ slopes) * max(float(weighted @ excess) / n, 1e-12)
    if not is_complex(sample):
        return SpreadScores(values, covariance, None)

    def influence(rows: slice) -> FloatArray:
        block = columns[rows].T
        return ((block - slopes.T @ block[held]) * weighted[rows] - np.outer(values / n, weights[rows])).T

    return SpreadScores(values, covariance, sampling_of(sample).covariance(Computed(n, len(values), influence)))


def _statistics(scores: SpreadScores, products: FloatArray, untried: BoolArray, sample: Sample) -> FloatArray:
    """Each candidate's statistic, or zero for one that adds nothing to those chosen."""
    variance = np.diag(scores.covariance)
    share = variance / np.diag(products)
    usable = untried & (share > 1e-9 * share.max()) & (share > 1e-13)
    if scores.sampled is not None:
        # With few clusters their own estimate is too noisy to be trusted when it is the smaller
        # (test_few_clusters_seldom_find_a_term_in_a_constant_variance).
        variance = np.maximum(variance * np.mean(sample.weights**2), np.diag(scores.sampled))
    return np.where(usable, scores.values**2 / np.where(usable, variance, 1), 0)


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

    def adding(self, candidate: int) -> SelectedTerms:
        term = self.candidates.terms[candidate - 1]
        x = self.candidates.x
        values = np.vstack([self.values.T, term.values([x[:, j] for j in term.sources])]).T
        return SelectedTerms(self.candidates, [*self.positions, candidate], np.asfortranarray(values))

    def transform(self, data: Any) -> FloatArray:
        """The same columns for new data."""
        covariates = self.candidates.covariates
        terms = [self.candidates.terms[k - 1] for k in self.positions]
        needed = sorted({j for term in terms for j in term.sources})
        x = covariates.select(np.isin(np.arange(len(covariates.columns)), needed)).transform(data)
        columns = [term.values([x[:, needed.index(j)] for j in term.sources]) for term in terms]
        return np.column_stack([np.ones(len(x)), *columns])


@dataclass(frozen=True)
class Candidate:
    """A covariate as it is. `sources` are positions among the covariates."""

    name: str
    sources: tuple[int, ...]

    def values(self, x: list[FloatArray]) -> FloatArray:
        """The column that the name stands for, from those of the sources."""
        return x[0]


@dataclass(frozen=True)
class CentredProduct(Candidate):
    """A square or an interaction, taken about the means."""

    centers: tuple[float, ...]

    def values(self, x: list[FloatArray]) -> FloatArray:
        return reduce(mul, (column - center for column, center in zip(x, self.centers, strict=True)))


@dataclass(frozen=True)
class BoundedLog(Candidate):
    """The log of the distance from a `zero` just beyond an `end` of a covariate."""

    end: float
    zero: float

    def values(self, x: list[FloatArray]) -> FloatArray:
        # New data may pass the end, and even the zero, so the log is held at its last value.
        margin = self.end - self.zero
        return np.log(np.maximum((x[0] - self.zero) * np.sign(margin), abs(margin)))


class Candidates:
    """A constant, the covariates, the squares of numeric ones and the logs of bounded ones.

    They are computed a block of rows at a time. `terms[k]` is column k + 1.
    """

    def __init__(self, covariates: Matrix) -> None:
        self.covariates = covariates
        self.x = x = to_array(covariates.values)
        names = covariates.names
        low = x.min(axis=0)
        self._center = x.mean(axis=0)
        self._high = x.max(axis=0)

        # The rows at each dummy's higher value; zero for any other column.
        self.counts = np.zeros(len(names), dtype=int)
        for j in np.flatnonzero(~covariates.plain).tolist():
            self.counts[j] = _count_of_higher(x[:, j], low[j], self._high[j])
        self._rare = (self.counts > 0) & (np.minimum(self.counts, len(x) - self.counts) < FEWEST_ROWS)

        numeric = np.flatnonzero(covariates.plain).tolist()
        self._main_effects = {c.parts[0]: j for j, c in enumerate(covariates.columns) if len(c.parts) == 1}
        self._factors = {factor for factor, _ in self._main_effects}
        self._entered_plain = {name for j in numeric for name in covariates.columns[j].made_of}

        self.terms = [term for term in map(self._written, range(len(names))) if term is not None]
        for j in numeric:
            self.terms.append(CentredProduct(f"I(center({names[j]}) ** 2)", (j, j), (self._center[j],) * 2))
        for j in numeric:
            self.terms += _logs(names[j], j, x[:, j], self._center[j], (low[j], self._high[j]))

        self.names = ["Intercept", *(term.name for term in self.terms)]
        self.shape = (len(x), len(self.names))
        # Far from zero, a column's cross-products would lose their precision.
        self._levels = [term.values([self._center[[j]] for j in term.sources]) for term in self.terms]

    def __getitem__(self, rows: slice) -> FloatArray:
        x = self.x[rows].T
        block = np.empty((self.shape[1], x.shape[1]))
        block[0] = 1
        for out, term, level in zip(block[1:], self.terms, self._levels, strict=True):
            np.subtract(term.values([x[j] for j in term.sources]), level, out=out)
        return block.T

    def _written(self, j: int) -> Candidate | None:
        """A column of the formula, in a form that is free of the origins of the covariates that it is made of."""
        column = self.covariates.columns[j]
        factors = [factor for factor, _ in column.parts]
        if len(factors) > 1 and self._factors.issuperset(factors) and any(f.levels is None for f in factors):
            return self._interaction(column)
        # Beside x, a term such as I(x**2) moves with x's origin. x's own square and log stand in for it.
        if self._rare[j] or (column.made_of <= self._entered_plain and not column.plain and not self.counts[j]):
            return None
        return Candidate(column.name, (j,))

    def _interaction(self, column: Column) -> Candidate | None:
        sources = [self._main_effects[key] for key in column.parts if key in self._main_effects]
        # The first of two levels has no column. Centred, its product would repeat the second's.
        if len(sources) < len(column.parts) or self._rare[sources].any():
            return None
        if self.counts[sources].all():
            higher = self.x[:, sources] == self._high[sources]
            cells = np.bincount(higher @ 2 ** np.arange(len(sources)))
            if cells[cells > 0].min() < FEWEST_ROWS:
                return None
        name = ":".join(f"center({self.covariates.columns[j].name})" for j in sources)
        return CentredProduct(name, tuple(sources), tuple(self._center[sources]))

    def is_dummy(self, term: Candidate) -> bool:
        return len(term.sources) == 1 and bool(self.counts[term.sources[0]])

    def leaves_few(self, chosen: list[int], candidate: int) -> bool:
        """Whether a dummy, with those chosen from its factor, would set a small group of other rows apart."""
        if not self.is_dummy(self.terms[candidate - 1]):
            return False
        columns = self.covariates.columns
        terms = [self.terms[k - 1] for k in (*chosen, candidate)]
        dummies = [term.sources[0] for term in terms if self.is_dummy(term)]
        siblings = [j for j in dummies if columns[j].term == columns[dummies[-1]].term]
        return bool(self.shape[0] - self.counts[siblings].sum() < FEWEST_ROWS)


def _count_of_higher(x: FloatArray, low: float, high: float) -> int:
    count = np.count_nonzero(x == high)
    return int(count) if count + np.count_nonzero(x == low) == len(x) else 0


def _logs(name: str, source: int, x: FloatArray, mean: float, ends: tuple[float, float]) -> Iterator[BoundedLog]:
    reach = NEAR * x.std()
    for end in ends:
        zero = end + MARGIN * (end - mean)
        if abs(end - mean) < reach and zero != end:
            yield BoundedLog(_log_name(name, end, zero), (source,), end, zero)


def _log_name(name: str, end: float, zero: float) -> str:
    decimals = max(2 - int(np.floor(np.log10(abs(zero - end)))), 0)
    if zero > end:
        return f"log({zero:.{decimals}f} - {name})"
    return f"log({name} {'-' if zero > 0 else '+'} {abs(zero):.{decimals}f})"
