"""Large factors and many flags, from the formula to the paper. Sparse storage must not change a number."""

import pickle
import tracemalloc
from functools import cache

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit

import gpsvar as gv
from gpsvar.data import variables
from gpsvar.data.formula import limits
from gpsvar.data.formula import matrix as model_columns
from gpsvar.design import entropy_balancing
from gpsvar.numerics.matrices import all_sparse, departures
from gpsvar.numerics.partly_sparse import PartlySparse
from gpsvar.treatment.gps import covariance

pytestmark = pytest.mark.filterwarnings("ignore::gpsvar.GpsvarWarning")

NAMES = [f"f{j}" for j in range(100)]
FLAGS, SITES = " + ".join(["x", *NAMES]), "x + site"
SURVEY = {"cluster": "psu", "survey_strata": "stratum", "sampling_weights": "w"}


@cache
def table(rows=2000, levels=105, *, skewed=False, flags=False, seed=0):
    """Skewed sites include singletons, and many that lack an arm."""
    rng = np.random.default_rng(seed)
    sizes = np.arange(1, levels + 1) ** (-1.1 * skewed)
    site = np.r_[:levels, rng.choice(levels, rows - levels, p=sizes / sizes.sum())]
    (x, z, noise, spread), level = rng.normal(size=(4, rows)), 0.3 * rng.normal(size=levels)[site]
    codes = 1 * (rng.random((rows, len(NAMES) * flags)) < 0.05)
    risk = 0.4 * x + level + codes @ rng.normal(0, 0.15, codes.shape[1])
    a, dose, psu = 1 * (rng.random(rows) < expit(risk)), risk + spread, rng.integers(40, size=rows)
    y, (event, end) = a + dose + risk + noise, rng.exponential([np.exp(-risk / 2), np.full(rows, 2)])
    columns = {
        "site": [f"s{k:05d}" for k in site],
        "region": [f"r{k % 5}" for k in site],
        "other": [f"o{k}" for k in rng.integers(levels, size=rows)],
        "x": x,
        "z": z,
        "level": level,
        "half": rng.integers(2, size=rows),
        "w": rng.uniform(0.5, 2, rows),
        "psu": psu,
        "stratum": psu % 8,
        "a": a,
        "dose": dose,
        "heaped": np.exp(dose / 3) * (rng.random(rows) > expit(risk - 1)),
        "arm": np.array(list("abc"))[(rng.gumbel(size=(rows, 3)) + np.outer(risk, [0, 0.3, -0.3])).argmax(axis=1)],
        "y": y,
        "partly": np.where(rng.random(rows) < 0.85, y, np.nan),
        "sick": 1 * (y > 1),
        "count": rng.poisson(np.exp(risk / 2)),
        "time": np.minimum(event, end),
        "event": 1 * (event < end),
    }
    return pd.DataFrame(columns | dict(zip(NAMES, codes.T, strict=False)))


def odd_flags():
    data = table(flags=True)
    counts = data.f6 * (1 + data.index % 3)
    return data.assign(
        f0=data.f1, f2=0, f3=data.f3 + 1, f4=1 - data.f4, f5=data.f5 * data.z, f6=counts, f7=data.f7 * 1e-8
    ).assign(extra=data.f8 * data.half, more=data.f9 * data.half)


def with_gaps():
    data = table(flags=True)
    return data.assign(**{name: data[name].mask(data.index % (29 + k) == 0) for k, name in enumerate(["site", "f1"])})


def scores(terms, data, **options):
    return gv.PropensityModel.from_formula(f"a ~ {terms}", data, **options).fit()


def gps(terms, data, dose="dose", variance="~ z", cov_type="nonrobust", **options):
    return gv.GPSModel.from_formula(f"{dose} ~ {terms}", data, variance=variance, **options).fit(cov_type=cov_type)


def numbers(result):
    frame = result.summary_frame() if hasattr(result, "summary_frame") else result
    return np.asarray(frame, dtype=float)


