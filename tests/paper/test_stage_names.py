"""The paragraph knows the stages' classes by name alone, so a renamed one would lose its sentences in silence."""

import re
from pathlib import Path

import gpsvar
from gpsvar.paper.design import DESIGNS


def test_every_class_that_the_paragraph_names_exists():
    sources = {path: path.read_text(encoding="utf-8") for path in Path(gpsvar.__file__).parent.rglob("*.py")}
    paper = "".join(text for path, text in sources.items() if path.parent.name == "paper")
    stages = "".join(text for path, text in sources.items() if {"design", "effects", "inference"} & set(path.parts))
    named = {*DESIGNS, *re.findall(r'\b(?:asks|uses|factors|layers|is_a)\((?:\w+, )?"(\w+)"\)', paper)}
    assert {"Trend", "Tilt", "PerArm", "DoseWeights"} <= named <= set(re.findall(r"^class (\w+)", stages, re.MULTILINE))
