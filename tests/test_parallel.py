"""Loops give the same numbers in one process, in several, and on a Dask cluster."""

import warnings

import dask
import joblib
import numpy as np
import pytest
from distributed import Client, LocalCluster
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_info, threadpool_limits

import gpsvar as gv
from gpsvar.numerics.parallel import parallel_map
from gpsvar.studies.arms import binary_coverage
from tests.analyses import TERMS, fit


def every_loop(sample, n_jobs):
    def effect(data):
        return gv.PropensityModel.from_formula("a ~ x1", data).fit().weight().effect("y").estimate

    return [
        fit("dose", sample).match(n_jobs=n_jobs).tuning.to_numpy(float),
        gv.cross_fit(f"a ~ {TERMS}", sample, LogisticRegression(), n_jobs=n_jobs).scores,
        gv.bootstrap(effect, sample, reps=8, n_jobs=n_jobs).replicates,
        binary_coverage(reps=3, n=300, cases=["GLM"], n_jobs=n_jobs),
    ]


def assert_as_in_one_process(results, sample):
    for parallel, serial in zip(results, every_loop(sample, 1), strict=True):
        np.testing.assert_allclose(parallel, serial, rtol=1e-10)


@pytest.mark.slow
def test_processes(sample):
    assert_as_in_one_process(every_loop(sample, 2), sample)


class Counted:
    """Data that note each time that they arrive in a process."""

    def __init__(self, log):
        self.log, self.values = log, np.arange(100_000.0)

    def __setstate__(self, state):
        self.__dict__.update(state)
        with self.log.open("a") as file:
            file.write("arrived\n")


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # Dask's own sockets, as the cluster closes
@pytest.mark.slow
def test_dask_cluster(sample, tmp_path):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": tmp_path}
    with (
        dask.config.set({"distributed.scheduler.active-memory-manager.start": False}),  # it drops copies every 2 s
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster),
        joblib.parallel_config("dask"),
    ):
        results = every_loop(sample, -1)
        data = Counted(tmp_path / "log")
        assert parallel_map(lambda i: data.values[i], range(200), n_jobs=-1, label="") == list(range(200))
    assert_as_in_one_process(results, sample)
    assert 1 <= len(data.log.read_text().split()) <= 2


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.slow
def test_the_multiprocessing_backend_takes_a_closure():
    offset = 3
    with joblib.parallel_config("multiprocessing"):
        assert parallel_map(lambda i: i + offset, range(5), n_jobs=2, label="") == [3, 4, 5, 6, 7]


def test_threads_leave_the_warning_filters_and_the_blas_limit_alone(sample):
    def effect(data):
        return (
            fit("binary", data.assign(x1=data.x1.mask(data.x2 > data.x2.quantile(0.99))))
            .weight()
            .effect("y ~ 1")
            .estimate
        )

    with (
        threadpool_limits(2, "blas"),
        warnings.catch_warnings(record=True) as given,
        joblib.parallel_config("threading"),
    ):
        warnings.simplefilter("always")
        before = list(warnings.filters), threadpool_info()
        gv.bootstrap(effect, sample, reps=30, n_jobs=4)
        assert (warnings.filters, threadpool_info()) == before
    assert len(given) == 1  # that of the data's own run
