"""Variance functions that a user writes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpsvar as gv
from gpsvar.data.errors import InputError
from gpsvar.variance import Exponential, Linear, Power, VarianceFunction


def own(g, formula=None, **options):
    return type("Own", (VarianceFunction,), {"g": staticmethod(g)})(formula, **options)


def fit(variance, data, method="iwls"):
    return gv.GPSModel.from_formula("dose ~ x1 + x2 + x3", data, variance=variance).fit(method=method)


@pytest.mark.parametrize("method", ["iwls", "ml"])
@pytest.mark.parametrize(
    ("ours", "g"),
    [
        (Exponential("~ x1 + region"), lambda mu, z, theta: np.exp(z @ theta)),
        (Exponential("~ x1 + I(1e9 * x3)"), lambda mu, z, theta: np.exp((z * theta).sum(axis=1))),
        (Power(), lambda mu, z, theta: mu**theta),
        (Power("~ x1 + x3"), lambda mu, z, theta: np.abs(mu) ** theta[0] * np.exp((z * theta[1:]).sum(axis=1))),
    ],
)
def test_one_method_reproduces_our_forms(sample, ours, g, method):
    expected, found = fit(ours, sample, method), fit(own(g, ours.formula), sample, method)
    assert list(found.params.index) == list(expected.params.index)
    assert_allclose([found.params, found.bse], [expected.params, expected.bse], rtol=1e-5)
    assert tuple(found.test_variance()) == pytest.approx(tuple(expected.test_variance()), rel=1e-5)
    assert_allclose(found.predict(sample.head(3), which="sd"), expected.fitted_sd.head(3), rtol=1e-6)


def test_parameters_are_named_for_the_column_that_they_act_through(sample):
    swapped = own(lambda mu, z, theta: 1 + theta[0] * z[:, 1] + theta[1] * z[:, 0], "~ male + x3")
    expected = fit(Linear("~ male + x3"), sample).theta.to_dict()
    assert fit(swapped, sample).theta.to_dict() == pytest.approx(expected, rel=1e-5)
    quadratic = own(lambda mu, z, theta: 1 + theta[0] * z[:, 0] + theta[1] * z[:, 0] ** 2, "~ x1")
    assert list(fit(quadratic, sample).theta.index) == ["0", "1"]


def test_finds_a_start_where_zero_will_not_do(sample):
    squared = fit(own(lambda mu, z, theta: np.sqrt(1 + theta[0] ** 2 * z[:, 0]), "~ x3"), sample)
    plain = fit(own(lambda mu, z, theta: np.sqrt(1 + theta[0] * z[:, 0]), "~ x3", start=[2]), sample)
    assert squared.theta["x3"] ** 2 == pytest.approx(plain.theta["x3"], rel=1e-5)


def test_a_known_g_has_no_parameters(sample):
    found = fit(own(lambda mu, z, theta: z[:, 0], "~ x3"), sample)
    assert found.theta.empty
    assert_allclose(found.fitted_sd, fit(Linear("~ 0 + x3"), sample).fitted_sd, rtol=1e-7)


def test_a_subclass_of_ours_is_fitted_with_its_own_g(sample):
    class Doubled(Exponential):
        def g(self, mu, z, theta):
            z *= 2  # in place, which must not reach the data
            return super().g(mu, z, theta)

    assert_allclose(2 * fit(Doubled("~ x1"), sample).theta, fit("~ x1", sample).theta, rtol=1e-6)


def test_a_subclass_may_have_its_own_constructor(sample):
    class Shifted(VarianceFunction):
        def __init__(self, shift):
            self.shift = shift

        def g(self, mu, z, theta):
            return (mu + self.shift) ** theta[0]

    expected = fit(Power(), sample.assign(dose=sample["dose"] + 5))
    assert_allclose(fit(Shifted(5), sample).fitted_sd, expected.fitted_sd, rtol=1e-6)


@pytest.mark.parametrize(
    ("g", "options", "message"),
    [
        (lambda mu, z, theta: theta[0] + theta[1] * z[:, 0], {}, "σ, which already multiplies g"),
        (lambda mu, z, theta: np.exp(theta[0] * (mu - mu.mean())), {}, "from its own row"),
        (lambda mu, z, theta: np.polyval(theta, mu), {}, "takes any number.*start="),
        (lambda mu, z, theta: z[:, 4] ** theta[0], {}, "index 4 is out of bounds"),
        (lambda mu, z, theta: np.outer(mu, mu), {}, "one value a row"),
        (lambda mu, z, theta: 1 + z @ theta, {"start": [-5]}, "must be positive"),
        (lambda mu, z, theta: 1 + z @ theta, {"start": ["a"]}, "list of numbers"),
        (lambda mu, z, theta: 1 + z @ theta, {"start": [0, 0]}, "start has 2"),
    ],
)
def test_a_g_that_cannot_work_is_an_error(sample, g, options, message):
    with pytest.raises(InputError, match=message):
        fit(own(g, "~ x3", **options), sample)


def test_declared_parameters_need_not_be_found(sample):
    class Polynomial(VarianceFunction):  # its g takes a θ of any length
        def g(self, mu, z, theta):
            return np.exp(np.polyval([*theta, 0], z[:, 0]))

        def start_values(self, columns):
            return {f"{columns[0]} squared": 0, columns[0]: 0}

    found = fit(Polynomial("~ x1"), sample).theta
    assert list(found.index) == ["x1 squared", "x1"]
    assert_allclose(found[::-1], fit("~ x1 + I(x1**2)", sample).theta, rtol=1e-5)
    with pytest.raises(InputError, match="one for each parameter"):
        fit(Polynomial("~ x1", start=[0]), sample)


@pytest.mark.parametrize("parent", [Exponential, Linear, Power])
def test_a_new_g_inherits_no_declaration(sample, parent):
    class Mixin:
        def g(self, mu, z, theta):
            return np.exp(theta[0] * z[:, 0] + theta[1] * z[:, 0] ** 2 + theta[2] * z[:, 0] ** 3)

    expected = fit("~ x1 + I(x1**2) + I(x1**3)", sample).theta
    for own_class in (type("Own", (Mixin, parent), {}), type("Own", (parent,), {"g": Mixin.g})):
        assert_allclose(fit(own_class("~ x1"), sample).theta, expected, rtol=1e-4)
