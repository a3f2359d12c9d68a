"""What the residual plots draw."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import gpsvar as gv
from gpsvar.data.errors import InputError


def simulate(n, covariates=2):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.uniform(-1, 1, (n, covariates))).add_prefix("x")
    return data.assign(dose=data["x0"] + np.exp(data.iloc[:, -1]) * rng.standard_normal(n))


def test_the_curves_agree_only_under_the_right_form_and_points_are_thinned():
    data = simulate(50_000)
    for variance, agree in (("~ x1", True), ("~ 1", False)):
        fit = gv.GPSModel.from_formula("dose ~ x0 + x1", data, variance=variance).fit()
        points, observed, fitted, _ = fit.plot_variance(terms="x1").axes[0].lines
        assert len(points.get_xdata()) <= 3000
        assert_allclose(observed.get_ydata(), np.sqrt(2 / np.pi) * np.exp(observed.get_xdata()), rtol=0.05)
        assert np.allclose(fitted.get_ydata(), observed.get_ydata(), rtol=0.05) == agree


def test_a_factor_gets_one_panel_with_weighted_means(sample):
    data = sample.rename(columns={"x1": "$a_$b^"})
    fit = gv.GPSModel.from_formula("dose ~ bs(`$a_$b^`, df=4) + region", data, sampling_weights="sw").fit()
    figure = fit.plot_variance()
    figure.canvas.draw()
    (panel,) = (axes for axes in figure.axes if axes.get_xlabel() == "region")
    means = (fit.resid.abs() * data["sw"]).groupby(data["region"]).sum() / data.groupby("region")["sw"].sum()
    assert len(figure.axes) == 3
    assert_allclose([segment[0, 1] for segment in panel.collections[0].get_segments()], means)
    with pytest.raises(InputError, match="Did you mean 'region'"):
        fit.plot_variance(terms=["regoin"])


def test_with_too_few_axes_the_most_telling_covariates_are_shown():
    fit = gv.GPSModel.from_formula("dose ~ .", simulate(1000, 15)).fit()
    figure, axes = plt.subplots(1, 2)
    assert fit.plot_variance(ax=axes) is figure
    assert [panel.get_xlabel() for panel in axes] == ["Fitted mean of dose", "x14"]


@pytest.mark.parametrize("formula", ["dose ~ x0 + x1", "dose ~ 1"])
def test_qq_plot(formula):
    fit = gv.GPSModel.from_formula(formula, simulate(100)).fit()
    x, y = fit.plot_diagnostics().axes[0].lines[1].get_data()
    assert_allclose([x, y], [stats.norm.ppf((np.arange(100) + 0.5) / 100), np.sort(fit.resid_pearson)])
    assert fit.plot_variance().axes


def test_a_thinned_qq_plot_keeps_its_extremes():
    fit = gv.GPSModel.from_formula("dose ~ x0 + x1", simulate(50_000)).fit()
    y = fit.plot_diagnostics(ax=plt.subplots()[1]).axes[0].lines[1].get_ydata()
    assert len(y) <= 3000
    assert_allclose(y[np.r_[:10, -10:0]], np.sort(fit.resid_pearson)[np.r_[:10, -10:0]])
