"""What confounds is never shrunk. The treatment does nothing in these designs, but where a test says so."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, Ridge

import gpsvar as gv
from tests.estimators.cohorts import even, rms, said, trial


def sites(count, size, seed=0):
    """A site's level drives both treatments and the outcome."""
    rng = np.random.default_rng(seed)
    site = np.repeat(np.arange(count), size)
    level, own = rng.normal(size=(2, count))[:, site]
    noise, spread = rng.normal(size=(2, len(site)))
    columns = {"a": 1 * (rng.random(len(site)) < expit(level)), "dose": 10 + 2 * level + 0.8 * spread}
    return pd.DataFrame({"site": site, "score": expit(level), **columns, "y": level + own / 2 + noise}), rng


@pytest.mark.parametrize("count", [15, 50, 99, 100])
def test_a_panels_curve_is_that_of_fixed_effects_at_any_number_of_sites(count):
    data, _ = sites(count, 8)
    within = data[["dose", "y"]] - data.groupby("site")[["dose", "y"]].transform("mean")
    slope = within.dose @ within.y / (within.dose @ within.dose)
    curve = gv.GPSModel.from_formula("dose ~ C(site)", data, cluster="site").fit().weight().dose_response("y")
    found = curve.contrast(11, 9)
    assert found["estimate"] == pytest.approx(2 * slope, abs=found["std_err"])  # unadjusted, the slope is 0.43


@pytest.mark.filterwarnings("ignore::gpsvar.GpsvarWarning")
@pytest.mark.parametrize("feature", ["subgroups", "gaps", "true scores"])
def test_small_sites_leave_no_bias(feature):
    data, rng = sites(1500, 8)
    data["group"] = rng.integers(2, size=len(data))
    data["y"] = data.y.where((rng.random(len(data)) < 0.7) | (feature != "gaps"))
    formula = "a ~ C(site)"
    fit = gv.from_scores(formula, data, "score") if feature == "true scores" else None
    design = (fit or gv.PropensityModel.from_formula(formula, data).fit()).weight(estimand="ATO")
    table = design.effect("y", by="group" if feature == "subgroups" else None).summary_frame()
    found = table[table.index.get_level_values(-1) == "difference"]
    assert (found.estimate.abs() < 2.5 * found.std_err).all()
    assert found.std_err.max() < 0.05  # unadjusted, the difference is 0.8


def test_a_learner_that_shrinks_the_sites_leaves_no_bias():
    data, _ = sites(48, 50)
    design = gv.from_scores("a ~ C(site)", data, np.full(len(data), 0.5)).weight()
    effect = design.effect("y", learner=Ridge(alpha=100), folds=2)
    assert abs(effect.estimate) < 2.5 * effect.std_err < 0.2


def test_a_bend_that_is_weak_in_the_outcome_and_strong_in_the_treatment():
    errors = []
    for seed in range(20):
        data, rng = trial(400, 3, seed)
        product = data.x0 * data.x1
        data = data.assign(a=rng.random(400) < expit(4 * product), y=0.15 * product + data.noise)
        design = gv.PropensityModel.from_formula("a ~ x0 + x1 + x2", data).fit().weight()
        errors.append([design.effect(y).estimate - design.effect("y ~ x0 * x1").estimate for y in ("y", "y ~ 1")])
    default, plain = np.mean(errors, axis=0)
    assert abs(default) < abs(plain) / 2


def test_a_heap_has_its_chance_among_the_lines():
    data, rng = trial(1000, 2)
    data["dose"] = np.exp(data.x0 / 2 + rng.normal(size=1000) / 2) * (rng.random(1000) < expit(data.x1))
    fit = gv.GPSModel.from_formula("dose ~ x0 + x1", data).fit()
    expected = fit.weight().dose_response("noise").outcome_model.expected_treatment
    assert rms(expected["fitted(dose = 0)"] - expit(-data.x1)) < 0.04


@pytest.mark.filterwarnings("ignore::gpsvar.GpsvarWarning")
@pytest.mark.parametrize("scores", ["fitted", "cross-fitted"])
def test_a_learner_among_small_sites_agrees_with_fixed_effects(scores):
    data, _ = sites(300, 5)
    within = data[["a", "y"]] - data.groupby("site")[["a", "y"]].transform("mean")
    if scores == "fitted":
        fit = gv.PropensityModel.from_formula("a ~ C(site)", data).fit()
    else:
        fit = gv.cross_fit("a ~ C(site)", data, LogisticRegression(), folds=3)
    effect = fit.weight(estimand="ATO").effect("y", learner=Ridge(), folds=3)
    assert effect.estimate == pytest.approx(within.a @ within.y / (within.a @ within.a), abs=0.6 * effect.std_err)


