"""A marginal structural model: a regression on the history of the treatment, under stabilized weights.

A measurement has a generalized linear model (Robins, Hernán and Brumback 2000), and an event has Cox's with Breslow's
ties (Hernán, Brumback and Robins 2000). The coefficients of both solve

    Σ w·(y − μ)·z = 0

over the rows that have an outcome. In a GLM, z is the row's terms and μ its mean. In Cox's model μ is the row's hazard,
and z is its terms less their mean among those at risk in its period. A row's influence is H⁻¹·z·w·(y − μ), where H is
the information. The errors add that up by person or cluster, and hold the weights fixed, which errs on the long side.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpsvar.data.errors import InputError, listed
from gpsvar.data.notes import Note, Severity
from gpsvar.data.periods import PeriodOutcome, StructuralModel
from gpsvar.data.sample import Sample
from gpsvar.description.msm import StabilizedWeights
from gpsvar.estimators.stabilized import stabilized_losses, stabilized_weights
from gpsvar.inference.coefficients import whole_inverse
from gpsvar.inference.estimates import Estimates
from gpsvar.inference.sampling import sampling_of
from gpsvar.inference.small_samples import with_observed_df
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray, group_totals, over, stored, take_rows
from gpsvar.numerics.glm import fit_glm
from gpsvar.numerics.linalg import gram, independent_columns
from gpsvar.numerics.moments import effective_sample_size, quantile
from gpsvar.numerics.standardized import Standardized
from gpsvar.outcome.cox import MOST_INDEX, RiskSets, fit_cox
from gpsvar.stages import DoseFit, ScoreFit

STILL_MOVING = 1e-3  # a further Newton step of a standardized coefficient, by which one with no maximum is known


@dataclass(frozen=True, eq=False)
class StructuralFit:
    """The model of everyone, or of one subgroup."""

    names: list[str]
    estimates: Estimates
    of_treatment: BoolArray  # which coefficients are of terms in the treatment
    people: int
    rows: int
    events: int
    weights: StabilizedWeights
    notes: list[str]


class StructuralEstimator:
    """The weights are found once, on everyone. They serve any subgroup."""

    def __init__(self, fit: ScoreFit | DoseFit, model: StructuralModel, cap: float | None) -> None:
        _check_terms(fit.sample, model)
        self.sample, self.model, self.outcome = fit.sample, model, model.outcome
        self.columns = model.matrix.dense("A marginal structural model")

        outcome = self.outcome
        if outcome.censoring is None:
            outcome = replace(outcome, covariates=self.sample.covariates, as_written=False)
        for_losses, self.losses = stabilized_losses(self.sample, outcome)
        self.weights = stabilized_weights(fit, self.columns[:, model.columns_of("baseline", "period")]) * for_losses
        if cap is not None:
            seen = outcome.observed
            self.weights = np.minimum(self.weights, quantile(self.weights[seen], cap, self.sample.weights[seen]))

    def fit(self, members: BoolArray) -> StructuralFit:
        """The model on the rows of some whole people."""
        sample, outcome = self.sample, self.outcome
        used = members & outcome.observed
        y, period = outcome.values[used], sample.layout.period[used]
        weights = (self.weights * sample.weights)[used]
        _check_outcomes(outcome, y)

        kept, notes = self._estimable(used)
        x = Standardized(take_rows(self.columns[:, kept], used))
        solution = _cox(stored(x), y, weights, period) if outcome.is_event else _glm(stored(x), y, weights, outcome)
        bread = np.asarray(whole_inverse(gram(solution.z, solution.precision)))
        to_raw = np.asarray(x.to_raw)
        estimates = _with_errors(sample, used, solution, bread, to_raw, small_sample=outcome.small_sample)

        names = [name for name, keep in zip(self.model.matrix.names, kept, strict=True) if keep]
        of_treatment = self.model.columns_of("treatment")[kept]
        step = to_raw @ bread @ (solution.scores @ solution.z)
        is_infinite = np.abs(step) * x.scale > STILL_MOVING * max(np.abs(y).max(), 1)
        if is_infinite.any():
            notes.append(_infinite_note(names, is_infinite, of_treatment))
            blank = np.where(is_infinite, np.nan, 1)
            covariance = estimates.covariance * np.outer(blank, blank)
            estimates = replace(estimates, values=estimates.values * blank, covariance=covariance)

        people = np.count_nonzero(np.bincount(sample.layout.person[used]))
        described = describe_weights(self.weights[used], sample.weights[used])
        events = int(outcome.event[used].sum())
        return StructuralFit(names, estimates, of_treatment, int(people), len(y), events, described, notes)

    def _estimable(self, used: BoolArray) -> tuple[BoolArray, list[str]]:
        """The columns that those before them do not determine on these rows, and a note on any others."""
        model, is_event = self.model, self.outcome.is_event
        x = stored(Standardized(take_rows(self.columns, used)))
        if is_event:  # only the periods with an event count, and the baseline hazard takes up their means
            period = self.sample.layout.period[used]
            has_event = np.bincount(period, self.outcome.values[used])[period] > 0
            x = _less_period_means(x, np.ones(len(x)), period) * has_event[:, None]
            x[:, np.abs(x).max(axis=0) < 1e-9] = 0  # what is left of a term in the period is rounding
        kept = independent_columns(x.T @ x)

        if not np.any(kept & model.columns_of("treatment")):
            raise InputError(
                f"No term in {self.sample.name!r} varies among the rows that have the outcome, so there is no effect "
                "to estimate. Write other terms, or merge subgroups."
            )
        unused = [column for column, keep in zip(model.matrix.columns, kept, strict=True) if not keep]
        written = [column.name for column in unused if column.parts and not column.is_added]
        others = "the baseline hazard and other terms" if is_event else "other terms"
        return kept, [f"Left out {listed(written)}: constant, or a combination of {others}."] if written else []


class _Solution(NamedTuple):
    coef: FloatArray
    z: FloatArray
    scores: FloatArray  # w·(y − μ)
    precision: FloatArray  # minus their derivatives in the linear predictor
    spread: FloatArray  # their standard deviations under the model, up to a common factor


def _glm(x: FloatArray, y: FloatArray, weights: FloatArray, outcome: PeriodOutcome) -> _Solution:
    family = outcome.family
    coef = fit_glm(x, y, weights, family).coef
    mean, slope = family.mean(x @ coef), family.slope(x @ coef)
    return _Solution(coef, x, weights * (y - mean), weights * slope, weights * np.sqrt(slope))


def _cox(x: FloatArray, event: FloatArray, weights: FloatArray, period: IntArray) -> _Solution:
    """A row is at risk in its own period alone, so each period is a stratum with one failure time."""
    x = _less_period_means(x, weights, period)
    sets = RiskSets(np.zeros(len(x), dtype=np.intp), event > 0, period, weights)
    coef = fit_cox(x, sets, np.zeros(x.shape[1]))

    risks = np.exp((x @ coef).clip(-MOST_INDEX, MOST_INDEX))
    hazard = risks * sets.last(sets.breslow(risks))
    z = _less_period_means(x, weights * risks, period)
    return _Solution(coef, z, weights * (event - hazard), weights * hazard, weights * np.sqrt(hazard))


def _less_period_means(x: FloatArray, weights: FloatArray, period: IntArray) -> FloatArray:
    totals = np.bincount(period, weights)
    means = over(group_totals(x * weights[:, None], period, len(totals)), totals[:, None])
    return np.asfortranarray(x - means[period])


def _with_errors(
    sample: Sample, used: BoolArray, solution: _Solution, bread: FloatArray, to_raw: FloatArray, *, small_sample: bool
) -> Estimates:
    """The sandwich. In a small sample it is the jackknife's, with degrees of freedom for the people who carry it."""
    panel, scores = sample.layout, solution.scores
    if small_sample:
        scores = (
            sampling_of(sample).take(np.flatnonzero(used)).left_out(solution.z, bread, solution.precision, scores, 1)
        )
    by_score = (to_raw @ bread @ solution.z.T).T

    people = panel.person[panel.period == 0]  # in the order of `sample.people`
    present = np.flatnonzero(np.bincount(panel.person[used], minlength=panel.n_people)[people])
    sampling = sampling_of(sample.people).take(present)

    def by_person(values: FloatArray) -> FloatArray:
        return group_totals(values, panel.person[used], panel.n_people)[people[present]]

    coef = to_raw @ solution.coef
    influence = by_person(by_score * scores[:, None])
    if sampling.units <= len(coef):
        raise InputError(
            f"The errors of {len(coef)} coefficients need more people or clusters than that, and there are "
            f"{sampling.units}. Write fewer terms, merge subgroups, or cluster on smaller units."
        )
    if not small_sample:
        return sampling.sandwich(coef, influence)
    loadings = np.sqrt(by_person(np.square(by_score * solution.spread[:, None])))
    estimates, _ = sampling.corrected(coef, influence, loadings, np.ones(len(coef), dtype=bool))
    return with_observed_df(estimates, influence)


