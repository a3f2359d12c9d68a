"""Loops compiled by numba."""

import hashlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from numbers import Number
from typing import Any

import numpy as np
from numba import njit
from numba.core.caching import FunctionCache
from numba.core.registry import CPUDispatcher


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """As ``njit(cache=True)``, which raises where no folder can be written. Each process then compiles afresh."""

    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher: Any = njit(**options)(function)
        if dispatcher is not function:  # as it is under NUMBA_DISABLE_JIT
            dispatcher.__class__ = _Interruptible
            with suppress(RuntimeError):
                dispatcher._cache = _Cache(function)
        return dispatcher

    return decorate


class _Interruptible(CPUDispatcher):
    """Python meets a Ctrl-C while numba hands back the loop's arrays, and blames that on numba, as a SystemError."""

    def __call__(self, *args: Any, **options: Any) -> Any:
        try:
            return super().__call__(*args, **options)
        except SystemError as error:
            cause: BaseException = error
            while isinstance(cause, SystemError) and cause.__cause__:
                cause = cause.__cause__
            raise cause from None


class _Cache(FunctionCache):
    """numba's own watches only the loop's file, though it builds in whatever the loop takes from others."""

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        built_in = "\n".join(_built_in(self._py_func, set()))
        return *super()._index_key(sig, codegen), hashlib.sha256(built_in.encode()).hexdigest()


def _built_in(function: Callable[..., Any], seen: set[Callable[..., Any]]) -> Iterator[str]:
    """The constants that a loop names, and the source and constants of the loops that it calls."""
    seen.add(function)
    for name, value in sorted(inspect.getclosurevars(function).globals.items()):
        if not isinstance(value, CPUDispatcher):
            yield f"{name} = {value!r}" if isinstance(value, Number | str | tuple | np.ndarray) else name
        elif value.py_func not in seen:
            yield inspect.getsource(value.py_func)
            yield from _built_in(value.py_func, seen)
