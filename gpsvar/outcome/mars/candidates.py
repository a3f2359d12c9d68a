"""Which terms a round of the search tries.

A candidate is a parent times one more piece, or a chosen term with one piece moved or dropped. To find the best
piece, each variable is cut into bins, so that one histogram scores all its knots.
"""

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
PARENTS = 30  # that are scanned in a round, besides the constant and the treatment
VARIABLES = 12, 4  # the best for a parent of under two pieces, and for a longer one
POOL = 120  # of the parents' children, that go on to be tried
SCREEN = 3.0  # the least gain of a candidate
SLACK = 9.0  # how far it may fall short of its threshold
BINS = 255
NEARBY = (-16, -4, -1, 1, 4, 16)  # bins. Without them Nie and Wager's benchmark is covered a little less often
LEAST_SUPPORT = 10  # rows in a term, and on each side of a knot (test_a_knot_leaves_ten_rows_on_each_side)


class Proposals:
    """New terms, each one piece away from a parent. As in Fast MARS (Friedman 1993), fruitful parents come first."""

    def __init__(self, variables: Variables, knots: Knots) -> None:
        self.variables = variables
        self.knots = knots
        self.last_gain: dict[Product, float] = {}  # of each parent that has been scanned

        # The functions of the treatment by which a term may be multiplied.
        self.treatments = [Piece(TREATMENT, CURVE)] if variables.curve else []
        if variables.arms:
            self.treatments += variables.arms
        elif knots.counts[TREATMENT]:
            plain = knots.plain(TREATMENT)
            self.treatments += [plain, plain._replace(shape=BELOW)] if plain.shape == ABOVE else [plain]

    def of(
        self,
        terms: Sequence[Product],
        root: FloatArray,
        residuals: FloatArray,
        without_each: FloatArray,
        strongest: IntArray,
        with_treatment: bool,
    ) -> list[Product]:
        """The candidates for a round, simplest first, given the `terms` that are chosen.

        Rows count with the square of `root`. The `residuals` are times that root and in standard deviations, and
        `without_each` has them for the model less each of its terms. `strongest` has the covariates in order.
        """
        treatments = self.treatments if with_treatment else []
        scanned = self.knots.scanned
        if not with_treatment:
            scanned = scanned[scanned != TREATMENT]

        parents = self._parents(terms, strongest, treatments)
        found = set(self._children(terms, parents, scanned, root, residuals))
        found.update(self._moved(terms, root, without_each))
        for term in terms:
            found.update(_less_one(term))
            if not treatment_part(term):
                found.update(times(term, piece) for piece in treatments)
        return sorted(filter(_is_allowed, found.difference(terms)), key=lambda term: (len(term), term))

    def _parents(self, terms: Sequence[Product], strongest: IntArray, treatments: list[Piece]) -> list[Product]:
        roots = [(), *((piece,) for piece in treatments)]
        singles = [term for term in terms if len(term) == 1]
        parents = [
            *terms,
            *(less for term in terms for less in _less_one(term)),
            *(times(term, piece) for term in singles for piece in treatments[: len(self.variables.treatments)]),
            *((self.knots.plain(j),) for j in strongest.tolist()),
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
        gain_of: dict[Product, float] = {}
        for parent, column in zip(parents, self.variables.evaluate(parents), strict=True):
            gains, places = self.knots.scan(column * root, residuals, scanned)
            gains = gains.round(5)  # so that rounding does not order equals
            if not parent:  # with the main effects there, a mirror image would add the same
                gains[:, [BELOW, FALL]] = 0
            self.last_gain[parent] = gains.max(initial=0)

            best = np.argsort(-gains.max(axis=1), kind="stable")[: VARIABLES[len(parent) >= 2]]
            for k in best.tolist():
                for shape, gain in enumerate(gains[k].tolist()):
                    if gain > SCREEN:
                        piece = self.knots.piece(int(scanned[k]), shape, places[k, shape])
                        gain_of[times(parent, piece)] = gain

        children = list(gain_of)
        worth = np.fromiter(gain_of.values(), float) - entry_thresholds(children, terms, self.knots.counts)
        best = np.argsort(-worth, kind="stable")[:POOL]
        # The more terms there are, the more a gain that ignores them may fall short of the true one.
        return [children[k] for k in best[worth[best] > -SLACK - 2 * len(terms)]]

    def _moved(self, terms: Sequence[Product], root: FloatArray, without_each: FloatArray) -> Iterator[Product]:
        """Each term with one piece's knot sought again, or its shape changed.

        That scan ignores the variable's other knots, so a lone step or hinge is tried a little to each side too.
        """
        for term, residuals in zip(terms, without_each, strict=True):
            if len(term) == 1 and term[0].shape != LINE:
                yield from ((piece,) for piece in self.knots.beside(term[0]))

            rests = _less_one(term)
            for (j, shape, _), rest, column in zip(term, rests, self.variables.evaluate(rests), strict=True):
                if self.knots.counts[j] <= 1 or shape == CURVE:
                    continue
                (gains,), (places,) = self.knots.scan(column * root, residuals, np.array([j]))
                for new_shape in {LINE, shape, int(gains.round(5).argmax())}:
                    if gains[new_shape] > 0:
                        yield times(rest, self.knots.piece(j, new_shape, places[new_shape]))


def _is_allowed(term: Product) -> bool:
    """A step is not multiplied by more of its own variable, which would patch a misplaced knot and keep it there."""
    variables = [piece.variable for piece in term]
    patched = any(shape in (ABOVE, BELOW) and variables.count(j) > 1 for j, shape, _ in term)
    return 0 < len(covariate_part(term)) <= DEGREE and not patched


def _less_one(term: Product) -> list[Product]:
    return [term[:k] + term[k + 1 :] for k in range(len(term))]


class Knots:
    """Each variable's possible knots: one between each of its bins and the next."""

    def __init__(self, variables: Variables) -> None:
        self.z = variables.evaluate([(Piece(j),) for j in range(variables.searched)])
        width, n = self.z.shape
        self.bins = np.empty((width, n), np.uint8)
        self.counts = np.empty(width, np.intp)  # of each variable's knots
        self.hinges = np.zeros((width, BINS))
        self.steps = np.zeros((width, BINS))

        for j, z in enumerate(self.z):
            ordered = np.sort(z)
            last = np.flatnonzero(ordered[1:] > ordered[:-1])  # the last row of each value but the highest
            if len(last) > BINS:
                last = last[np.unique(np.searchsorted(last[:-1], np.arange(1, BINS) * n // BINS))]
            count = len(last)
            self.counts[j] = count
            self.hinges[j, :count] = ordered[last]
            # A step lies between two values, so that rounding cannot move a row across it.
            self.steps[j, :count] = (ordered[last] + ordered[last + 1]) / 2
            self.bins[j] = count_below(self.steps[j, :count], z)

        self.scanned = np.arange(width)
        if variables.arms:  # which have no order to cut
            self.scanned = self.scanned[1:]
            self.counts[TREATMENT] = 1

    def scan(self, parent: FloatArray, residuals: FloatArray, variables: IntArray) -> tuple[FloatArray, IntArray]:
        """For each variable and shape, what it would take from the sum of squares, and at which bin.

        A gain allows for the parent and for its product with the variable, and not for the model's other terms.
        """
        return _scan(parent, residuals, self.z, self.bins, self.hinges, self.counts, variables, LEAST_SUPPORT)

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


# With b the parent and r the residual, a histogram has these sums for each bin.
BB, BBZ, BBZZ, BR, BRZ, ROWS = range(6)


@compiled(error_model="numpy", nogil=True)
def _scan(
    parent: FloatArray,
    residuals: FloatArray,
    z: FloatArray,
    bins: FloatArray,
    hinges: FloatArray,
    counts: IntArray,
    variables: IntArray,
    least_support: int,
) -> tuple[FloatArray, IntArray]:
    rows = np.flatnonzero(parent)
    squares = parent[rows] ** 2
    scores = parent[rows] * residuals[rows]
    gains = np.zeros((len(variables), FALL + 1))
    places = np.zeros((len(variables), FALL + 1), np.intp)

    sums = np.empty((hinges.shape[1] + 1, ROWS + 1))
    for q, j in enumerate(variables):
        sums[:] = 0
        values, own_bins = z[j], bins[j]
        for t, i in enumerate(rows):
            k, x = own_bins[i], values[i]
            sums[k, BB] += squares[t]
            sums[k, BBZ] += squares[t] * x
            sums[k, BBZZ] += squares[t] * x * x
            sums[k, BR] += scores[t]
            sums[k, BRZ] += scores[t] * x
            sums[k, ROWS] += 1
        for k in range(counts[j] - 1, -1, -1):  # from here on, those of the bin and all above it
            for s in range(ROWS + 1):
                sums[k, s] += sums[k + 1, s]
        _best_knots(sums[: counts[j] + 1], hinges[j], gains[q], places[q], least_support)
    return gains, places


@compiled(error_model="numpy", nogil=True)
def _best_knots(sums: FloatArray, hinges: FloatArray, gains: FloatArray, places: IntArray, least_support: int) -> None:
    """Fill in each shape's best gain and its place. A gain is a squared score over a sum of squares."""
    # The variable's line, given the parent.
    mass, score, rows = sums[0, BB], sums[0, BR], sums[0, ROWS]
    mean = sums[0, BBZ] / mass
    line_squares = sums[0, BBZZ] - sums[0, BBZ] * mean
    line_score = sums[0, BRZ] - mean * score
    if not line_squares > 1e-8 * mass:
        return
    can_bend = len(sums) > 2
    if can_bend:
        gains[LINE] = line_score**2 / line_squares

    for k in range(len(sums) - 1):
        above, knot = sums[k + 1], hinges[k]
        if min(above[ROWS], rows - above[ROWS]) < least_support:
            continue

        # The step, given the parent.
        step_score = above[BR] - above[BB] * score / mass
        step_squares = above[BB] - above[BB] ** 2 / mass
        step_gain = step_score**2 / step_squares if step_squares > 1e-9 * mass else 0.0
        hinge_gain = 0.0

        if can_bend:
            # The step, given the line too.
            with_line = above[BBZ] - mean * above[BB]
            left = step_squares - with_line**2 / line_squares
            if left > 1e-3 * step_squares > 0:
                step_gain = max(step_gain, (step_score - with_line * line_score / line_squares) ** 2 / left)

            # The hinge, given both.
            with_parent = above[BBZ] - knot * above[BB]
            with_line = above[BBZZ] - knot * above[BBZ] - mean * with_parent
            hinge_squares = above[BBZZ] - 2 * knot * above[BBZ] + knot**2 * above[BB]
            left = hinge_squares - with_parent**2 / mass - with_line**2 / line_squares
            if left > 1e-6 * hinge_squares > 0:
                hinge_score = above[BRZ] - knot * above[BR] - with_parent * score / mass
                hinge_gain = (hinge_score - with_line * line_score / line_squares) ** 2 / left

        for shape, mirror, gain in ((ABOVE, BELOW, step_gain), (RISE, FALL, hinge_gain)):
            if gain > (1 + 1e-7) * gains[shape]:  # rounding must not decide a tie
                gains[shape] = gains[mirror] = gain
                places[shape] = places[mirror] = k
