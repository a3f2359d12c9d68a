"""Processes and threads: the one parallel loop, on the caller's joblib backend, and the limit on BLAS's threads."""

import functools
import io
import threading
from collections.abc import Callable, Sequence
from types import LazyImportType
from typing import Any

import cloudpickle
from joblib import Parallel, delayed
from threadpoolctl import ThreadpoolController

from gpsvar.numerics.progress import in_worker, working


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], *, n_jobs: int | None, label: str
) -> list[Result]:
    """Apply `function` to each item, in order, and show the progress if that is slow."""
    job = _Job(function)
    with working(label, len(items)) as step:
        return Parallel(n_jobs=n_jobs)(delayed(_run)(job, item) for item in step.counting(items))


def one_thread[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run a function with BLAS on one thread, and show its progress if it is slow.

    Blocks of rows are too small to gain from more. On a busy machine the threads wait for each other at every
    block, which makes a fit tens of times slower.
    """

    @functools.wraps(function)
    def limited(*args: Arguments.args, **options: Arguments.kwargs) -> Result:
        with _limit, working():
            return function(*args, **options)

    return limited


def pickled(value: Any) -> bytes:
    """As ``cloudpickle.dumps``, which fails on a function that names a lazy import that it has not yet used."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        return (_itself, (obj.resolve(),)) if isinstance(obj, LazyImportType) else super().reducer_override(obj)


def _itself(value: Any) -> Any:
    return value


class _Job:
    """A function with the data that it closes over.

    joblib's Dask backend sends an argument to each worker once, not with every task, only if the
    argument reports a large size. A closure never does.
    """

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __sizeof__(self) -> int:
        return 2**20

    def __getstate__(self) -> bytes:
        return pickled(self.function)  # the "multiprocessing" backend cannot pickle a closure

    def __setstate__(self, state: bytes) -> None:
        self.function = cloudpickle.loads(state)


def _run(job: _Job, item: Any) -> Any:
    with in_worker():
        return job.function(item)


class _SharedLimit:
    """The limit belongs to the process, so the first thread to need it sets it, and the last restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0

    @functools.cached_property
    def _controller(self) -> ThreadpoolController:
        return ThreadpoolController()  # finding the libraries takes milliseconds

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limit = self._controller.limit(limits=1, user_api="blas")
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limit.restore_original_limits()


_limit = _SharedLimit()
