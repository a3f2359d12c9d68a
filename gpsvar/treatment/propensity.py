"""The propensity score e(x) = P(treated | x), as a statsmodels generalized linear model.

The fit is in ``regression.py``, and what can be done with its scores in ``scores.py``.
"""

from collections.abc import Hashable
from typing import Any, Self

from numpy.typing import ArrayLike

from gpsvar.data.sample import read_arrays, read_formula
from gpsvar.treatment.base import shared_options
from gpsvar.treatment.regression import BinaryGLM, BinaryResults, read_cov_type, regress_arms
from gpsvar.treatment.scores import Scores


class PropensityModel(BinaryGLM):
    """A logit or probit model of a binary treatment. Most users build it with :meth:`from_formula`.

    Parameters
    ----------
    endog : array_like
        The treatment.
    exog : array_like
        The covariates. As in statsmodels, no constant is added.
    link, treated, missing
        As in :meth:`from_formula`.
    id, period, sampling_weights, cluster, survey_strata : array_like, optional
        One value for each row.
    """

    def __init__(
        self,
        endog: ArrayLike,
        exog: ArrayLike,
        *,
        link: str = "logit",
        treated: Any = None,
        id: Any = None,
        period: Any = None,
        sampling_weights: Any = None,
        cluster: Any = None,
        survey_strata: Any = None,
        missing: str = "drop",
    ) -> None:
        model_data = read_arrays(endog, exog, shared_options(locals()), kinds=("binary",))
        self._set_up(model_data, link)

    @classmethod
    def from_formula(
        cls,
        formula: str,
        data: Any,
        *,
        link: str = "logit",
        treated: Any = None,
        id: Hashable | None = None,
        period: Hashable | None = None,
        sampling_weights: Any = None,
        cluster: Any = None,
        survey_strata: Any = None,
        missing: str = "drop",
    ) -> Self:
        """Build the model from a formula.

        Parameters
        ----------
        formula : str
            Such as ``"quit ~ age + C(region)"``.
        data : DataFrame
        link : {"logit", "probit"}
        treated : optional
            The treated level, where the column is not 0/1, boolean or yes/no.
        id, period : str, optional
            For long data, with a row for each person and period: the columns that say whose a row is, and of which
            period. Terms may then use ``lag(x, k=1)``, ``cumsum(x)``, ``cummean(x)`` and ``baseline(x)``.
        sampling_weights, cluster, survey_strata : str, optional
            Column names. Every later stage honours them. Clusters are numbered within any strata, as in NHANES.
        missing : {"drop", "indicator", "raise"}
            What to do with rows in which a column in use is missing. With "indicator", a gap in a numeric covariate
            gets the median and a flag, and in a factor a level of its own. In long data a gap ends the person's
            follow-up, or with "indicator" the last value is carried forward, with a flag.

        Examples
        --------
        >>> import gpsvar as gv
        >>> fit = gv.PropensityModel.from_formula("qsmk ~ age + sex", gv.datasets.load_nhefs()).fit()
        >>> list(fit.params.index)
        ['Intercept', 'age', 'sex']
        """
        model_data = read_formula(formula, data, shared_options(locals()), kinds=("binary",))
        model = cls.from_model_data(model_data, link=link)
        model.formula = formula
        return model

    def fit(self, *, cov_type: str | None = None) -> PropensityResults:
        """Estimate the coefficients by Newton's method.

        Parameters
        ----------
        cov_type : {"nonrobust", "robust"}, optional
            For the coefficients: the inverse information, or the sandwich, which is the default with sampling
            weights or clusters. An effect's standard error does not depend on this.
        """
        cov_type = read_cov_type(self.sample, cov_type)
        regression = regress_arms(self.sample, self.matrix, self.link_name)
        return PropensityResults(self, regression, regression.first_stage(), cov_type)


class PropensityResults(Scores, BinaryResults):
    """A fitted :class:`PropensityModel`: a ``GLMResults`` with labels, and the interface of all scores."""

    _title = "Propensity score model"
