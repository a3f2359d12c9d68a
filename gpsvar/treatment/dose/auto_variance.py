"""``variance="auto"``: forward selection of the terms of an exponential variance function."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from gpsvar.data.errors import warn
from gpsvar.data.matrix import Matrix
from gpsvar.data.records import Sample
from gpsvar.numerics.arrays import BoolArray, FloatArray
from gpsvar.numerics.linalg import gram, solve_scaled
from gpsvar.numerics.partly_sparse import PartlySparse
from gpsvar.numerics.screening import strongest
from gpsvar.numerics.standardized import Standardized, Whitened
from gpsvar.treatment.dose.candidates import Candidates
from gpsvar.treatment.dose.equations import DoseEquations
from gpsvar.treatment.dose.fit_checks import collapsed_rows, lone_rows
from gpsvar.treatment.dose.iwls import quick_climb
from gpsvar.treatment.dose.variance_forms import ExponentialForm
from gpsvar.treatment.dose.variance_score import SpreadScores, spread_scores

MOST_SPARSE = 10  # candidates


@dataclass(frozen=True, eq=False)
class SelectedTerms:
    """An intercept and some candidates, as a variance formula's matrix would have them."""

    candidates: Candidates
    positions: list[int]
    values: FloatArray

    @property
    def names(self) -> list[str]:
        return [self.candidates.names[k] for k in (0, *self.positions)]

    @property
    def terms(self) -> dict[str, list[int]]:
        return {name: [k] for k, name in enumerate(self.names)}

    def adding(self, candidate: int) -> SelectedTerms:
        term, x = self.candidates.terms[candidate - 1], self.candidates.x
        values = np.vstack([self.values.T, term.values([x[:, j] for j in term.sources])]).T
        return SelectedTerms(self.candidates, [*self.positions, candidate], np.asfortranarray(values))

    def transform(self, data: Any) -> FloatArray:
        """The same columns for new data."""
        covariates, terms = self.candidates.covariates, [self.candidates.terms[k - 1] for k in self.positions]
        needed = sorted({j for term in terms for j in term.sources})
        x = covariates.select(np.isin(np.arange(len(covariates.columns)), needed)).transform(data)
        columns = [term.values([x[:, needed.index(j)] for j in term.sources]) for term in terms]
        return np.column_stack([np.ones(len(x)), *columns])


def select(constant: DoseEquations, sample: Sample) -> tuple[SelectedTerms, DoseEquations, FloatArray, list[str]]:
    """Add terms to a constant variance. Gives them, their equations, coefficients near the root, and notes."""
    n, p = constant.x.shape
    candidates = Candidates(_offered(sample, constant.residuals))
    chosen, equations, coef = SelectedTerms(candidates, [], constant.z), constant, np.zeros(p + 1)
    count, standardized = candidates.shape[1] - 1, constant.residuals
    notes: list[str] = []
    threshold = max(np.log(n), special.chdtri(1, 0.05 / max(count, 1)))
    products, free = gram(candidates, sample.weights), np.arange(count + 1) > 0
    while free.any() and n > len(coef) + 1:
        scores = spread_scores(candidates, products, [0, *chosen.positions], standardized, sample)
        statistics = _statistics(scores, products, free, sample)
        while statistics.max() > threshold:
            # Dummies of one factor can tie exactly, and neither rounding nor the formula's order may choose.
            tied = np.flatnonzero(statistics >= statistics.max() * (1 - 1e-8)).tolist()
            best = min(tied, key=candidates.names.__getitem__)
            free[best], statistics[best] = False, 0
            if candidates.leaves_few(chosen.positions, best):
                continue
            wider = chosen.adding(best)
            if step := _refit(equations, coef, wider.values):
                chosen, (equations, coef, standardized) = wider, step
                break
            notes.append(_skipped(candidates, best))
        else:
            break
    return chosen, equations, coef, notes


def _offered(sample: Sample, residuals: FloatArray) -> Matrix:
    """The dense covariates, and the few sparse ones in whose rows the spread differs most."""
    if not isinstance(x := sample.covariates.values, PartlySparse):
        return sample.covariates
    excess = residuals**2 - np.average(residuals**2, weights=sample.weights)
    return sample.covariates.narrow(strongest(x.sparse, (sample.weights * excess)[None], MOST_SPARSE))


def _statistics(scores: SpreadScores, products: FloatArray, free: BoolArray, sample: Sample) -> FloatArray:
    """Each candidate's statistic, or zero for one that adds nothing to those chosen."""
    variance = np.diag(scores.covariance)
    share = variance / np.diag(products)
    usable = free & (share > 1e-9 * share.max()) & (share > 1e-13)
    if scores.sampled is not None:
        # With few clusters their own estimate is too noisy to be trusted when it is the smaller.
        variance = np.maximum(variance * np.mean(sample.weights**2), np.diag(scores.sampled))
    return np.where(usable, scores.values**2 / np.where(usable, variance, 1), 0)


def _refit(
    equations: DoseEquations, coef: FloatArray, z: FloatArray
) -> tuple[DoseEquations, FloatArray, FloatArray] | None:
    """With one more column in z: the equations, a rough root and its standardized residuals, if it has one."""
    p, narrow = equations.x.shape[1], equations.form
    whitened = Whitened(Standardized(z), equations.weights)
    if lone_rows(whitened).any():
        return None
    form = ExponentialForm(whitened, narrow.unit)
    start = solve_scaled(form.to_raw, np.insert(narrow.to_raw @ coef[p:], -1, 0))
    root = quick_climb(replace(equations, z=z, form=form), np.append(coef[:p], start), tolerance=0.05)
    residuals, sd = root.equations.fitted(root.coef)
    if not root.converged or collapsed_rows(root, residuals, sd).any():
        return None
    residuals /= sd
    return root.equations, root.coef, residuals


def _skipped(candidates: Candidates, candidate: int) -> str:
    note = f'variance="auto" left out {candidates.names[candidate]!r}, which would drive the variance to zero.'
    if not candidates.is_dummy(candidates.terms[candidate - 1]):
        return note
    return warn(f"{note} The dose does not vary at one of its levels: leave those rows out of the analysis.")
