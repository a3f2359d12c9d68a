"""Which terms a round of the search tries."""

from collections.abc import Iterator, Sequence

import numpy as np

from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.products import (
    ABOVE,
    BELOW,
    CURVE,
    FALL,
    LINE,
    TREATMENT,
    Piece,
    Product,
    Variables,
    covariate_part,
    times,
    treatment_part,
)
from gpsvar.numerics.search.bars import bars
from gpsvar.numerics.search.knots import Knots

DEGREE = 3  # pieces of covariates in a term
PARENTS = 30
POOL = 120
SCREEN = 3.0  # the least gain of a candidate
SLACK = 9.0  # how far it may fall short of its bar


class Proposals:
    """New terms, each one piece away from a parent. As in Fast MARS (Friedman 1993), fruitful parents come first."""

    def __init__(self, variables: Variables, knots: Knots) -> None:
        self.variables, self.knots = variables, knots
        self.last_gain: dict[Product, float] = {}
        plain = self.knots.plain(TREATMENT)
        both = [plain, plain._replace(shape=BELOW)] if plain.shape == ABOVE else [plain]
        self.treatments: list[Piece] = list(variables.arms) or (both if self.knots.counts[TREATMENT] else [])
        if variables.curve:
            self.treatments.insert(0, Piece(TREATMENT, CURVE))

    def of(
        self,
        terms: Sequence[Product],
        root: FloatArray,
        residuals: FloatArray,
        without: FloatArray,
        ranks: IntArray,
        products: bool,
    ) -> list[Product]:
        """The candidates for a round, simplest first. They have the treatment only if `products` are wanted.

        Rows count with the square of `root`. The `residuals` are times that root and in standard deviations, and
        `without` has them for the model less each of its terms. `ranks` has the covariates, strongest first.
        """
        treatments, scanned = self.treatments if products else [], self.knots.scanned
        parents, scanned = self._parents(terms, ranks, treatments), scanned[products | (scanned != TREATMENT)]
        found = {*self._children(terms, parents, scanned, root, residuals), *self._moved(terms, root, without)}
        for term in terms:
            found.update(_less_one(term))
            found.update(times(term, piece) for piece in treatments if not treatment_part(term))
        return sorted(filter(_is_allowed, found.difference(terms)), key=lambda term: (len(term), term))

    def _parents(self, terms: Sequence[Product], ranks: IntArray, treatments: list[Piece]) -> list[Product]:
        roots = [(), *((piece,) for piece in treatments)]
        singles = [term for term in terms if len(term) == 1]
        parents = [
            *terms,
            *(less for term in terms for less in _less_one(term)),
            *(times(term, piece) for term in singles for piece in treatments[: len(self.variables.treatments)]),
            *((self.knots.plain(j),) for j in ranks.tolist()),
        ]
        parents = [term for term in dict.fromkeys(parents) if term not in roots and len(covariate_part(term)) < DEGREE]
        return roots + sorted(parents, key=lambda term: -self.last_gain.get(term, np.inf))[:PARENTS]

    def _children(
        self,
        terms: Sequence[Product],
        parents: list[Product],
        scanned: IntArray,
        root: FloatArray,
        residuals: FloatArray,
    ) -> list[Product]:
        found: dict[Product, float] = {}
        for parent, column in zip(parents, self.variables.evaluate(parents), strict=True):
            gains, places = self.knots.scan(column * root, residuals, scanned)
            gains = gains.round(5)  # so that rounding does not order equals
            if not parent:  # with the main effects there, a mirror image would add the same
                gains[:, [BELOW, FALL]] = 0
            self.last_gain[parent] = gains.max(initial=0)
            best = np.argsort(-gains.max(axis=1), kind="stable")[: 12 if len(parent) < 2 else 4]
            for j, own, at in zip(*(each[best].tolist() for each in (scanned, gains, places)), strict=True):
                shapes = (shape for shape, gain in enumerate(own) if gain > SCREEN)
                found |= {times(parent, self.knots.piece(j, shape, at[shape])): own[shape] for shape in shapes}
        children = list(found)
        worth = np.fromiter(found.values(), float) - bars(children, terms, self.knots.counts)
        best = np.argsort(-worth, kind="stable")[:POOL]
        # The more terms there are, the more a gain that ignores them may fall short of the true one.
        return [children[k] for k in best[worth[best] > -SLACK - 2 * len(terms)]]

    def _moved(self, terms: Sequence[Product], root: FloatArray, without: FloatArray) -> Iterator[Product]:
        """Each term with one piece's knot sought again, or its shape changed.

        That scan ignores the variable's other knots, so a lone step or hinge is tried a little to each side too.
        """
        for term, residuals in zip(terms, without, strict=True):
            if len(term) == 1 and term[0].shape != LINE:
                yield from ((piece,) for piece in self.knots.beside(term[0]))
            rests = _less_one(term)
            for (j, shape, _), rest, column in zip(term, rests, self.variables.evaluate(rests), strict=True):
                if self.knots.counts[j] > 1 and shape != CURVE:
                    (gains,), (places,) = self.knots.scan(column * root, residuals, np.array([j]))
                    for new in {LINE, shape, int(gains.round(5).argmax())}:
                        if gains[new] > 0:
                            yield times(rest, self.knots.piece(j, new, places[new]))


def _is_allowed(term: Product) -> bool:
    """A step is not multiplied by more of its own variable, which would patch a misplaced knot and keep it there."""
    variables = [piece.variable for piece in term]
    patched = any(shape in (ABOVE, BELOW) and variables.count(j) > 1 for j, shape, _ in term)
    return 0 < len(covariate_part(term)) <= DEGREE and not patched


def _less_one(term: Product) -> list[Product]:
    return [term[:k] + term[k + 1 :] for k in range(len(term))]
