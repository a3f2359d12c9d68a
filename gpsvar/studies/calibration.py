"""The experiments in the appendix of Gutman, Karavani and Shimoni's paper on calibrating propensity scores.

Most return *runs*: a row for each data set (`rep`), source of `scores`, `calibration` and `estimator`. Each row
has the calibration error (`ici`), the absolute `error` of the effect and the largest absolute standardized mean
difference (`imbalance`), as columns that end in ``_before`` and ``_after``.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, logit
lazy from matplotlib import colormaps
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure
lazy from matplotlib.lines import Line2D

import gpsvar as gv
from gpsvar.data.errors import listed, require
from gpsvar.report.plots.canvas import BLUE, GREY, ORANGE, PALETTE, panels
from gpsvar.studies.runner import collect, replicate, stacked, stream

# The data

ACIC_INSTANCES = 10


@dataclass(frozen=True, eq=False)
class Case:
    """A frame with a treatment `a` and an outcome `y`, the covariates that models may see, and the true ATE."""

    data: pd.DataFrame
    covariates: list[str]
    effect: float

    @property
    def formula(self) -> str:
        return f"a ~ {' + '.join(self.covariates)}"


def simulate_binary(rng: np.random.Generator, n: int = 10_000) -> Case:
    """Four normal confounders and an effect of 5. The column `score` is the true probability of treatment.

    Examples
    --------
    >>> list(simulate_binary(np.random.default_rng(0), 100).data)
    ['x1', 'x2', 'x3', 'x4', 'score', 'a', 'y']
    """
    names, effect = ["x1", "x2", "x3", "x4"], 5.0
    x = rng.normal(0, 3, (n, 4))
    score = expit(x @ [-0.1, 0.05, 0.2, -0.05] + rng.normal(0, 0.5, n))
    a = rng.binomial(1, score)
    y = effect * a + x @ [1.2, 3.6, 1.2, 1.2] + rng.normal(0, 0.5, n)
    return Case(pd.DataFrame(x, columns=names).assign(score=score, a=a, y=y), names, effect)


def views(case: Case, rng: np.random.Generator) -> dict[str, Case]:
    """The same units with x1 observed, hidden, or measured with an error of mean 0 or 2 and sd 2."""

    def proxy(shift: float) -> Case:
        return replace(case, data=case.data.assign(x1=case.data["x1"] + rng.normal(shift, 2, len(case.data))))

    return {
        "observed": case,
        "hidden": replace(case, covariates=case.covariates[1:]),
        "noisy proxy": proxy(0),
        "shifted proxy": proxy(2),
    }


def load_acic(folder: str | Path, instance: int) -> Case:
    """One of the ten data sets of the 2016 Atlantic Causal Inference Conference that causallib ships.

    They have real covariates, and a simulated treatment and outcome (Dorie, Hill, Shalit, Scott and Cervone, 2019).
    Levels with under 50 rows are pooled: some fall in one arm by chance, and gpsvar then refuses an ATE.
    """
    paths = Path(folder, "x.csv"), Path(folder, f"zymu_{instance}.csv")
    if absent := [path.name for path in paths if not path.is_file()]:
        raise gv.InputError(
            f"The folder must hold x.csv and zymu_1.csv to zymu_{ACIC_INSTANCES}.csv, but {folder} lacks {absent[0]}. "
            "They are in causallib's wheel, under datasets/data/acic_challenge_2016."
        )
    x, truth = map(pd.read_csv, paths)
    if not {"z", "y0", "y1", "mu0", "mu1"} <= set(truth) or len(truth) != len(x):
        raise gv.InputError(
            f"{paths[1]} must have the columns z, y0, y1, mu0 and mu1, and the {len(x):,} rows of x.csv. It has "
            f"{listed(truth)}, and {len(truth):,} rows. Pass causallib's files as they are."
        )
    for name in x.select_dtypes(exclude="number"):
        x[name] = x[name].where(x[name].map(x[name].value_counts()) >= 50, "rare")
    data = x.assign(a=truth["z"], y=truth["y1"].where(truth["z"] == 1, truth["y0"]))
    return Case(data, list(x), float((truth["mu1"] - truth["mu0"]).mean()))


# The learners

LEARNERS = ("logistic", "lasso", "ridge", "boosted trees", "random forest")


def _candidates(deep: bool) -> dict[str, tuple[Any, dict[str, Sequence[float]]]]:
    """Each learner with its grid. As in the paper, trees are small for the simulation and `deep` for ACIC."""
    linear, ensemble, pipeline, preprocessing = (
        require(f"sklearn.{name}", extra="ml") for name in ("linear_model", "ensemble", "pipeline", "preprocessing")
    )

    def logistic(**options: Any) -> Any:
        model = linear.LogisticRegression(max_iter=1000, **options)
        return pipeline.Pipeline([("scale", preprocessing.StandardScaler()), ("model", model)])

    # scikit-learn 1.8 replaced `penalty` with `l1_ratio`, and 1.10 replaced `C` with its inverse, and liblinear.
    defaults = linear.LogisticRegression().get_params()
    l1 = {"penalty": "l1"} if defaults["l1_ratio"] is None else {"l1_ratio": 1}
    strength, power, solver = ("alpha", -1, "newton-cd") if "alpha" in defaults else ("C", 1, "liblinear")
    penalties: dict[str, Sequence[float]] = {f"model__{strength}": [c**power for c in (0.001, 0.01, 0.1, 1)]}
    boosting = ensemble.HistGradientBoostingClassifier(max_iter=100 if deep else 15, early_stopping=False)
    forest = ensemble.RandomForestClassifier(50)
    return {
        "logistic": (logistic(**{strength: 1e8**power}), {}),
        "lasso": (logistic(solver=solver, **l1), penalties),
        "ridge": (logistic(), penalties),
        "boosted trees": (boosting, {"max_depth": (1, 2, 3, 4)}),
        "random forest": (forest, {"max_depth": (5, 10, 20) if deep else (1, 2, 3)}),
    }


def learned_scores(
    case: Case, names: Sequence[str], folds: int, rng: np.random.Generator, *, deep: bool = False
) -> dict[str, Any]:
    """Each learner's out-of-fold scores, at the setting of its grid with the best three-fold Brier score.

    The setting is chosen once, and not again within each fold, which would cost ten times as much.
    """
    search = require("sklearn.model_selection", extra="ml").GridSearchCV
    candidates, seed = _candidates(deep), int(rng.integers(2**31))
    if unknown := set(names) - set(candidates):
        raise gv.InputError(f"learners must be among {list(candidates)}, not {sorted(unknown)}.")
    x, scores = pd.get_dummies(case.data[case.covariates]).to_numpy(float), {}
    for name in names:
        learner, grid = candidates[name]
        learner.set_params(**{key: seed for key in learner.get_params() if key.endswith("random_state")})
        if grid:
            best = search(learner, grid, scoring="neg_brier_score", cv=3, refit=False).fit(x, case.data["a"])
            learner.set_params(**best.best_params_)
        scores[name] = gv.cross_fit(case.formula, case.data, learner, folds=folds, seed=seed)
    return scores


# The experiments

GAMMAS = (2, 1.75, 1.5, 1, 0.75, 0.5, 0.25)
PAPER_IPW = "unnormalised IPW"
# The paper's calibration error uses lowess with statsmodels' default of three robustness iterations.
PAPER_ITERATIONS = 3

# From scores to a design and its estimate.
type Estimator = Callable[[Case, Any], tuple[Any, float]]


def _horvitz_thompson(case: Case, scores: Any) -> tuple[Any, float]:
    design = scores.weight()
    return design, float((design.weights * (2 * case.data["a"] - 1) * case.data["y"]).mean())


def _effect(design: Any, outcome: str = "y ~ 1") -> tuple[Any, float]:
    return design, design.effect(outcome).estimate


def _strata(count: int, cut: str, case: Case, scores: Any) -> tuple[Any, float]:
    if cut == "range":  # equal intervals between the smallest score and the largest
        low, high = scores.scores.min(), scores.scores.max()
        scores = gv.from_scores(case.formula, case.data, (scores.scores - low) / (high - low))
    return _effect(scores.stratify(strata=count, cut="quantile" if cut == "quantile" else "interval"))


WEIGHTING: dict[str, Estimator] = {
    PAPER_IPW: _horvitz_thompson,
    "normalised IPW": lambda case, scores: _effect(scores.weight()),
    "doubly robust": lambda case, scores: _effect(scores.weight(), "y"),
}
COARSENING: dict[str, Estimator] = {
    "matching": lambda case, scores: _effect(scores.match(distance="score")),
    **{
        f"{count} {cut} strata": partial(_strata, count, cut)
        for cut in ("quantile", "range", "interval")
        for count in (10, 20, 30)
    },
}


def _deformed(case: Case, gammas: Iterable[float] = GAMMAS) -> dict[str, Any]:
    true = logit(case.data["score"])
    return {f"γ = {g:g}": gv.from_scores(case.formula, case.data, expit(g * true)) for g in gammas}


def _compare(
    case: Case,
    sources: Mapping[str, Any],
    estimators: Mapping[str, Estimator],
    calibrations: Sequence[str] = ("platt",),
    robust_iterations: int = PAPER_ITERATIONS,
) -> pd.DataFrame:
    """One data set's runs."""

    def measure(scores: Any, stage: str) -> list[dict[str, float]]:
        ici = scores.check_calibration(robust_iterations=robust_iterations).ici
        return [
            {
                f"ici_{stage}": ici,
                f"error_{stage}": abs(estimate - case.effect),
                f"imbalance_{stage}": design.balance().max_abs,
            }
            for design, estimate in (estimator(case, scores) for estimator in estimators.values())
        ]

    rows = []
    for source, scores in sources.items():
        raw = measure(scores, "before")
        for method in calibrations:
            calibrated = measure(scores.calibrate(method), "after")
            for name, before, after in zip(estimators, raw, calibrated, strict=True):
                rows.append({"scores": source, "calibration": method, "estimator": name, **before, **after})
    return pd.DataFrame(rows)


