"""Marginal structural models, against R, statsmodels and known truths."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import stats
from scipy.special import expit

import gpsvar as gv

REFERENCE = Path(__file__).parent.parent / "reference"
TREATMENT, COX = "a ~ lag(a) + w1 + l1 + l2", "Surv(period, event) ~ a + w1"
LONG = {"id": "id", "period": "period"}


def design_of(data, formula=TREATMENT, model=gv.PropensityModel, **options):
    return model.from_formula(formula, data, **LONG, **options).fit().weight()


@pytest.fixture(scope="module")
def cohort():
    data = pd.read_csv(REFERENCE / "periods.csv")
    return data.assign(first=data.period == 0, last=data.groupby("id").a.shift(fill_value=0))


def measured(rng, n=400, kind="binary", strength=0.6):
    """The treatment lowers a confounder. Each unit of it adds 0.5 to the mean of y in the last period."""
    w, periods = rng.normal(size=n), []
    a = y = np.zeros(n)
    for period in range(3):
        shock = rng.normal(size=n)
        x = shock + 0.3 * w - 0.4 * a
        if kind == "dose":
            a = 0.4 * a + strength * x + np.exp(0.1 * x) * rng.normal(size=n)
        elif kind == "arms":
            a = 1.0 * (np.outer(strength * x + 0.3 * a, [0, 0.5, 1]) + rng.gumbel(size=(n, 3))).argmax(axis=1)
        else:
            a = 1.0 * (rng.random(n) < expit(-0.4 + a + strength * x))
        y = y + 0.5 * a + shock
        seen = y + w + rng.normal(size=n) if period == 2 else np.nan
        periods.append(pd.DataFrame({"id": range(n), "period": period, "w": w, "x": x, "a": a, "y": seen}))
    data = pd.concat(periods).sort_values(["id", "period"], ignore_index=True)
    people = data.groupby("id").a
    return data.assign(first=data.period == 0, last=people.shift(fill_value=0), total=people.cumsum())


def chance(formula, data, rows=None):
    """Each row's fitted chance of its own response, and 1 outside the rows."""
    fit = smf.logit(formula, data if rows is None else data[rows]).fit(disp=0, tol=1e-12)
    own = pd.Series(np.where(fit.model.endog == 1, fit.predict(), 1 - fit.predict()), fit.model.data.row_labels)
    return own.reindex(data.index, fill_value=1)


def test_cox_model_equals_r(cohort):
    expected = json.loads((REFERENCE / "periods.json").read_text())["msm"]
    result = design_of(cohort).msm(COX, censoring="1", small_sample=False)
    np.testing.assert_allclose(result.params, expected["params"], atol=1e-7)
    np.testing.assert_allclose(result.bse, expected["bse_weights_fixed"], atol=1e-7)


def test_losses_are_stabilized_on_the_treatment_alone(cohort):
    data = cohort.assign(lost=1 * cohort.event.isna())
    ratio = chance("a ~ last + C(period)", data) / chance("a ~ last + first + w1 + l1 + l2", data)
    ratio *= chance("lost ~ a", data) / chance("lost ~ a + l1 + l2", data)
    data = data.assign(sw=ratio.groupby(data.id).cumprod()).dropna()
    # Breslow's partial likelihood is a Poisson one with a level for each period.
    expected = smf.glm("event ~ a + C(period)", data, family=sm.families.Poisson(), var_weights=data.sw).fit(tol=1e-12)

    result = design_of(cohort).msm("Surv(period, event) ~ a + C(period)", censoring="l1 + l2")
    assert result.params.to_dict() == pytest.approx({"a": expected.params["a"]}, abs=1e-6)
    assert any("baseline hazard" in note for note in result.summary().notes)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_glm_equals_statsmodels_with_clusters_and_sampling_weights(family):
    data = measured(np.random.default_rng(0))
    data = data.assign(site=data.id % 30, s=1 + data.id % 3)
    data["y"] = {"gaussian": data.y, "binomial": data.y.clip(0, 1).round(), "poisson": data.y.abs().round()}[family]

    def own(formula):
        p = smf.glm(formula, data, family=sm.families.Binomial(), var_weights=data.s).fit(tol=1e-12).fittedvalues
        return p.where(data.a == 1, 1 - p)

    data["sw"] = data.s * (own("a ~ last + first + w") / own("a ~ last + first + x + w")).groupby(data.id).cumprod()
    last = data.dropna()
    model = smf.glm("y ~ total + w", last, family=getattr(sm.families, family.title())(), var_weights=last.sw)
    fit = model.fit(tol=1e-12)
    totals = pd.DataFrame(model.score_obs(fit.params, scale=1)).groupby(last.site.to_numpy()).sum().to_numpy()
    influence = totals @ np.linalg.inv(model.hessian(fit.params, scale=1))

    design = design_of(data, "a ~ lag(a) + x + w", cluster="site", sampling_weights="s")
    result = design.msm("y ~ cumsum(a) + w", family=family, small_sample=False)
    np.testing.assert_allclose(result.params, fit.params, atol=1e-7)
    np.testing.assert_allclose(result.cov_params(), influence.T @ influence * 30 / 29, atol=1e-8)
    np.testing.assert_allclose(result.conf_int()[1], result.params + stats.t.ppf(0.975, 29) * result.bse)


