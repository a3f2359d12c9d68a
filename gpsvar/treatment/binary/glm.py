"""A statsmodels GLM on checked rows, for a propensity score or for its calibration."""

from typing import Any, Self

import numpy as np
from statsmodels.genmod import families
from statsmodels.genmod.generalized_linear_model import GLM

from gpsvar.data.errors import InputError, check_option
from gpsvar.data.intake import Intake
from gpsvar.treatment.exog import LazyExog

_LINKS = {"logit": families.links.Logit, "probit": families.links.Probit}


class BinaryGLM(LazyExog, GLM):
    """A logit or probit model. Its results read `sample`, `matrix` (the labelled columns) and `link_name`."""

    # statsmodels' scratch array for its Hessian, which it would else hold from the start.
    _tmp_like_exog = property(lambda self: np.empty_like(self.exog), lambda self, given: None)

    @classmethod
    def from_intake(cls, intake: Intake, link: str) -> Self:
        """The model of rows that have been read and checked already."""
        model = cls.__new__(cls)
        model._set_up(intake, link)
        return model

    def _set_up(self, intake: Intake, link: str) -> None:
        check_option("link", link, _LINKS)
        self.sample, self.link_name, family = intake.sample, link, families.Binomial(_LINKS[link]())
        self._start(self.sample.treatment, intake.mean, family=family, var_weights=self.sample.weights)
        self.initialize()
        constant = np.flatnonzero(intake.mean.standardized.constant)
        self.k_constant = self.data.k_constant = constant.size
        self.data.const_idx = int(constant[0]) if constant.size else None
        self.data.ynames, self.data.xnames = intake.sample.name, intake.mean.names

    def initialize(self) -> None:
        """Count the degrees of freedom. The columns are known to be independent, so no rank is computed."""
        self.wnobs, columns = self.matrix.values.shape
        self.df_model, self.df_resid = columns - 1, self.wnobs - columns

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.endog_names}, {self.nobs:,} rows, {len(self.matrix.columns)} parameters>"

    def fit_regularized(self, *args: Any, **options: Any) -> None:
        """Not available: use ``cross_fit`` with a penalized classifier."""
        raise InputError("fit_regularized does not apply here. Use cross_fit with LogisticRegression.")

    def fit_constrained(self, *args: Any, **options: Any) -> None:
        """Not available: use ``from_scores`` with the scores of a constrained GLM."""
        raise InputError("fit_constrained does not apply here. Fit statsmodels' GLM, and use from_scores.")
