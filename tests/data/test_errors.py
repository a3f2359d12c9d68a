"""Bad input gets an error that names the cause and the remedy."""

import numpy as np
import pandas as pd
import pytest

import gpsvar as gv
from tests.analyses import TERMS, analyse, assert_same, estimate, fit

DATES = pd.date_range("2020-01-01", periods=600)


def as_text(column, odd):
    return column.round(1).astype(str).mask(column.index == 7, odd)


@pytest.mark.parametrize("odd", ["1,5", "12%", "<0.1"])
def test_numbers_as_text(sample, kind, odd):
    with pytest.raises(gv.InputError, match=rf"'x1'.*'{odd}'.*C\(x1\)"):
        fit(kind, sample.assign(x1=as_text(sample.x1, odd)))
    with pytest.raises(gv.InputError, match=f"'y'.*'{odd}'.*convert"):
        estimate(fit(kind, sample.assign(y=as_text(sample.y, odd))).weight())
    with pytest.raises(gv.InputError, match=f"'dose'.*'{odd}'.*convert"):
        fit("dose", sample.assign(dose=as_text(sample.dose, odd)))
    with pytest.raises(gv.InputError, match=f"'x3'.*'{odd}'"):
        fit(kind, sample.assign(x3=as_text(sample.x3, odd)), "log(x3)")


@pytest.mark.parametrize("form", ["({:.3f})", "{:.3f}-", "${:,.2f}", "{:.1e}", "{:.2f} %"])
def test_a_whole_column_of_numbers_as_text(sample, form):
    with pytest.raises(gv.InputError, match="'x3' holds numbers as text"):
        fit("binary", sample.assign(x3=(1000 * sample.x3).map(form.format)))


@pytest.mark.parametrize(
    "dates", [DATES, DATES.date, DATES.strftime("%d/%m/%Y"), DATES.strftime("%d%b%Y"), DATES - DATES[0]]
)
def test_dates(sample, kind, dates):
    with pytest.raises(gv.InputError, match="'x1' holds dates"):
        fit(kind, sample.assign(x1=dates))
    with pytest.raises(gv.InputError, match="'y' holds dates"):
        estimate(fit(kind, sample.assign(y=dates)).weight())


@pytest.mark.parametrize(
    ("levels", "written"),
    [(["1", "2", "3"], "C(region)"), (["a", "A", "a "], "C(region)"), (["<18", "18-64", "65+"], "region")],
)
def test_declared_levels_are_taken_at_their_word(sample, kind, levels, written):
    data = sample.assign(region=sample.region.map(dict(zip(["east", "north", "west"], levels, strict=True))))
    clean = analyse(kind, sample, "x1 + region")
    assert_same(analyse(kind, data, f"x1 + {written}"), clean)
    assert_same(analyse(kind, data.astype({"region": "category"}), "x1 + region"), clean)


