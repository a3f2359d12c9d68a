"""The one parallel loop, on whichever joblib backend the caller has chosen."""

import io
from collections.abc import Callable, Sequence
from types import LazyImportType
from typing import Any

import cloudpickle
from joblib import Parallel, delayed

from gpsvar.numerics.progress import in_worker, working


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        return (_itself, (obj.resolve(),)) if isinstance(obj, LazyImportType) else super().reducer_override(obj)


def _itself(value: Any) -> Any:
    return value


def pickled(value: Any) -> bytes:
    """As ``cloudpickle.dumps``, which fails on a function that names a lazy import that it has not yet used."""
    _Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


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


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], *, n_jobs: int | None, label: str
) -> list[Result]:
    """Apply `function` to each item, in order, and show the progress if that is slow."""
    job = _Job(function)
    with working(label, len(items)) as step:
        return Parallel(n_jobs=n_jobs)(delayed(_run)(job, item) for item in step.counting(items))
