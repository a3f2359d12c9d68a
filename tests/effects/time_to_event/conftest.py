import json
from pathlib import Path

import pandas as pd
import pytest

REFERENCE = Path(__file__).parents[2] / "reference"


@pytest.fixture
def cohort():
    """The cohort on which the R packages were run."""
    return pd.read_csv(REFERENCE / "cohort.csv")


@pytest.fixture(scope="session")
def in_r():
    return json.loads((REFERENCE / "cohort.json").read_text())