MODELS = [
    (lambda d: d.assign(region=[f"p{i}" for i in d.id]), {}, "'region' has 600 levels.*identifier"),
    (lambda d: d.assign(region=d.region.mask(d.id == 1, "East")), {}, r"'East', 'east'.*C\(region\)"),
    (lambda d: d.assign(region=d.region.mask(d.id == 1, "east ")), {}, "'east', 'east '"),
    (lambda d: d.assign(region=d.region.mask(d.id == 1, "east.")), {}, r"'east', 'east\.'"),
    (lambda d: d.assign(region=np.where(d.male, "far east", "far  east")), {}, "spacing"),
    (lambda d: d.assign(region=np.where(d.male, "caf\u00e9", "cafe\u0301")), {}, "Unicode form"),
    (lambda d: d, {"terms": "x1 + x2**2"}, r"Write I\(x2\*\*2\)"),
    (lambda d: d, {"terms": "x1 + log(x3)^2"}, r"Write I\(log\(x3\)\*\*2\)"),
    (lambda d: d.assign(x2=d.x2.mask(d.id < 4, np.inf)), {}, "'x2' is infinite.* 3 rows"),
    (lambda d: d, {"terms": "log(male)"}, r"'log\(male\)' is infinite.* \d+ rows"),
    (lambda d: d.assign(sw=d.sw.mask(d.id < 3, -1)), {"sampling_weights": "sw"}, "negative.*'sw' is in 2 rows"),
    (lambda d: d[:0], {}, "0 rows"),
    (lambda d: d[[*["a", "dose", "x1", "x2", "x3", "male", "region"], "x1"]], {}, "2 columns named 'x1'"),
    (lambda d: d.groupby("a").head(2), {"terms": "x1 + x2 + x3"}, "4 complete rows for 4 parameters"),
    (lambda d: d.assign(site=1), {"cluster": "site"}, "'site' has 1"),
    (lambda d: d[["a"]].set_axis(["a;dose;x1"], axis=1), {}, "with sep=';'"),
    (lambda d: d, {"terms": "regoin"}, "Did you mean 'region'"),
    (lambda d: d, {"terms": "x1 + lgo(x3)"}, "Did you mean 'log'"),
    (lambda d: d, {"terms": "x1 - regoin"}, "Did you mean 'region'"),
    (lambda d: d, {"cluster": "sight"}, "Did you mean 'site'"),
    (lambda d: d, {"missing": "dorp"}, "Did you mean 'drop'"),
    (lambda d: d, {"terms": "x1 + body mass"}, "backticks"),
    (lambda d: d, {"terms": "x1 + (x2"}, "Cannot read the formula"),
    (lambda d: d, {"terms": "x1 + dose + a"}, "cannot also be a covariate"),
    (lambda d: d, {"terms": "C(site):C(id % 100)"}, "600 complete rows for 4,000 parameters"),
    (lambda d: d.join(pd.DataFrame(np.eye(600, 60)).add_prefix("v")), {"terms": ".^6"}, "at most 50,000 columns"),
    (lambda d: d, {"terms": "C(region, Treatment('moon'))"}, "moon"),
    (lambda d: d, {"terms": "pd.cut(x1, [0, 1, 2])"}, r"undefined in \d+ rows"),
    (lambda d: d, {"terms": "I(x1 > 0 & x2 > 0)"}, "parentheses"),
    (lambda d: d, {"terms": "x1 + offset(x2)"}, "no function 'offset'.*person_time="),
    (lambda d: d, {"terms": "x1 + winsorize(x2)"}, "no function 'winsorize'.*Make it a column"),
    (lambda d: d, {"terms": "C(male, levels=['1', '0'])"}, "no level 0, 1.*'1', '0'"),
    (lambda d: d.assign(x1=[[1]] * 600), {}, "'x1' holds lists"),
    (lambda d: d.assign(x1=(d.id % 40).astype(str) + " yrs"), {}, "'x1' holds numbers as text"),
    (lambda d: d.to_numpy(), {}, "must be a pandas or polars DataFrame"),
]


@pytest.mark.parametrize(("change", "options", "message"), MODELS)
def test_treatment_stage(sample, kind, change, options, message):
    with pytest.raises(gv.InputError, match=message):
        fit(kind, change(sample), **options)


def test_too_many_cells_are_refused_before_they_are_built():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(400_000, 11))).add_prefix("x").assign(a=rng.integers(2, size=400_000))
    with pytest.raises(gv.InputError, match="at most 500 million cells, but would take 1,486 columns by 400,000 rows"):
        gv.PropensityModel.from_formula("a ~ .^6", data)


def test_a_variable_is_not_taken_for_a_column(sample):
    age = sample.x1.to_numpy()  # noqa: F841
    with pytest.raises(gv.InputError, match="'age' is a variable of yours"):
        gv.PropensityModel.from_formula("a ~ x2 + age", sample)


def test_misspelt_keywords_are_never_ignored(sample, kind):
    with pytest.raises(TypeError):
        fit(kind, sample, clutser="site")
    with pytest.raises(TypeError):
        fit(kind, sample).weight(capp=0.9)
    with pytest.raises(TypeError):
        estimate(fit(kind, sample).weight(), famliy="poisson")


@pytest.mark.parametrize("labels", [{0: 1, 1: 2}, {0: "placebo", 1: "drug"}])
def test_other_labels_need_treated(sample, labels):
    data = sample.assign(a=sample.a.map(labels))
    with pytest.raises(gv.InputError, match="Pass treated="):
        fit("binary", data)
    with pytest.raises(gv.InputError, match="treated='x' is neither"):
        fit("binary", data, treated="x")
    assert_same(analyse("binary", data, treated=labels[1]), analyse("binary", sample))