def test_a_gap_in_a_measurement_weighs_on_its_own_row_and_a_loss_on_all_later_ones():
    rng = np.random.default_rng(5)
    data = measured(rng)
    data["y"] = (data.total + rng.normal(size=len(data))).mask(rng.random(len(data)) < expit(data.x - 2))
    data["leaves"] = 1 * ((rng.random(len(data)) < expit(data.x - 2)) & (data.period < 2))
    data = data[data.groupby("id").leaves.cumsum() == data.leaves].assign(gap=lambda d: 1 * d.y.isna())

    stays = chance("leaves ~ a", data, data.period < 2) / chance("leaves ~ a + x", data, data.period < 2)
    ratio = chance("a ~ last + first", data) / chance("a ~ last + first + x", data)
    ratio *= stays.groupby(data.id).shift(fill_value=1)
    sw = ratio.groupby(data.id).cumprod() * chance("gap ~ a", data) / chance("gap ~ a + x", data)
    seen = data.assign(sw=sw).dropna()

    result = design_of(data, "a ~ lag(a) + x").msm("y ~ cumsum(a)", censoring="x")
    np.testing.assert_allclose(result.params, smf.wls("y ~ total", seen, weights=seen.sw).fit().params, atol=1e-6)


def test_a_treatment_that_the_past_decides_has_a_ratio_of_one():
    data = measured(np.random.default_rng(1))
    data["a"] = data.groupby("id").a.cummax()
    data = data.assign(last=data.groupby("id").a.shift(fill_value=0), total=data.groupby("id").a.cumsum())
    free = data["last"] == 0
    ratio = chance("a ~ first", data, free) / chance("a ~ first + x", data, free)
    last = data.assign(sw=ratio.groupby(data.id).cumprod()).dropna()
    expected = smf.wls("y ~ total", last, weights=last.sw).fit().params
    np.testing.assert_allclose(design_of(data, "a ~ lag(a) + x").msm("y ~ cumsum(a)").params, expected, atol=1e-7)


@pytest.mark.parametrize(
    ("kind", "model", "formula"),
    [("dose", gv.GPSModel, "a ~ lag(a) + x"), ("arms", gv.MultinomialModel, "a ~ lag(a) + x")],
)
def test_known_slope_is_found(kind, model, formula):
    data = measured(np.random.default_rng(2), 20_000, kind, strength=0.3)
    result = design_of(data, formula, model).msm("y ~ cumsum(a) + w")
    error = result.bse["cumsum(a)"]
    assert abs(result.params["cumsum(a)"] - 0.5) < 3 * error
    assert smf.ols("y ~ total + w", data).fit().params["total"] - 0.5 > 8 * error


def test_row_order_does_not_matter_and_the_result_pickles(cohort):
    result = design_of(cohort).msm(COX, censoring="l1")
    shuffled = design_of(cohort.sample(frac=1, random_state=0)).msm(COX, censoring="l1")
    pd.testing.assert_frame_equal(result.summary_frame(), pickle.loads(pickle.dumps(shuffled)).summary_frame())


