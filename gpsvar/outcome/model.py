"""What an estimator needs of an outcome model, and the small models that are made of others.

An outcome model is m(a, x) = E[Y | A = a, X = x]. It is fitted on some rows, and predicts for any, under any
treatment. `backward` carries its fit into the errors of the estimates that use it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from gpsvar.data.notes import Note, Severity
from gpsvar.data.outcome import Outcome
from gpsvar.data.sample import Sample
from gpsvar.description.outcome import ModelDescription
from gpsvar.numerics.arrays import BoolArray, Computed, FloatArray, RowBlocks
from gpsvar.numerics.outliers import LONE, tame_range
from gpsvar.numerics.partly_sparse import Block
from gpsvar.report.merging import same_levels

# For some rows, their treatment under each intervention, in columns. One row of it may stand for them all.
type Treatments = Callable[[slice], FloatArray]


@dataclass(frozen=True, eq=False)
class Inputs:
    """All that a model needs of some rows, besides their treatment."""

    covariates: Block  # in the columns of the fit, stored either way
    expected: Mapping[str, FloatArray] = field(default_factory=dict)  # the treatment's predictions, by name

    def __len__(self) -> int:
        return len(self.covariates)


class ModelInfluence(NamedTuple):
    """How the estimates depend on the outcomes through one fit. A row's influence is its loading times its residual."""

    loadings: RowBlocks  # the derivatives of the estimates in each row's outcome
    residuals: FloatArray
    bias: FloatArray | float = 0  # the expected outer product of the error that shrinkage leaves in the estimates
    left_out: bool = False  # whether the residuals are as if each one's whole cluster had been left out of the fit


class OutcomeModel(ABC):
    """Any row's mean outcome under any treatment. It is held fixed unless it overrides `backward`."""

    fitted: FloatArray  # for each row of its own sample, under the row's own treatment
    leverage_correction: FloatArray | float = 0  # what each residual lacks because its own row was fitted
    notes: tuple[str, ...] = ()  # what the model is, for summaries
    link: str | None = None  # the scale of its coefficients, if not the family's usual one

    @abstractmethod
    def predict(self, treatments: FloatArray, rows: slice | Inputs) -> FloatArray:
        """The means of some rows of the model's own sample, or of new ones, with a column for each intervention.

        `treatments` has a column for each intervention too. It has a row for each row, or one for them all.
        """

    def predict_new(
        self, covariates: Block, treatment: FloatArray | float, expected: Mapping[str, FloatArray] | None = None
    ) -> FloatArray:
        """The means of new rows, under one treatment for each or one for them all."""
        treatments = np.asarray(treatment, dtype=float).reshape(-1, 1)
        return self.predict(treatments, Inputs(covariates, expected or {}))[:, 0]

    def backward(
        self, treatments: Treatments, by_prediction: RowBlocks | None, by_fitted: RowBlocks
    ) -> list[ModelInfluence]:
        """Carry the fit into the errors, given the estimates' derivatives in the predictions and in `fitted`."""
        return []

    def describe(self) -> ModelDescription:
        return ModelDescription()

    def coefficients(self) -> pd.DataFrame:
        """A row for each term, with its `coef` and the share of it that is `shrunk` away."""
        return pd.DataFrame({"coef": [], "shrunk": []}, index=pd.Index([], name="term"))


class Given(OutcomeModel):
    """A number for each row of one sample, which is held fixed whatever the treatment."""

    def __init__(self, fitted: FloatArray, *notes: str) -> None:
        self.fitted = fitted
        self.notes = notes

    def predict(self, treatments: FloatArray, rows: slice | Inputs) -> FloatArray:
        if isinstance(rows, Inputs):
            raise TypeError("These means were given for the rows of one sample, and say nothing of new rows.")
        return np.repeat(self.fitted[rows, None], treatments.shape[1], axis=1)


class Constant(OutcomeModel):
    """One mean for every row and treatment, which is held fixed."""

    def __init__(self, mean: float, rows: int) -> None:
        self.mean = mean
        self.fitted = np.full(rows, mean)

    def predict(self, treatments: FloatArray, rows: slice | Inputs) -> FloatArray:
        count = len(rows if isinstance(rows, Inputs) else self.fitted[rows])
        return np.full((count, treatments.shape[1]), self.mean)


