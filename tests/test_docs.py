"""Every example in the README and the manual runs, and so does the demo."""

import re
from pathlib import Path

import pytest

from gpsvar import demo
from gpsvar.report.methods.references import REFERENCES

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


def test_the_manual_lists_every_paper_that_a_methods_paragraph_can_cite():
    listed = (ROOT / "docs" / "methods.md").read_text(encoding="utf-8").partition("## References")[2]
    assert [paper.title for paper in REFERENCES.values() if paper.title not in listed] == []


def test_demo_prints_two_balanced_analyses_in_two_screens_and_overwrites_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("gpsvar-curve.png").write_text("mine")
    demo.main()
    printed = capsys.readouterr().out
    assert len(printed.splitlines()) <= 90
    assert (printed.count(": balanced"), printed.count(": cannot tell")) == (2, 1)  # the last is the dose's
    assert "not balanced" not in printed.lower()
    assert "Dose-response curve of wt82_71" in printed
    gained = re.search(r"Mean difference (\S+)", printed)[1]
    assert float(gained) == pytest.approx(3.44, abs=0.25)  # Hernán and Robins' estimate, to half a standard error
    before, after = map(float, re.search(r"\(ICI\) from (\S+) to (\S+)\.", printed).groups())
    assert after < before / 2
    assert Path("gpsvar-curve.png").read_text() == "mine"
    assert Path("gpsvar-curve-2.png").read_bytes().startswith(b"\x89PNG")
