"""The refs as decompositions. Importing this package registers nothing."""

from .registration import register
from .tables import table

__all__ = ["register", "table"]
