"""What importing and installing the package does."""

import ast
import shutil
import tomllib
import zipfile

import pytest
from support import ROOT, run_python

MAY_IMPORT = {
    "refs": set(),
    "decomps": {"refs"},
    "opinfos": {"refs"},
    "tools": {"refs", "decomps", "opinfos"},
}

IMPORT_CHANGES_NOTHING = """
import sys, threading, torch, torch._decomp

def state():
    tables = {name: dict(table) for name, table in torch._decomp.global_decomposition_table.items()}
    ops = torch._C._dispatch_get_all_op_names()
    kernels = torch._C._dispatch_dump("aten::clamp"), dict(torch.ops.aten.clamp.default.py_kernels)
    return tables, ops, kernels, torch.get_rng_state().tolist(), torch.backends.flags_frozen()

before, loaded = state(), set(sys.modules)
from primrefs import decomps, refs
decomps.table()
assert state() == before
added = {name.split(".")[0] for name in set(sys.modules) - loaded} - set(sys.stdlib_module_names)
assert added == {"primrefs"}, added
assert not [name for name in sys.modules if name.startswith(("primrefs.opinfos", "primrefs.tools"))]

# The first use of ATEN asks torch for its conventions, whatever mode the caller is in.
with torch.inference_mode(), torch._subclasses.FakeTensorMode():
    refs.clamp(torch.ones(2), 0, 1, semantics=refs.ATEN)
x = torch.zeros(2, requires_grad=True)
(refs.clamp_min(x[0], 0, semantics=refs.ATEN) + x[1].clamp_min(0)).backward()
assert x.grad[0] == x.grad[1]
"""


def test_importing_changes_nothing_and_loads_only_torch():
    finished = run_python("-c", IMPORT_CHANGES_NOTHING)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_run_one_way(folder):
    for path in (ROOT / folder).rglob("*.py"):
        depth = len(path.relative_to(ROOT).parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == depth:
                names = [node.module] if node.module else [alias.name for alias in node.names]
                assert {name.split(".")[0] for name in names} <= {folder, *MAY_IMPORT[folder]}, path
                # An oracle may name a ref as the thing to test, but borrow none of its parts.
                taken = {alias.name for alias in node.names}
                assert folder != "opinfos" or taken <= {"refs", "registry"}, path


def test_the_wheel_holds_every_file_under_one_namespace(tmp_path):
    source = tmp_path / "source"
    for folder in MAY_IMPORT:
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    files = {
        f"primrefs/{p.relative_to(source).as_posix()}" for p in source.rglob("*") if p.is_file()
    }
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    # This builds an sdist, and the wheel from that.
    finished = run_python("-m", "build", "--no-isolation", "--outdir", tmp_path, source)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    (wheel,) = tmp_path.glob("*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name} == files
    assert {f"primrefs/{folder}/py.typed" for folder in MAY_IMPORT} <= files


def test_every_file_that_is_no_module_is_named_as_data():
    """New releases of setuptools add stubs unasked, which would hide that old ones do not."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    files = [path for folder in MAY_IMPORT for path in (ROOT / folder).rglob("*.*")]
    data = [path for path in files if path.suffix not in (".py", ".pyc")]
    assert ROOT / "refs/__init__.pyi" in data
    assert [p for p in data if not any(map(p.match, settings["package-data"]["*"]))] == []
