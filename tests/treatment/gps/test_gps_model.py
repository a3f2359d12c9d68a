"""The fits against R and closed forms, and the likelihood against its numerical derivatives."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.base.model import LikelihoodModel, LikelihoodModelResults

import gpsvar as gv
from gpsvar.data.errors import GpsvarWarning, InputError
from gpsvar.variance import Exponential, Linear, Power, VarianceFunction

TERMS = "x1 + x2 + x3 + male + region"


class Mixed(VarianceFunction):
    def g(self, mu, z, theta):
        return (mu / 10) ** theta[0] * np.sqrt(1 + z @ theta[1:])


FORMS = {
    "exponential": ("dose", Exponential("~ x1 + log(x3) + region")),
    "constant": ("dose", Exponential("~ 1")),
    "linear": ("dose_linear", Linear("~ x1 + I(x1**2)")),
    "linear from zero": ("dose", Linear("~ 0 + x3 + region")),
    "power": ("dose_power", Power()),
    "power and terms": ("dose_power", Power("~ x2")),
    "own": ("dose", Mixed("~ x3")),
}
every_form = pytest.mark.parametrize("form", FORMS)


def build(form, data, terms=TERMS, **options):
    dose, variance = FORMS.get(form, ("dose", form))
    return gv.GPSModel.from_formula(f"{dose} ~ {terms}", data, variance=variance, **options)


def derivative(function, point, steps):
    """Fourth-order central differences, with the parameters along the last axis."""
    columns = []
    for step, move in zip(steps, np.diag(steps), strict=True):
        near, far = (function(point + k * move) - function(point - k * move) for k in (1, 2))
        columns.append((8 * near - far) / (12 * step))
    return np.stack(columns, axis=-1)


def as_r_names(series):
    return {k.replace("Intercept", "(Intercept)").replace("[T.", "").rstrip("]"): v for k, v in series.items()}


@pytest.mark.parametrize(("form", "rtol"), [("exponential", 1e-6), ("linear", 1e-6), ("power", 1e-4)])
def test_agrees_with_r(sample, expected, form, rtol):
    fit, r = build(form, sample).fit(), expected[form]
    assert isinstance(fit.model, LikelihoodModel) and isinstance(fit, LikelihoodModelResults)
    assert as_r_names(fit.beta) == pytest.approx(r["beta"], abs=rtol)
    if isinstance(r["theta"], dict):
        assert as_r_names(fit.theta) == pytest.approx(r["theta"], abs=rtol)
    else:
        assert_allclose(fit.theta, r["theta"], rtol=rtol)
    assert fit.sigma == pytest.approx(r["sigma"], rel=rtol)
    assert fit.llf == pytest.approx(r["llf"], abs=1e-5)


def test_gps_agrees_with_dglm(sample, expected_rows):
    assert_allclose(build("exponential", sample).fit().gps, expected_rows["gps"], rtol=1e-5)


def test_constant_variance_is_ols(sample):
    ols = smf.ols(f"dose ~ {TERMS}", sample).fit()
    fit = build("constant", sample).fit(cov_type="nonrobust")
    shrink = ols.df_resid / ols.nobs
    assert_allclose(fit.beta, ols.params[fit.beta.index], rtol=1e-10)
    assert_allclose(fit.bse.iloc[:-1], ols.bse[fit.beta.index] * np.sqrt(shrink), rtol=1e-10)
    assert_allclose([fit.llf, fit.scale, fit.aic], [ols.llf, ols.scale * shrink, ols.aic + 2], rtol=1e-10)
    assert fit.bic == pytest.approx(ols.bic + np.log(600))
    assert fit.bse["sigma"] == pytest.approx(fit.sigma / np.sqrt(1200))


@every_form
def test_likelihood_is_the_normal_one_with_this_g(sample, form):
    model = build(form, sample, sampling_weights="sw")
    fit, variance = model.fit(), FORMS[form][1]
    z = pd.DataFrame(model._problem.z.values, columns=model._problem.z.names)
    z = z.drop(columns="Intercept", errors="ignore").to_numpy()
    mean = model.exog @ fit.beta.to_numpy()
    sd = fit.sigma * np.abs(variance.g(mean, z, fit.theta.to_numpy()))
    rows = stats.norm.logpdf(model.endog, mean, sd) * sample["sw"] / sample["sw"].mean()
    assert_allclose(fit.fitted_sd, sd, rtol=1e-10)
    assert_allclose(model.loglikeobs(fit.params), rows, rtol=1e-9)
    assert_allclose([model.loglike(fit.params), fit.llf], rows.sum(), rtol=1e-12)


@every_form
def test_score_and_hessian_are_the_derivatives(sample, form):
    model = build(form, sample, sampling_weights="sw")
    fit = model.fit(cov_type="nonrobust")
    bse = fit.bse.to_numpy()
    point, steps = fit.params.to_numpy() + 0.3 * bse * np.cos(np.arange(len(bse))), bse / 2000
    assert_allclose(model.score_obs(point) * bse, derivative(model.loglikeobs, point, steps) * bse, atol=1e-6)
    assert_allclose(model.score(point) * bse, derivative(model.loglike, point, steps) * bse, atol=1e-6)
    scale = np.outer(bse, bse)
    assert_allclose(model.hessian(point) * scale, derivative(model.score, point, steps) * scale, atol=1e-4)


@every_form
def test_ml_is_at_the_maximum_and_nonrobust_is_its_curvature(sample, form):
    model = build(form, sample)
    fit = model.fit(method="ml", cov_type="nonrobust")
    assert np.abs(model.score(fit.params) * fit.bse).max() < 1e-6
    assert_allclose(fit.bse, np.sqrt(np.diag(np.linalg.inv(-model.hessian(fit.params)))), rtol=1e-4)
    assert fit.llf >= model.fit().llf - 1e-9


def test_iwls_for_a_power_is_weighted_least_squares_at_its_own_weights(sample):
    model = build("power", sample)
    fit = model.fit()
    wls = smf.wls(f"dose_power ~ {TERMS}", sample, weights=fit.fitted_sd**-2).fit()
    assert_allclose(fit.beta, wls.params[fit.beta.index], atol=1e-9)
    assert model.fit(method="ml").llf > fit.llf + 0.01
    assert_allclose(model.fit(cov_type="nonrobust").bse.iloc[:7], wls.bse * np.sqrt(593 / 600), rtol=1e-7)


def brute_force_jackknife(equations, point, groups):
    """Each group's step, from numerical derivatives of its own equations."""

    def totals(params):
        return pd.DataFrame(equations(params)).groupby(groups).sum().to_numpy()

    parts = -derivative(totals, point, np.full(len(point), 1e-4))
    return np.linalg.solve(parts.sum(axis=0) - parts, totals(point)[:, :, None])[:, :, 0]


