"""Everyone gets one dose. No row has exactly that dose, so the correction is a local line through those near it."""

from functools import cached_property

from gpsvar.data.records import Outcome
from gpsvar.effects.interventions import Interventions, with_half_event
from gpsvar.numerics.arrays import NARROW, Computed, FloatArray, RowBlocks
from gpsvar.numerics.families import GAUSSIAN
from gpsvar.numerics.kernels import Smoother


class Doses(Interventions):
    """The smoother holds the estimator's weights, and sums over its bins in place of the rows."""

    def __init__(self, smoother: Smoother, bandwidth: float, doses: FloatArray, residuals: FloatArray | None) -> None:
        """With no outcome model, `residuals` are the outcomes' from the smooth at each row's own dose."""
        super().__init__(smoother.weights, len(doses))
        self.smoother, self.doses, self.residuals = smoother, doses, residuals
        self.kernel, self.line = smoother.tables(doses, bandwidth)

    def treatments(self, rows: slice) -> FloatArray:
        return self.doses[None]

    def relevance(self, rows: slice) -> FloatArray:
        codes = self.smoother.codes[rows]
        return self.line.take(codes, axis=0) if len(self.doses) > NARROW else self.line.T.take(codes, axis=1).T

    @cached_property
    def weights(self) -> RowBlocks:
        def block(rows: slice) -> FloatArray:
            relevance = self.relevance(rows)
            relevance *= self.row_weights[rows, None]
            return relevance

        return Computed(*self.shape, block)

    def mean(self, values: FloatArray) -> FloatArray:
        return self.smoother.totals(values) @ self.line

    def deviations(self, values: FloatArray) -> RowBlocks:
        """An outcome model's spline has taken the smooth from its residuals already."""
        return (values if self.residuals is None else self.residuals)[:, None]

    def in_range(self, means: FloatArray, outcome: Outcome) -> FloatArray:
        """A line may cross zero, and a window may have no events. So half an event is added."""
        family = outcome.family
        if family is GAUSSIAN:
            return means
        event = outcome.event_size * self.smoother.totals(self.row_weights / outcome.person_time) @ self.kernel**2
        return with_half_event(means, event, family)
