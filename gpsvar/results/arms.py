"""What the effect and the survival curves of arms share: which arms are compared, and what a summary says of them."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from gpsvar.data.errors import InputError, suggestion
from gpsvar.data.notes import Note, Severity
from gpsvar.data.sample import Sample
from gpsvar.inference.bands import band_alpha
from gpsvar.inference.contrasts import ArmEstimates, Pair
from gpsvar.numerics.arrays import FloatArray
from gpsvar.results.findings import Finding
from gpsvar.results.subgroups import Subgroups
from gpsvar.results.wording import Overview, overview

SIGNS = {"difference": "{} - {}", "ratio": "{} / {}", "odds_ratio": "odds {} / {}"}
# Rules of thumb.
RARE = 0.02  # a chance of an arm below which a unit's outcome there is mostly extrapolated
MOST_RARE = 0.01  # the share of a target population that may have such a chance without a note
SMALL_ARM = 100  # an effective size below which a summary says that the arm is small
UNTRUSTED = Note(
    "This interval cannot be trusted: noise in learned or imported scores biases an estimate that has no outcome "
    'model, calibrated or not. To add one, leave out "~ 1".',
    Severity.UNTRUSTED,
)


class Comparisons:
    """The treated against controls, or each of several arms against a reference. Arms are known by their places."""

    noun = "arms"

    def __init__(self, sample: Sample, reference: Any = None) -> None:
        self._sample, self.several, self.names = sample, sample.several_arms, list(sample.levels.values())
        self.arms = list(sample.levels)  # their numbers in the sample
        if reference is not None and not self.several:
            raise InputError(
                "reference= is for three or more arms. To compare two the other way, change treated= in the "
                "treatment model."
            )
        self._set_against(reference)

    def _set_against(self, reference: Any) -> None:
        self.reference = int(not self.several) if reference is None else self.place("reference", reference)
        self.pairs = [(k, self.reference) for k in range(len(self.names)) if k != self.reference]
        self.every_pair = list(combinations(range(len(self.names)), 2))

    @property
    def reference_name(self) -> Any:
        return self.names[self.reference]

    def place(self, option: str, level: Any) -> int:
        return self.arms.index(self._sample.arm_named(option, level))

    def members(self, name: Any) -> str:
        """Those whose outcomes speak for an arm."""
        return f"the {name} arm"

    def label(self, pair: Pair, scale: str) -> str:
        return SIGNS[scale].format(*(self.names[k] for k in pair)) if self.several else scale

    def versus(self, pair: Pair, names: Sequence[str] = ()) -> str:
        return "{} against {}".format(*((names or self.names)[k] for k in pair))

    def openings(self, treatment: str) -> list[str]:
        """What begins the line of an answer for each pair."""
        return [f"{treatment} {self.versus(pair)}" if self.several else "" for pair in self.pairs]

    def counted(self, counts: Iterable[float]) -> str:
        """A number for each arm, in words."""
        if not self.several:
            return "{:,.0f} treated, {:,.0f} controls".format(*counts)
        return ", ".join(f"{count:,.0f} in {name}" for count, name in zip(counts, self.names, strict=True))

    def rows(self, estimates: ArmEstimates, scales: Sequence[str], alpha: float, band: bool) -> dict[Any, pd.DataFrame]:
        """For each arm and each contrast, a frame with a row for each set.

        An arm's `band` holds over the sets, and a contrast's over the sets and over every pair of arms.
        """
        rows = {
            name: _with_band(partial(estimates.arm_frame, k), alpha, band and band_alpha(estimates.arm(k), alpha))
            for k, name in enumerate(self.names)
        }
        for scale in scales:
            level = band and self._band_alpha(estimates, scale, alpha)
            for pair in self.pairs:
                rows[self.label(pair, scale)] = _with_band(partial(estimates.contrast_frame, pair, scale), alpha, level)
        return rows

    def row(self, estimates: ArmEstimates, pair: Pair, scale: str, alpha: float) -> pd.DataFrame:
        """Any one contrast. Among several arms it has the band that holds for every pair."""
        level = self.several and self._band_alpha(estimates, scale, alpha)
        return _with_band(partial(estimates.contrast_frame, pair, scale), alpha, level)

    def _band_alpha(self, estimates: ArmEstimates, scale: str, alpha: float) -> float:
        """The log of a mean at an end has no variance to go by, so its ratios take the level of the differences."""
        return band_alpha(estimates.contrast(self.every_pair, "difference" if estimates.at_end.any() else scale), alpha)


class StrategyComparisons(Comparisons):
    """Strategies stand where arms do. Of two, the first is set against the second."""

    noun = "strategies"

    def __init__(self, names: Sequence[Any], reference: Any = None) -> None:
        self.names, self.several = list(names), len(names) > 2
        self.arms = list(range(len(names)))
        if reference is not None and not self.several:
            raise InputError(
                "reference= is for three or more strategies. Of two, the first is set against the second, so to "
                "compare them the other way, change their order in strategies=."
            )
        self._set_against(reference)

    def place(self, option: str, level: Any) -> int:
        if (name := str(level)) not in (names := list(map(str, self.names))):
            raise InputError(f"{option} must be one of the strategies, not {level!r}. {suggestion(level, names)}")
        return names.index(name)

    def members(self, name: Any) -> str:
        return f"the followers of {name!r}"

    def openings(self, treatment: str) -> list[str]:
        return list(map(self.versus, self.pairs))

    def counted(self, counts: Iterable[float]) -> str:
        return ", ".join(f"{count:,.0f} ({name})" for count, name in zip(counts, self.names, strict=True))


def _with_band(frame_at: Callable[[float], pd.DataFrame], alpha: float, stricter: float) -> pd.DataFrame:
    if not stricter:
        return frame_at(alpha)
    limits = frame_at(stricter)
    return frame_at(alpha).assign(band_lower=limits["ci_lower"], band_upper=limits["ci_upper"])


def arm_overview(
    data_set: Subgroups[Finding[Any]],
    compared: Comparisons,
    cautions: Sequence[Sequence[str]],
    sizes: Sequence[FloatArray],
) -> Overview:
    """The facts and notes of one data set, given each subgroup's own cautions and effective sizes."""
    settings = data_set.found[0].analysis.settings
    narrow = "" if settings.outcome.small_sample else ", so these plain intervals may be too narrow"

    def small_arms(sizes: FloatArray) -> list[Note]:
        return [
            Note(f"The effective sample size of the {name} arm is small, {size:.0f}{narrow}.", Severity.SMALL, -size)
            for name, size in zip(compared.names, sizes, strict=True)
            if size < SMALL_ARM
        ]

    facts, notes = overview(data_set, [[*small_arms(own), *said] for own, said in zip(sizes, cautions, strict=True)])
    weights = filter(None, (finding.description.design.weights for finding in data_set.found))
    facts["Effective sizes"] = compared.counted(np.sum(sizes, axis=0))
    facts["Largest weight"] = f"{max(each.largest_weight for each in weights):,.1f} times the mean of its arm"
    if settings.treatment.learned and not settings.outcome.modelled:
        notes.insert(0, UNTRUSTED)
    return facts, notes
