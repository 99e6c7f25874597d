"""`primrefs explain`."""

import argparse
from typing import Any

from ..files import show


def add_parser(commands: Any) -> None:
    explain = commands.add_parser("explain", help="show an op's formula, edges and traced graph")
    explain.set_defaults(run=_explain)
    explain.add_argument("op")


def _explain(options: argparse.Namespace) -> int:
    from .page import explain

    show(explain(options.op))
    return 0
