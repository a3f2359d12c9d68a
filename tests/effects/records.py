"""The records that the effect stage takes, built from a frame with a dose `w`."""

import gpsvar as gv
from gpsvar.data.outcome import read_outcome


def records(data, outcome="y", terms="a + b", *, family=None, person_time=None, **options):
    sample = gv.GPSModel.from_formula(f"w ~ {terms}", data, variance="~ 1", **options).fit()._dose_fit.sample
    return sample, read_outcome(sample, outcome, family=family, person_time=person_time, learner=None)
