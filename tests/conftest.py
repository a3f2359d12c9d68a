import os

# The tests run in parallel, where more threads only fight. This must come before the libraries load.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import json
from pathlib import Path

import matplotlib
import pandas as pd
import pytest
from hypothesis import HealthCheck, settings

matplotlib.use("Agg")
settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

REFERENCE = Path(__file__).parent / "reference"


@pytest.fixture
def sample():
    """The table on which the R packages were run."""
    return pd.read_csv(REFERENCE / "sample.csv")


@pytest.fixture(scope="session")
def expected():
    return json.loads((REFERENCE / "expected.json").read_text())


@pytest.fixture(scope="session")
def expected_rows():
    return pd.read_csv(REFERENCE / "expected_rows.csv")


@pytest.fixture
def cohort():
    """The cohort on which the R packages were run."""
    return pd.read_csv(REFERENCE / "cohort.csv")


@pytest.fixture(scope="session")
def in_r():
    return json.loads((REFERENCE / "cohort.json").read_text())


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    import matplotlib.pyplot as plt

    plt.close("all")


@pytest.fixture(params=["binary", "dose"])
def kind(request):
    """Each kind of treatment."""
    return request.param
