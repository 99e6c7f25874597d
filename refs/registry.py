"""Every `Op` that a module of `refs/ops/` defines. All that is done per op starts here."""

import importlib
import pkgutil

from . import ops
from .core import Op

OPS: dict[str, Op[...]] = {
    op.name: op
    for family in pkgutil.iter_modules(ops.__path__)
    for op in vars(importlib.import_module(f"{ops.__name__}.{family.name}")).values()
    if isinstance(op, Op)
}

FUNCTIONS = {function.__name__: function for op in OPS.values() for function in op.functions}
"""The public functions, in-place forms included."""
