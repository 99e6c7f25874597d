"""The hand-written fast paths, a family to a file. Importing a module attaches its paths.

An op that has none here takes the generic ones of `interface.FastPath`. One stays only if it is 1.5
times as fast as those, or if a benchmark's goal needs it. The checker holds it to the op's bounds.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f".{_module.name}", __name__)
