"""With only the required dependencies, analyses work, and learners and data sets name their extra."""

import numpy as np

import gpsvar as gv

x, noise, chance = np.random.default_rng(0).normal(size=(3, 500))
data = {"x": x, "dose": x + noise, "a": x + 2 * chance > 0, "y": x + noise + chance}
gps = gv.GPSModel.from_formula("dose ~ x", data).fit()
scores = gv.PropensityModel.from_formula("a ~ x", data).fit().calibrate("isotonic")
for result in (
    gps.weight().dose_response("y"),
    gps.match(method="variance_metric").dose_response("y"),
    scores.match(estimand="ATT", replace=False).effect("y"),
):
    assert result.summary_frame()["std_err"].gt(0).all()
    assert result.plot().axes

for extra, call in {"examples": gv.datasets.load_nhefs, "ml": lambda: gv.cross_fit("a ~ x", data, None)}.items():
    try:
        call()
    except ModuleNotFoundError as error:
        assert f"[{extra}]" in str(error), error
    else:
        raise AssertionError(f"The extra {extra!r} seems to be installed.")
