"""`primrefs watch`: the program, then the report, then the program's own exit."""

import contextlib
import importlib.metadata
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from ..errors import Interrupted, UsageError
from ..files import require_writable, write_whole
from . import launcher
from .late_start import AfterTorch
from .report import WatchReport


def watch_program(
    command: Sequence[str], is_module: bool, json: str | None, fail: bool
) -> NoReturn:
    command = command[1:] if command and command[0] == "--" else command
    if not command:
        raise UsageError("name a script, or a module after -m (see primrefs watch --help)")
    program, *arguments = command
    if json is not None:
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
    raise SystemExit(ending.code or int(fail and bool(report.findings)))
