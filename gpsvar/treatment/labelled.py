"""Labelled results that are still true statsmodels results.

statsmodels labels its results with a wrapper, which is no instance of the class that it wraps. Here the
labels are on the results themselves, and the inherited methods that need plain arrays get an unlabelled twin.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
from statsmodels.base.model import LikelihoodModelResults
from statsmodels.discrete.discrete_margins import DiscreteMargins
from statsmodels.stats.contrast import ContrastResults, WaldTestResults

from gpsvar.data.errors import InputError, check_number, listed
from gpsvar.data.formula.limits import check_covariance, check_dense
from gpsvar.data.formula.matrix import Matrix
from gpsvar.data.formula.parsing import read_hypothesis
from gpsvar.inference.contrasts import critical_t
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.linalg import inverse
from gpsvar.numerics.partly_sparse import Block
from gpsvar.report.formats import p_value
from gpsvar.report.summary import Reported


class Labelled(Reported):
    """Mixin, placed before a ``LikelihoodModelResults`` class.

    The class sets `params` (a Series), `cov_params_default` (an array), `use_t` and `df_resid`, and with
    clusters `df_resid_inference`. `_terms` gives the positions of each term's parameters.
    """

    params: pd.Series
    model: Any
    use_t: bool
    df_resid: Any
    cov_params_default: Any

    @property
    def _terms(self) -> Mapping[str, Sequence[int]]:
        raise NotImplementedError

    @property
    def _flat(self) -> pd.Series:
        """The parameters in the order of their covariance."""
        return self.params

    @property
    def _variances(self) -> FloatArray:
        return self.cov_params_default.diagonal()

    @property
    def _unlabelled(self) -> LikelihoodModelResults:
        twin = _Twin(self.model, self._flat.to_numpy(), use_t=self.use_t)
        twin.whole_covariance = partial(getattr, self, "cov_params_default")
        twin.variances = partial(getattr, self, "_variances")
        twin.df_resid = getattr(self, "df_resid_inference", self.df_resid)
        return twin

    def _by_parameter(self, values: Any) -> pd.Series:
        return pd.Series(values, index=self._flat.index)

    @property
    def bse(self) -> pd.Series:
        """The standard errors of the parameters."""
        return self._by_parameter(self._unlabelled.bse)

    @property
    def tvalues(self) -> pd.Series:
        """Each parameter over its standard error."""
        return self._by_parameter(self._unlabelled.tvalues)

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided p-values for each parameter being zero."""
        return self._by_parameter(self._unlabelled.pvalues)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Lower (column 0) and upper (column 1) confidence limits for the parameters."""
        return pd.DataFrame(self._unlabelled.conf_int(check_number("alpha", alpha, 0, 1)), index=self._flat.index)

    def cov_params(
        self, r_matrix: Any = None, column: Any = None, scale: Any = None, cov_p: Any = None, other: Any = None
    ) -> Any:
        """The covariance of the parameters, labelled unless a part or a contrast is asked for."""
        covariance = self._unlabelled.cov_params(r_matrix, column, scale, cov_p, other)
        if r_matrix is not None or column is not None:
            return covariance
        return pd.DataFrame(covariance, index=self._flat.index, columns=self._flat.index, copy=True)

    def t_test(self, r_matrix: Any, cov_p: Any = None, use_t: bool | None = None) -> ContrastResults:
        """Test linear hypotheses one by one, as in ``t_test("age = 0")``."""
        return self._unlabelled.t_test(read_hypothesis(r_matrix, list(self._flat.index)), cov_p, use_t)

    def wald_test(
        self,
        r_matrix: Any,
        cov_p: Any = None,
        invcov: Any = None,
        use_f: bool | None = None,
        df_constraints: int | None = None,
        scalar: bool = True,
    ) -> ContrastResults:
        """Test linear hypotheses jointly."""
        rows, values = read_hypothesis(r_matrix, list(self._flat.index))
        if invcov is None:
            # The rank is judged on correlations, or the test would lose a parameter whose units are small.
            covariance = self._unlabelled.cov_params(rows, cov_p=cov_p)
            invcov = inverse(covariance)
            df_constraints = df_constraints or max(round(np.sum(invcov * covariance)), 1)
        return self._unlabelled.wald_test((rows, values), cov_p, invcov, use_f, df_constraints, scalar)

    def wald_test_terms(
        self,
        skip_single: bool = False,
        extra_constraints: Iterable[tuple[str, Any]] | None = None,
        combine_terms: Iterable[str] | None = None,
        scalar: bool = True,
    ) -> WaldTestResults:
        """A joint test of each term's parameters, with the arguments of statsmodels' method."""
        check_covariance(len(self._flat))
        rows = np.eye(len(self._flat))
        twin = self._unlabelled
        twin.wald_test = self.wald_test
        tests = [(name, rows[list(at)]) for name, at in self._terms.items() if len(at) > skip_single]
        for part in combine_terms or ():
            tests.append((part, rows[[i for name, at in self._terms.items() if part in name for i in at]]))
        return twin.wald_test_terms(True, [*tests, *(extra_constraints or ())], None, scalar)

    def t_test_pairwise(self, *args: Any, **options: Any) -> None:
        """Not available: use `t_test`."""
        raise InputError('t_test_pairwise does not apply here. Name the contrast, as in t_test("g[T.b] = g[T.c]").')

    def remove_data(self) -> None:
        """Not available: later stages need the data."""
        raise InputError("remove_data does not apply here: designs and effects need the rows. Keep `params` instead.")

    def _coefficient_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """The columns of a statsmodels summary."""
        statistic = "t" if self.use_t else "z"
        limits = self.conf_int(alpha)
        twin = self._unlabelled
        return pd.DataFrame(
            {
                "coef": self._flat,
                "std err": twin.bse,
                statistic: [f"{value:.3f}" for value in twin.tvalues],
                f"P>|{statistic}|": [p_value(value) for value in twin.pvalues],
                f"[{alpha / 2:g}": limits[0],
                f"{1 - alpha / 2:g}]": limits[1],
            }
        )


class _Twin(LikelihoodModelResults):
    """Unlabelled results, which ask for the whole covariance only where they need it."""

    whole_covariance: Callable[[], FloatArray]
    variances: Callable[[], FloatArray]

    @property
    def cov_params_default(self) -> FloatArray:
        return self.whole_covariance()

    @property
    def bse(self) -> FloatArray:
        return np.sqrt(self.variances())


def stock_method(kind: type, name: str) -> Callable[..., Any]:
    """An inherited method that refits the model or needs plain arrays, run on statsmodels' own results, `_stock`."""

    @functools.wraps(getattr(kind, name))
    def method(self: Any, *args: Any, **options: Any) -> Any:
        return getattr(self._stock, name)(*args, **options)

    return method


