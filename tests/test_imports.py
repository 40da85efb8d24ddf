"""What the import linter cannot see: imports by a string, and circles within a layer."""

import ast
import graphlib
from pathlib import Path

import pytest

import tilewright as tw

SOURCE = Path(tw.__file__).parent
DYNAMIC_IMPORTS = {"import_module", "__import__"}


def module_name(path):
    return ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")


@pytest.fixture(scope="module")
def nodes():
    """Each module's imports and calls, including those inside functions and `TYPE_CHECKING`."""
    kinds = ast.Import | ast.ImportFrom | ast.Call
    trees = {module_name(path): ast.parse(path.read_bytes()) for path in SOURCE.rglob("*.py")}
    return {
        name: [node for node in ast.walk(tree) if isinstance(node, kinds)]
        for name, tree in trees.items()
    }


def imported_by(node, modules):
    if isinstance(node, ast.Import):
        return {alias.name for alias in node.names}
    if isinstance(node, ast.ImportFrom):
        assert not node.level, "imports are absolute"
        members = (f"{node.module}.{alias.name}" for alias in node.names)
        return {member if member in modules else node.module for member in members}
    return set()


def is_dynamic_import(node):
    function = getattr(node, "func", None)
    return getattr(function, "attr", getattr(function, "id", None)) in DYNAMIC_IMPORTS


def test_no_module_imports_another_folder_by_a_string(nodes):
    calls = [(name, node) for name in nodes for node in nodes[name] if is_dynamic_import(node)]
    assert calls
    for name, call in calls:
        (target,) = call.args
        if isinstance(target, ast.JoinedStr):  # its fixed start must name the caller's own folder
            folder = ".".join(name.split(".")[:2])
            assert target.values[0].value.startswith(f"{folder}."), name
        else:
            assert not target.value.startswith("tilewright"), name


def test_no_modules_import_each_other_in_a_circle(nodes):
    graph = {name: set().union(*(imported_by(n, nodes) for n in nodes[name])) for name in nodes}
    assert "tilewright.interop.dask" in graph["tilewright._deferred"]
    # The bridges use the public names, from the package that Python imports before them anyway.
    for name, imported in graph.items():
        if name.startswith("tilewright.interop"):
            imported.discard("tilewright")
    graphlib.TopologicalSorter(graph).prepare()  # raises, and lists the modules of a circle
