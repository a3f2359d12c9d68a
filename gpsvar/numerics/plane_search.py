"""Nearest candidates in a plane, where each has a cost of its own and must lie within reach along y.

A target at (t, u) is |t − x| + slope·|u − y| + cost from a candidate at (x, y). Within one quadrant
around the target this is a term of the target's plus a key of the candidate's, cost ± x ± slope·y, so the
least key wins. The targets are swept in order of u, and a binary tree over x holds the least keys of the
candidates in reach. scipy's k-d tree can neither keep to the reach nor list every tie.
"""

from dataclasses import dataclass

import numpy as np

from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.compiling import compiled
from gpsvar.numerics.line_search import Runs
from gpsvar.numerics.ties import TIE, expand, merge_ties

# A quadrant is numbered by the sum of two of these: the candidate's side of the target along y, and along x.
BELOW, ABOVE = 0, 1
LEFT, RIGHT = 0, 2


@dataclass(frozen=True, eq=False)
class Plane:
    """A search for targets at (t, u), sorted by u, among candidates at (x, y). Nothing is negative."""

    t: FloatArray
    u: FloatArray
    x: FloatArray
    y: FloatArray
    cost: FloatArray
    slope: float
    reach: float

    def uses(self, weights: FloatArray) -> tuple[IntArray, FloatArray, int]:
        """The candidates, the weight that each receives, and the number of targets left unmatched."""
        order, starts, received, unmatched, _ = self._search(weights, record=False)
        return order, np.repeat(received, np.diff(starts)), unmatched

    def pairs(self, n: int) -> tuple[IntArray, IntArray, FloatArray]:
        """Target, candidate and share of every match among the n targets."""
        order, starts, _, _, (target, pool, rivals) = self._search(np.ones(n), record=True)
        match, member = expand(starts[pool], starts[pool + 1])
        return target[match], order[member], 1 / rivals[match]

    def _search(self, weights: FloatArray, *, record: bool) -> tuple[IntArray, IntArray, FloatArray, int, IntArray]:
        """The candidates in order, where each pool of identical ones starts, and what the sweep finds."""
        x = merge_ties(self.x, TIE * self.slope, TIE)
        order = np.lexsort((self.y, self.cost, x))
        points = np.stack([x, self.y, self.cost])[:, order]
        starts = np.flatnonzero(np.concatenate([[True], np.diff(points).any(axis=0), [True]]))
        x, y, cost = np.ascontiguousarray(points[:, starts[:-1]])
        pools = x, y, cost, np.diff(starts), np.argsort(y)
        received, unmatched, found = _sweep(self.t, self.u, weights, *pools, self.slope, self.reach, record)
        return order, starts, received, unmatched, found.reshape(-1, 3).T


def cheapest_in_reach(u: FloatArray, y: FloatArray, cost: FloatArray, reach: float) -> Runs:
    """The search where cost alone counts. Thousands may then tie, too many to list for each target."""
    order = np.argsort(y)
    start, stop = u.searchsorted(y[order] - reach), u.searchsorted(y[order] + reach, side="right")
    cost = cost[order]
    # A candidate gives up the targets that a cheaper one on either side can reach.
    start, stop = -_give_way(cost[::-1].copy(), -stop[::-1], -start[::-1])[::-1], _give_way(cost, start, stop)
    used = start < stop
    return Runs(order[used], start[used], stop[used])


@compiled()
def _give_way(cost: FloatArray, start: IntArray, stop: IntArray) -> IntArray:
    """Each run's stop, cut back to the start of the next run that costs less."""
    stop, waiting = stop.copy(), [0]
    for k in range(1, len(cost)):
        while waiting and cost[waiting[-1]] > cost[k]:
            j = waiting.pop()
            stop[j] = min(stop[j], start[k])
        waiting.append(k)
    return stop


