"""A result that reads its estimates from one data set, or from several imputed ones."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property
from typing import Any, Self

import numpy as np

from gpsvar.data.notes import Note, Severity
from gpsvar.inference.estimates import Estimates
from gpsvar.inference.rubin import PooledEstimates, pooled
from gpsvar.numerics.arrays import FloatArray, IntArray
from gpsvar.report.merging import merged_facts, merged_notes, ranged
from gpsvar.results.outcome_model import FittedOutcome
from gpsvar.results.result import Result
from gpsvar.results.subgroups import Subgroups, shared
from gpsvar.results.tally import Tally, count
from gpsvar.stages import Weighting

type Description = tuple[dict[str, Any], list[str]]  # the facts and notes of a summary
FEW_DF = 30
SAME = Note(
    "Every data set gives the same estimates. Check that they are separate imputations, of columns that are in use.",
    Severity.UNTRUSTED,
)


class Poolable[Kind: Weighting](Result[Kind]):
    """A pool is a copy of its first member, so whatever differs between data sets must be got through `_read`."""

    members: tuple[Self, ...] = ()
    """The results that ``gv.pool`` was given. It is empty for any other result."""
    _aligned: tuple[Self, ...] = ()  # the same, on the pool's subgroups and grid

    @property
    def _sources(self) -> tuple[Self, ...]:
        """A result for each data set."""
        return self._aligned or (self,)

    def _read[Answer](self, question: Callable[[Self], Answer]) -> Answer:
        """The answer, pooled if there are several data sets. Ask for it on the scale where limits are formed."""
        return pooled([question(source) for source in self._sources])

    def _settings(self) -> dict[str, Any]:
        """What the members of a pool must agree in."""
        outcome, follow_up = self._outcome, self._outcome.follow_up
        return {
            "treatment": self._treatment,
            "horizon": follow_up and follow_up.horizon,
            "outcome": outcome.name,
            "family": self._family.name,
            "person_time": outcome.time_name,
            "trials": outcome.trials_name,
            "time": follow_up and follow_up.time_name,
            "event": follow_up and follow_up.event_name,
            "by": self._by,
            "estimator": "the design alone" if outcome.covariates is None else "with an outcome model",
            "sampling": "rows" if self._parts[0].design.sample.clusters is None else "clusters",
            "small_sample": outcome.small_sample,
        }

    def _pool(self, members: Sequence[Self]) -> Self:
        groups = shared([member._groups for member in members])
        aligned = tuple(member._within(groups) for member in members)
        result = aligned[0]._copy()
        result.members, result._aligned = tuple(members), aligned
        result._gather()
        return result

    def _copy(self) -> Self:
        """Without what was computed on first use."""
        result = copy(self)
        for name in vars(self):
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(result, name)
        return result

    def _within(self, groups: Subgroups[Any]) -> Self:
        """A copy that has only some of the subgroups."""
        result, own = self._copy(), list(self._groups.values)
        places = np.array([own.index(level) for level in groups.values])
        result._groups = groups.holding([self._groups.values[level] for level in groups.values])
        result._parts = [self._parts[k] for k in places]
        result._keep(places)
        return result

    def _keep(self, places: IntArray) -> None:
        """Cut what a subclass holds for each subgroup down to these."""
        raise NotImplementedError

    def _gather(self) -> None:
        """In a new pool, replace what a subclass holds of the first member alone."""

    def _chief(self) -> list[Estimates]:
        """The estimates whose missing information a pool's summary gives."""
        raise NotImplementedError

    def _described(self, describe: Callable[[Self], Description]) -> Description:
        """What is said of each data set, merged."""
        if not self.members:
            return describe(self)
        facts, notes = zip(*map(describe, self._sources), strict=True)
        chief = [each for each in self._chief() if isinstance(each, PooledEstimates)]
        shares = np.concatenate([each.missing_information[each.std_err > 0] for each in chief])
        added = {
            "Pooled": f"over {len(self.members)} imputed data sets, by Rubin's rules",
            "Fraction of missing information": ranged([f"{share:.2f}" for share in shares]) or None,
        }
        same = [] if any(each.between.max() > 1e-12 for each in chief) else [SAME]
        return added | merged_facts(facts), [*same, *merged_notes(notes, self._by)]

    def _df_notes(self, df: float, what: str = "the difference", few: float = FEW_DF) -> list[str]:
        """Why an interval is longer than its standard error suggests, if it is."""
        units = "rows, clusters or imputed data sets" if self.members else "rows or clusters"
        words = f"Few {units} carry {what}, so its t quantile has {df:.1f} degrees of freedom."
        return [Note(words, Severity.CAUTION, -df)] if df < few else []

    def _counts(self) -> FloatArray:
        """Subgroups by arms by the events, rows and person-time. For a pool, the means over its data sets."""
        return np.mean([[count(p.design, p.outcome) for p in source._parts] for source in self._sources], axis=0)

    def _counted(self) -> str:
        """The events and rows in words."""
        tally, totals = Tally.of(self._outcome), self._counts().sum(axis=0)
        levels, mean = self._parts[0].design.sample.levels, ", on average over the data sets" if self.members else ""
        if not levels:
            return tally.words(totals[0]) + mean
        return (
            "; ".join(
                f"{tally.words(own)} ({self._arm_name(name)})"
                for name, own in zip(levels.values(), totals, strict=True)
            )
            + mean
        )

    def _refuse_in_a_pool(self, name: str) -> None:
        if self.members:
            raise AttributeError(f"Each imputed data set has its own {name}. Read one, as in members[0].{name}.")

    @property
    def outcome_model(self) -> FittedOutcome | None:
        """The outcome model, whose ``summary()`` has its terms and coefficients. None for ``"y ~ 1"``."""
        self._refuse_in_a_pool("outcome_model")
        return super().outcome_model

    def __repr__(self) -> str:
        text = super().__repr__()
        return f"{text[:-1]}, pooled over {len(self.members)} data sets>" if self.members else text
