"""Judging what a target did with a sample."""

from .comparison import alike
from .judge import Judge, significant_strides
from .verdict import KINDS, Mismatch, Standard, Verdict

__all__ = ["KINDS", "Judge", "Mismatch", "Standard", "Verdict", "alike", "significant_strides"]
