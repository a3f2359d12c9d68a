"""Treatment effects and dose-response curves from observational data."""

from gpsvar import datasets, variance
from gpsvar.data.errors import GpsvarWarning, InputError
from gpsvar.design.given_weights import balance
from gpsvar.inference.bootstrap import bootstrap
from gpsvar.pooling import pool
from gpsvar.results.comparison import compare
from gpsvar.treatment.binary.model import PropensityModel
from gpsvar.treatment.cross_fitting import cross_fit
from gpsvar.treatment.dose.model import GPSModel
from gpsvar.treatment.dose.results import GPSResults
from gpsvar.treatment.given_scores import from_scores
from gpsvar.treatment.multinomial.model import MultinomialModel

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
    "variance",
]
