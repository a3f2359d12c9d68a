"""The search itself: rounds that fit the terms, propose others, and step through them.

A model always has a constant, the treatment, and under two ridges each covariate's line and its product with the
treatment. A further term enters if its score statistic passes its entry threshold. Terms that nearly entered are kept
too, much shrunk, in place of an average over models. Large data are searched on a subsample, in two stages.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray, blocks, over
from gpsvar.numerics.families import GAUSSIAN, LOGIT
from gpsvar.numerics.glm import WEAK_PRIOR, Observations, fit_glm
from gpsvar.numerics.moments import mean_and_sd
from gpsvar.numerics.progress import working
from gpsvar.numerics.splines import LinearSpline
from gpsvar.outcome.mars.candidates import LEAST_SUPPORT, Knots, Proposals
from gpsvar.outcome.mars.stepwise import TERM, Stepwise, entry_thresholds
from gpsvar.outcome.mars.working_fit import Ridge, WorkingFit
from gpsvar.outcome.terms import ABOVE, BELOW, TREATMENT, Piece, Product, Variables

ROUNDS = 15
MOST_TRIED = 60  # candidates in a round
MOST_NEW = 20  # terms in a round, after which the knots are sought afresh
ROWS_PER_TERM = 8  # test_a_search_adds_at_most_one_term_for_eight_rows
# The most rows of a first search, and of a second that starts where it ended
# (test_a_second_stage_finds_what_the_first_has_too_few_rows_for).
STAGES = (20_000, 250_000)
MOST_CELLS = 2e7  # rows times variables, so that wider data are searched on fewer rows
RUNNERS_UP = 40
LEAST_ODDS = 0.01  # of a runner-up. It limits the work: one with less is a column that is shrunk to nothing
TIE_BREAK = 1e-6  # a share of the information, as two predictions of the treatment may be all but the same
EXACT = 1e-8  # the share of the outcome's variance that the least ridge may leave of an exact fit
# Standard deviations, beyond which a residual counts for no more in proposing terms
# (test_a_few_far_residuals_do_not_mask_the_search).
FAR = 4
# The share of a column that the others must leave. One that they nearly make up would get a vast coefficient, and
# wild values on rows not fitted (test_two_measures_of_one_covariate_give_no_vast_coefficients).
LEAST_LEFT = 1e-4

type Spline = Callable[[FloatArray], FloatArray]


@dataclass(frozen=True, eq=False)
class Found:
    """The terms of a model. Each array has an entry for each of them, and then for each further column."""

    variables: Variables
    terms: tuple[Product, ...]
    chosen: tuple[Product, ...]  # those of them that reached their threshold
    coef: FloatArray
    penalty: FloatArray
    prior: FloatArray  # the variance of a coefficient that is shrunk; infinite for one that is free

    @property
    def pull(self) -> FloatArray:
        """For each term, its penalty times its prior's standard deviation; zero for one that is free."""
        variances = np.where(np.isfinite(self.prior), self.prior, 0)
        return (self.penalty * np.sqrt(variances))[: len(self.terms)]


@working("Searching for terms")
def search(
    variables: Variables,
    data: Observations,
    spline: Spline | None = None,
    stages: Sequence[int] = STAGES,
) -> Found:
    """Find the terms of a model. `spline` gives further columns that it must have, from the standardized treatment."""
    flags = _wild_flags(variables, data.weights)
    most_rows = min(int(MOST_CELLS / len(variables)), int(np.count_nonzero(data.weights)))

    found: Found | None = None
    for size in np.unique(np.minimum(stages, most_rows)):
        rows, weights = _subsample(variables, data, size)
        some = data.take(rows, weights)
        start = [] if found is None else list(found.chosen)
        stage = _Stage(variables.take(rows), some, flags, spline, start)

        index = stage.bent_index() if found is None else None
        if index is not None:
            variables = variables.with_index(*index)
            flags = _wild_flags(variables, data.weights)  # as the index has renumbered some variables
            stage = _Stage(variables.take(rows), some, flags, spline, start)

        found = stage.run()
        del stage  # its columns, before the next has more
        variables = replace(variables, curve=found.variables.curve)
    assert found is not None
    return replace(found, variables=variables)


