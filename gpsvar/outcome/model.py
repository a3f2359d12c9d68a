"""What the estimator needs of an outcome model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from gpsvar.data.notes import Note, Severity
from gpsvar.data.outcome import Outcome
from gpsvar.data.sample import Sample
from gpsvar.description.outcome import ModelDescription
from gpsvar.numerics.arrays import BoolArray, Computed, FloatArray, RowBlocks
from gpsvar.numerics.outliers import LONE, tame_range
from gpsvar.report.merging import same_levels

# For some rows, their treatment under each intervention, in columns. One row of it may stand for them all.
type Treatments = Callable[[slice], FloatArray]


class ModelInfluence(NamedTuple):
    """How the estimates depend on the outcomes through one fit. A row's influence is its loading times its residual."""

    loadings: RowBlocks  # the derivatives of the estimates in each row's outcome
    residuals: FloatArray
    bias: FloatArray | float = 0  # the expected outer product of the error that shrinkage leaves in the estimates
    left_out: bool = False  # whether the residuals are as if each one's whole cluster had been left out of the fit


class OutcomeModel(ABC):
    """Each row's mean outcome under any treatment. It is held fixed unless it overrides `backward`."""

    fitted: FloatArray  # under the row's own treatment
    leverage_correction: FloatArray | float = 0  # what each residual lacks because its own row was fitted
    notes: tuple[str, ...] = ()  # what the model is, for summaries
    link: str | None = None  # the scale of its coefficients, if not the family's usual one

    @abstractmethod
    def predict(self, treatments: FloatArray, rows: slice) -> FloatArray:
        """The means of some rows, with a column for each of `treatments`."""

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


# An outcome model that is made of one for each arm.


class Given(OutcomeModel):
    """Predictions that are held fixed, whatever the treatment."""

    def __init__(self, fitted: FloatArray, *notes: str) -> None:
        self.fitted, self.notes = fitted, notes

    def predict(self, treatments: FloatArray, rows: slice) -> FloatArray:
        return np.repeat(self.fitted[rows, None], treatments.shape[1], axis=1)


class PerArm(OutcomeModel):
    """Model k is fitted to arm k alone, and its `fitted` are every row's mean in that arm."""

    def __init__(self, sample: Sample, models: Sequence[OutcomeModel]) -> None:
        self.arms, self.models, self.names = sample.treatment, models, [sample.levels[k] for k in range(len(models))]
        self.fitted = np.choose(self.arms.astype(np.intp), [model.fitted for model in models])
        self.leverage_correction = sum(model.leverage_correction for model in models)
        self.notes = tuple(dict.fromkeys(note for model in models for note in model.notes))

    def predict(self, treatments: FloatArray, rows: slice) -> FloatArray:
        return sum((treatments == k).T * model.fitted[rows] for k, model in enumerate(self.models)).T  # type: ignore[union-attr]

    def backward(
        self, treatments: Treatments, by_prediction: RowBlocks | None, by_fitted: RowBlocks
    ) -> list[ModelInfluence]:
        def gradient(k: int) -> RowBlocks:
            def block(rows: slice) -> FloatArray:
                own = by_fitted[rows] * (self.arms[rows, None] == k)
                return own if by_prediction is None else own + by_prediction[rows] * (treatments(rows) == k)

            return Computed(by_fitted.shape[0], by_fitted.shape[1], block)

        return [each for k, model in enumerate(self.models) for each in model.backward(treatments, None, gradient(k))]

    def describe(self) -> ModelDescription:
        joined = ModelDescription.joined(model.describe() for model in self.models)
        modelled = (name for name, model in zip(self.names, self.models, strict=True) if np.ptp(model.fitted))
        return replace(joined, by_arm=True, modelled_arms=tuple(modelled))

    def coefficients(self) -> pd.DataFrame:
        frames = {name: model.coefficients() for name, model in zip(self.names, self.models, strict=True)}
        fitted = {name: frame for name, frame in frames.items() if len(frame)}
        return pd.concat(fitted, names=["arm"]) if fitted else super().coefficients()


# A limit on how far a searched model may extrapolate.


class Bounded(OutcomeModel):
    """Predictions stay within the range of the fitted values, widened by itself at each end.

    Under a treatment that no one like it had, one row's product of three covariates could else outweigh all the
    other rows. Where a prediction is held back, the errors allow for the truth being in the middle.
    """

    def __init__(self, model: OutcomeModel, in_fit: BoolArray) -> None:
        seen = model.fitted[in_fit]
        self.model, self.limits = model, (seen.min() - np.ptp(seen), seen.max() + np.ptp(seen))
        self.fitted, self.leverage_correction, self.notes = (
            model.fitted.clip(*self.limits),
            model.leverage_correction,
            model.notes,
        )

    def predict(self, treatments: FloatArray, rows: slice) -> FloatArray:
        return self.model.predict(treatments, rows).clip(*self.limits)

    def backward(
        self, treatments: Treatments, by_prediction: RowBlocks | None, by_fitted: RowBlocks
    ) -> list[ModelInfluence]:
        if by_prediction is None:
            return self.model.backward(treatments, None, by_fitted)
        held: dict[int, FloatArray] = {}  # by block

        def free(rows: slice) -> FloatArray:
            predictions, slopes = self.model.predict(treatments(rows), rows), by_prediction[rows]
            if self.limits[0] <= predictions.min() and predictions.max() <= self.limits[1]:
                return slopes
            beyond = slopes * (predictions.clip(*self.limits) != predictions)
            held[rows.start] = beyond.sum(axis=0)
            return slopes - beyond

        n, m = by_fitted.shape
        (feedback,) = self.model.backward(treatments, Computed(n, m, free), by_fitted)
        doubt = np.ptp(self.limits) / 2 * sum(held.values(), np.zeros(m))
        return [feedback._replace(bias=feedback.bias + np.diag(doubt**2))]

    def describe(self) -> ModelDescription:
        return self.model.describe()

    def coefficients(self) -> pd.DataFrame:
        return self.model.coefficients()