@pytest.mark.parametrize(
    ("kind", "treatment", "message"),
    [
        ("binary", "I(0 * a)", "only one: 0"),
        ("binary", "region", "three: 'east', 'north', 'west'. Keep two"),
        ("binary", "dose", "GPSModel"),
        ("dose", "a", "two: 0, 1.*PropensityModel"),
        ("dose", "I(0 * a)", "only one value"),
        ("dose", "region", "must be numeric"),
        ("dose", "dose - x2", r"write I\(dose - x2\)"),
        ("dose", " ", "treatment alone"),
    ],
)
def test_wrong_number_of_treatment_values(sample, kind, treatment, message):
    with pytest.raises(gv.InputError, match=message):
        fit(kind, sample, "x1", treatment)


OUTCOMES = [
    ("word", {}, "'word' holds text.*numeric"),
    ("status", {}, r"I\(status == 'dead'\)"),
    ("x1", {}, "'x1' is also a covariate"),
    ("y - x1", {}, r"write I\(y - x1\)"),
    ("(y - x1) / 2 ~ x2", {}, r"write I\(\(y - x1\) / 2\)"),
    ("y", {"by": ["male", "region"]}, "one column"),
    ("yy", {}, "Did you mean 'y'"),
    ("y ~ x1 + gappy", {}, "'gappy' is missing in 3 rows.*Fill"),
    ("log(event)", {}, "infinite"),
    ("event", {"person_time": "gappy"}, "'gappy' is missing in 3 rows"),
    ("event", {"person_time": "x1"}, "Person-time cannot be negative"),
    ("event", {"person_time": "sw", "family": "binomial"}, "goes with"),
    ("y", {"family": "poisson"}, "Counts cannot be negative"),
    ("y", {"family": "binomial"}, "from 0 to 1"),
    ("y", {"family": "gausian"}, "Did you mean 'gaussian'"),
    ("y", {"by": "gappy"}, "'gappy' is missing"),
    ("y", {"by": "x2"}, "at most 200 subgroups"),
    ("y", {"learner": "forest"}, "scikit-learn estimator"),
    ("I(0 * y)", {}, "is 0 in every row|is -0 in every row"),
]


@pytest.mark.parametrize(("outcome", "options", "message"), OUTCOMES)
def test_effect_stage(sample, kind, outcome, options, message):
    data = sample.assign(
        word=sample.region, status=sample.event.map({0: "alive", 1: "dead"}), gappy=sample.male.mask(sample.id < 4)
    )
    with pytest.raises(gv.InputError, match=message):
        estimate(fit(kind, data).weight(), outcome, **options)


def test_naming_the_treatment_shows_the_right_spelling(sample, kind):
    with pytest.raises(gv.InputError, match=r'Write "y ~ x1 \+ x2"'):
        estimate(fit(kind, sample).weight(), f"y ~ {'a' if kind == 'binary' else 'dose'} * x1 + x2")


@pytest.mark.parametrize(
    ("terms", "new", "message"),
    [
        ("region", {"region": "south"}, "'region' has no level 'south'"),
        ("C(male)", {"male": 2}, r"'C\(male\)' has no level 2"),
        ("bs(x1, df=4)", {"x1": 99}, r"bs\(x1, df=4\).*99 lies past"),
        ("I(x1 - x1.mean())", {}, "depends on all the rows"),
    ],
)
def test_new_data(sample, kind, terms, new, message):
    with pytest.raises(gv.InputError, match=message):
        fit(kind, sample, terms).predict(sample[:5].assign(**new))


def test_bad_scores(sample):
    with pytest.raises(gv.InputError, match=r"'x3' is outside that in \d+ rows"):
        gv.from_scores(f"a ~ {TERMS}", sample, "x3")
    with pytest.raises(gv.InputError, match="ambiguous"):
        gv.from_scores(f"a ~ {TERMS}", sample.set_index("site"), sample.set_index("site").risk[::-1])
    with pytest.raises(gv.InputError, match="ambiguous"):
        gv.from_scores(f"a ~ {TERMS}", sample[100:], sample.risk[100:].reset_index(drop=True))
    with pytest.raises(gv.InputError, match="each of 600 rows"):
        gv.from_scores(f"a ~ {TERMS}", sample, sample.risk.to_numpy()[1:])


@pytest.mark.filterwarnings("ignore::gpsvar.GpsvarWarning")
def test_a_level_with_no_outcome_at_all(sample, kind):
    with pytest.raises(gv.InputError, match=r"'y' is missing in all \d+ rows that 'region\[west\]' sets apart"):
        estimate(fit(kind, sample.assign(y=sample.y.mask(sample.region == "west"))).weight())
