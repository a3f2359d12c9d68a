"""One line on stderr that says what a slow call is doing. A quick call prints nothing."""

import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import cache

import numpy as np
from tqdm import tqdm

DELAY, REFRESH = 2.0, 0.5  # seconds
UNWRITABLE = OSError, ValueError  # from a stderr that is full, broken or closed. Nothing may fail for want of a line


class Step:
    """A part of the work, which may count up to a `total`."""

    def __init__(self, label: str, total: int) -> None:
        self.label, self.total, self.start = label, total, time.monotonic()
        self.done = np.zeros(1, np.intp)  # an array, so that a compiled loop can add to it

    def counting[Item](self, items: Iterable[Item]) -> Iterator[Item]:
        for item in items:
            yield item
            self.done += 1

    def __str__(self) -> str:
        if self.total < 2:
            return self.label
        done, spent = int(self.done[0]), time.monotonic() - self.start
        left = f", {tqdm.format_interval(spent * (self.total - done) / done)} left" if done else ""
        return f"{self.label} {done:,}/{self.total:,}{left}"


class _Line:
    """The steps of one call that are under way, the outermost first."""

    def __init__(self) -> None:
        self.steps, self._start, self._lock = list[Step](), time.monotonic(), threading.Lock()
        self._text, self._stream = "", sys.stderr
        self.context = copy_context()  # the caller's, from which a notebook knows the cell to write in

    def draw(self) -> None:
        with self._lock, suppress(*UNWRITABLE):
            steps, spent = self.steps.copy(), time.monotonic() - self._start
            if steps and spent >= DELAY and self._stream is not None and not os.environ.get("TQDM_DISABLE"):
                self._write(" | ".join(filter(None, [f"gpsvar {tqdm.format_interval(spent)}", *map(str, steps)])))

    def wipe(self) -> None:
        with self._lock, suppress(*UNWRITABLE):
            if self._text:
                self._write("", end="\r")

    def _write(self, text: str, end: str = "") -> None:
        # Not by a tqdm bar, which keeps its lock for ever if a write fails.
        print(f"\r{text.ljust(len(self._text))}", end=end, file=self._stream, flush=True)
        self._text = text


_line: ContextVar[_Line | None] = ContextVar("line", default=None)


@contextmanager
def working(label: str = "", total: int = 0) -> Iterator[Step]:
    """Mark a step, as a block or a decorator. The outermost one starts the clock, and wipes the line at its end."""
    with _own_line(shown=True) as line:
        line.steps.append(step := Step(label, total))
        try:
            yield step
        finally:
            line.steps.pop()


def in_worker() -> AbstractContextManager[_Line]:
    """Keep a parallel worker from writing a line of its own over its caller's."""
    return _own_line(shown=False)


@contextmanager
def _own_line(*, shown: bool) -> Iterator[_Line]:
    if (line := _line.get()) is not None:
        yield line
        return
    line, watched = _Line(), _watched(os.getpid()) if shown else set()
    token = _line.set(line)
    watched.add(line)
    try:
        yield line
    finally:
        watched.remove(line)
        _line.reset(token)
        line.wipe()


@cache
def _watched(process: int) -> set[_Line]:
    """The lines that a process's one thread redraws, even while a long solve or a compiled loop cannot stop to."""
    lines = set[_Line]()

    def watch() -> None:
        while True:
            time.sleep(REFRESH)
            for line in lines.copy():
                line.context.run(line.draw)

    threading.Thread(target=watch, name=f"gpsvar progress {process}", daemon=True).start()
    return lines
