"""maximum, minimum, relu and nan_to_num."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...refs import prims
from ...refs.core import Call
from ...refs.core.promotion import BOOL, FLOATS, INTEGERS
from ...refs.ops.selection import maximum, minimum, nan_to_num, relu
from ...refs.prims import where
from ...refs.semantics import Semantics
from ...refs.zeros.hinges import may_be_hinge, note_no_zeros
from ..compat.aten_kernels import unhooked
from .eager_math import ZERO_KEEPS_ITS_SIGN, aten, where_above, where_marked
from .interface import FastPath, Gradients, Result, fast_path, linked_to
from .reading import avoids, surely_above
from .tuning import Tuning

_nan_to_num_into = unhooked(aten.nan_to_num.out)


@fast_path(maximum, minimum)
class Extremum(FastPath):
    needs_float64 = False

    def is_atens(self, semantics: Semantics, tracked: bool, a: Tensor, b: Tensor) -> bool:
        return (a.dtype, a.device) == (b.dtype, b.device) and a.dtype in BOOL + INTEGERS

    def is_ordinary(self, a: Tensor, b: Tensor) -> bool:
        return avoids(a, 0) and avoids(b)

    def eager(self, semantics: Semantics, a: Tensor, b: Tensor) -> Result:
        value, needed = self.aten(a, b), (a.requires_grad, b.requires_grad)
        if not surely_above((a if a.numel() < b.numel() else b).abs(), 0):
            # A maximum has the sign bit if both operands do, and a minimum if either does.
            join = torch.bitwise_and if self.op is maximum else torch.bitwise_or
            bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}[a.element_size()]
            value.copysign_(join(a.view(bits), b.view(bits)).view(a.dtype))
        order = 1 if self.op is maximum else -1
        return Result(
            value, lambda upstream, *pair: to_the_larger(upstream, needed, *pair[::order])
        )

    def traced(self, tuning: Tuning, call: Call, a: Tensor, b: Tensor) -> Result:
        def backward(upstream: Tensor, *pair: Tensor) -> Gradients:
            a, b = pair if self.op is maximum else pair[::-1]
            share = where(a == b, upstream * 0.5, upstream)
            return [where(a >= b, share, 0), where(b >= a, share, 0)]

        # The sum passes a NaN on, and of two zeros it prefers +0.
        wins, total = (a > b, a + b) if self.op is maximum else (a < b, -(-a - b))
        return Result(where(prims.abs(a) + prims.abs(b) > 0, where(wins, a, b), total), backward)


def to_the_larger(upstream: Tensor, needed: tuple[bool, bool], a: Tensor, b: Tensor) -> Gradients:
    """The gradients of `maximum(a, b)`."""
    a = a.expand_as(upstream)
    wins = [test(a, b, out=torch.empty_like(upstream)) for test in (torch.ge, torch.le)]
    share = torch.add(*wins)
    torch.div(upstream, share, out=share)
    return [where_marked(w, share) if need else None for w, need in zip(wins, needed, strict=True)]


@fast_path(relu)
class Relu(FastPath):
    def is_atens(self, semantics: Semantics, tracked: bool, x: Tensor) -> bool:
        if tracked and may_be_hinge(x) and not note_no_zeros(x):
            return False
        return (ZERO_KEEPS_ITS_SIGN and x.is_cpu) or x.dtype in INTEGERS

    def eager(self, semantics: Semantics, x: Tensor) -> Result:
        def backward(upstream: Tensor, value: Tensor) -> Gradients:
            return [where_above(value, 0, upstream)]

        is_exact = ZERO_KEEPS_ITS_SIGN and x.is_cpu
        value = prims.stock(torch.relu, x) if is_exact else torch.where(x < 0, 0, x)
        return Result(value, backward, (value,), stand_in=lambda value: value)

    def adjust_upstream(self, call: Call) -> Callable[[Tensor], Tensor]:
        return linked_to(call.arguments["input"])

    def traced(self, tuning: Tuning, call: Call, x: Tensor) -> Result:
        is_exact = tuning.is_inductor and tuning.on_cpu and ZERO_KEEPS_ITS_SIGN
        value = prims.stock(torch.relu, x) if is_exact else where(x < 0, 0, x)
        # The next layer saves the result anyway.
        return Result(value, lambda upstream, x: [where(value <= 0, 0, upstream)])


@fast_path(nan_to_num)
class NanToNum(FastPath):
    needs_float64 = False

    def is_atens(self, semantics: Semantics, tracked: bool, x: Tensor, *numbers: Any) -> bool:
        return not tracked and x.dtype in FLOATS + INTEGERS

    def is_ordinary(self, x: Tensor, *numbers: Any) -> bool:
        return avoids(x)

    def eager(self, semantics: Semantics, x: Tensor, *numbers: Any) -> Result:
        value = _nan_to_num_into(x, *numbers, out=torch.empty_like(x))
        return Result(value, lambda upstream, x: [where_marked(x.abs().lt_(math.inf), upstream)])
