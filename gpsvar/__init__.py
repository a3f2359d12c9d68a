"""Treatment effects and dose-response curves from observational data."""

from gpsvar import datasets, variance
from gpsvar.data.errors import GpsvarWarning, InputError
from gpsvar.data.start_stop import to_periods
from gpsvar.design.balance.report import balance
from gpsvar.inference.bootstrap import bootstrap
from gpsvar.pooling import pool
from gpsvar.results.comparison import compare
from gpsvar.treatment.cross_fitting import cross_fit
from gpsvar.treatment.gps.model import GPSModel
from gpsvar.treatment.gps.results import GPSResults
from gpsvar.treatment.multinomial import MultinomialModel
from gpsvar.treatment.propensity import PropensityModel
from gpsvar.treatment.scores import from_scores

__all__ = [
    "GPSModel",
    "GPSResults",
    "GpsvarWarning",
    "InputError",
    "MultinomialModel",
    "PropensityModel",
    "balance",
    "bootstrap",
    "compare",
    "cross_fit",
    "datasets",
    "from_scores",
    "pool",
    "to_periods",
    "variance",
]
