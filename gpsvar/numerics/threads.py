"""Linear algebra on one thread."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from threadpoolctl import ThreadpoolController

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_controller = functools.cache(ThreadpoolController)  # finding the libraries takes milliseconds


def one_thread(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run a function with BLAS on one thread.

    Blocks of rows are too small to gain from more. On a busy machine the threads wait for each other at every
    block, which makes a fit tens of times slower.
    """

    @functools.wraps(function)
    def limited(*args: Arguments.args, **options: Arguments.kwargs) -> Result:
        with _controller().limit(limits=1, user_api="blas"):
            return function(*args, **options)

    return limited
