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
gv.GPSModel.from_formula(dose, data.assign(w=data.w - data.w.min() + 1), transform="log", **options).fit().weight()
gps.predict(data), gps.density(10), gps.gps
gps.get_prediction(data).summary_frame()
gps.wald_test_terms(), gps.test_variance()
draw(gps.plot_variance())
draw(gps.plot_diagnostics())
weights = gps.weight()
gps.weight(dose_range=(7, 13))
gps.weight(dose_range=(9, 11), common_support=True)
gps.weight(density="normal", rebalance=False)
weights.summary(), weights.weights, weights.to_frame()
draw(weights.plot())
report = weights.balance()
report.summary(), draw(report.plot())
weights.balance(by="group").summary()
weights.table_one().summary()
weights.flow().summary(), draw(weights.flow().plot())
matches = gps.match()
gps.match(method="variance_metric")
gps.match(method="variance_caliper")
gps.match(exact="group")
gps.match(dose_caliper=float(np.ptp(data.w)) / 10).matches()
matches.summary(), draw(matches.plot())
curve = weights.dose_response("y")
textbook = weights.dose_response(written)
weights.dose_response("y ~ 1")
weights.dose_response("y", doses=np.linspace(9, 11, 500)).summary_frame()
weights.dose_response("gaps")
weights.dose_response("event")
weights.dose_response("count", person_time="time")
weights.dose_response("y", by="group").test_interaction()
weights.dose_response("y", learner=LinearRegression(), folds=2)
weights.dose_response("Surv(years, died)", horizon=5)
matches.dose_response("y").levels
curve.summary_frame(), curve.test_flat()
curve.contrast(11, 9), curve.summary_frame(reference=10)
curve.summary(), draw(curve.plot())
textbook.contrast(10.77, 9.13)
curve.slopes(), curve.test_linear()
curve.e_value(11, 9), curve.methods(), curve.outcome_model.summary()
gv.pool([curve, curve]).summary_frame()
trend = weights.trend("y")
weights.trend(written)
weights.trend("count", person_time="time")
weights.trend("y", by="group").test_interaction()
trend.summary(), draw(trend.plot()), trend.methods()
trend.sensitivity(benchmark="x1").summary()
policy = weights.policy("y", shift=1)
weights.policy(written, shift=1)
weights.policy("event", at_most=12)
weights.policy("y", multiply=0.95, by="group")
policies = weights.policy("y", shift=np.linspace(-1, 1, 10))
policy.summary(), draw(policy.plot()), policies.summary(), draw(policies.plot())
policy.sensitivity(benchmark="x1").summary()
glm = gv.PropensityModel.from_formula(binary, data, **options).fit()
gv.PropensityModel.from_formula(binary, data, link="probit", **options).fit().summary()
glm.predict(data)
glm.get_prediction(data).summary_frame(), glm.get_margeff().summary()
gv.PropensityModel.from_formula(f"{binary} + gaps", data, missing="indicator", **options).fit()
gv.PropensityModel.from_formula(binary, data, **survey).fit().weight().effect("y")
gv.cross_fit(binary, data, LogisticRegression(), folds=2, **options)
given = gv.from_scores(binary, data, "score", **options)
given.calibrate().transform(data.score)
given.calibrate("isotonic")
check = given.check_calibration()
draw(check.plot()), draw(given.plot_overlap())
ipw = glm.weight()
glm.weight(rebalance=True, cap=0.99)
pairs = glm.match(k=2)
pairs.matches()
pairs.summary(), draw(pairs.plot())
pairs.effect("y")
glm.match(estimand="ATT", replace=False, caliper=0.2)
glm.match(estimand="ATT", replace=False, ties="random", exact="group").to_frame()
glm.match(estimand="ATT", distance="mahalanobis")
glm.match(estimand="ATT", distance="mahalanobis", replace=False, caliper=0.2)
strata = glm.stratify()
strata.effect("y")
ipw.summary(), draw(ipw.plot())
ipw.balance().summary()
ipw.balance(by="group").summary()
ipw.table_one().as_html()
ipw.flow().summary(), draw(ipw.flow().plot())
gv.balance(binary, data, weights="time")
effect = ipw.effect("y")
ipw.effect(written)
ipw.effect("y ~ 1")
ipw.effect("event")
ipw.effect("count", person_time="time")
ipw.effect("count", trials="trials")
ipw.effect("y", by="group").test_interaction()
ipw.effect("y", learner=LinearRegression(), folds=2)
glm.calibrate("platt").weight().effect("y")
effect.summary(), draw(effect.plot())
effect.e_value(), effect.methods(), effect.outcome_model.summary()
bounds = effect.sensitivity(benchmark="x1")
bounds.summary(), draw(bounds.plot())
gv.pool([effect, effect]).summary()
draw(gv.compare({"one": effect, "two": effect}).plot())
ipw.effect("Surv(years, died)", horizon=5)
survival = ipw.survival("Surv(years, died)")
ipw.survival("Surv(years, died)").summary_frame()
ipw.survival(written.replace("y", "Surv(years, died)", 1)).summary_frame()
ipw.survival("Surv(years, died) ~ 1").summary_frame()
ipw.survival("Surv(years, cause)", cause=1).summary_frame()
ipw.survival("Surv(years, died)", times=np.linspace(0.05, 9, 200)).summary_frame()
ipw.survival("Surv(years, died)", by="group").summary_frame()
survival.restricted_mean(5)
survival.hazard_ratio()
survival.test_equal(), survival.methods()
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
    names = {"data": with_arms(with_follow_up(with_other_columns(data, shape), shape)), "options": options, **formulas}
    names["survey"] = {"sampling_weights": "time", "cluster": "unit", "survey_strata": "stratum"}
    learners = {"LinearRegression": LinearRegression, "LogisticRegression": LogisticRegression}
    return {"__name__": __name__, "gv": gv, "np": np, "Own": Own, "draw": draw, **learners, **names}
