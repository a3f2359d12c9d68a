"""Two analyses of the NHEFS smokers. Run ``python -m gpsvar.demo``; the plots go to the current folder."""

import itertools
from pathlib import Path

import pandas as pd
from threadpoolctl import threadpool_limits
lazy from matplotlib.figure import Figure

import gpsvar as gv
from gpsvar.data.errors import require
lazy from gpsvar.design.balance.report import Balance

TERMS = "sex + race + age + C(education) + smokeintensity + smokeyrs + C(exercise) + C(active) + wt71"


def save(figure: Figure, name: str) -> None:
    """Save a plot under a name that is not yet taken."""
    paths = (Path(f"gpsvar-{name}{f'-{number}' if number > 1 else ''}.png") for number in itertools.count(1))
    path = next(path for path in paths if not path.exists())
    with path.open("xb") as file:
        figure.savefig(file, dpi=150)
    print(f"Saved {path}")


def check(name: str, balance: Balance) -> None:
    print(f"{name}: {balance.verdict}, largest imbalance {balance.max_abs:.3f}")


def quitting(data: pd.DataFrame) -> None:
    print("1. Does quitting smoking change weight, in kilograms?\n")
    design = gv.PropensityModel.from_formula(f"qsmk ~ {TERMS}", data).fit().weight()
    balance, effect = design.balance(), design.effect("wt82_71")
    check("Logistic weights", balance)
    print(f"\n{effect.summary()}\n")

    boosting = require("sklearn.ensemble", extra="examples").HistGradientBoostingClassifier()
    with threadpool_limits(1):  # on so few rows, the booster's threads only wait for each other
        raw = gv.cross_fit(f"qsmk ~ {TERMS}", data, boosting, folds=5)
    calibrated = raw.calibrate()
    before, after = raw.check_calibration(), calibrated.check_calibration()
    boosted = calibrated.weight(rebalance=True)
    print(f"With boosted scores instead, calibration takes their error (ICI) from {before.ici:.3f} to {after.ici:.3f}.")
    check("Their rebalanced weights", boosted.balance())
    print(boosted.effect("wt82_71"), end="\n\n")
    save(balance.plot(), "balance")
    save(after.plot(), "calibration")


def cutting_down(data: pd.DataFrame) -> None:
    print("\n2. Among those who kept smoking, does cutting down change weight?\n")
    smokers = data[data["qsmk"] == 0]
    fit = gv.GPSModel.from_formula(f"smkintensity82_71 ~ {TERMS}", smokers, variance="~ log(smokeintensity)").fit()
    print(f"The dose's spread grows as cigarettes a day to the power {fit.theta.iloc[0]:.2f}.")
    design = fit.weight()
    check("Rebalanced GPS weights", design.balance())
    curve = design.dose_response("wt82_71", doses=range(-10, 11, 5))
    print(f"\n{curve.summary()}\n")
    save(fit.plot_variance(), "variance")
    save(design.dose_response("wt82_71").plot(), "curve")


def main() -> None:
    data = gv.datasets.load_nhefs()
    quitting(data)
    cutting_down(data)


if __name__ == "__main__":
    main()