class PerArm(OutcomeModel):
    """Model k is fitted to arm k alone, and its `fitted` are every row's mean in that arm."""

    def __init__(self, sample: Sample, models: Sequence[OutcomeModel]) -> None:
        self.arms = sample.treatment
        self.models = models
        self.names = [sample.levels[arm] for arm in range(len(models))]
        self.fitted = np.choose(self.arms.astype(np.intp), [model.fitted for model in models])
        self.leverage_correction = sum(model.leverage_correction for model in models)
        self.notes = tuple(dict.fromkeys(note for model in models for note in model.notes))

    def predict(self, treatments: FloatArray, rows: slice | Inputs) -> FloatArray:
        means = [(treatments == arm).T * self._in_arm(arm, rows) for arm in range(len(self.models))]
        return sum(means[1:], start=means[0]).T

    def _in_arm(self, arm: int, rows: slice | Inputs) -> FloatArray:
        model = self.models[arm]
        if isinstance(rows, slice):  # these were predicted in the fit
            return model.fitted[rows]
        return model.predict(np.array([[float(arm)]]), rows)[:, 0]

    def backward(
        self, treatments: Treatments, by_prediction: RowBlocks | None, by_fitted: RowBlocks
    ) -> list[ModelInfluence]:
        n, m = by_fitted.shape

        def by_mean_in(arm: int) -> RowBlocks:
            def block(rows: slice) -> FloatArray:
                own = by_fitted[rows] * (self.arms[rows, None] == arm)
                return own if by_prediction is None else own + by_prediction[rows] * (treatments(rows) == arm)

            return Computed(n, m, block)

        influences = []
        for arm, model in enumerate(self.models):
            influences += model.backward(treatments, None, by_mean_in(arm))
        return influences

    def describe(self) -> ModelDescription:
        joined = ModelDescription.joined(model.describe() for model in self.models)
        modelled = (name for name, model in zip(self.names, self.models, strict=True) if np.ptp(model.fitted))
        return replace(joined, by_arm=True, modelled_arms=tuple(modelled))

    def coefficients(self) -> pd.DataFrame:
        frames = {name: model.coefficients() for name, model in zip(self.names, self.models, strict=True)}
        fitted = {name: frame for name, frame in frames.items() if len(frame)}
        return pd.concat(fitted, names=["arm"]) if fitted else super().coefficients()


class Bounded(OutcomeModel):
    """Predictions stay within the range of the fitted values, widened by itself at each end.

    Under a treatment that no one like it had, one row's product of three covariates could else outweigh all the
    other rows (test_one_rows_extrapolated_count_does_not_outweigh_the_others). Where a prediction is held back, the
    errors allow for the truth being in the middle.
    """

    def __init__(self, model: OutcomeModel, in_fit: BoolArray) -> None:
        seen = model.fitted[in_fit]
        self.model = model
        self.low = seen.min() - np.ptp(seen)
        self.high = seen.max() + np.ptp(seen)
        self.fitted = model.fitted.clip(self.low, self.high)
        self.leverage_correction = model.leverage_correction
        self.notes = model.notes

    def predict(self, treatments: FloatArray, rows: slice | Inputs) -> FloatArray:
        return self.model.predict(treatments, rows).clip(self.low, self.high)

    def backward(
        self, treatments: Treatments, by_prediction: RowBlocks | None, by_fitted: RowBlocks
    ) -> list[ModelInfluence]:
        if by_prediction is None:
            return self.model.backward(treatments, None, by_fitted)
        n, m = by_fitted.shape
        held_back: dict[int, FloatArray] = {}  # in each block, the derivatives in the predictions that were bounded

        def by_free_prediction(rows: slice) -> FloatArray:
            predictions = self.model.predict(treatments(rows), rows)
            slopes = by_prediction[rows]
            if self.low <= predictions.min() and predictions.max() <= self.high:
                return slopes
            beyond = slopes * (predictions.clip(self.low, self.high) != predictions)
            held_back[rows.start] = beyond.sum(axis=0)
            return slopes - beyond

        fits = self.model.backward(treatments, Computed(n, m, by_free_prediction), by_fitted)  # which reads every block
        doubt = (self.high - self.low) / 2 * sum(held_back.values(), np.zeros(m))
        return _with_bias(fits, np.diag(doubt**2))

    def describe(self) -> ModelDescription:
        return self.model.describe()

    def coefficients(self) -> pd.DataFrame:
        return self.model.coefficients()


def _with_bias(fits: Sequence[ModelInfluence], bias: FloatArray) -> list[ModelInfluence]:
    """The fits, with a further bias in the first. A model that is held fixed has none to carry it."""
    return [fit._replace(bias=fit.bias + bias) for fit in fits[:1]] + list(fits[1:])


def wild_outcomes(sample: Sample, outcome: Outcome) -> BoolArray:
    """The rows whose outcome or person-time is far beyond all the others."""
    seen = outcome.observed
    wild = np.zeros(len(sample), dtype=bool)
    for amount in outcome.amounts.values():
        low, high = tame_range(amount[seen], LONE)
        wild |= seen & ((amount < low) | (amount > high))
    others_differ_in_treatment = np.ptp(sample.treatment[seen & ~wild]) > 0
    return wild & others_differ_in_treatment


