"""Events out of trials, proportions, ratios of positive means, and families that gpsvar does not have."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from statsmodels.genmod import families

import gpsvar as gv


def cohort(n=600, seed=0):
    rng = np.random.default_rng(seed)
    x, spread, noise = rng.standard_normal((3, n))
    a, dose, size = 1 * (rng.random(n) < expit(0.6 * x)), 10 + x + 2 * spread, rng.integers(1, 12, n)
    events = rng.binomial(size, expit(-1 + 0.5 * x + 0.4 * a + 0.1 * (dose - 10)))
    columns = {"x": x, "a": a, "dose": dose, "size": size, "events": events, "group": np.arange(n) % 2}
    return pd.DataFrame({**columns, "y": 10 + 2 * a + x + 0.3 * dose + noise}), rng


def arms(data, **options):
    return gv.PropensityModel.from_formula("a ~ x", data, **options).fit().weight()


def doses(data):
    return gv.GPSModel.from_formula("dose ~ x", data).fit().weight()


@pytest.fixture(scope="module")
def data():
    return cohort()[0]


def expanded(data):
    rows = data.loc[data.index.repeat(data["size"])]
    return rows.assign(event=rows.groupby(level=0).cumcount() < rows["events"]).reset_index(names="row")


@pytest.mark.parametrize("terms", ["1", "x"])
def test_trials_agree_with_their_expanded_rows_clustered_by_row(data, terms):
    data = data.assign(score=expit(0.6 * data["x"]))

    def effect(frame, outcome, cluster=None, **options):
        fit = gv.from_scores("a ~ x", frame, scores="score", cluster=cluster)
        return fit.weight().effect(f"{outcome} ~ {terms}", small_sample=False, **options).summary_frame()

    short, long = effect(data, "events", trials="size"), effect(expanded(data), "event", "row")
    np.testing.assert_allclose(short["estimate"], long["estimate"], rtol=1e-7)
    np.testing.assert_allclose(short["std_err"] * np.sqrt(600 / 599), long["std_err"], rtol=1e-6)


def test_a_curve_of_trials_agrees_with_its_expanded_rows(data):
    data = data.assign(size=6, events=data["events"].clip(0, 6))
    options = {"doses": [8, 10, 12], "bandwidth": 1.5}
    short = doses(data).dose_response("events ~ 1", trials="size", **options).summary_frame()
    long = doses(expanded(data)).dose_response("event ~ 1", **options).summary_frame()
    assert np.all(np.abs(short["estimate"] - long["estimate"]) < 0.25 * short["std_err"])


@pytest.mark.parametrize("outcome", ["events", "events ~ x", "events ~ 1"])
def test_one_trial_is_a_binary_outcome(data, outcome):
    data = data.assign(events=1 * (data["events"] > 1), size=1)
    for ask in (arms(data).effect, doses(data).dose_response):
        pd.testing.assert_frame_equal(ask(outcome, trials="size").summary_frame(), ask(outcome).summary_frame())


def test_overdispersion_is_allowed_for(data):
    """If a row's 50 trials all come out alike, they tell what one does."""
    data = data.assign(event=1 * (data["events"] > 1), events=50 * (data["events"] > 1), size=50)
    for ask in (arms(data).effect, doses(data).dose_response):
        many, one = ask("events", trials="size").summary_frame(), ask("event").summary_frame()
        pd.testing.assert_frame_equal(many, one, rtol=1e-4)


def test_trials_are_not_modelled_even_if_they_go_with_the_treatment(data):
    effect = arms(data.assign(size=data["size"] + 20 * data["a"])).effect("events", trials="size")
    text = " ".join(str(effect.summary()).split())
    assert "person-time" not in text
    assert "events out of size" in text
    assert "unrelated to its treatment" in text


def test_a_dot_leaves_out_the_trials(data):
    design = arms(data[["a", "x", "size", "events"]])
    assert design.effect("events ~ .", trials="size").estimate == design.effect("events ~ x", trials="size").estimate


@pytest.mark.parametrize(
    ("change", "outcome", "options", "message"),
    [
        ({"events": 12}, "events", {}, "cannot outnumber trials.*12 out of"),
        ({"events": -1}, "events", {}, "cannot be negative"),
        ({"size": 0}, "events", {}, "zero or less in 1 row"),
        ({"size": np.nan}, "events", {}, "'size' is missing in 1 row"),
        ({}, "I(events / size)", {}, "holds proportions"),
        ({}, "size", {}, "1 of 'size' in every row"),
        ({}, "events", {"person_time": "size"}, "do not go together"),
        ({}, "events", {"family": "poisson"}, 'goes with family="binomial"'),
        ({}, "events", {"trials": "a"}, "cannot be the treatment"),
        ({}, "Surv(y, group)", {"horizon": 12}, "trials= does not go with a Surv"),
    ],
)
def test_bad_trials(data, change, outcome, options, message):
    data = data.assign(**{name: data[name].mask(data.index == 3, value) for name, value in change.items()})
    with pytest.raises(gv.InputError, match=message):
        arms(data).effect(outcome, **{"trials": "size"} | options)


