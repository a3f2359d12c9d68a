"""Nearest candidates in a plane, where each has a cost of its own and must lie within reach along y.

A target at (t, u) is |t − x| + slope·|u − y| + cost from a candidate at (x, y). The targets are halved again and
again, and each half keeps only the candidates that could be nearest somewhere in its box: the filtering algorithm of
Kanungo and others (2002). scipy's k-d tree can neither keep to the reach nor list every tie.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpsvar.design.matching.nearest_on_line import Runs, Uses
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray
from gpsvar.numerics.compiling import compiled
from gpsvar.numerics.ties import TIE, expand, merge_ties

FEW_POOLS, FEW_TARGETS = 32, 128  # either makes it quicker to compare every pair than to halve again
STEP = 512  # targets that are compared with a pool at once

type Pool = tuple[float, float, float]  # x, y and cost


class Extent(NamedTuple):
    """Of some targets, along one axis."""

    low: float
    high: float
    mean: float


@dataclass(frozen=True, eq=False)
class Plane:
    """A search for targets at (t, u) among candidates at (x, y). Nothing is negative."""

    t: FloatArray
    u: FloatArray
    x: FloatArray
    y: FloatArray
    cost: FloatArray
    slope: float
    reach: float

    def uses(self, weights: FloatArray) -> Uses:
        """How much each candidate is used by targets with these weights."""
        order, starts, received, (unmatched, pairs), _ = self._search(weights, record=False)
        return Uses(order, np.repeat(received, np.diff(starts)), int(unmatched), int(pairs))

    def pairs(self, n: int) -> tuple[IntArray, IntArray, FloatArray]:
        """Target, candidate and share of every match among the n targets."""
        order, starts, _, _, (target, pool, rivals) = self._search(np.arange(float(n)), record=True)
        match, member = expand(starts[pool], starts[pool + 1])
        return target[match], order[member], 1 / rivals[match]

    def _search(
        self, weights: FloatArray, *, record: bool
    ) -> tuple[IntArray, IntArray, FloatArray, IntArray, IntArray]:
        """The candidates in order, where each pool of identical ones starts, and what the search finds."""
        x = merge_ties(self.x, TIE * self.slope, TIE)
        order = np.argsort(x)
        if not np.diff(x[order]).all():  # the slower sort is seldom needed
            order = np.lexsort((self.y, self.cost, x))
        points = np.stack([x, self.y, self.cost])[:, order]
        starts = np.flatnonzero(np.concatenate([[True], np.diff(points).any(axis=0), [True]]))
        pools = np.vstack([points.take(starts[:-1], axis=1), np.arange(len(starts) - 1)])
        targets = np.stack([self.t, self.u, weights])
        received, counts, found = _filter(targets, pools, np.diff(starts), self.slope, self.reach, record)
        return order, starts, received, counts, found.reshape(-1, 3).T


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
def _filter(
    targets: FloatArray, pools: FloatArray, sizes: IntArray, slope: float, reach: float, record: bool
) -> tuple[FloatArray, IntArray, IntArray]:
    """The weight that each member of a pool receives, and the numbers of targets unmatched and of pairs.

    `targets` has rows for t, u and the weights, and is shuffled. `pools` has them for x, y, cost and their numbers.
    With `record`, the weights are the targets' numbers, and it lists (target, pool, tied candidates) for each match.
    """
    received, counts = np.zeros(len(sizes)), np.zeros(2, np.intp)
    found = [0][:0]  # empty, with a type that numba can see

    def give(place: int, pool: int, rivals: int) -> None:
        received[pool] += targets[2, place] / rivals
        counts[1] += sizes[pool]
        if record:
            found.extend((int(targets[2, place]), pool, rivals))

    waiting = [(0, targets.shape[1], pools, False)]
    while waiting:
        start, stop, near, compared = waiting.pop()  # once `compared`, only close calls are left
        t, u = _extent(targets[0, start:stop]), _extent(targets[1, start:stop])
        near = _contenders(near, t, u, slope, reach)
        if not near.size:
            counts[0] += stop - start
        elif t.low == t.high and u.low == u.high:
            tied = near[3].astype(np.intp)
            rivals = sizes[tied].sum()
            for place in range(start, stop):
                for pool in tied:
                    give(place, pool, rivals)
        elif not compared and (near.shape[1] <= FEW_POOLS or stop - start <= FEW_TARGETS):
            unsettled = start
            for k, pool in enumerate(
                _clear_winners(targets[0, start:stop], targets[1, start:stop], near, slope, reach)
            ):
                if pool >= 0:
                    give(start + k, pool, sizes[pool])
                else:
                    _swap(targets, start + k, unsettled)
                    unsettled += 1
            if unsettled > start:
                waiting.append((start, unsettled, near, True))
        else:
            along_u = u.high - u.low > reach or slope * (u.high - u.low) >= t.high - t.low
            middle = _partition(targets, start, stop, int(along_u), u if along_u else t)
            waiting.extend(((start, middle, near, compared), (middle, stop, near, compared)))
    return received, counts, np.array(found, np.intp)


@compiled(fastmath=True)
def _extent(values: FloatArray) -> Extent:
    """Floats that are not negative have the order of their bits, whose extremes get vector instructions."""
    bits = values.view(np.int64)
    low, high, total = bits[0], bits[0], 0.0
    for i in range(len(values)):
        low, high, total = min(low, bits[i]), max(high, bits[i]), total + values[i]
    first, last = np.int64(low).view(np.float64), np.int64(high).view(np.float64)
    return Extent(first, last, _clip(total / len(values), first, last))


@compiled()
def _partition(targets: FloatArray, start: int, stop: int, axis: int, extent: Extent) -> int:
    """Put first the targets up to the mean along an axis, and say where the others start. Neither part is empty."""
    low = targets[axis, start:stop] <= (extent.mean if extent.mean < extent.high else extent.low)
    count = int(np.count_nonzero(low))
    early, late = _places(~low[:count]), _places(low[count:])
    for k in range(len(early)):
        _swap(targets, start + early[k], start + count + late[k])
    return start + count


@compiled()
def _places(mask: BoolArray) -> IntArray:
    """As `flatnonzero`, with no branch to guess."""
    places, count = np.empty(len(mask), np.intp), 0
    for j in range(len(mask)):
        places[np.uintp(count)] = j
        count += mask[j]
    return places[:count]


@compiled(inline="always")
def _swap(targets: FloatArray, first: int, second: int) -> None:
    i, j = np.uintp(first), np.uintp(second)  # which spares numba the test for a negative index
    for row in range(3):
        targets[row, i], targets[row, j] = targets[row, j], targets[row, i]


@compiled()
def _contenders(pools: FloatArray, t: Extent, u: Extent, slope: float, reach: float) -> FloatArray:
    """The pools in reach of a box, less those that lose all over it to the one nearest its mean.

    If the box is a point, they are the nearest and all that tie with it.
    """
    x, y, cost = pools[0], pools[1], pools[2]
    best = 0.0, 0.0, np.inf  # of those within reach of all the box
    for j in range(len(x)):
        if _lag(t.mean, u.mean, (x[j], y[j], cost[j]), best, slope) < 0 and u.high - reach <= y[j] <= u.low + reach:
            best = x[j], y[j], cost[j]
    kept = np.empty(len(x), np.bool_)
    for j in range(len(x)):  # a pool lags least at the box's nearest point to it
        lag = _lag(_clip(x[j], t.low, t.high), _clip(y[j], u.low, u.high), (x[j], y[j], cost[j]), best, slope)
        kept[j] = (
            (lag <= TIE * (max(x[j], best[0]) + best[2] + slope)) & (u.low - reach <= y[j]) & (y[j] <= u.high + reach)
        )
    places = _places(kept)
    near = np.empty((4, len(places)))
    for row in range(4):
        for k in range(len(places)):
            near[row, k] = pools[row, np.uintp(places[k])]
    return near


@compiled(inline="always")
def _lag(t: float, u: float, own: Pool, other: Pool, slope: float) -> float:
    """How much further a target is from one pool than another. It is moved between them, lest it drown their gap."""
    t = _clip(t, min(own[0], other[0]), max(own[0], other[0]))
    u = _clip(u, min(own[1], other[1]), max(own[1], other[1]))
    return abs(t - own[0]) - abs(t - other[0]) + slope * (abs(u - own[1]) - abs(u - other[1])) + (own[2] - other[2])


@compiled(inline="always")
def _clip(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


@compiled()
def _clear_winners(t: FloatArray, u: FloatArray, pools: FloatArray, slope: float, reach: float) -> IntArray:
    """Each target's nearest pool, or −1 if it has none or another comes close. Many targets go in step."""
    winners = np.empty(len(t), np.intp)
    least, second = np.empty(STEP), np.empty(STEP)
    for first in range(0, len(t), STEP):
        ts, us, winner = t[first : first + STEP], u[first : first + STEP], winners[first : first + STEP]
        least[:], second[:] = np.inf, np.inf
        for j in range(pools.shape[1]):
            x, y, cost, pool = pools[0, j], pools[1, j], pools[2, j], int(pools[3, j])
            for i in range(len(ts)):
                distance = abs(ts[i] - x) + slope * abs(us[i] - y) + cost
                distance = distance if (us[i] - reach <= y) & (y <= us[i] + reach) else np.inf
                winner[i] = pool if distance < least[i] else winner[i]
                least[i], second[i] = min(least[i], distance), min(second[i], max(least[i], distance))
        for i in range(len(ts)):
            winner[i] = winner[i] if second[i] > least[i] + 4 * TIE * (least[i] + ts[i] + slope) else -1
    return winners
