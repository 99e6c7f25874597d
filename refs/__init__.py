"""Reference ops with torch's names and arguments, and stated behaviour at every edge."""

from .idioms.gradients import apply_where, clip_grad, replace_grad, straight_through, zero_nan_grad
from .idioms.noise import exponential_like, gumbel_like, gumbel_softmax
from .idioms.zeros import strong_zeros
from .prims import PRIMITIVES
from .registry import FUNCTIONS as _FUNCTIONS
from .semantics import ATEN, STABLE, Semantics

__all__ = [
    "ATEN",
    "PRIMITIVES",
    "STABLE",
    "Semantics",
    "apply_where",
    "clip_grad",
    "exponential_like",
    "gumbel_like",
    "gumbel_softmax",
    "replace_grad",
    "straight_through",
    "strong_zeros",
    "zero_nan_grad",
]

# Editors and type checkers find these in __init__.pyi, which `make docs` writes.
globals().update(_FUNCTIONS)
__all__ += sorted(_FUNCTIONS)
