"""The table that every job is timed on, and harder shapes of it."""

import numpy as np
import pandas as pd

SHAPES = (
    "plain",
    "100 covariates",
    "500-level factor",
    "20,000 clusters",
    "clusters of two",
    "heavy ties",
    "skewed dose",
    "50 subgroups",
    "rare events",
)


def table(n, shape="plain"):
    """The frame, the right side of its formulas, and the options of its treatment models."""
    rng, k = np.random.default_rng(1), 100 if shape == "100 covariates" else 10
    x = rng.standard_normal((k, n))
    if shape == "heavy ties":
        x = np.sign(x) * (np.arange(k) < 3)[:, None]
        x, k = x[:3], 3
    s = 0.3 * x[:10].sum(axis=0)
    noise = rng.exponential(size=n) ** 1.5 if shape == "skewed dose" else rng.standard_normal(n)
    w = 10 + s + 2 * np.exp(0.2 * x[0] - 0.1 * x[1]) * noise
    a = (rng.random(n) < 1 / (1 + np.exp(1 - 0.7 * s))).astype(int)
    data = pd.DataFrame({f"x{j + 1}": x[j] for j in range(k)})
    terms = " + ".join(data.columns)
    data = data.assign(w=w.round() if shape == "heavy ties" else w, a=a, y=a + 0.5 * w + s + rng.standard_normal(n))
    if shape == "500-level factor":
        data["level"], terms = rng.integers(max(min(500, n // 200), 2), size=n), f"{terms} + C(level)"
    if shape == "20,000 clusters":
        data["site"] = rng.integers(min(20_000, n // 5), size=n)
    if shape == "clusters of two":
        data["site"] = rng.permutation(n) // 2
    return data, terms, {"cluster": "site"} if "site" in data else {}


def with_other_columns(data, shape="plain"):
    """The frame with a binary outcome, a count, a subgroup, scores and a survey's units."""
    rng, risk = np.random.default_rng(2), 1 / (1 + np.exp((data.y.mean() - data.y) / data.y.std() + 1))
    time, risk = rng.uniform(1, 3, len(data)), risk / 100 if shape == "rare events" else risk
    return data.assign(
        event=rng.random(len(data)) < risk,
        count=rng.poisson(time * risk),
        time=time,
        group=rng.integers(50 if shape == "50 subgroups" else 2, size=len(data)),
        score=1 / (1 + np.exp(1 - 0.3 * (data.x1 + data.x2))),
        trials=lambda frame: frame["count"] + 5,
        unit=np.arange(len(data)) % 40,
        stratum=np.arange(len(data)) % 10,
    )


def with_arms(data):
    """The frame with an `arm` of 0, 1 or 2, and the outcome with `gaps` in a fifth of the rows."""
    rng, s = np.random.default_rng(4), 0.3 * data.filter(regex=r"^x(\d|10)$").sum(axis=1)
    arm = np.digitize(0.7 * s + rng.logistic(size=len(data)), [-0.7, 0.7])
    return data.assign(arm=arm, gaps=data.y.where(0.5 * data.x1 + rng.logistic(size=len(data)) < 1.5))


def with_follow_up(data, shape="plain"):
    """The frame with `years` to a death or to censoring, whether the row `died`, and of which `cause`."""
    rng, s = np.random.default_rng(3), 0.3 * data.filter(regex=r"^x(\d|10)$").sum(axis=1)
    death = rng.exponential((2000 if shape == "rare events" else 10) * np.exp(0.4 * data.a - 0.5 * s))
    loss = np.minimum(rng.exponential(20 * np.exp(-0.3 * data.x1)), 10)
    years, died = np.minimum(death, loss), (death <= loss).astype(int)
    years = np.ceil(years) if shape == "heavy ties" else years
    return data.assign(years=years, died=died, cause=died * rng.integers(1, 3, len(data)))


def with_sites(data):
    """The frame with a `site` for every 200 rows, which makes 5,000 at a million."""
    return data.assign(site=np.random.default_rng(5).integers(max(len(data) // 200, 2), size=len(data)))


def flags(n):
    """A frame with a flag for every 50 rows, which makes 2,000 at 100,000. Each is set in 1% of the rows."""
    rng = np.random.default_rng(6)
    return pd.DataFrame({f"flag{j + 1}": (rng.random(n) < 0.01).astype(np.int8) for j in range(n // 50)})
