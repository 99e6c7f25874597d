"""The command line. It exits 0 if all is well, 1 for a mismatch, and 2 for bad usage."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from .errors import Interrupted, UsageError
from .files import require_writable, write_whole


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split() or [text]


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="primrefs", description="Reference ops, checked at every edge.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    check = commands.add_parser(
        "check", help="run the samples through a target", allow_abbrev=False
    )
    check.set_defaults(run=_check)
    check.add_argument(
        "--target",
        default="refs",
        help="refs (the default), decomps, aten, torch-decomps, compile:BACKEND, "
        "export[:primrefs], onnxruntime[:primrefs], FILE.py:NAME or MODULE:NAME",
    )
    for name in ("ops", "dtypes"):
        check.add_argument(
            f"--{name}",
            type=_names,
            nargs="+",
            action="extend",
            metavar="A,B",
            help="all by default",
        )
    check.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    check.add_argument(
        "--semantics",
        metavar="stable|aten",
        help="by default both for primrefs' own code, and aten for any other target",
    )
    check.add_argument("--seed", type=int, default=0, help="picks the random samples (default 0)")
    check.add_argument("--jobs", type=int, metavar="N", help="the number of processes")
    check.add_argument("--known", metavar="FILE", help="accepted differences, in TOML")
    check.add_argument(
        "--write-known", metavar="FILE", help="write a new file that accepts all findings"
    )
    for name in ("json", "junit", "html"):
        check.add_argument(f"--{name}", metavar="FILE", help=f"write the report as {name.upper()}")

    explain = commands.add_parser("explain", help="show an op's formula, edges and traced graph")
    explain.set_defaults(run=_explain)
    explain.add_argument("op")

    diff = commands.add_parser("diff", help="say what changed between two JSON reports")
    diff.set_defaults(run=_diff)
    diff.add_argument("before", metavar="A.json")
    diff.add_argument("after", metavar="B.json")

    watch = commands.add_parser(
        "watch",
        help="run a program, and name its lines that sit on an edge",
        usage="%(prog)s [--json FILE] [--fail] (SCRIPT | -m MODULE) [ARGS ...]",
        allow_abbrev=False,
    )
    watch.set_defaults(run=_watch)
    watch.add_argument("--json", metavar="FILE", help="write the report as JSON")
    watch.add_argument("--fail", action="store_true", help="exit 1 if there is a finding")
    watch.add_argument("-m", action="store_true", help="run a module, as python -m does")
    watch.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the program and its arguments"
    )
    return parser


# Each command imports its own modules, so that help and usage errors do not wait for torch.


def _check(options: argparse.Namespace) -> int:
    outputs = {name: getattr(options, name) for name in ("json", "junit", "html", "write_known")}
    outputs = {name: path for name, path in outputs.items() if path is not None}
    _require_outputs(list(outputs.values()), options)

    from .checking import known
    from .checking.checker import check
    from .reports import html, junit, text

    report = check(
        options.target,
        ops=options.ops and [name for names in options.ops for name in names],
        dtypes=options.dtypes and [name for names in options.dtypes for name in names],
        device=options.device,
        semantics=options.semantics,
        seed=options.seed,
        known=options.known,
        jobs=options.jobs,
        progress=True,
    )
    renderers = {"junit": junit.render, "html": html.render, "write_known": known.draft_known}
    try:
        for name, path in outputs.items():
            write_whole(path, renderers[name](report) if name in renderers else report.to_json())
    finally:
        print(text.render(report))
    return 0 if report.passed else 1


def _require_outputs(paths: Sequence[str], options: argparse.Namespace) -> None:
    if options.write_known is not None and Path(options.write_known).is_file():
        raise UsageError(f"{options.write_known} exists, and its reasons would be lost")
    inputs = [options.known, options.target.rpartition(":")[0]]
    taken = {Path(path).resolve() for path in inputs if path}
    for path in paths:
        require_writable(path)
        if Path(path).resolve() in taken:
            raise UsageError(f"{path} is named twice, so it would be overwritten")
        taken.add(Path(path).resolve())


def _explain(options: argparse.Namespace) -> int:
    from .pages.explain import explain

    print(explain(options.op))
    return 0


def _diff(options: argparse.Namespace) -> int:
    from .reports.diff import changes, render
    from .reports.report import Report

    before, after = Report.load(options.before), Report.load(options.after)
    print(render(before, after))
    return 1 if changes(before, after) else 0


def _watch(options: argparse.Namespace) -> int:
    from .watching.command import watch_program

    watch_program(options.command, options.m, options.json, options.fail)


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        options = _parser().parse_args(arguments)
        status: int = options.run(options)
        sys.stdout.flush()
    except UsageError as error:
        print(f"primrefs: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except Interrupted:
        # Python then ends by the signal, which is what stops a shell's loop.
        sys.excepthook = lambda *error: None
        raise KeyboardInterrupt from None
    except RuntimeError as error:
        from ..refs.compat.missing_api import MissingTorchAPI

        if not isinstance(error, MissingTorchAPI):
            raise
        print(f"primrefs: {error}", file=sys.stderr)
        return 2
    return status
