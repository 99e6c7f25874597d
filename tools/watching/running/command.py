"""`primrefs run`: the program, then the count of its edges, then the program's own exit."""

import argparse
import atexit
import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from ...errors import Interrupted, UsageError
from .. import launcher
from ..late_start import AfterTorch


def add_parser(commands: Any) -> None:
    run = commands.add_parser(
        "run",
        help="run a program on the refs, and count the edges that it meets",
        usage="%(prog)s [--ops A,B] [--exclude A,B] (SCRIPT | -m MODULE) [ARGS ...]",
        allow_abbrev=False,
    )
    run.set_defaults(run=_run)
    for name, meaning in {
        "ops": "only these ops, and no strong zeros",
        "exclude": "leave these ops to torch",
    }.items():
        run.add_argument(f"--{name}", type=_names, action="extend", metavar="A,B", help=meaning)
    run.add_argument("-m", action="store_true", help="run a module, as python -m does")
    run.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the program and its arguments"
    )


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split() or [text]


def _run(options: argparse.Namespace) -> NoReturn:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise UsageError("name a script, or a module after -m (see primrefs run --help)")
    stderr, process = sys.stderr, os.getpid()
    report: Callable[[], str] | None = None
    mistake: UsageError | None = None

    def start() -> None:
        nonlocal report, mistake
        from .... import decomps
        from .tally import Tally

        try:
            decomps.enable(ops=options.ops, exclude=options.exclude or ())
        except ValueError as error:
            # The names can be checked only now, in the middle of the program's `import torch`.
            mistake = UsageError(str(error))
            raise SystemExit from None
        report = Tally().report

    waiting = AfterTorch(start)
    ending = launcher.run(command[0], command[1:], options.m)
    vars(atexit)["_run_exitfuncs"]()  # The program's handlers are part of it.
    waiting.cancel()
    if mistake is not None:
        raise mistake

    if os.getpid() == process:  # A forked child returns here too.
        with contextlib.suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()  # So that the report comes last in a log of both streams.
        text = report() if report else "primrefs run: this process never imported torch."
        with contextlib.suppress(OSError, ValueError):
            print(text, file=stderr, flush=True)
    if isinstance(ending, KeyboardInterrupt):
        raise Interrupted
    raise ending
