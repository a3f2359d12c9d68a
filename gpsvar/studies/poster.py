"""The experiments of Kim and Kim's poster, "Nonconstant Error Variance in Generalized Propensity Score Model".

With them are those that it proposes as future study: the full range of doses, and real data.

Those on curves return *runs*: a row for each `setting`, data set (`rep`), `method`, `outcome` formula and `dose`,
with the `estimate`, the `truth` and the dose's `weight` in the metrics. `metric_table` summarises them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import gaussian_kde
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

import gpsvar as gv
from gpsvar.data.errors import require
from gpsvar.report.plots.canvas import GREY, PALETTE, literal, panels
from gpsvar.studies.runner import covariate_frame, replicate, stacked, stream

# The data: the poster's seven settings, and two that are unlike them

NAMES = ["x1", "x2", "x3", "x4", "x5", "x6"]
DOSE_SLOPES = np.array([0.9, 1.8, -0.9, 0.9, 0.9, 0.9])
OUTCOME_SLOPES = np.array([1.2, 1.2, 1.2, 1.2, 1.2, 1])
VARIANCE = gv.variance.Linear("~ 0 + I(x4**2) + x4 + I(1.2 * x6)")

type Theta = tuple[float, float, float]
THETAS: tuple[Theta, ...] = (
    (0.3, 1.2, 1.2),
    (0.4, 1.3, 1.3),
    (0.5, 1.4, 1.4),
    (0.6, 1.5, 1.5),
    (0.7, 1.6, 1.6),
    (0.8, 1.7, 1.7),
    (1.0, 2.0, 2.0),
)


def covariates(rng: np.random.Generator, n: int) -> np.ndarray:
    """Four standard normal columns, one uniform on (−2, 2) and one uniform on (−3, 3)."""
    return np.column_stack([rng.standard_normal((n, 4)), rng.uniform(-2, 2, n), rng.uniform(-3, 3, n)])


def spread(x: np.ndarray, theta: Theta) -> np.ndarray:
    """The dose's standard deviation, up to its sign: θ₁·x4² + θ₂·x4 + θ₃·1.2·x6."""
    return np.column_stack([x[:, 3] ** 2, x[:, 3], 1.2 * x[:, 5]]) @ theta


def true_curve(dose: np.ndarray) -> np.ndarray:
    """The mean outcome had everyone been given the dose."""
    return 15 + 0.1 * dose + 0.1 * dose**2


def simulate_poster(rng: np.random.Generator, n: int = 200, theta: Theta = THETAS[0]) -> pd.DataFrame:
    """The covariates, a dose `w` and an outcome `y`.

    Examples
    --------
    >>> list(simulate_poster(np.random.default_rng(0)))
    ['x1', 'x2', 'x3', 'x4', 'x5', 'x6', 'w', 'y']
    """
    x, noise = covariates(rng, n), 1.5 * rng.standard_normal(n)
    w = 10 + x @ DOSE_SLOPES + spread(x, theta) * rng.standard_normal(n)
    y = true_curve(w) + x @ OUTCOME_SLOPES + (0.25 * x[:, 1] + 0.1 * x[:, 4]) * w + noise
    return pd.DataFrame(x, columns=NAMES).assign(w=w, y=y)


@dataclass(frozen=True)
class Setting:
    """How to draw `n` rows of covariates, a dose `w` and an outcome `y`; the true curve; the dose's true form."""

    simulate: Callable[[np.random.Generator, int], pd.DataFrame]
    n: int
    curve: Callable[[np.ndarray], np.ndarray]
    variance: Any


def _saturating(dose: np.ndarray) -> np.ndarray:
    return 10 * dose / (dose + 10)