@pytest.mark.parametrize("method", ["iwls", "ml"])
@pytest.mark.parametrize("cluster", [None, "site"])
def test_robust_covariance_of_a_power_is_the_one_step_jackknife(sample, method, cluster):
    model = build("power and terms", sample, terms="x1 + x3", sampling_weights="sw", cluster=cluster)
    fit, x, y = model.fit(method=method), model.exog, model.endog

    def equations(params):
        mean = x @ params[:3]
        slopes = np.column_stack([np.log(mean), sample["x2"], np.ones(len(y))])
        sd = np.exp(slopes @ params[3:])
        excess = ((y - mean) / sd) ** 2 - 1
        pull = (y - mean) / sd**2 + (method == "ml") * excess * params[3] / mean
        return np.column_stack([x * pull[:, None], slopes * excess[:, None]]) * sample[["sw"]].to_numpy()

    point = np.append(fit.params.iloc[:-1], np.log(fit.sigma))
    steps = brute_force_jackknife(equations, point, sample[cluster or "id"])
    steps[:, -1] *= fit.sigma
    assert_allclose(fit.cov_params(), steps.T @ steps, rtol=1e-5, atol=1e-9)
    quantile = stats.t.ppf(0.975, 39) if cluster else stats.norm.ppf(0.975)
    assert_allclose(fit.conf_int()[1], fit.params + quantile * fit.bse)


def test_robust_covariance_of_a_linear_g_is_the_one_step_jackknife(sample):
    model = build("linear", sample, terms="x1 + x3", cluster="site")
    fit, x, z = model.fit(), model.exog, sample[["x1"]].to_numpy() ** [1, 2, 0]

    def equations(params):
        residuals, sd = (model.endog - x @ params[:3])[:, None], (z @ params[3:])[:, None]
        return np.hstack([x * residuals / sd**2, z * (residuals**2 / sd**3 - 1 / sd)])

    steps = brute_force_jackknife(equations, np.r_[fit.beta, fit.sigma * fit.theta, fit.sigma], sample["site"])
    steps[:, 3:5] = (steps[:, 3:5] - np.outer(steps[:, 5], fit.theta)) / fit.sigma
    assert_allclose(fit.cov_params(), steps.T @ steps, rtol=1e-5, atol=1e-9)


