"""Installs outside the checkout, as users make them. `make test-install` runs these."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from support import ROOT

pytestmark = pytest.mark.install

COMPILED = """
import sys, torch

x = torch.full((2,), -torch.inf, requires_grad=True)
options = {"semantics": "stable"}
torch.compile(lambda x: x.logsumexp(0), backend="primrefs", options=options)(x).backward()
assert x.grad.tolist() == [0, 0]
assert sys.modules["primrefs.refs"].__file__.startswith(sys.prefix)
"""

TYPED = """\
import torch
from primrefs import decomps, opinfos, refs, tools

reveal_type(refs.logsumexp(torch.ones(2), 0))
reveal_type(decomps.table())
reveal_type(opinfos.op_db)
reveal_type(tools.check())
refs.clamp(torch.ones(2), semantics="stable")
"""


def run(*command, cwd, status=0, **variables):
    environment = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "MYPYPATH")}
    done = subprocess.run(
        command, cwd=cwd, env=environment | variables, capture_output=True, text=True, check=False
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The working tree's files as a git repository, and what `build` makes of that."""
    folder = tmp_path_factory.mktemp("sources")
    repository = folder / "repository"
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), listing.split("\0")):
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, repository / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "All"]):
        run("git", *command, cwd=repository)
    run(sys.executable, "-m", "build", "--outdir", folder, repository, cwd=folder)
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{repository.as_uri()}"}


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """It gets only what the package declares. The three installs share it, as torch is large."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, with_pip=True, symlinks=True)
    return folder / "bin"


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_an_install_checks_compiles_and_has_types(sources, environment, source, tmp_path):
    python, release = environment / "python", torch.__version__.partition("+")[0]
    run(python, "-m", "pip", "uninstall", "--yes", "primrefs", cwd=tmp_path)
    run(python, "-c", "import primrefs.refs", cwd=tmp_path, status=1)
    install = ["-m", "pip", "install", "--no-compile", f"torch=={release}", sources[source]]
    run(python, *install, cwd=tmp_path)

    check = ["check", "--ops", "relu", "--dtypes", "float32", "--html", "report.html"]
    assert "PASSED" in run(environment / "primrefs", *check, cwd=tmp_path)
    run(python, "-c", COMPILED, cwd=tmp_path)

    (tmp_path / "typed.py").write_text(TYPED)
    mypy = ["-m", "mypy", "--strict", "--python-executable", python, "typed.py"]
    cache = str(environment.parent / "mypy")
    lines = run(sys.executable, *mypy, cwd=tmp_path, status=1, MYPY_CACHE_DIR=cache).splitlines()
    wanted = ["Tensor", "OpOverload", "ExactOpInfo", "Report", 'expected "Semantics"', "1 error"]
    for line, words in zip(lines, wanted, strict=True):
        assert words in line


def test_the_oldest_setuptools_that_we_allow_builds_the_same_wheel(sources, tmp_path):
    (wanted,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    venv.create(tmp_path / "old", with_pip=True, symlinks=True)
    pip = [tmp_path / "old/bin/python", "-m", "pip"]
    run(*pip, "install", wanted.replace(">=", "=="), "wheel", cwd=tmp_path)
    run(*pip, "wheel", "--no-deps", "--no-build-isolation", sources["git"], cwd=tmp_path)
    old, new = (
        {name for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name}
        for wheel in (*tmp_path.glob("*.whl"), sources["wheel"])
    )
    assert old == new >= {"primrefs/refs/__init__.pyi"}


def test_the_cuda_command_needs_no_install(tmp_path):
    """Rehearsed on the CPU, by a Python that has neither primrefs nor expecttest, nor pip."""
    venv.create(tmp_path / "bare", symlinks=True)
    (site,) = (tmp_path / "bare").glob("lib/*/site-packages")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(word in path.name for word in ("primrefs", "expecttest", "pip")):
            (site / path.name).symlink_to(path)
    package = Path(importlib.util.find_spec("expecttest").origin).parent
    with zipfile.ZipFile(tmp_path / "expecttest.whl", "w") as wheel:
        for path in package.glob("*.py"):
            wheel.write(path, f"expecttest/{path.name}")
    command = [tmp_path / "bare/bin/python", ROOT / ".ci/cuda.py", "reports"]

    hidden = run(*command, cwd=tmp_path, status=2, CUDA_VISIBLE_DEVICES="")
    assert hidden == f"cuda.py: no CUDA GPU is available to torch {torch.__version__}\n"

    command += ["--device", "cpu", "--quick", "--ops", "clamp_max", "--steps", "tests"]
    reports = tmp_path / "reports"
    assert "tests: FAILED, as it needs expecttest\n" in run(*command, cwd=tmp_path, status=1)

    run(*command, "check", "bench", "--wheels", ".", cwd=tmp_path)
    summary = (reports / "summary.txt").read_text()
    assert summary.endswith("on the CPU\ncheck: passed\ntests: passed\nbench: passed\n")
    suites = ElementTree.parse(reports / "tests.xml").findall("testsuite")
    assert sum(int(suite.get("tests")) - int(suite.get("skipped")) for suite in suites) > 10
    assert json.loads((reports / "check.json").read_text())["passed"]
    assert "clamp_max" in (reports / "bench.json").read_text()
    assert "clamp_max" in (reports / "bench.txt").read_text()

    assert "unknown op 'nope'" in run(*command, "--ops", "nope", cwd=tmp_path, status=2)
    assert (reports / "summary.txt").read_text() == summary


def test_the_cuda_command_goes_on_where_it_was_cut_off(tmp_path):
    command = [sys.executable, ROOT / ".ci/cuda.py", tmp_path, "--device", "cpu", "--jobs", "1"]
    command += ["--steps", "check", "--ops", "relu,sigmoid"]

    def checked_ops():
        return {cell["op"] for cell in json.loads((tmp_path / "check.json").read_text())["cells"]}

    # A signal ends the budget at a known row.
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline().endswith("--ops=relu: passed\n")
        process.terminate()
    assert (process.returncode, checked_ops()) == (3, {"relu"})

    assert "1 of 2 rows are left" in run(*command, "--budget", "0", cwd=tmp_path, status=3)
    printed = run(*command, cwd=tmp_path)
    assert ("relu" in printed, "sigmoid" in printed) == (False, True)
    assert checked_ops() == {"relu", "sigmoid"}

    # A finished run is not gone on from, and leaves no report that could pass for the next one's.
    assert "2 of 2 rows are left" in run(*command, "--budget", "0", cwd=tmp_path, status=3)
    assert {path.name for path in tmp_path.iterdir()} == {"summary.txt", "progress.json"}
