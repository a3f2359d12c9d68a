"""The mean outcome had everyone in the target population been treated, or not, with its influence values."""

from dataclasses import dataclass

import numpy as np

from gpsvar.data.errors import InputError, counted
from gpsvar.data.records import ArmWeighting, Outcome
from gpsvar.effects.outcome_model import fit_outcome_model
from gpsvar.inference.influence import Regression
from gpsvar.numerics.arrays import BoolArray, FloatArray
from gpsvar.numerics.families import GAUSSIAN, LOGIT
from gpsvar.numerics.folds import assign_folds, fit_folds, predict_folds
from gpsvar.numerics.glm import fit_glm
from gpsvar.numerics.logits import safe_logit

ARMS = {1: "treated", 0: "control"}


@dataclass(frozen=True, eq=False)
class ArmMeans:
    values: FloatArray  # treated, then control, on the link scale
    influence: FloatArray  # with a row for each that the treatment model was fitted to
    notes: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class _Fitted:
    """An arm's outcome model, predicted for every row."""

    mean: FloatArray
    description: str | None = None
    regression: Regression | None = None  # None if it is held fixed
    slope: FloatArray | None = None  # of the mean in η


def arm_means(design: ArmWeighting, outcome: Outcome) -> ArmMeans:
    """For each arm, link(mean) = link(P) + link(O) − link(E).

    P is the outcome model's mean over the target. O and E are the arm's weighted means of the outcome and of
    its fit. For a Gaussian outcome that is P plus the mean residual; for the others it also stays in range.
    """
    family, y, n = outcome.family, outcome.values, len(design.sample)
    values, notes = np.zeros(2), []
    direct, gradient = np.zeros((n, 2), order="F"), np.zeros((n, 2), order="F")
    for k, (arm, name) in enumerate(ARMS.items()):
        rows = (design.sample.treatment == arm) & outcome.observed
        weights = design.weights * outcome.person_time * rows
        _check_arm(name, outcome, weights > 0)
        weights /= weights.sum()
        observed = np.asarray(weights @ y)
        values[k] = family.link(observed)
        by_weight, by_target = weights * (y - observed) / family.slope(values[k]), np.zeros(n)

        if fitted := _outcome_model(design, outcome, rows):
            target = design.target * outcome.person_time
            target /= target.sum()
            predicted, expected = means = np.array([target @ fitted.mean, weights @ fitted.mean])
            if outcome.covariates is None:  # the model serves the standard error alone
                target, weights = (shares / family.slope(values[k]) for shares in (target, weights))
            else:
                links = family.link(means)
                values[k] += links[0] - links[1]
                target, weights = target / family.slope(links[0]), weights / family.slope(links[1])
                notes.append(f"The outcome model of the {name} arm {fitted.description}.")
            by_target = target * (fitted.mean - predicted)
            by_weight -= weights * (fitted.mean - expected)
            if fitted.regression is not None:
                direct[:, [k]] = fitted.regression.backward(((target - weights) * fitted.slope)[:, None])[0]
        own, gradient[:, k] = design.dependence.backward(arm, by_weight, by_target)
        direct[:, k] += own

    # Bias-corrected matching is held fixed: its slopes stand in only for an estimate with no outcome model.
    fixed = design.dependence.weight_slope is None or (design.matched and outcome.covariates is not None)
    influence = design.fit.chain.influence(design.sample.rows, direct, None if fixed else gradient)
    return ArmMeans(values, influence, tuple(notes))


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
        x, fold = (
            outcome.covariates.values,
            assign_folds(len(y), learner.folds, learner.seed, sample.clusters, rows * (1.0 + (y > 0))),
        )
        models = fit_folds(
            learner.estimator, x, y, weights * outcome.person_time, fold, seed=learner.seed, n_jobs=learner.n_jobs
        )
        mean = predict_folds(models, x, fold)
        if family is not GAUSSIAN:
            mean = mean.clip(1e-9 * y.max(), 1 - 1e-9 if family is LOGIT else None)
        return _Fitted(mean, f"is a cross-fitted {type(learner.estimator).__name__}, which is held fixed")
    model = fit_outcome_model(outcome, weights)
    mean = family.mean(model.eta)
    regression = Regression(model.basis, model.information, model.weights * (y - mean))
    return _Fitted(mean, f"has {model.description}", regression, family.slope(model.eta))
