"""Exact and Mahalanobis matching, and whole matches."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

import gpsvar as gv
from gpsvar.studies.arms import draw_for_matching, matching_coverage
from tests.analyses import assert_same, fit, numbers
from tests.conftest import REFERENCE

TERMS = "x1 + x2 + male + region"


@pytest.fixture
def cohort():
    return pd.read_csv(REFERENCE / "cohort.csv")


def test_estimates_equal_matchits(cohort):
    wanted = json.loads((REFERENCE / "cohort.json").read_text())
    design = fit("binary", cohort, "x1 + x2 + male").match(estimand="ATT", distance="mahalanobis", exact="region")
    assert design.effect("y ~ 1").estimate == pytest.approx(wanted["mahalanobis_exact_region_att"], abs=1e-9)
    design = fit("binary", cohort, TERMS).match(estimand="ATT", replace=False, caliper=0.2, exact=["region"])
    assert_same([design.effect("y ~ 1").estimate, design.to_frame()["set"].max()], wanted["greedy_exact_region_att"])


def mahalanobis(x, a):
    within = x - np.array([x[a == arm].mean(axis=0) for arm in (0, 1)])[a]
    return cdist(x, x, "mahalanobis", VI=np.linalg.inv(np.cov(within.T)))


@pytest.mark.parametrize("estimand", ["ATE", "ATT", "ATC"])
@pytest.mark.parametrize("distance", ["logit", "mahalanobis"])
def test_cells_and_a_caliper_equal_brute_force(cohort, estimand, distance):
    scores, a = fit("binary", cohort, "x1 + x2 + male"), cohort.a.to_numpy()
    logit = np.log(scores.scores / (1 - scores.scores)).to_numpy()
    apart, cell = np.abs(logit[:, None] - logit), cohort.groupby(["region", "stratum"]).ngroup().to_numpy()
    gap = apart if distance == "logit" else mahalanobis(cohort[["x1", "x2", "male"]].to_numpy(), a)
    gap = np.where((a[:, None] != a) & (cell[:, None] == cell) & (apart <= 0.3 * logit.std(ddof=1)), gap, np.inf)
    gap[a == {"ATE": -1, "ATT": 0, "ATC": 1}[estimand]] = np.inf
    picks = np.isfinite(gap) & (gap <= np.sort(gap, axis=1)[:, [1]])
    design = scores.match(estimand=estimand, distance=distance, k=2, caliper=0.3, exact=["region", "stratum"])
    pairs = design.matches().sort_values(["unit", "match"])
    np.testing.assert_array_equal(pairs[["unit", "match"]].T, picks.nonzero())
    assert_same(design.weights, picks.any(axis=1) + (picks / np.maximum(picks.sum(axis=1), 1)[:, None]).sum(axis=0))


@pytest.mark.parametrize("terms", [TERMS, "male + region"])
@pytest.mark.parametrize("ties", ["share", "random"])
@pytest.mark.parametrize(
    "options",
    [
        {"exact": ["stratum", "psu", "drug"]},
        {"estimand": "ATT", "k": 2, "distance": "mahalanobis", "caliper": 0.01, "score_range": (0.3, 0.6)},
        {"estimand": "ATC", "replace": False},
        {"estimand": "ATT", "replace": False, "k": 2, "exact": "drug", "distance": "mahalanobis"},
    ],
)
def test_counts_add_up(cohort, terms, ties, options):
    design = fit("binary", cohort, terms).match(ties=ties, **options)
    with warnings.catch_warnings(record=True, action="always") as caught:
        pairs = design.matches()
    frame, counts, text = design.to_frame(), design.balance().counts, " ".join(str(design.summary()).split())
    sought = counts["rows"][{"ATT": ["treated"], "ATC": ["control"]}.get(options.get("estimand"), counts.index)].sum()
    matched = pairs.unit.nunique()
    assert f"Units matched: {matched:,} Units unmatched: {sought - matched:,} " in text
    assert set(frame.index) == {*pairs.unit, *pairs.match}
    assert counts["used"].tolist() == [frame.a.sum(), (1 - frame.a).sum()]
    assert frame.weights.sum() == pytest.approx(2 * pairs.share.sum())
    shared = ties == "share" and terms != TERMS
    assert bool(caught) == ('ties="random"' in text) == shared
    assert ("set" in frame) == ("replace" in options and not shared)
    if "set" in frame:
        np.testing.assert_array_equal(frame["set"][pairs.unit], frame["set"][pairs.match])
        assert sorted(frame["set"][pairs.unit.unique()]) == list(range(1, matched + 1))


def test_a_seed_repeats_its_matches(cohort):
    scores = fit("binary", cohort, "male + region")
    first, again, other = (scores.match(estimand="ATT", replace=False, ties="random", seed=s) for s in (1, 1, 2))
    assert len(first.matches()) == cohort.a.sum()
    assert first.matches().equals(again.matches())
    assert not first.matches().equals(other.matches())


@pytest.mark.parametrize("terms", [TERMS, "male + region + psu"])
@pytest.mark.parametrize("options", [{"k": 2}, {"estimand": "ATT", "replace": False, "caliper": 0.5}])
def test_order_and_units_do_not_matter(cohort, terms, options):
    other = cohort.sample(frac=1, random_state=0).assign(x1=lambda d: 1e4 * d.x1 + 7)
    results = [
        fit("binary", data, formula, sampling_weights="sw").match(distance="mahalanobis", exact="drug", **options)
        for data, formula in ((cohort, terms), (other, " + ".join(terms.split(" + ")[::-1])))
    ]
    assert_same(*(design.weights.sort_index() for design in results))
    assert_same(*(numbers(design.effect("y ~ 1")) for design in results))


def test_units_alone_in_their_cell_are_counted(cohort):
    cohort["site"] = cohort.stratum.mask((cohort.a == 1) & (cohort.index < 40), 0)
    design, alone = fit("binary", cohort, TERMS).match(estimand="ATT", exact="site"), (cohort.site == 0).sum()
    assert f"For {alone} of them, their exact cell" in " ".join(str(design.summary()).split())
    assert not design.weights[cohort.site == 0].any()
    assert "'site' is matched exactly" in str(design.effect("y").summary())


def test_subgroups_are_matched_in_their_own_cells(cohort):
    scores = fit("binary", cohort, TERMS).scores
    men = gv.from_scores("a ~ x1 + x2 + region", cohort[cohort.male == 1], scores[cohort.male == 1])
    options = {"estimand": "ATT", "distance": "mahalanobis", "exact": "drug"}
    everyone = gv.from_scores(f"a ~ {TERMS}", cohort, scores)
    by = everyone.match(**options).effect("y ~ 1", by="male").summary_frame().loc[1]
    assert_same(by[["estimate", "std_err"]], numbers(men.match(**options).effect("y ~ 1")))


@pytest.mark.parametrize("heap", [False, True])
def test_doses_are_matched_within_cells(sample, heap):
    sample["dose"] = (sample.dose - 9).clip(lower=0) if heap else sample.dose
    model = fit("dose", sample)
    design = model.match(exact=["region", "male"], dose_caliper=0.4, dose_range=(None, sample.dose.quantile(0.99)))
    pairs, cell = design.matches(), sample.groupby(["region", "male"]).ngroup().to_numpy()
    np.testing.assert_array_equal(cell[pairs.unit], cell[pairs.match])
    assert np.abs(sample.dose.to_numpy()[pairs.match] - pairs.level).max() <= 0.4 + 1e-9
    assert_same(design.weights, np.bincount(pairs.match, pairs.share, len(sample)))
    sought = pairs.level.nunique() * pairs.unit.nunique()
    alone = sought - round(pairs.share.sum())
    assert f"{alone:,} of {sought:,} units at levels had no one" in " ".join(str(design.summary()).split())
    assert np.isfinite(design.dose_response("y", by="male").summary_frame()["estimate"]).any()


@pytest.mark.parametrize(
    ("exact", "message"),
    [
        ("regoin", "Did you mean 'region'"),
        ("gaps", "missing in 1 row"),
        (["region", "id"], "needs a cell with .* pd.cut"),
        (np.zeros(3), "name of a column"),
        (None, "cannot be the treatment"),
    ],
)
def test_bad_cells(sample, kind, exact, message):
    model = fit(kind, sample.assign(id=sample.index, gaps=sample.male.mask(sample.index == 0)))
    with pytest.raises(gv.InputError, match=message):
        model.match(exact={"binary": "a", "dose": "dose"}[kind] if exact is None else exact)


def test_bad_options(cohort):
    scores = fit("binary", cohort, TERMS)
    for options, message in (({"ties": "randon"}, "Did you mean 'random'"), ({"seed": -1}, "whole number")):
        with pytest.raises(gv.InputError, match=message):
            scores.match(**options)
    with pytest.raises(gv.InputError, match="at least") as error:
        scores.match(exact="stratum", caliper=1e-9)
    assert scores.match(exact="stratum", caliper=float(str(error.value).split()[-1].rstrip("."))).weights.sum() >= 2


@pytest.mark.parametrize("estimand", ["ATE", "ATT"])
def test_errors_are_near_abadie_and_imbens(estimand):
    """Theirs (2006) take each row's variance from its nearest neighbours in its own arm, here four."""
    data = draw_for_matching(2000, np.random.default_rng(0))
    design = fit("binary", data, TERMS).match(estimand=estimand, distance="mahalanobis")
    a, y = data.a.to_numpy(int), data.y.to_numpy()
    gap = mahalanobis(data[["x1", "x2", "male", "region"]].to_numpy(float), a) + np.diag(np.full(len(a), np.inf))
    own = np.argpartition(np.where(a[:, None] == a, gap, np.inf), 4, axis=1)[:, :4]
    noise, other = 0.8 * (y - y[own].mean(axis=1)) ** 2, np.where(a[:, None] != a, gap, np.inf).argmin(axis=1)
    units = (a == 1) | (estimand == "ATE")
    gains, uses = ((2 * a - 1) * (y - y[other]))[units], np.bincount(other[units], minlength=len(a))
    variance = (np.sum((gains - gains.mean()) ** 2) + (uses * (uses - 1 + 2 * units)) @ noise) / units.sum() ** 2
    assert design.effect("y ~ 1").std_err == pytest.approx(np.sqrt(variance), rel=0.07)


