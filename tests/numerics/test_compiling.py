"""What is added to numba's compiled loops."""

import runpy
import signal
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from gpsvar.numerics.compiling import compiled

LOOPS = """
from elsewhere import FACTOR
from gpsvar.numerics.compiling import compiled

@compiled()
def inner(x):
    return FACTOR * x

@compiled()
def outer(x):
    return inner(x) + 1
"""


def test_a_loop_compiles_where_no_cache_can_be_written():
    scope = {}
    exec("def double(x): return 2 * x", scope)  # a function with no file has no cache folder either
    assert compiled()(scope["double"])(4) == 8


def test_the_cache_follows_a_constant_from_another_file(tmp_path, monkeypatch):
    (path := tmp_path / "loops.py").write_text(LOOPS)
    found = []
    for factor in (2, 3, 2):
        monkeypatch.setitem(sys.modules, "elsewhere", SimpleNamespace(FACTOR=factor))
        outer = runpy.run_path(path, run_name=__name__)["outer"]
        found.append((outer(10), len(outer.stats.cache_hits)))
    assert found == [(21, 0), (31, 0), (21, 1)]


@pytest.mark.skipif(sys.platform == "win32", reason="It has no timer to stand in for the key.")
def test_ctrl_c_in_a_loop_is_a_keyboard_interrupt():
    @compiled(nogil=True)
    def slow(x, count):
        for _ in range(count):
            x[0] = np.cos(x[0])
        return x[:1], x[1:]

    slow(np.zeros(2), 1)
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)
            slow(np.zeros(2), 10**7)
    finally:
        signal.signal(signal.SIGVTALRM, before)
