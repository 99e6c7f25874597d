"""The inputs that an op is checked on."""

from .draws import Draws
from .regions import ElementwiseSamples, RowSamples, Sample

__all__ = ["Draws", "ElementwiseSamples", "RowSamples", "Sample"]
