"""The specs, one module for each family of ops. Each module lists its own in `OPS`."""

import importlib
import pkgutil

from ..spec import OpSpec

SPECS: dict[str, OpSpec] = {
    spec.name: spec
    for module in pkgutil.iter_modules(__path__)
    for spec in getattr(importlib.import_module(f".{module.name}", __name__), "OPS", ())
}
