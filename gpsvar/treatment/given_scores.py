"""Scores with no equations behind them: a learner's, or those made elsewhere."""

from typing import Any

import numpy as np
import pandas as pd

from gpsvar.data.columns import check_scores
from gpsvar.data.errors import InputError
from gpsvar.data.intake import RowOptions, read_formula
from gpsvar.data.notes import Note, Severity
from gpsvar.data.records import Sample
from gpsvar.description.treatment import Origin
from gpsvar.inference.chain import Chain
from gpsvar.numerics.arrays import FloatArray
from gpsvar.stages import ScoreFit, two_arms
from gpsvar.treatment.binary.scores import GivenScores
from gpsvar.treatment.binary.separation import isolated_by_level, report_isolation
from gpsvar.treatment.multinomial.scores import GivenArms, as_chances
from gpsvar.treatment.refitting import Refit


def held_fixed(
    sample: Sample, chances: FloatArray, source: str, again: Refit | None = None, origin: Origin | None = None
) -> GivenScores | GivenArms:
    isolated, names = isolated_by_level(sample)
    notes = (
        *report_isolation(sample, isolated, names),
        Note(f"Standard errors hold the scores ({source}) fixed.", Severity.DESCRIPTION),
    )
    fit = ScoreFit(sample, chances, Chain(sample), True, isolated, names, notes=notes, without=again)
    fit = fit.made_by(origin or Origin())
    return GivenArms(fit, source) if sample.several_arms else GivenScores(fit, source)


def from_scores(
    formula: str,
    data: Any,
    scores: Any,
    *,
    treated: Any = None,
    sampling_weights: Any = None,
    cluster: Any = None,
    survey_strata: Any = None,
    missing: str = "drop",
) -> Any:
    """Use propensity scores that were made elsewhere.

    Parameters
    ----------
    formula : str
        ``"treatment ~ covariates"``. The covariates serve the balance table and the default outcome model.
    data : DataFrame
    scores : str, Series, array or DataFrame
        Each row's probability of treatment. A Series is aligned on its index. For three or more arms, a frame with a
        column named for each level, or an array with the levels in order.
    treated, sampling_weights, cluster, survey_strata, missing
        As for :meth:`PropensityModel.from_formula`.

    Examples
    --------
    >>> import gpsvar as gv
    >>> data = gv.datasets.load_nhefs()
    >>> scores = gv.from_scores("qsmk ~ age + sex", data, data["age"] / 100)
    >>> round(float(scores.calibrate().scores.mean()), 4) == round(float(data["qsmk"].mean()), 4)
    True
    """
    if scores is None:
        raise InputError("from_scores needs scores: a column name, a Series or an array.")
    options = RowOptions(sampling_weights, cluster, survey_strata, missing, treated)
    if np.ndim(scores) == 2 and np.shape(scores)[1] > 1:
        frame = scores if isinstance(scores, pd.DataFrame) else pd.DataFrame(np.asarray(scores))
        roles = {f"scores[{name!r}]": name for name in frame.columns}
        columns = {role: frame[name] if frame is scores else frame[name].to_numpy() for role, name in roles.items()}
        intake = read_formula(formula, data, options, kinds=("arms",), extras=columns)
        sample, chances = (
            intake.sample,
            as_chances(intake.sample, {name: intake.extras[role] for role, name in roles.items()}),
        )
        for arm in sample.levels:
            _check_direction(sample.one_against_rest(arm), chances[:, arm], "Check that each column is its level's.")
        return held_fixed(sample, chances, "made elsewhere")
    intake = read_formula(formula, data, options, kinds=("binary",), extras={"scores": scores})
    values = intake.extras["scores"]
    check_scores(scores if isinstance(scores, str) else "scores", values)
    _check_direction(
        intake.sample, values, "If they are chances of being a control, pass 1 - scores, or change treated=."
    )
    return held_fixed(intake.sample, two_arms(values), "made elsewhere")


def _check_direction(sample: Sample, scores: FloatArray, remedy: str) -> None:
    """Refuse scores that are lower in the treated by several standard errors."""
    means = [np.average(scores, weights=sample.weights * (sample.treatment == arm)) for arm in (0, 1)]
    if means[0] - means[1] > 1e-9 + 4 * scores.std() / np.sqrt(np.bincount(sample.treatment.astype(int)).min()):
        raise InputError(
            f"Scores are chances of treatment, but those of {sample.name!r} average {means[1]:.3g} in the treated and "
            f"{means[0]:.3g} in the controls. {remedy}"
        )
