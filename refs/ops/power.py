"""pow."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .. import prims
from ..compat.tracing import may_be_differentiated, require
from ..core import promotion
from ..core.autocasting import autocast
from ..core.elementwise import Call, elementwise
from ..core.promotion import BOOL, COMPLEX, FLOATS, HALVES, INTEGERS, Operand
from ..prims import (
    all_of,
    any_of,
    constant,
    exp,
    floor,
    isfinite,
    isinf,
    isnan,
    log,
    none_of,
    real,
    signbit,
    where,
)
from ..semantics import STABLE, Semantics

PowKernel = Callable[[Call, Tensor, Tensor], Tensor]
"""The step that has no exact formula: an integer or complex power, or one of a base >= +0."""


def _aten_kernel(call: Call, base: Tensor, exponent: Tensor) -> Tensor:
    literal = call.literal(1)
    # For a complex base, aten's square roots and reciprocals are better than its general power.
    return torch.pow(base, literal if base.is_complex() and literal is not None else exponent)


def real_power(call: Call, x: Tensor, y: Tensor, kernel: PowKernel) -> Tensor:
    negative = signbit(x)
    base = where(negative, -x, x)

    # The limits 0 and 1 are constants: the kernel's slope there would be infinite, or 0 * inf.
    limit = any_of(base == 0, none_of(isfinite(base)), isinf(y))
    zero = all_of(limit, any_of(all_of(base < 1, y > 0), all_of(base > 1, y < 0)))
    one = any_of(y == 0, all_of(base == 1, isinf(y)), all_of(x == 1, isnan(y)))
    flat = any_of(zero, one)
    magnitude = where(zero, 0, kernel(call, where(flat, 1, base), where(flat, 0, y)))

    if call.literal(1) is None and may_be_differentiated(x, y):
        magnitude = _with_slope_at_origin(_with_slope_in_y(magnitude, base, y, limit), base, y)

    sign = where(all_of(negative, is_odd(y)), -1, constant(1, x))
    return magnitude * where(is_undefined(x, y), math.nan, sign)


def is_odd(y: Tensor) -> Tensor:
    # The fraction of a negative number can round: just above -1, to exactly one half.
    half = prims.abs(y) * 0.5
    return half - floor(half) == 0.5


def is_undefined(x: Tensor, y: Tensor) -> Tensor:
    """A finite negative base has no real power but the whole ones."""
    return all_of(x < 0, x > -math.inf, none_of(floor(y) == y))


def _check(call: Call) -> None:
    exponent = call.operands[1]
    if isinstance(exponent, Tensor):
        if call.dtype == torch.bool:
            raise NotImplementedError(f"{call.name}(): not implemented for {call.dtype}")
    elif call.dtype in INTEGERS + HALVES:
        if call.dtype in INTEGERS:
            assert not isinstance(exponent, (complex, torch.SymBool))
            require(exponent >= 0, "Integers to negative integer powers are not allowed.")
        promotion.require_fit(exponent, call.dtype)


@elementwise(
    dtypes=BOOL + INTEGERS + FLOATS + COMPLEX,
    takes_number_first=True,
    check=_check,
    contiguous=lambda call: call.is_number[0],
)
def power(
    call: Call,
    x: Tensor,
    y: Tensor,
    *,
    kernel: PowKernel = _aten_kernel,
) -> Tensor:
    literal = call.literal(1)
    if literal == 0:
        # Selecting from x keeps the result in the graph, with a gradient of 0.
        return where(torch.full_like(x, True, dtype=torch.bool), 1, x)
    if literal == 1:
        return x.clone()
    if literal == 2:
        return x * x
    if literal == 3:
        return x * x * x
    if call.dtype.is_floating_point:
        return real_power(call, x, y, kernel)
    if call.dtype.is_complex:
        return _complex_power(call, x, y, kernel)
    return kernel(call, x, y)


def _complex_power(call: Call, x: Tensor, y: Tensor, kernel: PowKernel) -> Tensor:
    zero = all_of(x == 0, real(y) > 0, isfinite(y))
    one = all_of(y == 0, any_of(x == 0, none_of(isfinite(x))))
    if call.is_number[0] or call.semantics._stable:
        one = any_of(one, all_of(x == 1, none_of(isfinite(y))))
    flat = any_of(zero, one)
    result = where(one, 1, where(zero, 0, kernel(call, where(flat, 1, x), where(flat, 1, y))))
    if call.literal(1) is None:
        result = _with_slope_in_y(result, x, y, flat)
    return _with_slope_at_origin(result, x, y)


def _with_slope_in_y(result: Tensor, x: Tensor, y: Tensor, limit: Tensor) -> Tensor:
    """At y = 0 a constant 1 has no slope in y, and the kernel has no mixed derivative."""
    at_zero = all_of(y == 0, none_of(limit))
    return where(at_zero, exp(where(at_zero, y, 0) * log(where(at_zero, x, 1))), result)


def _with_slope_at_origin(result: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Only two powers have a first or second derivative at 0 that is finite and not 0."""
    origin = where(x == 0, x, 0)
    result = where(all_of(x == 0, y == 1), origin, result)
    return where(all_of(x == 0, y == 2), origin * origin, result)


def pow(
    input: Operand, exponent: Operand, *, out: Tensor | None = None, semantics: Semantics = STABLE
) -> Tensor:
    """`input ** exponent`, with the special values of C's `pow`. Integer powers are exact and wrap.

    Where the value is finite and its slope is not, as at `0 ** 0.5`, the gradient is 0. For a
    negative base, the exponent's gradient is that of `abs(input) ** exponent`, signed.
    """
    return power("pow", (autocast(input, out), autocast(exponent, out)), semantics, out)


def pow_(input: Tensor, exponent: Operand, *, semantics: Semantics = STABLE) -> Tensor:
    """`pow`, in place."""
    return power.in_place("pow_", (input, exponent), semantics)
