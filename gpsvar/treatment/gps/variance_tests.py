"""Tests of a dose's variance function: Koenker's score test of a constant variance, and the likelihood ratio test."""

import numpy as np
from scipy import special

from gpsvar.data.errors import InputError, listed
from gpsvar.data.sample import Sample
from gpsvar.inference.hypothesis import HypothesisTest
from gpsvar.inference.sampling import sampling_of
from gpsvar.numerics.arrays import FloatArray, RowBlocks
from gpsvar.numerics.linalg import gram, independent_columns, inverse_root
from gpsvar.numerics.matrices import rare_columns
from gpsvar.numerics.parallel import one_thread
from gpsvar.treatment.base import is_complex
from gpsvar.treatment.gps.fitting import DoseProblem, DoseSolution
from gpsvar.treatment.gps.variance_forms import LinearForm
from gpsvar.treatment.gps.variance_selection import Candidates, spread_scores


@one_thread
def constant_variance_test(problem: DoseProblem) -> HypothesisTest | None:
    """Koenker's test on the least-squares residuals, or None if there is nothing to test."""
    columns: RowBlocks
    if problem.variance is None or not problem.names:  # a test of terms chosen for their scores would reject
        covariates = problem.sample.covariates
        columns = candidates = Candidates(covariates.as_dense(~rare_columns(covariates.values)))
        against = f"the covariates, their squares and their logs: {listed(candidates.names[1:])}"
    else:
        columns = _Departures(problem)
        against = repr(problem.variance)
    statistic, pvalue, df = _koenker_test(columns, problem.equations.residuals, problem.sample)
    notes = [f"Constant variance is tested against {against}."]
    if is_complex(problem.sample):
        notes.append("That test has Rao and Scott's correction for the sampling weights or clusters.")
    title = "Studentized score test of constant variance"
    return HypothesisTest(title, "χ²", statistic, pvalue, df, tuple(notes)) if df else None


def _koenker_test(columns: RowBlocks, residuals: FloatArray, sample: Sample) -> tuple[float, float, int]:
    """The statistic, p-value and degrees of freedom of the test that only column 0, a constant, matters.

    With weights or clusters the statistic is divided by its mean design effect, and the p-value allows for
    the spread of those effects (Rao and Scott's second-order correction).
    """
    products = gram(columns, sample.weights)
    tested = np.flatnonzero(independent_columns(products))[1:]
    df = len(tested)
    if not df:
        return 0.0, np.nan, 0

    scores = spread_scores(columns, products, [0], residuals, sample)
    block = np.ix_(tested, tested)
    scale = np.sqrt(np.diag(scores.covariance)[tested])
    whiten = inverse_root(scores.covariance[block] / np.outer(scale, scale)) / scale
    statistic = float(np.sum((whiten @ scores.values[tested]) ** 2))
    if scores.sampled is None:
        return statistic, float(special.chdtrc(df, statistic)), df

    design_effects = whiten @ scores.sampled[block] @ whiten.T
    total = max(np.trace(design_effects), 1e-300)
    ratio = statistic / total
    concentration = max(np.sum((design_effects / total) ** 2), 1 / df)
    effective_df = max(1 / concentration, 1)
    sampling = sampling_of(sample)
    design_df = min(sampling.df, sampling.units - 1)
    return float(ratio * df), float(special.fdtrc(effective_df, effective_df * design_df, ratio)), df


class _Departures:
    """A constant, and the ways in which a variance function can depart from one."""

    def __init__(self, problem: DoseProblem) -> None:
        self.start = problem.starts[0]
        self.shape = (len(problem.sample), self[:1].shape[1])

    def __getitem__(self, rows: slice) -> FloatArray:
        equations, form = self.start.equations, self.start.equations.form
        if not isinstance(form, LinearForm):
            columns = equations.slopes(self.start.coef, rows)
        elif form.has_sigma:
            columns = form.z[rows]
        else:  # g then passes through zero, and the variance rises on both sides of it
            columns = np.hstack([form.z[rows], (equations.z[rows] / form.z.scale) ** 2])
        return np.vstack([np.ones(len(columns)), columns.T]).T


def likelihood_ratio_test(full: DoseSolution, restricted: DoseSolution) -> HypothesisTest:
    """Twice the gain in normal log-likelihood, against χ²."""
    samples = full.problem.sample, restricted.problem.sample
    if any(map(is_complex, samples)):
        raise InputError(
            "A likelihood ratio test needs independent rows of equal weight, but these fits have clusters or "
            "sampling weights. Use wald_test or wald_test_terms on the larger model."
        )
    if not np.array_equal(np.sort(samples[0].treatment), np.sort(samples[1].treatment)):
        raise InputError(
            "Both fits must be of the same dose on the same rows, but they have "
            f"{' and '.join(f'{s.name!r} on {len(s):,}' for s in samples)} rows, with other values. Drop the "
            "rows with missing values before fitting either."
        )
    if not (full.root.converged and restricted.root.converged):
        raise InputError("A likelihood ratio test needs two fits that converged. Use a simpler variance.")

    df = len(full.params) - len(restricted.params)
    statistic = 2 * (full.loglike - restricted.loglike)
    exact = full.maximizes_likelihood and restricted.maximizes_likelihood
    if df < 1 or (exact and statistic < -1e-6):
        raise InputError(
            f"The restricted model must be a special case of this one, but it has {len(restricted.params)} "
            f"parameters against {len(full.params)}, and the likelihood ratio statistic is {statistic:.4g}. "
            "Call compare_lr_test on the larger model, or compare aic."
        )

    notes = ["Under heavy-tailed or skewed errors it rejects far too often. wald_test does not assume normality."]
    if not exact:
        notes.append('A fit that is floored, or whose g uses μ without method="ml", makes it approximate.')
    if full.problem.variance is None:
        notes.append('variance="auto" chose its terms for their fit, so the p-value is too small.')
    pvalue = float(special.chdtrc(df, max(statistic, 0)))
    return HypothesisTest("Likelihood ratio test, assuming normal errors", "χ²", statistic, pvalue, df, tuple(notes))