def describe_weights(stabilized: FloatArray, sampling_weights: FloatArray) -> StabilizedWeights:
    return StabilizedWeights(
        mean=float(np.average(stabilized, weights=sampling_weights)),
        largest=float(stabilized.max()),
        effective_size=effective_sample_size(stabilized * sampling_weights),
        size_before=effective_sample_size(sampling_weights),
    )


# What is refused


def _check_terms(sample: Sample, model: StructuralModel) -> None:
    varying = [term for term, kind in model.kinds.items() if kind == "varying"]
    if varying:
        raise InputError(
            f"A marginal structural model takes no covariate that varies over time, but has {listed(varying)}. "
            "Adjusting for one removes what earlier treatment did through it. Leave it to the treatment model, or "
            "use its first value, as in baseline(x)."
        )
    if "treatment" not in model.kinds.values():
        raise InputError(
            f"A marginal structural model needs a term in the treatment, and none has {sample.name!r}. "
            f"Add one, such as cumsum({sample.name})."
        )


def _check_outcomes(outcome: PeriodOutcome, y: FloatArray) -> None:
    if not y.size or np.ptp(y) == 0:
        raise InputError(f"The outcome {outcome.name!r} does not vary in these rows, so there is nothing to model.")


def _infinite_note(names: list[str], is_infinite: BoolArray, of_treatment: BoolArray) -> Note:
    """A robust error would be small for such a coefficient. One of the treatment's is refused."""
    which = listed(name for name, infinite in zip(names, is_infinite, strict=True) if infinite)
    words = f"There is no finite estimate for {which}: some group of rows has no events, or only events."
    if np.any(is_infinite & of_treatment):
        raise InputError(f"{words} Write fewer terms, or merge levels.")
    return Note(words, Severity.NO_ESTIMATE)
