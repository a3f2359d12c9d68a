"""Nearest-neighbour matching on a one-dimensional distance.

Units whose values are equal, or would be but for rounding, form a pool. The search is between pools, and
the members of each share alike, so ties cost nothing and row order never matters.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.numerics.ties import NEGLIGIBLE, TIE, Pools, expand
lazy from gpsvar.design.matching.greedy import take_greedily

# Pools of targets, pools of candidates, and the share of each target that goes to the candidates' pool.
type Flows = tuple[IntArray, IntArray, FloatArray]


@dataclass(frozen=True, eq=False)
class ScoreMatches:
    """How much each candidate is used, and which targets found a match."""

    uses: FloatArray  # for each candidate, the summed weight that it receives
    matched: FloatArray  # for each target; between 0 and 1 where tied targets run out of candidates
    _targets: Pools
    _candidates: Pools
    _flows: Flows

    @classmethod
    def of(cls, targets: Pools, candidates: Pools, flows: Flows, matched: FloatArray, weights: FloatArray) -> Self:
        """From the flows between pools, the share of each pool of targets that is matched, and the targets' weights."""
        source, sink, share = flows
        uses = np.bincount(sink, targets.totals(weights)[source] * share, len(candidates.sizes)) / candidates.sizes
        return cls(candidates.spread(uses), targets.spread(matched), targets, candidates, flows)

    def whole(self, k: int, *, replace: bool) -> bool:
        """Whether no tie is shared: no target has more than k matches, nor without replacement any match two."""
        source, sink, _ = self._links() if k > 1 else self._flows
        most_matches = np.bincount(source, self._candidates.sizes[sink]).max(initial=0)
        return bool(most_matches <= k and (replace or np.all(np.bincount(sink, self._targets.sizes[source]) <= 1)))

    def _links(self) -> Flows:
        """The flows, summed over the rounds in which the same two pools met."""
        source, sink, share = self._flows
        links, link = np.unique(source * len(self._candidates.sizes) + sink, return_inverse=True)
        return links // len(self._candidates.sizes), links % len(self._candidates.sizes), np.bincount(link, share)

    def count(self) -> int:
        """The number of `pairs`."""
        source, sink, _ = self._links()
        return int(self._targets.sizes[source] @ self._candidates.sizes[sink])

    def pairs(self) -> tuple[IntArray, IntArray, FloatArray]:
        """Target, candidate and share of every match, sorted. A target's shares add up to `matched`.

        Two pools give a pair for each two of their members, which with heavy ties is a great many.
        """
        source, sink, share = self._links()
        share = share / self._candidates.sizes[sink]
        link, target = self._targets.members(source)
        half, candidate = self._candidates.members(sink[link])
        order = np.argsort(target[half] * len(self._candidates.order) + candidate)
        return target[half[order]], candidate[order], share[link[half[order]]]


def match_scores(
    targets: FloatArray, candidates: FloatArray, weights: FloatArray, *, k: int, replace: bool, caliper: float
) -> ScoreMatches:
    """Split each target's weight equally over its k nearest candidates that are at most `caliper` away.

    Without replacement, the targets choose from the highest down, one match in each of k rounds.
    The values are finite, and there is at least one target and one candidate.
    """
    tolerance = TIE * max(np.abs(targets).max(), np.abs(candidates).max())
    sources, sinks = Pools(targets, tolerance), Pools(candidates, tolerance)
    search = _with_replacement if replace else _without_replacement
    flows, matched = search(sources, sinks, min(k, len(candidates)), caliper + tolerance, tolerance)
    return ScoreMatches.of(sources, sinks, flows, matched, weights)


def _with_replacement(
    targets: Pools, candidates: Pools, k: int, reach: float, tolerance: float
) -> tuple[Flows, FloatArray]:
    """The flows, and the share of each pool of targets that is matched."""
    t, units = targets.values, np.repeat(candidates.values, candidates.sizes)
    # The k nearest are consecutive, and move up by one where the target passes the middle of k + 1.
    first = ((units[:-k] + units[k:]) / 2).searchsorted(t)
    kth = np.maximum(t - units[first], units[first + k - 1] - t)
    radius = np.minimum(kth + tolerance, reach)
    start = candidates.values.searchsorted(t - radius)
    stop = candidates.values.searchsorted(t + radius, side="right")
    found = candidates.starts[stop] - candidates.starts[start]
    source, sink = expand(start, stop)
    places = candidates.sizes[sink].astype(float)
    if found.max() > k:  # those as far as the k-th share the places that the nearer ones leave
        last = np.abs(t[source] - candidates.values[sink]) >= kth[source] - tolerance
        tied = np.bincount(source, places * last, len(t))[source[last]]
        places[last] *= 1 - np.maximum(found - k, 0)[source[last]] / tied
    return (source, sink, places / np.minimum(found, k)[source]), (found > 0).astype(float)


def _without_replacement(
    targets: Pools, candidates: Pools, k: int, reach: float, tolerance: float
) -> tuple[Flows, FloatArray]:
    """The flows, and the share of each pool of targets that is matched."""
    takings = take_greedily(targets.values, targets.sizes, candidates.values, candidates.sizes, k, reach, tolerance)
    return greedy_flows(targets, *takings, k=k)


def greedy_flows(
    targets: Pools, source: IntArray, sink: IntArray, round_: IntArray, taken: FloatArray, *, k: int
) -> tuple[Flows, FloatArray]:
    """The same, from the number of units that each pool of targets took from each of candidates in each round."""
    share = taken / targets.sizes[source]
    each = np.bincount(source, share, len(targets.sizes)).astype(float)
    if k > 1:
        # A pool's members have `full` matches each, and a part of them one more, taken in the last round.
        full, part = np.divmod(each[source], 1)
        share *= np.where(round_ < full, (1 - part) / np.maximum(full, 1) + part / (full + 1), 1 / (full + 1))
    return (source, sink, share), np.where(each > 1 - NEGLIGIBLE, 1.0, each)
