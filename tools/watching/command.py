"""`primrefs watch`: the program, then the report, then the program's own exit."""

import argparse
import atexit
import contextlib
import importlib.metadata
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from ..errors import Interrupted, UsageError
from ..files import require_writable, write_whole
from . import launcher
from .late_start import AfterTorch
from .report import WatchReport


def add_parser(commands: Any) -> None:
    watch = commands.add_parser(
        "watch",
        help="run a program, and name the lines where a NaN is born or an edge is met",
        usage="%(prog)s [--json FILE] [--fail] (SCRIPT | -m MODULE) [ARGS ...]",
        allow_abbrev=False,
    )
    watch.set_defaults(run=lambda o: watch_program(o.command, o.m, o.json, o.fail))
    watch.add_argument("--json", metavar="FILE", help="write the report as JSON")
    watch.add_argument("--fail", action="store_true", help="exit 1 if a finding is not harmless")
    watch.add_argument("-m", action="store_true", help="run a module, as python -m does")
    watch.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the program and its arguments"
    )


def watch_program(
    command: Sequence[str], is_module: bool, json: str | None, fail: bool
) -> NoReturn:
    command = command[1:] if command and command[0] == "--" else command
    if not command:
        raise UsageError("name a script, or a module after -m (see primrefs watch --help)")
    program, *arguments = command
    if json is not None:
        json = _for_this_rank(json)
        require_writable(json)
        if Path(json).resolve() == Path(program).resolve():
            raise UsageError(f"{json} is named twice, so it would be overwritten")
        json = os.path.abspath(json)  # The program may change directory.

    stderr, process = sys.stderr, os.getpid()
    torch, primrefs = (importlib.metadata.version(name) for name in ("torch", "primrefs"))
    report = WatchReport(torch=torch, primrefs=primrefs)
    watching = contextlib.ExitStack()

    def start() -> None:
        nonlocal report
        from .session import watch_silently

        report = watching.enter_context(watch_silently())

    waiting = AfterTorch(start)
    ending = launcher.run(program, arguments, is_module)
    vars(atexit)["_run_exitfuncs"]()  # The program's handlers are part of it.
    waiting.cancel()

    if os.getpid() == process:  # A forked child returns here too.
        watching.close()
        with contextlib.suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()  # So that the report comes last in a log of both streams.
        with contextlib.suppress(OSError, ValueError):
            print(report, file=stderr, flush=True)
        if json is not None:
            write_whole(json, report.to_json())
    if isinstance(ending, KeyboardInterrupt):
        raise Interrupted
    raise SystemExit(ending.code or int(fail and report.failed))


def _for_this_rank(path: str) -> str:
    """Under torchrun, rank 0 writes `watch.json`, and rank 1 `watch.rank1.json`."""
    rank, file = os.environ.get("RANK", "0"), Path(path)
    is_other_rank = "WORLD_SIZE" in os.environ and rank.isdecimal() and int(rank) > 0
    if not is_other_rank or path.endswith(os.sep) or (file.exists() and not file.is_file()):
        return path
    return str(file.with_name(f"{file.stem}.rank{rank}{file.suffix}"))
