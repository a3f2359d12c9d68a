"""The treatment's own predictions, which a searched model has as lines that are never shrunk.

A model that is shrunk and searched to predict the outcome leaves out what predicts it weakly, even if that confounds
it strongly. Beside the predictions, the treatment is credited only with what the covariates leave of it (Hahn,
Carvalho, Puelz and He 2018; Hahn, Murray and Carvalho 2020).
"""

from dataclasses import replace

import numpy as np

from gpsvar.data.records import Outcome, Sample
from gpsvar.effects.models.basis import Basis
from gpsvar.effects.models.linear import LinearModel, Training
from gpsvar.effects.models.random_effects import random_columns
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.families import GAUSSIAN, LOGIT
lazy from gpsvar.numerics.search.search import STAGES, search


def with_expected_treatment(sample: Sample, modelled: dict[str, FloatArray]) -> Sample:
    """The sample, with two means of each of its `indicators`: the treatment model's, and a searched one.

    The first shrinks no covariate, and the second finds the bends and products that the formula lacks.
    """
    expected = {f"fitted({name})": mean for name, mean in modelled.items()}
    for name, treatment in sample.indicators.items():
        expected[f"searched({name})"] = _searched(sample, treatment)
    return replace(sample, expected=expected)


def _searched(sample: Sample, treatment: FloatArray) -> FloatArray:
    """The outcome's own search, with the treatment in its place."""
    n, family = len(sample), LOGIT if sample.levels else GAUSSIAN
    covariates = sample.covariates.as_dense(~random_columns(sample.covariates))
    # A search breaks ties by the direction of its outcome, which must not depend on which arm is called the treated.
    flipped = np.sum((treatment - treatment.mean()) ** 3) < 0
    outcome = Outcome(
        sample.name, 1 - treatment if flipped else treatment, np.ones(n, dtype=bool), np.ones(n), family, covariates
    )
    training = Training(replace(sample, treatment=np.zeros(n)), outcome)
    # What these rows do not show, and the outcome's longer search misses too, is too weak to confound.
    found = search(training.variables(), training.data, stages=STAGES[:1])
    fitted = LinearModel(training, Basis(found.variables, found.terms), found.coef, found.penalty).fitted
    return 1 - fitted if flipped else fitted