def eligible(chance, seed=0):
    """Those of middle age are treated, with some chance. The formula has a line in age, and sees no sign of that."""
    data, rng = trial(1500, 2, seed)
    data["age"] = rng.integers(25, 75, 1500)
    data["a"] = data.age.between(40, 59) & (rng.random(1500) < chance)
    return gv.PropensityModel.from_formula("a ~ age + x0 + x1", data).fit()


def test_a_treatment_that_a_rule_decides_is_refused_unless_terms_are_written():
    design = eligible(1).weight()
    with pytest.raises(gv.InputError, match="all but decide a"):
        design.effect("noise")
    assert abs(design.effect("noise ~ age").estimate) < 0.15


def test_a_rule_of_eligibility_is_poor_overlap_but_for_the_treated():
    fit = eligible(0.6)
    effect = fit.weight().effect("noise")
    assert "Poor overlap" in said(effect)
    assert abs(effect.estimate) < 2.5 * effect.std_err
    assert "Poor overlap" not in said(fit.weight(estimand="ATT").effect("noise"))


def test_swapping_arms_of_one_size_flips_the_effect():
    data, rng = trial(600, 3)
    lean = data.x0 * data.x1 + data.x2 + rng.logistic(size=600)
    data = data.assign(a=lean > lean.median(), y=data.x0 + data.noise)
    first, second = (even(each).effect("y").estimate for each in (data, data.assign(a=~data.a)))
    assert first == pytest.approx(-second, rel=1e-5)


def test_a_summary_names_the_arm_of_each_search_beside_a_learner():
    data, _ = trial(300, 2)
    words = said(even(data).effect("noise", learner=Ridge(), folds=2))
    assert "in the control arm" in words and "products with it" not in words


@pytest.mark.parametrize(("count", "strength"), [(30, 0), (60, 0), (400, 4)])
def test_treated_sites_are_searched_but_not_learned_by_heart(count, strength):
    units, rng = trial(count, 4)
    units["chance"] = expit(strength * units.x0 * units.x1)
    units["a"] = rng.random(count) < units.chance
    data = units.loc[units.index.repeat(20)].reset_index(names="site")
    found = even(data, cluster="site").effect("noise").outcome_model.expected_treatment["searched(a)"]
    assert rms(found - data.chance) < 0.15  # the treatment itself is 0.35 to 0.5 away


@pytest.mark.parametrize(
    ("count", "by", "sources"),
    [
        (30, None, "from its own model, were"),
        (90, None, "from its own model and from the same search, were"),
        (90, "part", "from its own model and, in 1 of the subgroups, from the same search, were"),
    ],
)
@pytest.mark.parametrize(("outcome", "options"), [("noise", {}), ("Surv(time, event)", {"horizon": 1})])
def test_the_methods_claim_no_search_for_the_treatment_among_few_treated_sites(count, by, sources, outcome, options):
    units, rng = trial(count, 2)
    data = units.assign(part=units.index < 30).loc[units.index.repeat(5)].reset_index(names="site")
    data = data.assign(noise=rng.normal(size=len(data)), time=rng.exponential(size=len(data)), event=1)
    assert sources in " ".join(str(even(data, cluster="site").effect(outcome, by=by, **options).methods()).split())


def test_a_search_among_a_dozen_treated_sites_would_only_add_noise(monkeypatch):
    def mean_error():
        errors = []
        for rng in map(np.random.default_rng, range(8)):
            site = np.repeat(np.arange(12), 40)
            z = rng.normal(size=(12, 3))[site]
            data = pd.DataFrame({"site": site, "a": site % 2, "z0": z[:, 0], "z1": z[:, 1], "x": rng.normal(size=480)})
            data["y"] = data.x + data.z0 + 0.5 * rng.normal(size=12)[site] + rng.normal(size=480)
            design = gv.PropensityModel.from_formula("a ~ x + z0 + z1", data, cluster="site").fit().weight()
            errors.append(design.effect("y").std_err)
        return np.mean(errors)

    without_search = mean_error()
    monkeypatch.setattr("gpsvar.outcome.expected_treatment.FEWEST_CLUSTERS", 0)
    assert without_search < 0.95 * mean_error()
