"""The rules of `docs/architecture.md` that the import contracts cannot express."""

import ast

import dapt.objectives
from dapt.objectives import OBJECTIVES, Objective
from tests.factories import ROOT

SOURCES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_bytes())
    for package in ("dapt", "data_tools")
    for path in (ROOT / package).rglob("*.py")
}
TORCH_PACKAGES = ("dapt/models/", "dapt/training/", "dapt/export/", "dapt/inference/backends/torch")


def list_imports(nodes):
    """Return the dotted name of everything that the import statements among `nodes` import."""
    return [
        f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    ]


def test_only_objectives_name_concrete_objectives():
    classes = {base for value in OBJECTIVES.values() for base in value.__mro__}
    names = {value.__name__ for value in classes - set(Objective.__mro__)} | {"OBJECTIVES"}
    violations = [
        (path, name)
        for path, tree in SOURCES.items()
        for name in list_imports(ast.walk(tree))
        if name.rpartition(".")[2] in names and not path.startswith("dapt/objectives/")
    ]
    assert violations == []


def test_only_torch_packages_import_torch_at_module_level():
    paths = [
        path
        for path, tree in SOURCES.items()
        if any(name.partition(".")[0] == "torch" for name in list_imports(tree.body))
    ]
    assert "dapt/training/trainer.py" in paths
    assert [path for path in paths if not path.startswith(TORCH_PACKAGES)] == []


def test_every_export_for_plug_ins_is_documented():
    manual = (ROOT / "docs/plug-ins.md").read_text("utf-8")
    assert [name for name in dapt.objectives.__all__ if f"`{name}" not in manual] == []
