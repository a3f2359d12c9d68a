"""Every example in the README and the manual runs, and so does the demo."""

import re
from pathlib import Path

import pytest

from gpsvar import demo

ROOT = Path(__file__).parent.parent
EXAMPLES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "example"}
    for block in EXAMPLES[page]:
        exec(compile(block, page, "exec"), scope)


def test_demo_prints_both_analyses_and_overwrites_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("gpsvar-curve.png").write_text("mine")
    demo.main()
    printed = capsys.readouterr().out
    for words in ("theta[log(smokeintensity)]", "Covariate balance", "GPS matching", "calibrated", "Effect of qsmk"):
        assert words in printed
    assert Path("gpsvar-curve.png").read_text() == "mine"
    assert Path("gpsvar-curve-2.png").read_bytes().startswith(b"\x89PNG")
