"""The refs as decompositions. Importing this package registers nothing."""

from .compiled.backends import backend
from .eager.blocks import use
from .registration import register
from .tables import table

__all__ = ["backend", "register", "table", "use"]
