"""sqrt and hypot."""

import math
from typing import Any

import torch
from torch import Tensor

from ...refs.core.promotion import FLOATS, HALVES, INTEGERS
from ...refs.ops.roots import hypot, sqrt
from ...refs.semantics import Semantics
from ..compat.aten_kernels import unhooked
from .steps_eager import (
    aten,
    in_slabs,
    may_read,
    surely_above,
    surely_between,
    surely_finite,
    zero_unless_above_,
)
from .untraced import Gradients, Solved, as_compiled, eager, left_to_aten

square_root, _hypot = unhooked(aten.sqrt.default), unhooked(aten.hypot.default)


@eager(sqrt)
def _sqrt(semantics: Semantics, x: Tensor) -> Solved:
    def gradient(upstream: Tensor, root: Tensor) -> Gradients:
        twice = root + root
        return [zero_unless_above_(torch.div(upstream, twice, out=twice), root, 0)]

    value = square_root(x)
    if x.dtype not in HALVES:
        return Solved(value, gradient, (value,), stand_in=lambda root: root * root)

    is_positive = surely_above(x, 0)

    def from_input(upstream: Tensor, x: Tensor) -> Gradients:
        (result,) = in_slabs(lambda g, x: [x.rsqrt_().mul_(0.5).mul_(g)], upstream, x)
        return [result if is_positive else zero_unless_above_(result, x.abs(), 0)]

    return Solved(value, from_input, copies=[0], has_finite_slopes=is_positive)


@left_to_aten(sqrt)
def _is_real_and_untracked(semantics: Semantics, tracked: bool, x: Tensor) -> bool:
    return not tracked and x.dtype in FLOATS + INTEGERS


@eager(hypot)
def _length(semantics: Semantics, x: Tensor, y: Tensor) -> Solved | None:
    def gradients(upstream: Tensor, x: Tensor, y: Tensor, length: Any = None) -> Gradients:
        length = _hypot(x, y) if length is None else length
        if surely_between(length, torch.finfo(x.dtype).tiny, math.inf):
            return (x / length).mul_(upstream), (y / length).mul_(upstream)
        return as_compiled(hypot, semantics, x, y).backward(upstream, x, y)

    value = _hypot(x, y)
    if not surely_finite(value):
        if may_read(x) and (x.isnan().any() or y.isnan().any()):
            return None
        if semantics.hidden_nan == "nan":
            value.masked_fill_(x.isnan() | y.isnan(), math.nan)
    kept = () if x.dtype in HALVES else (value,)
    constants = [place for place, side in enumerate((x, y)) if not side.requires_grad]
    return Solved(value, lambda *given: in_slabs(gradients, *given), kept, copies=constants)
