"""The refs as decompositions. Importing this package registers nothing."""

from .compiled.backends import backend
from .eager.blocks import suspended, use
from .eager.process import enable
from .profile import Profile
from .registration import register
from .tables import table

__all__ = ["Profile", "backend", "enable", "register", "suspended", "table", "use"]
