"""Loops compiled by numba."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numba import njit


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """As ``njit(cache=True)``, which raises where no folder can be written. Each process then compiles afresh."""

    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher = njit(**options)(function)
        with suppress(RuntimeError):
            dispatcher.enable_caching()
        return dispatcher

    return decorate
