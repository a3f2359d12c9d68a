"""The one parallel loop, on whichever joblib backend the caller has chosen."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import cloudpickle
from joblib import Parallel, delayed
from tqdm import tqdm

Item = TypeVar("Item")
Result = TypeVar("Result")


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
        return cloudpickle.dumps(self.function)  # the "multiprocessing" backend cannot pickle a closure

    def __setstate__(self, state: bytes) -> None:
        self.function = cloudpickle.loads(state)


def _run(job: _Job, item: Any) -> Any:
    return job.function(item)


def parallel_map(
    function: Callable[[Item], Result], items: Sequence[Item], *, n_jobs: int | None, label: str
) -> list[Result]:
    """Apply `function` to each item, in order. A progress bar appears after two seconds."""
    job, shown = _Job(function), tqdm(items, desc=label, delay=2, leave=False, file=sys.stderr)
    return Parallel(n_jobs=n_jobs)(delayed(_run)(job, item) for item in shown)
