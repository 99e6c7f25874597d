"""pow."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...refs.core.promotion import FLOATS, HALVES, INTEGERS
from ...refs.ops.power import pow
from ...refs.semantics import Semantics
from ..compat.aten_kernels import unhooked
from .power import general_gradients
from .steps_eager import (
    aten,
    in_float32,
    in_slabs,
    may_read,
    rounded,
    surely_above,
    surely_finite,
    where_above,
)
from .untraced import Gradients, Solved, eager, left_to_aten

_pow, _sqrt = unhooked(aten.pow.Tensor_Tensor), unhooked(aten.sqrt.default)


@eager(pow)
def _power(semantics: Semantics, x: Any, y: Any) -> Solved | None:
    if not isinstance(y, Tensor):
        return _to_a_number(x, rounded(y, x.dtype))
    if not isinstance(x, Tensor):
        return _of_a_number(rounded(x, y.dtype), y)
    return _of_tensors(x, y)


def _of_tensors(x: Tensor, y: Tensor) -> Solved:
    needs_x, needs_y = x.requires_grad, y.requires_grad

    def gradients(upstream: Tensor, x: Tensor, y: Tensor, value: Any = None) -> Gradients:
        value = _pow(x, y) if value is None else value
        if surely_above(value.abs(), torch.finfo(x.dtype).tiny):
            by_x = (value / x).mul_(y).mul_(upstream) if needs_x else None
            by_y = (value * x.abs().log_()).mul_(upstream) if needs_y else None
            if all(g is None or surely_finite(g) for g in (by_x, by_y)):
                return by_x, by_y
        by_x, by_y = general_gradients(upstream, x, y, value)
        return by_x if needs_x else None, by_y if needs_y else None

    value = _pow(x, y)
    kept = () if x.dtype in HALVES else (value,)
    return Solved(value, lambda *given: in_slabs(gradients, *given), kept)


def _of_a_number(base: float | None, y: Tensor) -> Solved | None:
    if base is None or not 0 < base < math.inf or base == 1:
        return None

    def power(y: Tensor) -> Tensor:
        return y.exp2() if base == 2 else _pow(y.new_full((), base), y)

    def gradient(upstream: Tensor, y: Tensor, value: Any = None) -> Gradients:
        value = power(y) if value is None else value
        result = (value * math.log(base)).mul_(upstream)
        return [result if surely_finite(result) else _unless(result, upstream, y.isinf(), value)]

    value = power(y).contiguous()
    kept = () if y.dtype in HALVES else (value,)
    return Solved(value, lambda *given: in_slabs(gradient, *given), kept)


def _unless(gradient: Tensor, upstream: Tensor, at_limit: Tensor, value: Tensor) -> Tensor:
    """A zero upstream passes 0, and so does a power whose limit is 0."""
    return gradient.masked_fill_((upstream == 0) | (at_limit & (value == 0)), 0)


def _to_a_number(x: Tensor, exponent: float | None) -> Solved | None:
    # Beyond 2**23, the slope's exponent could round to the wrong parity.
    if exponent is None or exponent == 0 or abs(exponent) > 2**23:
        return None
    if exponent == 2:
        return Solved(x * x, lambda upstream, x: [(x + x).mul_(upstream)])
    least = x.min().item() if exponent % 1 and may_read(x) else math.nan

    def gradient(upstream: Tensor, x: Tensor) -> Gradients:
        result = _raised(x, exponent - 1, least).mul_(exponent).mul_(upstream)
        if 0 < exponent < 1 and not least > 0:
            result = where_above(x.abs(), 0, result)
        if exponent in (1, 3) or surely_finite(result):
            return [result]
        if exponent % 1:
            # C's pow takes -0 and -inf as it takes 0 and inf, and so the slope changes sign.
            result = torch.where(x.signbit(), -result, result)
        flat = x == 0 if exponent > 0 else x.isinf()
        return [result.masked_fill_(flat | (upstream == 0), 0)]

    if x.dtype in HALVES and not (exponent == 0.5 and least > 0):
        (value,) = in_slabs(lambda x: [_raised(x, exponent, least)], x)
    else:
        value = _raised(x, exponent, least)
    return Solved(value, lambda *given: in_float32(gradient, *given))


# At most three roundings each. A partial result overflows or underflows only if the whole does.
_WHOLE_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    -3: lambda x: x.reciprocal().div_(x).div_(x),
    -2: lambda x: x.reciprocal().div_(x),
    -1: Tensor.reciprocal,
    0: torch.ones_like,
    1: Tensor.clone,
    2: lambda x: x * x,
    3: lambda x: (x * x).mul_(x),
    4: lambda x: (square := x * x).mul_(square),
}
_HALF_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    -1.5: lambda x: x.rsqrt().div_(x),
    -0.5: Tensor.rsqrt,
    0.5: _sqrt,
    1.5: lambda x: _sqrt(x).mul_(x),
    2.5: lambda x: (x * x).mul_(_sqrt(x)),
}


def _raised(x: Tensor, exponent: float, least: float) -> Any:
    """C's `pow`, in new memory. `least` is the least element of `x`, or NaN if that is unknown."""
    if exponent in _WHOLE_POWERS:
        return _WHOLE_POWERS[exponent](x)
    if exponent in _HALF_POWERS and least >= 0:
        return _HALF_POWERS[exponent](x if least else x.abs())
    return _pow(x, x.new_full((), exponent))


@left_to_aten(pow)
def _is_atens(semantics: Semantics, tracked: bool, x: Any, y: Any) -> bool:
    if not isinstance(x, Tensor):
        return False
    if isinstance(y, Tensor):
        return x.dtype == y.dtype and x.dtype in (INTEGERS if tracked else INTEGERS + FLOATS)
    if x.dtype in INTEGERS:
        return type(y) is int and y >= 0 and rounded(y, x.dtype) is not None
    # aten's gradient of a square takes a first power.
    is_exact = type(y) in (int, float) and y in (1, 2)
    return is_exact and x.dtype in FLOATS and not (tracked and (x.dtype in HALVES or y == 1))
