"""What a change to each row's own dose would do, as the user reads it."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from gpsvar.data.errors import InputError, check_flag, check_option, counted
from gpsvar.data.labels import GivenLabels
from gpsvar.data.notes import Note, Severity, fact
from gpsvar.data.outcome import Outcome
from gpsvar.estimators import sensitivity as moments
from gpsvar.estimators.augmented import Estimator
from gpsvar.estimators.dose_response import check_data
from gpsvar.estimators.policy import Policies, Reach, Rule
from gpsvar.estimators.rates import RateEstimator, estimator_for
from gpsvar.inference.bands import banded
from gpsvar.inference.contrasts import linked, report
from gpsvar.inference.estimates import Estimates, stack
from gpsvar.inference.linearized import Linearized
from gpsvar.inference.sampling import sampling_of
from gpsvar.numerics.arrays import BoolArray, Computed, FloatArray, IntArray, over, stored
from gpsvar.numerics.families import GAUSSIAN, Family
from gpsvar.numerics.parallel import one_thread
from gpsvar.outcome.contract import OutcomeModel
from gpsvar.outcome.dose_models import dose_model
from gpsvar.report.formats import confidence
from gpsvar.report.plots.dose_response import draw_policy_effects
from gpsvar.report.summary import LOG_ERROR, ResultSummary, Summary, answers, first_answers
from gpsvar.results.confoundable import Confoundable
from gpsvar.results.subgroups import Subgroups
from gpsvar.stages import Analysis, DoseWeighting

ROWS = ("observed", "policy", "difference", "ratio", "total")
WORDS = {
    "shift": "{} shifted by",
    "multiply": "{} multiplied by",
    "at_most": "{} held to at most",
    "at_least": "{} raised to at least",
}


class _Row(NamedTuple):
    """An estimate for each policy, with the family and scale by which it is reported."""

    estimates: Estimates
    family: Family
    scale: str | None

    def frame(self, alpha: float, *, band: bool = False) -> pd.DataFrame:
        frame = (banded if band else report)(*self, alpha)
        return frame.mask(frame["estimate"].isna())


@dataclass(frozen=True, eq=False)
class _Changes:
    """The observed mean, then the means under some policies, then their contrasts with it."""

    estimates: Estimates
    counted: Estimates  # the same, or where a policy may change person-time, those of a row's events
    size: float  # the rows, or their person-time, by which those are multiplied to give totals
    family: Family
    reach: list[Reach]
    model: OutcomeModel | None

    def row(self, name: str) -> _Row:
        count, every = len(self.reach), self.counted if name == "total" else self.estimates
        picks = np.eye(1 + 3 * count)
        observed, (policy, difference, relative) = picks[[0] * count], np.split(picks[1:], 3)
        if name in ("observed", "policy"):
            picked = observed if name == "observed" else policy
            return _Row(linked(every.transformed(picked @ every.values, picked), self.family), self.family, None)
        if name != "ratio":
            matrix = difference * (self.size if name == "total" else 1)
            return _Row(every.transformed(matrix @ every.values, matrix), GAUSSIAN, "difference")
        before, after = every.values[0], policy @ every.values
        positive = (before > 0) & (after > 0)
        before, after = before if before > 0 else 1, np.where(positive, after, 1)
        ratios = every.transformed(np.log1p(difference @ every.values * positive / before), relative / after[:, None])
        return _Row(replace(ratios, values=np.where(positive, ratios.values, np.nan)), GAUSSIAN, "ratio")


class Policy(Confoundable[DoseWeighting]):
    """The outcome had each row's own dose been changed by a rule, from a design's ``policy``.

    For a single policy, `estimate`, `std_err` and `pvalue` are for the difference from the observed mean. With
    ``by=`` each is a Series.
    """

    @one_thread
    def __init__(
        self, parts: Subgroups[Analysis[DoseWeighting]], option: str, values: FloatArray, listed: bool
    ) -> None:
        self._rules = [Rule(**{option: value}) for value in values]
        changes = parts.map(lambda part: _fit(part, self._rules))
        super().__init__(parts, changes.map(lambda each: each.model))
        self._changes, self._option, self._values, self._listed = list(changes.values.values()), option, values, listed

    def _settings(self) -> dict[str, Any]:
        values = self._values.tolist()
        return super()._settings() | {"policy": {self._option: values if self._listed else values[0]}}

    def _keep(self, places: IntArray) -> None:
        self._changes = [self._changes[k] for k in places]

    def _rows(self, name: str) -> list[_Row]:
        """One of the table's rows, in each subgroup."""

        def row(k: int) -> _Row:
            pooled = self._read(lambda source: source._changes[k].row(name).estimates)
            return self._changes[k].row(name)._replace(estimates=pooled)

        return [row(k) for k in range(len(self._parts))]

    def _chief(self) -> list[Estimates]:
        return [row.estimates for row in self._rows("difference")]

    def _moments(self, part: Analysis[DoseWeighting]) -> moments.Moments:
        outcome = moments.with_a_model(part.design.sample, part.outcome)
        return moments.of_policy(*_set_up(part.design, outcome, self._rules))

    def _influence(self, part: Analysis[DoseWeighting]) -> FloatArray:
        estimator, policies = _set_up(part.design, part.outcome, self._rules)
        return np.diff(stored(estimator.means(policies).influence))

    def _single(self, scale: str) -> list[_Row]:
        check_option("scale", scale, ROWS[2:])
        if len(self._values) > 1:
            raise InputError(
                f"There are {len(self._values)} policies. Read summary_frame(), or pass one {self._option}=."
            )
        return self._rows(scale)

    def _contrasts(self, scale: str) -> Estimates:
        estimates = stack([row.estimates for row in self._single(scale)])
        if np.isnan(estimates.values).any():
            raise InputError('A ratio needs positive means, and these are not. Use scale="difference".')
        return estimates

    def _contrast_rows(self, scale: str, alpha: float) -> pd.DataFrame:
        return pd.concat([row.frame(alpha) for row in self._single(scale)])

    @one_thread
    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """The rows `observed`, `policy`, `difference`, `ratio` and `total`.

        `total` is the difference times the rows, or for a rate or trials the change in events: below zero, those
        avoided. Each row counts by any sampling weight. A ratio's `std_err` is that of its log, and it is empty unless
        the means are positive. A list of policies adds a first level to the index, and `band_lower` and `band_upper`,
        which hold for them all at once.
        """
        frames, count = [], len(self._values)
        for own in zip(*map(self._rows, ROWS), strict=True):
            rows = [row.frame(alpha, band=self._listed) for row in own]
            frame = pd.concat(rows)[rows[-1].columns].iloc[np.arange(len(ROWS) * count).reshape(-1, count).T.ravel()]
            several = pd.MultiIndex.from_product([self._values, ROWS], names=[self._option, None])
            frames.append(frame.set_axis(several if self._listed else list(ROWS)))
        return self._groups.joined(frames)

    def summary(self, alpha: float = 0.05, *, notes: str = "gravest") -> Summary:
        """The answer and the estimates, with how many rows the policy moves and how far the data reach.

        At most five notes are printed, the gravest first. ``notes="all"`` prints every one.
        """
        found = [self._df_notes(differences.df.min()) for differences in self._chief()]
        facts, said = self._described(
            lambda source: source._overview(list(map(self._cautions, source._changes, found, strict=True)))
        )
        facts["Estimator"] = (
            "the GPS alone" if self._outcome.covariates is None else "doubly robust: the GPS and an outcome model"
        )
        facts["Total"] = self._total
        frame, caption = self.summary_frame(alpha).dropna(how="all"), f"{confidence(alpha)} intervals"
        if len(self._values) > 1:
            frame = frame[frame.index.get_level_values(-1).isin(["difference", "total"])]
            caption += f", and a band for all {len(self._values)} policies at once"
            rows = pd.concat([row.frame(alpha) for row in self._rows("difference")])
            openings = self._openings([f"{self._option} = {value:g}" for value in self._values])
            answer = [*first_answers(answers(rows, self._measure("difference"), alpha, openings)), self._counted()]
        else:
            answer, caption = self._answer(alpha), caption + LOG_ERROR
        title = f"{self._outcome.name} with {self._rule}, against the doses observed"
        return ResultSummary(title, answer, facts, {caption: frame}, said, notes)

    @property
    def _total(self) -> str:
        """What the row `total` is."""
        outcome, sample = self._outcome, self._parts[0].design.sample
        if any(changes.counted is not changes.estimates for source in self._sources for changes in source._changes):
            words = "the change in the number of events, as person-time changes too"
        else:
            size = "observed person-time" if outcome.is_rate else "trials" if outcome.trials_name else "rows"
            words = f"the difference times the {size}"
        weighted = not np.allclose(sample.weights * sample.weight_scale, 1)
        return f"{words}, each row counted by its sampling weight" if weighted else words

    def _cautions(self, changes: _Changes, found: list[str]) -> list[str]:
        moved, unlikely, stopped = np.max(changes.reach, axis=0)
        up_to = "up to " if len(self._values) > 1 else ""
        reach = (
            f"changes the dose of {up_to}{moved:.1%} of the population, and gives {up_to}{unlikely:.1%} a "
            "dose that almost no one like them has."
        )
        basis = "cannot be trusted" if changes.model is None else "rests on the outcome model"
        poor = Note(f"The policy {reach} For those it {basis}.", Severity.OVERLAP, unlikely)
        notes: list[str] = [poor if unlikely >= 0.01 else fact("The policy", reach)]
        if stopped:
            notes.append(f"For {up_to}{counted(stopped)} the policy stops at the lowest or highest dose observed.")
        return [*found, *notes, *(changes.model.notes if changes.model else ())]

    def plot(
        self,
        *,
        scale: str = "difference",
        alpha: float = 0.05,
        band: bool = True,
        labels: GivenLabels = None,
        ax: Any = None,
    ) -> Figure:
        """The "difference", "ratio" or "total": a forest plot, or for several policies a curve with its `band`.

        `labels` renames columns and levels, as for ``table_one``.
        """
        check_flag("band", band)
        check_option("scale", scale, ROWS[2:])
        dose, outcome = self._names(labels)
        label = f"{outcome}: {self._measure(scale)} against the doses observed"
        if len(self._values) == 1:
            return self._forest(self._rule_for(dose), label, scale, alpha, labels, ax)
        curves = {
            name: row.frame(alpha, band=True).set_axis(self._values).sort_index()
            for name, row in zip(self._curve_names(labels), self._rows(scale), strict=True)
        }
        return draw_policy_effects(curves, (WORDS[self._option].format(dose), label), scale, alpha, band, ax)

    @property
    def _rule(self) -> str:
        return self._rule_for(self._treatment)

    def _rule_for(self, dose: str) -> str:
        ends = dict.fromkeys(f"{end:g}" for end in (self._values.min(), self._values.max()))
        return f"{WORDS[self._option].format(dose)} {' to '.join(ends)}"

    @property
    def _cause(self) -> str:
        return f"having {self._rule}"

    def _headline(self) -> str:
        what = f"{self._outcome.name} with {self._rule}"
        return what if len(self._values) > 1 else self._in_a_line(what)


