"""The one-step jackknife, for estimating equations that depend on a few linear indices a row.

Row i has the indices J'·coef, where the P-by-k matrix J holds one design row in each column. Its equations
are u = J·a, and minus their derivative is Hᵢ = J·C·J'. Leaving out a row or a cluster moves the estimate by
d = (H − Hᵢ)⁻¹u. By Woodbury's identity that is H⁻¹J·t, where t solves the small system (I − C·J'H⁻¹J)·t = a.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpsvar.numerics.arrays import BLOCK_ROWS, BoolArray, FloatArray, IntArray, blocks, over
from gpsvar.numerics.linalg import Square, block_gram, tiled
from gpsvar.numerics.matrices import side_by_side

# A direction is lost with a row or cluster when the rest hold less than this share of its information.
SINGULAR = 1e-9


@dataclass(frozen=True, eq=False)
class RowEquations:
    """The estimating equations of m rows. Rows run along the last axis."""

    designs: list[FloatArray]  # for each of the k indices, its parameters by m
    score: FloatArray  # a: k by m
    curvature: FloatArray  # C: k by k by m

    @cached_property
    def spans(self) -> list[slice]:
        """The parameters of each index."""
        ends = np.cumsum([len(design) for design in self.designs])
        return [slice(end - len(design), end) for end, design in zip(ends, self.designs, strict=True)]

    def expand(self, values: FloatArray) -> FloatArray:
        """J·values for each row: P by m."""
        return side_by_side(*((design * row).T for design, row in zip(self.designs, values, strict=True))).T

    def total_score(self) -> FloatArray:
        """ΣJ·a."""
        return np.concatenate([design @ row for design, row in zip(self.designs, self.score, strict=True)])

    def total_curvature(self) -> Square:
        """ΣJ·C·J', a tile for each two indices, by whichever product is cheapest."""
        tiles: list[list[Square]] = []
        for a, left in enumerate(self.designs):
            tiles.append([])
            for b, right in enumerate(self.designs):
                weights = self.curvature[a, b]
                if b < a and np.array_equal(weights, self.curvature[b, a]):
                    tiles[a].append(tiles[b][a].T)
                elif b == a and (weights.min() >= 0 or not isinstance(left, np.ndarray)):
                    tiles[a].append(block_gram(left.T, weights))
                else:
                    tiles[a].append(
                        left @ (right * weights).T if len(left) > len(right) else (left * weights) @ right.T
                    )
        return tiled(tiles)


type Equations = Callable[[slice | IntArray], RowEquations]
type Steps = Iterator[tuple[FloatArray, FloatArray]]  # H·d, and H times lost directions, each in a column


class Jackknife(NamedTuple):
    covariance: FloatArray  # Σdd' over rows or clusters
    lost: FloatArray  # Σvv' over the directions v that it cannot see


def jackknife(equations: Equations, n: int, curvature: FloatArray, clusters: IntArray | None) -> Jackknife:
    """The covariance Σdd' over rows or clusters, given H, and the directions that it cannot see.

    A direction that one row or cluster alone determines, as for a level with one row, is lost with it. The
    step then leaves that direction as H⁻¹u has it.
    """
    bread = np.linalg.inv(curvature)
    covariance, lost = np.zeros_like(bread), np.zeros_like(bread)
    for step, null in _steps(equations, n, bread, clusters):
        step = bread @ step  # before squaring, or an ill-conditioned H could give a negative variance
        covariance += step @ step.T
        if null.size:
            null = bread @ null
            lost += null @ null.T
    return Jackknife(covariance, lost)


def jackknife_df(
    equations: Equations, n: int, curvature: FloatArray, clusters: IntArray | None, contrasts: FloatArray
) -> FloatArray:
    """Degrees of freedom for each row of `contrasts`: (Σd²)²/Σd⁴, the effective number of steps in its variance."""
    bread = np.linalg.inv(curvature)
    second, fourth = np.zeros((2, len(contrasts)))
    directions = contrasts @ bread
    directions /= np.abs(directions).max(axis=1, keepdims=True)  # or a fourth power could overflow
    for step, _ in _steps(equations, n, bread, clusters):
        squares = (directions @ step) ** 2
        second += squares.sum(axis=1)
        fourth += (squares**2).sum(axis=1)
    return np.maximum(over(second**2, fourth), 1)


def _steps(equations: Equations, n: int, bread: FloatArray, clusters: IntArray | None) -> Steps:
    return _row_steps(equations, n, bread) if clusters is None else _cluster_steps(equations, clusters, bread)


def _row_steps(equations: Equations, n: int, bread: FloatArray) -> Steps:
    """Each row's k-by-k system is solved by elimination, and the few of high leverage as groups of one."""
    for rows in blocks(n):
        own = equations(rows)
        pairs = list(zip(own.designs, own.spans, strict=True))
        leverage = np.array([[_quadratic(u, bread[i, j], v) for v, j in pairs] for u, i in pairs])
        system = np.eye(len(pairs))[:, :, None] - np.einsum("abm,bcm->acm", own.curvature, leverage)
        solution, safe = _eliminate(system, own.score.copy())
        solution[:, ~safe] = 0
        yield own.expand(solution), np.empty(0)
        if not safe.all():
            yield from _group_steps(equations, rows.start + np.flatnonzero(~safe)[:, None], bread)


