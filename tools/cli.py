"""The command line. It exits 0 if all is well, 1 for a mismatch, and 2 for bad usage."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from .checking import command as check
from .checking.reports import diff
from .errors import Interrupted, UsageError
from .explaining import command as explain
from .fit import command as fit
from .watching import command as watch

COMMANDS = (check, fit, explain, diff, watch)
"""Each has `add_parser(commands)`, which sets `run`. Only `run` may import torch, so that help and
usage errors do not wait for it."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="primrefs", description="Reference ops, checked at every edge.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        command.add_parser(commands)
    return parser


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
