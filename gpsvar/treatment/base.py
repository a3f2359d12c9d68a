"""What every treatment model shares: its options, its place among statsmodels' models, and how it is fitted again."""

import copy
import inspect
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gpsvar.data.errors import InputError, quietly
from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.sample import ModelData, RowOptions, Sample
from gpsvar.numerics.arrays import FloatArray
from gpsvar.stages import TreatmentFit


def shared_options(arguments: Mapping[str, Any]) -> RowOptions:
    """The options that every treatment model takes, picked by name from the arguments of a call.

    Each public function spells them out in its signature, for its users, and passes its ``locals()`` here.
    """
    names = inspect.signature(RowOptions).parameters
    return RowOptions(**{name: arguments[name] for name in names if name in arguments})


class TreatmentModel:
    """Mixin, placed before a statsmodels ``Model``, for a model whose rows have been read into an `ModelData`.

    Its `matrix` may be sparse, so statsmodels' `exog` is made only when it is asked for.
    """

    data: Any
    matrix: Matrix

    @classmethod
    def from_model_data(cls, model_data: ModelData, **settings: Any) -> Self:
        """The model of rows that have been read and checked already."""
        model = cls.__new__(cls)
        model._set_up(model_data, **settings)
        return model

    def _set_up(self, model_data: ModelData, *settings: Any, **named: Any) -> None:
        raise NotImplementedError

    def _start_statsmodels(self, endog: Any, model_data: ModelData, **options: Any) -> None:
        """Run statsmodels' constructor on the dense columns. They have been checked, so it need not check them."""
        self.matrix = model_data.mean.narrow()
        super().__init__(endog, self.exog, hasconst=False, **options)  # type: ignore[call-arg]
        self.matrix = model_data.mean

        self.k_constant = self.data.k_constant = int(model_data.mean.standardized.constant.any())
        self.data.ynames = model_data.sample.name
        self.data.xnames = model_data.mean.names

    def with_dense_columns(self) -> Self:
        """A stand-in without the sparse columns, for statsmodels' code that only counts the rows."""
        other = copy.copy(self)
        other.matrix = self.matrix.narrow()
        return other

    @property
    def exog(self) -> FloatArray:
        """The model's matrix. Sparse columns are filled in at each call."""
        return self.matrix.dense("statsmodels' exog, which this method needs,")

    @exog.setter
    def exog(self, given: Any) -> None:
        """statsmodels' constructor assigns it, and `matrix` holds it already."""


@dataclass(frozen=True, eq=False)
class Refit:
    """A model's data, and the steps from them to its fit. It is what `TreatmentFit.without` holds.

    A sensitivity analysis calls it to measure the strength of some covariates, by leaving them out.
    """

    model_data: ModelData
    steps: tuple[Callable[[Any], Any], ...]

    def __call__(self, names: frozenset[Hashable]) -> TreatmentFit:
        model_data = self.model_data
        variance = None if model_data.variance is None else model_data.variance.without(names)
        made: Any = ModelData(model_data.sample.without(names), model_data.mean.without(names), variance)
        with quietly():  # the warnings were given for the whole model
            for step in self.steps:
                made = step(made)
        return made


def then(refit: Any, step: Callable[[Any], Any]) -> Refit | None:
    """A refit with a further step, such as a calibration. Scores made elsewhere have none."""
    return None if refit is None else Refit(refit.model_data, (*refit.steps, step))


def check_not_long(sample: Sample, method: str) -> None:
    """Refuse a design that has no sound form for a treatment over time."""
    if sample.whole_panel is not None:
        raise InputError(
            f"{method} does not apply to long data: it compares rows with like covariates, and so removes whatever "
            "earlier treatment did through them. Use weight(), or keep the first period and leave out id= and period=."
        )


def check_predictable(sample: Sample) -> None:
    """Refuse to predict from a model that speaks for only some rows of long data."""
    if sample.whole is not None:
        raise InputError(
            f"The model cannot predict for new data, as it leaves out the rows in which {sample.name!r} is determined "
            "by the period before. Use scores for all the rows of the fit, or params for the others."
        )


def layout_facts(sample: Sample) -> dict[str, int | None]:
    """A summary's lines on how the rows are grouped."""
    panel = sample.whole_panel
    if panel is None:
        return {"Clusters": sample.n_clusters}
    return {
        "People": panel.n_people,
        "Periods": panel.count,
        "Clusters": sample.n_clusters if panel.clustered else None,
    }


def is_complex(sample: Sample) -> bool:
    """Whether the rows are clustered, or unequally weighted by more than rounding."""
    return sample.clusters is not None or bool(np.ptp(sample.weights) > 1e-12)
