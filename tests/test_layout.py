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


ROOMS = ["notices", "compat", "kernels", "table", "choices", "eager", "compiled"]


def test_imports_run_one_way_inside_decomps():
    ranks = {
        name: ROOMS.index(name.split(".")[2])
        for name in MODULES
        if name.startswith("primrefs.decomps.")
    }
    assert set(ranks.values()) == set(range(len(ROOMS)))
    for name, rank in ranks.items():
        assert not [x for x in imported_by(MODULES[name]) if ranks.get(x, 0) > rank], name
    assert len(list((ROOT / "decomps").glob("*.py"))) <= 3


def test_table_stays_the_function_though_a_subpackage_has_its_name():
    importlib.import_module("primrefs.decomps.table.registration")
    assert callable(importlib.import_module("primrefs.decomps").table)


def test_a_typical_op_is_named_in_four_files():
    """Its definition, its spec, the generated stub, and the list of a table's default ops."""
    sources = [*SOURCES, ROOT / "refs" / "__init__.pyi"]
    assert len([path for path in sources if "logaddexp2" in path.read_text()]) <= 4
