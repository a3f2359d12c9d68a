"""The search itself: rounds that fit the terms, propose others, and step through them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpsvar.numerics.arrays import BoolArray, FloatArray, IntArray, blocks, over
from gpsvar.numerics.families import GAUSSIAN, LOGIT
from gpsvar.numerics.glm import WEAK_PRIOR, Observations, fit_glm
from gpsvar.numerics.moments import mean_and_sd
from gpsvar.numerics.progress import working
from gpsvar.numerics.splines import LinearSpline
from gpsvar.outcome.mars.candidates import LEAST, Knots, Proposals
from gpsvar.outcome.mars.stepwise import TERM, Stepwise, entry_thresholds
from gpsvar.outcome.mars.working_fit import Ridge, WorkingFit
from gpsvar.outcome.terms import ABOVE, BELOW, TREATMENT, Piece, Product, Variables

ROUNDS = 15
MOST_TRIED = 60  # candidates in a round
MOST_NEW = 20  # terms in a round, after which the knots are sought afresh
ROWS_PER_TERM = 8
STAGES = (20_000, 250_000)  # the most rows of a first search, and of a second that starts where it ended
MOST_CELLS = 2e7  # rows times variables, so that wider data are searched on fewer rows
RUNNERS_UP = 40
TIE_BREAK = 1e-6  # a share of the information, as two predictions of the treatment may be all but the same
EXACT = 1e-8  # the share of the outcome's variance that the least ridge may leave of an exact fit
ROWS_PER_LINE = 20  # for an index
BENT = 0.05  # the share of the residual variance that an index must promise to explain
FAR = 4  # standard deviations

type Spline = Callable[[FloatArray], FloatArray]


@dataclass(frozen=True, eq=False)
class Found:
    """The terms of a model. Each array has an entry for each of them, and then for each further column."""

    variables: Variables
    terms: tuple[Product, ...]
    chosen: tuple[Product, ...]  # those of them that reached their bar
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
    found: Found | None = None
    flags = wild_flags(variables, data.weights)
    y, rare = data.y, np.zeros(len(data.y), dtype=bool)
    if data.family is not GAUSSIAN:
        rare = y < 1 if data.family is LOGIT and data.mean > 0.5 else y > 0
    most = min(int(MOST_CELLS / len(variables)), int(np.count_nonzero(data.weights)))
    for size in np.unique(np.minimum(stages, most)):
        rows, weights = subsample(variables, y, data.weights, rare, size)
        some, chosen = data.take(rows, weights), list(found.chosen if found else ())
        stage = _Stage(variables.take(rows), some, flags, spline, chosen)
        if found is None and (index := stage.bent_index()):
            variables = variables.with_index(*index)
            flags = wild_flags(variables, data.weights)  # as the index has renumbered some variables
            stage = _Stage(variables.take(rows), some, flags, spline, chosen)
        found = stage.run()
        del stage  # its columns, before the next has more
        variables = replace(variables, curve=found.variables.curve)
    assert found is not None
    return replace(found, variables=variables)


class _Stage:
    """A search on some rows. The model's columns are the terms that it always has, the further ones, and the chosen."""

    def __init__(
        self,
        variables: Variables,
        data: Observations,
        flags: list[Product],
        spline: Spline | None,
        start: list[Product],
    ) -> None:
        self.variables, self.data, self.spline, self.knots = variables, data, spline, Knots(variables)
        further = np.empty((0, len(data.y))) if spline is None else spline(self.knots.z[TREATMENT]).T
        lines, crossed = [Piece(j) for j in range(1, len(variables))], _crossed(variables)
        self.always = [(), *((piece,) for piece in variables.treatments), *flags, *((x,) for x in lines), *crossed]
        last, middle = len(self.always), len(self.always) - len(crossed)
        self.unshrunk = slice(middle - variables.unshrunk, middle)
        # Either limit gives the gap between two arms' slopes the same least prior variance.
        self.ridges = [
            Ridge(slice(middle - len(lines), self.unshrunk.start), 1),
            Ridge(slice(middle, last), 2 if variables.arms else 4),
        ]
        self.further, self.fixed, self.chosen = slice(last, last + len(further)), last + len(further), start
        self.x = np.vstack([variables.evaluate(self.always), further, variables.evaluate(start)])
        self.eta = np.full(len(data.y), data.family.link(np.array(data.mean))) + data.offset
        precision, self.penalty = data.weights * data.family.slope(self.eta), np.zeros(len(self.x))
        self.dispersion = data.dispersion(data.weights * (data.y - data.mean), precision, 1)  # about the mean
        self.penalty[self.unshrunk] = TIE_BREAK * precision.sum()
        for ridge in self.ridges:
            self.penalty[ridge.columns] = ridge.most(precision.sum(), data.size)
        self.fit = self._fitted()

    def bent_index(self) -> tuple[FloatArray, float, float] | None:
        """The lines' coefficients, with their sum's mean and spread, if the outcome bends along that sum.

        The test is Tukey's (1949) for nonadditivity. The sum is then one more covariate, whose own fit the errors
        ignore, and so it needs many rows for each line. It must do twice as well as any one product of two lines.
        """
        fit, lines = self.fit, slice(self.ridges[0].columns.start, self.unshrunk.stop)
        coef, x = fit.coef[lines], self.x[lines]
        if len(coef) < 3 or self.data.size < ROWS_PER_LINE * len(coef):
            return None
        index = coef @ x
        pairs = fit.root * (index**2 - np.einsum("j,ji,ji->i", coef**2, x, x))
        pairs -= fit.inverse @ (fit.x @ pairs) @ fit.x
        size = np.array([pairs @ pairs + 1e-100])
        gain = (pairs @ fit.residuals) ** 2 / size
        if gain <= max(2 * TERM * _variances(fit, pairs[None], size)[0], BENT * fit.residuals @ fit.residuals):
            return None
        singles = over((x * (fit.root * fit.residuals) @ x.T) ** 2, x**2 * fit.precision @ x.T**2)
        center, scale = mean_and_sd(index, self.data.weights)
        return (coef, float(center), float(scale)) if gain > 2 * np.triu(singles, 1).max() else None

    def run(self) -> Found:
        if self.spline and not self.variables.curve and not self.chosen:
            self._cross_with_curve()
        self.proposals, runners_up = Proposals(self.variables, self.knots), dict[Product, tuple[float, float]]()
        # Products with the treatment come last, so that a bend which the arms share is not credited to one of them.
        for products in (False, True) if self.variables.treatments and not self.chosen else (True,):
            seen = set[frozenset[Product]]()
            while len(seen) < ROUNDS and frozenset(self.chosen) not in seen:
                seen.add(frozenset(self.chosen))
                before, (added, runners_up) = self.chosen, self._round(self.fit, products)
                if self.chosen != before:
                    del self.fit  # its copy of the columns, before the next is made
                    self.fit = self._fitted()
                if not added:
                    break
        fit, (penalty, prior) = self.fit, np.reshape(list(runners_up.values()), (-1, 2)).T
        order = np.r_[: self.further.start, self.fixed : len(self.x) + len(prior), self.further]
        arrays = (fit.coef, np.zeros(len(prior))), (fit.penalty, penalty), (fit.prior, prior)
        terms = (*self.always, *self.chosen, *runners_up)
        return Found(self.variables, terms, tuple(self.chosen), *(np.concatenate(pair)[order] for pair in arrays))

    def _cross_with_curve(self) -> None:
        """Let the covariates scale a dose's whole curve rather than tilt it, if that clears a term's bar by the AIC."""
        assert self.spline is not None
        fit, dose, count = self.fit, self.knots.z[TREATMENT], self.knots.counts[TREATMENT]
        if count < 2:
            return
        knots = np.r_[self.knots.hinges[TREATMENT, :count], dose.max()]
        heights = fit.coef[1] * knots + self.spline(knots) @ fit.coef[self.further]
        center, scale = mean_and_sd(np.interp(dose, knots, heights), self.data.weights)
        curve = LinearSpline(knots, (heights[:, None] - center) / max(scale, 1e-100))
        variables, x, columns = replace(self.variables, curve=curve), self.x.copy(), self.ridges[1].columns
        variables.evaluate(_crossed(variables), out=x[columns])
        other = WorkingFit(x, self.data, self.eta, self.penalty, self.ridges)
        gain = (fit.residuals @ fit.residuals - other.residuals @ other.residuals) / fit.dispersion
        if gain - 2 * (other.freedom - fit.freedom).sum() > TERM:
            self.variables, self.x, self.always[columns] = variables, x, _crossed(variables)
            self.fit = self._fitted()

    def _fitted(self) -> WorkingFit:
        data, x = self.data, self.x
        if data.family is not GAUSSIAN:  # a first step sets the ridges, and the likelihood is climbed under those
            free = np.r_[1 : self.ridges[0].columns.start, self.unshrunk, self.further.start : len(x)]
            self.penalty[free] = self.dispersion / WEAK_PRIOR * x[free].var(axis=1)
            step = WorkingFit(x, data, self.eta, self.penalty, self.ridges)
            # Where rates differ vastly the step overshoots, too far for the climb to come back.
            near = np.abs(step.coef @ x + data.offset - self.eta).max() < 10
            start = step.coef if near else np.r_[data.family.link(np.array(data.mean)), np.zeros(len(x) - 1)]
            options = {"start": start, "ridge": step.penalty, "offset": data.offset}
            coef = fit_glm(x.T, data.y, data.weights, data.family, **options, gain=0.05 * step.dispersion).coef
            self.eta, self.penalty = coef @ x + data.offset, step.penalty
            del step  # its copy of the columns
        fit = WorkingFit(x, data, self.eta, self.penalty, self.ridges)
        self.penalty = fit.penalty.copy()
        return fit

    def _round(self, fit: WorkingFit, products: bool) -> tuple[int, dict[Product, tuple[float, float]]]:
        """Change the chosen terms. Gives the number added, and the runners-up with their penalties."""
        old, k = slice(self.fixed, None), len(self.chosen)
        candidates = self._candidates(fit, products) if fit.dispersion > EXACT * self.dispersion else []
        rest = self.variables.evaluate(candidates)
        supported = np.flatnonzero([np.count_nonzero(column) >= LEAST for column in rest])
        if not (k or supported.size):
            return 0, {}
        rest *= fit.root
        overlap, sizes, scores = fit.x @ rest.T, np.einsum("ij,ij->i", rest, rest), rest @ fit.residuals
        slopes = fit.inverse @ overlap
        heights = entry_thresholds([*self.chosen, *candidates], self.chosen, self.knots.counts)

        def stepwise(tried: IntArray, gram: FloatArray) -> Stepwise:
            """Of the chosen and some candidates, given the cross-products of what the model leaves of those."""
            table = np.block([[-fit.inverse[old, old], slopes[old, tried]], [slopes[old, tried].T, gram]])
            # A column that the others nearly make up would get a vast coefficient, and wild values on rows not fitted.
            floors = 1e-4 * np.r_[np.sum(fit.x[old] ** 2, axis=1), sizes[tried]] + 1e-100
            return Stepwise(table, np.r_[fit.coef[old], scores[tried]], np.arange(len(table)) < k, floors)

        # The candidates' products with each other cost most, and are found only for those that promise most alone.
        alone = stepwise(supported, np.diag((sizes - np.sum(overlap * slopes, axis=0))[supported]))
        worth = alone.worth(heights[np.r_[:k, k + supported]], np.full(k + len(supported), fit.dispersion))[k:]
        tried = np.sort(supported[np.argsort(-worth.round(5), kind="stable")[:MOST_TRIED]])
        pool = [*self.chosen, *(candidates[j] for j in tried)]
        heights, rest = heights[np.r_[:k, k + tried]], rest[tried]
        steps = stepwise(tried, rest @ rest.T - overlap[:, tried].T @ slopes[:, tried])
        for rows in blocks(rest.shape[1]):
            rest[:, rows] -= slopes[:, tried].T @ fit.x[:, rows]
        left = np.maximum(np.diag(steps.table), steps.floors)[k:]
        variances = np.r_[np.full(k, fit.dispersion), _variances(fit, rest, left)]
        room = min(MOST_NEW, int(self.data.size / ROWS_PER_TERM) - k)
        added = steps.run(heights, variances, max(fit.residuals @ fit.residuals, 1e-100), room)

        kept = steps.chosen
        if kept[k:].any() or not kept[:k].all():
            self.chosen = [term for term, chosen in zip(pool, kept, strict=True) if chosen]
            new = self.variables.evaluate(self.chosen[np.count_nonzero(kept[:k]) :])
            self.x = np.vstack([self.x[: self.fixed], self.x[old][kept[:k]], new])
            self.penalty = np.r_[self.penalty[: self.fixed], np.zeros(len(self.chosen))]
        return added, _runners_up(pool, steps, heights, variances)

    def _candidates(self, fit: WorkingFit, products: bool) -> list[Product]:
        old, sd = slice(self.fixed, None), np.sqrt(fit.dispersion)
        # A few far residuals would else take every place with terms that fit them alone, and that no bar lets in.
        limit = FAR * sd if self.data.family is GAUSSIAN else np.inf  # every rare event is far
        residuals = fit.residuals.clip(-limit, limit)
        without = residuals + (fit.coef / np.diag(fit.inverse))[old, None] * (fit.inverse[old] @ fit.x)
        squares = fit.coef[self.ridges[0].columns.start : self.ridges[1].columns.stop] ** 2
        strength = squares.reshape(1 + len(self.variables.treatments), -1).sum(axis=0)[: self.variables.searched - 1]
        ranks = 1 + np.argsort(-np.round(strength / fit.dispersion * fit.precision.sum(), 4), kind="stable")
        return self.proposals.of(self.chosen, fit.root, residuals / sd, without / sd, ranks, products)


