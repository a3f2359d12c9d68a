"""Imports run one way, and each outside library is known in one place."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "gpsvar"
# Each may import only those after it.
LAYERS = [
    "studies", "treatment", "design", "results", "estimators", "outcome", "stages", "inference", "variance", "report",
    "description", "data", "numerics",
]  # fmt: skip
HOMES = {"patsy": {"data"}, "matplotlib": {"report", "studies"}, "joblib": {"numerics"}, "numba": {"numerics"}}


def imported(tree):
    """The modules that a file imports. The class of figures, which only annotations name, does not count."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not (node.is_lazy and node.module == "matplotlib.figure"):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", LAYERS)
def test_imports(part):
    banned = {f"gpsvar.{earlier}" for earlier in LAYERS[: LAYERS.index(part)]}
    banned |= {library for library, homes in HOMES.items() if part not in homes}
    paths = [*PACKAGE.glob(f"{part}/**/*.py"), *PACKAGE.glob(f"{part}.py")]
    assert paths
    for path in paths:
        for module in imported(ast.parse(path.read_text(encoding="utf-8"))):
            assert not any(f"{module}.".startswith(f"{name}.") for name in banned), f"{path.name} imports {module}"


def test_the_files_of_the_scores_import_each_other_in_no_cycle():
    paths, prefix = (PACKAGE / "treatment").glob("*.py"), "gpsvar.treatment."
    graph = {}
    for path in paths:
        tree = ast.parse(path.read_text(encoding="utf-8"))
        modules = {module for module in imported(tree) if module.startswith(prefix)}
        graph[path.stem] = {module.removeprefix(prefix).split(".")[0] for module in modules}
    assert graph["propensity"]
    TopologicalSorter(graph).prepare()


def test_only_the_formula_folder_knows_patsy():
    folders = set()
    for path in PACKAGE.rglob("*.py"):
        modules = imported(ast.parse(path.read_text(encoding="utf-8")))
        if any(module.partition(".")[0] == "patsy" for module in modules):
            folders.add(path.parent)
    assert folders == {PACKAGE / "data" / "formula"}
