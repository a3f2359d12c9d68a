"""Summaries give the answer first and the gravest notes, and plots carry their numbers."""

import pickle
import re

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

import gpsvar as gv
from gpsvar.data.notes import Note, Severity, fact
from gpsvar.report.formats import LIMITS, format_for, interval_format
from gpsvar.report.plots.forest import draw_forest
from gpsvar.report.summary import ResultSummary, Summary
from gpsvar.results.subgroups import Subgroups


def table(seed=0, n=900):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n)
    a, time = 1 * (rng.random(n) < expit(x / 2)), rng.exponential(2, n)
    return pd.DataFrame(
        {
            "x": x,
            "a": a,
            "arm": rng.choice(list("ABC"), n),
            "dose": x + rng.normal(size=n),
            "site": rng.choice(["east", "north", "west"], n),
            "died": 1 * (rng.random(n) < expit(x - a)),
            "y": x + a + rng.normal(size=n),
            "time": time,
            "visits": rng.poisson(time),
        }
    )


DATA = table()


def weighted(data=DATA):
    return gv.PropensityModel.from_formula("a ~ x", data).fit().weight()


def dosed():
    return gv.GPSModel.from_formula("dose ~ x", DATA, variance="~ 1").fit().weight()


def said(summary):
    return " ".join(str(summary).split())


def texts(figure):
    return [text.get_text() for text in figure.axes[0].texts]


def cell(rows):
    return f"{rows.died.sum()}/{len(rows)}"


def glance(notes, shown="gravest"):
    return ResultSummary("Title", ["Answer"], {"Estimator": "some"}, {}, notes, shown)


def test_the_answer_comes_first_with_its_events():
    effect = weighted().effect("died ~ x")
    ratio, lines = effect.summary_frame(0.1).loc["ratio"], str(effect.summary(0.1)).splitlines()
    assert (
        lines[2] == f"Risk ratio {ratio.estimate:.2f} (90% CI {ratio.ci_lower:.2f} to {ratio.ci_upper:.2f}), p < 0.001"
    )
    treated = DATA[DATA.a == 1]
    assert lines[4].startswith(f"{treated.died.sum()} events in {len(treated)} rows (treated)")
    assert "Risk ratio" in effect.summary().as_html() and "p $<$ 0.001" in effect.summary().as_latex()


def test_each_outcome_is_named_and_counted_as_its_field_does():
    design, treated = weighted(), DATA[DATA.a == 1]
    rate = said(design.effect("visits ~ 1", person_time="time").summary())
    assert (
        "Rate ratio" in rate
        and f"{treated.visits.sum()} events in {len(treated)} rows with {treated.time.sum():.0f} time" in rate
    )
    mean = said(design.effect("y ~ 1").summary())
    assert "Mean difference" in mean and "events" not in mean
    early = (treated.died * (treated.time <= 1)).sum()
    assert f" {early} events in" in said(design.effect("Surv(time, died) ~ 1", horizon=1).summary())
    curves = design.survival("Surv(time, died) ~ 1", times=[1, 2])
    assert f"Risk ratio {curves.summary_frame().estimate[2, 'ratio']:.2f} (" in said(curves.summary())


def test_the_spread_of_the_weights_is_a_fact():
    design = weighted()
    spread = design.weights.groupby(DATA.a).agg(lambda w: w.max() / w.mean()).max()
    assert re.search(rf"Largest weight: {spread:.1f} times .* row's share: \d", said(design.effect("y ~ x").summary()))


def test_five_notes_are_printed_the_gravest_first():
    plain = [f"Plain {word}." for word in "abcde"]
    notes = [Note("Described.", Severity.DESCRIPTION), *plain, Note("Wild.", Severity.WILD), fact("Model", "a line.")]
    brief = pickle.loads(pickle.dumps(glance(notes)))
    assert re.findall(r"\* (.*)", str(brief)) == ["Wild.", *plain[:4]]
    assert "2 more notes" in str(brief) and "Model: a line" in said(brief) and set(brief.notes) == set(notes)
    assert re.findall(r"\* (.*)", str(glance(notes, "all"))) == ["Wild.", *plain, "Described."]
    with pytest.raises(gv.InputError, match="notes must be one of"):
        glance(notes, "every")


