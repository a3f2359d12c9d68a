"""The result of a dose's policy over time."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import gpsvar as gv
from gpsvar.studies.period_doses import TERMS, simulate

EVENT = "Surv(period, event)"
WRITTEN = f"{EVENT} ~ {TERMS}"
DATA = simulate(n=800).query("period < 3")


def design_of(data=DATA, **options):
    return gv.GPSModel.from_formula(f"dose ~ {TERMS}", data, id="id", period="period", **options).fit().weight()


def words(text):
    return " ".join(str(text).split())


@pytest.fixture(scope="module")
def design():
    return design_of()


def test_a_shift_is_doubly_robust_and_against_the_natural_course(design):
    result = design.policy(EVENT, horizon=2, shift=-0.3)
    summary = words(result.summary())
    assert "shifted by -0.3 in every period, against the natural course" in summary
    assert "doubly robust: the GPS and an outcome model" in summary
    assert "not doubly robust" not in summary + result.methods()
    assert "natural course" in result.methods()
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(result)).summary_frame(), result.summary_frame())


def test_a_limit_says_that_it_rests_on_the_regressions(design):
    result = design.policy(WRITTEN, horizon=2, at_most=11)
    assert result.summary().notes[0].startswith("The estimate is not doubly robust")
    assert "not doubly robust" in result.methods()
    assert "was doubly robust" not in result.methods()
    with pytest.raises(gv.InputError, match="The weights alone cannot estimate this policy"):
        design.policy(f"{EVENT} ~ 1", horizon=2, at_most=11)


def test_a_list_gives_each_policy_as_alone_with_a_wider_band(design):
    result = design.policy(WRITTEN, horizon=2, shift=[-0.3, 0, 0.3])
    frame, alone = result.summary_frame(), design.policy(WRITTEN, horizon=2, shift=0.3).summary_frame()
    pd.testing.assert_frame_equal(frame.loc[0.3][alone.columns], alone, rtol=1e-3)
    assert frame.loc[(0.3, "difference"), "band_upper"] > frame.loc[(0.3, "difference"), "ci_upper"]
    assert frame.loc[(0, "difference"), ["estimate", "std_err"]].tolist() == [0, 0]
    assert "natural course" in words(result.plot().axes[0].get_ylabel())


def test_row_order_and_the_first_period_s_number_do_not_matter(design):
    other = design_of(DATA.sample(frac=1, random_state=0).eval("period = period + 2010"))
    expected = design.policy(WRITTEN, horizon=2, multiply=0.97).summary_frame()
    pd.testing.assert_frame_equal(other.policy(WRITTEN, horizon=2012, multiply=0.97).summary_frame(), expected)


def test_subgroups_add_up_to_about_everyone(design):
    result = design.policy(WRITTEN, horizon=2, shift=-0.3, by="w2")
    overall = design.policy(WRITTEN, horizon=2, shift=-0.3).summary_frame().loc["total"]
    totals = result.summary_frame().xs("total", level=-1)["estimate"]
    assert totals.sum() == pytest.approx(overall["estimate"], abs=overall["std_err"] / 2)
    assert 0 < result.test_interaction().pvalue < 1


def test_a_pool_follows_rubin_s_rules(design):
    noisy = design_of(DATA.assign(l1=DATA["l1"] + np.random.default_rng(0).normal(0, 0.3, len(DATA))))
    members = [each.policy(WRITTEN, horizon=2, shift=-0.3) for each in (design, noisy)]
    estimates, variances = np.transpose([(each.estimate, each.std_err**2) for each in members])
    pool = gv.pool(members)
    assert pool.estimate == pytest.approx(estimates.mean())
    assert pool.std_err**2 == pytest.approx(variances.mean() + 1.5 * estimates.var(ddof=1))


def test_a_learner_gives_about_the_default(design):
    default = design.policy(EVENT, horizon=2, shift=-0.3)
    learned = design.policy(EVENT, horizon=2, shift=-0.3, learner=LogisticRegression(max_iter=500), folds=2)
    assert learned.estimate == pytest.approx(default.estimate, abs=default.std_err / 2)


def test_a_dose_that_counties_share_needs_their_clusters():
    rng = np.random.default_rng(0)
    county, period = np.arange(4000) // 100, np.arange(4000) % 2
    dose = rng.normal(10, 1, (40, 2))[county, period]
    x, noise = rng.normal(size=(2, 4000))
    y = rng.normal(size=40)[county] + x + noise
    data = pd.DataFrame({"id": np.arange(4000) // 2, "period": period, "county": county, "dose": dose, "x": x, "y": y})

    def ask(**options):
        fit = gv.GPSModel.from_formula("dose ~ x", data, id="id", period="period", **options).fit()
        return fit.weight().policy("y ~ x", shift=-0.2)

    with pytest.raises(gv.InputError, match="cluster="):
        ask()
    clustered = ask(cluster="county")
    assert abs(clustered.estimate) < 3 * clustered.std_err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": 2}, "takes one of shift="),
        ({"shift": 1}, "needs horizon="),
        ({"horizon": 7, "shift": 1}, "horizon must be a period"),
    ],
)
def test_a_question_that_is_incomplete_is_refused(design, options, message):
    with pytest.raises(gv.InputError, match=message):
        design.policy(EVENT, **options)


def test_a_policy_far_from_the_data_is_noted_or_refused(design):
    assert "a dose that almost no one like them has. For those" in words(
        design.policy(WRITTEN, horizon=2, shift=-3).summary()
    )

    decided = DATA.assign(dose=DATA["l1"] + np.random.default_rng(0).normal(0, 0.01, len(DATA)))
    with pytest.raises(gv.InputError, match="all but decide"):
        design_of(decided).policy(WRITTEN, horizon=2, shift=1)


def test_a_lag_s_zeros_in_the_first_period_are_not_wild_values():
    data = DATA.assign(dose=DATA["dose"] + 100)
    assert "far from all" not in words(design_of(data).policy(WRITTEN, horizon=2, shift=-0.3).summary(notes="all"))
    data.loc[data.index[data["period"] == 1][0], "l1"] = 999
    assert "l1 is 999" in words(design_of(data).policy(WRITTEN, horizon=2, shift=-0.3).summary(notes="all"))
