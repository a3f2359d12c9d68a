"""The options that every question about an outcome takes."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from gpsvar.data.codes import check_no_codes
from gpsvar.data.errors import InputError, NoColumnError
from gpsvar.data.learner import read_learner
from gpsvar.data.outcome import read_outcome
from gpsvar.data.records import Outcome, Sample


class OutcomeOptions(NamedTuple):
    """As the caller gave them."""

    cause: int | None
    censoring: str | None
    learner: Any
    folds: int
    seed: int
    small_sample: bool
    family: Any = None
    person_time: Hashable | None = None
    trials: Hashable | None = None
    horizon: float | None = None
    over_time: bool = False

    def read(self, sample: Sample, outcome: str) -> Outcome:
        """The outcome on the sample's rows."""
        options = self._asdict()
        del options["folds"], options["seed"]
        if self.learner is not None:
            options["learner"] = read_learner(sample, self.learner, folds=self.folds, seed=self.seed)
        try:
            values = read_outcome(sample, outcome, **options)
        except NoColumnError as error:
            raise InputError(
                f"{error} The data were copied when the treatment model was built, so a column added since then is "
                "not among them. Add it first, and build the model again."
            ) from None
        if self.family is None:
            check_no_codes(values)
        return values
