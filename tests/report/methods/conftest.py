import numpy as np
import pandas as pd
import pytest
from scipy.special import expit


@pytest.fixture(scope="session")
def cohort():
    rng, n = np.random.default_rng(14), 500
    x, z, noise = rng.normal(size=(3, n))
    a, dose = rng.random(n) < expit(x), 10 + x + np.exp(z / 3) * rng.normal(size=n)
    event, exit_ = rng.exponential(5 * np.exp(-x / 3)), rng.uniform(1, 12, n)
    dead = event < exit_
    columns = {
        "x": x,
        "z": z,
        "sex": rng.integers(0, 2, n),
        "a": a * 1,
        "arm": rng.choice(["A", "B", "C"], n),
        "dose": dose,
        "smoked": np.where(rng.random(n) < 0.4, 0, dose),
        "y": a + x + noise,
        "sick": 1 * (rng.random(n) < expit(x - 1)),
        "untreated_only": 1 * (~a & (rng.random(n) < 0.2)),
        "t": np.minimum(event, exit_),
        "dead": dead * 1,
        "cause": dead * rng.integers(1, 3, n),
        "visits": rng.binomial(10, expit(x / 3)),
        "offered": 10,
        "w": rng.uniform(0.5, 2, n),
        "site": np.arange(n) % 20,
        "region": np.arange(n) % 5,
    }
    frame = pd.DataFrame(columns)
    return frame.assign(
        gappy=frame["z"].mask(frame.index < 30),
        lost=frame["y"].mask(frame.index >= 460),
        domain=frame["w"].mask(frame.index >= 490, 0),
    )
