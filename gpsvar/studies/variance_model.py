"""How well the GPS model recovers its parameters.

The covariates and the mean are those of Kim and Kim's poster, "Nonconstant Error Variance in Generalized
Propensity Score Model".
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import numpy as np
import pandas as pd

import gpsvar as gv
from gpsvar.data.errors import check_count, check_option
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.parallel import parallel_map
from gpsvar.studies.poster_data import DOSE_SLOPES, NAMES, THETAS, VARIANCE, covariates, spread

FORMULA = f"dose ~ {' + '.join(NAMES)}"

# Each has mean 0 and variance 1.
ERRORS: dict[str, Callable[[np.random.Generator, int], FloatArray]] = {
    "normal": lambda rng, n: rng.standard_normal(n),
    "heavy-tailed": lambda rng, n: rng.standard_t(5, n) * np.sqrt(3 / 5),
    "skewed": lambda rng, n: (rng.gamma(2, size=n) - 2) / np.sqrt(2),
}


def _replicate(form: str, errors: str, n: int, seed: int, rep: int) -> dict[str, float]:
    """Fit one simulated data set with the right form, and compare with the truth."""
    rng = np.random.default_rng([seed, rep, n, *f"{form} {errors}".encode()])
    x = covariates(rng, n)
    beta = np.append(10, DOSE_SLOPES / 2 if form == "power" else DOSE_SLOPES)  # Power needs a positive mean
    mean, x4, x6 = beta[0] + x @ beta[1:], x[:, 3], x[:, 5]
    variance: gv.variance.VarianceFunction
    if form == "poster":
        theta, variance = np.array(THETAS[0]), VARIANCE
        sd = spread(x, THETAS[0])
    elif form == "exponential":
        theta, variance = np.array([0.3, 0.2]), gv.variance.Exponential("~ x4 + x6")
        sd = 1.5 * np.exp(theta @ [x4, x6])
    else:
        theta, variance = np.array([1.5]), gv.variance.Power()
        sd = 0.05 * mean ** theta[0]
    data = pd.DataFrame(x, columns=NAMES).assign(dose=mean + sd * ERRORS[errors](rng, n))
    fit = gv.GPSModel.from_formula(FORMULA, data, variance=variance).fit()
    truth = np.append(beta, theta)
    low, high = fit.conf_int().to_numpy()[: len(truth)].T
    covered = (low <= truth) & (truth <= high)
    return {
        "error": float(np.linalg.norm(fit.theta - theta) / np.linalg.norm(theta)),
        "beta": covered[: len(beta)].mean(),
        "theta": covered[len(beta) :].mean(),
        "converged": fit.converged,
    }


def variance_study(
    *,
    forms: Sequence[str] = ("poster", "exponential", "power"),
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
    check_count("reps", reps, 1)
    rows = {}
    for form, kind, n in product(forms, errors, sizes):
        check_option("Each of forms", form, ("poster", "exponential", "power"))
        check_option("Each of errors", kind, ERRORS)
        replicate = partial(_replicate, form, kind, n, seed)
        runs = pd.DataFrame(parallel_map(replicate, range(reps), n_jobs=n_jobs, label=f"{form}, {kind}, {n}"))
        rows[form, kind, n] = {
            "theta_error": runs["error"].median(),
            "beta_coverage": runs["beta"].mean(),
            "theta_coverage": runs["theta"].mean(),
            "converged": runs["converged"].mean(),
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["form", "errors", "n"])


def _null_replicate(sampling: str, errors: str, n: int, seed: int, rep: int) -> dict[str, float]:
    """The default fit, where no covariate affects the variance."""
    rng = np.random.default_rng([seed, rep, n, *f"{sampling} {errors}".encode()])
    x, noise, site = covariates(rng, n), ERRORS[errors](rng, n), np.arange(n) % 40
    if sampling == "clustered":  # two covariates, part of the error and its spread belong to the cluster
        x[:, :2] = x[site, :2]
        noise = noise * rng.lognormal(0, 0.3, 40)[site] + rng.normal(0, 0.5, 40)[site]
    data = pd.DataFrame(x, columns=NAMES).assign(dose=x @ DOSE_SLOPES + noise, site=site, w=rng.lognormal(0, 0.7, n))
    weights, cluster = "w" if sampling == "weighted" else None, "site" if sampling == "clustered" else None
    fit = gv.GPSModel.from_formula(FORMULA, data, sampling_weights=weights, cluster=cluster).fit()
    low, high = fit.conf_int().loc[NAMES].to_numpy().T
    return {
        "test_rejects": fit.test_variance().pvalue < 0.05,
        "auto_keeps_constant": fit.theta.empty,
        "beta_coverage": np.mean((low <= DOSE_SLOPES) & (high >= DOSE_SLOPES)),
    }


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
    check_count("reps", reps, 1)
    rows = {}
    for sampling, kind in product(("independent", "weighted", "clustered"), ERRORS):
        replicate = partial(_null_replicate, sampling, kind, n, seed)
        runs = parallel_map(replicate, range(reps), n_jobs=n_jobs, label=f"{sampling}, {kind}")
        rows[sampling, kind] = pd.DataFrame(runs).mean()
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["rows", "errors"])
