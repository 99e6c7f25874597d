"""The source's folders stay small, and its modules import one another in no circle."""

import ast
import graphlib
import importlib.util

import pytest
from support import ROOT

SOURCES = sorted(
    path
    for package in ("refs", "decomps", "opinfos", "tools")
    for path in (ROOT / package).rglob("*.py")
)


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(("primrefs", *parts)).removesuffix(".__init__")


MODULES = {module_name(path): path for path in SOURCES}


def imported_by(path):
    """Also inside a function or for a type checker, since a reader must follow those too."""
    package = module_name(path.with_name("__init__.py"))
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield name if (name := f"{source}.{alias.name}") in MODULES else source


def test_imports_make_no_circle():
    imports = {name: MODULES.keys() & imported_by(path) for name, path in MODULES.items()}
    assert "primrefs.refs.semantics" in imports["primrefs.refs"]
    graphlib.TopologicalSorter(imports).prepare()


@pytest.mark.parametrize(
    "folder",
    sorted(
        {
            str(path.parent.relative_to(ROOT))
            for path in SOURCES
            if not {"ops", "kernels"} & set(path.relative_to(ROOT).parts)
        }
    ),
)
def test_a_folder_has_at_most_twelve_modules(folder):
    assert len(list((ROOT / folder).glob("*.py"))) <= 12
