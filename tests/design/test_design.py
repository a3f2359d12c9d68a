"""A new design, which writes `adjust` alone."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpsvar as gv
from gpsvar.design.arms import ScoreDesign
from gpsvar.design.design import Adjustment, weighting_of
from gpsvar.design.doses import DoseDesign
from gpsvar.inference.influence import WeightFactor


@dataclass(eq=False, repr=False, kw_only=True)
class Unadjusted(ScoreDesign):
    name: str

    def adjust(self, population):
        return Adjustment(self.name, population.weighting([WeightFactor(population.sample.weights)], ["A note."]))


class UnadjustedDose(DoseDesign):
    def adjust(self, population):
        return Adjustment("no adjustment", population.weighting([WeightFactor(population.sample.weights)]))


@pytest.fixture(scope="module")
def data():
    return gv.datasets.load_nhefs().dropna(subset="wt82_71")


def test_a_design_for_arms_inherits_effects_subgroups_and_reports(data):
    scores = gv.PropensityModel.from_formula("qsmk ~ age", data).fit()
    design = Unadjusted(weighting_of(scores.weight()).fit, name="no adjustment")

    means = data.groupby(["sex", "qsmk"])["wt82_71"].mean().unstack()
    effects = design.effect("wt82_71 ~ 1", by="sex").summary_frame().xs("difference", level=1)
    assert_allclose(effects["estimate"], means[1] - means[0])

    table = design.balance().table
    assert_allclose(table["after"], table["before"])
    assert "no adjustment" in str(design.flow())
    assert "A note." in design.summary().notes


def test_a_design_for_a_dose_inherits_its_range(data):
    model = gv.GPSModel.from_formula("smokeintensity ~ age", data).fit()
    design = UnadjustedDose(weighting_of(model.weight()).fit, dose_range=(5, 40))

    inside = data["smokeintensity"].between(5, 40)
    assert_allclose(design.weights, inside)
    correlation = np.corrcoef(data.loc[inside, ["smokeintensity", "age"]].T)[0, 1]
    assert design.balance().table.loc["age", "after"] == pytest.approx(correlation)
    assert f"Left out {np.sum(~inside)} rows beyond dose_range" in " ".join(design.summary().notes)