def agree(found, expected, tolerance=1e-6):
    for k, (own, other) in enumerate(zip(found, expected, strict=True)):
        assert_allclose(numbers(own), numbers(other), rtol=tolerance, atol=tolerance, err_msg=f"result {k}")


@pytest.fixture
def both(monkeypatch):
    """Runs an analysis, which yields a fit and then results, on sparse columns and again on dense ones."""

    def run(analysis):
        fit, *found = analysis()
        assert isinstance(fit.model.matrix.values, PartlySparse)
        with monkeypatch.context() as patch:
            for module in (model_columns, variables):
                patch.setattr(module, "FEWEST_SPARSE", 10**9)
            fit, *expected = analysis()
        assert isinstance(fit.model.matrix.values, np.ndarray)
        return found, expected

    return run


def new_rows(data):
    return data.head(20).assign(x=lambda rows: rows.x.mask(rows.index == 3), site=lambda rows: rows.site.shift())


# Sparse against dense


@pytest.mark.parametrize(
    ("terms", "data", "options"),
    [
        (SITES, table, {}),
        (SITES, table, {"cluster": "site"}),
        ("0 + site + x", table, SURVEY),
        ("C(site, Treatment('s00007')) + x + level", table, {"cluster": "psu", "link": "probit"}),
        (f"{FLAGS} + extra + more + I(f10 * half)", odd_flags, {"sampling_weights": "w"}),
        (f"{FLAGS} + site", with_gaps, {"missing": "indicator"}),
    ],
    ids=["plain", "clustered by the factor", "survey", "reference", "odd flags", "gaps"],
)
def test_two_arms(both, terms, data, options):
    def analysis():
        yield (fit := scores(terms, rows := data(), **options))
        design = fit.weight(estimand="ATT")
        yield from (fit.scores, fit.params, fit.bse, fit.predict(new_rows(rows)), design.balance().table)
        yield from (design.effect("y ~ 1"), design.effect(f"y ~ {terms}"))

    agree(*both(analysis))


def test_every_design_and_outcome(both):
    def analysis():
        yield (fit := scores(SITES, table()))
        design = fit.weight()
        yield from (design.effect(f"{name} ~ {SITES}") for name in ("sick", "partly"))
        yield design.effect(f"count ~ {SITES}", family="poisson")
        yield design.survival(f"Surv(time, event) ~ {SITES}", times=[0.3, 0.8], censoring="x + site")
        yield fit.weight(rebalance=True).effect("y ~ 1")
        yield from (own.effect(f"y ~ {SITES}") for own in (fit.match(estimand="ATT"), fit.stratify(strata=5)))
        yield fit.wald_test_terms().table

    agree(*both(analysis))


@pytest.mark.slow
@pytest.mark.parametrize("terms", [SITES, FLAGS], ids=["sites", "flags"])
def test_the_default_outcome_models(both, terms):
    """The search meets the same choices on either storage, so only rounding may differ."""
    data = table(flags=True)

    def analysis():
        yield (fit := scores(terms, data))
        design = fit.weight()
        yield from (design.effect(name) for name in ("y", "sick", "partly"))
        yield fit.match(estimand="ATT").effect("y")
        yield design.survival("Surv(time, event)", times=[0.3, 0.8])
        doses = gps(terms, data).weight(rebalance=False)
        yield from (doses.dose_response("y", doses=[0.8, 1.2]), doses.trend("y"))

    agree(*both(analysis), tolerance=1e-9)


@pytest.mark.parametrize("terms", [SITES, "x + region + site", "x + site + other"])
def test_a_level_that_an_arm_or_a_subgroup_lacks_gets_the_same_average_effect(both, terms):
    def analysis():
        yield (fit := scores(SITES, table(skewed=True)))
        design = fit.weight(estimand="ATO")
        yield from (design.effect(f"partly ~ {terms}"), design.effect(f"y ~ {terms}", by="half"))

    agree(*both(analysis), tolerance=1e-5)


def test_a_slope_for_each_level(both):
    agree(*both(lambda: (fit := scores(SITES, table()), fit.weight().effect("y ~ x * site"))), tolerance=1e-5)


