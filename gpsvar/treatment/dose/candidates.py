"""The terms from which ``variance="auto"`` chooses.

A change of a covariate's origin, sign or unit changes each of them by a factor and a constant at most, so it
changes neither the choice nor the fit.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import mul

import numpy as np

from gpsvar.data.matrix import Matrix
from gpsvar.data.model_columns import Column
from gpsvar.numerics.arrays import FloatArray, to_array

FEWEST_ROWS = 20  # on either side of a dummy
# A covariate that stops within this many standard deviations of its mean has a bound there, as a positive one
# has at zero. The excess keeps rounding from deciding for whole numbers.
NEAR = 2 + 1e-6
# A log's zero lies beyond such an end, by this share of that end's distance from the mean.
MARGIN = 0.1


@dataclass(frozen=True)
class Candidate:
    """A covariate as it is. `sources` are positions among the covariates."""

    name: str
    sources: tuple[int, ...]

    def values(self, x: list[FloatArray]) -> FloatArray:
        """The column that the name stands for, from those of the sources."""
        return x[0]


@dataclass(frozen=True)
class Product(Candidate):
    """A square or an interaction, taken about the means."""

    centers: tuple[float, ...]

    def values(self, x: list[FloatArray]) -> FloatArray:
        return reduce(mul, (column - center for column, center in zip(x, self.centers, strict=True)))


@dataclass(frozen=True)
class Log(Candidate):
    """The log of the distance from a `zero` just beyond an `end` of a covariate."""

    end: float
    zero: float

    def values(self, x: list[FloatArray]) -> FloatArray:
        # New data may pass the end, and even the zero, so the log is held at its last value.
        margin = self.end - self.zero
        return np.log(np.maximum((x[0] - self.zero) * np.sign(margin), abs(margin)))


class Candidates:
    """A constant, the dense covariates, the squares of numeric ones and the logs of bounded ones.

    They are computed a block of rows at a time. `terms[k]` is column k + 1.
    """

    def __init__(self, covariates: Matrix) -> None:
        self.covariates = covariates = covariates.narrow()
        self.x = x = to_array(covariates.values)
        names, plain = covariates.names, covariates.plain
        low, self._center, self._high = x.min(axis=0), x.mean(axis=0), x.max(axis=0)
        # The rows at each dummy's higher value; zero for any other column.
        self.counts = np.array(
            [0 if plain[j] else _count_of_higher(x[:, j], low[j], self._high[j]) for j in range(len(names))], dtype=int
        )
        self._rare = (self.counts > 0) & (np.minimum(self.counts, len(x) - self.counts) < FEWEST_ROWS)
        self._mains = {c.parts[0]: j for j, c in enumerate(covariates.columns) if len(c.parts) == 1}
        self._factors = {factor for factor, _ in self._mains}
        numeric = np.flatnonzero(plain).tolist()
        self._bare = {name for j in numeric for name in covariates.columns[j].made_of}
        offered = [
            *map(self._written, range(len(names))),
            *(Product(f"I(center({names[j]}) ** 2)", (j, j), (self._center[j],) * 2) for j in numeric),
            *(log for j in numeric for log in _logs(names[j], j, x[:, j], self._center[j], (low[j], self._high[j]))),
        ]
        self.terms = [term for term in offered if term is not None]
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
        if self._rare[j] or (column.made_of <= self._bare and not column.plain and not self.counts[j]):
            return None
        return Candidate(column.name, (j,))

    def _interaction(self, column: Column) -> Candidate | None:
        sources = [self._mains[key] for key in column.parts if key in self._mains]
        # The first of two levels has no column. Centred, its product would repeat the second's.
        if len(sources) < len(column.parts) or self._rare[sources].any():
            return None
        if self.counts[sources].all():
            higher = self.x[:, sources] == self._high[sources]
            cells = np.bincount(higher @ 2 ** np.arange(len(sources)))
            if cells[cells > 0].min() < FEWEST_ROWS:
                return None
        name = ":".join(f"center({self.covariates.columns[j].name})" for j in sources)
        return Product(name, tuple(sources), tuple(self._center[sources]))

    def is_dummy(self, term: Candidate) -> bool:
        return len(term.sources) == 1 and bool(self.counts[term.sources[0]])

    def leaves_few(self, chosen: list[int], candidate: int) -> bool:
        """Whether a dummy, with those chosen from its factor, would set a small group of other rows apart."""
        if not self.is_dummy(self.terms[candidate - 1]):
            return False
        columns, terms = self.covariates.columns, [self.terms[k - 1] for k in (*chosen, candidate)]
        dummies = [term.sources[0] for term in terms if self.is_dummy(term)]
        siblings = [j for j in dummies if columns[j].term == columns[dummies[-1]].term]
        return bool(self.shape[0] - self.counts[siblings].sum() < FEWEST_ROWS)


def _count_of_higher(x: FloatArray, low: float, high: float) -> int:
    count = np.count_nonzero(x == high)
    return int(count) if count + np.count_nonzero(x == low) == len(x) else 0


def _logs(name: str, source: int, x: FloatArray, mean: float, ends: tuple[float, float]) -> Iterator[Log]:
    reach = NEAR * x.std()
    for end in ends:
        zero = end + MARGIN * (end - mean)
        if abs(end - mean) < reach and zero != end:
            yield Log(_log_name(name, end, zero), (source,), end, zero)


def _log_name(name: str, end: float, zero: float) -> str:
    decimals = max(2 - int(np.floor(np.log10(abs(zero - end)))), 0)
    if zero > end:
        return f"log({zero:.{decimals}f} - {name})"
    return f"log({name} {'-' if zero > 0 else '+'} {abs(zero):.{decimals}f})"