def _crossed(variables: Variables) -> list[Product]:
    return [(treatment, Piece(j)) for treatment in variables.crossed for j in range(1, len(variables))]


def _variances(fit: WorkingFit, rest: FloatArray, sizes: FloatArray) -> FloatArray:
    """Of the scores of what the model leaves of some columns, over their `sizes`.

    Each is the larger of the model's own and HC3 (MacKinnon and White 1985), so that neither uneven noise nor a
    few events or outlying rows pass for a term.
    """
    robust = np.empty(len(rest))
    for j, (column, size) in enumerate(zip(rest, sizes, strict=True)):
        left = column * (fit.residuals - column * (column @ fit.residuals / size))
        left /= np.maximum(1 - column**2 / size, 0.01)
        robust[j] = left @ left
    return np.maximum(robust / sizes, fit.dispersion) + fit.cluster_variance(rest) / sizes


def _runners_up(
    pool: Sequence[Product], steps: Stepwise, heights: FloatArray, variances: FloatArray
) -> dict[Product, tuple[float, float]]:
    """The terms that nearly entered, or nearly took another's place, each with a penalty and a prior variance.

    These give a coefficient the mean and the variance that it has on average over the models with it and without.
    """
    gains, sizes = steps.gains(), np.diag(steps.table)
    odds = np.exp(np.minimum(steps.worth(heights, variances), 2) / 2) * (gains > 0) * ~steps.chosen
    best = np.argsort(-odds.round(7), kind="stable")[:RUNNERS_UP]
    return {
        pool[j]: (sizes[j] / odds[j], odds[j] * (variances[j] + gains[j]) / sizes[j]) for j in best if odds[j] > 0.01
    }


