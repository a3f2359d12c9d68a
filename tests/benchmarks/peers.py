"""The jobs that gpsvar shares with R's packages and with statsmodels, timed side by side on one table."""

import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
import statsmodels.api as sm
import statsmodels.formula.api as smf
from statsmodels.treatment.treatment_effects import TreatmentEffect

import gpsvar as gv
from tests.benchmarks.measure import seconds
from tests.benchmarks.tables import flags, table, with_arms, with_follow_up, with_sites

# Beyond these sizes a peer takes more than about ten minutes, or most of the memory.
LARGEST = {"match_half": 10**5, "TreatmentEffect": 10**5, "kaplan_meier": 10**5, "shift": 10**5}
# These peers are so slow that their aims are set at 10,000 rows, and their jobs are left out above that.
SLOW = {"bart", "forest", "risks", "mahalanobis"}
# These jobs gain columns with their rows. Each has its aim at this size alone, and is left out above it.
WIDE = {"sites": 10**6, "flags": 10**5}


def curve(data, terms, outcome):
    return gv.GPSModel.from_formula(f"w ~ {terms}", data).fit().weight().dose_response(outcome).summary_frame()


def r_seconds(rscript, job, data):
    """NaN if R or the package is not installed."""
    if rscript is None:
        return np.nan
    with tempfile.NamedTemporaryFile() as file:
        data.to_numpy(float).T.tofile(file.name)
        command = [rscript, Path(__file__).with_name("peers.R"), job, file.name, ",".join(data.columns)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    if "there is no package called" in done.stderr:
        return np.nan
    if done.returncode:
        raise RuntimeError(done.stderr)
    return float(done.stdout.split()[-1])


def aim(job, target, n):
    """The ratio aimed at. A job's target holds from 100,000 rows, unless the job is slow or wide."""
    if n < WIDE.get(job, 10**4):
        return np.nan
    return target if n >= 10**5 or job in SLOW else 2


def left_out(job, n):
    return n > (10**4 if job in SLOW else WIDE.get(job, n))


def compare(n, rscript, only=""):
    """A row for each job whose name or peer contains `only`: our seconds, the peer's, their ratio, and the aim."""
    data, terms, _ = table(n)
    data = with_sites(with_arms(with_follow_up(data))).assign(u=np.random.default_rng(0).uniform(0.5, 2, n))

    def gps():
        return gv.GPSModel.from_formula(f"w ~ {terms}", data, variance="~ x1 + x2").fit()

    def glm():
        return gv.PropensityModel.from_formula(f"a ~ {terms}", data).fit()

    def ipw():
        return glm().weight().effect("y ~ 1").std_err

    def arms():
        return gv.MultinomialModel.from_formula(f"arm ~ {terms}", data).fit().weight().effect("y ~ 1").std_err

    def effect():
        return glm().weight().effect("y").std_err

    def survival(right, **options):
        return glm().weight().survival(f"Surv(years, died){right}", **options)

    def risks(right, **options):
        return lambda: survival(right, times=[1, 3, 5, 8], **options).summary_frame()

    def match(**settings):
        return lambda: fitted.match(dose_caliper=np.ptp(data.w) / 100, **{"gps_weight": 0.5, **settings})

    def shift(outcome):
        return lambda: gps().weight().policy(outcome, shift=-1).summary_frame()

    def mahalanobis():
        return glm().match(estimand="ATT", distance="mahalanobis")

    def sites():
        return gv.PropensityModel.from_formula(f"a ~ {terms} + C(site)", data).fit().bse

    def flagged_effect():
        formula = f"a ~ {' + '.join(flagged)}"
        return gv.PropensityModel.from_formula(formula, wide).fit().weight().effect("y").std_err

    def stock_flags():
        # From arrays, as patsy cannot read a formula of 2,000 terms.
        exog = sm.add_constant(wide[flagged].to_numpy(float))
        return sm.GLM(wide.a.to_numpy(), exog, family=sm.families.Binomial()).fit().bse

    def stock_ipw():
        scores = smf.logit(f"a ~ {terms}", data).fit(disp=0)
        return TreatmentEffect(smf.ols(f"y ~ {terms}", data), data.a.to_numpy(), results_select=scores).ipw()

    stock = {
        "GLM": lambda: smf.glm(f"a ~ {terms}", data, family=sm.families.Binomial()).fit().bse,
        "TreatmentEffect": stock_ipw,
        "flags": stock_flags,
    }

    @cache
    def peer_seconds(job):
        if n > LARGEST.get(job, n):
            return np.nan
        return seconds(stock[job]) if job in stock else r_seconds(rscript, job, data)

    fitted = gps()
    codes = flags(0 if left_out("flags", n) else n)
    wide, flagged = data.join(codes), [*terms.split(" + "), *codes]
    jobs = [
        ("GPS fit and its errors", lambda: gps().bse, "dglm", "dglm", 10),
        ("Propensity fit, IPW and its error", ipw, "WeightIt", "ipw", 15),
        ("Three arms, weights alone", arms, "WeightIt", "arms", 30),
        ("GPS matching, λ = 1", match(gps_weight=1), "CausalGPS", "match_one", 80),
        ("GPS matching, λ = 0.5", match(), "CausalGPS", "match_half", 100),
        ("Method 1", match(method="variance_metric", variance_weight=0.3), "CausalGPS, λ = 0.5", "match_half", 8),
        ("Method 2", match(method="variance_caliper", variance_caliper=0.1), "CausalGPS, λ = 0.5", "match_half", 8),
        ("Default match(), whole search", fitted.match, "CausalGPS, one pass", "match_half", 1),
        ("Curve and band, written terms", partial(curve, data, terms, f"y ~ {terms}"), "WeightIt", "curve", 30),
        ("Default curve and band, with its search", partial(curve, data, terms, "y"), "WeightIt", "curve", 12),
        ("Default effect, with its search", effect, "dbarts bart", "bart", 30),
        ("Default effect, with its search", effect, "grf causal forest", "forest", 60),
        ("Balance table", lambda: gv.balance(f"a ~ {terms}", data, weights="u").table, "cobalt", "balance", 20),
        (
            "Propensity fit, greedy matching",
            lambda: glm().match(estimand="ATT", replace=False),
            "MatchIt",
            "matchit",
            3,
        ),
        ("Propensity fit, Mahalanobis matching", mahalanobis, "MatchIt", "mahalanobis", 20),
        ("Shift, written terms", shift(f"y ~ {terms}"), "lmtp", "shift", 30),
        ("Shift, default, with its search", shift("y"), "lmtp", "shift", 10),
        ("Survival: Kaplan-Meier", lambda: survival(" ~ 1").summary_frame(), "survfit", "kaplan_meier", 50),
        ("Survival: hazard ratio", lambda: survival(" ~ 1").hazard_ratio(), "WeightIt", "hazard_ratio", 20),
        ("Survival: written terms", risks(f" ~ {terms}", censoring=f"~ {terms}"), "riskRegression", "risks", 30),
        ("Survival: default, with its search", risks(""), "riskRegression", "risks", 5),
        ("Propensity fit", lambda: glm().bse, "statsmodels GLM", "GLM", 2),
        ("Propensity fit, IPW and its error", ipw, "statsmodels TreatmentEffect", "TreatmentEffect", 2),
        (f"Propensity fit with a factor of {data.site.nunique():,} levels", sites, "fixest", "sites", 2),
        (f"Default binary analysis with {codes.shape[1]:,} flags", flagged_effect, "statsmodels GLM fit", "flags", 10),
    ]
    for name, call, peer, job, target in jobs:
        if (only not in name and only not in peer) or left_out(job, n):
            continue
        ours, theirs = seconds(call), peer_seconds(job)
        times = {"ours": ours, "theirs": theirs, "ratio": theirs / ours}
        yield {"job": name, "peer": peer, "rows": n, **times, "aim": aim(job, target, n)}


def small_analysis():
    """The whole default dose-response analysis at 200 rows, in statsmodels formula OLS fits."""
    data, terms, _ = table(200)
    ours = seconds(partial(curve, data, terms, "y"))
    return ours, ours / seconds(lambda: smf.ols(f"w ~ {terms}", data).fit())