# An outcome far beyond all the others, which no data can credit to the treatment rather than to its row.


def wild_outcomes(sample: Sample, outcome: Outcome) -> BoolArray:
    """The rows with a wild outcome, or a wild person-time."""
    seen, wild = outcome.observed, np.zeros(len(sample), dtype=bool)
    for x in outcome.amounts.values():
        low, high = tame_range(x[seen], LONE)
        wild |= seen & ((x < low) | (x > high))
    return wild & (np.ptp(sample.treatment[seen & ~wild]) > 0)


class WildOutcomes(OutcomeModel):
    """A model of the other rows. Each wild row keeps its outcome under every treatment.

    The errors allow for the opposite too, that its own treatment caused all that sets it apart.
    """

    def __init__(self, model: OutcomeModel, y: FloatArray, wild: BoolArray) -> None:
        self.model, self.wild = model, wild
        self.fitted, self.leverage_correction = np.where(wild, y, model.fitted), model.leverage_correction
        self.notes = (
            *model.notes,
            Note(
                "An extreme outcome is left out of the outcome model's fit, and taken to be the same under every "
                "treatment. The interval is widened in case the treatment caused it.",
                Severity.WILD,
            ),
        )

    def predict(self, treatments: FloatArray, rows: slice) -> FloatArray:
        return np.where(self.wild[rows, None], self.fitted[rows, None], self.model.predict(treatments, rows))

    def backward(
        self, treatments: Treatments, by_prediction: RowBlocks | None, by_fitted: RowBlocks
    ) -> list[ModelInfluence]:
        def tame(slopes: RowBlocks) -> RowBlocks:
            return Computed(slopes.shape[0], slopes.shape[1], lambda rows: slopes[rows] * ~self.wild[rows, None])

        first, *others = self.model.backward(
            treatments, None if by_prediction is None else tame(by_prediction), tame(by_fitted)
        )
        bias, typical = first.bias, self.fitted[~self.wild].mean()
        for row in (slice(i, i + 1) for i in np.flatnonzero(self.wild)):
            shift = (self.fitted[row] - typical) * (
                by_fitted[row] + (0 if by_prediction is None else by_prediction[row])
            )
            bias = bias + shift.T @ shift
        return [first._replace(bias=bias), *others]

    def describe(self) -> ModelDescription:
        return replace(self.model.describe(), wild_outcomes=int(self.wild.sum()))

    def coefficients(self) -> pd.DataFrame:
        return self.model.coefficients()


# A model of events whose person-time depends on the treatment.


class Events(OutcomeModel):
    """A row's events, as its rate times its person-time."""

    def __init__(self, rate: OutcomeModel, time: OutcomeModel, observed_time: FloatArray) -> None:
        self.rate, self.time, self.observed_time = rate, time, observed_time
        self.fitted = rate.fitted * time.fitted
        self.leverage_correction = observed_time * rate.leverage_correction + rate.fitted * time.leverage_correction
        note = Note(
            "The treatment may change person-time, so a rate is mean events over mean person-time, each modelled.",
            Severity.DESCRIPTION,
        )
        self.notes = (*rate.notes, note)

    def predict(self, treatments: FloatArray, rows: slice) -> FloatArray:
        return self.rate.predict(treatments, rows) * self.time.predict(treatments, rows)

    def backward(
        self, treatments: Treatments, by_prediction: RowBlocks | None, by_fitted: RowBlocks
    ) -> list[ModelInfluence]:
        n, m = by_fitted.shape

        def through(model: OutcomeModel, other: OutcomeModel, events: FloatArray) -> list[ModelInfluence]:
            """`events` are those that one unit of this model's outcome stands for."""
            predictions = None
            if by_prediction is not None:
                predictions = Computed(n, m, lambda rows: by_prediction[rows] * other.predict(treatments(rows), rows))
            fitted = Computed(n, m, lambda rows: by_fitted[rows] * other.fitted[rows, None])
            return [_in_events(each, events) for each in model.backward(treatments, predictions, fitted)]

        typical = np.full(n, self.rate.fitted.mean())
        return through(self.rate, self.time, self.observed_time) + through(self.time, self.rate, typical)

    def describe(self) -> ModelDescription:
        return replace(self.rate.describe(), models_person_time=True)

    def coefficients(self) -> pd.DataFrame:
        tables = same_levels([self.rate.coefficients(), self.time.coefficients()])
        return pd.concat(tables, keys=["rate", "person-time"], names=["model"])


def _in_events(feedback: ModelInfluence, events: FloatArray) -> ModelInfluence:
    n, m = feedback.loadings.shape
    loadings = Computed(n, m, lambda rows: feedback.loadings[rows] / events[rows, None])
    return feedback._replace(loadings=loadings, residuals=feedback.residuals * events)
