"""What a result with one difference can say of hidden confounding."""

from collections.abc import Hashable, Sequence
from functools import partial

import numpy as np
import pandas as pd

from gpsvar.data.errors import InputError, check_number
from gpsvar.data.labels import GivenLabels
from gpsvar.estimators.benchmarks import read_benchmark, shares_of, without
from gpsvar.estimators.e_values import e_values_of
from gpsvar.estimators.sensitivity import Moment, Moments
from gpsvar.inference.estimates import Estimates
from gpsvar.inference.rubin import pooled
from gpsvar.numerics.arrays import FloatArray
from gpsvar.numerics.doses import round_down
from gpsvar.numerics.parallel import one_thread
from gpsvar.results.one_number import OneNumber
from gpsvar.results.sensitivity import Sensitivity, Wording, read_shares, with_scale
from gpsvar.stages import Analysis, Weighting


class Confoundable[Kind: Weighting](OneNumber[Kind]):
    """A subclass gives `_moments` and `_influence`."""

    _TREATMENT_VARIANCE = "the variance of the weights"  # what `treatment_share` is a share of

    @property
    def _cause(self) -> str:
        """What the difference is the effect of."""
        return str(self._treatment)

    def e_value(self, alpha: float = 0.05) -> pd.Series | pd.DataFrame:
        """The E-values of the `estimate`, and of the `limit` nearer to no effect. With several effects, a row each.

        That is the risk ratio that a hidden confounder would need with both the treatment and the outcome to explain
        it away. For a Gaussian outcome, a difference of d standard deviations counts as a ratio of exp(0.91·d).
        The rate ratio of a first event that over 15% have is a hazard ratio, and is first made a risk ratio.
        """
        frame = e_values_of(lambda scale: self._contrast_frame(scale, alpha), [each._parts for each in self._sources])
        return frame.iloc[0].rename("e_value") if self._is_one else frame

    @one_thread
    def sensitivity(
        self,
        outcome_share: float | None = None,
        treatment_share: float | None = None,
        *,
        benchmark: Hashable | Sequence[Hashable] | None = None,
        multiple: float = 1,
    ) -> Sensitivity:
        """Bound the difference under a hidden confounder of some strength.

        Parameters
        ----------
        outcome_share, treatment_share : float
            The shares that it explains of what the covariates leave: of the outcome's variance, and of that of the
            weights. Each is 0.03 by default.
        benchmark : str or list of str, optional
            In their place, measured covariates as strong as it is. Both models are refitted without them.
        multiple : float
            How many times as strong as the benchmark it is.

        Examples
        --------
        >>> import gpsvar as gv
        >>> fit = gv.PropensityModel.from_formula("qsmk ~ age + sex + wt71", gv.datasets.load_nhefs()).fit()
        >>> list(fit.weight().effect("wt82_71").sensitivity(benchmark="age").summary_frame().index)
        ['lower', 'upper']
        """
        check_number("multiple", multiple, 0)
        if (benchmark is None and multiple != 1) or (
            benchmark is not None and (outcome_share, treatment_share) != (None, None)
        ):
            raise InputError(
                "Give the confounder's strength one way: as the two shares, or as benchmark= and multiple=."
            )
        given = read_shares(outcome_share, treatment_share)
        names = None if benchmark is None else read_benchmark(benchmark, self._parts)
        estimates, found = zip(*(source._confounding(names) for source in self._sources), strict=True)
        shares = np.tile(given, (len(estimates[0]), 1)) if names is None else multiple * np.mean(found, axis=0)
        strength = partial(self._strength, names, multiple)
        if shares.max() >= 1:
            raise InputError(
                f"A confounder {strength(None)} would have a share of {shares.max():.2f}, and none can reach 1. Pass a "
                f"multiple= below {round_down(multiple / shares.max(), 2):g}, or another benchmark."
            )
        title = f"the effect of {self._cause} on {self._outcome.name}"
        wording = Wording(title, self._TREATMENT_VARIANCE, strength, self._row_names)
        pools = [pooled(each) for each in zip(*estimates, strict=True)]
        return Sensitivity(pools, shares, None if self._is_one else self._labelled, wording)

    def _strength(self, benchmark: frozenset[Hashable] | None, multiple: float, labels: GivenLabels) -> str | None:
        """Such as "2 times as strong as age"."""
        words, times = self._words(labels), "" if multiple == 1 else f"{multiple:g} times "
        return f"{times}as strong as {' and '.join(sorted(map(words.of, benchmark)))}" if benchmark else None

    def _confounding(self, benchmark: frozenset[Hashable] | None) -> tuple[list[Estimates], FloatArray | None]:
        """For each difference, itself with its σν; and the shares of any benchmark."""
        reported, moments = self._contrasts("difference"), list(map(self._moments, self._parts))
        estimates: list[Estimates] = []
        for part, own in zip(self._parts, moments, strict=True):
            for influence, scale, by_scale in zip(
                self._influence(part).T, own.scale.values, own.scale.influence.T, strict=True
            ):
                one = reported.take(np.array([len(estimates)]))
                estimates.append(with_scale(one, influence, Moment(scale[None], by_scale[:, None]), part.design))
        if benchmark is None:
            return estimates, None
        return estimates, np.vstack(
            list(map(shares_of, moments, map(self._moments, without(self._parts, benchmark)), strict=True))
        )

    def _moments(self, part: Analysis[Kind]) -> Moments:
        """The variances that bound the bias in one subgroup's differences."""
        raise NotImplementedError

    def _influence(self, part: Analysis[Kind]) -> FloatArray:
        """On those differences. It is too large to keep, and so is computed again."""
        raise NotImplementedError

    def _labelled(self, rows: pd.DataFrame) -> pd.DataFrame:
        """A row for each difference, subgroup by subgroup, with its index."""
        return self._groups.rows(rows)
