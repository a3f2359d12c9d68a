"""Forward selection of further terms for the outcome model, by score statistics."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from gpsvar.effects.basis import Factor, Term
from gpsvar.effects.fitted_model import OutcomeModel
from gpsvar.numerics.arrays import BoolArray, FloatArray, blocks
from gpsvar.numerics.linalg import gram

LEADING = 16  # covariates that may get bends and products with each other
KNOTS = (-1.2, -0.6, 0.0, 0.6, 1.2)  # in standard deviations
SHORTLIST = 40
ROUNDS = 3
TERMS_A_ROUND = 12


def candidate_terms(model: OutcomeModel, columns: Sequence[int], plain: BoolArray) -> list[Term]:
    """Squares and products with the dose; and for the covariates that matter most, bends and other products."""
    strength = np.zeros(len(plain))
    for term, coef in zip(model.basis.terms, model.coef, strict=False):
        if term.factors:
            strength[term.factors[0].column] += coef**2
    leading = [Factor(j) for j in sorted(sorted(columns, key=lambda j: -strength[j])[:LEADING])]
    terms = [Term((Factor(j), Factor(j))) for j in columns if plain[j]]
    if model.basis.dose is not None:
        terms += [Term((Factor(j),), 1) for j in columns] + [Term((z,), 2) for z in leading]
        terms += [Term((z, z), 1) for z in leading if plain[z.column]]
    terms += [Term(pair) for pair in combinations(leading, 2)]
    terms += [Term((Factor(j, knot),)) for j, _ in leading if plain[j] for knot in KNOTS]
    if model.problem.outcome.as_written:
        return [term for term in terms if term.power and len(term.factors) == 1]
    return terms


def add_terms(model: OutcomeModel, candidates: Sequence[Term], size: float, most: int) -> OutcomeModel:
    """Refit with the candidates that the data call for, up to `most` terms in all.

    The bar for a statistic is the extended BIC's: log `size`, plus the log of the number of candidates. Beyond
    a million it grows with the size, or terms too slight to matter would keep entering, each at a cost in time.
    """
    bar = np.log(size * max(len(candidates), 1)) * max(size / 1e6, 1)
    for _ in range(ROUNDS):
        terms = model.basis.terms
        present = set(terms)
        left, room = [term for term in candidates if term not in present], most - len(terms)
        if not left or room < 1:
            break
        chosen = _select(model, left, bar, min(room, TERMS_A_ROUND))
        if not chosen:
            break
        model = model.problem.fit(replace(model.basis, terms=(*terms, *chosen)), model.coef[: len(terms)])
    return model


def _select(model: OutcomeModel, terms: list[Term], bar: float, most: int) -> list[Term]:
    """One round: screen the terms singly, then step through the best of them."""
    columns, residuals = model.basis.only(terms), model.weights * model.residuals
    overlap, squares, score = np.zeros((len(model.coef), len(terms))), np.zeros(len(terms)), np.zeros(len(terms))
    for rows in blocks(len(residuals)):
        block, precision = columns[rows], model.precision[rows]
        overlap += (model.basis[rows].T * precision) @ block
        score += residuals[rows] @ block
        squares += precision @ np.square(block, out=block)
    explained = model.inverse_information @ overlap
    # A column that the others nearly make up would get a vast coefficient, and wild values on rows not fitted.
    floor = 1e-4 * squares
    statistics = _statistics(score, squares - np.sum(overlap * explained, axis=0), floor) / model.dispersion
    if statistics.max() < bar:
        return []

    best = np.sort(np.argsort(-statistics)[:SHORTLIST])
    best = best[statistics[best] > 1]
    shortlist, score, floor = [terms[j] for j in best], score[best], floor[best]
    information = gram(model.basis.only(shortlist), model.precision) - overlap[:, best].T @ explained[:, best]
    # Clusters, uneven noise or one outlying row can make a score far more variable than the model says.
    both = replace(model.basis, terms=(*shortlist, *model.basis.terms))
    robust = model.score_covariance(both, np.vstack([np.eye(len(best)), -explained[:, best]]))
    dispersion = np.maximum(np.diag(robust) / np.diag(information), model.dispersion)
    chosen: list[Term] = []
    while len(chosen) < most:
        statistics = _statistics(score, np.diag(information), floor) / dispersion
        j = np.argmax(statistics >= (1 - 1e-6) * statistics.max())  # rounding must not decide a tie
        if statistics[j] < bar:
            break
        chosen.append(shortlist[j])
        slopes = information[j] / information[j, j]
        score, information = score - slopes * score[j], information - np.outer(slopes, information[j])
    return chosen


def _statistics(score: FloatArray, information: FloatArray, floor: FloatArray) -> FloatArray:
    return np.divide(score**2, information, out=np.zeros(len(score)), where=information > floor)
