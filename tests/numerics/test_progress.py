"""The line that a slow call shows."""

import contextvars
import io
import sys
import time

import joblib
import numpy as np
import pytest

import gpsvar as gv
from gpsvar.numerics import progress
from gpsvar.numerics.parallel import parallel_map
from gpsvar.numerics.point_search import match_points
from gpsvar.numerics.progress import working


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(progress, "DELAY", 0)


def shown(capsys):
    """What is written next, which the call that waits here does nothing to bring about."""
    deadline = time.monotonic() + 20
    while "gpsvar" not in (text := capsys.readouterr().err) and time.monotonic() < deadline:
        time.sleep(0.02)
    return text


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_quick_call_prints_nothing(capsys, monkeypatch):
    monkeypatch.setattr(progress, "DELAY", 60)
    with working("Quick", 5):
        time.sleep(1.5 * progress.REFRESH)
    assert capsys.readouterr() == ("", "")


def test_nested_steps_share_a_line_that_an_error_wipes(capsys, impatient):
    with pytest.raises(KeyError), working("Outer", 4) as outer, working(), working("Inner"):
        outer.done += 1
        text = shown(capsys)
        raise KeyError
    assert "| Outer 1/4, 00:0" in text and " left | Inner" in text
    *_, last, end = capsys.readouterr().err.split("\r")
    assert last.isspace() and not end
    time.sleep(1.5 * progress.REFRESH)
    assert not capsys.readouterr().err


def test_a_worker_writes_no_line_of_its_own(capsys, impatient):
    def task(item):
        with working("Inner"):
            time.sleep(1.2 * progress.REFRESH)
            return item and shown(capsys)

    with joblib.parallel_config("threading"):
        text = parallel_map(task, [0, 1], n_jobs=2, label="Outer")[1]
    assert "Outer" in text and "Inner" not in text


def test_a_notebook_can_tell_which_cell_is_writing(impatient, monkeypatch):
    cell, writers = contextvars.ContextVar("cell", default=None), []

    class Notebook(io.StringIO):
        def write(self, text):
            writers.append(cell.get())
            return super().write(text)

    monkeypatch.setattr(sys, "stderr", Notebook())
    cell.set("this one")
    with working("Slow"):
        until(lambda: writers)
    assert set(writers) == {"this one"}


@pytest.mark.parametrize("fault", ["missing", "closed", "broken", "broken later"])
def test_a_stderr_that_fails_costs_no_result_and_no_later_line(capsys, impatient, monkeypatch, fault):
    class Pipe(io.StringIO):
        def write(self, text):
            if fault == "broken" or (fault == "broken later" and "gpsvar" in self.getvalue()):
                raise BrokenPipeError
            return super().write(text)

    stream, draw, tries = Pipe(), progress._Line.draw, []
    if fault == "closed":
        stream.close()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", None if fault == "missing" else stream)
        patch.setattr(progress._Line, "draw", lambda line: tries.append(draw(line)))
        with working("Slow"):
            until(lambda: tries)
    with working("Later"):
        assert "Later" in shown(capsys)


@pytest.fixture
def steps(monkeypatch):
    """Every step that is made."""
    made, step = [], progress.Step
    monkeypatch.setattr(progress, "Step", lambda *args: made.append(step(*args)) or made[-1])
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