class _RunnersUp(NamedTuple):
    """Terms that nearly entered, or nearly took another's place."""

    terms: tuple[Product, ...] = ()
    penalty: FloatArray = np.zeros(0)
    prior: FloatArray = np.zeros(0)


class _Stage:
    """A search on some rows.

    `x` has a row for each of the model's columns. First come the terms that it `always` has: the constant, the
    treatment, flags for wild values, the covariates' `lines`, the `unshrunk` lines and the `crossed` ones. Then come
    any `further` columns, and from `fixed` on the `chosen` terms.
    """

    def __init__(
        self,
        variables: Variables,
        data: Observations,
        flags: list[Product],
        spline: Spline | None,
        start: list[Product],
    ) -> None:
        self.variables = variables
        self.data = data
        self.spline = spline
        self.knots = Knots(variables)
        self.chosen = start

        leading = [(), *((piece,) for piece in variables.treatments), *flags]
        lines = [(Piece(j),) for j in range(1, len(variables))]
        further = np.empty((0, len(data.y))) if spline is None else spline(self.knots.z[TREATMENT]).T
        self.always = [*leading, *lines, *_crossed(variables)]
        self.lines = slice(len(leading), len(leading) + len(lines) - variables.unshrunk)
        self.unshrunk = slice(self.lines.stop, len(leading) + len(lines))
        self.crossed = slice(self.unshrunk.stop, len(self.always))
        self.fixed = len(self.always) + len(further)
        self.further = slice(len(self.always), self.fixed)
        self.x = np.vstack([variables.evaluate(self.always), further, variables.evaluate(start)])

        # Either limit on the products gives the gap between two arms' slopes the same least prior variance.
        self.ridges = [Ridge(self.lines, 1), Ridge(self.crossed, 2 if variables.arms else 4)]

        # Start from the mean, under the strongest ridges.
        self.eta = np.full(len(data.y), data.family.link(np.array(data.mean))) + data.offset
        precision = data.weights * data.family.slope(self.eta)
        self.null_dispersion = data.dispersion(data.weights * (data.y - data.mean), precision, 1)
        self.penalty = np.zeros(len(self.x))
        self.penalty[self.unshrunk] = TIE_BREAK * precision.sum()
        for ridge in self.ridges:
            self.penalty[ridge.columns] = ridge.most(precision.sum(), data.size)
        self.fit = self._refit()

    def run(self) -> Found:
        is_first_stage = not self.chosen
        if self.spline and not self.variables.curve and is_first_stage:
            self._cross_with_curve()

        proposals = Proposals(self.variables, self.knots)
        # Products with the treatment come last, so that a bend which the arms share is not credited to one of them.
        if self.variables.treatments and is_first_stage:
            self._rounds(proposals, with_treatment=False)
        runners_up = self._rounds(proposals, with_treatment=True)

        def in_order(of_columns: FloatArray, of_runners_up: FloatArray) -> FloatArray:
            always, chosen = of_columns[: self.further.start], of_columns[self.fixed :]
            return np.concatenate([always, chosen, of_runners_up, of_columns[self.further]])

        return Found(
            self.variables,
            terms=(*self.always, *self.chosen, *runners_up.terms),
            chosen=tuple(self.chosen),
            coef=in_order(self.fit.coef, np.zeros(len(runners_up.terms))),
            penalty=in_order(self.fit.penalty, runners_up.penalty),
            prior=in_order(self.fit.prior, runners_up.prior),
        )

    def _rounds(self, proposals: Proposals, *, with_treatment: bool) -> _RunnersUp:
        """Until one adds no term, or the chosen terms come round again."""
        runners_up = _RunnersUp()
        seen = set[frozenset[Product]]()
        while len(seen) < ROUNDS and frozenset(self.chosen) not in seen:
            seen.add(frozenset(self.chosen))
            before = self.chosen
            added, runners_up = self._step(self._candidates(proposals, with_treatment))
            if self.chosen != before:
                del self.fit  # its copy of the columns, before the next is made
                self.fit = self._refit()
            if not added:
                break
        return runners_up

    def _refit(self) -> WorkingFit:
        data, x = self.data, self.x
        if data.family is not GAUSSIAN:  # a first step sets the ridges, and the likelihood is climbed under those
            free = np.r_[1 : self.lines.start, self.unshrunk, self.further.start : len(x)]
            self.penalty[free] = self.null_dispersion / WEAK_PRIOR * x[free].var(axis=1)
            step = WorkingFit(x, data, self.eta, self.penalty, self.ridges)

            # Where rates differ vastly the step overshoots, too far for the climb to come back.
            is_near = np.abs(step.coef @ x + data.offset - self.eta).max() < 10
            start = step.coef if is_near else np.r_[data.family.link(np.array(data.mean)), np.zeros(len(x) - 1)]
            climbed = fit_glm(
                x.T,
                data.y,
                data.weights,
                data.family,
                start=start,
                ridge=step.penalty,
                offset=data.offset,
                gain=0.05 * step.dispersion,
            )
            self.eta = climbed.coef @ x + data.offset
            self.penalty = step.penalty
            del step  # its copy of the columns
        fit = WorkingFit(x, data, self.eta, self.penalty, self.ridges)
        self.penalty = fit.penalty.copy()
        return fit

    def _candidates(self, proposals: Proposals, with_treatment: bool) -> list[Product]:
        fit = self.fit
        if fit.dispersion <= EXACT * self.null_dispersion:
            return []

        # A few far residuals would else take every place with terms that fit them alone, and that cannot enter.
        sd = np.sqrt(fit.dispersion)
        limit = FAR * sd if self.data.family is GAUSSIAN else np.inf  # every rare event is far
        residuals = fit.residuals.clip(-limit, limit)
        chosen = slice(self.fixed, None)
        without_each = residuals + (fit.coef / np.diag(fit.inverse))[chosen, None] * (fit.inverse[chosen] @ fit.x)

        # A covariate's strength is the sum of its squared coefficients, alone and times the treatment.
        squares = fit.coef[self.lines.start : self.crossed.stop] ** 2
        strength = squares.reshape(1 + len(self.variables.treatments), -1).sum(axis=0)[: self.variables.searched - 1]
        strongest = 1 + np.argsort(-np.round(strength / fit.dispersion * fit.precision.sum(), 4), kind="stable")
        return proposals.of(self.chosen, fit.root, residuals / sd, without_each / sd, strongest, with_treatment)

    def _step(self, candidates: list[Product]) -> tuple[int, _RunnersUp]:
        """Change the chosen terms by stepwise regression. Gives the number added, and the runners-up."""
        fit = self.fit
        k = len(self.chosen)
        chosen = slice(self.fixed, None)
        columns = self.variables.evaluate(candidates)
        supported = np.flatnonzero([np.count_nonzero(column) >= LEAST_SUPPORT for column in columns])
        if not (k or supported.size):
            return 0, _RunnersUp()

        # Regress each candidate on the model.
        columns *= fit.root
        squares = np.einsum("ij,ij->i", columns, columns)
        scores = columns @ fit.residuals
        overlap = fit.x @ columns.T
        slopes = fit.inverse @ overlap
        thresholds = entry_thresholds([*self.chosen, *candidates], self.chosen, self.knots.counts)

        def stepwise(tried: IntArray, products: FloatArray) -> Stepwise:
            """Of the chosen and some candidates, given the cross-products of what the model leaves of those."""
            on_chosen = slopes[chosen, tried]
            table = np.block([[-fit.inverse[chosen, chosen], on_chosen], [on_chosen.T, products]])
            floors = LEAST_LEFT * np.r_[np.sum(fit.x[chosen] ** 2, axis=1), squares[tried]] + 1e-100
            return Stepwise(table, np.r_[fit.coef[chosen], scores[tried]], np.arange(len(table)) < k, floors)

        # The candidates' products with each other cost most, and are found only for those that promise most alone.
        squares_left = squares - np.sum(overlap * slopes, axis=0)
        alone = stepwise(supported, np.diag(squares_left[supported]))
        worth = alone.worth(thresholds[np.r_[:k, k + supported]], np.full(k + len(supported), fit.dispersion))[k:]
        tried = np.sort(supported[np.argsort(-worth.round(5), kind="stable")[:MOST_TRIED]])
        pool = [*self.chosen, *(candidates[j] for j in tried)]
        thresholds = thresholds[np.r_[:k, k + tried]]
        columns = columns[tried]
        steps = stepwise(tried, columns @ columns.T - overlap[:, tried].T @ slopes[:, tried])

        # Their scores' variances, from what the model leaves of them.
        for rows in blocks(columns.shape[1]):
            columns[:, rows] -= slopes[:, tried].T @ fit.x[:, rows]
        squares_left = np.maximum(np.diag(steps.table), steps.floors)[k:]
        variances = np.r_[np.full(k, fit.dispersion), fit.score_variances(columns, squares_left)]

        room = min(MOST_NEW, int(self.data.size / ROWS_PER_TERM) - k)
        added = steps.run(thresholds, variances, max(fit.residuals @ fit.residuals, 1e-100), room)
        self._keep(pool, steps.chosen)
        return added, _runners_up(pool, steps, thresholds, variances)

    def _keep(self, pool: list[Product], kept: BoolArray) -> None:
        """Choose some of a pool, which starts with the terms that were chosen before."""
        stays, enters = np.split(kept, [len(self.chosen)])
        if stays.all() and not enters.any():
            return
        self.chosen = list(compress(pool, kept))
        new = self.variables.evaluate(self.chosen[np.count_nonzero(stays) :])
        self.x = np.vstack([self.x[: self.fixed], self.x[self.fixed :][stays], new])
        self.penalty = np.r_[self.penalty[: self.fixed], np.zeros(len(self.chosen))]

    def bent_index(self) -> tuple[FloatArray, float, float] | None:
        """The lines' coefficients, with their sum's mean and spread, if the outcome bends along that sum.

        The test is Tukey's (1949) for nonadditivity. The sum is then one more covariate, whose own fit the errors
        ignore. It must do twice as well as any one product of two lines.
        """
        fit = self.fit
        lines = slice(self.lines.start, self.unshrunk.stop)
        coef, x = fit.coef[lines], self.x[lines]
        if len(coef) < 3:
            return None

        # Tukey's column is the index's square less its lines' squares, and less what the model explains of that.
        index = coef @ x
        tukey = fit.root * (index**2 - np.einsum("j,ji,ji->i", coef**2, x, x))
        tukey -= fit.inverse @ (fit.x @ tukey) @ fit.x
        squares = np.array([tukey @ tukey + 1e-100])
        gain = (tukey @ fit.residuals) ** 2 / squares
        beyond_chance = 2 * TERM * fit.score_variances(tukey[None], squares)[0]
        if gain <= beyond_chance:
            return None

        gains_of_pairs = over((x * (fit.root * fit.residuals) @ x.T) ** 2, x**2 * fit.precision @ x.T**2)
        if gain <= 2 * np.triu(gains_of_pairs, 1).max():
            return None
        center, scale = mean_and_sd(index, self.data.weights)
        return coef, float(center), float(scale)

    def _cross_with_curve(self) -> None:
        """Let the covariates scale a dose's whole curve rather than tilt it, if by the AIC that is worth a term."""
        assert self.spline is not None
        fit = self.fit
        dose = self.knots.z[TREATMENT]
        count = self.knots.counts[TREATMENT]
        if count < 2:
            return

        knots = np.r_[self.knots.hinges[TREATMENT, :count], dose.max()]
        heights = fit.coef[1] * knots + self.spline(knots) @ fit.coef[self.further]
        center, scale = mean_and_sd(np.interp(dose, knots, heights), self.data.weights)
        curve = LinearSpline(knots, (heights[:, None] - center) / max(scale, 1e-100))
        variables = replace(self.variables, curve=curve)
        x = self.x.copy()
        variables.evaluate(_crossed(variables), out=x[self.crossed])

        other = WorkingFit(x, self.data, self.eta, self.penalty, self.ridges)
        gain = (fit.residuals @ fit.residuals - other.residuals @ other.residuals) / fit.dispersion
        if gain - 2 * (other.freedom - fit.freedom).sum() > TERM:
            self.variables = variables
            self.x = x
            self.always[self.crossed] = _crossed(variables)
            self.fit = self._refit()


