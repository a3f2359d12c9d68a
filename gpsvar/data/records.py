"""The frozen records that pass from one stage to the next."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from gpsvar.data.matrix import Matrix
from gpsvar.inference.influence import Chain, Dependence
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray, take_rows
from gpsvar.numerics.families import Family, normal_log_density


@dataclass(frozen=True, eq=False)
class Sample:
    """The rows in use. Every array has one entry for each of them."""

    frame: pd.DataFrame  # a private copy of all the input rows
    rows: IntArray  # positions in `frame`
    name: str  # the treatment, as written
    treatment: FloatArray  # the dose, or 0 and 1
    covariates: Matrix  # no constant column; a dummy for every level of a factor, but one for two levels
    weights: FloatArray  # sampling weights, positive and scaled to a mean of 1
    weight_scale: float  # what they were divided by
    clusters: IntArray | None  # codes from 0, which a subset shares with the whole
    roles: dict[Hashable, str]  # what each column in use is: "treatment", "covariate", "cluster", ...
    notes: tuple[str, ...]  # what was left out or recoded, for every summary downstream

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def index(self) -> pd.Index:
        """The labels of the rows in use."""
        return self.frame.index if len(self) == len(self.frame) else self.frame.index[self.rows]

    @property
    def n_clusters(self) -> int | None:
        return None if self.clusters is None else int(np.count_nonzero(np.bincount(self.clusters)))

    def series(self, values: FloatArray, name: str) -> pd.Series:
        """A labelled copy of one value for each row in use."""
        return pd.Series(values, index=self.index, name=name, copy=True)

    def among(self, other: "Sample") -> BoolArray:
        """Which of these rows are in another sample of the same frame."""
        present = np.zeros(len(self.frame), dtype=bool)
        present[other.rows] = True
        return present[self.rows]

    def take(self, keep: BoolArray) -> Self:
        """A subset. Covariates that are constant within it are dropped."""
        if keep.all():
            return self
        scale = float(self.weights[keep].mean())
        return replace(
            self,
            rows=self.rows[keep],
            treatment=self.treatment[keep],
            covariates=self.covariates.take(keep),
            weights=self.weights[keep] / scale,
            weight_scale=self.weight_scale * scale,
            clusters=None if self.clusters is None else self.clusters[keep],
        )


@dataclass(frozen=True, eq=False)
class TreatmentFit:
    """What a design needs of a treatment model. Every array has one entry for each of the sample's rows."""

    sample: Sample
    notes: tuple[str, ...] = field(default=(), kw_only=True)

    def take(self, keep: BoolArray) -> Self:
        if keep.all():
            return self
        arrays: dict[str, Any] = {
            name: v[keep] if v.ndim == 1 else take_rows(v, keep)
            for name, v in vars(self).items()
            if isinstance(v, np.ndarray)
        }
        return replace(self, sample=self.sample.take(keep), **arrays)


@dataclass(frozen=True, eq=False)
class DoseFit(TreatmentFit):
    """Each row's conditional mean and standard deviation of the dose."""

    mean: FloatArray
    sd: FloatArray

    def density(self, dose: FloatArray | float) -> FloatArray:
        """The generalized propensity score of each row at a dose."""
        return np.exp(normal_log_density(dose - self.mean, self.sd))


@dataclass(frozen=True, eq=False)
class ScoreFit(TreatmentFit):
    """Each row's chance of each arm."""

    chances: FloatArray  # n by K, in column-major order: column k is arm k
    chain: Chain  # the fitted stages behind the scores
    learned: bool  # whether the scores come from a model whose own error the chain cannot see
    isolated: BoolArray  # rows whose covariates occur in their own arm alone
    isolating_terms: tuple[str, ...]

    @property
    def scores(self) -> FloatArray:
        """Each row's chance of being treated."""
        return self.chances[:, 1]


def two_arms(scores: FloatArray) -> FloatArray:
    """The chances of the control and the treated arm, from those of the latter."""
    chances = np.empty((len(scores), 2), order="F")
    np.subtract(1, scores, out=chances[:, 0])
    chances[:, 1] = scores
    return chances


@dataclass(frozen=True, eq=False)
class Weighting:
    """A finished design: a weight for each row in range, sampling weights included."""

    sample: Sample
    weights: FloatArray
    notes: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class DoseWeighting(Weighting):
    fit: DoseFit
    span: tuple[float, float]  # the doses that count as within the data
    levels: FloatArray | None = None  # after matching
    uses: Any = None  # after matching: a sparse array, levels by rows, whose columns sum to `weights`


@dataclass(frozen=True, eq=False)
class ArmWeighting(Weighting):
    fit: ScoreFit
    target: FloatArray  # each row's weight in the population whose effect is estimated
    dependence: Dependence  # how the weights and the target move with the data
    matched: bool = False


@dataclass(frozen=True, eq=False)
class Learner:
    """A scikit-learn estimator, and how to cross-fit it."""

    estimator: Any
    folds: int
    seed: int
    n_jobs: int | None = None


@dataclass(frozen=True, eq=False)
class Outcome:
    """An outcome on a sample's rows, and how it is to be modelled."""

    name: str
    values: FloatArray  # events divided by person-time, if there is any; 0 where missing
    observed: BoolArray  # the other rows stay in the target population, and add no residual
    person_time: FloatArray  # ones if there is none. It multiplies the weights of the fit and of the target
    family: Family
    covariates: Matrix | None  # None for "y ~ 1": no outcome model
    as_written: bool  # whether the caller gave the terms, so that none may be added among the covariates
    learner: Learner | None
    notes: tuple[str, ...]
    is_rate: bool = False  # whether there is person-time

    def take(self, keep: BoolArray) -> Self:
        if keep.all():
            return self
        return replace(
            self,
            values=self.values[keep],
            observed=self.observed[keep],
            person_time=self.person_time[keep],
            covariates=None if self.covariates is None else self.covariates.take(keep),
        )
