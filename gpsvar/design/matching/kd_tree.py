"""A k-d tree (Friedman, Bentley and Finkel 1977), and compiled loops in which targets take their nearest from it.

A point's first coordinate is its score, which must be within `reach` of its match's. The distance is Euclidean in
the others. A point of the tree is a pool, with a `stock` of identical units. `done` counts the turns taken.
"""

from typing import NamedTuple

import numpy as np

from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.compiling import compiled
from gpsvar.numerics.ties import NEGLIGIBLE

LEAF = 128  # a leaf is scanned with vector instructions, which is quicker than more boxes


class BoxTree(NamedTuple):
    """Node 1 is the root, node i has the children 2i and 2i + 1, and the later half of the nodes are leaves."""

    points: FloatArray  # a row for each coordinate, with the points of each leaf side by side
    order: IntArray  # which of the given points each of those is
    edges: IntArray  # where each leaf starts, followed by the number of points
    low: FloatArray  # for each node, the corners of its box
    high: FloatArray


def box_tree(points: FloatArray, scale: FloatArray) -> BoxTree:
    """Halve some columns of points again and again, along the coordinate that varies most when times its `scale`."""
    n, leaves, order = points.shape[1], 1, np.arange(points.shape[1])
    while n > LEAF * leaves:
        edges = np.arange(2 * leaves + 1) * n // (2 * leaves)
        for start, middle, stop in zip(edges[:-1:2], edges[1::2], edges[2::2], strict=True):
            own = order[start:stop]
            axis = np.argmax(points[:, own[:: len(own) // LEAF]].std(axis=1) * scale)
            own[:] = own[np.argpartition(points[axis, own], middle - start)]
        leaves *= 2
    points, edges = points.take(order, axis=1), np.arange(leaves + 1) * n // leaves
    corners = np.zeros((2, 2 * leaves, len(points)))
    for corner, extreme in zip(corners, (np.minimum, np.maximum), strict=True):
        corner[leaves:] = extreme.reduceat(points, edges[:-1], axis=1).T
        for first in leaves >> np.arange(1, leaves.bit_length()):
            corner[first : 2 * first] = extreme(*(corner[2 * first + side : 4 * first : 2] for side in (0, 1)))
    return BoxTree(points, order, edges, corners[0], corners[1])


@compiled(nogil=True)
def take_shares(
    tree: BoxTree,
    stock: FloatArray,
    targets: FloatArray,
    wants: FloatArray,
    rounds: int,
    replace: bool,
    reach: float,
    tolerance: float,
    done: IntArray,
) -> tuple[IntArray, IntArray, IntArray, FloatArray]:
    """In each round, every target in turn takes the units that it wants. Equally near pools give in proportion.

    Returns the target, the pool, the round and the number of units, for each taking.
    """
    live, pools, gaps = _live(tree), np.empty(len(stock), np.intp), np.empty(len(stock))
    takings, amounts = [(0, 0, 0)], [0.0]
    for round_ in range(rounds):
        for i, target in enumerate(targets):
            done[0] += 1
            wanted, first = wants[i], 0
            found = _nearest(tree, stock, live, target, wanted, reach, tolerance, pools, gaps)
            while first < found and wanted > NEGLIGIBLE:
                tied = pools[first : _tie_end(gaps, first, found, tolerance)]
                total = stock[tied].sum()
                part = min(wanted / total, 1.0)
                for pool in tied:
                    takings.append((i, pool, round_))
                    amounts.append(part * stock[pool])
                    if not replace:
                        _use_up(tree, stock, live, pool, amounts[-1])
                wanted, first = wanted - total, first + len(tied)
    source, sink, round_of = np.array(takings)[1:].T
    return source, sink, round_of, np.array(amounts)[1:]


@compiled(nogil=True)
def take_whole(
    tree: BoxTree,
    stock: FloatArray,
    members: IntArray,
    starts: IntArray,
    targets: FloatArray,
    draws: FloatArray,
    replace: bool,
    reach: float,
    tolerance: float,
    done: IntArray,
) -> IntArray:
    """Whole units, drawn among the equally near. Each pool's `members` begin at its entry in `starts`.

    `draws` are uniform, by round, target and unit wanted. Returns the member taken with each, or −1.
    """
    live, pools, gaps = _live(tree), np.empty(len(stock), np.intp), np.empty(len(stock))
    taken, wanted = np.full(draws.shape, -1, np.intp), draws.shape[2]
    givers = np.empty(wanted, np.intp)
    for round_ in range(len(draws)):
        for i, target in enumerate(targets):
            done[0] += 1
            found, first, count = _nearest(tree, stock, live, target, 1.0 * wanted, reach, tolerance, pools, gaps), 0, 0
            while first < found and count < wanted:
                tied = pools[first : _tie_end(gaps, first, found, tolerance)]
                total = int(stock[tied].sum())
                for left in range(total, max(total - wanted + count, 0), -1):
                    place, j = int(draws[round_, i, count] * left), 0
                    while place >= stock[tied[j]]:
                        place, j = place - int(stock[tied[j]]), j + 1
                    pool = givers[count] = tied[j]
                    # The member changes places with the last that is still in stock.
                    chosen, last = starts[pool] + place, starts[pool] + int(stock[pool]) - 1
                    members[chosen], members[last] = members[last], members[chosen]
                    taken[round_, i, count] = members[last]
                    if replace:
                        stock[pool] -= 1
                    else:
                        _use_up(tree, stock, live, pool, 1.0)
                    count += 1
                first += len(tied)
            if replace:
                for pool in givers[:count]:
                    stock[pool] += 1
    return taken


@compiled()
def _nearest(
    tree: BoxTree,
    stock: FloatArray,
    live: IntArray,
    target: FloatArray,
    wanted: float,
    reach: float,
    tolerance: float,
    pools: IntArray,
    gaps: FloatArray,
) -> int:
    """List the nearest pools that hold the units wanted, and any that tie, with their distances. Returns how many."""
    points, _, edges, low, high = tree
    leaves, found, bound = len(edges) - 1, 0, np.inf  # the bound is on squared distances
    nodes, floors, squares, depth = np.empty(64, np.intp), np.empty(64), np.empty(LEAF), 1
    nodes[0], floors[0] = 1, 0.0
    while depth:
        depth -= 1
        node = nodes[depth]
        if floors[depth] > bound or not live[node]:
            continue
        if low[node, 0] - target[0] > reach or target[0] - high[node, 0] > reach:
            continue
        if node < leaves:
            left, right = _to_box(low, high, 2 * node, target), _to_box(low, high, 2 * node + 1, target)
            nodes[depth], nodes[depth + 1] = 2 * node + (left <= right), 2 * node + (left > right)
            floors[depth], floors[depth + 1] = max(left, right), min(left, right)
            depth += 2
            continue
        start, stop = edges[node - leaves], edges[node - leaves + 1]
        if not _scan(points, start, stop, target, bound, squares):
            continue
        for pool in range(start, stop):
            if squares[pool - start] > bound or stock[pool] == 0 or abs(points[0, pool] - target[0]) > reach:
                continue
            gap, place = np.sqrt(squares[pool - start]), found
            while place and gaps[place - 1] > gap:
                pools[place], gaps[place] = pools[place - 1], gaps[place - 1]
                place -= 1
            pools[place], gaps[place], found = pool, gap, found + 1
            held = 0.0
            for place in range(found):
                held += stock[pools[place]]
                if held >= wanted - NEGLIGIBLE:
                    bound = (gaps[place] + tolerance) ** 2
                    while gaps[found - 1] > gaps[place] + tolerance:
                        found -= 1
                    break
    return found


@compiled(fastmath={"contract"})
def _scan(points: FloatArray, start: int, stop: int, target: FloatArray, bound: float, squares: FloatArray) -> int:
    """Work out the squared distances to a leaf's points, and count those within the bound."""
    size, near = stop - start, 0
    for j in range(size):
        squares[j] = 0
    for axis in range(1, len(target)):
        row, own = points[axis, start:stop], target[axis]
        for j in range(size):
            squares[j] += (row[j] - own) ** 2
    for j in range(size):
        near += squares[j] <= bound
    return near


@compiled(inline="always")
def _to_box(low: FloatArray, high: FloatArray, node: int, target: FloatArray) -> float:
    total = 0.0
    for axis in range(1, len(target)):
        total += max(low[node, axis] - target[axis], target[axis] - high[node, axis], 0.0) ** 2
    return total


@compiled()
def _tie_end(gaps: FloatArray, first: int, found: int, tolerance: float) -> int:
    stop = first + 1
    while stop < found and gaps[stop] <= gaps[first] + tolerance:
        stop += 1
    return stop


@compiled()
def _live(tree: BoxTree) -> IntArray:
    """The number of pools under each node."""
    leaves = len(tree.edges) - 1
    live = np.zeros(2 * leaves, np.intp)
    for node in range(2 * leaves - 1, 0, -1):
        leaf = node - leaves
        live[node] = tree.edges[leaf + 1] - tree.edges[leaf] if leaf >= 0 else live[2 * node] + live[2 * node + 1]
    return live


@compiled()
def _use_up(tree: BoxTree, stock: FloatArray, live: IntArray, pool: int, amount: float) -> None:
    """Take units for good. Later searches skip a node that has none left."""
    stock[pool] -= amount
    if stock[pool] <= NEGLIGIBLE:
        stock[pool], leaves = 0, len(tree.edges) - 1
        node = leaves + ((pool + 1) * leaves - 1) // len(stock)
        while node:
            live[node] -= 1
            node //= 2
