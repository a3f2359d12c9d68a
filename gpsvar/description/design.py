"""A design: what was asked of it, and what came of it in one subgroup."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpsvar.numerics.arrays import FloatArray, IntArray


@dataclass(frozen=True)
class DesignSettings:
    """What holds in every subgroup."""

    name: str  # such as "ATE weights"
    options: Mapping[str, Any]  # those in which the members of a pool must agree
    doubly_robust: bool  # whether, beside an outcome model, one right model of the two is enough
    limits: Sequence[float | None] | None  # of the scores or the doses in the target population
    common_support: bool = False
    estimand: str | None = None
    focal: Any = None  # the level that was named as the target population
    focal_arm: Any = None  # the name of the arm that is the target population, if one is
    strategies: Mapping[Any, Any] = frozendict()  # over time: each one's level or rule, by its name


@dataclass(frozen=True)
class InverseProbabilityWeights:
    stabilized: bool
    cap: float | None  # a quantile
    capped_rows: int
    rebalanced: bool
    balanced_arms: int  # those that entropy balancing gave the target's means exactly


@dataclass(frozen=True)
class NearestNeighbours:
    k: int
    replace: bool
    distance: str
    caliper: float | None
    exact: Sequence[Hashable]
    seed: int | None  # by which ties were broken, if they were not shared
    shared_ties: bool
    units: int  # the rows that sought a match
    unmatched: int


@dataclass(frozen=True)
class ScoreStrata:
    cut: str
    cut_points: Sequence[float] | None
    formed: int
    used: int
    weightless_rows: int


@dataclass(frozen=True)
class DensityRatioWeights:
    density: str
    cap: str | float | None  # "auto", or a quantile
    capped_rows: int
    rebalanced: bool


@dataclass(frozen=True)
class GpsMatches:
    method: str
    exact: Sequence[Hashable]
    settings_tried: int
    chosen: Mapping[str, float]  # its row of the table of tuning


@dataclass(frozen=True)
class UndescribedMethod:
    """That of a design which says only its name."""


type DesignMethod = (
    InverseProbabilityWeights | NearestNeighbours | ScoreStrata | DensityRatioWeights | GpsMatches | UndescribedMethod
)


@dataclass(frozen=True, eq=False)
class BalanceDescription:
    """Absolute standardized differences, or for a dose correlations, with an entry for each row of its table."""

    before: FloatArray
    after: FloatArray
    threshold: float
    verdict: str
    along_dose: float | None = None  # the largest standardized difference near any one dose


@dataclass(frozen=True, eq=False)
class WeightsDescription:
    """The weights behind an estimate."""

    method: DesignMethod
    balance: BalanceDescription | None  # None with no covariates
    effective_sizes: FloatArray  # of the design's own weights: one for each arm, or one for a dose

    # Of arms:
    stranded_rows: int = 0  # of the target population, which have no counterpart in another arm
    bounded_rows: int = 0  # whose weights the estimator bounded
    largest_weight: float = 0  # among the estimator's, as a multiple of the mean of its arm
    from_scores: bool = False  # whether the estimator takes the weights as functions of the scores
    carries_scores: bool = False  # and whether its errors carry their fit


@dataclass(frozen=True, eq=False)
class StrategyWeights:
    """The weights for strategies over time. Each array has a row for each period, and a column for each strategy."""

    followers: IntArray
    hindered: FloatArray  # the share of the population that by then would have had a rare chance of following


@dataclass(frozen=True, eq=False)
class DesignDescription:
    """What came of a design in one subgroup."""

    notes: Sequence[str]
    rows_out_of_range: int
    weights: WeightsDescription | None = None  # None for an estimator that takes only the target population
    strategies: StrategyWeights | None = None  # in place of those, over time
