"""Reference ops with torch's names and arguments, and stated behaviour at every edge."""

from .clamps import clamp, clamp_, clamp_max, clamp_max_, clamp_min, clamp_min_
from .logsums import logsumexp
from .powers import pow, pow_
from .prims import PRIMITIVES
from .semantics import ATEN, STABLE, Semantics

__all__ = [
    "ATEN",
    "PRIMITIVES",
    "STABLE",
    "Semantics",
    "clamp",
    "clamp_",
    "clamp_max",
    "clamp_max_",
    "clamp_min",
    "clamp_min_",
    "logsumexp",
    "pow",
    "pow_",
]
