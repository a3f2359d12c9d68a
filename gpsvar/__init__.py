"""Treatment effects and dose-response curves from observational data."""

from gpsvar import datasets, variance
from gpsvar.data.errors import GpsvarWarning, InputError
from gpsvar.design.given_weights import balance
from gpsvar.inference.bootstrap import bootstrap
from gpsvar.treatment.cross_fitting import cross_fit
from gpsvar.treatment.given_scores import from_scores
from gpsvar.treatment.gps_model import GPSModel
from gpsvar.treatment.gps_results import GPSResults
from gpsvar.treatment.propensity import PropensityModel

__all__ = [
    "GPSModel",
    "GPSResults",
    "GpsvarWarning",
    "InputError",
    "PropensityModel",
    "balance",
    "bootstrap",
    "cross_fit",
    "datasets",
    "from_scores",
    "variance",
]
