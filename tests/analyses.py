"""Whole analyses of both kinds on the reference table, for tests that compare one input with another."""

import numpy as np

import gpsvar as gv

TERMS = "x1 + x2 + x3 + male + region"
DOSES = [9.5, 11, 12.5]


def fit(kind, data, terms=TERMS, treatment=None, **options):
    if kind == "binary":
        return gv.PropensityModel.from_formula(f"{treatment or 'a'} ~ {terms}", data, **options).fit()
    return gv.GPSModel.from_formula(f"{treatment or 'dose'} ~ {terms}", data, **options).fit()


def estimate(design, outcome="y", **options):
    if hasattr(design, "effect"):
        return design.effect(outcome, **options)
    return design.dose_response(outcome, **{"doses": DOSES, **options})


def numbers(result):
    return result.summary_frame()[["estimate", "std_err"]].to_numpy()


def analyse(kind, data, terms=TERMS, treatment=None, outcome="y", **options):
    """Estimates and errors after weighting and after matching, with and without an outcome model."""
    model = fit(kind, data, terms, treatment, **options)
    designs = model.weight(), model.match()
    return np.array([numbers(estimate(design, y)) for design in designs for y in (outcome, f"{outcome} ~ 1")])


def nudged_errors(analysis, data):
    """The reported errors, and those from the estimates' numerical derivatives in each cluster's sampling weights."""
    sites, step = data.site.unique(), 1e-3

    def moved(site, by):
        return analysis(data.assign(sw=data.sw * np.exp(by * (data.site == site))))[:, 0]

    slopes = np.array([moved(site, step) - moved(site, -step) for site in sites]) / (2 * step)
    return analysis(data)[:, 1], np.sqrt(np.square(slopes).sum(axis=0) * len(sites) / (len(sites) - 1))


def assert_same(left, right, rtol=1e-6):
    np.testing.assert_allclose(left, right, rtol=rtol, atol=1e-10, equal_nan=False)