def _quadratic(left: FloatArray, matrix: FloatArray, right: FloatArray) -> FloatArray:
    """u'·matrix·v for each column u of `left` and v of `right`."""
    if len(left) > len(right):
        left, matrix, right = right, matrix.T, left
    return np.einsum("pm,pm->m", left, matrix @ right)


def _eliminate(system: FloatArray, values: FloatArray) -> tuple[FloatArray, BoolArray]:
    """Solve many tiny systems in place, with no pivoting, and say for which of them that was safe."""
    k = len(values)
    safe = np.ones(values.shape[1], dtype=bool)
    for a in range(k):
        safe &= np.abs(system[a, a]) > 0.05
        pivot = np.where(safe, system[a, a], 1)
        system[a, a + 1 :] /= pivot
        values[a] /= pivot
        for b in (*range(a), *range(a + 1, k)):
            system[b, a + 1 :] -= system[b, a] * system[a, a + 1 :]
            values[b] -= system[b, a] * values[a]
    return values, safe


def _cluster_steps(equations: Equations, clusters: IntArray, bread: FloatArray) -> Steps:
    """Clusters of one size are solved as a stack, so that no Python loop runs over them."""
    sizes = np.bincount(clusters)
    order = np.argsort(clusters, kind="stable")
    first = np.cumsum(sizes) - sizes
    for size in np.unique(sizes[sizes > 0]):
        yield from _group_steps(equations, order[first[sizes == size, None] + np.arange(size)], bread)


def _group_steps(equations: Equations, members: IntArray, bread: FloatArray) -> Steps:
    """Steps for groups of rows, one group in each row of `members`, by whichever system is smaller."""
    count, size = members.shape
    k = len(equations(members[0, :1]).designs)
    solve = _through_rows if k * size < len(bread) else _through_parameters
    batch = max(1, min(BLOCK_ROWS, 2**21 // (k * len(bread))) // size)
    for start in range(0, count, batch):
        yield solve(equations, members[start : start + batch], bread)


def _by_group(values: FloatArray, groups: int) -> FloatArray:
    """From (P, k, groups·size) to (groups, P, k·size)."""
    return values.reshape(*values.shape[:2], groups, -1).transpose(2, 0, 1, 3).reshape(groups, len(values), -1)


def _through_rows(equations: Equations, members: IntArray, bread: FloatArray) -> tuple[FloatArray, FloatArray]:
    """With U = J·C, the step H·d is u + U·t, where (I − J'H⁻¹U)·t = J'H⁻¹u."""
    groups = len(members)
    own = equations(members.ravel())
    score = own.expand(own.score).reshape(len(bread), groups, -1).sum(axis=2).T
    reach = np.stack([bread[span].T @ design for design, span in zip(own.designs, own.spans, strict=True)], 1)
    curved = np.stack([own.expand(own.curvature[:, b]) for b in range(len(own.designs))], axis=1)
    left, right = _by_group(reach, groups).mT, _by_group(curved, groups)
    solution, null, singular = _solve(left @ right, left @ score[:, :, None])
    return (score + (right @ solution)[:, :, 0]).T, (right[singular] @ null)[:, :, 0].T


def _through_parameters(equations: Equations, members: IntArray, bread: FloatArray) -> tuple[FloatArray, FloatArray]:
    """The step H·d solves (I − Hᵢ·H⁻¹)·t = u."""
    groups, size = len(members), len(bread)
    score, curvature = np.zeros((groups, size)), np.zeros((groups, size, size))
    for part in blocks(members.shape[1]):
        own = equations(members[:, part].ravel())
        score += own.expand(own.score).reshape(size, groups, -1).sum(axis=2).T
        for a, (design, span) in enumerate(zip(own.designs, own.spans, strict=True)):
            right = own.expand(own.curvature[a]).reshape(size, groups, -1)
            left = design.reshape(len(design), *right.shape[1:])
            curvature[:, span] += left.transpose(1, 0, 2) @ right.transpose(1, 2, 0)
    share = (curvature.reshape(-1, size) @ bread).reshape(curvature.shape)
    solution, null, _ = _solve(share, score[:, :, None])
    return solution[:, :, 0].T, null[:, :, 0].T


def _solve(share: FloatArray, values: FloatArray) -> tuple[FloatArray, FloatArray, IntArray]:
    """Solve a stack of systems (I − share)·t = values, and give a null vector of each singular one.

    With R the inverse of the system plus εI, εR projects on the null space. That finds null vectors and
    removes them from t, with a result that no change of coordinates affects.
    """
    size = share.shape[1]
    system = (1 + SINGULAR) * np.eye(size) - share
    probe = np.broadcast_to(np.cos(np.arange(1.0, size + 1) ** 2)[:, None], values.shape)
    first = np.linalg.solve(system, np.concatenate([values, SINGULAR * probe], axis=2))
    suspect = np.flatnonzero(np.abs(first[:, :, 1]).max(axis=1) > 1e-5)
    second = SINGULAR * np.linalg.solve(system[suspect], first[suspect])
    first[suspect, :, 0] -= second[:, :, 0]
    singular = np.abs(second[:, :, 1]).max(axis=1) > 1e-4
    return first[:, :, :1], second[singular, :, 1:], suspect[singular]
