"""The outcome model, as the user reads it."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from gpsvar.data.errors import InputError
from gpsvar.description.outcome import OutcomeSettings
from gpsvar.report.summary import Reported, Summary
from gpsvar.results.findings import Finding
from gpsvar.results.subgroups import Subgroups

LINKS = {"gaussian": "identity", "binomial": "logit", "poisson": "log"}
MOSTLY_FREE = 0.5  # the most shrinkage of a term that a long table still shows
LONG = 40


class FittedOutcome(Reported):
    """The outcome model behind a result, from its ``outcome_model``.

    Attributes
    ----------
    fittedvalues : Series
        Each row's mean outcome under its own treatment. For a time to an event in arms, it is the row's cumulative
        hazard when its follow-up ended. In long data it is the chance of the event in the row's own period.
    expected_treatment : DataFrame
        The predictions of the treatment that a searched model has among its terms.
    """

    def __init__(
        self,
        outcome: OutcomeSettings,
        table: pd.DataFrame,
        expected: pd.DataFrame,
        fitted: pd.Series,
        notes: Sequence[str],
        link: str | None,
    ) -> None:
        self._link, self.expected_treatment = link or LINKS[outcome.family.name], expected
        self._outcome, self._table, self.fittedvalues, self._notes = outcome, table, fitted, notes

    @property
    def params(self) -> pd.Series:
        """The coefficients, on the link scale and in the columns' own units.

        A dose's spline, `curve(dose)` and `index` stand for functions that were fitted too, and are not given.
        """
        return self._table["coef"].copy()

    def summary_frame(self) -> pd.DataFrame:
        """Every term, with its `coef` and the share of that which a ridge has `shrunk` away.

        There are no standard errors: the model serves to predict, and a search would make them too small.
        """
        return self._table.copy()

    def summary(self) -> Summary:
        """The terms and their coefficients. A long table leaves out those that are much shrunk."""
        table, notes, family = self._table, list(self._notes), self._outcome.family.name
        if len(table) > LONG and (hidden := table["shrunk"] > MOSTLY_FREE).any():
            notes.append(f"Left out {hidden.sum()} terms that are shrunk by over half. See summary_frame().")
            table = table[~hidden]
        facts = {"Family": family, "Link": self._link, "Rows": len(self.fittedvalues)}
        tables = {"": table.assign(shrunk=table["shrunk"].map("{:.0%}".format))} if len(table) else {}
        return Summary(f"Outcome model of {self._outcome.name}", facts, tables, notes)

    def _headline(self) -> str:
        return f"{self._outcome.name}, {len(self._table):,} coefficients"


def fitted_outcome(groups: Subgroups[Finding[Any]]) -> FittedOutcome | None:
    """The models of all the subgroups, if they have any."""
    models = [finding.model for finding in groups.found if finding.model is not None]
    settings = groups.found[0].analysis.settings
    outcome = settings.outcome
    if not models and outcome.modelled and settings.treatment.is_long:
        raise InputError(
            "Written terms, and the terms for a measurement, are fitted anew in each period, so there is no one "
            'outcome model to show. Only a searched "Surv(period, event)" has one, its hazard.'
        )
    if not models:
        return None
    samples = [finding.analysis.design.sample for finding in groups.found]
    return FittedOutcome(
        outcome,
        table=groups.stacked([model.coefficients() for model in models]),
        expected=pd.concat(
            pd.DataFrame(finding.expected_treatment, sample.index)
            for finding, sample in zip(groups.found, samples, strict=True)
        ),
        fitted=pd.concat(
            sample.series(model.fitted, outcome.name) for sample, model in zip(samples, models, strict=True)
        ),
        notes=groups.merged([model.notes for model in models]),
        link=models[0].link,
    )
