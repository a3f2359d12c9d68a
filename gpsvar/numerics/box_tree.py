"""A k-d tree (Friedman, Bentley and Finkel 1977) whose nodes know the box around their points."""

from typing import NamedTuple

import numpy as np

from gpsvar.numerics.arrays import FloatArray, IntArray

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
