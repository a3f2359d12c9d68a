"""Several results side by side: outcomes, designs or cohorts."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd
lazy from matplotlib.figure import Figure

from gpsvar.data.errors import InputError, check_number, check_option, counted, listed
from gpsvar.data.labels import GivenLabels, read_labels
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.parallel import one_thread
from gpsvar.report.formats import COLUMNS, LIMITS, capital, interval_column, p_value
from gpsvar.report.plots.forest import Forest, draw_forests
from gpsvar.report.summary import Reported, Summary
from gpsvar.results.dose_response import DoseResponse
from gpsvar.results.single_effect import Compared, SingleEffect
from gpsvar.results.survival import Survival

COUNTS = [
    f"{name}{arm}" for arm in ("", "_treated", "_control") for name in ("events", "rows", "person_time", "trials")
]
REMEDIES = {
    Survival: 'Pass the risks by one time, as in design.effect("Surv(time, event)", horizon=5).',
    DoseResponse: "Pass design.trend(...) or design.policy(...), which are one number each.",
}


def compare(results: Mapping[Hashable, Any]) -> Comparison:
    """Put several outcomes, designs or cohorts in one table and one forest plot.

    Parameters
    ----------
    results : dict
        From a label to the result of ``effect``, ``trend`` or a single ``policy``, or to a pool of those.

    Examples
    --------
    >>> import gpsvar as gv
    >>> fit = gv.PropensityModel.from_formula("qsmk ~ age + sex", gv.datasets.load_nhefs()).fit()
    >>> table = gv.compare({"Weights": fit.weight().effect("death"), "Strata": fit.stratify().effect("death")})
    >>> table.summary_frame(scale="ratio")["events_treated"].to_dict()
    {'Weights': 91, 'Strata': 91}
    """
    if not isinstance(results, Mapping) or not results:
        found = "an empty one" if isinstance(results, Mapping) else f"a {type(results).__name__}"
        raise InputError(f'compare takes a dict from labels to results, not {found}. Pass {{"Death": effect, ...}}.')
    for label, result in results.items():
        for kind, remedy in REMEDIES.items():
            if isinstance(result, kind):
                raise InputError(f"compare takes single estimates, but {label!r} is a curve. {remedy}")
        if not isinstance(result, SingleEffect):
            raise InputError(
                f"compare takes the results of effect, trend or policy, but {label!r} is of type "
                f"{type(result).__name__}. Call one of those on a design."
            )
    return Comparison({label: Compared.of(label, result) for label, result in results.items()})


class _Entry(NamedTuple):
    """One result on one scale."""

    label: Hashable
    result: Compared
    table: pd.DataFrame  # the usual columns, indexed by words for the subgroup and the contrast
    labels: GivenLabels  # those of the plot's that this result knows


class Comparison(Reported):
    """Several results side by side, from ``gv.compare``.

    Its methods take `scale`: "difference", or "ratio" or "odds_ratio" where every result has one.
    """

    def __init__(self, results: Mapping[Hashable, Compared]) -> None:
        self._results = dict(results)

    @one_thread
    def _entries(self, alpha: float, scale: str, labels: GivenLabels = None) -> list[_Entry]:
        check_number("alpha", alpha, 0, 1)
        check_option("scale", scale, ("difference", "ratio", "odds_ratio"))
        entries, lacking, shared = [], [], _shared_out(labels, list(self._results.values()))
        for (label, result), own in zip(self._results.items(), shared, strict=True):
            try:
                table = result.contrasts(scale, alpha)[COLUMNS]
            except InputError:
                if scale == "difference":
                    raise
                table = pd.DataFrame(columns=COLUMNS)
            if table["estimate"].isna().all():
                lacking.append(label)
            else:
                entries.append(_Entry(label, result, table.set_axis(result.row_names(own)), own))
        if lacking:
            raise InputError(
                f'scale="{scale}" needs one in every result, and there is none for {listed(lacking)}. Use '
                'scale="difference", or compare the others alone.'
            )
        return entries

    def summary_frame(self, alpha: float = 0.05, *, scale: str = "difference") -> pd.DataFrame:
        """A row for each label, with that result's own numbers. A ratio's `std_err` is that of its log.

        If any result has subgroups or several arms, a second level of the index names them. After the usual columns
        come the `measure`, and the unweighted `events`, `rows`, `person_time` and `trials` that apply, in all and by
        arm. Among several arms, `_treated` is the arm compared and `_control` its reference. A pool has mean counts.
        For long data `rows` counts people, and a strategy's are its followers.
        """
        entries = self._entries(alpha, scale)
        frames = [
            pd.concat([table.reset_index(drop=True).assign(measure=_unit(result, scale)), _counts(result)], axis=1)
            for _, result, table, _ in entries
        ]
        frame = pd.concat(frames, ignore_index=True)
        counts = [name for name in COUNTS if name in frame]
        frame = frame.astype({name: int for name in counts if (frame[name] % 1 == 0).all()})
        index = pd.Index(
            [entry.label for entry in entries for _ in entry.table.index], name="label", tupleize_cols=False
        )
        if any(lines := [line for entry in entries for line in entry.table.index]):
            index = pd.MultiIndex.from_arrays([index, lines], names=["label", "row"])
        return frame[[*COLUMNS, "measure", *counts]].set_axis(index)

    def _panels(self, alpha: float, scale: str, labels: GivenLabels = None) -> list[Forest]:
        """The estimates that can share an axis. Ratios have no unit, but for the step of a trend."""
        groups: dict[str, list[_Entry]] = {}
        for entry in self._entries(alpha, scale, labels):
            key = _unit(entry.result, scale) if scale == "difference" else _step(entry.result)
            groups.setdefault(key, []).append(entry)
        return [_panel(entries, scale) for entries in groups.values()]

    def summary(self, alpha: float = 0.05, *, scale: str = "difference") -> Summary:
        """The estimates with their events and rows, under a heading for each unit."""
        tables = {}
        for title, table, counts in self._panels(alpha, scale):
            cells = interval_column(table[LIMITS].to_numpy(float), float(scale != "difference"), alpha)
            cells["p"] = list(map(p_value, table["pvalue"]))
            cells |= {heading.replace("\n", " "): list(column) for heading, column in counts.items()}
            tables[title] = pd.DataFrame(cells, index=table.index)
        notes = [
            "Counts are of the rows in use, without their weights. Nothing is adjusted for multiple comparisons.",
            "Each result's own summary() has its notes on balance and overlap.",
        ]
        if any(result.data_sets > 1 for result in self._results.values()):
            notes.append("A pool's counts are the means over its data sets.")
        designs = {str(label): _analysis(result) for label, result in self._results.items()}
        facts = {"Analysis": next(iter(designs.values()))} if len(set(designs.values())) == 1 else designs
        return Summary(f"Comparison of {counted(len(self._results), 'result')}", facts, tables, notes)

    def plot(
        self, *, scale: str = "difference", alpha: float = 0.05, labels: GivenLabels = None, ax: Any = None
    ) -> Figure:
        """A forest plot with its numbers. Each unit has a panel of its own, so `ax` needs one for each.

        `labels` renames columns, levels and arms, as for ``table_one``. Each must be known to one of the results.
        """
        return draw_forests(self._panels(alpha, scale, labels), ratio=scale != "difference", alpha=alpha, ax=ax)

    def _headline(self) -> str:
        return listed(self._results)


def _shared_out(labels: GivenLabels, results: Sequence[Compared]) -> list[dict[Hashable, str]]:
    """For each result the labels that it knows, as cohorts may differ in their columns."""
    shares: list[dict[Hashable, str]] = [{} for _ in results]
    for key, label in read_labels(labels).items():
        refusals = []
        for result, own in zip(results, shares, strict=True):
            try:
                result.words.labels({key: label})
                own[key] = label
            except InputError as error:
                refusals.append(error)
        if len(refusals) == len(results):
            raise refusals[0]
    return shares


def _unit(result: Compared, scale: str, labels: GivenLabels = None) -> str:
    """Such as "risk difference", or "mean difference in weight for 10 more dose"."""
    outcome, measure, words = result.settings.outcome, result.words.measure(scale), result.words.labels(labels)
    if scale == "difference" and outcome.time_name is not None:
        measure += f" per unit of {words.of(outcome.time_name)}"
    elif scale == "difference" and outcome.family.name != "binomial":
        measure += f" in {words.of(outcome.name)}"
    return measure + _step(result, labels)


def _panel(entries: list[_Entry], scale: str) -> Forest:
    first, mixed = entries[0], len({_unit(entry.result, scale) for entry in entries}) > 1
    lines = [(entry, line) for entry in entries for line in entry.table.index]
    names = [f"{entry.label}, {line}" if line else str(entry.label) for entry, line in lines]
    cells = pd.concat([entry.result.count_cells(entry.labels) for entry in entries], ignore_index=True).fillna("")
    counts = {str(heading): column.tolist() for heading, column in cells.items()}
    if mixed:
        counts = {"Measure": [entry.result.words.measure(scale) for entry, _ in lines], **counts}
    title = f"ratio{_step(first.result, first.labels)}" if mixed else _unit(first.result, scale, first.labels)
    return Forest(capital(title), pd.concat([entry.table for entry in entries]).set_axis(names), counts)


def _step(result: Compared, labels: GivenLabels = None) -> str:
    step = result.dose_step(labels)
    return "" if step is None else f" for {step}"


def _analysis(result: Compared) -> str:
    words = [result.analysis, "with an outcome model" if result.settings.outcome.modelled else "with no outcome model"]
    return ", ".join([*words, f"pooled over {result.data_sets} data sets"] if result.data_sets > 1 else words)


def _counts(result: Compared) -> pd.DataFrame:
    """A row for each contrast in each subgroup, which is empty if that has no estimate."""
    outcome = result.settings.outcome
    size = "person_time" if outcome.time_name else "trials" if outcome.trials_name else None
    names = ["events" if result.words.has_events else None, "rows", size]

    def row(by_arm: Mapping[str, FloatArray]) -> dict[str, float]:
        return {
            name + arm: count
            for arm, counts in by_arm.items()
            for name, count in zip(names, counts.round(9), strict=True)
            if name
        }

    return pd.DataFrame(list(map(row, result.counts())))
