"""pow. An upstream of 0 passes 0, even where the slope is infinite."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...refs import prims
from ...refs.core import Call, fast_path
from ...refs.core.promotion import HALVES
from ...refs.ops.power import is_odd, is_product, is_undefined, pow
from ...refs.prims import all_of, any_of, exp, isfinite, log, none_of, signbit, where
from ..table.lowering.plain_power import has_product_form, lowered_pow, product_power
from .steps import Steps
from .traced import KeepingZeros, Traced, compiled


@compiled(pow, accepts=lambda call: not is_product(call))
def _pow(steps: Steps, call: Call, x: Tensor, y: Tensor) -> Traced:
    return _power(steps, call, x, y, functools.partial(_in_primitives, steps, call))


def _is_faster_in_inductor(call: Call) -> bool:
    """For a half type, exp and log are accurate enough and twice as fast as Inductor's pow."""
    return not is_product(call) and (call.dtype not in HALVES or call.literal("input") == 2)


@fast_path(pow, kind="inductor", accepts=_is_faster_in_inductor)
def _inductors_pow(steps: Steps, call: Call, x: Tensor, y: Tensor) -> Traced:
    if call.literal("input") == 2:
        return _power(steps, call, x, y, lambda x, y: torch.exp2(y))
    return _power(steps, call, x, y, functools.partial(prims.stock, torch.pow))


def _power(
    steps: Steps, call: Call, x: Tensor, y: Tensor, general: Callable[[Tensor, Tensor], Tensor]
) -> Traced:
    """`general` is C's `pow`, for the exponents that products do not reach."""
    literal = call.literal("exponent")
    exponent = None
    if literal is not None and has_product_form(literal, call.dtype, steps.has_float64):
        exponent = literal.real

    def power(x: Tensor, y: Tensor) -> Tensor:
        return general(x, y) if exponent is None else _by_products(x, exponent, call.dtype)

    def backward(upstream: Tensor, x: Tensor, y: Tensor) -> Sequence[Tensor | None]:
        # Float64 has no wider dtype for the longer product that the slope may need.
        if exponent is not None and call.dtype != torch.float64:
            return [_gradient_by_products(upstream, x, exponent, call.dtype), None]
        result = value if steps.backward_reuses_forward else power(x, y)
        return general_gradients(upstream, x, y, result)

    value = power(x, y)
    return KeepingZeros(value, backward)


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
    return where(any_of(upstream == 0, flat), 0, upstream * slope)


def _in_primitives(steps: Steps, call: Call, x: Tensor, y: Tensor) -> Tensor:
    if call.dtype == torch.float64:
        with prims.lowered({"pow": lowered_pow}):
            return pow(x, y, call=call)
    base, literal = prims.abs(x), call.literal("exponent")
    if literal is not None and not math.isfinite(literal.real):
        return _limit(x, literal.real)
    # exp and log find every limit but those of 0 * inf.
    general = lowered_pow(base, y, literal, call.dtype, steps.has_float64)
    magnitude = where(any_of(y == 0, base == 1), 1, general)
    signed = where(all_of(signbit(x), is_odd(y)), -magnitude, magnitude)
    return where(is_undefined(x, y), math.nan, signed)


def _limit(x: Tensor, exponent: float) -> Tensor:
    """For an exponent that is not finite. IREE folds the `exp` of such a constant to garbage."""
    if math.isnan(exponent):
        return where(x == 1, x, math.nan)
    base, below, above = prims.abs(x), 0.5**exponent, 2.0**exponent
    return where(base < 1, below, where(base > 1, above, base))


def general_gradients(upstream: Tensor, x: Tensor, y: Tensor, value: Tensor) -> list[Tensor]:
    base, size = prims.abs(x), prims.abs(value)
    logarithm = log(base)
    at_limit = any_of(base == 0, none_of(all_of(isfinite(x), isfinite(y))))
    flat = all_of(size < math.inf, at_limit)

    # x ** (y - 1) is the result over x, unless the result has left the normal range. There it is
    # an exponential, at a fraction of the cost of a second pow.
    extreme = where(y == 1, 1, exp((y - 1) * logarithm))
    extreme = where(all_of(signbit(x), none_of(is_odd(y))), -extreme, extreme)
    lost = any_of(y == 1, size < torch.finfo(x.dtype).smallest_normal, size == math.inf)
    slope = y * where(lost, extreme, value / x)
    return [
        where(any_of(upstream == 0, y == 0, all_of(flat, y != 1)), 0, upstream * slope),
        where(any_of(upstream == 0, flat), 0, upstream * (value * logarithm)),
    ]
