"""Standard errors against the sandwich of the stacked equations, differentiated numerically."""

import numpy as np
import pytest
from scipy.optimize import root
from scipy.special import expit, logit
from statsmodels.tools.numdiff import approx_fprime

import gpsvar as gv
from tests.analyses import fit

MEANS = {"y": lambda eta: eta, "event": expit, "count": np.exp}


def stacked(data, calibration, outcome, estimand, rebalance):
    """Each row's equations for the score, its calibration and, in each arm, λ, the outcome model and three means."""
    x, b = np.c_[np.ones(len(data)), data[["x1", "x2"]]], np.c_[np.ones(len(data)), data[["x1", "x3"]]]
    a, y, s = data.a.to_numpy(), data[outcome].to_numpy(), data.sw.to_numpy()
    mean = MEANS[outcome]

    def equations(theta):
        e = expit(x @ theta[:3])
        z = np.c_[np.ones(len(e)), e if calibration == "platt" else logit(e)]
        rows = [x * (a - e)[:, None], z * (a - expit(z @ theta[3:5]))[:, None]]
        e = expit(z @ theta[3:5]) if calibration else e
        h = {"ATE": 1, "ATT": e, "ATO": e * (1 - e)}[estimand]
        target = a if estimand == "ATT" else h + 0 * e
        rows.append(target[:, None] * (x[:, 1:] - theta[5:7]))
        for arm, chance, part in ((a, e, theta[7:15]), (1 - a, 1 - e, theta[15:])):
            centred, fitted = x[:, 1:] - theta[5:7], mean(b @ part[2:5])
            w = arm * h / chance
            tilted = w * np.exp(centred @ part[:2])
            w = tilted if rebalance else w
            rows += [centred * tilted[:, None], b * (arm * (y - fitted))[:, None]]
            rows.append(np.c_[target * (fitted - part[5]), w * (y - part[6]), w * (fitted - part[7])])
        return np.hstack(rows) * s[:, None]

    def difference(theta):
        return np.diff([p + o - e for p, o, e in (theta[20:], theta[12:15])])

    return equations, difference


@pytest.mark.parametrize(
    ("calibration", "outcome", "estimand", "rebalance"),
    [
        (None, "y", "ATE", False),
        ("platt", "y", "ATE", False),
        ("logit", "y", "ATT", False),
        ("platt", "y", "ATO", False),
        ("platt", "y", "ATE", True),
        (None, "y", "ATT", True),
        (None, "y", "ATO", True),
        ("platt", "event", "ATE", False),
        ("platt", "count", "ATT", False),
    ],
)
@pytest.mark.parametrize("cluster", [None, "site"])
def test_errors_equal_the_stacked_sandwich(sample, calibration, outcome, estimand, rebalance, cluster):
    data = sample.assign(count=np.random.default_rng(0).poisson(np.exp(0.3 * sample.x1 + 0.4 * sample.a)))
    equations, difference = stacked(data, calibration, outcome, estimand, rebalance)
    start = np.r_[
        -0.6, 0.5, -0.4, (-2, 4) if calibration == "platt" else (0, 1), 0, 0, [0] * 5 + [0.5] * 3, [0] * 5 + [0.5] * 3
    ]
    theta = root(lambda t: equations(t).sum(axis=0), start, method="lm", tol=1e-14).x
    bread = approx_fprime(theta, lambda t: equations(t).sum(axis=0), centered=True)
    influence = equations(theta) @ np.linalg.solve(bread.T, approx_fprime(theta, difference, centered=True).ravel())
    if cluster:
        influence = np.bincount(data.site, influence) * np.sqrt(40 / 39)

    scores = fit("binary", data, "x1 + x2", sampling_weights="sw", cluster=cluster)
    design = (scores.calibrate(calibration) if calibration else scores).weight(estimand=estimand, rebalance=rebalance)
    effect = design.effect(f"{outcome} ~ x1 + x3", family="poisson" if outcome == "count" else None, small_sample=False)
    assert effect.estimate == pytest.approx(difference(theta)[0], rel=1e-6)
    assert effect.std_err == pytest.approx(np.linalg.norm(influence), rel=1e-6)


@pytest.mark.parametrize(
    "analysis",
    [
        lambda d: fit("binary", d, "x1", link="probit", sampling_weights="sw").calibrate("platt").calibrate().weight(),
        lambda d: gv.from_scores("a ~ x1", d, "risk", sampling_weights="sw").calibrate().weight(score_range=(0.3, 0.6)),
    ],
)
def test_errors_equal_the_derivatives_in_each_rows_weight(sample, analysis):
    data = sample[:90]

    def estimates(log_weights):
        return analysis(data.assign(sw=data.sw * np.exp(log_weights))).effect("y ~ 1", by="male").estimate.to_numpy()

    influence = approx_fprime(np.zeros(len(data)), estimates, epsilon=1e-7)
    effect, plain = (analysis(data).effect("y ~ 1", by="male", small_sample=small) for small in (True, False))
    np.testing.assert_allclose(effect.std_err, np.linalg.norm(influence, axis=1), rtol=1e-5)
    gap = effect.estimate.diff().iloc[1] / np.linalg.norm(influence[1] - influence[0])
    assert plain.test_interaction().statistic == pytest.approx(gap**2, rel=1e-5)
