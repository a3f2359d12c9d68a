"""An outcome with a survey's codes for no answer is refused, and real counts and scores are not."""

import numpy as np
import pandas as pd
import pytest

import gpsvar as gv
from gpsvar.data.outcome import codes_among


def design(y):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=len(y)), "a": rng.integers(2, size=len(y)), "y": y})
    return gv.PropensityModel.from_formula("a ~ x", data).fit().weight()


def found(counts):
    return codes_among(np.array(list(counts), dtype=float), np.array(list(counts.values()))).tolist()


@pytest.mark.parametrize(
    ("counts", "codes"),
    [
        ({1: 12, 2: 8, 9: 3}, [9]),
        ({0: 900, 1: 50, 9: 1}, [9]),
        ({1: 300, 2: 500, 7: 4}, [7]),
        ({1: 90, 2: 200, 3: 300, 4: 150, 5: 40, 7: 1, 9: 2}, [7, 9]),
        ({**dict.fromkeys(range(11), 4), 77: 1, 99: 1}, [77, 99]),
        ({1: 5, 2: 5, 3: 1, 998: 1}, [998]),
        ({-9: 3, -8: 1, 0: 40, 1: 60}, [-9, -8]),
    ],
)
def test_codes_beside_a_short_scale(counts, codes):
    assert found(counts) == codes


@pytest.mark.parametrize(
    "counts",
    [
        dict.fromkeys(range(1, 10), 50),
        dict.fromkeys([1, 2, 3, 4, 5, 7], 50),  # a score that no one gave
        dict.fromkeys([1, 3, 5, 7, 9], 50),
        dict.fromkeys([0, 1, 4, 9], 50),
        dict.fromkeys([*range(30), 99], 50),
        dict.fromkeys([-9, -1, 0, 1, 9], 50),
        dict.fromkeys([0.5, 1.5, 9], 50),
        {0: 891, 1: 319, 2: 42, 3: 20, 4: 22, 5: 6, 8: 9},  # siblings and spouses aboard the Titanic
    ],
)
def test_scores_and_counts_have_none(counts):
    assert not found(counts)


def test_counts_with_long_tails_are_seldom_refused():
    rng = np.random.default_rng(0)
    draws = (rng.negative_binomial(rng.uniform(0.05, 2), rng.uniform(0.3, 0.9), 300) for _ in range(2000))
    assert sum(codes_among(*np.unique(y, return_counts=True)).size > 0 for y in draws) <= 2


def test_the_refusal_and_its_remedies():
    y = pd.Series(np.random.default_rng(1).choice([1, 2, 9], 200, p=[0.45, 0.45, 0.1]))
    coded = design(y)
    with pytest.raises(gv.InputError, match=rf"1, 2, 9, of which 9 \(in {sum(y == 9)} rows\).*replace\(\[9\], np.nan"):
        coded.effect("y ~ 1")
    tenth = design(y / 10).effect("y ~ 1").estimate
    for family in ("gaussian", "poisson"):
        assert coded.effect("y ~ 1", family=family).estimate == pytest.approx(10 * tenth)
    with pytest.warns(gv.GpsvarWarning, match=f"missing in {sum(y == 9)} rows"):
        assert abs(design(y.replace([9], np.nan)).effect("I(y == 1) ~ 1").estimate) < 0.2
