"""The propensity score as a statsmodels generalized linear model."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from statsmodels.genmod import families
from statsmodels.genmod.generalized_linear_model import GLM

from gpsvar.data.errors import InputError, check_option
from gpsvar.data.intake import Intake, read_arrays, read_formula
from gpsvar.treatment.binary.results import PropensityResults

_LINKS = {"logit": families.links.Logit, "probit": families.links.Probit}


class PropensityModel(GLM):
    """A logit or probit model of a binary treatment. Most users build it with :meth:`from_formula`.

    Parameters
    ----------
    endog : array_like
        The treatment.
    exog : array_like
        The covariates. As in statsmodels, no constant is added.
    link, treated, missing
        As in :meth:`from_formula`.
    sampling_weights, cluster : array_like, optional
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
        missing: str = "drop",
    ) -> None:
        options = {"treated": treated, "sampling_weights": sampling_weights, "cluster": cluster, "missing": missing}
        self._set_up(read_arrays(endog, exog, binary=True, **options), link)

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
        sampling_weights, cluster : str, optional
            Column names. Every later stage honours them.
        missing : {"drop", "raise"}
            What to do with rows in which a column in use is missing.

        Examples
        --------
        >>> import gpsvar as gv
        >>> fit = gv.PropensityModel.from_formula("qsmk ~ age + sex", gv.datasets.load_nhefs()).fit()
        >>> list(fit.params.index)
        ['Intercept', 'age', 'sex']
        """
        options = {"treated": treated, "sampling_weights": sampling_weights, "cluster": cluster, "missing": missing}
        model = cls._from_intake(read_formula(formula, data, binary=True, **options), link)
        model.formula = formula
        return model

    @classmethod
    def _from_intake(cls, intake: Intake, link: str) -> Self:
        model = cls.__new__(cls)
        model._set_up(intake, link)
        return model

    def _set_up(self, intake: Intake, link: str) -> None:
        check_option("link", link, _LINKS)
        self._sample, self._matrix, self._link = intake.sample, intake.mean, link
        family = families.Binomial(_LINKS[link]())
        # The intake has checked the columns: hasconst=False only spares statsmodels' own pass over them.
        super().__init__(
            intake.sample.treatment, intake.mean.values, family, var_weights=intake.sample.weights, hasconst=False
        )
        constant = np.flatnonzero(intake.mean.standardized.constant)
        self.k_constant = self.data.k_constant = constant.size
        self.data.const_idx = int(constant[0]) if constant.size else None
        self.data.ynames, self.data.xnames = intake.sample.name, intake.mean.names

    def initialize(self) -> None:
        """Count the degrees of freedom. The columns are known to be independent, so no rank is computed."""
        self.wnobs, columns = self.exog.shape
        self.df_model, self.df_resid = columns - 1, self.wnobs - columns

    def __repr__(self) -> str:
        return f"<PropensityModel: {self.endog_names}, {self.nobs:,} rows, {self.exog.shape[1]} parameters>"

    def fit(self, *, cov_type: str | None = None) -> PropensityResults:
        """Estimate the coefficients by Newton's method.

        Parameters
        ----------
        cov_type : {"nonrobust", "robust"}, optional
            For the coefficients: the inverse information, or the sandwich, which is the default with sampling
            weights or clusters. An effect's standard error does not depend on this.
        """
        return PropensityResults(self, cov_type)

    def fit_regularized(self, *args: Any, **options: Any) -> None:
        """Not available: use ``cross_fit`` with a penalized classifier."""
        raise InputError("fit_regularized does not apply here. Use cross_fit with LogisticRegression.")

    def fit_constrained(self, *args: Any, **options: Any) -> None:
        """Not available: use ``from_scores`` with the scores of a constrained GLM."""
        raise InputError("fit_constrained does not apply here. Fit statsmodels' GLM, and use from_scores.")