def _crossed(variables: Variables) -> list[Product]:
    return [(treatment, Piece(j)) for treatment in variables.crossed for j in range(1, len(variables))]


def _runners_up(pool: Sequence[Product], steps: Stepwise, thresholds: FloatArray, variances: FloatArray) -> _RunnersUp:
    """Their ridges give a coefficient its mean and variance on average over the models with it and without."""
    gains = steps.gains()
    squares = np.diag(steps.table)
    odds = np.exp(np.minimum(steps.worth(thresholds, variances), 2) / 2) * (gains > 0) * ~steps.chosen
    best = np.argsort(-odds.round(7), kind="stable")[:RUNNERS_UP]
    best = best[odds[best] > LEAST_ODDS]
    return _RunnersUp(
        terms=tuple(pool[j] for j in best),
        penalty=squares[best] / odds[best],
        prior=odds[best] * (variances[best] + gains[best]) / squares[best],
    )


def _wild_flags(variables: Variables, weights: FloatArray) -> list[Product]:
    """A step for the rows whose value was pulled in, so that they speak for no others."""
    margin = 1e-9
    flags: list[Product] = []
    for j, (low, high) in enumerate(variables.limits):
        if low < high and np.isfinite([low, high]).any():
            z = variables.standardize(j, variables.columns[j][weights > 0])
            if z.min() < low - margin:
                flags.append((Piece(j, BELOW, low - margin),))
            if z.max() > high + margin:
                flags.append((Piece(j, ABOVE, high + margin),))
    return flags


