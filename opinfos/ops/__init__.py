"""The specs, one module for each family of ops. Each module lists its own in `OPS`."""

import importlib
import pkgutil

from ..spec import OpSpec

# Reports and the op reference lead with these families. Any other is found, and follows them.
_LEADING = ("clamp", "selection", "power", "logsum", "softmax", "logistic", "entropy")

SPECS: dict[str, OpSpec] = {
    spec.name: spec
    for family in (*_LEADING, *(module.name for module in pkgutil.iter_modules(__path__)))
    for spec in getattr(importlib.import_module(f".{family}", __name__), "OPS", ())
}
