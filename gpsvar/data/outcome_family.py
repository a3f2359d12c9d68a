"""The family of an outcome; and for one that gpsvar does not have, the one that serves."""

import re
from typing import Any

from gpsvar.data.errors import InputError, check_option
from gpsvar.numerics.families import GAUSSIAN, LOGIT, POISSON, Family

_FAMILIES = {family.name: family for family in (GAUSSIAN, LOGIT, POISSON)}
_LINKS = {"gaussian": "Identity", "binomial": "Logit", "poisson": "Log"}

_WHY = "That is valid because only the mean is modelled, and the errors are robust to any other variance or shape."
_AMOUNT = (
    'Leave family= out, as the default allows for a long tail; or for a log link use family="poisson", which takes '
    f'any amount from zero up. Both give scale="ratio". {_WHY}'
)
_COUNT = f'Use family="poisson", with person_time= for a rate. It allows for overdispersion and many zeros. {_WHY}'
_SHARE = f'Use family="binomial" for a proportion, or trials= for events out of a known number. {_WHY}'
_TIME = (
    'Write the outcome as "Surv(time, event)" and pass horizon= for the risk by that time, which is valid whether '
    "or not hazards are proportional. For arms, design.survival(...).hazard_ratio() gives Cox's."
)
_SERVES = {
    **dict.fromkeys(["gamma", "tweedie", "inversegaussian", "invgauss", "lognormal", "lognorm"], _AMOUNT),
    **dict.fromkeys(["negativebinomial", "negbinomial", "negbin", "nbinom", "nb", "quasipoisson"], _COUNT),
    **dict.fromkeys(["zeroinflatedpoisson", "zip", "zinb"], _COUNT),
    **dict.fromkeys(["beta", "betabinomial", "quasibinomial", "fractional"], _SHARE),
    **dict.fromkeys(["cox", "coxph", "phreg", "survival", "weibull"], _TIME),
    **dict.fromkeys(["quasi", "quasigaussian"], f'Use "gaussian", or "poisson" for a log link. {_WHY}'),
}


def read_family(family: Any) -> Family | None:
    """From a name, or from a statsmodels family or its class."""
    if family is None:
        return None
    name = family if isinstance(family, str) else (family if isinstance(family, type) else type(family)).__name__
    if advice := _SERVES.get(re.sub("[^a-z]", "", name.lower())):
        raise InputError(f"There is no {name} family, and none is needed. {advice}")
    name = name if isinstance(family, str) else name.lower()
    check_option("family", name, _FAMILIES)
    if hasattr(family, "link"):
        _check_link(name, type(family.link).__name__)
    return _FAMILIES[name]


def _check_link(family: str, link: str) -> None:
    if link.lower() != _LINKS[family].lower():
        serves = "poisson" if family == "gaussian" and link.lower() == "log" else family
        raise InputError(
            f'The {family} family takes its usual link, {_LINKS[family]}, not {link}. Use family="{serves}". That is '
            "valid because the link only shapes the outcome model: the results are means, and scale= says whether "
            "they are compared by a difference or a ratio."
        )
