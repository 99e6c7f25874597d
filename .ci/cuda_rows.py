"""The work of `cuda.py`, cut into rows. A row is one process, so a device assert ends no other."""

import argparse
import importlib.util
import itertools
import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]

STEPS = {
    "check": ("txt", "json", "html"),
    "use": ("txt", "json", "html"),
    "compile": ("txt", "json", "html"),
    "tests": ("txt", "xml"),
    "bench": ("txt", "json"),
}
"""The most valuable comes first. Each has the suffixes of its reports."""

RESULT = "result"
"""The file that a row writes, in a folder of its own."""

_PRIMREFS = "import sys; from primrefs.tools.cli import main; sys.exit(main())"
_DEPENDENCIES = [
    "torch",
    "numpy",
    "jinja2",
    "loky",
    "cloudpickle",
    "mpmath",
    "msgspec",
    "sympy",
    "tqdm",
]
_TESTS_IN_A_ROW, _OPS_IN_A_BENCH_ROW = 40, 4


class CannotStart(Exception):
    pass


class Row(NamedTuple):
    step: str
    name: str
    arguments: Sequence[str]
    """Python's."""


class Survey(NamedTuple):
    heading: str
    works: dict[str, list[str]]
    """The chosen ops, each with the names of its calls in the benchmark."""
    lacks: dict[str, list[str]]
    """For each step, what it needs and does not find."""


def python(*arguments: str | Path, cwd: Path, statuses: Sequence[int] = (0,)) -> str:
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    if done.returncode not in statuses:
        raise CannotStart((done.stderr.strip() or done.stdout.strip()).rpartition("\n")[2])
    return done.stdout


def survey(options: argparse.Namespace, scratch: Path) -> Survey:
    """Asks another process, so that this one never holds the GPU."""
    printed = python("-P", __file__, options.device, *options.ops, cwd=scratch)
    return Survey(*json.loads(printed.splitlines()[-1]))


def rows_of(step: str, options: argparse.Namespace, machine: Survey, scratch: Path) -> list[Row]:
    if step == "tests":
        return list(_tests(options, scratch))
    if step == "bench":
        command = ["-m", "dev.bench", "--device", options.device, "--json", RESULT]
        return [Row(step, " ".join(x), command + x) for x in _bench_options(options, machine)]
    command = ["-c", _PRIMREFS, "check", "--device", options.device, "--jobs=1", "--json", RESULT]
    targets = {
        "check": [["--target=refs"]],
        "use": [["--target=use"]],
        # Each sample takes a compile, so that all dtypes would take hours.
        "compile": [
            ["--target=compile:primrefs", "--dtypes=float32", f"--semantics={preset}"]
            for preset in ("stable", "aten")
        ],
    }
    choices = [[*target, f"--ops={op}"] for target in targets[step] for op in machine.works]
    return [Row(step, " ".join(x), command + x) for x in choices]


def _tests(options: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    pytest = ["-m", "pytest", "-q", "-p", "no:cacheprovider", f"--rootdir={ROOT}"]
    selection = ["-m", f"{options.device} and not models and not install"]
    names = "" if "all" in options.ops else " or ".join(options.ops)
    # The step `check` has run the refs through the checker.
    selection += ["-k", f"not {options.device}-refs" + (f" and ({names})" if names else "")]
    listing = python(*pytest, "--collect-only", *selection, ROOT / "tests", cwd=scratch)
    found = [line for line in listing.splitlines() if line.startswith("tests/") and "::" in line]
    for _, of_one_file in itertools.groupby(found, lambda test: test.partition("::")[0]):
        for tests in _in_groups(list(of_one_file), _TESTS_IN_A_ROW):
            arguments = ["--tb=short", f"--junitxml={RESULT}", *(f"{ROOT}/{t}" for t in tests)]
            yield Row("tests", f"{len(tests)} from {tests[0]}", pytest + arguments)


def _bench_options(options: argparse.Namespace, machine: Survey) -> Iterator[list[str]]:
    """Not `model`, which would need the network, nor `headlines`, which `backend` holds."""
    if options.quick:
        yield ["--quick", *([] if "all" in options.ops else [f"--ops={','.join(options.ops)}"])]
        return
    groups = [f"--ops={','.join(x)}" for x in _in_groups(list(machine.works), _OPS_IN_A_BENCH_ROW)]
    yield from (["--parts=eager", ops] for ops in groups)
    for op, works in machine.works.items():
        yield from (["--parts=backend", f"--ops={op}", f"--call={work}"] for work in works)
    for part in ("refs", "compile", "scaling"):
        yield from ([f"--parts={part}", ops] for ops in groups)
    yield from ([f"--parts={part}"] for part in ("steps", "growth", "compiled-steps", "import"))


def _in_groups(names: list[str], size: int) -> list[list[str]]:
    return [names[start : start + size] for start in range(0, len(names), size)]


def _absent(*modules: str) -> list[str]:
    return [name for name in modules if importlib.util.find_spec(name) is None]


def _survey_here(device: str, *ops: str) -> Survey:
    if lacking := _absent(*_DEPENDENCIES):
        sys.exit(f"this Python lacks {' and '.join(lacking)}; --wheels can bring their wheels")
    torch = importlib.import_module("torch")
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"no CUDA GPU is available to torch {torch.__version__}")
    hardware = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    heading = f"torch {torch.__version__} and Python {platform.python_version()} on {hardware}"

    work = importlib.import_module("dev.bench.work")
    for op in ops:
        if op not in (*work.SPECS, "all"):
            sys.exit(f"unknown op {op!r}; choose from {', '.join(work.SPECS)}")
    chosen = work.SPECS if "all" in ops else ops
    works = {op: [each.name for each in work.works_of(op)] for op in chosen}

    # Triton builds its launchers with a C compiler, and Inductor its CPU kernels with one for C++.
    variable, *usual = ("CC", "gcc", "clang") if device == "cuda" else ("CXX", "g++", "clang++")
    compiling = _absent("triton") if device == "cuda" else []
    if not any(map(shutil.which, [os.environ.get(variable, ""), *usual])):
        compiling.append(usual[0])
    testing = _absent("pytest", "hypothesis", "expecttest")
    lacks = {"check": [], "use": [], "compile": compiling, "tests": testing, "bench": compiling}
    return Survey(heading, works, lacks)


if __name__ == "__main__":
    print(json.dumps(_survey_here(*sys.argv[1:])))
