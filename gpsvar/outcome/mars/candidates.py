"""Which terms a round of the search tries."""

from collections.abc import Iterator, Sequence

import numpy as np

from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.bisection import count_below
from gpsvar.numerics.compiling import compiled
from gpsvar.outcome.mars.stepwise import entry_thresholds
from gpsvar.outcome.terms import (
    ABOVE,
    BELOW,
    CURVE,
    FALL,
    LINE,
    RISE,
    TREATMENT,
    Piece,
    Product,
    Variables,
    covariate_part,
    times,
    treatment_part,
)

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
        worth = np.fromiter(found.values(), float) - entry_thresholds(children, terms, self.knots.counts)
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


# The best line, step and hinge in each variable, as one more piece of a given product.


BINS = 255
NEARBY = (-16, -4, -1, 1, 4, 16)  # bins
LEAST = 10  # rows on each side of a knot


class Knots:
    """Each variable cut into bins, so that one histogram scores all its knots."""

    def __init__(self, variables: Variables) -> None:
        self.z = variables.evaluate([(Piece(j),) for j in range(variables.searched)])
        count, n = self.z.shape
        self.codes, self.counts = np.empty((count, n), np.uint8), np.empty(count, np.intp)
        self.hinges, self.steps = np.zeros((2, count, BINS))
        for j, z in enumerate(self.z):
            ordered = np.sort(z)
            last = np.flatnonzero(ordered[1:] > ordered[:-1])  # the last row of each value but the highest
            if len(last) > BINS:
                last = last[np.unique(np.searchsorted(last[:-1], np.arange(1, BINS) * n // BINS))]
            self.counts[j] = k = len(last)
            # A step lies between two values, so that rounding cannot move a row across it.
            self.hinges[j, :k], self.steps[j, :k] = ordered[last], (ordered[last] + ordered[last + 1]) / 2
            self.codes[j] = count_below(self.steps[j, :k], z)
        self.scanned = np.arange(bool(variables.arms), count)  # several arms have no order to cut
        if variables.arms:
            self.counts[TREATMENT] = 1

    def scan(self, parent: FloatArray, residuals: FloatArray, variables: IntArray) -> tuple[FloatArray, IntArray]:
        """For each variable and shape, what it would take from the sum of squares, and at which bin.

        A gain allows for the parent and for its product with the variable, and not for the model's other terms.
        """
        return scan(parent, residuals, self.z, self.codes, self.hinges, self.counts, variables, LEAST)

    def piece(self, variable: int, shape: int, at: int) -> Piece:
        knots = self.steps if shape in (ABOVE, BELOW) else self.hinges
        return Piece(variable, shape, 0.0 if shape == LINE else float(knots[variable, at]))

    def beside(self, piece: Piece) -> list[Piece]:
        """The same step or hinge, at some knots nearby."""
        j, shape, knot = piece
        places = np.searchsorted(self.hinges[j, : self.counts[j]], knot) + np.array(NEARBY)
        return [self.piece(j, shape, at) for at in places.clip(0, self.counts[j] - 1)]

    def plain(self, variable: int) -> Piece:
        """The variable as it is: a line, or for two values a step."""
        return self.piece(variable, LINE if self.counts[variable] > 1 else ABOVE, 0)


# The compiled loop that scores every knot of a variable from one histogram.


@compiled(error_model="numpy", nogil=True)
def scan(
    parent: FloatArray,
    residuals: FloatArray,
    z: FloatArray,
    codes: FloatArray,
    hinges: FloatArray,
    counts: IntArray,
    variables: IntArray,
    least: int,
) -> tuple[FloatArray, IntArray]:
    rows = np.flatnonzero(parent)
    squares, scores = parent[rows] ** 2, parent[rows] * residuals[rows]
    gains, places = np.zeros((len(variables), 5)), np.zeros((len(variables), 5), np.intp)
    # With b the parent and r the residual, each bin's sums of b², b²z, b²z², br and brz, and its rows.
    sums = np.empty((hinges.shape[1] + 1, 6))
    for q, j in enumerate(variables):
        sums[:] = 0
        values, bins = z[j], codes[j]
        for t, i in enumerate(rows):
            k, x = bins[i], values[i]
            sums[k, 0] += squares[t]
            sums[k, 1] += squares[t] * x
            sums[k, 2] += squares[t] * x * x
            sums[k, 3] += scores[t]
            sums[k, 4] += scores[t] * x
            sums[k, 5] += 1
        for k in range(counts[j] - 1, -1, -1):  # from here on, those of the bin and all above it
            for s in range(6):
                sums[k, s] += sums[k + 1, s]
        _best_knots(sums[: counts[j] + 1], hinges[j], gains[q], places[q], least)
    return gains, places


@compiled(error_model="numpy", nogil=True)
def _best_knots(sums: FloatArray, hinges: FloatArray, gains: FloatArray, places: IntArray, least: int) -> None:
    mass, first, second, score, moment, rows = sums[0]
    mean = first / mass
    spread, slope = second - first * mean, moment - mean * score
    if not spread > 1e-8 * mass:
        return
    bends = len(sums) > 2
    if bends:
        gains[LINE] = slope**2 / spread
    for k in range(len(sums) - 1):
        above, knot = sums[k + 1], hinges[k]
        if min(above[5], rows - above[5]) < least:
            continue
        # The step's score and sum of squares, given the parent; and then given its line too.
        own, size = above[3] - above[0] * score / mass, above[0] - above[0] ** 2 / mass
        step, hinge = own**2 / size if size > 1e-9 * mass else 0.0, 0.0
        if bends:
            along = above[1] - mean * above[0]
            if size - along**2 / spread > 1e-3 * size > 0:
                step = max(step, (own - along * slope / spread) ** 2 / (size - along**2 / spread))
            total, squares = above[1] - knot * above[0], above[2] - 2 * knot * above[1] + knot**2 * above[0]
            along = above[2] - knot * above[1] - mean * total
            size = squares - total**2 / mass - along**2 / spread
            if size > 1e-6 * squares > 0:
                hinge = (above[4] - knot * above[3] - total * score / mass - along * slope / spread) ** 2 / size
        for shape, mirror, gain in ((ABOVE, BELOW, step), (RISE, FALL, hinge)):
            if gain > (1 + 1e-7) * gains[shape]:  # rounding must not decide a tie
                gains[shape] = gains[mirror] = gain
                places[shape] = places[mirror] = k