def deformation_study(*, n: int = 10_000, reps: int = 1000, seed: int = 0, n_jobs: int | None = None) -> pd.DataFrame:
    """Bend the true score e to expit(γ·logit e), and calibrate it back (section B).

    `slope_table` turns these runs into eTable 1.

    Examples
    --------
    >>> runs = deformation_study(n=2000, reps=2).query("scores == 'γ = 0.25'")
    >>> bool((runs["ici_after"] < runs["ici_before"]).all())
    True
    """

    def run(rng: np.random.Generator) -> pd.DataFrame:
        case = simulate_binary(rng, n)
        return _compare(case, _deformed(case), {PAPER_IPW: _horvitz_thompson})

    return replicate(run, "Deformation", reps, seed, n_jobs)


def learner_study(
    *,
    learners: Sequence[str] = LEARNERS,
    folds: int = 10,
    n: int = 10_000,
    reps: int = 20,
    seed: int = 0,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Weight by learners' scores, with x1 observed, hidden or measured with error (sections D, F and G).

    The runs have a further column, `setting`. Beside the paper's unnormalised IPW and `platt` calibration stand
    this library's estimators and its default calibration, `logit`.
    """

    def run(rng: np.random.Generator) -> pd.DataFrame:
        frames = {
            setting: _compare(case, learned_scores(case, learners, folds, rng), WEIGHTING, ("platt", "logit"))
            for setting, case in views(simulate_binary(rng, n), rng).items()
        }
        return stacked(frames, "setting")

    return replicate(run, "Learners", reps, seed, n_jobs)


def design_study(
    *,
    learners: Sequence[str] = LEARNERS,
    folds: int = 10,
    n: int = 10_000,
    reps: int = 10,
    seed: int = 0,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Match and stratify on learners' scores and on deformed ones (section E).

    Strata are cut at quantiles, into equal parts of the scores' own `range`, or into equal `interval`s of [0, 1].
    """

    def run(rng: np.random.Generator) -> pd.DataFrame:
        case = simulate_binary(rng, n)
        return _compare(case, learned_scores(case, learners, folds, rng) | _deformed(case), COARSENING)

    return replicate(run, "Designs", reps, seed, n_jobs)


def acic_study(
    data: str | Path,
    *,
    learners: Sequence[str] = LEARNERS,
    folds: int = 10,
    reps: int = ACIC_INSTANCES,
    seed: int = 0,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Weight by learners' scores on the first `reps` of causallib's ACIC 2016 instances (sections F and G).

    `data` is the folder of its CSV files. The calibration error has no robustness iterations here. A minority is
    treated, and they would be taken for outliers.
    """
    if not 1 <= reps <= ACIC_INSTANCES:
        raise gv.InputError(f"reps must be from 1 to {ACIC_INSTANCES}, the number of instances, not {reps!r}.")

    def run(folder: str | Path, rep: int) -> pd.DataFrame:
        case, rng = load_acic(folder, rep + 1), stream(seed, rep)
        sources = learned_scores(case, learners, folds, rng, deep=True)
        return _compare(case, sources, WEIGHTING, ("platt", "logit"), robust_iterations=0)

    return collect(run, [data], reps, n_jobs, "ACIC").drop(columns="case_number")


def curve_study(
    *,
    learners: Sequence[str] = LEARNERS,
    folds: int = 10,
    n: int = 10_000,
    reps: int = 1,
    seed: int = 0,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """The smoothed share `treated` at each `score`, before and after `platt` calibration (section D).

    The smooth has no robustness iterations, so that calibrated scores lie on the diagonal.
    """

    def curves(scores: Any) -> pd.DataFrame:
        checks = {"before": scores.check_calibration(), "after": scores.calibrate("platt").check_calibration()}
        return stacked({k: check.curve.reset_index().assign(ici=check.ici) for k, check in checks.items()}, "stage")

    def run(rng: np.random.Generator) -> pd.DataFrame:
        case = simulate_binary(rng, n)
        sources = learned_scores(case, learners, folds, rng) | _deformed(case, [2])
        return stacked({name: curves(scores) for name, scores in sources.items()}, "scores")

    return replicate(run, "Curves", reps, seed, n_jobs)


# The tables, with Monte Carlo errors


def slope_table(runs: pd.DataFrame) -> pd.DataFrame:
    """The paper's eTable 1: quartiles of −(change in effect error) / (change in calibration error).

    A slope is negative where the two errors move together.
    """
    slopes = -(runs["error_after"] - runs["error_before"]) / (runs["ici_after"] - runs["ici_before"])
    groups = slopes.groupby(runs["scores"], sort=False)
    table = pd.DataFrame({"q1": groups.quantile(0.25), "median": groups.median(), "q3": groups.quantile(0.75)})
    return table.assign(median_se=groups.agg(_median_error))


def _median_error(values: pd.Series) -> float:
    """The share of values below the true median has a standard error of 1/(2√n). This is it in their units."""
    step = 0.5 / np.sqrt(len(values))
    return float(values.quantile(0.5 + step) - values.quantile(0.5 - step)) / 2


def change_table(runs: pd.DataFrame) -> pd.DataFrame:
    """Each measure's mean before and after calibration.

    `error_se` and `imbalance_se` are the Monte Carlo errors of the change. `helped` is the share of data sets
    in which the effect's error fell by more than rounding.
    """
    keys = [runs[name] for name in ("setting", "estimator", "calibration", "scores") if name in runs]
    columns = {}
    for measure in ("ici", "error", "imbalance"):
        before, after = runs[f"{measure}_before"], runs[f"{measure}_after"]
        for stage in (before, after):
            columns[stage.name] = stage.groupby(keys, sort=False).mean()
        if measure != "ici":
            columns[f"{measure}_se"] = (after - before).groupby(keys, sort=False).sem()
    helped = runs["error_after"] < runs["error_before"] - 1e-9
    table = pd.DataFrame(columns).assign(helped=helped.groupby(keys, sort=False).mean())
    # Rows of one setting, estimator and calibration stand together, in the order in which they were run.
    order = [pd.factorize(table.index.get_level_values(key.name))[0] for key in reversed(keys)]
    return table.iloc[np.lexsort(order)]


def curve_table(curves: pd.DataFrame) -> pd.DataFrame:
    """The mean calibration error of the curves of `curve_study`."""
    each = curves.drop_duplicates(["rep", "scores", "stage"])
    return each.pivot_table("ici", "scores", "stage", sort=False).add_prefix("ici_").rename_axis(columns=None)


# The figures

LABELS = {
    "ici": "Calibration error (ICI)",
    "error": "Absolute error of the effect",
    "imbalance": "Largest standardized difference",
}
MOST_LINES = 10  # data sets drawn for each source of scores
MARKERS = {"before": "s", "after": "o"}


def plot_error_plane(
    runs: pd.DataFrame, *, measure: str = "error", by: str | None = None, log: bool = False, ax: Any = None
) -> Figure:
    """The effect's "error", or the "imbalance", against calibration error, with a line from before to after.

    There is a panel for each value of the column `by`. `log` is for the vertical scale.
    """
    figure, parts, colours = _start(runs, by, ax)
    for axes, part in parts:
        for name, rows in part.groupby("scores", sort=False):
            x, y = (rows[[f"{m}_before", f"{m}_after"]].to_numpy().T for m in ("ici", measure))
            _join(axes, x, y, colours[name])
        axes.set(xlabel=LABELS["ici"], ylabel=LABELS[measure])
    parts[0][0].set(xlim=(0, None), **({"yscale": "log"} if log else {"ylim": (0, None)}))
    _legend(figure, {} if by == "scores" else colours)
    return figure


def plot_slope_graph(runs: pd.DataFrame, *, by: str | None = None, ax: Any = None) -> Figure:
    """Each data set's error before and after calibration, with the sources of scores side by side."""
    figure, parts, colours = _start(runs, by, ax)
    for axes, part in parts:
        for place, (name, rows) in enumerate(part.groupby("scores", sort=False)):
            y = rows[["error_before", "error_after"]].to_numpy().T
            _join(axes, np.broadcast_to([[place - 0.3], [place + 0.3]], y.shape), y, colours[name])
        axes.set(xticks=[], xlabel="Before and after calibration", ylabel=LABELS["error"])
    parts[0][0].set_ylim(0, None)
    _legend(figure, colours)
    return figure


def plot_calibration_curves(curves: pd.DataFrame, *, ax: Any = None) -> Figure:
    """For each source of scores, the share treated against the score, before and after calibration."""
    sources = curves.groupby("scores", sort=False)
    figure, axes = panels(ax, sources.ngroups, size=(2.9, 2.8))
    for each, (name, part) in zip(axes, sources, strict=True):
        each.plot([0, 1], [0, 1], color=GREY, linewidth=0.8, linestyle="--")
        for stage, colour in (("before", ORANGE), ("after", BLUE)):
            rows = part[part["stage"] == stage]
            for _, line in rows.groupby("rep"):
                (drawn,) = each.plot(line["score"], line["treated"], color=colour)
            drawn.set_label(f"{stage.capitalize()}, ICI {rows.groupby('rep')['ici'].first().mean():.3f}")
        each.set(title=_title(name), xlabel="Score", ylabel="Share treated", xlim=(0, 1), ylim=(0, 1))
        each.legend(frameon=False, fontsize="small", loc="upper left", handlelength=1.2)
    return figure


def _title(name: Any) -> str:
    return name if name.startswith("γ") else name[0].upper() + name[1:]


def _start(
    runs: pd.DataFrame, by: str | None, ax: Any
) -> tuple[Figure, list[tuple[Axes, pd.DataFrame]], dict[str, Any]]:
    """The figure, each panel with its rows, and a colour for each source of scores."""
    runs = runs[runs["rep"] < MOST_LINES]
    parts = {"": runs} if by is None else dict(list(runs.groupby(by, sort=False)))
    columns = 2 if len(parts) == 4 else 3
    size = (6.4, 4.2) if len(parts) == 1 else (8.4 / columns + 0.4, 3.2)
    figure, axes = panels(ax, len(parts), columns=columns, size=size)
    for each, name in zip(axes, parts, strict=True):
        each.set_title(name and _title(name))
    for each in axes[1:]:
        each.sharex(axes[0])
        each.sharey(axes[0])
    return figure, list(zip(axes, parts.values(), strict=True)), _colours(runs["scores"].unique())


def _colours(names: Iterable[str]) -> dict[str, Any]:
    """Learners take the palette's. Deformations diverge from grey at γ = 1: blue below it, and orange above."""

    def shade(gamma: float) -> Any:
        if gamma == 1:
            return GREY
        return colormaps["Oranges"](gamma - 1.1) if gamma > 1 else colormaps["Blues"](1.25 - 1.1 * gamma)

    return {
        name: shade(float(name.removeprefix("γ = "))) if name.startswith("γ") else PALETTE[k % len(PALETTE)]
        for k, name in enumerate(names)
    }


def _join(ax: Axes, x: np.ndarray, y: np.ndarray, colour: Any) -> None:
    """Lines from the points in the first row, before, to those in the second, after."""
    ax.plot(x, y, color=colour, linewidth=0.7, alpha=0.6)
    for k, (marker, face) in enumerate(zip(MARKERS.values(), ("white", colour), strict=True)):
        ax.plot(x[k], y[k], marker, color=colour, markerfacecolor=face, markersize=4, clip_on=False, zorder=3)


def _legend(figure: Figure, colours: dict[str, Any]) -> None:
    keys = [Line2D([], [], color=colour, linewidth=3, label=_title(name)) for name, colour in colours.items()]
    keys += [
        Line2D([], [], color="black", linestyle="", marker=marker, markerfacecolor=face, label=stage.capitalize())
        for (stage, marker), face in zip(MARKERS.items(), ("white", "black"), strict=True)
    ]
    figure.legend(handles=keys, frameon=False, loc="outside right center")


# The figures that the command saves, by name


def deformation_figures(runs: pd.DataFrame) -> dict[str, Figure]:
    return {"plane": plot_error_plane(runs), "slopes": plot_slope_graph(runs)}


def weighting_figures(runs: pd.DataFrame, by: str, log: bool = False) -> dict[str, Figure]:
    runs = runs[(runs["calibration"] == "platt") & (runs["estimator"] == PAPER_IPW)]
    return {measure: plot_error_plane(runs, measure=measure, by=by, log=log) for measure in ("error", "imbalance")}


def design_figures(runs: pd.DataFrame) -> dict[str, Figure]:
    runs = runs[runs["estimator"].str.match("matching|10 ")]
    deformed = runs["scores"].str.startswith("γ")
    return {
        "learners": plot_slope_graph(runs[~deformed], by="estimator"),
        "deformed": plot_slope_graph(runs[deformed], by="estimator"),
    }