@every_form
def test_whole_weights_repeat_rows(sample, form):
    data = sample.assign(times=sample["id"] % 3 + 1)
    weighted = build(form, data, sampling_weights="times").fit()
    assert_allclose(weighted.params, build(form, data.loc[data.index.repeat(data["times"])]).fit().params, atol=1e-6)


@pytest.mark.parametrize("form", [*FORMS, "auto"])
def test_row_order_reference_level_and_weight_scale_do_not_matter(sample, form):
    options = {"sampling_weights": "sw", "cluster": "site"}
    other = sample.sample(frac=1, random_state=0).assign(sw=lambda d: d["sw"] * 1e7)
    other["region"] = other["region"].replace({"east": "z"})
    first, second = (build(form, data, **options).fit() for data in (sample, other))
    assert_allclose(first.fitted_sd, second.fitted_sd.sort_index(), rtol=1e-6)
    assert_allclose(first.bse[["x1", "x3"]], second.bse[["x1", "x3"]], rtol=1e-5)
    assert first.test_variance().pvalue == pytest.approx(second.test_variance().pvalue, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("variance", ["~ x1 + x3", Linear("~ x1 + I(x1**2)"), Power("~ x1"), "auto"])
def test_units_and_origins_do_not_matter(sample, variance):
    # To "auto", a square is a candidate of its own, and its origin is part of what it means.
    formula = "dose ~ x1 + x3 + I(x3**2)" + " + I(x1**2)" * (variance != "auto")

    def fit(data):
        return gv.GPSModel.from_formula(formula, data, variance=variance).fit()

    base = fit(sample)

    @given(st.integers(-8, 8), st.integers(-8, 8), st.sampled_from([0, 1e6]), st.sampled_from([0, 2000]))
    def check(dose_digits, digits, shift, year):
        scale, shift = 10.0**dose_digits, 0 if isinstance(variance, Power) else shift
        changed = fit(
            sample.assign(dose=(sample["dose"] + shift) * scale, x1=sample["x1"] + year, x3=sample["x3"] * 10.0**digits)
        )
        assert_allclose(changed.fitted_sd / scale, base.fitted_sd, rtol=1e-6)
        assert_allclose(changed.resid / scale, base.resid, atol=1e-6)
        assert changed.tvalues["x3"] == pytest.approx(base.tvalues["x3"], rel=1e-5)
        assert np.isfinite(changed.cov_params()).all(axis=None)

    check()


def test_sigma_beyond_floating_point_is_noted_and_harms_nothing(sample):
    base, far = (build("~ x1", data).fit() for data in (sample, sample.assign(x1=sample["x1"] - 1e4)))
    assert far.t_test("theta[x1] = 0").tvalue.item() == pytest.approx(base.tvalues["theta[x1]"])
    assert "limit of floating point" in " ".join(far.summary().notes)


def test_no_intercept_in_an_exponential_changes_nothing(sample):
    assert_allclose(build("~ 0 + region", sample).fit().params, build("~ region", sample).fit().params)


def test_arrays_give_the_same_fit(sample):
    fit = build("~ x1", sample, terms="x1 + x2", cluster="site").fit()
    x = np.column_stack([np.ones(600), sample[["x1", "x2"]]])
    plain = gv.GPSModel(sample["dose"].to_numpy(), x, variance="~ x1", cluster=sample["site"].to_numpy()).fit()
    assert_allclose([plain.params, plain.bse], [fit.params, fit.bse])
    assert_allclose(plain.predict(x[:5], which="sd"), fit.fitted_sd[:5])
    assert_allclose(plain.model.predict(plain.params), fit.fittedvalues)
    with pytest.raises(InputError, match="a column for each of 'const', 'x1', 'x2'"):
        plain.predict(x[:, 1:])


@pytest.mark.parametrize("form", ["auto", "linear", "power and terms"])
def test_survives_pickling(sample, form):
    fit = build(form, sample, terms="bs(x1, df=4) + center(x2) + x3 + region").fit()
    loaded, new = pickle.loads(pickle.dumps(fit)), sample.iloc[10:20]
    assert_allclose(loaded.predict(new, which="sd"), fit.fitted_sd[new.index])
    assert str(loaded.summary()) == str(fit.summary())


def test_a_positive_dose_whose_least_squares_mean_dips_below_zero_still_fits():
    rng = np.random.default_rng(3)
    x = rng.exponential(size=400)
    data = pd.DataFrame({"x": x, "dose": (0.02 + 2 * x) * rng.gamma(3, 1 / 3, 400)})
    data.loc[x.argmax(), "dose"] = 8 * x.max()
    assert smf.ols("dose ~ x", data).fit().fittedvalues.min() < 0
    fit = gv.GPSModel.from_formula("dose ~ x", data, variance=Power()).fit()
    assert fit.converged and fit.theta["mu"] == pytest.approx(1, abs=0.1)


def test_a_negative_dose_mirrors_a_positive_one(sample):
    mirrored = build("power", sample.assign(dose_power=-sample["dose_power"])).fit()
    assert_allclose(mirrored.fitted_sd, build("power", sample).fit().fitted_sd)


@pytest.mark.parametrize(
    ("formula", "variance", "message"),
    [
        ("centred ~ x1 + x2", Power(), "keeps one sign.*'centred' runs from -"),
        ("exact ~ x1 + x2", "auto", "fit 'exact' exactly"),
        ("dose ~ x1", "~ x1 + lone", "'lone' drives it to zero in 1 row"),
        ("dose ~ x1 + lone", Linear("~ x1 + lone"), "'lone' drives it to zero in 1 row"),
        ("dose ~ x1 + x2 + pair", "~ x1 + pair", "'pair' drives it to zero in 2 rows"),
        ("flat ~ x1 * male", "~ x1 + male", "'male' drives it to zero"),
        ("dose ~ 1", Power(), "cannot be told apart"),
        ("dose ~ male", Power("~ male"), "cannot be told apart"),
        ("dose ~ x1", "atuo", "Did you mean 'auto'"),
        ("dose ~ x1", "x1 + x2", "a formula with no left side"),
        ("dose ~ x1", None, "write '~ 1'"),
        ("dose ~ x1", Power, r"Call the class, as in Power\("),
    ],
)
def test_a_variance_that_cannot_be_fitted_is_an_error(sample, formula, variance, message):
    sample.loc[:1, ["dose", "x1", "x2"]] = [10, 0, 0]
    data = sample.assign(
        centred=sample["dose"] - 11,
        exact=1e6 + sample["x1"] - 3 * sample["x2"],
        lone=np.where(sample["id"] == 7, "a", sample["region"]),
        pair=np.where(sample["id"] <= 2, "a", "b"),
        flat=sample["dose"].where(sample["male"] == 1, 10),
    )
    with pytest.raises(InputError, match=message):
        gv.GPSModel.from_formula(formula, data, variance=variance).fit()


def test_too_few_rows_and_misspelt_options(sample):
    with pytest.raises(InputError, match="6 rows for 6 parameters: 3 of the mean and 3 of the variance"):
        build("~ x1 + x2", sample.head(6), terms="x1 + x2")
    model = build("constant", sample)
    with pytest.raises(InputError, match="Did you mean 'iwls'"):
        model.fit(method="irls")
    with pytest.raises(InputError, match="cov_type must be one of"):
        model.fit(cov_type="HC3")
    with pytest.raises(TypeError):
        model.fit(covtype="robust")
    with pytest.raises(InputError, match="params must have 8 values"):
        model.loglike([1, 2])


def test_a_fit_that_does_not_converge_says_so_and_makes_no_design(sample):
    class Falling(VarianceFunction):  # it can only fall as x1 rises, so θ runs off to minus infinity
        def g(self, mu, z, theta):
            return 1 + np.exp(theta[0] - z[:, 0])

    with pytest.warns(GpsvarWarning, match="did not converge"):
        fit = gv.GPSModel.from_formula("dose ~ x1", sample, variance=Falling("~ x1")).fit()
    assert not fit.converged and fit.bse.isna().all()
    assert "did not converge" in fit.summary().as_text() and "not converged" in repr(fit)
    for design in (fit.weight, fit.match):
        with pytest.raises(InputError, match="converge"):
            design()
