"""Stepwise regression on cross-products, by the sweep operator (Goodnight 1979), and its entry thresholds.

A term's gain is what it takes from the residual sum of squares. Its worth is its gain over its variance, a χ², less
its entry threshold: about −2 log of its prior odds, as in Chen and Chen's extended BIC (2008).
"""

from collections.abc import Sequence

import numpy as np

from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray
from gpsvar.outcome.terms import CURVE, LINE, TREATMENT, Product

MOST_MOVES = 60

# A term's threshold, before the prior has learnt anything, is the sum of these parts.
TERM = 6.0  # test_the_search_adds_nothing_to_noise
PIECE = 2.0  # for each piece
KNOT = 4.0  # for each knot that was chosen among several

# As many terms' worth of belief that all covariates are as likely
# (test_terms_that_are_found_help_to_find_weaker_ones_in_the_same_covariates).
NOVELTY = 4.0


def entry_thresholds(terms: Sequence[Product], chosen: Sequence[Product], knots: IntArray) -> FloatArray:
    """The χ² that each term must reach, given the others that are chosen and each variable's count of knots.

    The prior learns from the chosen terms: each lowers the threshold for all, and for its own covariates more.
    """
    present = set(chosen)
    uses = np.bincount([j for term in chosen for j in _covariates(term)], minlength=len(knots)).tolist()
    all_uses = sum(uses)
    prior_uses = NOVELTY / max(len(knots) - 1, 1)  # of each covariate

    costs, odds = [], []
    for term in terms:
        covariates = _covariates(term)
        itself = term in present  # which is no evidence for itself
        chance = 1.0 + len(chosen) - itself
        for j in covariates:
            chance *= (uses[j] - itself + prior_uses) / (all_uses - itself * len(covariates) + NOVELTY)
        odds.append(chance)

        cost = TERM + PIECE * len(term)
        for variable, shape, _ in term:
            cost += KNOT if shape not in (LINE, CURVE) and knots[variable] > 1 else 0
        costs.append(cost)
    return np.array(costs) - 2 * np.log(odds)


def _covariates(term: Product) -> set[int]:
    return {piece.variable for piece in term} - {TREATMENT}


class Stepwise:
    """A pool of columns, of which those `chosen` have been swept.

    For one that is not, `table` has its sum of squares and `scores` its product with the residuals, both given
    the chosen. For one that is, they have minus the variance of its coefficient, and the coefficient.
    """

    def __init__(self, table: FloatArray, scores: FloatArray, chosen: BoolArray, floors: FloatArray) -> None:
        """A column cannot enter unless the others leave more than its floor of it."""
        self.table = table
        self.scores = scores
        self.chosen = chosen
        self.floors = floors

    def run(self, thresholds: FloatArray, variances: FloatArray, total: float, room: int) -> int:
        """Drop, add and swap columns while that pays, and count those added, at most `room`.

        The variances fall along with the residual sum of squares, which starts at `total`.
        """
        left = total
        added = 0
        for _ in range(MOST_MOVES):
            gains = self.gains()
            current_variances = variances * max(left / total, 1e-6)
            worth = gains / current_variances - thresholds

            worth_of_dropping = np.where(self.chosen, -worth, 0)
            if worth_of_dropping.max() > 0:
                left += self._sweep(_first_best(worth_of_dropping))
                continue

            worth[self.chosen | (added >= room)] = 0
            swaps = self.swaps(gains, thresholds, current_variances)
            if swaps.size and swaps.max() > max(worth.max() * (1 + 1e-6), 1):
                leaving, entering = divmod(_first_best(swaps.ravel()), len(thresholds))
                left += self._sweep(np.flatnonzero(self.chosen)[leaving]) + self._sweep(entering)
            elif worth.max() > 0:
                left += self._sweep(_first_best(worth))
                added += 1
            else:
                break
        return added

    def gains(self) -> FloatArray:
        """What each column takes, or would take, from the residual sum of squares."""
        squares = np.diag(self.table)
        is_free = self.chosen | (squares > self.floors)
        return np.divide(self.scores**2, np.abs(squares), out=np.zeros(len(squares)), where=is_free)

    def worth(self, thresholds: FloatArray, variances: FloatArray) -> FloatArray:
        """Of adding each column, or of putting it in a chosen one's place if that is more."""
        gains = self.gains()
        return np.vstack([gains / variances - thresholds, self.swaps(gains, thresholds, variances)]).max(axis=0)

    def swaps(self, gains: FloatArray, thresholds: FloatArray, variances: FloatArray) -> FloatArray:
        """The worth of putting each column in the place of each chosen one, with a row for each of those."""
        # Each column's sum of squares and score, once a chosen one has left.
        slopes = self.table[self.chosen]
        diagonal = np.diag(self.table)
        moved = slopes / -diagonal[self.chosen, None]
        squares = diagonal + moved * slopes
        scores = self.scores + moved * self.scores[self.chosen, None]

        is_free = (squares > self.floors) & ~self.chosen
        change = np.divide(scores**2, squares, out=np.zeros(squares.shape), where=is_free) - gains[self.chosen, None]
        change /= np.where(change > 0, variances, variances[self.chosen, None])
        return np.where(is_free, change - thresholds + thresholds[self.chosen, None], -np.inf)

    def _sweep(self, j: int) -> float:
        """Move a column in or out, and give the change in the residual sum of squares."""
        row = self.table[j].copy()
        pivot = row[j]
        score = self.scores[j]
        slopes = row / pivot
        sign = -1 if self.chosen[j] else 1

        self.table -= np.outer(row, slopes)
        self.table[j] = self.table[:, j] = sign * slopes
        self.table[j, j] = -1 / pivot
        self.scores -= slopes * score
        self.scores[j] = sign * score / pivot
        self.chosen[j] = not self.chosen[j]
        return float(-(score**2) / pivot)


def _first_best(values: FloatArray) -> int:
    """Rounding must not choose between columns that would do the same."""
    return int(np.argmax(values >= (1 - 1e-6) * values.max()))
