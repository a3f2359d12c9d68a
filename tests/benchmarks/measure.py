"""Time and memory of one call."""

import time
import tracemalloc


def seconds(call, clock=time.perf_counter):
    """The best time of up to seven runs, by default on the wall clock, stopping once they have taken two seconds."""
    times = []
    while len(times) < 7 and (sum(times) < 2 or (len(times) < 2 and sum(times) < 6)):
        start = clock()
        call()
        times.append(clock() - start)
    return min(times)


def megabytes(call):
    """The most memory that a run allocates at once, beyond what was there before it."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()
