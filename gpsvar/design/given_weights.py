"""Balance under weights that were made elsewhere."""

from typing import Any

import numpy as np

from gpsvar.data.columns import check_not_negative
from gpsvar.data.errors import InputError, check_number
from gpsvar.data.estimands import Everyone, read_estimand
from gpsvar.data.sample import RowOptions, read_formula
from gpsvar.design.balance import THRESHOLD, Balance, gap_notes
from gpsvar.design.balance_tables import arm_tables, dose_tables
from gpsvar.design.dose_balance import DoseBalance
from gpsvar.numerics.doses import lowest_heap
from gpsvar.numerics.parallel import one_thread
from gpsvar.results.subgroups import Subgroups


@one_thread
def balance(
    formula: str,
    data: Any,
    *,
    weights: Any = None,
    estimand: str = "ATE",
    focal: Any = None,
    treated: Any = None,
    threshold: float = THRESHOLD,
    sampling_weights: Any = None,
    missing: str = "drop",
) -> Balance:
    """Covariate balance under any weights, for two or more arms or for a dose.

    Parameters
    ----------
    formula : str
        ``"treatment ~ covariates"``.
    data : DataFrame
    weights : str, Series or array, optional
        The final weights, with any sampling weights included, as a design's ``weights`` are.
    estimand : {"ATE", "ATT", "ATC", "ATO"}
        For a binary treatment, whose standard deviation the differences are measured in.
    focal : optional
        Among three or more arms, that of the ATT. Write ``C(arm)`` for arms that are numbered, or they are a dose.
    treated : optional
        The treated level, where the column is not 0/1, boolean or yes/no.
    threshold : float
        The largest absolute imbalance that counts as balanced.
    sampling_weights : str, optional
        A column that weights the "before" figures.
    missing : {"drop", "indicator", "raise"}
        With "indicator", a covariate is checked among the rows that have it, and its gaps get a row of their own.

    Examples
    --------
    >>> import gpsvar as gv
    >>> report = gv.balance("qsmk ~ age + sex", gv.datasets.load_nhefs())
    >>> report.table["before"].round(2).to_dict()
    {'age': 0.28, 'sex': -0.16}
    """
    check_number("threshold", threshold, 0)
    options = RowOptions(sampling_weights, missing=missing, treated=treated)
    intake = read_formula(formula, data, options, kinds=("binary", "arms", "dose"), extras={"weights": weights})
    sample = intake.sample
    population = read_estimand(estimand, sample, focal)
    after = intake.extras.get("weights", sample.weights)
    name = weights if isinstance(weights, str) else "weights"
    check_not_negative(name, after, "Weights")
    kept = sample.treatment[after > 0]
    if len(np.unique(kept)) < max(len(sample.levels), 2):
        raise InputError(f"The rows where {name!r} is above zero must differ in {sample.name!r}. Check the weights.")
    if sample.levels:
        tables = arm_tables(sample.covariates, sample, after, population)
    elif isinstance(population, Everyone):
        span, heap = (kept.min(), kept.max()), lowest_heap(sample.treatment)
        tables = dose_tables(DoseBalance(sample.covariates, sample, after, span, heap))
    else:
        raise InputError(
            f"estimand={estimand!r} is for a binary treatment, and {sample.name!r} is a dose. Leave it out."
        )
    notes = [*sample.notes, *gap_notes(sample.covariates)]
    return Balance(Subgroups(None, [None], {None: tables}), sample.name, threshold, notes)
