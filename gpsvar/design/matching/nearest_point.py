"""Exact nearest-neighbour matching of points, within a caliper on their scores.

The points are columns. The first coordinate is the score, and the distance is Euclidean in the others.
"""

import numpy as np

from gpsvar.design.matching.nearest_score import ScoreMatches, greedy_flows
from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.linalg import COLLINEAR
from gpsvar.numerics.progress import working
from gpsvar.numerics.ties import TIE, Pools, merge_ties
lazy from gpsvar.design.matching.kd_tree import box_tree, take_shares, take_whole

WHITENED_TIE = 1e-9  # whitening magnifies rounding


def whitened(x: FloatArray, arms: IntArray, weights: FloatArray) -> FloatArray:
    """Rows of x as columns, between which Euclidean distance is Mahalanobis', by the pooled within-arm covariance."""
    x = x - weights @ x / weights.sum()
    x /= np.sqrt(weights @ x**2 / weights.sum())
    means = np.array([np.average(x, axis=0, weights=weights * (arms == arm)) for arm in (0, 1)])
    within = x - means[arms]
    variances, axes = np.linalg.eigh(within.T * weights @ within / weights.sum())
    kept = variances > COLLINEAR
    return (axes[:, kept] / np.sqrt(variances[kept])).T @ x.T


def match_points(
    targets: FloatArray,
    candidates: FloatArray,
    weights: FloatArray,
    *,
    k: int,
    replace: bool,
    caliper: float,
    tolerance: float = WHITENED_TIE,
    rng: np.random.Generator | None = None,
) -> ScoreMatches:
    """As `match_scores`. Distances within `tolerance` tie, and share unless there is an `rng` to draw among them."""
    slack = TIE * max(np.abs(targets[0]).max(), np.abs(candidates[0]).max())
    # Where a score is neither a limit nor a place in the queue, it must not keep identical points apart.
    limited = caliper < np.inf
    source_of = _ranks(targets, targets[0] * (limited or not replace), slack, tolerance)
    sink_of = _ranks(candidates, candidates[0] * limited, slack, tolerance)
    sinks, k, reach = Pools(sink_of, 0), min(k, len(sink_of)), caliper + slack
    # The narrower the caliper, the more the tree gains by splitting on the score.
    scale = np.append(1 / max(reach, TIE), np.ones(len(candidates) - 1))
    tree = box_tree(candidates[:, sinks.firsts], scale)
    stock = sinks.sizes[tree.order].astype(float)
    if rng is None:
        sources = Pools(source_of, 0)
        # With replacement any order will do, and neighbours in turn find the same leaves in cache.
        turns = box_tree(targets[:, sources.firsts], scale).order if replace else np.arange(len(sources.sizes))[::-1]
        points, sizes = np.ascontiguousarray(targets.T[sources.firsts[turns]]), sources.sizes[turns].astype(float)
        wants, rounds = (np.full(len(sizes), float(k)), 1) if replace else (sizes, k)
        with working("Matching", rounds * len(points)) as step:
            takings = take_shares(tree, stock, points, wants, rounds, replace, reach, tolerance, step.done)
        turn, pool, round_, taken = takings
        source, sink = turns[turn], tree.order[pool]
        if not replace:
            return ScoreMatches.of(sources, sinks, *greedy_flows(sources, source, sink, round_, taken, k=k), weights)
    else:
        turns = np.lexsort((rng.random(len(source_of)), -source_of))
        draws = rng.random((1, len(turns), k) if replace else (k, len(turns), 1))
        members, starts = np.argsort(sink_of, kind="stable"), sinks.starts[tree.order]
        points = np.ascontiguousarray(targets.T[turns])
        with working("Matching", len(draws) * len(points)) as step:
            chosen = take_whole(tree, stock, members, starts, points, draws, replace, reach, tolerance, step.done)
        source, sink = turns[np.nonzero(chosen >= 0)[1]], chosen[chosen >= 0]
        sources, sinks = (Pools(np.arange(len(each), dtype=float), 0) for each in (source_of, sink_of))
        taken = np.ones(len(source))
    totals = np.bincount(source, taken, len(sources.sizes))
    return ScoreMatches.of(sources, sinks, (source, sink, taken / totals[source]), 1.0 * (totals > 0), weights)


def _ranks(points: FloatArray, scores: FloatArray, slack: float, tolerance: float) -> FloatArray:
    """One number for each distinct point, in order of score and then of distance from the origin."""
    keys = [merge_ties(scores, slack)]
    for values in (np.linalg.norm(points[1:], axis=0), *points[1:]):
        if np.diff(np.sort(keys[-1])).all():
            break
        keys.append(merge_ties(values, tolerance))
    order, ranks = np.lexsort(keys[::-1]), np.zeros(len(scores))
    ranks[order[1:]] = np.diff(np.array(keys)[:, order]).any(axis=0).cumsum()
    return ranks
