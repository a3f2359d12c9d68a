"""What every treatment model shares."""

import inspect

import pytest

import gpsvar as gv
from gpsvar.data.sample import RowOptions

MODELS = [gv.PropensityModel, gv.MultinomialModel, gv.GPSModel]
STARTING_POINTS = [*MODELS, *(model.from_formula for model in MODELS), gv.cross_fit, gv.from_scores]


@pytest.mark.parametrize("function", STARTING_POINTS, ids=lambda function: function.__qualname__)
def test_every_starting_point_takes_the_shared_options_with_the_same_defaults(function):
    """They are picked by name, so one that a signature lacked would be left at its default in silence."""
    own = inspect.signature(function).parameters
    for name, shared in inspect.signature(RowOptions).parameters.items():
        if name != "treated":  # it is for two arms
            assert own[name].default == shared.default
