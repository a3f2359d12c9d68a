"""The default analyses, each in a process of its own so that its peak memory can be read."""

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import gpsvar as gv
from tests.benchmarks.tables import table, with_follow_up, with_sites


def _weights(data, terms):
    return gv.PropensityModel.from_formula(f"a ~ {terms}", data).fit().weight()


ROWS = {  # at which each has its aims
    "binary": 10**7,
    "dose": 10**7,
    "survival": 10**6,
    **{f"{name}, {sites} sites": 10**6 for name in ("binary", "dose") for sites in ("without", "with")},
}
ANALYSES = {
    "binary": lambda data, terms: _weights(data, terms).effect("y"),
    "dose": lambda data, terms: gv.GPSModel.from_formula(f"w ~ {terms}", data).fit().weight().dose_response("y"),
    "survival": lambda data, terms: _weights(data, terms).survival("Surv(years, died)"),
}


def _run(name, n):
    data, terms, _ = table(n)
    data = with_follow_up(data) if name == "survival" else data
    if "with sites" in name:
        data, terms = with_sites(data), f"{terms} + C(site)"
    analysis = ANALYSES[name.partition(",")[0]]
    analysis(data.head(2000), "x1")  # to load the compiled loops
    start = time.perf_counter()
    analysis(data, terms).summary_frame()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # Linux counts in KiB
    return {"seconds": time.perf_counter() - start, "GB, with the frame": peak}


def run_alone(name, n):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_run, name, n).result()
