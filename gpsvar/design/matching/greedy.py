"""Greedy matching without replacement: each choice depends on all before it, so it is a compiled loop."""

import numpy as np

from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.compiling import compiled
from gpsvar.numerics.ties import NEGLIGIBLE


@compiled(nogil=True, boundscheck=True)
def take_greedily(
    targets: FloatArray,
    target_sizes: IntArray,
    candidates: FloatArray,
    candidate_sizes: IntArray,
    rounds: int,
    reach: float,
    tolerance: float,
) -> tuple[IntArray, IntArray, IntArray, FloatArray]:
    """In each round, every pool of targets from the highest down takes as many units as it has members.

    Both kinds of pool are sorted. Two pools that are equally near give in proportion to what they have left.
    Returns the targets' pool, the candidates' pool, the round and the number of units, for each taking.
    """
    values = np.concatenate((np.array([-np.inf]), candidates, np.array([np.inf])))
    stock = np.concatenate((np.zeros(1), candidate_sizes.astype(np.float64), np.zeros(1)))
    # A pool with units left points to itself, and an empty one towards the next that may have some.
    down, up = np.arange(len(values)), np.arange(len(values))
    # A step takes from at most two pools. It empties them, or ends a turn that took at least one unit.
    most = len(candidates) + 2 * min(rounds * len(targets), int(candidate_sizes.sum()))
    source, sink, round_of = np.empty((3, most), np.intp)
    taken, count = np.empty(most), 0
    for round_ in range(rounds):
        place, before = len(candidates), count
        for i in range(len(targets) - 1, -1, -1):
            while values[place] > targets[i]:
                place -= 1
            wanted = float(target_sizes[i])
            while wanted > NEGLIGIBLE:
                below, above = _follow(down, place), _follow(up, place + 1)
                gap_below, gap_above = targets[i] - values[below], values[above] - targets[i]
                limit = min(gap_below + tolerance, gap_above + tolerance, reach)
                offers = stock[below] * (gap_below <= limit), stock[above] * (gap_above <= limit)
                total = offers[0] + offers[1]
                if total == 0:
                    break
                amount = min(wanted, total)
                wanted -= amount
                for j, offer in (below, offers[0]), (above, offers[1]):
                    if offer > 0:
                        source[count], sink[count], round_of[count] = i, j - 1, round_
                        taken[count] = offer if amount == total else amount * (offer / total)
                        stock[j] -= taken[count]
                        count += 1
                        if stock[j] <= NEGLIGIBLE:
                            down[j], up[j] = j - 1, j + 1
        if count == before:
            break
    return source[:count], sink[:count], round_of[:count], taken[:count]


@compiled(inline="always")
def _follow(pointers: IntArray, j: int) -> int:
    """The pool at the end of a chain of pointers, which is halved for next time."""
    while pointers[j] != j:
        pointers[j] = pointers[pointers[j]]
        j = pointers[j]
    return j
