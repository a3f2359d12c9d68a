"""The mean outcome had everyone in the target population been treated, or not, with its influence values."""

from dataclasses import dataclass

import numpy as np

from gpsvar.data.errors import InputError, counted
from gpsvar.data.learner import training_folds
from gpsvar.data.records import ArmWeighting, Outcome
from gpsvar.effects.outcome_model import fit_outcome_model
from gpsvar.inference.influence import Regression
from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray
from gpsvar.numerics.families import GAUSSIAN, LOGIT
from gpsvar.numerics.folds import fit_folds, predict_folds
from gpsvar.numerics.glm import fit_glm
from gpsvar.numerics.logits import safe_logit
from gpsvar.numerics.moments import effective_sample_size

ARMS = {1: "treated", 0: "control"}
SMALL_ARM = 100  # an effective size below which intervals are known to run short
FEW_CLUSTERS = 20
ROWS_PER_PARAMETER = 10  # with fewer, an outcome model's residuals are much smaller than its errors
_TOO_NARROW = ", so intervals may be too narrow."


@dataclass(frozen=True, eq=False)
class ArmMeans:
    values: FloatArray  # treated, then control, on the link scale
    influence: FloatArray  # with a row for each that the treatment model was fitted to
    sizes: FloatArray  # the effective sample sizes
    clusters: FloatArray  # the number that each mean's error rests on; infinite for independent rows
    notes: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class _Fitted:
    """An arm's outcome model, predicted for every row."""

    mean: FloatArray
    description: str | None = None
    regression: Regression | None = None  # None if it is held fixed
    slope: FloatArray | None = None  # of the mean in η
    shortfall: FloatArray | float = 0  # what each residual would gain had its row been left out of the fit


def arm_means(design: ArmWeighting, outcome: Outcome) -> ArmMeans:
    """For each arm, link(mean) = link(P) + link(O) − link(E).

    P is the outcome model's mean over the target. O and E are the arm's weighted means of the outcome and of
    its fit. For a Gaussian outcome that is P plus the mean residual; for the others it also stays in range.
    """
    family, y, n = outcome.family, outcome.values, len(design.sample)
    values, sizes, clusters, notes = np.zeros(2), np.zeros(2), np.full(2, np.inf), []
    target = design.target * outcome.person_time
    target /= target.sum()
    direct, gradient = np.zeros((n, 2), order="F"), np.zeros((n, 2), order="F")
    for k, (arm, name) in enumerate(ARMS.items()):
        rows = (design.sample.treatment == arm) & outcome.observed
        weights = design.weights * outcome.person_time * rows
        _check_arm(name, outcome, weights > 0)
        weights /= weights.sum()
        sizes[k] = effective_sample_size(weights)
        if sizes[k] < SMALL_ARM:
            notes.append(f"The effective sample size of the {name} arm is small, {sizes[k]:.0f}{_TOO_NARROW}")
        if design.sample.clusters is not None:
            clusters[k] = _clusters_behind(name, design.sample.clusters, weights)
            if clusters[k] < FEW_CLUSTERS:
                notes.append(f"The {name} arm is in only {clusters[k]:.0f} clusters{_TOO_NARROW}")
        observed = np.asarray(weights @ y)
        values[k] = family.link(observed)
        by_weight, by_target = weights * (y - observed) / family.slope(values[k]), np.zeros(n)

        # For the arm that is the target population itself, P and E would cancel.
        if not np.allclose(weights, target, rtol=1e-12, atol=0) and (fitted := _outcome_model(design, outcome, rows)):
            predicted, expected = means = np.array([target @ fitted.mean, weights @ fitted.mean])
            if outcome.covariates is None:  # the model serves the standard error alone
                links = values[[k, k]]
            else:
                links = family.link(means)
                values[k] += links[0] - links[1]
                notes.append(f"The outcome model of the {name} arm {fitted.description}.")
            on_target, on_weights = target / family.slope(links[0]), weights / family.slope(links[1])
            by_target = on_target * (fitted.mean - predicted)
            by_weight -= on_weights * (fitted.mean - expected - fitted.shortfall)
            if fitted.regression is not None:
                direct[:, [k]] = fitted.regression.backward(((on_target - on_weights) * fitted.slope)[:, None])[0]
        own, gradient[:, k] = design.dependence.backward(arm, by_weight, by_target)
        direct[:, k] += own

    # Bias-corrected matching is held fixed: its slopes stand in only for an estimate with no outcome model.
    fixed = design.dependence.weight_slope is None or (design.matched and outcome.covariates is not None)
    influence = design.fit.chain.influence(design.sample.rows, direct, None if fixed else gradient)
    return ArmMeans(values, influence, sizes, clusters, tuple(notes))


