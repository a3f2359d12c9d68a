"""The paragraph: each stage's sentences, merged over any imputed data sets, and then the references."""

import html
from collections.abc import Iterator, Sequence
from importlib import metadata

from gpsvar.description.result import Description
from gpsvar.report.merging import NUMBER, ranged
from gpsvar.report.methods import design, estimator, inference, outcome, periods, treatment
from gpsvar.report.methods.references import cite, cited_in

# The stages from the design to the estimate.
AT_ONE_TIME = (
    design.population,
    design.design,
    estimator.estimator,
    outcome.model,
    outcome.exposure,
    outcome.missing,
    outcome.censoring,
)
OVER_PERIODS = (periods.strategies, periods.policy, periods.estimator, periods.losses)


class Methods(str):
    """A paragraph, a blank line, and the references, one to a line."""

    __slots__ = ()

    def _repr_html_(self) -> str:
        lines = "\n".join(f"<p>{html.escape(line)}</p>" for line in self.splitlines() if line)
        # The classes keep a notebook from reading dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">\n{lines}\n</div>'


def methods_paragraph(data_sets: Sequence[Description]) -> Methods:
    return paragraph_of([list(_sentences(study)) for study in data_sets])


def paragraph_of(data_sets: Sequence[Sequence[str]]) -> Methods:
    """From the sentences on each data set."""
    count = len(data_sets)
    sentences = _merged(data_sets)
    if count > 1:
        sentences = [
            f"The analysis was run in each of {count} imputed data sets [describe the imputation]; a range below is "
            "over those.",
            *sentences,
            f"Estimates and variances were pooled by Rubin's rules {cite('pooling')}, with small-sample degrees of "
            f"freedom {cite('pooled degrees of freedom')}.",
        ]
    paragraph = " ".join([*sentences, f"We used the Python package gpsvar{_version()}."])
    return Methods("\n".join([paragraph, "", "References", *cited_in(paragraph)]))


def _sentences(study: Description) -> Iterator[str]:
    for stage in (
        treatment.data,
        treatment.scores if study.has_arms else treatment.gps,
        estimator.subgroups,
        *(OVER_PERIODS if study.treatment.is_long else AT_ONE_TIME),
        estimator.overlap,
        inference.errors,
        estimator.further,
    ):
        yield from stage(study)


def _merged(versions: Sequence[Sequence[str]]) -> list[str]:
    """Each sentence once, with a range for a number that differs. One that holds in only some data sets says so."""
    order, found = list[tuple[str, ...]](), dict[tuple[str, ...], list[str]]()
    for sentences in versions:
        place = 0
        for sentence in sentences:
            if (key := tuple(NUMBER.split(sentence)[::2])) not in found:
                order.insert(place, key)
            found.setdefault(key, []).append(sentence)
            place = order.index(key) + 1
    merged = []
    for own in map(found.__getitem__, order):
        share = "" if len(own) >= len(versions) else f" (in {len(own)} of the {len(versions)} data sets)"
        merged.append(f"{ranged(own).removesuffix('.')}{share}.")
    return merged


def _version() -> str:
    try:
        return f", version {metadata.version('gpsvar')}"
    except metadata.PackageNotFoundError:  # run from a copy of the source
        return ""