def _subsample(variables: Variables, data: Observations, size: int) -> tuple[IntArray, FloatArray]:
    """About `size` rows of positive weight, whatever their order, with weights that keep them in proportion.

    They are evenly spaced along an arbitrary mixture of the columns. The rarer outcome gets up to half the places.
    A row's copies become one row with all their weight.
    """
    y, weights = data.y, data.weights
    used = np.flatnonzero(weights)

    def share_of(j: int) -> FloatArray:
        return variables.standardize(j, variables.columns[j][used]) * np.cos(1 + j * j)

    of_covariates = sum(map(share_of, range(1, len(variables))), np.zeros(len(used)))
    mixture = np.zeros(len(y))
    mixture[used] = of_covariates + share_of(TREATMENT) + (y[used] - y[used].mean()) / (y[used].std() or 1)

    if _are_copies(np.sort(of_covariates), np.sort(mixture[used])):
        _, first, copy_of = np.unique(mixture[used], return_index=True, return_inverse=True)
        weights = np.bincount(used[first][copy_of], weights[used], len(y))
        used = used[first]
    if len(used) <= size:
        return used, weights[used]

    is_rare = np.zeros(len(used), dtype=bool)
    if data.family is not GAUSSIAN:
        is_rare = y[used] < 1 if data.family is LOGIT and data.mean > 0.5 else y[used] > 0
    rare, common = used[is_rare], used[~is_rare]
    rare_places = min(len(rare), max(size // 2, size - len(common)))

    picked, factors = [], []
    for rows, count in ((rare, rare_places), (common, size - rare_places)):
        if count:
            evenly = (2 * np.arange(count) + 1) * len(rows) // (2 * count)
            picked.append(rows[np.argsort(mixture[rows])[evenly]])
            factors.append(np.full(count, len(rows) / count))
    rows = np.concatenate(picked)
    return rows, weights[rows] * np.concatenate(factors) / min(factor[0] for factor in factors)


def _are_copies(covariates: FloatArray, rows: FloatArray) -> bool:
    """Whether rows repeat as in a bootstrap sample, where a search would take each copy for fresh evidence.

    Most are then distinct, and those that share their covariates share their treatment and outcome too. The arguments
    are sorted mixtures, of the covariates and of whole rows.
    """
    same_covariates = np.count_nonzero(np.diff(covariates) == 0)
    same_rows = np.count_nonzero(np.diff(rows) == 0)
    return bool(0.9 * same_covariates < same_rows < len(rows) / 2)
