"""Every public call. Each is an expression on the frame and on what the calls before it made."""

import io

import numpy as np
from sklearn.linear_model import LinearRegression, LogisticRegression

import gpsvar as gv
from tests.benchmarks.tables import table, with_arms, with_follow_up, with_other_columns

CALLS = """
gps = gv.GPSModel.from_formula(dose, data, **options).fit()
gv.GPSModel.from_formula(dose, data, **options).fit().summary()
gv.GPSModel.from_formula(dose, data, variance="~ x1 + x2", **options).fit().bse
gv.GPSModel.from_formula(dose, data, variance="~ x1 + x2", **options).fit(method="ml", cov_type="nonrobust").bse
gv.GPSModel.from_formula(dose, data, variance=gv.variance.Power(), **options).fit().bse
gv.GPSModel.from_formula(dose, data, variance=gv.variance.Linear("~ x1 + x2"), **options).fit().bse
gv.GPSModel.from_formula(dose, data, variance=Own("~ x1 + x2"), **options).fit().bse
gv.cross_fit(dose, data, LinearRegression(), folds=2, **options)
gps.predict(data), gps.density(10), gps.gps
gps.get_prediction(data).summary_frame()
gps.wald_test_terms(), gps.test_variance()
draw(gps.plot_variance())
draw(gps.plot_diagnostics())
weights = gps.weight()
gps.weight(dose_range=(7, 13))
weights.summary(), weights.weights, weights.to_frame()
draw(weights.plot())
report = weights.balance()
report.summary(), draw(report.plot())
matches = gps.match()
gps.match(method="variance_metric")
gps.match(method="variance_caliper")
curve = weights.dose_response("y")
weights.dose_response(written)
weights.dose_response("y ~ 1")
weights.dose_response("event")
weights.dose_response("count", person_time="time")
weights.dose_response("y", by="group").test_interaction()
weights.dose_response("y", learner=LinearRegression(), folds=2)
weights.dose_response("Surv(years, died)", horizon=5)
matches.dose_response("y").levels
curve.summary_frame(), curve.test_flat()
curve.contrast(11, 9), curve.summary_frame(reference=10)
curve.summary(), draw(curve.plot())
glm = gv.PropensityModel.from_formula(binary, data, **options).fit()
gv.PropensityModel.from_formula(binary, data, link="probit", **options).fit().summary()
glm.predict(data)
gv.cross_fit(binary, data, LogisticRegression(), folds=2, **options)
given = gv.from_scores(binary, data, "score", **options)
given.calibrate().transform(data.score)
given.calibrate("isotonic")
check = given.check_calibration()
draw(check.plot()), draw(given.plot_overlap())
ipw = glm.weight()
glm.weight(rebalance=True, cap=0.99)
glm.match(k=2)
glm.match(estimand="ATT", replace=False, caliper=0.2)
glm.stratify()
ipw.summary(), draw(ipw.plot())
ipw.balance().summary()
gv.balance(binary, data, weights="time")
effect = ipw.effect("y")
ipw.effect(written)
ipw.effect("y ~ 1")
ipw.effect("event")
ipw.effect("count", person_time="time")
ipw.effect("y", by="group").test_interaction()
ipw.effect("y", learner=LinearRegression(), folds=2)
glm.calibrate("platt").weight().effect("y")
effect.summary(), draw(effect.plot())
ipw.effect("Surv(years, died)", horizon=5)
survival = ipw.survival("Surv(years, died)")
ipw.survival("Surv(years, died)").summary_frame()
ipw.survival(written.replace("y", "Surv(years, died)", 1)).summary_frame()
ipw.survival("Surv(years, died) ~ 1").summary_frame()
survival.restricted_mean(5)
survival.hazard_ratio()
survival.summary(), draw(survival.plot())
ipw.effect("gaps")
ipw.effect(written.replace("y", "gaps", 1))
multinomial = gv.MultinomialModel.from_formula(several, data, **options).fit()
multinomial.calibrate().weight().effect("y ~ 1")
multinomial.check_calibration(), draw(multinomial.plot_overlap())
arms = multinomial.weight()
arms.balance().summary()
arms.effect("y").summary()
arms.survival("Surv(years, died)").summary_frame()
gv.bootstrap(lambda frame: frame.y.mean(), data, reps=5, **options)
""".strip().splitlines()


class Own(gv.variance.VarianceFunction):
    def g(self, mu, z, theta):
        return np.exp(z @ theta)


def draw(figure):
    import matplotlib.pyplot as plt

    figure.savefig(io.BytesIO(), format="png")
    plt.close(figure)


def scope(n, shape):
    """The names that the calls use."""
    data, terms, options = table(n, shape)
    formulas = {
        "dose": f"w ~ {terms}",
        "binary": f"a ~ {terms}",
        "several": f"arm ~ {terms}",
        "written": f"y ~ {terms}",
    }
    names = {"data": with_arms(with_follow_up(with_other_columns(data))), "options": options, **formulas}
    learners = {"LinearRegression": LinearRegression, "LogisticRegression": LogisticRegression}
    return {"__name__": __name__, "gv": gv, "Own": Own, "draw": draw, **learners, **names}
