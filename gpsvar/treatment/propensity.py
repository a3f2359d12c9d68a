"""The propensity score as a statsmodels generalized linear model."""

from typing import Any, Self

from numpy.typing import ArrayLike

from gpsvar.data.sample import RowOptions, read_arrays, read_formula
from gpsvar.treatment.regression import BinaryGLM, BinaryResults
from gpsvar.treatment.scores import Scores


class PropensityResults(Scores, BinaryResults):
    """A fitted :class:`PropensityModel`: a ``GLMResults`` with labels, and the interface of all scores."""

    _title = "Propensity score model"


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
    sampling_weights, cluster, survey_strata : array_like, optional
        One value for each row.
    """

    def __init__(
        self,
        endog: ArrayLike,
        exog: ArrayLike,
        *,
        link: str = "logit",
        treated: Any = None,
        sampling_weights: Any = None,
        cluster: Any = None,
        survey_strata: Any = None,
        missing: str = "drop",
    ) -> None:
        options = RowOptions(sampling_weights, cluster, survey_strata, missing, treated)
        self._set_up(read_arrays(endog, exog, options, kinds=("binary",)), link)

    @classmethod
    def from_formula(
        cls,
        formula: str,
        data: Any,
        *,
        link: str = "logit",
        treated: Any = None,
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
        sampling_weights, cluster, survey_strata : str, optional
            Column names. Every later stage honours them. Clusters are numbered within any strata, as in NHANES.
        missing : {"drop", "indicator", "raise"}
            What to do with rows in which a column in use is missing. With "indicator", a gap in a numeric covariate
            gets the median and a flag, and in a factor a level of its own.

        Examples
        --------
        >>> import gpsvar as gv
        >>> fit = gv.PropensityModel.from_formula("qsmk ~ age + sex", gv.datasets.load_nhefs()).fit()
        >>> list(fit.params.index)
        ['Intercept', 'age', 'sex']
        """
        options = RowOptions(sampling_weights, cluster, survey_strata, missing, treated)
        model = cls.from_intake(read_formula(formula, data, options, kinds=("binary",)), link)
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
        return PropensityResults(self, cov_type)