@pytest.mark.parametrize(
    ("terms", "data", "options"),
    [
        (SITES, lambda: table(skewed=True), {}),
        (SITES, table, {**SURVEY, "cov_type": "robust"}),
        (SITES, table, {"dose": "heaped"}),
        ("x + f1 + site", with_gaps, {"missing": "indicator"}),
    ],
    ids=["skewed", "survey", "heap", "gaps"],
)
def test_a_dose(both, terms, data, options):
    def analysis():
        yield (fit := gps(terms, rows := data(), **options))
        design = fit.weight(rebalance=False)
        balance = design.balance()
        yield from (fit.params, fit.bse, fit.gps, fit.predict(new_rows(rows)), balance.table, balance.by_dose)
        yield from (design.dose_response(f"y ~ {terms}", doses=[0.8, 1.2]), design.trend(f"y ~ {terms}"))
        yield design.policy(f"y ~ {terms}", shift=0.1)

    agree(*both(analysis), tolerance=1e-5)


def test_the_chance_of_a_heap_where_sites_lack_it(both):
    """The ridge alone keeps those sites' logits finite."""
    data = table(skewed=True)

    def analysis():
        yield (fit := gps(SITES, data, dose="heaped"))
        yield np.log(fit.density(0))

    agree(*both(analysis), tolerance=1e-4)


@pytest.mark.parametrize("options", [{}, {"cluster": "psu", "sampling_weights": "w"}], ids=["rows", "clusters"])
def test_a_doses_robust_errors(both, options):
    agree(*both(lambda: (fit := gps(SITES, table(), cov_type="robust", **options), fit.bse)))


@pytest.mark.parametrize(("options", "tolerance"), [({}, 0.015), ({"cluster": "psu", "sampling_weights": "w"}, 0.03)])
def test_a_wide_models_errors_of_the_variance_are_near_the_jackknifes(monkeypatch, options, tolerance):
    """With the mean's scores alone enlarged, they fall short by 11% for rows and 24% for clusters."""
    shortcut = gps(SITES, table(), cov_type="robust", **options).bse
    monkeypatch.setattr(covariance, "WIDE_MODEL", 10**9)
    assert_allclose(shortcut[-2:], gps(SITES, table(), cov_type="robust", **options).bse[-2:], rtol=tolerance)


@pytest.mark.parametrize(
    ("terms", "options", "kind"),
    [
        ("x", {}, "one-step jackknife"),
        ("x", SURVEY, "survey sandwich"),
        (SITES, {}, "sandwich with enlarged residuals"),
    ],
)
def test_a_gps_summary_names_its_covariance(terms, options, kind):
    assert f"robust ({kind})" in " ".join(str(gps(terms, table(), cov_type="robust", **options).summary()).split())


def test_sparse_columns_that_are_few_above_a_heap_get_the_jackknife(both):
    data = table().assign(heaped=table().heaped.mask(table().site < "s00010", 0))
    agree(
        *both(lambda: (fit := gps("x + site", data[data.site != "s00000"], "heaped", cov_type="robust"), fit.bse[-2:]))
    )


def test_the_choice_and_the_test_of_a_variance(both):
    data = table(flags=True)
    data = data.assign(dose=data.dose * (1 + data.f1) * (1 + 0.5 * data.f2))

    def analysis():
        yield (fit := gps(FLAGS, data, variance="auto"))
        assert "f1" in fit.theta
        yield from (fit.theta, fit.gps, np.array(tuple(fit.test_variance())))

    agree(*both(analysis))


def test_a_flag_that_fills_a_subgroup_is_rare_there_on_either_storage():
    flags = np.zeros((1000, 2))
    flags[:95, 0] = flags[::20, 1] = 1
    subgroup = PartlySparse.of(flags)[:100]
    assert_array_equal(departures(subgroup), [5, 5])
    assert_array_equal(all_sparse(subgroup).sparse.toarray(), flags[:100] - [1, 0])


