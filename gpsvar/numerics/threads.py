"""Linear algebra on one thread."""

import functools
import threading
from collections.abc import Callable

from threadpoolctl import ThreadpoolController

from gpsvar.numerics.progress import working


class _SharedLimit:
    """The limit belongs to the process, so the first thread to need it sets it, and the last restores it."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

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