def test_one_note_names_all_its_subgroups():
    def own(size, row):
        heavy = Note(f"Row {row} alone supplies {size}% of the variance.", Severity.HEAVY_ROW, size)
        return [Note(f"The size is {size}.", Severity.CAUTION), heavy]

    groups = Subgroups("site", list("abcde"), dict.fromkeys("abc"), {"d": "Too few.", "e": "Too few."})
    summary = glance(groups.merged([own(30, 7), own(45, 2), []]))
    assert said(summary).split("* ")[1:] == [
        "Where site is b: Row 2 alone supplies 45% of the variance. The like holds where site is a. ",
        "Where site is d or e: There is no estimate. Too few. ",
        'Where site is a or b: The size is 30 to 45. For each subgroup\'s own figures, see summary(notes="all").',
    ]
    assert len(summary.notes) == 6


def test_a_pool_keeps_the_gravity_of_its_notes():
    tables = [table(seed, 150).assign(y=lambda d: d.y.mask(d.index == 3, 999)) for seed in (1, 2)]
    summary = gv.pool([weighted(data).effect("y ~ x", by="site") for data in tables]).summary()
    assert "lie far from" in summary.notes[0] and "Outcome model: the terms written, x," in said(summary)


@given(st.lists(st.floats(-1e14, 1e14), min_size=1, max_size=8))
def test_a_column_has_one_format(values):
    cells = list(map(format_for(values), values))
    assert (
        len({"e" in text for text in cells}) == len({len(text.partition(".")[2].split("e")[0]) for text in cells}) == 1
    )
    typical = sorted(filter(None, map(abs, values))) or [0]
    middle = typical[len(typical) // 2]
    assert float(format_for(values)(middle).replace(",", "")) == pytest.approx(middle, rel=0.006)


def test_tables_show_what_their_errors_can_tell_apart():
    frame = pd.DataFrame({"estimate": [1.00031, 250.0], "std_err": [0.00012, 3.0], "pvalue": [1e-9, 0.0412]})
    _, first, second = Summary("", {"": 1}, {"": frame}).tables[1].data
    assert first[1:] == ["1.00031", "0.00012", "<0.001"] and second[1:] == ["250.00000", "3.00000", "0.041"]
    assert interval_format([[0.8, 0.6, 0.998]], 1)(0.998) == "0.998"
    assert interval_format([[0.1, 0.003, 5]], 1)(0.003) == "<0.01"


def test_a_forest_has_numbers_counts_an_overall_line_and_the_test():
    design = weighted()
    effect = pickle.loads(pickle.dumps(design.effect("died ~ x", by="site")))
    figure, whole = effect.plot(scale="ratio"), design.effect("died ~ x").summary_frame().loc["ratio"]
    ax, written = figure.axes[0], texts(figure)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["east", "north", "west", "Overall"]
    assert written[4] == f"{whole.estimate:.2f} ({whole.ci_lower:.2f} to {whole.ci_upper:.2f})"
    for start, arm in ((6, DATA[DATA.a == 1]), (11, DATA[DATA.a == 0])):
        assert written[start : start + 4] == [*(cell(rows) for _, rows in arm.groupby("site")), cell(arm)]
    assert written[-1] == f"Test of interaction: p = {effect.test_interaction(scale='ratio').pvalue:.3f}"
    assert ax.get_xscale() == "log" and all(re.fullmatch(r"[\d.]+", t.get_text()) for t in ax.get_xticklabels())
    assert pickle.loads(pickle.dumps(effect)).estimate.equals(effect.estimate)


def test_the_overall_line_keeps_the_callers_variables_as_they_were():
    design, cut = weighted(), 0
    effect, right = design.effect("I(y > cut) ~ x", by="site"), design.effect("I(y > cut) ~ x").estimate
    cut = 2
    assert cut and effect.plot().axes[0].lines[3].get_xdata() == pytest.approx([right])


def test_a_pools_overall_line_is_pooled():
    designs = [weighted(table(seed)) for seed in (1, 2)]
    figure = gv.pool([design.effect("y ~ x", by="site") for design in designs]).plot()
    right = gv.pool([design.effect("y ~ x") for design in designs]).conf_int()
    assert figure.axes[0].collections[0].get_segments()[-1][:, 0] == pytest.approx(right)


def test_several_arms_are_counted_against_their_reference():
    design = gv.MultinomialModel.from_formula("arm ~ x", DATA).fit().weight()
    written, arms = texts(design.effect("died ~ 1", reference="B").plot()), dict(list(DATA.groupby("arm")))
    assert written[4:6] + written[7:9] == [cell(arms[name]) for name in "ACBB"]


@pytest.mark.parametrize(("empty", "arrow"), [(0, ">"), (1, "<")])
def test_a_limit_that_is_missing_is_an_arrow(empty, arrow):
    figure = weighted(DATA.assign(died=DATA.died * (DATA.a != empty))).effect("died ~ 1").plot(scale="ratio")
    assert [line.get_marker() for line in figure.axes[0].lines[1:] if len(line.get_xdata())] == [arrow]


def test_a_vast_interval_does_not_flatten_the_others():
    rows = [[1.1, 0.9, 1.3], [1.2, 1.0, 1.5], [0.5, 0.001, 225], [np.inf, 30, np.inf]]
    ax = draw_forest(pd.DataFrame(rows, columns=LIMITS), "", ratio=True).axes[0]
    ends = np.array(ax.collections[0].get_segments())[:, :, 0]
    assert ends[:2] == pytest.approx(np.array(rows)[:2, 1:]) and ends[3, 0] == 30 < ends[3, 1]
    assert ends[2, 0] > 0.1 and "0.50 (<0.01 to 225.00)" in texts(ax.figure)


def test_trends_and_policies_have_forests_too():
    for result in (dosed().trend("died ~ x"), dosed().policy("died ~ x", shift=0.5)):
        assert texts(result.plot(scale="ratio"))[-1] == cell(DATA) and "Risk ratio" in str(result.summary())


def test_subgroup_curves_get_panels_unless_there_is_one_ax():
    curve = dosed().dose_response("died ~ x", by="site", reference=0, scale="ratio")
    axes = curve.plot().axes
    assert [ax.get_title() for ax in axes] == ["site = east", "site = north", "site = west"]
    assert len({(ax.get_xlim(), ax.get_ylim()) for ax in axes}) == 1 and axes[2].get_yscale() == "log"
    figure, ax = plt.subplots()
    assert curve.plot(ax=ax, band=False) is figure and len(figure.axes) == 1
    names = ax.get_legend_handles_labels()[1]
    assert "site = west" in names and not any("band" in name for name in names) and len(ax.collections) == 3 + 1


def test_a_list_of_policies_can_go_without_its_band():
    policies = dosed().policy("y ~ x", shift=[0.2, 0.4])
    assert [len(policies.plot(band=band).axes[0].collections) for band in (True, False)] == [3, 1]


def test_scores_piled_near_zero_are_spread_out():
    rng = np.random.default_rng(0)
    x = rng.normal(size=5000)
    data = pd.DataFrame({"x": x, "a": 1 * (rng.random(5000) < expit(1.3 * x - 4.7))})
    ax = gv.PropensityModel.from_formula("a ~ x", data).fit().plot_overlap().axes[0]
    shares = np.abs([patch.get_data().values for patch in ax.patches])
    assert ax.get_xscale() == "logit" and shares.max() < 0.25 and shares.sum(axis=1) == pytest.approx(1)


def test_trends_and_policies_have_an_overall_line():
    for ask in (lambda **by: dosed().trend("y ~ x", **by), lambda **by: dosed().policy("y ~ x", shift=0.5, **by)):
        ax = pickle.loads(pickle.dumps(ask(by="site"))).plot().axes[0]
        assert ax.collections[0].get_segments()[-1][:, 0] == pytest.approx(ask().conf_int())


def test_imbalance_outranks_small_samples(sample):
    extreme = sample.risk**6 / (sample.risk**6 + (1 - sample.risk) ** 6)
    text = said(gv.from_scores("a ~ risk", sample, extreme).weight().effect("y ~ 1").summary())
    assert text.index("cannot be trusted") < text.index("Poor overlap") < text.index("not balanced")


def test_an_outcome_added_after_fitting_gets_a_hint():
    data = DATA.copy()
    design = weighted(data)
    data["later"] = data.y
    for outcome in ("later", "later ~ x", "Surv(later, died)"):
        with pytest.raises(gv.InputError, match=r"no column 'later'.*copied when the treatment model was built"):
            design.effect(outcome)


def test_a_models_smallest_p_values_are_not_zero():
    assert "<0.001" in str(gv.PropensityModel.from_formula("a ~ x", DATA).fit().summary())


@pytest.mark.parametrize(
    ("value", "text"),
    [(-3e-5, "-0.00003"), (2.4e-7, "0.0000002"), (0.00026, "0.0003"), (0, "0.0000"), (-1e-19, "0.0000")],
)
def test_a_small_difference_is_not_shown_as_zero(value, text):
    assert interval_format([[value, -0.0012, 0.0011]], 0)(value) == text


def test_a_small_difference_keeps_its_digit_in_the_headline():
    gap = weighted().effect("y ~ 1").estimate
    effect = weighted(DATA.assign(y=DATA.y - DATA.a * (gap + 3e-5))).effect("y ~ 1")
    assert "Mean difference -0.00003 (95% CI -0.1" in said(effect.summary())


def test_the_table_of_risks_has_the_time_of_the_answer():
    curves = weighted(DATA.assign(time=DATA.time.clip(upper=7).round())).survival("Surv(time, died) ~ 1")
    assert "by time = 7" in said(curves.summary())
    assert re.findall(r"(\d), difference", said(curves.summary())) == ["2", "4", "6", "7"]


def test_a_policys_total_says_what_it_counts():
    data = DATA.assign(offered=DATA.visits + 3, w=1 + DATA.index % 2)
    for weights, size, end in [(None, data.offered.sum(), "="), ("w", data.offered @ data.w, ", each row counted by")]:
        design = gv.GPSModel.from_formula("dose ~ x", data, variance="~ 1", sampling_weights=weights).fit().weight()
        policy = design.policy("visits ~ x", trials="offered", shift=0.5)
        assert policy.summary_frame().loc["total", "estimate"] == pytest.approx(policy.estimate * size)
        assert re.search(f"Total: the difference times the trials ?{end}", said(policy.summary()))


def test_a_pooled_curve_says_when_few_data_sets_widen_its_intervals():
    designs = [
        gv.GPSModel.from_formula("dose ~ site", DATA.assign(y=DATA.y + k), variance="~ 1").fit().weight()
        for k in (0, 5)
    ]
    curves = [design.dose_response("y ~ x", doses=[-0.5, 0.5]) for design in designs]
    assert "degrees of freedom" not in said(curves[0].summary())
    assert "data sets carry the curve at some doses, so its t quantile has 0." in said(gv.pool(curves).summary())


def test_a_sensitivity_plot_takes_labels():
    design = weighted(DATA.assign(site=DATA.site.mask((DATA.a == 1) & (DATA.index < 20), "annex")))
    found = design.effect("y ~ x", by="site").sensitivity(benchmark="x", multiple=0.1)
    axes = found.plot(labels={"x": "Age", "site": "Site", ("site", "east"): "East"}).axes
    assert [ax.get_title() for ax in axes] == ["Site = East", "Site = north", "Site = west"]  # the annex has none
    assert axes[0].get_legend().get_texts()[-1].get_text() == "0.1 times as strong as Age"
    with pytest.raises(gv.InputError, match="different names"):
        found.plot(labels={("site", "east"): "west"})
