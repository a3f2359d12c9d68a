"""From the dose as given to the part whose mean and spread are fitted.

A heap at the lowest dose, such as non-smokers, is a state of its own in a two-part model (Cragg 1971). Its chance has
a logit model, and the GPS is fitted to the rows above it, on the log scale if that is asked for.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from gpsvar.data.errors import InputError, check_option, counted, listed
from gpsvar.data.sample import ModelData, Sample
from gpsvar.numerics.arrays import FloatArray, blocks
from gpsvar.numerics.dose_distribution import on_scale
from gpsvar.numerics.doses import LEAST_ROWS, LEAST_SHARE, above_heap, lowest_heap
from gpsvar.numerics.families import Logit
from gpsvar.numerics.glm import fit_glm
from gpsvar.numerics.matrices import side_by_side
from gpsvar.numerics.parallel import one_thread
from gpsvar.numerics.standardized import Standardized

# The weight of a penalty on the mean square of the heap's logits. It only keeps the fit finite where some covariates
# occur on one side alone, as in test_the_chance_of_a_heap_where_sites_lack_it.
RIDGE = 1e-4
LARGEST_LOGIT = 30  # so that neither a chance nor its complement rounds to zero


class DoseParts:
    """The whole `sample`, and the `modelled` part of it: the rows `above` any heap, with the dose `scaled`."""

    def __init__(self, model_data: ModelData, transform: str | None) -> None:
        if transform is not None:
            check_option("transform", transform, ("log",))
        self.sample = sample = model_data.sample
        self.log = transform == "log"
        self.heap = lowest_heap(sample.treatment)
        self.above = above_heap(sample.treatment, self.heap)
        self.scaled = on_scale(np.where(self.above, sample.treatment, 1), log=self.log)
        self._check_logs()

        self._heap_model = None if self.heap is None else HeapModel(sample, self.heap)
        self.modelled = self._modelled_part(model_data)
        kept = set(self.modelled.mean.names)
        self._lost_terms = [name for name in model_data.mean.names if name not in kept]

    def _check_logs(self) -> None:
        sample = self.sample
        if lost := np.count_nonzero(np.isinf(self.scaled)):
            raise InputError(
                f'transform="log" needs positive doses, but {sample.name!r} is zero or less in {counted(lost)}, '
                f"down to {sample.treatment.min():.7g}. Zeros are allowed as a heap at the lowest dose, of at least "
                f"{LEAST_ROWS} rows and {LEAST_SHARE:.0%} of all. Leave those rows out, add a constant to the dose, "
                "or use no transform."
            )

    def _modelled_part(self, model_data: ModelData) -> ModelData:
        sample = self.sample
        if self.log:
            sample = replace(sample, treatment=self.scaled, name=f"log({sample.name})")
        if self.heap is None:
            return replace(model_data, sample=sample)

        assert model_data.variance is not None
        mean = model_data.mean.estimable_on(self.above)
        variance = model_data.variance.estimable_on(self.above)
        return replace(model_data, sample=sample.take(self.above), mean=mean, variance=variance)

    @property
    def frame(self) -> Any:
        """The data of the whole sample's rows."""
        return self.sample.frame.take(self.sample.rows)

    @property
    def log_jacobian(self) -> FloatArray | float:
        """What turns each modelled row's log density into that of the dose itself."""
        return -self.modelled.sample.treatment if self.log else 0.0

    @property
    def notes(self) -> list[str]:
        """What every later stage should repeat."""
        name = self.sample.name
        notes = []
        if self.log:
            notes.append(f"The GPS is fitted to the log of {name}. Doses and densities are in its own units.")
        if self.heap is not None:
            notes.append(
                f"{name} is {self.heap:g} in {np.sum(~self.above):,} of {counted(len(self.sample))}. That heap is a "
                "state of its own, whose chance has a logit model. The GPS's mean and spread are fitted to the "
                f"{counted(self.above.sum())} above it."
            )
        if self._lost_terms:
            notes.append(f"Left out of that mean, as those rows cannot estimate them: {listed(self._lost_terms)}.")
        return notes

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """An error in fitting the modelled part says which rows it speaks of."""
        try:
            yield
        except InputError as error:
            if self.heap is None:
                raise
            raise InputError(
                f"{error} The fit is to the {counted(self.above.sum())} above the heap at {self.heap:g}."
            ) from None

    def heap_chance(self, data: Any = None) -> FloatArray | float:
        """For the whole sample's rows, or for new data."""
        return 0.0 if self._heap_model is None else self._heap_model.chance(data)


class HeapModel:
    """A logit model of being at the heap, on all the covariates."""

    @one_thread
    def __init__(self, sample: Sample, dose: float) -> None:
        n = len(sample)
        x = Standardized(side_by_side(np.ones(n), sample.covariates.values))
        heaped = (sample.treatment == dose).astype(float)
        coef = fit_glm(x, heaped, sample.weights, _ShrunkenLogit(RIDGE / n)).coef

        self._covariates = sample.covariates
        self._intercept = coef[0]
        self._center = x.center[1:]
        self._slopes = coef[1:] / x.scale[1:]

    def chance(self, data: Any = None) -> FloatArray:
        """For the sample's rows, or for new data."""
        x = self._covariates.values if data is None else self._covariates.transform(data)
        logits = np.concatenate([np.empty(0), *((x[rows] - self._center) @ self._slopes for rows in blocks(len(x)))])
        return special.expit((self._intercept + logits).clip(-LARGEST_LOGIT, LARGEST_LOGIT))


class _ShrunkenLogit(Logit):
    """Each row's log-likelihood less penalty·η²/2: a ridge that no coding of the columns affects."""

    def __init__(self, penalty: float) -> None:
        self.penalty = penalty

    def terms(self, eta: FloatArray, y: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        loglike, score, curvature = super().terms(eta, y)
        return loglike - self.penalty * eta**2 / 2, score - self.penalty * eta, curvature + self.penalty
