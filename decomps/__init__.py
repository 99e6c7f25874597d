"""The refs as decompositions. Importing this package registers nothing."""

from .compiled import inductor as _inductor  # noqa: F401 (it lends `enable` its compiler)
from .compiled.backends import backend
from .compiled.formulas.rewriting import stabilize
from .eager.blocks import suspended, use
from .eager.process import enable
from .table.profile import Profile
from .table.registration import register

# Loading the subpackage binds `table` to it, once. This line comes later, so the function stays.
from .table.tables import table

__all__ = ["Profile", "backend", "enable", "register", "stabilize", "suspended", "table", "use"]
