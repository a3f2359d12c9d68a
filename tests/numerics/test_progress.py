"""The bar that a slow call shows."""

import contextvars
import io
import sys
import threading
import time

import joblib
import numpy as np
import pytest

import gpsvar as gv
from gpsvar.design.matching.nearest_point import match_points
from gpsvar.numerics import progress
from gpsvar.numerics.parallel import parallel_map
from gpsvar.numerics.progress import working


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def showing(monkeypatch):
    """Makes a stream stderr, on which a bar is drawn at once."""
    monkeypatch.setattr(progress, "DELAY", 0)
    monkeypatch.setattr(progress, "REFRESH", 0.05)
    return lambda stream: monkeypatch.setattr(sys, "stderr", stream) or stream


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(("kind", "delay"), [(Terminal, 60), (io.StringIO, 0)], ids=["a quick call", "a log file"])
def test_nothing_is_written(showing, monkeypatch, kind, delay):
    stream = showing(kind())
    monkeypatch.setattr(progress, "DELAY", delay)
    with working("Step", 5):
        time.sleep(0.2)
    assert not stream.getvalue()


def test_nested_steps_share_a_bar_that_an_error_wipes(showing):
    stream = showing(Terminal())
    with pytest.raises(KeyError), working(), working("Outer", 4) as outer, working(), working("Inner", 9):
        outer.done += 1
        until(lambda: all(part in stream.getvalue() for part in ("gpsvar | Outer | Inner", "1/4")))
        raise KeyError
    until(lambda: stream.getvalue().endswith(" \r"))
    assert "/9" not in stream.getvalue()


def test_a_worker_draws_no_bar_of_its_own(showing):
    stream = showing(Terminal())

    def task(item):
        with working("Inner"):
            until(lambda: stream.getvalue().count("Outer") > 2)

    with joblib.parallel_config("threading"):
        parallel_map(task, [0, 1], n_jobs=2, label="Outer")
    assert "gpsvar | Inner" not in stream.getvalue()


def test_a_notebook_can_tell_which_cell_is_writing(showing):
    cell, writers = contextvars.ContextVar("cell", default=None), []

    class OutStream(io.StringIO):
        __module__ = "ipykernel.iostream"

        def write(self, text):
            writers.append(cell.get())
            return super().write(text)

    showing(OutStream())
    cell.set("this one")
    with working("Slow"):
        until(lambda: writers)
    assert set(writers) == {"this one"}


@pytest.mark.parametrize("fault", ["missing", "closed", "broken", "broken later", "stuck"])
def test_a_stderr_that_fails_costs_no_result_and_no_later_bar(showing, fault):
    freed = threading.Event()

    class Failing(Terminal):
        def write(self, text):
            if fault == "stuck":
                freed.wait()
            if fault == "broken" or (fault == "broken later" and "gpsvar" in self.getvalue()):
                raise BrokenPipeError
            return super().write(text)

    stream = showing(None if fault == "missing" else Failing())
    if fault == "closed":
        stream.close()
    with working("Slow"):
        time.sleep(0.15)
    freed.set()
    stream = showing(Terminal())
    with working("Later"):
        until(lambda: "Later" in stream.getvalue())


@pytest.fixture
def steps(monkeypatch):
    """Every step that is made."""
    made, step = [], progress.Task
    monkeypatch.setattr(progress, "Task", lambda *args: made.append(step(*args)) or made[-1])
    return made


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("rng", [None, np.random.default_rng(0)])
def test_a_compiled_search_counts_to_its_total(steps, replace, rng):
    targets, candidates = np.split(np.random.default_rng(1).normal(size=(3, 100)), [30], axis=1)
    match_points(targets, candidates, np.ones(30), k=2, replace=replace, caliper=np.inf, rng=rng)
    assert [(step.done[0], step.total) for step in steps] == [(30, 30) if replace else (60, 60)]


def test_an_analysis_counts_its_subgroups(steps, sample):
    data = sample.assign(group=np.arange(len(sample)) % 3)
    gv.PropensityModel.from_formula("a ~ x1", data).fit().weight().effect("y ~ x1", by="group")
    assert {(step.done[0], step.total) for step in steps if step.label == "Subgroups"} == {(3, 3)}