def wild_flags(variables: Variables, weights: FloatArray) -> list[Product]:
    """A step for the rows whose value was pulled in, so that they speak for no others."""
    flags: list[Product] = []
    for j, (low, high) in enumerate(variables.limits):
        if low < high and np.isfinite([low, high]).any():
            z, margin = variables.standardize(j, variables.columns[j][weights > 0]), 1e-9
            if z.min() < low - margin:
                flags.append((Piece(j, BELOW, low - margin),))
            if z.max() > high + margin:
                flags.append((Piece(j, ABOVE, high + margin),))
    return flags


def subsample(
    variables: Variables, y: FloatArray, weights: FloatArray, rare: BoolArray, size: int
) -> tuple[IntArray, FloatArray]:
    """About `size` rows of positive weight, whatever their order, with weights that keep them in proportion.

    They are evenly spaced along an arbitrary mixture of the columns. The `rare` rows get up to half the places.
    A row's copies become one row with all their weight.
    """
    used = np.flatnonzero(weights)
    z = (variables.standardize(j, column[used]) * np.cos(1 + j * j) for j, column in enumerate(variables.columns))
    treatment, covariates = next(z), sum(z, np.zeros(len(used)))
    key = np.zeros(len(y))
    key[used] = covariates + treatment + (y[used] - y[used].mean()) / (y[used].std() or 1)
    if _are_copies(np.sort(covariates), np.sort(key[used])):
        _, first, copy_of = np.unique(key[used], return_index=True, return_inverse=True)
        weights = np.bincount(used[first][copy_of], weights[used], len(y))
        used = used[first]
    if len(used) <= size:
        return used, weights[used]
    few, many = used[rare[used]], used[~rare[used]]
    places = min(len(few), max(size // 2, size - len(many)))
    chosen, factors = [], []
    for rows, count in ((few, places), (many, size - places)):
        if count:
            chosen.append(rows[np.argsort(key[rows])[(2 * np.arange(count) + 1) * len(rows) // (2 * count)]])
            factors.append(np.full(count, len(rows) / count))
    rows = np.concatenate(chosen)
    return rows, weights[rows] * np.concatenate(factors) / min(factor[0] for factor in factors)


def _are_copies(covariates: FloatArray, rows: FloatArray) -> bool:
    """Whether rows repeat as in a bootstrap sample, where a search would take each copy for fresh evidence.

    Most are then distinct, and those that share their covariates share their treatment and outcome too.
    """
    alike, same = (np.count_nonzero(np.diff(ordered) == 0) for ordered in (covariates, rows))
    return bool(0.9 * alike < same < len(rows) / 2)
