"""`refs/__init__.pyi`, which shows editors and type checkers the functions that `Op` makes."""

import ast
import inspect
import re
import sys
from pathlib import Path
from typing import Any

from primrefs import refs
from primrefs.refs.core.promotion import Operand
from primrefs.refs.registry import FUNCTIONS
from primrefs.tools.files import write_whole

_HEAD = """\
# `make docs` writes this file from __init__.py and the definitions in ops/.
# ruff: noqa: E501

from collections.abc import Sequence

import torch
from torch import Tensor

from .core.promotion import Operand
"""


def _function(name: str, function: Any) -> str:
    signature = str(inspect.signature(function)).replace(str(Operand), "Operand")
    signature = re.sub(r"torch\.(?=Tensor)|collections\.abc\.|primrefs[\w.]*\.", "", signature)
    summary = function.__doc__.partition("\n")[0]
    return f'def {name}{signature}:\n    """{summary}"""\n'


def render() -> str:
    module = ast.parse(Path(refs.__file__).read_text(encoding="utf-8"))
    imports = [
        ast.unparse(node)
        for node in module.body
        if isinstance(node, ast.ImportFrom) and node.names[0].name in refs.__all__
    ]
    functions = [_function(*item) for item in sorted(FUNCTIONS.items())]
    return "\n".join(
        [_HEAD + "\n".join(imports), f"\n__all__ = {sorted(refs.__all__)}\n", *functions]
    )


if __name__ == "__main__":
    write_whole(sys.argv[1], render())
