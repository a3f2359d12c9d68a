"""How well the GPS model recovers its parameters.

The covariates and the mean are those of Kim and Kim's poster, "Nonconstant Error Variance in Generalized
Propensity Score Model".
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator

import gpsvar as gv
from gpsvar.data.errors import check_option
from gpsvar.studies.poster import DOSE_SLOPES, NAMES, THETAS, VARIANCE, covariates, spread
from gpsvar.studies.runner import Analysis, Scenario, average, run

FORMULA = f"dose ~ {' + '.join(NAMES)}"

# Each has mean 0 and variance 1.
ERRORS: dict[str, Callable[[Generator, int], np.ndarray]] = {
    "normal": lambda rng, n: rng.standard_normal(n),
    "heavy-tailed": lambda rng, n: rng.standard_t(5, n) * np.sqrt(3 / 5),
    "skewed": lambda rng, n: (rng.gamma(2, size=n) - 2) / np.sqrt(2),
}


# variance: the fit is given the right form.


class Form(NamedTuple):
    """A variance function, its true θ and the mean's true slopes; and the dose's sd, from x, the mean and θ."""

    variance: gv.variance.VarianceFunction
    theta: Sequence[float]
    slopes: np.ndarray
    sd: Callable[..., np.ndarray]


INTERCEPT = 10
FORMS = {
    "poster": Form(VARIANCE, THETAS[0], DOSE_SLOPES, lambda x, mean, theta: spread(x, theta)),
    "exponential": Form(
        gv.variance.Exponential("~ x4 + x6"),
        (0.3, 0.2),
        DOSE_SLOPES,
        lambda x, mean, theta: 1.5 * np.exp(np.dot(theta, [x[:, 3], x[:, 5]])),
    ),
    # The slopes are halved, since a power needs a positive mean.
    "power": Form(gv.variance.Power(), (1.5,), DOSE_SLOPES / 2, lambda x, mean, theta: 0.05 * mean ** theta[0]),
}


def _coefficients(fit: gv.GPSResults) -> pd.DataFrame:
    """The intercept, the slopes and θ, with their intervals."""
    values = np.c_[fit.params, fit.conf_int(), np.full(len(fit.params), fit.converged)]
    return pd.DataFrame(values, fit.params.index, ["estimate", "ci_lower", "ci_upper", "converged"])


def _recovery_scenario(name: str, errors: str, n: int) -> Scenario:
    check_option("Each of forms", name, FORMS)
    check_option("Each of errors", errors, ERRORS)
    form = FORMS[name]
    beta = np.append(INTERCEPT, form.slopes)
    betas, thetas = slice(len(beta)), slice(len(beta), len(beta) + len(form.theta))

    def simulate(rng: Generator) -> pd.DataFrame:
        x = covariates(rng, n)
        mean = INTERCEPT + x @ form.slopes
        dose = mean + form.sd(x, mean, form.theta) * ERRORS[errors](rng, n)
        return pd.DataFrame(x, columns=NAMES).assign(dose=dose)

    return Scenario(
        simulate=simulate,
        fit=lambda data: _coefficients(gv.GPSModel.from_formula(FORMULA, data, variance=form.variance).fit()),
        analyses={
            "beta": Analysis(lambda coefficients: coefficients.iloc[betas], beta),
            "theta": Analysis(lambda coefficients: coefficients.iloc[thetas], form.theta),
        },
        key=(n, f"{name} {errors}"),
    )


def variance_study(
    *,
    forms: Sequence[str] = tuple(FORMS),
    errors: Sequence[str] = tuple(ERRORS),
    sizes: Sequence[int] = (200, 5000),
    reps: int = 1000,
    seed: int = 0,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """The error of θ, and the coverage of the default 95% intervals, by form, errors and sample size.

    Parameters
    ----------
    forms : sequence of {"poster", "exponential", "power"}
        The standard deviations |0.3·x4² + 1.2·x4 + 1.2·(1.2·x6)|, 1.5·exp(0.3·x4 + 0.2·x6) and 0.05·μ^1.5.
    errors : sequence of {"normal", "heavy-tailed", "skewed"}
        The last two are t with 5 degrees of freedom, and gamma with shape 2.
    sizes : sequence of int
    reps, seed, n_jobs : int
        Data sets for each row of the table, their seed, and the processes that fit them.

    Returns
    -------
    DataFrame
        ``theta_error`` is the median of |θ̂ − θ|/|θ|, as lengths of vectors. Coverage is averaged over the
        coefficients, and a fit that did not converge counts as a miss.

    Examples
    --------
    >>> list(variance_study(forms=["poster"], errors=["normal"], sizes=[200], reps=2))
    ['theta_error', 'beta_coverage', 'theta_coverage', 'converged']
    """
    by = ["form", "errors", "n"]
    scenarios = {case: _recovery_scenario(*case) for case in product(forms, errors, sizes)}
    runs = run(scenarios, [*by, "parameter"], reps, seed, n_jobs)
    beta, theta = (runs[runs["parameter"] == name] for name in ("beta", "theta"))

    sums = theta.assign(size=theta["truth"] ** 2).groupby([*by, "rep"], sort=False)[["square", "size"]].sum()
    relative_error = np.sqrt(sums["square"] / sums["size"])
    return pd.DataFrame(
        {
            "theta_error": relative_error.groupby(by, sort=False).median(),
            "beta_coverage": average(beta, by, ["covered"])["covered"],
            "theta_coverage": average(theta, by, ["covered"])["covered"],
            "converged": average(theta, by, ["converged"])["converged"],
        }
    )


# constant-variance: the default fit, where no covariate affects the variance.


def _constant_variance(sampling: str, errors: str, n: int, rng: Generator) -> pd.DataFrame:
    x, noise, site = covariates(rng, n), ERRORS[errors](rng, n), np.arange(n) % 40
    if sampling == "clustered":  # two covariates, part of the error and its spread belong to the cluster
        x[:, :2] = x[site, :2]
        noise = noise * rng.lognormal(0, 0.3, 40)[site] + rng.normal(0, 0.5, 40)[site]
    return pd.DataFrame(x, columns=NAMES).assign(dose=x @ DOSE_SLOPES + noise, site=site, w=rng.lognormal(0, 0.7, n))


def _null_scenario(sampling: str, errors: str, n: int) -> Scenario:
    weights = "w" if sampling == "weighted" else None
    cluster = "site" if sampling == "clustered" else None

    def slopes_and_tests(data: pd.DataFrame) -> pd.DataFrame:
        fit = gv.GPSModel.from_formula(FORMULA, data, sampling_weights=weights, cluster=cluster).fit()
        slopes = _coefficients(fit).loc[NAMES]
        return slopes.assign(test_rejects=fit.test_variance().pvalue < 0.05, auto_keeps_constant=fit.theta.empty)

    return Scenario(
        simulate=partial(_constant_variance, sampling, errors, n),
        analyses=Analysis(slopes_and_tests, DOSE_SLOPES),
        key=(n, f"{sampling} {errors}"),
    )


def constant_variance_study(
    *, n: int = 1000, reps: int = 1000, seed: int = 0, n_jobs: int | None = None
) -> pd.DataFrame:
    """How often ``test_variance`` (at 5%) and ``variance="auto"`` find a variance function that is not there.

    The rows are independent, or have lognormal sampling weights, or lie in 40 clusters that differ in their
    mean and spread. The arguments are as in :func:`variance_study`.

    Examples
    --------
    >>> list(constant_variance_study(n=200, reps=1))
    ['test_rejects', 'auto_keeps_constant', 'beta_coverage']
    """
    by = ["rows", "errors"]
    cases = product(("independent", "weighted", "clustered"), ERRORS)
    runs = run({case: _null_scenario(*case, n) for case in cases}, by, reps, seed, n_jobs)
    table = average(runs, by, ["test_rejects", "auto_keeps_constant", "covered"])
    return table.rename(columns={"covered": "beta_coverage"})
