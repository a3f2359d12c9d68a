"""The names that a table gives to the treatment and its arms."""

from collections.abc import Sequence

import numpy as np

from gpsvar.data.errors import InputError, listed
from gpsvar.data.labels import Labels
from gpsvar.data.records import Sample
from gpsvar.data.subjects import subject


def treatment_name(sample: Sample, labels: Labels) -> str:
    return labels.of(sample.name if sample.name in labels or sample.response is None else subject(sample.response))


def arm_names(sample: Sample, labels: Labels) -> list[str]:
    """An arm's label is found by its name, such as "treated", or by the treatment's column and its value there."""
    column = None if sample.response is None else subject(sample.response)

    def name(arm: int) -> str:
        if column in sample.frame.columns:
            value = sample.frame[column].iloc[sample.rows[np.argmax(sample.treatment == arm)]]
            if (column, value) in labels:
                return labels.level(column, value)
        return labels.of(sample.levels[arm])

    return [name(arm) for arm in sample.levels]


def check_distinct(headings: Sequence[str]) -> None:
    if len(set(headings)) < len(headings):
        raise InputError(f"A table's columns need different names, not {listed(headings, 20)}. Rename them in labels=.")
