"""Each rule of the default outcome model, in a case that goes wrong without it."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.tree import DecisionTreeClassifier

import gpsvar as gv
from tests.estimators.cohorts import added, even, predicted, rms, said, trial

STAGES = "gpsvar.outcome.mars.search.STAGES"


def misfit(effect, truth):
    return rms(effect.outcome_model.fittedvalues - truth)


def test_no_chance_counts_as_less_than_grubers_bound():
    data, rng = trial(1000, 2)
    data["y"] = data.a + data.x0 + data.noise
    scores = np.where(data.index < 100, rng.uniform(0.001, 0.05, 1000), 0.5)
    effect = gv.from_scores("a ~ x0 + x1", data, scores).weight().effect("y")
    model, weights = effect.outcome_model, 1 / np.where(data.a, scores, 1 - scores).clip(5 / (1000**0.5 * np.log(1000)))
    gains = predicted(model, data.assign(a=1)) - predicted(model, data.assign(a=0))
    treated, control = (np.average(data.y - model.fittedvalues, weights=weights * (data.a == arm)) for arm in (1, 0))
    assert effect.estimate == pytest.approx(gains.mean() + treated - control, rel=1e-3)


def test_ridges_keep_idle_covariates_from_fitting_noise():
    # Least squares on either set of 30 columns would be off by √(32/200) = 0.4.
    data, _ = trial(200, 30)
    assert misfit(even(data).effect("noise"), 0) < 0.28


def test_ridges_shrink_harder_where_rows_are_few():
    errors = [misfit(even(trial(60, 40, seed)[0]).effect("noise"), 0) for seed in range(8)]
    assert rms(errors) < 0.39


def weakly_confounded(seeds, strength):
    """Twenty covariates, whose sum all but decides the arm and barely shows in the outcome. There is no effect."""
    for seed in range(seeds):
        data, rng = trial(300, 20, seed)
        x = data.filter(regex="^x")
        data["a"] = 1 * (x.sum(axis=1) / 20**0.5 + 0.3 * rng.normal(size=300) > 0)
        yield even(data.assign(y=strength * x.sum(axis=1) / 20**0.5 + data.noise)).effect("y")


def test_a_ridge_never_shrinks_a_weak_confounder_away():
    assert np.mean([effect.estimate for effect in weakly_confounded(20, 0.2)]) < 0.23  # the raw difference is 0.31


def test_the_errors_include_the_bias_that_the_ridges_expect():
    data, rng = trial(300, 20)
    design = even(data.assign(a=1 * (data.filter(regex="^x").sum(axis=1) + rng.normal(size=300) > 0)))
    # The outcomes are drawn from a ridge's own prior, so t statistics should have a spread of 1.
    x = data.filter(regex="^x")
    effects = [design.effect(x @ rng.normal(0, 0.07, 20) + rng.normal(size=300)) for _ in range(30)]
    assert rms([effect.std_err for effect in effects]) > 0.85 * rms([effect.estimate for effect in effects])


def test_nearly_as_many_covariates_as_rows_leave_an_interval_that_holds():
    tables = (trial(60, 50, seed)[0] for seed in range(5))
    effects = [even(d.assign(y=0.5 * d.filter(regex="^x").sum(axis=1) + d.noise)).effect("y") for d in tables]
    assert all(abs(effect.estimate) < 2.5 * effect.std_err for effect in effects)
    assert rms([effect.std_err for effect in effects]) < 0.95  # the raw difference's error


def test_uneven_noise_is_not_taken_for_terms():
    tables = (trial(500, 4, seed)[0] for seed in range(10))
    assert sum(added(even(data.assign(y=np.exp(data.x0) * data.noise)).effect("y")) for data in tables) <= 3


def test_noise_shared_by_a_cluster_is_not_taken_for_terms():
    sites, rng = trial(40, 3)
    data = sites.loc[sites.index.repeat(30)].reset_index(names="site")
    data = data.assign(a=data.index % 2, y=data.noise + rng.normal(size=1200))
    assert added(even(data).effect("y")) > 3
    assert added(even(data, cluster="site").effect("y")) == 0


def test_covariates_of_a_cluster_are_shrunk_by_the_number_of_clusters():
    sites, rng = trial(30, 10)
    data = sites.loc[sites.index.repeat(30)].reset_index(names="site")
    effect = even(data.assign(y=data.noise + rng.normal(size=900)), cluster="site").effect("y")
    assert misfit(effect, 0) < 0.52  # least squares on 22 columns would be off by √(22/30) = 0.86


def test_terms_that_are_found_help_to_find_weaker_ones_in_the_same_covariates():
    found = 0
    for seed in range(6):
        data, _ = trial(600, 30, seed)
        strong = data.eval("x0 * x1 + x2 * x3 + abs(x0) + abs(x1) + abs(x2) + abs(x3)")
        weak = 0.17 * data.eval("x0 * x2 + x0 * x3 + x1 * x2 + x1 * x3")
        found += added(even(data.assign(y=strong + weak + data.noise)).effect("y")) - 6
    assert found >= 24


def test_a_misplaced_knot_is_swapped_for_a_better_one():
    tables = (trial(600, 4, seed)[0] for seed in range(10))
    counts = [added(even(data.assign(y=3 * data.x0.clip(-0.5, 0.7) + 0.3 * data.noise)).effect("y")) for data in tables]
    assert np.mean(counts) < 4.8  # it is otherwise patched by further terms


def test_a_confounding_term_that_just_misses_the_bar_still_counts():
    biases, errors = [], []
    for seed in range(30):
        data, rng = trial(400, 3, seed)
        product = data.x0 * data.x1
        design = even(data.assign(a=rng.random(400) < expit(3 * product), y=0.2 * product + data.noise))
        effect = design.effect("y")
        biases.append(effect.estimate - design.effect("y ~ x0 * x1").estimate)
        errors.append(effect.std_err)
    assert np.mean(biases) < np.mean(errors)


def test_a_knot_leaves_ten_rows_on_each_side():
    data, _ = trial(500, 2)
    top = data.x0.rank(ascending=False)
    effect = even(data.assign(y=0.3 * data.noise + 2.0 * (top <= 5))).effect("y")
    assert misfit(effect, 2.0 * (top <= 5)) > 0.08  # a step at the fifth row would fit them exactly


def test_no_term_rests_on_a_few_rows():
    # The product of the flags has 14 rows, which are enough. Its product with the treatment has 7.
    data, _ = trial(600, 1)
    data = data.assign(x1=data.index < 28, x2=(data.index < 14) | (data.index > 300))
    assert added(even(data.assign(y=0.3 * data.noise + 3 * (data.x1 & data.x2) * (1 + data.a))).effect("y")) == 1


def test_a_search_adds_at_most_one_term_for_eight_rows():
    tables = (trial(100, 2, seed)[0] for seed in range(4))
    assert max(added(even(data).effect(data.eval("sin(2 * x0) + x0 * exp(x1)"))) for data in tables) == 100 // 8


def test_a_searched_term_that_separates_the_outcomes_stays_finite():
    data, rng = trial(400, 2)
    effect = even(data.assign(event=(data.x0 > 0) & (rng.random(400) < 0.8))).effect("event")
    assert added(effect)
    assert effect.outcome_model.fittedvalues.min() > 1e-4


def test_rows_with_a_wild_covariate_do_not_bend_the_others_fit():
    data, _ = trial(500, 2)
    truth, coded = 2 * data.x0, data.index < 8
    effect = even(data.assign(y=truth + 0.3 * data.noise, x0=data.x0.mask(coded, 999))).effect("y")
    assert rms((effect.outcome_model.fittedvalues - truth)[~coded]) < 0.1


def test_a_wild_covariate_is_not_carried_into_the_other_arm():
    data, _ = trial(500, 2)
    data["y"] = data.a * (1 + data.x0) + 0.3 * data.noise
    effect = even(data.assign(x0=data.x0.mask(data.index == 0, 999))).effect("y")
    assert effect.estimate == pytest.approx(1 + data.x0.mean(), abs=0.08)


def test_a_wild_outcome_moves_the_errors_and_not_the_estimate():
    data, _ = trial(500, 2)
    y = data.a + data.x0 + data.noise
    clean, wild = (even(data.assign(y=values)).effect("y") for values in (y, y.mask(data.index == 1, 9999)))
    assert wild.estimate == pytest.approx(clean.estimate, abs=0.02)
    assert wild.std_err == pytest.approx(9999 / 250, rel=0.05)  # what it adds to its arm's mean
    assert "y is 9999" in said(wild)


def test_the_copies_in_a_bootstrap_sample_are_no_evidence():
    data, _ = trial(300, 8)
    samples = (data.sample(frac=1, replace=True, random_state=seed, ignore_index=True) for seed in range(10))
    assert sum(added(even(rows).effect("noise")) for rows in samples) <= 3


def test_a_second_stage_finds_what_the_first_has_too_few_rows_for(monkeypatch):
    monkeypatch.setattr(STAGES, (200, 5000))
    data, _ = trial(5000, 3)
    effect = even(data.assign(y=0.12 * data.x0 * data.x1 + data.noise)).effect("y")
    assert added(effect) == 1


def test_a_subsample_keeps_the_rare_events(monkeypatch):
    monkeypatch.setattr(STAGES, (600, 600))
    data, rng = trial(30_000, 2)
    event = rng.random(30_000) < expit(-5 + 0.7 * data.x0 * data.x1)
    assert added(even(data.assign(event=event)).effect("event"))
    assert added(even(data.assign(event=~event)).effect("event"))


def in_sample_error(effect, data):
    """The error of the difference, were the residuals those of new rows."""
    squares = (data.y - effect.outcome_model.fittedvalues) ** 2
    return np.sqrt((squares.groupby(data.a).mean() / data.a.value_counts()).sum())


def test_residuals_are_enlarged_as_if_their_rows_had_been_left_out():
    data, rng = trial(60, 15)
    design, signal = even(data), data.filter(regex="^x").sum(axis=1)
    effects = [design.effect(signal + rng.normal(size=60)) for _ in range(60)]
    assert rms([effect.std_err for effect in effects]) > rms([effect.estimate for effect in effects])


def test_choosing_a_term_costs_more_than_its_coefficient():
    data, _ = trial(150, 4)
    data["y"] = 3 * data.eval("abs(x0) + abs(x1) + abs(x2) + x0 * x3 + x1 * x2") + data.noise
    effect = even(data).effect("y")
    leverage = (1 - effect.outcome_model.summary_frame().shrunk).sum() / 150
    assert added(effect) >= 5
    assert effect.std_err > in_sample_error(effect, data) / (1 - leverage) / (1 - 4 * added(effect) / 150)


def test_one_rows_extrapolated_count_does_not_outweigh_the_others():
    data, rng = trial(1000, 1)
    data.loc[1, "x0"] = 8  # treated, and not far enough out to be wild
    data["count"] = rng.poisson(np.exp(data.x0 * (1 - data.a)))
    control = even(data).effect("count", family="poisson").summary_frame().estimate["control"]
    assert control == pytest.approx(np.exp(0.5), abs=0.25)


def test_a_few_far_residuals_do_not_mask_the_search(monkeypatch):
    data, _ = trial(3000, 30, seed=1)
    truth = 2 * (data.x0 > 0) * data.x1
    data["y"] = truth + data.noise + np.where(data.index < 6, [150, 70, 35, 20, 12, 8] + [0] * 2994, 0)

    def error():
        return rms((even(data).effect("y").outcome_model.fittedvalues - truth)[6:])

    clipped = error()
    monkeypatch.setattr("gpsvar.outcome.mars.search.FAR", np.inf)
    assert clipped < 0.7 * error()


def test_covariates_may_scale_a_whole_curve():
    data, rng = trial(2000, 2)
    dose = rng.uniform(-3, 3, 2000) + data.x0
    data = data.assign(dose=dose, y=np.cos(dose) * (1 + data.x0 / 2) + 0.3 * data.noise)
    design, doses = gv.GPSModel.from_formula("dose ~ x0 + x1", data).fit().weight(), np.linspace(-3, 3, 7)
    curve = design.dose_response("y", doses=doses)
    assert "first estimate of the curve" in curve.methods()
    assert rms(curve.summary_frame()["estimate"] - np.cos(doses)) < 0.05
    assert "first estimate" not in design.dose_response("noise").methods()


def test_an_outcome_may_bend_along_a_sum_of_many_covariates():
    data, _ = trial(2000, 8)
    mean = 3 * np.exp(data.filter(regex="^x").sum(axis=1) / 5)
    effect = even(data.assign(y=mean + data.noise)).effect("y")
    assert "index" in "".join(effect.outcome_model.params.index)
    assert "linear predictor" in effect.methods()
    assert rms(effect.outcome_model.fittedvalues - mean) < 0.3  # lines alone leave 0.85
    assert "linear predictor" not in even(data.assign(y=np.log(mean) + data.noise)).effect("y").methods()


@pytest.mark.parametrize("seed", range(6))
def test_an_outcome_that_skewed_covariates_make_up_gets_no_terms(seed):
    data, rng = trial(400, 2, seed)
    first, second = rng.negative_binomial(0.4, 0.3, (2, 400))
    effect = even(data.assign(x2=first, x3=first + second, y=second, a=rng.integers(2, size=400))).effect("y")
    assert (added(effect), effect.estimate) == pytest.approx((0, 0), abs=1e-5)


def test_two_measures_of_one_covariate_give_no_vast_coefficients():
    """Terms that the others all but make up would leave errors of up to 5."""
    for rng in map(np.random.default_rng, range(8)):
        data = pd.DataFrame(rng.normal(size=(600, 2)), columns=["x0", "x1"])
        data["x2"] = data.x0 + 1e-3 * rng.normal(size=600)
        data["a"] = 1 * (rng.random(600) < expit(2 * data.x0))
        data["y"] = np.exp(data.x0) + data.x0 * data.x1 + data.x1.abs() + 0.1 * rng.normal(size=600)
        effect = gv.PropensityModel.from_formula("a ~ x0 + x1 + x2", data).fit().weight().effect("y")
        assert abs(effect.estimate) < 0.1 and effect.std_err < 0.15


def test_a_learner_may_predict_risks_of_zero_and_one():
    data, rng = trial(600, 2)
    data["y"] = 1 * (rng.random(600) < expit(data.x0 - 2))
    effect = even(data).effect("y", learner=DecisionTreeClassifier(random_state=0))
    assert effect.std_err == pytest.approx(even(data).effect("y ~ 1").std_err, rel=0.25)
    assert abs(effect.estimate) < 3 * effect.std_err