def new_rows(matrix: Matrix, data: Any) -> tuple[Block, pd.Index | None]:
    """A model's matrix for a frame of new data, and its index. An array is taken to be such a matrix already."""
    if not isinstance(data, np.ndarray):
        return matrix.transform(data), data.index if isinstance(data, pd.DataFrame) else None
    if data.shape[1:] != (len(matrix.names),):
        raise InputError(
            f"An array of new rows needs a column for each of {listed(matrix.names)}, and this one has "
            f"the shape {data.shape}. Pass a DataFrame instead."
        )
    return data, None


def marginal_effects(
    stock: Any, weights: FloatArray, df: float | None, at: str, method: str, atexog: Any, dummy: bool, count: bool
) -> DiscreteMargins:
    """The marginal effects of statsmodels' own results, under sampling weights, with t quantiles if there is a `df`."""
    weighted = np.ptp(weights) > 0 and not isinstance(atexog, np.ndarray)  # an array is a population of its own
    if weighted and at in ("overall", "mean", "median"):
        rows = stock.model.exog.copy()
        for column, values in (atexog or {}).items():
            rows[:, column] = values
        typical = _medians(rows, weights) if at == "median" else np.average(rows, axis=0, weights=weights)
        margins = DiscreteMargins(stock, (at, method, typical[None], dummy, count))
        if at == "overall":
            _average_over(margins, rows, weights)
    else:
        if at == "overall":  # statsmodels holds each row's Jacobian
            check_dense('get_margeff, unless at="mean",', len(weights), stock.params.size**2)
        margins = DiscreteMargins(stock, (at, method, atexog, dummy, count))

    if df is not None:
        margins.__class__ = _Margins
        margins.df = df
    return margins


class _Margins(DiscreteMargins):
    """statsmodels' own take normal quantiles, however few the clusters."""

    df: float

    @property
    def pvalues(self) -> FloatArray:
        return 2 * special.stdtr(self.df, -np.abs(self.tvalues))

    def conf_int(self, alpha: float = 0.05) -> FloatArray:
        return super().conf_int(2 * special.ndtr(-critical_t(self.df, alpha)))


def _medians(rows: FloatArray, weights: FloatArray) -> FloatArray:
    """Each column's weighted median: halfway between the two middle values, where the weights split evenly."""
    lower = np.quantile(rows, 0.5 - 1e-12, axis=0, weights=weights, method="inverted_cdf")
    upper = np.quantile(rows, 0.5 + 1e-12, axis=0, weights=weights, method="inverted_cdf")
    return (lower + upper) / 2


def _average_over(margins: DiscreteMargins, rows: FloatArray, weights: FloatArray) -> None:
    """Replace the effects by their weighted means over some rows, with errors by the delta method."""
    results = margins.results
    method = margins.margeff_options["method"]
    model = results.model
    params = results.params.ravel("F")
    varying = np.tile(np.ptp(model.exog, axis=0) > 0, getattr(model, "J", 1))

    def effects(coef: FloatArray) -> FloatArray:
        each = model._derivative_exog(coef, rows, method, margins.dummy_idx, margins.count_idx)
        return np.average(each, axis=0, weights=weights)[varying]

    steps = np.resize(1e-5 / np.sqrt(np.mean(model.exog**2, axis=0)), len(params))
    jacobian = np.transpose([(effects(params + h) - effects(params - h)) / (2 * h.sum()) for h in np.diag(steps)])
    margins.margeff_cov = jacobian @ np.asarray(results.cov_params()) @ jacobian.T
    margins.margeff = effects(params).reshape(margins.margeff.shape, order="F")
    margins.margeff_se = np.sqrt(margins.margeff_cov.diagonal()).reshape(margins.margeff.shape, order="F")
