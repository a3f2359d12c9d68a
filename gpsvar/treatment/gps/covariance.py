"""The standard errors of a GPS model's β, θ and σ.

With uᵢ the estimating equations of a row or cluster, Hᵢ minus their derivative and H = ΣHᵢ, the covariance is

- robust: Σdd' with d = (H − Hᵢ)⁻¹uᵢ, the one-step jackknife. A survey has its own sandwich instead, and a
  wide model the sandwich with residuals enlarged for their leverage.
- nonrobust: H⁻¹ at a maximum of the likelihood, and else the sandwich that normal errors would give.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy import sparse, special

from gpsvar.data.errors import counted, listed
from gpsvar.data.formula.limits import check_covariance
from gpsvar.inference.coefficients import around, in_raw_terms, sandwich
from gpsvar.inference.jackknife import Jackknife, RowEquations, jackknife, jackknife_df
from gpsvar.inference.sampling import sampling_of
from gpsvar.numerics.arrays import BoolArray, Computed, FloatArray, blocks, to_array
from gpsvar.numerics.linalg import Square, cross, exact_inverse, gram, inverse, leverages, quadratic
from gpsvar.numerics.matrices import WIDE_MODEL, all_sparse, lone_columns
from gpsvar.numerics.parallel import one_thread
from gpsvar.numerics.partly_sparse import Block
from gpsvar.numerics.standardized import Whitened
from gpsvar.treatment.base import is_complex
from gpsvar.treatment.gps.fitting import DoseSolution, by_block
from gpsvar.treatment.gps.likelihood import Selection
from gpsvar.treatment.gps.variance_forms import LOG_SIGMA_LIMIT


class DoseCovariance:
    """The covariance of a solution's `params`. Nothing is computed until it is asked for."""

    def __init__(self, solution: DoseSolution, cov_type: str) -> None:
        self.cov_type = cov_type
        self._solution = solution
        self._sample = solution.problem.sample
        self._equations = solution.root.equations
        self._coef = solution.root.coef

    @cached_property
    def matrix(self) -> FloatArray:
        jacobian = self._jacobian
        if self._is_widened:
            jacobian = jacobian * self._widening()[:, None]
        covariance = jacobian @ (jacobian @ self._of_coef).T
        covariance += covariance.T
        covariance /= 2
        return covariance

    @one_thread
    def of_mean_at(self, x: Block) -> FloatArray:
        """The sampling variance of the fitted mean, at any rows of its matrix."""
        p = x.shape[1]
        covariance = self._of_coef[:p, :p]
        variances = by_block(lambda rows: quadratic(self._equations.x.transform(x[rows]), covariance), len(x))
        return self._equations.form.unit**2 * variances.clip(0)

    @property
    def label(self) -> str:
        """The kind of covariance, in a summary's words."""
        if self.cov_type == "nonrobust":
            return "nonrobust"
        if self._sample.survey_strata is not None:
            return "robust (survey sandwich)"
        return "robust (sandwich with enlarged residuals)" if self._is_wide else "robust (one-step jackknife)"

    def notes(self, names: list[str]) -> list[str]:
        """What a reader of the standard errors should know. `names` are the parameters'."""
        solution, sample = self._solution, self._sample
        notes = []
        if solution.problem.variance is None and solution.problem.names:
            notes.append("The errors of θ take the chosen terms as given, so their p-values are too small.")
        if self._is_widened:
            notes.append("The errors of θ are widened, as few rows supply most of their variance after a floored fit.")

        if self.cov_type == "nonrobust":
            notes.append("The standard errors assume normal errors and the right variance function.")
            if is_complex(sample):
                notes.append('They ignore the clusters or the sampling: cov_type="robust" allows for both.')
        elif (unsupported := self._unsupported()).any():
            notes.append(
                f"The standard errors are too small for {counted(unsupported.sum(), 'coefficient')} that one "
                f"{'row' if sample.clusters is None else 'cluster'} alone determines: "
                f"{listed(np.array(names)[unsupported])}."
            )

        if solution.form.has_sigma and abs(np.log(solution.sigma)) > LOG_SIGMA_LIMIT - 1e-6:
            notes.append(
                "σ is the standard deviation where z is zero, which is so far from the data that σ is shown at "
                "the limit of floating point. Nothing else is affected. To read σ, use center() in the variance."
            )
        return notes

    @cached_property
    @one_thread
    def _of_coef(self) -> FloatArray:
        """The covariance of the solver's coefficients."""
        size = len(self._coef)
        check_covariance(size)
        if not self._solution.root.converged:
            return np.full((size, size), np.nan)
        if self.cov_type == "nonrobust":
            return self._under_normal_errors()
        if self._sample.survey_strata is not None:
            scores = self._expanded(self._scores()[0])
            return sandwich(sampling_of(self._sample), scores, exact_inverse(self._curvature), self._identity)
        if self._is_wide:
            meat = sampling_of(self._sample).products(self._expanded(self._enlarged_scores()))
            return around(meat, exact_inverse(self._curvature), self._identity)
        return self._jackknife.covariance

    def _under_normal_errors(self) -> FloatArray:
        if self._solution.maximizes_likelihood:
            return in_raw_terms(self._identity, exact_inverse(self._curvature).__matmul__)
        bread = exact_inverse(self._equations.information(self._coef))
        return around(self._equations.score_variance(self._coef), bread, self._identity)

    def _expanded(self, scores: FloatArray) -> Computed:
        """From each row's equations in each index, to those in each coefficient."""
        return Computed(len(self._sample), len(self._coef), lambda rows: self._of_rows(rows).expand(scores[:, rows]).T)

    def _scores(self) -> tuple[FloatArray, FloatArray]:
        """Each row's equation in each index, and its derivative in the row's residual."""
        scores, slopes = [], []
        for rows in blocks(len(self._sample)):
            equations = self._of_rows(rows)
            scores.append(equations.score)
            slopes.append(equations.curvature[:, 0])
        return np.hstack(scores), np.hstack(slopes)

    def _enlarged_scores(self) -> FloatArray:
        """The same at the residuals that weighted least squares would leave without each row or cluster.

        That is the jackknife, but for the leverage that a row has on the variance's own few coefficients.
        """
        x = self._equations.x
        precision = self._sample.weights * (self._equations.form.unit / self._solution.sd) ** 2
        scores, slopes = self._scores()
        left_out = sampling_of(self._sample).left_out(x, inverse(gram(x, precision)), precision, scores[0], power=1)

        residual_growth = (left_out - scores[0]) / precision
        scores[1:] += slopes[1:] * residual_growth
        scores[0] = left_out
        return scores

    @cached_property
    @one_thread
    def _jackknife(self) -> Jackknife:
        return jackknife(self._of_rows, len(self._sample), to_array(self._curvature), self._sample.clusters)

    @property
    def _is_wide(self) -> bool:
        return self._equations.x.shape[1] >= WIDE_MODEL

    @property
    def _is_widened(self) -> bool:
        solution = self._solution
        return bool(solution.floor) and self.cov_type == "robust" and solution.root.converged and not self._is_wide

    @one_thread
    def _widening(self) -> FloatArray:
        """After a floored fit, the few rows near g = 0 supply most of θ's variance, which is then itself uncertain.

        Its errors grow by the factor that gives their 95% intervals as many degrees of freedom as there are such rows.
        """
        sample = self._sample
        p = self._equations.x.shape[1]
        usual_df = min(sampling_of(sample).df, 1e12)
        df = jackknife_df(self._of_rows, len(sample), to_array(self._curvature), sample.clusters, self._jacobian[p:])

        factors = np.ones(len(self._coef))
        factors[p:] = special.stdtrit(np.minimum(df, usual_df), 0.975) / special.stdtrit(usual_df, 0.975)
        return factors

    def _unsupported(self) -> BoolArray:
        """The parameters that cannot be estimated without some one row or cluster."""
        if self._is_wide:
            x = self._equations.x
            lone = _set_by_one_row(x)
            if self._sample.clusters is not None:
                lone |= lone_columns(all_sparse(x.x), self._sample.clusters)
            return np.pad(lone, (0, len(self._coef) - len(lone)))
        if not self._solution.root.converged:
            return np.zeros(len(self._coef), dtype=bool)

        jacobian, lost = self._jacobian, self._jackknife.lost
        reach = np.einsum("ij,ij->i", jacobian @ lost, jacobian) / np.einsum("ij,ij->i", jacobian, jacobian)
        return reach > 1e-9 * np.trace(lost)

    def _of_rows(self, rows: Selection) -> RowEquations:
        """Unless the model is wide, any sparse columns are filled in, as the jackknife needs them."""
        _, equations = self._equations.of_rows(self._coef, rows)
        if self._is_wide:
            return equations
        return replace(equations, designs=[to_array(design.T).T for design in equations.designs])

    @property
    def _jacobian(self) -> Square:
        return self._solution.jacobian if self._is_wide else to_array(self._solution.jacobian)

    @cached_property
    def _curvature(self) -> Square:
        """H."""
        return self._equations.totals(self._coef).curvature

    @property
    def _identity(self) -> Square:
        """Stored as H is, so that the covariance's helpers keep to its storage."""
        size = len(self._coef)
        return sparse.eye_array(size, format="csr") if sparse.issparse(self._curvature) else np.eye(size)


def _set_by_one_row(x: Whitened) -> BoolArray:
    """The coefficients that a row of leverage 1 moves, as the only row of a reference level moves every level's."""
    n = x.shape[0]
    bread = inverse(gram(x, np.ones(n)))
    alone = leverages(x, bread) > 1 - 1e-8
    arbitrary_doses = alone * (2 + np.cos(np.arange(n)))  # uneven, so that no two rows' moves cancel
    moves = x.to_raw @ (bread @ cross(x, arbitrary_doses))
    return np.abs(moves) * x.scale > 1e-8
