"""The two files of the manual's new op, put into a copy of the project, are all that it needs."""

import os
import re
import shutil

import pytest
from support import ROOT, run_python

USES = """
import torch
from primrefs import decomps, refs, tools
from primrefs.refs.registry import OPS
from dev.bench.work import works_of
from primrefs.tools.explaining.page import explain

x, calls = torch.tensor([-1, 0.25, 2], requires_grad=True), []
OPS["hardshrink"].quirks.append(calls.append)

def runs_ours(function):
    calls.clear()
    return function(x).tolist() == [-1, 0, 2] and len(calls) > 0

kernel = torch.ops.aten.hardshrink.default
assert runs_ours(refs.hardshrink)
assert runs_ours(decomps.table("hardshrink")[kernel]) and kernel not in decomps.table()
assert runs_ours(decomps.use()(torch.nn.Hardshrink()))
portable = decomps.backend(lambda graph, inputs: graph, semantics=refs.STABLE)
assert runs_ours(torch.compile(torch.nn.Hardshrink(), backend=portable))
options = {"semantics": "stable"}
assert runs_ours(torch.compile(torch.nn.Hardshrink(), backend="primrefs", options=options))
assert tools.check(ops="hardshrink").passed
assert "on a corner" in explain("hardshrink")
assert works_of("hardshrink")
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs Python on the copy."""
    folder = tmp_path_factory.mktemp("copy")
    project, clutter = folder / "primrefs", shutil.ignore_patterns("__pycache__")
    for name in ("refs", "decomps", "opinfos", "tools", "dev", "tests"):
        shutil.copytree(ROOT / name, project / name, ignore=clutter)
    shutil.copy(ROOT / "pyproject.toml", project)
    (project / "__init__.py").touch()
    manual = (ROOT / "docs" / "adding-an-op.md").read_text()
    files = re.findall(r"^```py\n# (\S+)\n(.*?)^```", manual, re.MULTILINE | re.DOTALL)
    assert len(files) == 2
    for name, source in files:
        (project / name).write_text(source)
    environment = os.environ | {"PYTHONPATH": str(folder), "EXPECTTEST_ACCEPT": "1"}
    return lambda *arguments: run_python(*arguments, cwd=project, env=environment)


def test_every_route_and_tool_takes_it(python):
    finished = python("-c", USES)
    assert finished.returncode == 0, finished.stderr


def test_the_tests_of_each_op_take_it(python):
    folders = ["tests/refs", "tests/decomps", "tests/opinfos", "tests/tools"]
    finished = python("-m", "pytest", "-q", *folders, "-m", "not slow", "-k", "hardshrink")
    assert finished.returncode == 0, finished.stdout
    assert int(re.search(r"(\d+) passed", finished.stdout)[1]) >= 15


def test_the_manuals_slope_is_the_sources():
    manual = (ROOT / "docs" / "adding-an-op.md").read_text()
    (slope,) = re.findall(r"^```py\n(@slope.*?)^```", manual, re.MULTILINE | re.DOTALL)
    assert slope in (ROOT / "refs" / "ops" / "logistic.py").read_text()
