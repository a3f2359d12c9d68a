"""Two analyses of the NHEFS smokers. Run ``python -m gpsvar.demo``; the plots go to the current folder."""

import itertools
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
from threadpoolctl import threadpool_limits

import gpsvar as gv
from gpsvar.data.errors import require

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TERMS = "sex + race + age + C(education) + smokeintensity + smokeyrs + C(exercise) + C(active) + wt71"


def save(figure: "Figure", name: str) -> None:
    """Save a plot under a name that is not yet taken."""
    paths = (Path(f"gpsvar-{name}{f'-{number}' if number > 1 else ''}.png") for number in itertools.count(1))
    path = next(path for path in paths if not path.exists())
    with path.open("xb") as file:
        figure.savefig(file, dpi=150)
    print(f"Saved {path}")


def cutting_down(data: pd.DataFrame) -> None:
    print("1. Among those who kept smoking, does cutting down change weight?\n")
    smokers = data[data["qsmk"] == 0]
    fit = gv.GPSModel.from_formula(f"smkintensity82_71 ~ {TERMS}", smokers, variance="~ log(smokeintensity)").fit()
    print(fit.summary(), end="\n\n")
    design = fit.weight()
    balance, curve = design.balance(), design.dose_response("wt82_71")
    matched = fit.match().dose_response("wt82_71")
    print(balance.summary(), curve.summary(), matched.summary(), sep="\n\n", end="\n\n")
    save(fit.plot_variance(), "variance")
    save(balance.plot(), "dose-balance")
    save(curve.plot(), "curve")
    save(matched.plot(), "curve-matched")


def quitting(data: pd.DataFrame) -> None:
    print("\n2. Does quitting smoking change weight?\n")
    boosting = require("sklearn.ensemble", extra="examples").HistGradientBoostingClassifier()
    with threadpool_limits(1):  # on so few rows, the booster's threads only wait for each other
        raw = gv.cross_fit(f"qsmk ~ {TERMS}", data, boosting)
    rows = {}
    for name, scores in (("boosted", raw), ("calibrated", raw.calibrate())):
        check, design = scores.check_calibration(), scores.weight(estimand="ATT")
        balance, effect = design.balance(), design.effect("wt82_71")
        rows[name] = {"ICI": check.ici, "imbalance": balance.max_abs, "kg": effect.estimate, "std_err": effect.std_err}
        save(check.plot(), f"calibration-{name}")
    save(balance.plot(), "quitting-balance")
    print("\nBoosted scores before and after calibration, and the effect among those who quit:")
    print(pd.DataFrame(rows).T.round(3), effect.summary(), sep="\n\n")


def main() -> None:
    data = gv.datasets.load_nhefs()
    cutting_down(data)
    quitting(data)


if __name__ == "__main__":
    main()
