"""pow."""

from math import inf, nan
from typing import Any

import torch
from torch import Tensor

from .. import prims
from ..compat.tracing import is_symbolic, require
from ..core import Call, TensorOrNumber, elementwise, quirk, variant
from ..core.promotion import (
    BOOL,
    COMPLEX,
    FLOATS,
    HALVES,
    INTEGERS,
    Operand,
    require_fit,
    scalar_like,
)
from ..prims import all_of, any_of, exp, floor, isfinite, isinf, isnan, log, none_of, where
from ..zeros.marks import Mask, at, both

_DTYPES = BOOL + INTEGERS + FLOATS + COMPLEX


def _is_root_of_zero(input: Operand, exponent: Operand) -> Mask:
    if not isinstance(input, Tensor):
        return False
    y: Any = scalar_like(exponent, input) if is_symbolic(exponent) else exponent  # type: ignore[arg-type]
    if not isinstance(y, Tensor):
        return 0 < y.real < 1 and at(input, 0)
    zero, y = at(input, 0), prims.real(y) if y.is_complex() else y
    return zero is not False and both(zero, all_of(y > 0, y < 1))


@elementwise(aten="pow", steep=_is_root_of_zero, dtypes=_DTYPES, inplace=True, autocasts=True)
def pow(input: TensorOrNumber, exponent: TensorOrNumber, *, call: Call) -> Tensor:
    """`input ** exponent`, with the special values of C's `pow`. Integer powers are exact and wrap.

    Where the value is finite and its slope is not, as at `0 ** 0.5`, the gradient is 0. For a
    negative base, the exponent's gradient is that of `abs(input) ** exponent`, signed.
    """
    # Raise the size of the base, and put the sign back at the end.
    x, y = input, exponent
    negative = prims.signbit(x)
    base = where(negative, -x, x)

    # The limits 0 and 1 are constants: the kernel's slope there would be infinite, or 0 * inf.
    limit = any_of(base == 0, none_of(isfinite(base)), isinf(y))
    zero = all_of(limit, any_of(all_of(base < 1, y > 0), all_of(base > 1, y < 0)))
    one = any_of(y == 0, all_of(base == 1, isinf(y)), all_of(x == 1, isnan(y)))
    flat = any_of(zero, one)
    magnitude = where(zero, 0, _kernel(where(flat, 1, base), where(flat, 0, y), call))

    # Those constants hide a few finite slopes, which matter unless the exponent is a plain number.
    if call.literal("exponent") is None:
        magnitude = _with_slope_at_origin(_with_slope_in_y(magnitude, base, y, limit), base, y)

    sign = where(all_of(negative, is_odd(y)), -1, prims.constant(1, x))
    return magnitude * where(is_undefined(x, y), nan, sign)


def _kernel(x: Tensor, y: Tensor, call: Call) -> Tensor:
    """The one step with no exact formula. It is aten's `pow`, or a table's lowering of that."""
    return prims.pow(x, y, call.literal("exponent"), call.dtype)


def is_odd(y: Tensor) -> Tensor:
    # The fraction of a negative number can round: just above -1, to exactly one half.
    half = prims.abs(y) * 0.5
    return half - floor(half) == 0.5


def is_undefined(x: Tensor, y: Tensor) -> Tensor:
    """A finite negative base has no real power but the whole ones."""
    return all_of(x < 0, x > -inf, none_of(floor(y) == y))


def _with_slope_in_y(result: Tensor, x: Tensor, y: Tensor, limit: Tensor) -> Tensor:
    """At y = 0 a constant 1 has no slope in y, and the kernel has no mixed derivative."""
    at_zero = all_of(y == 0, none_of(limit))
    return where(at_zero, exp(where(at_zero, y, 0) * log(where(at_zero, x, 1))), result)


def _with_slope_at_origin(result: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Only two powers have a first or second derivative at 0 that is finite and not 0."""
    origin = where(x == 0, x, 0)
    result = where(all_of(x == 0, y == 1), origin, result)
    return where(all_of(x == 0, y == 2), origin * origin, result)


def is_product(call: Call) -> bool:
    return call.literal("exponent") in (0, 1, 2, 3)


@variant(pow, when=is_product)
def _product(x: Tensor, y: Tensor, *, call: Call) -> Tensor:
    count = call.literal("exponent")
    if count == 0:
        # Selecting from x keeps the result in the graph, with a gradient of 0.
        return where(torch.full_like(x, True, dtype=torch.bool), 1, x)
    return x.clone() if count == 1 else x * x if count == 2 else x * x * x


@variant(pow, when=lambda call: call.dtype in INTEGERS + BOOL)
def _whole(x: Tensor, y: Tensor, *, call: Call) -> Tensor:
    return _kernel(x, y, call)


@variant(pow, when=lambda call: call.dtype.is_complex)
def _complex(x: Tensor, y: Tensor, *, call: Call) -> Tensor:
    zero = all_of(x == 0, prims.real(y) > 0, isfinite(y))
    one = all_of(y == 0, any_of(x == 0, none_of(isfinite(x))))
    if "input" in call.numbers or call.semantics.complex_edges == "stated":
        one = any_of(one, all_of(x == 1, none_of(isfinite(y))))
    flat = any_of(zero, one)
    result = where(one, 1, where(zero, 0, _kernel(where(flat, 1, x), where(flat, 1, y), call)))
    if call.literal("exponent") is None:
        result = _with_slope_in_y(result, x, y, flat)
    return _with_slope_at_origin(result, x, y)


@quirk(pow)
def _numbers_have_kernels_of_their_own(call: Call) -> None:
    call.contiguous, exponent = "input" in call.numbers, call.arguments["exponent"]
    if "exponent" not in call.numbers:
        if call.dtype == torch.bool:
            raise NotImplementedError(f"{call.name}(): not implemented for {call.dtype}")
    elif call.dtype in INTEGERS + HALVES:
        if call.dtype in INTEGERS:
            require(exponent >= 0, "Integers to negative integer powers are not allowed.")
        require_fit(exponent, call.dtype)