def _set_up(design: DoseWeighting, outcome: Outcome, rules: list[Rule]) -> tuple[Estimator, Policies]:
    sample = design.sample
    check_data(sample, outcome, design.weights * outcome.observed)
    estimator = estimator_for(design, outcome, lambda outcome: dose_model(design, outcome))
    return estimator, Policies(estimator, design.fit, rules)


def _means(estimator: Estimator, policies: Policies) -> tuple[Linearized, Linearized | None]:
    """The mean outcomes; and where person-time may change, the mean events, of which they are the rates."""
    means, family, bends = Estimator.means(estimator, policies), estimator.outcome.family, policies.bends
    # The data cannot tell a jump just beyond a limit from a bend just within it, so the errors allow for the latter.
    ends = (family.lowest + means.values) / 2, (family.highest + means.values) / 2
    # Written terms may separate a few events, and predict none at all. Half an event of the whole sample's is kept.
    values = np.clip(means.values - bends, *ends).clip(*policies.limits(estimator.outcome)[:, 0])
    means = replace(means, values=values, bias=means.bias + np.diag(bends**2))
    return (
        (means.over(estimator.time.means(policies)), means) if isinstance(estimator, RateEstimator) else (means, None)
    )


def _fit(part: Analysis[DoseWeighting], rules: list[Rule]) -> _Changes:
    sample, outcome, target = part.design.sample, part.outcome, part.design.target * part.outcome.person_time
    estimator, policies = _set_up(part.design, outcome, rules)
    reach = [policies.reach(rule, target) for rule in rules]
    acts, sampling = np.array([each.moved > 0 for each in reach]), sampling_of(sample)
    means, events = _means(estimator, policies)
    estimates = counts = _with_contrasts(means, acts).estimates(sampling, outcome)
    if events is not None:  # those who are spared are at risk for longer
        counts, target = _with_contrasts(events, acts).estimates(sampling, estimator.outcome), part.design.target
    return _Changes(estimates, counts, target.sum() * sample.weight_scale, outcome.family, reach, estimator.model)


def _with_contrasts(means: Linearized, acts: BoolArray) -> Linearized:
    """Contrasts rest on other rows than the means do, and so need small-sample corrections of their own.

    After the differences come the policies' means again, with the errors of policy − ratio × observed. The contrasts of
    a policy which moves no one are exact, and not rounding errors with a p-value.
    """
    (n, count), same = means.influence.shape, np.eye(len(means.values))
    differences = (same[:, 1:] - same[:, :1]) * acts
    relative = (same[:, 1:] - same[:, :1] * over(means.values[1:], means.values[:1])) * acts
    matrix = np.hstack([same, differences, relative])
    return Linearized(
        np.r_[means.values, means.values @ differences, means.values[1:]],
        Computed(n, matrix.shape[1], lambda rows: means.influence[rows] @ matrix),
        Computed(n, matrix.shape[1], lambda rows: means.loadings[rows] @ matrix),
        np.r_[means.dispersion, np.zeros(count - 1), means.dispersion[1:]],
        matrix.T @ means.bias @ matrix,
        np.full(matrix.shape[1], means.left_out[0]),
        means.kurtosis,
        uneven=True,
    )
