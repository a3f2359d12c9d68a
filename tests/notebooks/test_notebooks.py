"""Each notebook is stored clean with its output, and runs at small sizes."""

import ast
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[2] / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
SMALL = {"N": 600, "REPS": 3, "LEARNER_REPS": 1, "FOLDS": 2}


@pytest.fixture(params=NOTEBOOKS, ids=lambda path: path.stem)
def notebook(request):
    return nbformat.read(request.param, as_version=4)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def assert_clean(notebook):
    """Errors, warnings, progress bars and paths have no place in a tutorial's output."""
    for output in (output for cell in code_cells(notebook) for output in cell.outputs):
        assert output.output_type != "error" and output.get("name") != "stderr", output
        text = output.get("text") or output.data.get("text/plain", "")
        assert not re.search(r"(^|\s)/\w+/|[A-Z]:\\| at 0x", text), text


def test_there_are_eight():
    assert len(NOTEBOOKS) == 8


def test_a_whole_paper_takes_under_forty_lines():
    cells = code_cells(nbformat.read(FOLDER / "7-cohort-to-paper.ipynb", as_version=4))
    assert sum(bool(line.strip()) for cell in cells for line in cell.source.splitlines()) < 40


def test_stored_output_is_whole_and_clean(notebook):
    nbformat.validate(notebook)
    cells = code_cells(notebook)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert any("image/png" in output.get("data", {}) for cell in cells for output in cell.outputs)
    assert_clean(notebook)


def test_runs_at_small_sizes(notebook, tmp_path, monkeypatch):
    monkeypatch.setenv("TQDM_DISABLE", "1")
    monkeypatch.delenv("MPLBACKEND", raising=False)  # figures are then drawn inline, as a reader's are
    for cell in code_cells(notebook):
        if "sizes" in cell.metadata.get("tags", ()):
            names = [line.targets[0].id for line in ast.parse(cell.source).body]
            cell.source = "\n".join(f"{name} = {SMALL[name]}" for name in names)
    NotebookClient(notebook, timeout=120, resources={"metadata": {"path": tmp_path}}).execute()
    assert_clean(notebook)
