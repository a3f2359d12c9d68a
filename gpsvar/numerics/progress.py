"""What a slow call is doing, on a tqdm bar in a terminal or a notebook. A quick call, or a log file, gets none."""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context

import numpy as np
from tqdm import tqdm

DELAY, REFRESH = 2.0, 0.5  # seconds
UNWRITABLE = OSError, ValueError  # from a stderr that is broken or closed. Nothing may fail for want of a bar


class Task:
    """A part of the work, which may count up to a `total`."""

    def __init__(self, label: str, total: int) -> None:
        self.label, self.total = label, total
        self.done = np.zeros(1, np.intp)  # an array, so that a compiled loop can add to it

    def counting[Item](self, items: Iterable[Item]) -> Iterator[Item]:
        for item in items:
            yield item
            self.done += 1


_steps: ContextVar[list[Task] | None] = ContextVar("steps", default=None)  # under way, the outermost first


@contextmanager
def working(label: str = "", total: int = 0) -> Iterator[Task]:
    """Mark a step, as a block or a decorator. The outermost one starts the clock, and wipes the bar at its end."""
    step = Task(label, total)
    steps = _steps.get()
    if steps is None:
        with _tracked([step]) as steps, _shown(steps):
            yield step
        return
    steps.append(step)
    try:
        yield step
    finally:
        steps.remove(step)


@contextmanager
def in_worker() -> Iterator[None]:
    """Keep a parallel worker from drawing a bar of its own over its caller's."""
    with _tracked(_steps.get() or []):
        yield


@contextmanager
def _tracked(steps: list[Task]) -> Iterator[list[Task]]:
    token = _steps.set(steps)
    try:
        yield steps
    finally:
        _steps.reset(token)


@contextmanager
def _shown(steps: list[Task]) -> Iterator[None]:
    """A thread draws the bar, since a long solve or a compiled loop cannot stop to."""
    if not _watched():
        yield
        return
    finished = threading.Event()
    # From the caller's context a notebook knows the cell to write in.
    drawing = threading.Thread(target=_draw, args=(steps, finished), daemon=True, context=copy_context())
    drawing.start()
    try:
        yield
    finally:
        finished.set()
        drawing.join(REFRESH)  # a terminal that takes no more text must not hold up the result


def _watched() -> bool:
    """Whether stderr is a notebook's or a terminal's."""
    with suppress(AttributeError, *UNWRITABLE):
        return type(sys.stderr).__module__.startswith("ipykernel") or sys.stderr.isatty()
    return False


class _Bar(tqdm):
    monitor_interval = 0

    def display(self, *args: object, **options: object) -> bool:
        with suppress(*UNWRITABLE):  # tqdm would keep its lock for ever
            return super().display(*args, **options)
        return False


def _draw(steps: list[Task], finished: threading.Event) -> None:
    """One bar after another, each for the outermost step that counts."""

    def leading() -> Task:
        return next((step for step in steps.copy() if step.total > 1), steps[0])

    def labels() -> str:
        return " | ".join(["gpsvar", *(step.label for step in steps.copy() if step.label)])

    finished.wait(DELAY)
    with suppress(*UNWRITABLE):
        while not finished.is_set():
            step = leading()
            form = None if step.total > 1 else "{desc} [{elapsed}]"
            with _Bar(desc=labels(), total=step.total, initial=int(step.done[0]), leave=False, bar_format=form) as bar:
                while not finished.wait(REFRESH) and leading() is step:
                    bar.n = int(step.done[0])
                    bar.set_description_str(labels())
