"""The kernel of pow in primitives, for a backend that has no pow."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...refs import prims
from ...refs.core.promotion import HALVES
from ...refs.prims import cast, exp, log, reciprocal, sqrt, where
from .split_power import split_power

# At most three roundings each, so within 2.5 ULP. A partial result overflows or underflows only
# if the whole does.
SHORT_FORMS: dict[complex, Callable[[Tensor], Tensor]] = {
    -3: lambda x: reciprocal(x) / x / x,
    -2: lambda x: reciprocal(x) / x,
    -1.5: lambda x: reciprocal(x) / sqrt(x),
    -1: reciprocal,
    -0.5: lambda x: reciprocal(sqrt(x)),
    0.5: sqrt,
    1.5: lambda x: x * sqrt(x),
    2.5: lambda x: x * x * sqrt(x),
    4: lambda x: (square := x * x) * square,
}


def lowered_pow(
    x: Tensor, y: Tensor, literal: complex | None, dtype: torch.dtype, has_float64: bool = True
) -> Tensor:
    """Stands for `prims.pow`."""
    if not (x.is_floating_point() or x.is_complex()):
        return _integer_power(x, y) if literal is None else _repeated_product(x, int(literal.real))
    if literal in SHORT_FORMS:
        return SHORT_FORMS[literal](x)
    if _is_widest(dtype, has_float64):
        return split_power(x, y)
    if literal is not None and has_product_form(literal, dtype):
        return product_power(x, literal.real, dtype)
    # exp magnifies the rounding of its argument by up to 2**7, so that needs the next wider dtype.
    # Half types are already in it. Complex ones have the error of aten, which does not widen.
    wide = x.dtype if dtype in HALVES or x.is_complex() else torch.float64
    return cast(exp(cast(y, wide) * log(cast(x, wide))), x.dtype)


def _is_widest(dtype: torch.dtype, has_float64: bool) -> bool:
    return dtype == torch.float64 or (dtype == torch.float32 and not has_float64)


def has_product_form(literal: complex, dtype: torch.dtype, has_float64: bool = True) -> bool:
    """Whether products and a square root reach this exponent within the bound."""
    if not dtype.is_floating_point:
        return False
    small_multiple = 0 < abs(literal) < 32 and literal.real % 0.5 == 0
    return literal in SHORT_FORMS or (small_multiple and not _is_widest(dtype, has_float64))


def product_power(x: Tensor, exponent: float, dtype: torch.dtype) -> Tensor:
    """`x ** exponent` for a multiple of a half. The result will be rounded to `dtype`."""
    if exponent in SHORT_FORMS:
        return SHORT_FORMS[exponent](x)
    if exponent in (1, 2, 3):
        return _repeated_product(x, int(exponent))
    # Longer chains round too often, so they take the next wider dtype. Half types are in it.
    base = x if dtype in HALVES else cast(x, torch.float64)
    base = reciprocal(base) if exponent < 0 else base
    result = _repeated_product(base, int(abs(exponent)))
    return cast(result * sqrt(base) if exponent % 1 else result, x.dtype)


def _repeated_product(x: Tensor, count: int) -> Tensor:
    if count == 1:
        return x
    half = _repeated_product(x, count // 2)
    return half * half * x if count % 2 else half * half


def _integer_power(x: Tensor, y: Tensor) -> Tensor:
    """Square and multiply, over every bit that the exponent's dtype has."""
    result, square = prims.constant(1, x), x
    for bit in range(torch.iinfo(y.dtype).max.bit_length()):
        if bit:
            square = square * square
        result = where(prims.has_bit(y, bit), result * square, result)
    if not y.dtype.is_signed:
        return result
    # A negative power truncates to 0, but for 1 and -1, where only the lowest bit mattered.
    return where(prims.all_of(y < 0, x != 1, x != -1), 0, result)
