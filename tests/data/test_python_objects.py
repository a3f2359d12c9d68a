"""Long keys, and columns of Python's own objects, give what short keys and pandas' dtypes give."""

import datetime
import io
import pickle
import runpy
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy.special import ndtr  # noqa: F401  (a formula uses it)

import gpsvar as gv
from gpsvar.data.columns import clean
from gpsvar.numerics.parallel import pickled

BASE = 360610001001000000
rng = np.random.default_rng(0)
DATA = pd.DataFrame({"site": np.arange(240) % 6, "x": rng.normal(size=240).round(2), "days": rng.integers(1, 9, 240)})
DATA = DATA.assign(a=rng.integers(2, size=240), y=DATA.site + rng.normal(size=240), d=rng.integers(2, size=240))
KEYS = {
    "int64": BASE + DATA.site,
    "negative": DATA.site - BASE,
    "uint64": DATA.site.astype("uint64") + np.uint64(2**63),
    "arrow": (BASE + DATA.site).astype(pd.ArrowDtype(pa.int64())),
    "objects": (BASE + DATA.site).astype(object),
    "25 digits": pd.Series([Decimal(10**24 + site) for site in DATA.site]),
    "category": (BASE + DATA.site).astype("category"),
}


def fit(terms, data, **options):
    return gv.PropensityModel.from_formula(f"a ~ {terms}", data, **options).fit()


def uses(data):
    return {
        "C": lambda: fit("x + C(key)", data).weight().effect("y ~ x"),
        "by": lambda: fit("x", data).weight().effect("y ~ 1", by="key"),
        "exact": lambda: fit("x", data).match(exact="key").effect("y ~ 1"),
        "cluster": lambda: fit("x", data, cluster="key").weight().effect("y ~ 1"),
        "strata": lambda: fit("x", data, survey_strata="key").weight().effect("y ~ 1"),
    }


@pytest.mark.parametrize("kind", KEYS)
def test_long_keys_stay_apart(kind):
    short, long = uses(DATA.assign(key=DATA.site)), uses(DATA.assign(key=KEYS[kind]))
    for name in short:
        np.testing.assert_allclose(long[name]().summary_frame(), short[name]().summary_frame(), err_msg=name)
    data = DATA.assign(key=KEYS[kind])
    np.testing.assert_allclose(fit("C(key)", data).predict(data[:9]), fit("C(site)", DATA).scores[:9])


@pytest.mark.parametrize("term", ["C(key % 10)", "C(key // 2)", "I(key == BASE + 1)", "key.isin([BASE, BASE + 3])"])
def test_a_term_sees_every_digit(term):
    data = DATA.assign(key=BASE + DATA.site)
    long, short = fit(term, data), fit(term.replace("BASE", "0"), DATA.assign(key=DATA.site))
    np.testing.assert_allclose(long.predict(data[:9]), short.scores[:9])


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_long_keys_with_a_gap(frame):
    def scores(base):
        keys = [None if row < 8 else base + site for row, site in enumerate(DATA.site)]
        data = frame({"a": DATA.a.tolist(), "key": keys if frame is pl.DataFrame else pd.array(keys)})
        return fit("C(key)", data, missing="indicator").scores

    np.testing.assert_allclose(scores(BASE), scores(0))


def test_a_long_number_is_still_a_number_and_does_not_overflow():
    data = DATA.assign(ns=DATA.days * 10**17)
    np.testing.assert_allclose(fit("ns + I(ns**2)", data).scores, fit("days + I(days**2)", data).scores)
    gaps = data.astype({"ns": "Int64"}).assign(ns=lambda d: d.ns.mask(d.site == 0), days=data.days.mask(data.site == 0))
    np.testing.assert_allclose(*(fit(name, gaps, missing="indicator").scores for name in ("ns", "days")))


@pytest.mark.parametrize("use", ["C", "by", "exact", "cluster", "strata"])
def test_keys_that_pandas_has_rounded_are_refused(use):
    text = DATA.assign(key=BASE + DATA.site).to_csv(index=False) + ",,,,,,\n"
    with pytest.raises(gv.InputError, match="15 digits"):
        uses(pd.read_csv(io.StringIO(text))[:-1])[use]()


START = datetime.date(2020, 1, 1)
NOON = datetime.datetime(2020, 1, 1, 12)


@pytest.mark.parametrize(
    ("start", "dtype"),
    [(START, object), (NOON, object), (NOON.replace(tzinfo=datetime.UTC), object), (START, pd.ArrowDtype(pa.date32()))],
)
def test_dates_can_be_subtracted(start, dtype):
    spans = pd.Series([datetime.timedelta(days) for days in DATA.days.tolist()], dtype=object)
    ends = pd.Series([start + span for span in spans], dtype=dtype)
    design = fit("x", DATA.assign(start=pd.Series([start] * 240, dtype=dtype), end=ends, span=spans)).weight()
    expected = design.effect("Surv(days, d) ~ 1", horizon=4).estimate
    for time in ("(end - start).dt.days", "span.dt.days"):
        assert design.effect(f"Surv({time}, d) ~ 1", horizon=4).estimate == expected


def test_dates_can_be_set_against_a_date():
    data = DATA.assign(end=[START + datetime.timedelta(days) for days in DATA.days.tolist()])
    found = fit("I(end > datetime.date(2020, 1, 4)) + I((end - START).dt.days)", data)
    np.testing.assert_allclose(found.scores, fit("I(days > 3) + days", data).scores)
    with pytest.raises(gv.InputError, match="holds dates"):
        fit("end", data)


def test_gaps_and_far_dates_among_objects():
    dates = clean(pd.Series([START, None, NOON, datetime.date(9999, 12, 31), " "]))
    assert dates.isna().tolist() == [False, True, False, False, True] and dates[3].year == 9999
    numbers = clean(pd.Series([Decimal("0.5"), 2, Fraction(1, 4), None, Decimal("NaN"), 1.5]))
    np.testing.assert_array_equal(numbers, [0.5, 2, 0.25, np.nan, np.nan, 1.5])


def test_lazy_imports_serve_formulas_and_workers(tmp_path):
    (path := tmp_path / "analysis.py").write_text(
        "lazy from scipy.special import ndtr\nlazy from scipy import special\nlazy from math import sqrt\n"
        "import gpsvar as gv\n"
        "def fit(data): return gv.PropensityModel.from_formula('a ~ ndtr(x) + special.ndtr(days)', data).fit()\n"
        "def root(x): return sqrt(x)\n"
    )
    program = runpy.run_path(path)
    np.testing.assert_allclose(program["fit"](DATA).scores, fit("ndtr(x) + ndtr(days)", DATA).scores)
    assert pickle.loads(pickled(program["root"]))(9) == 3