@pytest.mark.parametrize("terms", ["", " ~ x", " ~ 1"])
def test_a_proportion_is_as_precise_as_the_trials_behind_it(terms):
    data, rng = cohort(1500)
    data["size"] = 2000
    for column, design, ask, pair, truth in (
        (0.16 * data["a"], arms, "effect", (), 0.16),
        (0.04 * (data["dose"] - 8), doses, "dose_response", (12, 8), 0.16),
    ):
        data["events"] = rng.binomial(2000, 0.015 * np.exp(column))
        data["share"] = data["events"] / 2000
        estimate = getattr(design(data), ask)
        share = estimate("share" + terms, family="binomial").contrast(*pair, scale="ratio")
        counts = estimate("events" + terms, trials="size").contrast(*pair, scale="ratio")
        pd.testing.assert_series_equal(share, counts, rtol=1e-3)
        assert share["std_err"] < 0.03
        assert abs(np.log(share["estimate"]) - truth) < 3 * share["std_err"]


def test_a_gaussian_ratio_has_the_delta_methods_error(data):
    effect = arms(data).effect("y")
    frame, ratio = effect.summary_frame(), effect.contrast(scale="ratio")
    assert list(frame.index) == ["treated", "control", "difference"]
    (one, zero, _), (v1, v0, gap) = frame["estimate"], frame["std_err"] ** 2
    assert ratio["estimate"] == pytest.approx(one / zero)
    assert ratio["std_err"] ** 2 == pytest.approx(v1 / one**2 + v0 / zero**2 - (v1 + v0 - gap) / (one * zero))
    pd.testing.assert_series_equal(effect.contrast(), frame.loc["difference"], check_names=False)
    assert effect.plot(scale="ratio").axes[0].lines[-1].get_xdata() == pytest.approx(one / zero)


def test_the_design_alone_gives_one_ratio_in_either_family(data):
    gaussian, poisson = (arms(data).effect("y ~ 1", family=family) for family in ("gaussian", "poisson"))
    pd.testing.assert_series_equal(gaussian.contrast(scale="ratio"), poisson.contrast(scale="ratio"))


@pytest.mark.parametrize("options", [{"outcome": "y"}, {"outcome": "events", "trials": "size"}])
def test_swapping_the_arms_inverts_a_contrast(data, options):
    effect = arms(data).effect(**options, by="group")
    for scale, inverse in (("difference", np.negative), ("ratio", np.reciprocal)):
        usual, swapped = effect.contrast(scale=scale), effect.contrast("control", "treated", scale=scale)
        assert list(usual.index) == [0, 1]
        np.testing.assert_allclose(swapped[["estimate", "ci_upper"]], inverse(usual[["estimate", "ci_lower"]]))


def test_a_multiple_of_the_outcome_is_an_interaction_in_differences_but_not_in_ratios(data):
    data = data.assign(y=data["y"] + data["dose"] + 2 * data["a"])
    twice = pd.concat([data.assign(group=0), data.assign(group=1, y=3 * data["y"])], ignore_index=True)
    for result in (arms(twice).effect("y", by="group"), doses(twice).dose_response("y", by="group")):
        assert result.test_interaction().pvalue < 1e-4
        assert result.test_interaction(scale="ratio").pvalue > 0.99


def test_a_gaussian_curve_has_ratios_among_the_doses_with_positive_means(data):
    curve = doses(data.assign(y=data["dose"] - 9 + data["y"] / 10 - 1.4)).dose_response("y", doses=[7, 11, 12])
    means = curve.summary_frame()["estimate"]
    assert curve.contrast(12, 11, scale="ratio")["estimate"] == pytest.approx(means[12] / means[11])
    with pytest.raises(gv.InputError, match=r"needs positive means, and one of these is -2\."):
        curve.summary_frame(reference=11, scale="ratio")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": "ratio"}, "needs positive means"),
        ({"scale": "odds_ratio"}, "needs a binary outcome"),
        ({"level": "control"}, "needs two arms"),
        ({"reference": "controls"}, "Did you mean 'control'"),
    ],
)
def test_bad_contrasts(data, options, message):
    with pytest.raises(gv.InputError, match=message):
        arms(data).effect("I(y - 14) ~ x").contrast(**options)


@pytest.mark.parametrize(
    ("given", "serves"),
    [
        (["gamma", "Tweedie", "inverse.gaussian", "log-normal", families.Gamma, families.Tweedie()], '"poisson"'),
        (["negative binomial", "quasi-Poisson", families.NegativeBinomial, families.InverseGaussian()], '"poisson"'),
        (["beta", "quasibinomial", families.Binomial(families.links.Log())], '"binomial"'),
        ([families.Gaussian(families.links.Log()), families.Poisson(families.links.Identity())], '"poisson"'),
        (["cox"], r"Surv\(time, event\)"),
    ],
)
def test_another_family_points_to_the_one_that_serves(data, given, serves):
    design = arms(data)
    for family in given:
        with pytest.raises(gv.InputError, match=f"{serves}.*is valid"):
            design.effect("y", family=family)


def test_cox_with_a_time_to_an_event_points_to_the_hazard_ratio(data):
    with pytest.raises(gv.InputError, match="hazard_ratio"):
        arms(data).effect("Surv(y, group)", family="cox")
