"""From an influence function to an interval.

    influence.py      an estimator returns a `Linearized`: its values, and each row's influence on them
    sampling.py       the influence is summed within independent units, and squared: the sandwich
    small_samples.py  that covariance is corrected where a few rows, events or clusters carry it
    estimates.py      the result is an `Estimates`: values, covariance and degrees of freedom
    pooling.py        those of several imputed data sets become one
    contrasts.py      differences and ratios, with their limits and p-values
    bands.py          limits for many estimates at once
    hypothesis.py     tests of many at once

Beside that path are the bootstrap, the errors of a treatment model's own coefficients (coefficients.py and
jackknife.py), and a check that rows are as independent as the errors assume (shared_doses.py).
"""