@pytest.mark.slow
@pytest.mark.parametrize("terms", [SITES, f"{FLAGS} + f1:x + f2:x", "x * site", "x + region + site + f1 * x"])
@pytest.mark.parametrize("skewed", [False, True])
def test_a_doses_rebalancing(both, terms, skewed):
    data = table(flags=True, skewed=skewed).assign(x=lambda rows: rows.x + 50)
    agree(*both(lambda: (fit := gps(terms, data), fit.weight().weights)))


@pytest.mark.parametrize("terms", [f"{FLAGS} + f1:x + f2:x", "x * site", "site + site:x"])
def test_a_doses_rebalancing_ignores_the_origin_of_a_rare_slope(terms):
    data = table(flags=True)
    near, far = (gps(terms, rows).weight().weights for rows in (data, data.assign(x=data.x + 50)))
    assert_allclose(far, near, rtol=1e-6)


@pytest.mark.parametrize("options", [{}, {"cluster": "psu"}])
def test_three_arms(both, options):
    def analysis():
        yield (fit := gv.MultinomialModel.from_formula(f"arm ~ {SITES}", table(3000), **options).fit())
        design = fit.weight(rebalance=True)
        yield from (fit.params, fit.bse, fit.predict(new_rows(table())), design.balance().table)
        yield design.effect(f"y ~ {SITES}")

    agree(*both(analysis))


@pytest.mark.parametrize("fitted", [scores, gps])
def test_table_one(both, fitted):
    def analysis():
        yield (fit := fitted("x + f1 + site", with_gaps(), missing="indicator"))
        yield fit.weight(rebalance=False).table_one().summary_frame()

    (found,), (expected,) = both(analysis)
    pd.testing.assert_frame_equal(found, expected)


def test_the_bootstrap(both):
    def estimate(rows):
        return scores(SITES, rows).weight(estimand="ATO").effect("y ~ 1").estimate

    def analysis():
        yield scores(SITES, table())
        yield gv.bootstrap(estimate, table(), reps=3)

    agree(*both(analysis))


def test_pickles():
    data = table()
    fit, dose = scores(SITES, data), gps(SITES, data, dose="heaped")
    made = fit, dose, fit.weight().effect("y")
    each = [
        (fit.bse, fit.predict(new_rows(data)), dose.density(1.0, new_rows(data)), dose.weight().weights, effect)
        for fit, dose, effect in (made, pickle.loads(pickle.dumps(made)))
    ]
    agree(*each, tolerance=1e-12)


# Against statsmodels


def test_a_logit_and_its_predictions():
    data = table()
    fit, stock = scores(SITES, data), sm.GLM.from_formula(f"a ~ {SITES}", data, family=sm.families.Binomial()).fit()
    agree(*((own.params, own.bse, own.get_prediction(data.head(5)), [own.llf]) for own in (fit, stock)), tolerance=1e-5)


def test_a_doses_robust_errors_are_hc3():
    fit, stock = gps(SITES, table(), variance="~ 1", cov_type="robust"), sm.OLS.from_formula(f"dose ~ {SITES}", table())
    stock = stock.fit(cov_type="HC3")
    agree((fit.params[:-1], fit.bse[:-1]), (stock.params, stock.bse))


@pytest.mark.parametrize("constant", [False, True])
def test_dummies_through_the_constructor(constant):
    data = table()
    exog = pd.get_dummies(data[["x", "site"]], dtype=float)
    exog = (sm.add_constant(exog) if constant else exog).to_numpy()
    agree([gv.PropensityModel(data.a, exog).fit().scores], [scores(SITES, data).scores])
    agree([gv.GPSModel(data.dose, exog, variance="~ 1").fit().gps], [gps(SITES, data, variance="~ 1").gps])