def _check_arm(name: str, outcome: Outcome, used: BoolArray) -> None:
    count = np.count_nonzero(used)
    if count < 2:
        raise InputError(
            f"A standard error needs at least two rows in each arm, but the design has {counted(count)} with a "
            f"value of {outcome.name!r} in the {name} arm. Use more data, or a wider caliper or range."
        )
    if outcome.family is not GAUSSIAN:
        seen = outcome.values[used]
        if not seen.any() or (outcome.family is LOGIT and seen.min() == 1):
            raise InputError(
                f"{outcome.name!r} is {seen[0]:g} in all {counted(count)} that the design uses from the {name} "
                "arm, so no honest interval can be formed. Use more data, or an exact method."
            )


def _clusters_behind(name: str, clusters: IntArray, weights: FloatArray) -> int:
    """All the clusters; or where whole clusters are treated, so that the arm is in few of them, its own."""
    own, total = (np.count_nonzero(np.bincount(clusters, w)) for w in (weights, None))
    if own < 2:
        raise InputError(
            f"Clustered errors need each arm in at least two clusters, but the {name} arm is in one, so its "
            "effect cannot be told from that cluster's own. Use more clusters, or cluster on smaller units."
        )
    return int(own if own <= min(total / 2, FEW_CLUSTERS) else total)


def _outcome_model(design: ArmWeighting, outcome: Outcome, rows: BoolArray) -> _Fitted | None:
    sample, family, y = design.sample, outcome.family, outcome.values
    weights = sample.weights * rows
    if outcome.covariates is None:
        if not design.matched:
            return None
        # Held fixed, matches would count as noise all of the outcome that the score explains.
        logit = safe_logit(design.fit.scores)[0]
        x = np.column_stack([np.ones(len(y)), logit - np.average(logit, weights=weights)])
        return _Fitted(x @ fit_glm(x, y, weights * outcome.person_time, GAUSSIAN).coef)
    if learner := outcome.learner:
        x, fold = outcome.covariates.values, training_folds(learner, sample, outcome.name, y, rows)
        models = fit_folds(
            learner.estimator, x, y, weights * outcome.person_time, fold, seed=learner.seed, n_jobs=learner.n_jobs
        )
        mean = predict_folds(models, x, fold)
        if family is not GAUSSIAN:
            mean = mean.clip(1e-9 * y.max(), 1 - 1e-9 if family is LOGIT else None)
        return _Fitted(mean, f"is a cross-fitted {type(learner.estimator).__name__}, which is held fixed")
    model = fit_outcome_model(outcome, weights, clusters=sample.clusters)
    residuals, description = model.residuals, f"has {model.description}"
    if np.count_nonzero(rows) < ROWS_PER_PARAMETER * model.rank:
        residuals = model.enlarged_residuals(1)
        description += ". That is many terms for its rows, so the errors allow for leverage"
    regression = Regression(model.basis, model.information, model.weights * residuals)
    return _Fitted(
        family.mean(model.eta), description, regression, family.slope(model.eta), residuals - model.residuals
    )