def _skewed(rng: np.random.Generator, n: int) -> pd.DataFrame:
    """A gamma dose, whose spread grows with its mean, and few covariates, one of them two-valued."""
    x1, x2, x3 = rng.binomial(1, 0.4, n), rng.exponential(1, n), rng.uniform(0, 1, n)
    w = (6 + 4 * x1 + 2 * x2 + 4 * x3) * rng.gamma(5, 1 / 5, n)
    y = _saturating(w) + 2 * (x1 - 0.4) + (x2 - 1) + 3 * (x1 * x3 - 0.2) + rng.standard_normal(n)
    return pd.DataFrame({"x1": x1, "x2": x2, "x3": x3, "w": w, "y": y})


def _peaked(dose: np.ndarray) -> np.ndarray:
    return 3 * np.exp(-(dose**2) / 4)


def _spread_only(rng: np.random.Generator, n: int) -> pd.DataFrame:
    """Ten covariates. The first moves the outcome and the dose's spread but not its mean, which should favour
    matching on the variance.
    """
    x = rng.standard_normal((n, 10))
    w = 0.25 * x[:, 1:].sum(axis=1) + 1.5 * np.exp(0.4 * x[:, 0]) * rng.standard_normal(n)
    y = _peaked(w) + 2 * x[:, 0] + 0.3 * x[:, 1:].sum(axis=1) + x[:, 0] * x[:, 1] + rng.standard_normal(n)
    return covariate_frame(x).assign(w=w, y=y)


POSTER = {str(theta): Setting(partial(simulate_poster, theta=theta), 200, true_curve, VARIANCE) for theta in THETAS}
SETTINGS = POSTER | {
    "skewed": Setting(_skewed, 1000, _saturating, gv.variance.Power()),
    "spread only": Setting(_spread_only, 2000, _peaked, "~ x1"),
}


# The simulations

MATCHING = ("standard", "variance_metric", "variance_caliper")

# From a data set to each method's name, design and outcome.
type Methods = Callable[[Setting, pd.DataFrame], Iterator[tuple[str, Any, str]]]


def _fit(data: pd.DataFrame, variance: Any) -> gv.GPSResults:
    terms = " + ".join(data.columns.drop(["w", "y"]))
    return gv.GPSModel.from_formula(f"w ~ {terms}", data, variance=variance).fit()


def _poster_methods(setting: Setting, data: pd.DataFrame) -> Iterator[tuple[str, Any, str]]:
    fit = _fit(data, setting.variance)
    for name, model, method in (
        ("Prev", _fit(data, "~ 1"), "standard"),
        ("Method 1", fit, "variance_metric"),
        ("Method 2", fit, "variance_caliper"),
        ("standard matching", fit, "standard"),
    ):
        yield name, model.match(method=method, gps_weight=(0.6, 1)), "y ~ 1"  # the poster searches λ
    yield "bias-corrected matching", fit.match(), "y"
    yield "doubly robust weighting", fit.weight(), "y"
    yield "default", _fit(data, "auto").weight(), "y"


def _matching_methods(setting: Setting, data: pd.DataFrame) -> Iterator[tuple[str, Any, str]]:
    fit, width = _fit(data, setting.variance), np.ptp(data["w"])
    designs = {method: fit.match(method=method) for method in MATCHING}
    designs["standard, other grid"] = fit.match(
        method="standard", dose_caliper=[width / (2 * levels) for levels in (10, 20, 40)], gps_weight=(0.2, 0.6, 1)
    )
    for name, design in designs.items():
        for outcome in ("y ~ 1", "y"):
            yield name, design, outcome


def _settings(names: Sequence[str]) -> dict[str, Setting]:
    if unknown := set(names) - set(SETTINGS):
        raise gv.InputError(f"settings must be among {list(SETTINGS)}, not {sorted(unknown)}.")
    return {name: SETTINGS[name] for name in names}


def _doses(setting: Setting, full_range: bool) -> pd.DataFrame:
    """The doses at which curves are judged, from a population that is the same for every seed."""
    population = setting.simulate(stream(0), 100_000)["w"]
    if full_range:
        doses = np.linspace(population.min(), population.max(), 200)
        weights = gaussian_kde(population)(doses)
    else:
        doses, weights = np.linspace(population.quantile(0.05), population.quantile(0.95), 50), np.ones(50)
    return pd.DataFrame({"dose": doses, "weight": weights / weights.sum(), "truth": setting.curve(doses)})


