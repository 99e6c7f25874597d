"""Small programs as people write them, each with a finite loss and a bad gradient on torch.

Each returns its loss, and then an independent formulation that never touches the edge: it indexes
where the program masks, or works in another domain. That one runs on torch alone, in float64.
"""

from . import branches, data, geometry, probabilities
from .common import GALLERY

__all__ = ["GALLERY", "branches", "data", "geometry", "probabilities"]
