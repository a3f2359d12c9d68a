"""A policy's total where follow-up ends at the first event."""

import numpy as np
import pandas as pd

import gpsvar as gv


def test_the_total_counts_the_events_avoided():
    rng = np.random.default_rng(0)
    x, spread = rng.standard_normal((2, 10_000))
    dose = x / 2 + spread

    def rate(dose):
        return np.exp(0.6 * dose + x / 2)

    time = rng.exponential(1 / rate(dose))
    data = pd.DataFrame({"x": x, "dose": dose, "died": 1 * (time < 1), "years": time.clip(max=1)})
    policy = gv.GPSModel.from_formula("dose ~ x", data).fit().weight().policy("died", person_time="years", shift=-0.5)
    total, truth = policy.summary_frame().loc["total"], np.sum(np.exp(-rate(dose)) - np.exp(-rate(dose - 0.5)))
    assert abs(total.estimate - truth) < 3 * total.std_err < 0.15 * abs(truth)
