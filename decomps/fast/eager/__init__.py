"""The fast paths of `use()`: aten's own kernels, a closed-form backward, and repairs at the edges.

On CPU a value is cheap to read, and `where` is ten times as slow as a product. So a path tests a
reduction, and repairs only if that shows an edge. Elsewhere it reads nothing, and always repairs.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f".{_module.name}", __name__)
