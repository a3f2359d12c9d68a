"""Stepwise regression on cross-products, by the sweep operator (Goodnight 1979)."""

from collections.abc import Sequence

import numpy as np

from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray
from gpsvar.outcome.terms import CURVE, LINE, TREATMENT, Product

MOST_MOVES = 60


class Stepwise:
    """A pool of columns, of which those `chosen` have been swept.

    For one that is not, `table` has its sum of squares and `scores` its product with the residuals, both given
    the chosen. For one that is, they have minus the variance of its coefficient, and the coefficient.
    """

    def __init__(self, table: FloatArray, scores: FloatArray, chosen: BoolArray, floors: FloatArray) -> None:
        """A column cannot enter unless the others leave more than its floor of it."""
        self.table, self.scores, self.chosen, self.floors = table, scores, chosen, floors

    def gains(self) -> FloatArray:
        """What each column takes, or would take, from the residual sum of squares."""
        size = np.diag(self.table)
        free = self.chosen | (size > self.floors)
        return np.divide(self.scores**2, np.abs(size), out=np.zeros(len(size)), where=free)

    def worth(self, bars: FloatArray, variances: FloatArray) -> FloatArray:
        """Of adding each column, or of putting it in a chosen one's place if that is more."""
        gains = self.gains()
        return np.vstack([gains / variances - bars, self.swaps(gains, bars, variances)]).max(axis=0)

    def run(self, bars: FloatArray, variances: FloatArray, total: float, room: int) -> int:
        """Drop, add and swap columns while that pays, and count those added, at most `room`.

        A column is worth its gain over its variance, less its bar. The variances fall along with the residual sum
        of squares, which starts at `total`.
        """
        left, added = total, 0
        for _ in range(MOST_MOVES):
            gains, scale = self.gains(), max(left / total, 1e-6)
            worth = gains / (variances * scale) - bars
            if (losses := np.where(self.chosen, -worth, 0)).max() > 0:
                left += self._sweep(_first_best(losses))
                continue
            worth[self.chosen | (added >= room)] = 0
            swaps = self.swaps(gains, bars, variances * scale)
            if swaps.size and swaps.max() > max(worth.max() * (1 + 1e-6), 1):
                leaving, entering = divmod(_first_best(swaps.ravel()), len(bars))
                left += self._sweep(np.flatnonzero(self.chosen)[leaving]) + self._sweep(entering)
            elif worth.max() > 0:
                left, added = left + self._sweep(_first_best(worth)), added + 1
            else:
                break
        return added

    def swaps(self, gains: FloatArray, bars: FloatArray, variances: FloatArray) -> FloatArray:
        """The worth of putting each column in the place of each chosen one."""
        slopes, size = self.table[self.chosen], np.diag(self.table)
        moved = slopes / -size[self.chosen, None]
        size, scores = size + moved * slopes, self.scores + moved * self.scores[self.chosen, None]
        free = (size > self.floors) & ~self.chosen
        change = np.divide(scores**2, size, out=np.zeros(size.shape), where=free) - gains[self.chosen, None]
        change /= np.where(change > 0, variances, variances[self.chosen, None])
        return np.where(free, change - bars + bars[self.chosen, None], -np.inf)

    def _sweep(self, j: int) -> float:
        """Move a column in or out, and give the change in the residual sum of squares."""
        row, score, sign = self.table[j].copy(), self.scores[j], -1 if self.chosen[j] else 1
        slopes = row / row[j]
        self.table -= np.outer(row, slopes)
        self.scores -= slopes * score
        self.table[j] = self.table[:, j] = sign * slopes
        self.table[j, j], self.scores[j], self.chosen[j] = -1 / row[j], sign * score / row[j], sign > 0
        return float(-(score**2) / row[j])


def _first_best(values: FloatArray) -> int:
    """Rounding must not choose between columns that would do the same."""
    return int(np.argmax(values >= (1 - 1e-6) * values.max()))


# The χ² that a term must reach: about −2 log of its prior odds, as in Chen and Chen's extended BIC (2008).


TERM, PIECE, KNOT, WITH_TREATMENT = 6.0, 2.0, 4.0, 1.0
NOVELTY = 4.0  # as many terms' worth of belief that all covariates are as likely
LOWEST = 4.0


def entry_thresholds(terms: Sequence[Product], chosen: Sequence[Product], knots: IntArray) -> FloatArray:
    """Each term's bar, given the others that are chosen and each variable's count of knots.

    The prior learns from the chosen terms: each of them lowers the bar for all, and for its own covariates more.
    """
    present = set(chosen)
    uses = np.bincount([j for term in chosen for j in _covariates(term)], minlength=len(knots)).tolist()
    total, share, result = sum(uses), NOVELTY / max(len(knots) - 1, 1), []
    for term in terms:
        covariates, own = _covariates(term), term in present
        odds, bar = 1.0 + len(chosen) - own, TERM
        for j in covariates:
            odds *= (uses[j] - own + share) / (total - own * len(covariates) + NOVELTY)
        for variable, shape, _ in term:
            bar += WITH_TREATMENT if variable == TREATMENT else PIECE
            bar += KNOT if shape not in (LINE, CURVE) and knots[variable] > 1 else 0
        result.append((bar, odds))
    fixed, chances = np.reshape(result, (-1, 2)).T
    return np.maximum(fixed - 2 * np.log(chances), LOWEST)


def _covariates(term: Product) -> set[int]:
    return {piece.variable for piece in term} - {TREATMENT}
