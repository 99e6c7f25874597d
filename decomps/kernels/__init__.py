"""Fast paths, in the same families as `refs/ops/`. Importing a module attaches its paths.

A definition guards each operand so that autograd finds the stated gradient, and pays for every
guard twice. A fast path states the value and the gradient apart. The checker holds it to the
definition's bounds.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f".{_module.name}", __name__)