def test_subgroups_are_an_interaction(cohort):
    design = design_of(cohort)
    apart = design.msm("event ~ a", censoring="1", by="w2")
    ratio = chance("a ~ last + first", cohort) / chance("a ~ last + first + w1 + l1 + l2", cohort)
    data = cohort.assign(sw=ratio.groupby(cohort.id).cumprod()).dropna()
    expected = smf.glm("event ~ a * w2", data, family=sm.families.Binomial(), var_weights=data.sw).fit().params
    assert apart.params[1, "a"] - apart.params[0, "a"] == pytest.approx(expected["a:w2"], abs=1e-6)
    assert [tick.get_text() for tick in apart.plot().axes[0].get_yticklabels()] == ["a, w2 = 0", "a, w2 = 1"]


def test_pooling_follows_rubin(cohort):
    rng = np.random.default_rng(0)
    designs = [design_of(cohort.assign(l1=cohort.l1 + rng.normal(0, 0.5, len(cohort)))) for _ in range(3)]
    members = [design.msm(COX, censoring="1") for design in designs]
    pool = gv.pool(members)
    values, errors = np.array([[each.params["a"], each.bse["a"]] for each in members]).T
    assert pool.params["a"] == pytest.approx(values.mean())
    assert pool.bse["a"] ** 2 == pytest.approx(np.mean(errors**2) + 4 / 3 * values.var(ddof=1))
    assert "Rubin's rules" in pool.methods()
    assert "3 imputed" in str(pool.summary())
    with pytest.raises(gv.InputError, match="same terms"):
        gv.pool([members[0], designs[1].msm("Surv(period, event) ~ a", censoring="1")])


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("Surv(period, event) ~ a + l1", "varies over time, but has 'l1'"),
        ("Surv(period, event) ~ a:lag(l2)", "varies over time"),
        ("Surv(period, event) ~ w1", "needs a term in the treatment"),
        ("Surv(period, event)", "needs terms in the treatment"),
    ],
)
def test_refusals(cohort, formula, message):
    with pytest.raises(gv.InputError, match=message):
        design_of(cohort).msm(formula)


@pytest.mark.parametrize("left", ["Surv(period, event)", "event"])
def test_an_infinite_coefficient_is_never_reported(cohort, left):
    with pytest.raises(gv.InputError, match="no finite estimate for 'a'"):
        design_of(cohort.assign(event=cohort.event * (1 - cohort.a))).msm(f"{left} ~ a", censoring="1")
    result = design_of(cohort.assign(event=cohort.event * (1 - cohort.w2))).msm(f"{left} ~ a + w2", censoring="1")
    assert result.summary_frame().loc["w2"].isna().all()
    assert result.summary_frame().loc["a"].notna().all()


def test_notes_on_the_question(cohort):
    def says(result, words):
        return any(words in note for note in result.summary().notes)

    design = design_of(cohort)
    assert says(design.msm(COX, censoring="1"), "only the current a")
    assert not says(design.msm("Surv(period, event) ~ cumsum(a) + baseline(l1)", censoring="1"), "only the current")
    data = measured(np.random.default_rng(0))
    copied = data.assign(y=data.groupby("id").y.transform("last"))
    assert says(design_of(copied, "a ~ lag(a) + x").msm("y ~ cumsum(a)"), "same in all of a person's rows")


def test_wild_weights_get_the_gravest_note():
    def notes(strength):
        data = measured(np.random.default_rng(3), 2000, "dose", strength)
        return design_of(data, "a ~ lag(a) + x", gv.GPSModel).msm("y ~ cumsum(a)").summary().notes

    assert "weights are wild" in notes(1.5)[0]
    assert not any("wild" in note for note in notes(0.2))


def test_cap_is_a_quantile_of_the_weights(cohort):
    ratio = chance("a ~ last + first", cohort) / chance("a ~ last + first + w1 + l1 + l2", cohort)
    limit = ratio.groupby(cohort.id).cumprod()[cohort.event.notna()].quantile(0.9)
    result = design_of(cohort).msm("Surv(period, event) ~ a", censoring="1", cap=0.9)
    assert f"largest {limit:.4g}," in str(result.summary())


@pytest.mark.slow
def test_coverage():
    rng = np.random.default_rng(4)
    limits = [design_of(measured(rng), "a ~ lag(a) + x").msm("y ~ cumsum(a) + w").conf_int() for _ in range(200)]
    # Three standard errors below 95%.
    assert np.mean([each.loc["cumsum(a)", 0] < 0.5 < each.loc["cumsum(a)", 1] for each in limits]) > 0.9
