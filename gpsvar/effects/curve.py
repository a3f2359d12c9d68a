"""The doubly robust dose-response curve and its covariance."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from gpsvar.data.errors import InputError
from gpsvar.data.records import Outcome, Sample
from gpsvar.effects.outcome_model import OutcomeModel, fit_outcome_model
from gpsvar.effects.residuals import inflate, left_out_residuals
from gpsvar.inference.estimates import Estimates, cluster_totals, from_influence
from gpsvar.numerics.arrays import FloatArray, IntArray, blocks
from gpsvar.numerics.families import Family
from gpsvar.numerics.kernels import Smoother, reference_bandwidth
from gpsvar.numerics.linalg import inverse
from gpsvar.numerics.moments import mean_and_sd


@dataclass(frozen=True, eq=False)
class Curve:
    """A fitted curve, which can be read at any doses within the data."""

    family: Family
    smoother: Smoother
    bandwidth: float
    values: FloatArray
    person_time: FloatArray
    target: FloatArray
    clusters: IntArray | None
    residuals: FloatArray
    model: OutcomeModel | None
    center: float
    spread: float
    notes: tuple[str, ...]

    def ess(self, doses: FloatArray) -> FloatArray:
        """The effective number of rows in the smoother's window at each dose."""
        mean = self.smoother.tables(np.asarray(doses, float), self.bandwidth)[0]
        return 1 / (self.smoother.totals(self.smoother.weights) @ mean**2)

    def at(self, doses: FloatArray) -> Estimates:
        """The curve on the link scale, with its covariance."""
        doses = np.asarray(doses, float)
        family, smoother, model, n = self.family, self.smoother, self.model, len(self.values)
        mean, line = smoother.tables(doses, self.bandwidth)
        size = 1 / (smoother.totals(smoother.weights / self.person_time) @ mean**2)

        def level(y: FloatArray) -> FloatArray:
            totals = smoother.totals(y)
            flat, value = totals @ mean, totals @ line
            if family.name == "gaussian":
                return value
            binomial = family.name == "binomial"
            value = value.clip(flat / 2, (1 + flat) / 2 if binomial else None)
            return family.link((value * size + 0.5) / (size + binomial))

        values = level(self.values)
        table = line / family.slope(values)
        if model is None:
            squares = smoother.totals(smoother.weights) @ line**2
            df = squares**2 / (smoother.totals(smoother.weights**3) @ line**4)
            floor = (table.T * smoother.totals(smoother.weights / self.person_time)) @ table
            floor *= np.sqrt(np.outer(family.slope(values), family.slope(values)))
        else:
            basis, slope = model.basis, family.slope(model.eta)
            dose_part = basis.dose_part((doses - self.center) / self.spread).T
            coef = dose_part * model.coef[:, None]
            average, gradient = np.zeros(len(doses)), np.zeros_like(coef)
            seen = np.zeros((len(line), len(coef)))
            for rows in blocks(n):
                block = basis.covariate_part(rows)
                eta = block @ coef
                average += self.target[rows] @ family.mean(eta)
                gradient += (block.T * self.target[rows]) @ family.slope(eta)
                weighted = basis[rows] * (smoother.weights[rows] * slope[rows])[:, None]
                seen += cluster_totals(weighted, smoother.codes[rows], len(seen))
            expected, modelled = level(family.mean(model.eta)), family.link(average)
            values = values + modelled - expected
            gradient = gradient * dose_part / family.slope(modelled) - seen.T @ line / family.slope(expected)
            direction = inverse(model.information) @ gradient
            df, floor = np.full(len(doses), np.inf), np.zeros((len(doses), len(doses)))

        def influence() -> Iterator[tuple[slice, FloatArray]]:
            for rows in blocks(n):
                a = table[smoother.codes[rows]] * smoother.weights[rows, None]
                if model is None:
                    yield rows, a * self.residuals[rows, None]
                    continue
                a += (basis[rows] @ direction) * model.weights[rows, None]
                own = family.mean(basis.covariate_part(rows) @ coef) - average
                own *= self.target[rows, None] / family.slope(modelled)
                if family.name != "gaussian":
                    floor[:] += (a.T * (slope[rows] / self.person_time[rows])) @ a + own.T @ own
                yield rows, a * self.residuals[rows, None] + own

        estimates = from_influence(values, influence(), self.clusters)
        covariance = estimates.covariance
        if family.name != "gaussian":
            lack = np.sqrt(np.maximum(1 - np.diag(covariance) / np.diag(floor), 0))
            covariance = covariance + floor * np.outer(lack, lack)
        return replace(estimates, covariance=covariance, df=np.minimum(estimates.df, df))


def fit_curve(
    sample: Sample, outcome: Outcome, design_weights: FloatArray, *, bandwidth: float | None
) -> Curve:
    """Fit the curve. `design_weights` are GPS weights or match counts, with sampling weights, on any scale."""
    weights = design_weights / design_weights.max() * outcome.person_time * outcome.observed
    if not weights.any():
        raise InputError(f"None of the rows that the design uses has a value of {outcome.name!r}.")
    smoother = Smoother.of(sample.treatment, weights / weights.sum())
    if bandwidth is None:
        bandwidth = reference_bandwidth(sample.treatment, sample.weights) * (
            0.5 if outcome.covariates is None else 2
        )
    center, spread = map(float, mean_and_sd(sample.treatment, sample.weights))
    model = None
    if outcome.covariates is None:
        fitted, leverage = smoother.fitted(outcome.values, bandwidth)
        residuals = inflate(outcome.values - fitted, leverage)
    else:
        model = fit_outcome_model(outcome, sample.weights, (sample.treatment - center) / spread)
        residuals = left_out_residuals(model, outcome, sample.clusters)
    target = sample.weights * outcome.person_time
    notes = () if model is None else (f"The outcome model has {model.description}.",)
    return Curve(
        outcome.family,
        smoother,
        bandwidth,
        outcome.values,
        outcome.person_time,
        target / target.sum(),
        sample.clusters,
        residuals,
        model,
        center,
        spread,
        notes,
    )
