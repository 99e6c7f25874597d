"""pow."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...refs import prims
from ...refs.core.elementwise import Call
from ...refs.ops import power as powers
from ...refs.prims import all_of, any_of, exp, isfinite, log, none_of, signbit, where
from ...refs.semantics import Formula
from ..lowering.power import has_product_form, lowered_kernel, product_power
from .form import Form, Traced
from .kit import Kit


def _power(kit: Kit, call: Call, x: Tensor, y: Tensor, **_: object) -> Traced | None:
    literal = call.literal(1)
    if literal in (0, 1, 2, 3):
        return None  # the ref is a product with no guards
    exponent = literal.real if literal is not None and has_product_form(call) else None

    def power(x: Tensor, y: Tensor) -> Tensor:
        if exponent is not None:
            return _by_products(x, exponent, call.dtype)
        native = kit.pow(x, y, call.literal(0))
        return _in_primitives(call, x, y) if native is None else native

    def backward(upstream: Tensor, x: Tensor, y: Tensor) -> Sequence[Tensor | None]:
        # Float64 has no wider dtype for the longer product that the slope may need.
        if exponent is not None and call.dtype != torch.float64:
            return [_gradient_by_products(upstream, x, exponent, call.dtype), None]
        return _gradients(upstream, x, y, value if kit.backward_reuses_forward else power(x, y))

    value = power(x, y)
    return Traced(value, backward)


def _by_products(x: Tensor, exponent: float, dtype: torch.dtype) -> Tensor:
    if exponent % 1 == 0:
        return product_power(x, exponent, dtype)
    # Unlike sqrt, C's pow takes -0 and -inf as it takes 0 and inf.
    if exponent > 0:
        return where(x == -math.inf, math.inf, prims.abs(product_power(x, exponent, dtype)))
    magnitude = product_power(prims.abs(x), exponent, dtype)
    return where(all_of(x < 0, x > -math.inf), math.nan, magnitude)


def _gradient_by_products(
    upstream: Tensor, x: Tensor, exponent: float, dtype: torch.dtype
) -> Tensor:
    slope = _by_products(x, exponent - 1, dtype) * exponent
    if exponent % 1:
        slope = where(signbit(x), -slope, slope)
    flat = x == 0 if exponent > 0 else prims.abs(x) == math.inf
    return where(flat, 0, upstream * slope)


def _in_primitives(call: Call, x: Tensor, y: Tensor) -> Tensor:
    if call.dtype == torch.float64:
        return powers.real_power(call, x, y, lowered_kernel)
    # exp and log find every limit but those of 0 * inf.
    base = prims.abs(x)
    magnitude = where(any_of(y == 0, base == 1), 1, lowered_kernel(call, base, y))
    signed = where(all_of(signbit(x), powers.is_odd(y)), -magnitude, magnitude)
    return where(powers.is_undefined(x, y), math.nan, signed)


def _gradients(upstream: Tensor, x: Tensor, y: Tensor, value: Tensor) -> list[Tensor]:
    base, size = prims.abs(x), prims.abs(value)
    logarithm = log(base)
    at_limit = any_of(base == 0, none_of(all_of(isfinite(x), isfinite(y))))
    flat = all_of(size < math.inf, at_limit)

    # x ** (y - 1) is the result over x, unless the result has left the normal range. There it is
    # an exponential, at a fraction of the cost of a second pow.
    extreme = where(y == 1, 1, exp((y - 1) * logarithm))
    extreme = where(all_of(signbit(x), none_of(powers.is_odd(y))), -extreme, extreme)
    lost = any_of(y == 1, size < torch.finfo(x.dtype).smallest_normal, size == math.inf)
    slope = y * where(lost, extreme, value / x)
    return [
        where(any_of(y == 0, all_of(flat, y != 1)), 0, upstream * slope),
        where(flat, 0, upstream * (value * logarithm)),
    ]


FORMS: dict[Formula, Form] = {powers.power.formula: _power}
