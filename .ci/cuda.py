"""Runs the CUDA tests, the check and the benchmark, and writes their reports to a folder.

It needs no network and installs nothing: `python3 .ci/cuda.py FOLDER`, with a Python that has
torch. It exits 0 if every step passed, 1 if one did not, and 2 if it could not start.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
STEPS = ("tests", "check", "bench")
REPORTS = (
    *("summary.txt", "tests.txt", "tests.xml", "check.txt", "check.json", "check.html"),
    *("bench.txt", "bench.json"),
)
PRIMREFS = "import sys; from primrefs.tools.cli import main; sys.exit(main())"
BUILD = "import sys; from setuptools import build_meta; build_meta.build_wheel(sys.argv[1])"
DESCRIBE = """
import platform, sys, torch
if sys.argv[1] == "cuda" and not torch.cuda.is_available():
    sys.exit(f"no CUDA GPU is available to torch {torch.__version__}")
hardware = torch.cuda.get_device_name() if sys.argv[1] == "cuda" else "the CPU"
print(f"torch {torch.__version__} and Python {platform.python_version()} on {hardware}")
"""


class CannotStart(Exception):
    pass


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path, help="for the reports")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS, help="all by default")
    parser.add_argument("--ops", metavar="A,B", help="all by default")
    parser.add_argument("--quick", action="store_true", help="a few rows of the benchmark")
    parser.add_argument("--jobs", type=int, default=1, help="processes for the tests and the check")
    parser.add_argument(
        "--wheels", type=Path, metavar="FOLDER", help="wheels of packages that this Python lacks"
    )
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses")
    return parser.parse_args()


def python(*arguments: str | Path, cwd: Path) -> str:
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise CannotStart(done.stderr.strip().rpartition("\n")[2])
    return done.stdout


def unpack(scratch: Path, carried: Path | None) -> Path:
    """A folder that holds primrefs as pip would install it, entry points included."""
    if carried is not None and not carried.is_dir():
        raise CannotStart(f"{carried} is not a folder")
    # A build in the checkout would pick up whatever an earlier one left there.
    source = scratch / "source"
    for name in ("refs", "decomps", "opinfos", "tools"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    python("-c", BUILD, scratch, cwd=source)
    for wheel in [*(carried.glob("*.whl") if carried else ()), *scratch.glob("*.whl")]:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(scratch / "site")
    return scratch / "site"


def commands(options: argparse.Namespace, folder: Path) -> dict[str, list[str]]:
    tests = ["-m", "pytest", str(ROOT / "tests"), "-m", options.device, "-p", "no:cacheprovider"]
    tests += ["-q", "--tb=short", f"--junitxml={folder / 'tests.xml'}"]
    tests += ["-n", str(options.jobs)] if options.jobs > 1 else []
    tests += ["-k", options.ops.replace(",", " or ")] if options.ops else []
    shared = ["--device", options.device, *(["--ops", options.ops] if options.ops else [])]
    check = ["-c", PRIMREFS, "check", *shared, "--jobs", str(options.jobs)]
    check += [f"--{kind}={folder / f'check.{kind}'}" for kind in ("json", "html")]
    bench = ["-m", "primrefs.tools.bench", *shared, "--json", str(folder / "bench.json")]
    return {"tests": tests, "check": check, "bench": bench + ["--quick"] * options.quick}


def run_steps(options: argparse.Namespace, scratch: Path) -> bool:
    machine = python("-c", DESCRIBE, options.device, cwd=scratch)
    paths = [str(unpack(scratch, options.wheels)), os.environ.get("PYTHONPATH", "")]
    environment = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "PYTHONUNBUFFERED": "1"}
    folder: Path = options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    for name in REPORTS:  # or a step that fails early would seem to have made an older one
        (folder / name).unlink(missing_ok=True)

    statuses = []
    # Each line is written at once, so that a run that is cut off keeps what it has.
    with (folder / "summary.txt").open("w", buffering=1) as summary:

        def say(line: str) -> None:
            print(line, file=summary)
            print(line, flush=True)

        say(machine.strip())
        for step, command in commands(options, folder).items():
            if step in options.steps:
                with (folder / f"{step}.txt").open("w") as log:
                    status = subprocess.call(
                        [sys.executable, *command],
                        cwd=scratch,
                        env=os.environ | environment,
                        stdout=log,
                        stderr=subprocess.STDOUT,
                    )
                statuses.append(status)
                say(f"{step}: " + (f"FAILED with {status}, see {step}.txt" if status else "passed"))
    return not any(statuses)


def main() -> int:
    options = parse()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            return 0 if run_steps(options, Path(scratch)) else 1
    except (CannotStart, OSError, zipfile.BadZipFile) as error:
        print(f"cuda.py: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