@pytest.mark.parametrize("cluster", [None, "pair"])
def test_twins_have_the_error_of_the_paired_test(cluster):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"pair": np.arange(600) // 2, "a": np.arange(600) % 2, "x": rng.standard_normal(600)})
    data["y"] = data.a + 5 * rng.standard_normal(300)[data.pair] + rng.standard_normal(600)
    effect = fit("binary", data, "x", cluster=cluster).match(estimand="ATT", exact="pair").effect("y ~ 1")
    gains = data.y.diff()[1::2]
    assert effect.estimate == pytest.approx(gains.mean())
    assert effect.std_err == pytest.approx(gains.sem(), rel=0.03)


@pytest.mark.parametrize("options", [{}, {"distance": "mahalanobis"}, {"exact": "region"}])
def test_missing_outcomes_undo_some_of_the_balance(options):
    """Without noise or effect, all the error is from which outcomes happen to be missing."""
    rng = np.random.default_rng(0)
    data = draw_for_matching(4000, rng)
    data["y"] = 100 + data.x1
    gaps = rng.random((300, len(data))) < 0.3
    design = fit("binary", data.assign(y=data.y.mask(gaps[0])), "x1").match(estimand="ATT", **options)
    treated, control = ((~gaps * (design.weights * (data.a == arm)).to_numpy()) for arm in (1, 0))
    estimates = treated @ data.y / treated.sum(axis=1) - control @ data.y / control.sum(axis=1)
    with warnings.catch_warnings(action="ignore", category=gv.GpsvarWarning):
        assert design.effect("y ~ 1").std_err == pytest.approx(estimates.std(), rel=0.15)


def test_the_study_runs():
    table = matching_coverage(reps=5, n=600, cases=["Mahalanobis, ATT"])
    assert np.all(table["bias"].abs() < 1.5 * table["std_err"])