def _curves(methods: Methods, setting: Setting, doses: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    data = setting.simulate(rng, setting.n)
    doses = doses[doses["dose"].between(data["w"].min(), data["w"].max())]
    frames = []
    for name, design, outcome in methods(setting, data):
        curve = design.dose_response(outcome, doses=doses["dose"]).summary_frame()
        frames.append(doses.assign(method=name, outcome=outcome, estimate=curve["estimate"].to_numpy()))
    return pd.concat(frames)


def _study(
    methods: Methods, settings: Sequence[str], full_range: bool, reps: int, seed: int, n_jobs: int | None
) -> pd.DataFrame:
    runs = {
        name: replicate(partial(_curves, methods, s, _doses(s, full_range)), name, reps, seed, n_jobs)
        for name, s in _settings(settings).items()
    }
    return stacked(runs, "setting")


def poster_study(
    *,
    settings: Sequence[str] = tuple(POSTER),
    full_range: bool = False,
    reps: int = 100,
    seed: int = 0,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """The poster's three methods, with this library's beside them.

    "Prev" assumes a constant variance, and "default" lets gpsvar choose one. The others are given its true form.

    Parameters
    ----------
    settings : sequence of str
        Values of θ, such as ``"(0.3, 1.2, 1.2)"``. All of them draw on the same random numbers.
    full_range : bool
        Judge curves over every dose that a data set reaches, weighted by the dose's density, as the poster's
        future study proposes. Otherwise, over 50 equally weighted doses in the central 90%.
    reps, seed, n_jobs : int
        Data sets for each setting, their seed, and the processes that analyse them.

    Examples
    --------
    >>> list(poster_study(settings=["(0.3, 1.2, 1.2)"], reps=1))
    ['setting', 'rep', 'dose', 'weight', 'truth', 'method', 'outcome', 'estimate']
    """
    return _study(_poster_methods, settings, full_range, reps, seed, n_jobs)


def matching_study(
    *, settings: Sequence[str] = tuple(SETTINGS), reps: int = 100, seed: int = 0, n_jobs: int | None = None
) -> pd.DataFrame:
    """The three methods of ``match``, alone and bias-corrected, on the poster's settings and two others.

    Beside them is "standard" with another grid: 10, 20 or 40 levels, and λ of 0.2, 0.6 or 1.
    """
    return _study(_matching_methods, settings, False, reps, seed, n_jobs)


def balance_study(
    *, setting: str = next(iter(POSTER)), reps: int = 100, seed: int = 0, n_jobs: int | None = None
) -> pd.DataFrame:
    """Each covariate's absolute `correlation` with the dose, and `spread_correlation` with its squared deviation.

    There is a row for each data set (`rep`), `method` of `poster_study` and `covariate`.
    """
    chosen = _settings([setting])[setting]

    def sizes(table: pd.DataFrame, stage: str) -> pd.DataFrame:
        names = {stage: "correlation", f"spread_correlation_{stage}": "spread_correlation"}
        return table[list(names)].rename(columns=names).abs().reset_index()

    def run(rng: np.random.Generator) -> pd.DataFrame:
        methods = _poster_methods(chosen, chosen.simulate(rng, chosen.n))
        tables = {name: design.balance().table for name, design, _ in methods}
        frames = {name: sizes(table, "after") for name, table in tables.items()}
        return stacked({"unadjusted": sizes(tables["Prev"], "before")} | frames, "method")

    return replicate(run, "Balance", reps, seed, n_jobs)


# The applications: two real data sets in which the dose's variance is not constant


@dataclass(frozen=True)
class Application:
    """A question about real data. Curves run between two doses, and are relative to the first."""

    load: Callable[[], pd.DataFrame]
    formula: str
    variance: Any
    outcome: str
    doses: tuple[float, float]
    labels: tuple[str, str]


def load_mroz() -> pd.DataFrame:
    """753 married women in the Panel Study of Income Dynamics (Mroz, 1987), as causaldata ships them.

    `inc` is the family's other income in thousands of dollars, and `lfp` whether the woman was in the labour force.
    """
    data = require("causaldata", extra="examples").Mroz.load_pandas().data
    return data[["lfp", "inc", "k5", "k618", "age", "wc", "hc"]]


APPLICATIONS = {
    "NHEFS": Application(
        lambda: gv.datasets.load_nhefs().query("qsmk == 0"),
        "smkintensity82_71 ~ sex + race + age + C(education) + smokeintensity + smokeyrs + C(exercise)"
        " + C(active) + wt71",
        "~ log(smokeintensity)",
        "wt82_71",
        (0, -15),
        ("Change in cigarettes a day", "Weight gain, against no change (kg)"),
    ),
    "Mroz": Application(
        load_mroz,
        "inc ~ k5 + k618 + age + wc + hc",
        gv.variance.Power(),
        "lfp",
        (10, 30),
        ("Family's other income ($1,000)", "Share in the labour force, against $10,000"),
    ),
}

# Whether the variance is fitted, and the design.
APPLICATION_ANALYSES: dict[str, tuple[bool, Callable[[gv.GPSResults], Any]]] = {
    "weighting, constant variance": (False, gv.GPSResults.weight),
    "weighting, fitted variance": (True, gv.GPSResults.weight),
    "matching, fitted variance": (True, gv.GPSResults.match),
}


def _application_design(application: Application, analysis: str, data: pd.DataFrame) -> tuple[gv.GPSResults, Any]:
    fitted, design = APPLICATION_ANALYSES[analysis]
    variance = application.variance if fitted else "~ 1"
    fit = gv.GPSModel.from_formula(application.formula, data, variance=variance).fit()
    return fit, design(fit)


def _application_curve(application: Application, design: Any) -> pd.DataFrame:
    doses = np.linspace(*application.doses, 21)
    return design.dose_response(application.outcome, doses=doses, reference=doses[0]).summary_frame()


def _application_estimates(application: Application, analysis: str, data: pd.DataFrame) -> pd.Series:
    return _application_curve(application, _application_design(application, analysis, data)[1])["estimate"]


def application_study(*, reps: int = 200, seed: int = 0, n_jobs: int | None = None) -> pd.DataFrame:
    """Doubly robust curves with a constant and a fitted variance, on NHEFS and on Mroz's data.

    There is a row for each `data` set, `analysis` and `dose`. Beside the curve's `std_err` is `bootstrap_se`, from
    `reps` repeats of the whole analysis. The other columns describe the treatment model and the design.
    """

    def analyse(application: Application, analysis: str) -> pd.DataFrame:
        data = application.load()
        fit, design = _application_design(application, analysis, data)
        balance = design.balance()
        repeats = gv.bootstrap(
            partial(_application_estimates, application, analysis), data, reps=reps, seed=seed, n_jobs=n_jobs
        )
        curve = _application_curve(application, design)[["estimate", "std_err", "ci_lower", "ci_upper"]]
        return (
            curve.rename_axis("dose")
            .reset_index()
            .assign(
                bootstrap_se=repeats.summary_frame()["std_err"].to_numpy(),
                aic=fit.aic,
                variance_pvalue=fit.test_variance().pvalue,
                ess=design.ess,
                correlation=balance.max_abs,
                spread_correlation=balance.table["spread_correlation_after"].abs().max(),
            )
        )

    frames = {
        name: stacked({analysis: analyse(application, analysis) for analysis in APPLICATION_ANALYSES}, "analysis")
        for name, application in APPLICATIONS.items()
    }
    return stacked(frames, "data")


def application_table(runs: pd.DataFrame) -> pd.DataFrame:
    """Each analysis at the dose furthest from its reference."""
    return runs.groupby(["data", "analysis"], sort=False).last().drop(columns=["ci_lower", "ci_upper"])


# The simulations' tables, with Monte Carlo errors


def metric_table(runs: pd.DataFrame) -> pd.DataFrame:
    """The poster's two metrics, for each setting and method.

    `bias` is the mean over doses of the absolute bias, and `rmse` that of the root mean squared error, which the
    poster calls MSE. Each dose counts over the data sets that reach it. `rmse_gap` is the excess over the first
    method's, on the same data sets. The columns that end in ``_se`` are jackknife Monte Carlo errors.
    """
    rows = {}
    for setting, frame in runs.groupby("setting", sort=False):
        metrics = {method: _metrics(part) for method, part in frame.groupby("method", sort=False)}
        baseline = next(iter(metrics.values()))[1]
        for method, (bias, rmse) in metrics.items():
            row = {}
            for name, values in {"bias": bias, "rmse": rmse, "rmse_gap": rmse - baseline}.items():
                row[name], row[f"{name}_se"] = values[0], _jackknife_error(values[1:])
            rows[setting, method] = row
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["setting", "method"])


def matching_table(runs: pd.DataFrame) -> pd.DataFrame:
    """`metric_table` for matching alone, and for bias-corrected matching."""
    outcomes = {"alone": "y ~ 1", "corrected": "y"}
    tables = {name: metric_table(runs[runs["outcome"] == outcome]) for name, outcome in outcomes.items()}
    return pd.concat(tables, names=["matching"])


def _metrics(runs: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Bias and RMSE: first over all the data sets, then, if there are several, without each in turn."""
    errors = (runs["estimate"] - runs["truth"]).set_axis(pd.MultiIndex.from_frame(runs[["rep", "dose"]])).unstack()
    reached, values = errors.notna().to_numpy(float), errors.fillna(0).to_numpy()

    def sums(terms: np.ndarray) -> np.ndarray:
        total = terms.sum(axis=0, keepdims=True)
        return np.vstack([total, total - terms]) if len(terms) > 1 else total

    counts = sums(reached)
    weights = runs.groupby("dose")["weight"].first().to_numpy() * (counts > 0)
    mean, square = (sums(terms) / np.maximum(counts, 1) for terms in (values, values**2))
    return np.average(np.abs(mean), 1, weights), np.average(np.sqrt(square), 1, weights)


def _jackknife_error(left_out: np.ndarray) -> float:
    return float(np.sqrt((len(left_out) - 1) * left_out.var())) if len(left_out) else np.nan


def balance_table(runs: pd.DataFrame) -> pd.DataFrame:
    """Each method's mean absolute correlations, over covariates and data sets, with their Monte Carlo errors."""
    measures = ["correlation", "spread_correlation"]
    groups = runs.groupby(["method", "rep"], sort=False)[measures].mean().groupby("method", sort=False)
    return groups.mean().join(groups.sem().add_suffix("_se")).sort_index(axis=1)


# The figures

SHAPES = "os^vDPX"  # so that methods differ in more than colour


def plot_metrics(table: pd.DataFrame, *, ax: Any = None) -> Figure:
    """Each method's bias and RMSE in each setting, with bars of two Monte Carlo errors."""
    settings, methods = (table.index.unique(level) for level in ("setting", "method"))
    figure, axes = panels(ax, 2, size=(4.4, 1.8 + 0.075 * len(table)))
    for each, name, label in zip(axes, ("bias", "rmse"), ("Absolute bias", "Root mean squared error"), strict=True):
        rows = _dodged(each, settings, len(methods))
        for method, row, colour, shape in zip(methods, rows, cycle(PALETTE), cycle(SHAPES)):
            part = table.xs(method, level="method")
            errors = 2 * part[f"{name}_se"].fillna(0)
            each.errorbar(part[name], row, xerr=errors, fmt=shape, color=colour, ms=4, lw=1, label=_title(method))
        each.set(xlabel=label, xlim=(0, None))
    axes[0].set_ylabel("Setting (θ₁, θ₂, θ₃)")
    axes[1].set_yticklabels([])
    _legend(figure, axes[0])
    return figure


def plot_balance(runs: pd.DataFrame, *, ax: Any = None) -> Figure:
    """Each covariate's median absolute correlation under each method, with bars between the quartiles."""
    labels = {"correlation": "the dose", "spread_correlation": "its squared deviation"}
    covariates, methods = runs["covariate"].unique(), runs["method"].unique()
    figure, axes = panels(ax, 2, size=(4.4, 1.8 + 0.075 * len(covariates) * len(methods)))
    for each, (name, label) in zip(axes, labels.items(), strict=True):
        rows = _dodged(each, covariates, len(methods))
        for method, row, colour, shape in zip(methods, rows, cycle((GREY, *PALETTE)), cycle("*" + SHAPES)):
            groups = runs[runs["method"] == method].groupby("covariate", sort=False)[name]
            each.hlines(row, groups.quantile(0.25), groups.quantile(0.75), color=colour, linewidth=1)
            each.plot(groups.median(), row, shape, color=colour, ms=4, clip_on=False, label=_title(method))
        each.axvline(0.1, color=GREY, linestyle="--", linewidth=0.8)
        each.set(xlabel=f"Absolute correlation with {label}", xlim=(0, None))
    axes[1].set_yticklabels([])
    _legend(figure, axes[0])
    return figure


def plot_applications(runs: pd.DataFrame, *, ax: Any = None) -> Figure:
    """For each data set, the curve of each analysis in its 95% interval."""
    parts = runs.groupby("data", sort=False)
    figure, axes = panels(ax, parts.ngroups, size=(4.4, 4))
    for each, (name, part) in zip(axes, parts, strict=True):
        each.axhline(0, color=GREY, linewidth=0.8)
        for (analysis, curve), colour in zip(part.groupby("analysis", sort=False), cycle(PALETTE)):
            each.plot(curve["dose"], curve["estimate"], color=colour, linewidth=2, label=_title(analysis))
            each.plot(curve["dose"], curve[["ci_lower", "ci_upper"]], color=colour, linewidth=0.8, linestyle=":")
        dose, outcome = APPLICATIONS[name].labels
        each.set(title=name, xlabel=literal(dose), ylabel=literal(outcome))
    axes[0].plot([], [], color=GREY, linewidth=0.8, linestyle=":", label="95% intervals")
    _legend(figure, axes[0])
    return figure


def _title(name: str) -> str:
    return (name[0].upper() + name[1:]).replace("_", " ")


def _dodged(ax: Axes, groups: Any, count: int) -> np.ndarray:
    """Lay out a band for each group, top down. Row k of the result has the height of member k in each."""
    bands = np.arange(len(groups))
    for band in bands[::2]:
        ax.axhspan(band - 0.5, band + 0.5, color="0.95", zorder=0, linewidth=0)
    ax.set_yticks(bands, list(groups))
    ax.tick_params(axis="y", length=0)
    ax.set_ylim(len(groups) - 0.5, -0.5)
    return bands + np.linspace(-0.5, 0.5, count + 2)[1:-1, None]


def _legend(figure: Figure, ax: Axes) -> None:
    figure.legend(*ax.get_legend_handles_labels(), frameon=False, ncols=4, loc="outside upper center", fontsize="small")


# The figures that the command saves, by name


def metric_figures(runs: pd.DataFrame) -> dict[str, Figure]:
    return {"metrics": plot_metrics(metric_table(runs))}


def matching_figures(runs: pd.DataFrame) -> dict[str, Figure]:
    table = matching_table(runs)
    return {name: plot_metrics(table.loc[name]) for name in table.index.unique("matching")}
