"""Exact answers, worked out with no arithmetic of the refs."""

from .cases import Case, Scale, Situation
from .pointwise import Pointwise
from .rowwise import Rows, Rowwise

__all__ = ["Case", "Pointwise", "Rows", "Rowwise", "Scale", "Situation"]
