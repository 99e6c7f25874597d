"""Runs the checks, the tests and the benchmark on a GPU, and writes their reports to a folder.

It needs no network and installs nothing: `python3 .ci/cuda.py FOLDER`, with a Python that has
torch. A run that was cut off goes on where it stopped. It exits 0 if every step passed, 1 if one
did not, 2 if it could not start, and 3 if nothing failed but work is left.

A machine with no network usually lacks the wheels of msgspec, loky and cloudpickle, and may lack
tqdm, numpy, pytest, hypothesis and expecttest. Carry them in a folder, and name it with --wheels.
"""

import argparse
import hashlib
import math
import os
import shutil
import signal
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from cuda_rows import ROOT, STEPS, CannotStart, Survey, python, rows_of, survey
from cuda_runner import Progress, Runner

PACKAGES = ("refs", "decomps", "opinfos", "tools")
BUILD = "import sys; from setuptools import build_meta; build_meta.build_wheel(sys.argv[1])"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path, help="for the reports")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS, help="all by default")
    parser.add_argument("--ops", metavar="A,B", default="all", help="all by default")
    parser.add_argument(
        "--budget", type=float, default=math.inf, metavar="SECONDS", help="when to stop"
    )
    parser.add_argument("--quick", action="store_true", help="a few rows of the benchmark")
    parser.add_argument("--jobs", type=int, default=cores(), help="one to a core by default")
    parser.add_argument(
        "--wheels", type=Path, metavar="FOLDER", help="wheels of packages that this Python lacks"
    )
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses")
    options = parser.parse_args()
    if options.jobs < 1 or not options.budget >= 0:
        parser.error("--jobs must be at least 1, and --budget at least 0")
    options.steps = [step for step in STEPS if step in options.steps]
    options.ops = options.ops.replace(",", " ").split() or [options.ops]
    return options


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def install(scratch: Path, carried: Path | None) -> None:
    """Give the processes that we start primrefs as pip would install it, and the carried wheels."""
    if carried is not None and not carried.is_dir():
        raise CannotStart(f"{carried} is not a folder")
    paths = [str(scratch / "site"), os.environ.get("PYTHONPATH", "")]
    os.environ.update(PYTHONPATH=os.pathsep.join(filter(None, paths)), PYTHONUNBUFFERED="1")

    def unpack(folder: Path) -> None:
        for wheel in folder.glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(scratch / "site")

    if carried is not None:
        unpack(carried)
    # A build in the checkout would pick up whatever an earlier one left there.
    source = scratch / "source"
    for name in PACKAGES:
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    try:
        python("-c", BUILD, scratch, cwd=source)
    except CannotStart as error:
        raise CannotStart(f"the build, which needs setuptools 70.1, failed: {error}") from error
    unpack(scratch)
    shutil.copytree(ROOT / "dev", scratch / "site/dev")


def fingerprint(machine: Survey) -> str:
    """Saved rows count only for the same code on the same torch and hardware."""
    digest = hashlib.sha256(machine.heading.encode())
    for name in (*PACKAGES, "dev", "tests"):
        for path in sorted((ROOT / name).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def run_steps(options: argparse.Namespace, scratch: Path) -> int:
    deadline = time.monotonic() + options.budget
    install(scratch, options.wheels)
    machine = survey(options, scratch)
    folder: Path = options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    request = repr([options.steps, options.ops, options.quick])
    progress = Progress(folder, fingerprint(machine), request)
    runner = Runner(progress, scratch, deadline)
    for stopping in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stopping, lambda *_: runner.stop())

    verdicts = {
        step: f"FAILED, as it needs {' and '.join(lacking)}"
        for step in options.steps
        if (lacking := machine.lacks[step])
    }
    for step, verdict in verdicts.items():
        print(f"{step}: {verdict}", file=sys.stderr)
    planned = {}
    with runner:
        for step in (step for step in options.steps if step not in verdicts):
            try:
                planned[step] = rows_of(step, options, machine, scratch)
            except CannotStart as error:
                verdicts[step] = f"FAILED, {error}"
            else:
                # Whatever else runs would show in a timing.
                runner.run(planned[step], jobs=1 if step == "bench" else options.jobs)
    verdicts |= {step: progress.verdict(step, rows) for step, rows in planned.items()}
    is_finished = all(map(progress.has, (row for rows in planned.values() for row in rows)))

    summary = "".join(f"{step}: {verdicts[step]}\n" for step in options.steps)
    (folder / "summary.txt").write_text(f"{machine.heading}\n{summary}")
    print(f"{machine.heading}\n{summary}", end="", flush=True)
    # -P keeps this file from standing in for NVIDIA's package `cuda`.
    python("-P", ROOT / ".ci/cuda_reports.py", progress.path, cwd=scratch)
    if is_finished:
        progress.finish()
    return 1 if "FAILED" in summary else 0 if is_finished else 3


def main() -> int:
    options = parse()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            return run_steps(options, Path(scratch))
    except (CannotStart, OSError, zipfile.BadZipFile) as error:
        print(f"cuda.py: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
