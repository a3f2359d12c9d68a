import inspect

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from statsmodels.genmod.generalized_linear_model import GLMResults
from statsmodels.iolib.summary2 import summary_col

import gpsvar as gv
from tests.analyses import TERMS, assert_same, fit


def stock(data, link="logit", **options):
    family = sm.families.Binomial(getattr(sm.families.links, link.title())())
    return smf.glm(f"a ~ {TERMS}", data, family=family).fit(tol=1e-13, **options)


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_results_equal_statsmodels(sample, link):
    ours, theirs = fit("binary", sample, link=link), stock(sample, link)
    assert isinstance(ours, GLMResults)
    assert isinstance(ours.model, sm.GLM)
    for name in ("params", "bse", "pvalues", "fittedvalues", "resid_deviance", "resid_pearson", "resid_working"):
        pd.testing.assert_series_equal(getattr(ours, name), getattr(theirs, name), check_names=False, rtol=1e-6)
    for name in ("llf", "llnull", "aic", "bic_llf", "deviance", "pearson_chi2", "df_resid", "df_model"):
        assert getattr(ours, name) == pytest.approx(getattr(theirs, name))
    new = sample[:5]
    for call in (
        lambda r: r.conf_int(0.1),
        lambda r: r.cov_params(),
        lambda r: r.predict(new),
        lambda r: r.get_prediction(new).summary_frame(),
        lambda r: r.t_test("x1 = x2").summary_frame(),
        lambda r: r.wald_test("x1 = 0, male = 0", scalar=True).pvalue,
        lambda r: r.wald_test_terms().table.astype(float),
        lambda r: r.get_margeff().summary_frame(),
        lambda r: r.get_influence().cooks_distance[0],
        lambda r: r.pseudo_rsquared(),
    ):
        assert_same(call(ours), call(theirs), 1e-5)
    assert f"{theirs.params['x1']:.4f}" in str(summary_col([ours, ours.calibrate()]))


def test_clustered_errors_equal_statsmodels(sample):
    theirs = stock(sample, cov_type="cluster", cov_kwds={"groups": sample.site, "use_correction": False})
    assert_same(fit("binary", sample, cluster="site").bse, theirs.bse * np.sqrt(40 / 39))


ARGUMENTS = {
    **dict.fromkeys(["t_test", "f_test", "wald_test"], ([0, 1],)),
    **dict.fromkeys(["plot_added_variable", "plot_ceres_residuals", "plot_partial_residuals"], (1,)),
    "info_criteria": ("aic",),
    "score_test": (np.arange(600.0)[:, None],),
}


@pytest.mark.filterwarnings("ignore:The default return|score_test:FutureWarning")
@pytest.mark.parametrize("calibrated", [False, True])
def test_every_inherited_name_works_or_says_that_it_does_not_apply(sample, tmp_path, calibrated):
    results = fit("binary", sample, "x1")
    results = results.calibrate("platt") if calibrated else results
    arguments = ARGUMENTS | dict.fromkeys(["save", "load"], (tmp_path / "fit.pickle",))
    refused = set()
    for name in sorted({n for n in dir(GLMResults) if n[0] != "_"} - {"initialize"}, reverse=True):
        try:
            value = getattr(results, name)
            if inspect.ismethod(value):
                value(*arguments.get(name, ()))
        except gv.InputError as error:
            refused.add(name if "does not apply" in str(error) else None)
    assert refused == {"remove_data", "t_test_pairwise"}


def test_arrays(sample):
    results = gv.PropensityModel(sample.a.to_numpy(), sm.add_constant(sample[["x1", "x2"]].to_numpy())).fit()
    assert list(results.params.index) == ["const", "x1", "x2"]
    assert_same(results.params, fit("binary", sample, "x1 + x2").params)
    assert results.weight().effect(sample.y).estimate == pytest.approx(
        fit("binary", sample, "x1 + x2").weight().effect("y").estimate
    )


@pytest.mark.parametrize("source", ["glm", "given"])
@pytest.mark.parametrize("design", ["weight", "match", "stratify"])
def test_a_level_seen_only_in_controls(sample, source, design):
    rare = (sample.a == 0) & (sample.id < 40)  # over 2% of the rows
    data = sample.assign(region=sample.region.mask(rare, "isle"))
    with pytest.warns(gv.GpsvarWarning, match=rf"'region\[isle\]'.* {rare.sum()} controls"):
        scores = fit("binary", data) if source == "glm" else gv.from_scores(f"a ~ {TERMS}", data, "risk")
    with pytest.raises(gv.InputError, match=r"region\[isle\].*ATT"):
        getattr(scores, design)()
    effect = getattr(scores, design)(estimand="ATT").effect("y ~ 1")
    assert "region[isle]" in str(effect.summary())
    if source == "glm" and design != "stratify":
        without = getattr(fit("binary", data[~rare]), design)(estimand="ATT").effect("y ~ 1")
        assert effect.estimate == pytest.approx(without.estimate)


def test_separation_by_a_number(sample):
    with pytest.raises(gv.InputError, match="completely separated.*'leak'"):
        fit("binary", sample.assign(leak=sample.x1 + 100 * sample.a), "x2 + leak")
    with pytest.warns(gv.GpsvarWarning, match="'pills'.*treated rows"):
        results = fit("binary", sample.assign(pills=sample.a * sample.x1.clip(0)), "x2 + pills")
    with pytest.raises(gv.InputError, match="'pills'"):
        results.weight(estimand="ATT")


def test_tiny_scores_are_not_separation():
    rng = np.random.default_rng(0)
    x = rng.normal(size=5000)
    results = fit("binary", {"x": x, "a": 8 * x + rng.logistic(size=5000) > 0}, "x")
    assert results.scores.min() < 1e-10
    assert results.params["x"] == pytest.approx(8, abs=3 * results.bse["x"])


def test_wald_tests_do_not_depend_on_units(sample, kind):
    def test(data):
        return fit(kind, data, "x1 + x3 + I(x3**2)").wald_test("x1 = 0, I(x3 ** 2) = 0")

    assert test(sample.assign(x3=sample.x3 * 1e7)).pvalue == pytest.approx(test(sample).pvalue)
    with pytest.raises(gv.InputError, match="The parameters are 'Intercept', 'x1'"):
        fit(kind, sample, "x1").t_test("x = 0")