@compiled(nogil=True)
def _sweep(
    t: FloatArray,
    u: FloatArray,
    weights: FloatArray,
    x: FloatArray,
    y: FloatArray,
    cost: FloatArray,
    sizes: IntArray,
    by_y: IntArray,
    slope: float,
    reach: float,
    record: bool,
) -> tuple[FloatArray, int, IntArray]:
    """The weight that each member of a pool receives, and the number of targets unmatched.

    The pools are sorted by x. With `record`, also lists (target, pool, tied candidates) for each match.
    """
    m = len(x)
    leaves = 1
    while leaves <= m:  # a spare leaf stands for the place beyond the last pool
        leaves *= 2
    tree = np.full((2 * leaves, 4), np.inf)
    ranks = _ranks(np.concatenate((x, np.full(leaves - m, np.inf))), t)
    received, unmatched = np.zeros(m), 0
    found = [0][:0]  # empty, with a type that numba can see
    tied, stack = np.empty(m, np.intp), np.empty(64, np.intp)
    entered = passed = gone = 0
    for i in range(len(t)):
        # As the sweep rises, a pool comes into reach above it, passes below it, and drops out of reach.
        # With no slope the two sides are alike, and it stays on the first.
        while entered < m and y[by_y[entered]] <= u[i] + reach:
            j = by_y[entered]
            _set_keys(tree, leaves + j, ABOVE, x[j], cost[j] + slope * y[j])
            entered += 1
        while slope and passed < m and y[by_y[passed]] <= u[i]:
            j = by_y[passed]
            _set_keys(tree, leaves + j, ABOVE, x[j], np.inf)
            _set_keys(tree, leaves + j, BELOW, x[j], cost[j] - slope * y[j])
            passed += 1
        while gone < m and y[by_y[gone]] < u[i] - reach:
            _set_keys(tree, leaves + by_y[gone], BELOW if slope else ABOVE, 0.0, np.inf)
            gone += 1
        if gone == entered:
            unmatched += 1
            continue
        place = leaves + ranks[i]
        keys = _least_keys(tree, place)
        rise = slope * u[i]
        distances = keys[0] + t[i] + rise, keys[1] + t[i] - rise, keys[2] - t[i] + rise, keys[3] - t[i] - rise
        nearest = min(distances)
        count = 0
        for quadrant in range(4):
            if distances[quadrant] <= nearest + TIE * (nearest + t[i] + slope):
                limit = keys[quadrant] + TIE * (abs(keys[quadrant]) + slope)
                count = _collect(tree, place, quadrant, limit, stack, tied, count)
        rivals = 0
        for k in range(count):
            rivals += sizes[tied[k]]
        for k in range(count):
            received[tied[k]] += weights[i] / rivals
            if record:
                found.extend((i, tied[k], rivals))
    return received, unmatched, np.array(found, np.intp)


@compiled(inline="always")
def _set_keys(tree: FloatArray, node: int, side: int, x: float, offset: float) -> None:
    """Change a leaf's keys on one side along y, and the least keys of the nodes over it."""
    left, right = offset - x, offset + x
    while node:
        tree[node, side + LEFT], tree[node, side + RIGHT] = left, right
        left, right = min(left, tree[node ^ 1, side + LEFT]), min(right, tree[node ^ 1, side + RIGHT])
        node >>= 1


@compiled()
def _ranks(ordered: FloatArray, values: FloatArray) -> IntArray:
    """`searchsorted` in a power of two of values. Many searches go in step, so none waits for memory."""
    ranks = np.zeros(len(values), np.intp)
    for first in range(0, len(values), 256):
        rank, value = ranks[first : first + 256], values[first : first + 256]
        step = len(ordered) >> 1
        while step:
            for i in range(len(rank)):
                rank[i] += step * (ordered[rank[i] + step - 1] < value[i])
            step >>= 1
    return ranks


@compiled(inline="always")
def _least_keys(tree: FloatArray, node: int) -> tuple[float, float, float, float]:
    """The least key in each quadrant around a leaf, which itself counts as on the right."""
    k0, k1, k2, k3 = np.inf, np.inf, tree[node, 2], tree[node, 3]
    while node > 1:
        sibling = node ^ 1
        hide_left, hide_right = (0.0, np.inf) if node & 1 else (np.inf, 0.0)
        k0, k1 = min(k0, tree[sibling, 0] + hide_left), min(k1, tree[sibling, 1] + hide_left)
        k2, k3 = min(k2, tree[sibling, 2] + hide_right), min(k3, tree[sibling, 3] + hide_right)
        node >>= 1
    return k0, k1, k2, k3


@compiled(inline="always")
def _collect(
    tree: FloatArray, node: int, quadrant: int, limit: float, stack: IntArray, tied: IntArray, count: int
) -> int:
    """Add to the `count` pools in `tied` those in a quadrant around a leaf with keys up to `limit`."""
    leaves, on_right = len(tree) >> 1, quadrant >> 1
    stack[0], top = node, on_right & (tree[node, quadrant] <= limit)
    while node > 1:
        stack[top] = node ^ 1
        top += ((node ^ on_right) & 1) & (tree[node ^ 1, quadrant] <= limit)
        node >>= 1
    while top:
        top -= 1
        node = stack[top]
        while node < leaves:
            node = 2 * node + (tree[2 * node, quadrant] > limit)
            stack[top] = node ^ 1
            top += tree[node ^ 1, quadrant] <= limit
        tied[count] = node - leaves
        count += 1
    return count