class WildOutcomes(OutcomeModel):
    """A model of the other rows. Each wild row keeps its outcome under every treatment.

    No data can credit such an outcome to the treatment rather than to its row. So the errors allow for the opposite
    too, that its own treatment caused all that sets it apart. A new row is taken to be like the others.
    """

    def __init__(self, model: OutcomeModel, y: FloatArray, wild: BoolArray) -> None:
        self.model = model
        self.wild = wild
        self.fitted = np.where(wild, y, model.fitted)
        self.leverage_correction = model.leverage_correction
        note = Note(
            "An extreme outcome is left out of the outcome model's fit, and taken to be the same under every "
            "treatment. The interval is widened in case the treatment caused it.",
            Severity.WILD,
        )
        self.notes = (*model.notes, note)

    def predict(self, treatments: FloatArray, rows: slice | Inputs) -> FloatArray:
        means = self.model.predict(treatments, rows)
        if isinstance(rows, Inputs):
            return means
        return np.where(self.wild[rows, None], self.fitted[rows, None], means)

    def backward(
        self, treatments: Treatments, by_prediction: RowBlocks | None, by_fitted: RowBlocks
    ) -> list[ModelInfluence]:
        n, m = by_fitted.shape

        def tame(slopes: RowBlocks) -> RowBlocks:
            return Computed(n, m, lambda rows: slopes[rows] * ~self.wild[rows, None])

        by_tame_prediction = None if by_prediction is None else tame(by_prediction)
        fits = self.model.backward(treatments, by_tame_prediction, tame(by_fitted))

        bias = np.zeros((m, m))
        typical = self.fitted[~self.wild].mean()
        for i in np.flatnonzero(self.wild):
            row = slice(i, i + 1)
            slopes = by_fitted[row] if by_prediction is None else by_fitted[row] + by_prediction[row]
            shift = (self.fitted[row] - typical) * slopes
            bias = bias + shift.T @ shift
        return _with_bias(fits, bias)

    def describe(self) -> ModelDescription:
        return replace(self.model.describe(), wild_outcomes=int(self.wild.sum()))

    def coefficients(self) -> pd.DataFrame:
        return self.model.coefficients()


class Events(OutcomeModel):
    """A row's events, as its rate times its person-time, where the treatment may change both."""

    def __init__(self, rate: OutcomeModel, time: OutcomeModel, observed_time: FloatArray) -> None:
        self.rate = rate
        self.time = time
        self.observed_time = observed_time
        self.fitted = rate.fitted * time.fitted
        self.leverage_correction = observed_time * rate.leverage_correction + rate.fitted * time.leverage_correction
        note = Note(
            "The treatment may change person-time, so a rate is mean events over mean person-time, each modelled.",
            Severity.DESCRIPTION,
        )
        self.notes = (*rate.notes, note)

    def predict(self, treatments: FloatArray, rows: slice | Inputs) -> FloatArray:
        return self.rate.predict(treatments, rows) * self.time.predict(treatments, rows)

    def backward(
        self, treatments: Treatments, by_prediction: RowBlocks | None, by_fitted: RowBlocks
    ) -> list[ModelInfluence]:
        n, m = by_fitted.shape

        def through(model: OutcomeModel, other: OutcomeModel, events: FloatArray) -> list[ModelInfluence]:
            """By the product rule. `events` are those that one unit of this model's outcome stands for."""
            predictions = None
            if by_prediction is not None:
                predictions = Computed(n, m, lambda rows: by_prediction[rows] * other.predict(treatments(rows), rows))
            fitted = Computed(n, m, lambda rows: by_fitted[rows] * other.fitted[rows, None])
            return [_in_events(each, events) for each in model.backward(treatments, predictions, fitted)]

        typical_rate = np.full(n, self.rate.fitted.mean())
        return through(self.rate, self.time, self.observed_time) + through(self.time, self.rate, typical_rate)

    def describe(self) -> ModelDescription:
        return replace(self.rate.describe(), models_person_time=True)

    def coefficients(self) -> pd.DataFrame:
        tables = same_levels([self.rate.coefficients(), self.time.coefficients()])
        return pd.concat(tables, keys=["rate", "person-time"], names=["model"])


def _in_events(influence: ModelInfluence, events: FloatArray) -> ModelInfluence:
    """The same influence, with its residuals counted in events."""
    n, m = influence.loadings.shape
    loadings = Computed(n, m, lambda rows: influence.loadings[rows] / events[rows, None])
    return influence._replace(loadings=loadings, residuals=influence.residuals * events)
