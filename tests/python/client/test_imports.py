"""The client's modules import each other in one direction only."""

import ast
import graphlib

import pytest
from serving import ROOT


def imported_modules(source, package, modules):
    """The `modules` that `source` imports anywhere, even in a function or under TYPE_CHECKING."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parts = package[: len(package) + 1 - node.level] if node.level else ()
            base = ".".join([*parts, node.module] if node.module else parts)
            for alias in node.names:
                submodule = f"{base}.{alias.name}"
                found.add(submodule if submodule in modules else base)
    return found & modules


def import_graph(folder):
    """Maps each module of the package in `folder` to the package's modules that it imports."""
    paths = {}
    for path in folder.rglob("*.py"):
        parts = path.relative_to(folder.parent).with_suffix("").parts
        paths[".".join(parts).removesuffix(".__init__")] = path
    return {
        name: imported_modules(
            path.read_bytes(), path.parent.relative_to(folder.parent).parts, set(paths)
        )
        for name, path in paths.items()
    }


def find_cycle(graph):
    """One cycle, as a list in which each module imports the next. Empty if there is none."""
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return []


def test_the_client_has_no_import_cycle():
    graph = import_graph(ROOT / "clients/python/src/tenside")
    assert "tenside._tensor" in graph["tenside"]
    cycle = find_cycle(graph)
    assert not cycle, " imports ".join(cycle)


@pytest.mark.parametrize(
    "source",
    [
        "import package.upper",
        "import package as p",
        "from package import upper",
        "from package import name",
        "from package.upper import name",
        "from . import upper",
        "from .upper import name",
        "def function():\n    from package.upper import name",
        "if TYPE_CHECKING:\n    from package.upper import name",
    ],
)
def test_every_form_of_import_counts_towards_a_cycle(tmp_path, source):
    folder = tmp_path / "package"
    folder.mkdir()
    (folder / "__init__.py").write_text("from package.upper import name")
    (folder / "upper.py").write_text("from package import lower")
    (folder / "lower.py").write_text("import os")
    assert not find_cycle(import_graph(folder))
    (folder / "lower.py").write_text(source)
    assert "package.lower" in find_cycle(import_graph(folder))