@pytest.mark.parametrize(
    "form",
    [
        lambda exog: exog,
        pd.DataFrame.convert_dtypes,
        lambda exog: exog.to_numpy(object),
        lambda exog: sparse.csr_matrix(exog.to_numpy(float)),
    ],
)
def test_booleans_and_scipys_matrices_bring_no_constant(form):
    data = table(500, 6)
    exog = pd.get_dummies(data[["x", "site"]], drop_first=True)
    agree([gv.PropensityModel(data.a, form(exog)).fit().params], [sm.Logit(data.a, 1.0 * exog).fit(disp=0).params])


# What the defaults must not depend on


def defaults(terms, data):
    design, dose = scores(terms, data).weight(estimand="ATO"), gv.GPSModel.from_formula(f"dose ~ {terms}", data).fit()
    return design.effect("y"), design.effect("sick"), dose.weight().dose_response("y", doses=[-0.5, 0.5])


@cache
def usual(terms):
    return defaults(terms, table(skewed=True) if terms == SITES else table(flags=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("terms", "change"),
    [
        (SITES, lambda data: data.sample(frac=1, random_state=0)),
        (SITES, lambda data: data.assign(site=data.site.str[::-1], x=1000 * data.x + 5)),
        ("C(site, Treatment('s00104')) + x", lambda data: data),
        ("C(site, Sum) + x", lambda data: data),
        ("0 + x + site", lambda data: data),
    ],
    ids=["row order", "names and units", "reference", "sum to zero", "no constant"],
)
def test_the_defaults_ignore_how_a_factor_is_written(terms, change):
    agree(defaults(terms, change(table(skewed=True))), usual(SITES))


def test_the_defaults_ignore_how_flags_are_coded_and_ordered():
    codings = [
        lambda flag: flag + 1,
        lambda flag: 1 - flag,
        lambda flag: flag > 0,
        lambda flag: flag.map({0: "N", 1: "Y"}),
        lambda flag: flag.astype(pd.SparseDtype(int, 0)),
        lambda flag: flag * 1e-4,
    ]
    data = table(flags=True)
    data = data.assign(**{name: codings[j % len(codings)](data[name]) for j, name in enumerate(NAMES)})
    agree(defaults(" + ".join([*NAMES[::-1], "x"]), data), usual(FLAGS))


# Small sites


@pytest.mark.parametrize("levels", [60, 105], ids=["dense", "sparse"])
def test_sites_in_one_arm_have_no_counterpart_even_as_the_reference(levels):
    data = table(800, levels, skewed=True)
    data = data.assign(a=data.a.mask(data.site == "s00000", 1))
    alone = (data.groupby("site").a.transform("nunique") == 1).to_numpy()
    fit = scores(SITES, data)
    assert fit.converged
    assert_array_equal(fit._fit.isolated, alone)
    agree([fit.scores[~alone]], [scores(SITES, data[~alone]).scores])
    with pytest.raises(gv.InputError, match=f"no one in the other arm like {alone.sum()} rows"):
        fit.weight()

    design = fit.weight(estimand="ATO")
    assert_array_equal(design.weights == 0, alone)
    assert design.balance().table["before"].abs().max() < 2  # and not millions, from dividing by their spread
    assert "truncated" not in design.effect("y ~ 1").methods()


def test_a_reference_level_of_one_row_spoils_every_levels_error(both):
    def analysis():
        data = table()[(table().site != "s00000") | (table().index == 0)]
        yield (fit := gps(SITES, data, cov_type="robust"))
        yield [note for note in fit.summary().notes if "too small for 105 coefficients" in note]

    found, expected = both(analysis)
    assert found == expected != [[]]


def test_three_arms_converge_where_sites_lack_one():
    for seed in range(8):
        fit = gv.MultinomialModel.from_formula(f"arm ~ {SITES}", table(400, 40, skewed=True, seed=seed)).fit()
        assert fit.converged
        assert fit.mle_retvals["iterations"] <= 32


def test_rebalancing_many_small_sites_takes_few_steps(monkeypatch):
    found, tilt = [], entropy_balancing.tilt
    monkeypatch.setattr(entropy_balancing, "tilt", lambda *args: found.append(tilt(*args)) or found[-1])
    gps(SITES, table(10_000, 1500, skewed=True)).weight()
    assert found[0][1].converged
    assert found[0][1].iterations <= 10


# Reports


def test_the_methods_name_the_random_effects():
    words = usual(SITES)[0].methods()
    assert "(site) entered as normal random effects" in words
    assert "Mundlak Y (1978)" in words
    assert "f18 and 81 others" in usual(FLAGS)[0].methods()
    written = scores(SITES, table()).weight().effect(f"y ~ {SITES}").methods()
    assert "random effects" not in written
    assert "ridge" not in written


def test_a_long_balance_report_shows_the_worst():
    balance = gv.balance(f"a ~ {SITES}", table(3000, 600), threshold=0.01)
    after, text = balance.table["after"].abs().sort_values(ascending=False), str(balance.summary())
    assert "the 50 least balanced of 601 rows" in text
    assert all(name in text for name in after.index[after > after.iloc[49]])
    (ax,) = balance.plot().axes
    assert len(ax.get_yticks()) == 120
    assert f"of which {(after > 0.01).sum() - 120} are not within 0.01" in " ".join(ax.get_xlabel().split())


def test_no_usual_call_fills_the_matrix_in(monkeypatch):
    data = table(6000, 1000)
    monkeypatch.setattr(limits, "MAX_CELLS", 10**6)
    fit = scores(SITES, data)
    assert len(fit.get_prediction(data.head(3)).summary_frame()) == 3
    assert gv.MultinomialModel.from_formula(f"arm ~ {SITES}", data).fit().bse.shape == (1001, 2)
    design = fit.weight(estimand="ATO")
    tracemalloc.start()
    design.table_one()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6000 * 1000


# Limits


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (
            lambda data: scores("site * again", data.assign(again=data.site)),
            "at most 50,000 columns, but this one makes about 2",
        ),
        (lambda data: scores("site + again", data.assign(again=data.site)), "at most 5,000 columns besides"),
        (lambda data: scores("C(site, Sum)", data), "at most 5,000 columns besides"),
        (lambda data: gps("x", data, variance="~ site"), "at most 2,000 columns that are not levels"),
    ],
)
def test_too_many_columns_are_refused_before_they_are_made(call, words):
    data = table(8000, 5100)
    tracemalloc.start()
    try:
        with pytest.raises(gv.InputError, match=words):
            call(data)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def test_too_many_cells_or_coefficients_are_refused(monkeypatch):
    fit = scores(SITES, table())
    monkeypatch.setattr(limits, "MAX_CELLS", 50_000)
    monkeypatch.setattr(limits, "MAX_COVARIANCE", 100)
    for call in (lambda: fit.model.exog, lambda: fit.get_prediction(table()), lambda: scores("bs(x, df=30)", table())):
        with pytest.raises(gv.InputError, match="million cells"):
            call()
    for call in (fit.cov_params, fit.wald_test_terms, lambda: gps(SITES, table()).bse):
        with pytest.raises(gv.InputError, match="at most 100 coefficients"):
            call()
    assert np.isfinite(fit.bse).all()


@pytest.mark.parametrize("terms", [SITES, FLAGS], ids=["sites", "flags"])
def test_a_subgroup_in_which_a_rare_column_is_the_rule(both, terms):
    """A column is stored as its departures from the whole sample's commonest value, which a subgroup's need not be."""
    data = table(4000, flags=True)
    inside = data.index < 300
    usual = inside & (data.index % 20 > 0)
    data = data.assign(part=inside, site=data.site.mask(usual & (data.index % 3 > 0), "s00000"))
    data = data.assign(f0=np.where(inside, usual, data.f0 * (data.index % 9 == 0)))

    def analysis():
        yield (fit := scores(terms, data))
        yield fit.weight().effect("y", by="part")
        yield gps(terms, data).weight(rebalance=False).dose_response("y", doses=[0.8, 1.2], by="part")

    found, expected = both(analysis)
    agree(*([result.summary_frame()[["estimate", "std_err"]] for result in each] for each in (found, expected)))
