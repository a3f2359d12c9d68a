"""What the user reads: refusals, the summary and the plot."""

import re
from itertools import combinations

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpsvar as gv

PLAIN = "Surv(time, died) ~ 1"


def weights(data):
    return gv.PropensityModel.from_formula("a ~ x1 + x2", data).fit().weight()


def table_texts(ax):
    return [text for text in ax.texts if text.get_text()]


def assert_legible(figure):
    """No text of a table leaves the figure, or touches another, a label or any axes."""
    figure.draw_without_rendering()
    boxes = [text.get_window_extent() for ax in figure.axes for text in table_texts(ax)]
    others = [part.get_window_extent() for ax in figure.axes for part in (ax, ax.xaxis.label, ax.title)]
    assert boxes and all(figure.bbox.contains(*corner) for box in boxes for corner in (box.p0, box.p1))
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))
    assert not any(box.overlaps(other) for box in boxes for other in others if other.width)


@pytest.mark.parametrize("unit", [1e-4, 1, 365.25, 1e7])
def test_the_latest_time_that_a_refusal_names_works(cohort, unit):
    data = cohort.assign(time=cohort.time * unit)
    design = weights(data)
    dose = gv.GPSModel.from_formula("x2 ~ x1", data).fit().weight()
    for call in (
        lambda time: design.survival(PLAIN, time).summary_frame(),
        lambda time: design.survival(PLAIN).restricted_mean(time),
        lambda time: design.effect(PLAIN, horizon=time).summary_frame(),
        lambda time: dose.dose_response("Surv(time, died) ~ x1", doses=[3, 4], horizon=time).summary_frame(),
    ):
        with pytest.raises(gv.InputError, match="past the follow-up") as error:
            call(13 * unit)
        latest = float(re.search(r"works is (\S+),", str(error.value))[1])
        assert latest > 10 * unit and np.isfinite(call(latest).estimate).all()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda design: design.effect(PLAIN), "needs horizon="),
        (lambda design: design.effect(PLAIN, horizon=0), "horizon must be a number above 0"),
        (lambda design: design.effect(PLAIN, horizon=2, person_time="sw"), "person_time= does not go"),
        (lambda design: design.effect(PLAIN, horizon=2, family="poisson"), "family= does not go"),
        (lambda design: design.effect("died", horizon=2), "horizon= does not go"),
        (lambda design: design.survival("died"), "takes a time to an event"),
        (lambda design: design.survival(PLAIN, [-1, 2]), "cannot be negative or missing"),
        (lambda design: design.survival(PLAIN, ["2"]), "times must be"),
        (lambda design: design.survival("Surv(time, died) ~ time"), "also a covariate"),
        (lambda design: design.survival(PLAIN, censoring="died"), "is the outcome itself"),
        (lambda design: design.survival(PLAIN, censoring="a"), "is the treatment"),
        (lambda design: design.survival("Surv(time, status) ~ 1", cause=1).plot(survival=True), "is not survival"),
        (lambda design: design.survival(PLAIN).plot(labels={"placebo": "A"}), "labels= has 'placebo'"),
        (lambda design: design.survival(PLAIN).plot(labels=["A", "B"]), "labels= takes a dict"),
    ],
)
def test_refusals(cohort, call, words):
    with pytest.raises(gv.InputError, match=words):
        call(weights(cohort))


@pytest.mark.parametrize("model", ["", " ~ 1", " ~ x1"])
def test_an_arm_with_no_events_has_a_risk_of_zero_and_an_upper_limit(cohort, model):
    result = weights(cohort.assign(died=cohort.died * (1 - cohort.a))).survival(f"Surv(time, died){model}", 2)
    treated = result.summary_frame().loc[2, "treated"]
    assert treated.estimate == treated.ci_lower == 0
    assert 2 < treated.ci_upper * treated.at_risk < 8  # the rule of three, and the weights
    with pytest.raises(gv.InputError, match="treated arm has no events"):
        result.hazard_ratio()
    assert any("no hazard ratio" in note for note in result.summary().notes)


def test_subgroups_with_short_follow_up_or_no_events(cohort):
    short, none = cohort.region == "north", cohort.region == "west"
    data = cohort.assign(time=cohort.time.mask(short, cohort.time / 50), died=cohort.died * ~none)
    result = weights(data).survival(PLAIN, by="region")
    assert result.summary_frame().loc["west"].isna().all(axis=None)
    text = str(result.summary())
    assert "no estimate where region is west" in text and "north, 0." in text and "east, 4, treated" in text
    with pytest.warns(gv.GpsvarWarning, match="no restricted mean where region is north.*latest time"):
        means = result.restricted_mean(5).estimate
    assert means["east"].notna().all() and means["north"].isna().all()
    assert_legible(result.plot())


def test_the_summary_counts_how_follow_up_ended(cohort):
    text = " ".join(str(weights(cohort).survival("Surv(time, status) ~ 1", cause=2).summary()).split())
    counts = cohort.groupby(["status", "a"]).size()
    for status, name in enumerate(["Censored", "Competing events", "Events"]):
        assert f"{name}: {counts[status, 1]} treated, {counts[status, 0]} controls" in text
    assert "Cause-specific hazard ratio" in text


@pytest.mark.parametrize("survival", [False, True])
def test_the_plot_shows_the_curves_and_the_rows_at_risk(cohort, survival):
    result = weights(cohort).survival("Surv(years, died) ~ 1", np.arange(1, 8))
    (ax,) = result.plot(survival=survival).axes
    texts = [text.get_text() for text in table_texts(ax)]
    assert texts[:3] == ["No. at risk", "Treated", "Control"]
    assert texts[3:] == [str(np.sum((cohort.a == a) & (cohort.years >= t))) for a in (1, 0) for t in ax.get_xticks()]
    for line, arm in zip(ax.lines, ["treated", "control"], strict=True):
        risks = np.r_[0, result.summary_frame().xs(arm, level=1).estimate]
        assert_allclose(line.get_ydata(), 1 - risks if survival else risks)


def test_the_band_that_is_drawn_never_falls(cohort):
    (ax,) = weights(cohort[:200]).survival("Surv(time, died) ~ x1").plot().axes
    for band in ax.collections[:2]:
        corners = band.get_paths()[0].vertices
        limits = np.array([[f(corners[corners[:, 0] == t, 1]) for f in (min, max)] for t in np.unique(corners[:, 0])])
        assert (np.diff(limits, axis=0) >= 0).all()


@pytest.mark.parametrize("end", [1e-3, 3])
def test_the_test_ends_at_the_last_time_asked_for(cohort, end):
    assert weights(cohort).survival(PLAIN, [end / 2, end]).test_equal().title.endswith(f"up to {end:g}")


def test_a_plot_at_time_zero_alone_runs_on(cohort):
    assert weights(cohort).survival(PLAIN, 0).plot().axes[0].get_xlim()[1] > 5


@pytest.mark.parametrize("layout", [None, "constrained", "tight"])
@pytest.mark.parametrize(("shape", "size"), [((1, 1), (3.5, 3.5)), ((2, 2), (9, 8))])
def test_the_numbers_at_risk_fit_the_callers_axes(cohort, layout, shape, size):
    result = weights(cohort.loc[cohort.index.repeat(20)].reset_index()).survival("Surv(years, died) ~ 1")
    figure, axes = plt.subplots(*shape, figsize=size, layout=layout, squeeze=False)
    for ax in axes.diagonal():
        assert result.plot(ax=ax, labels={"treated": "A drug at $5 or $6 for ten years"}) is figure
    assert_legible(figure)
