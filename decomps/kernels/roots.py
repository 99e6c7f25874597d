"""sqrt and hypot."""

import math

import torch
from torch import Tensor

from ...refs import prims
from ...refs.core import Call
from ...refs.ops.guarding import larger_size
from ...refs.ops.overflow import shows_overflow
from ...refs.ops.roots import hypot, sqrt
from ...refs.prims import all_of, any_of, isinf, isnan, where
from .steps import Steps
from .traced import KeepingZeros, Traced, compiled


@compiled(sqrt)
def _sqrt(steps: Steps, call: Call, x: Tensor) -> Traced:
    def backward(upstream: Tensor, x: Tensor) -> list[Tensor]:
        root = value if steps.backward_reuses_forward else prims.sqrt(x)
        return [where(any_of(root == 0, upstream == 0), 0, upstream / (root * 2))]

    value = prims.sqrt(x)
    return KeepingZeros(value, backward)


def scales_for(size: Tensor) -> tuple[Tensor, Tensor]:
    """The powers of two that raise a tiny `size` and lower a huge one, so that squares are safe."""
    reach, one = math.frexp(torch.finfo(size.dtype).max)[1], prims.constant(1, size)
    edge, factor = 2.0 ** (reach * 3 // 8), 2.0 ** (reach * 3 // 4)
    return where(size < 1 / edge, factor, one), where(size > edge, 1 / factor, one)


def at_infinity(x: Tensor, share: Tensor) -> Tensor:
    """`share` with the sign of an infinite `x`, and 0 for any other."""
    return where(x == math.inf, share, where(x == -math.inf, -share, 0))


@compiled(hypot)
def _hypot(steps: Steps, call: Call, x: Tensor, y: Tensor) -> Traced:
    def backward(upstream: Tensor, x: Tensor, y: Tensor) -> list[Tensor]:
        up, down = scales_for(larger_size(x, y))
        a, b = x * (up * down), y * (up * down)
        inverse = prims.reciprocal(prims.sqrt(a * a + b * b))
        share = where(prims.abs(x) == prims.abs(y), upstream * 0.5, upstream)
        share = where(upstream == 0, upstream, math.nan) if shows_overflow(call) else share

        flat = any_of(all_of(x == 0, y == 0), isinf(x), isinf(y), upstream == 0)

        def gradient(side: Tensor) -> Tensor:
            return where(flat, at_infinity(side, share), upstream * (side * up * inverse * down))

        return [gradient(x), gradient(y)]

    value = prims.hypot(x, y)
    if call.semantics.hidden_nan == "nan":
        value = where(any_of(isnan(x), isnan(y)), math.nan, value)
    return KeepingZeros(value, backward)
