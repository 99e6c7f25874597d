"""Sums in log space: logsumexp, logaddexp and logaddexp2."""

import math
from collections.abc import Callable
from math import inf

import torch
from torch import Tensor

from .. import prims
from ..core import Call, Dims, elementwise, rowwise, slope, variant
from ..core.promotion import COMPLEX, FLOATS
from ..prims import all_of, any_of, exp, floor, frozen, isfinite, isinf, isnan, log, log1p, where
from .guarding import decay, larger, where_above
from .overflow import shows_overflow, with_nan_slope
from .shifting import row_maximum, shift_by_maximum

_LN2 = math.log(2)
_LN2_HEAD = 2839 / 4096  # so short that its product with an exponent is exact in float32
_LN2_TAIL = 3.1946184945309415e-05


@rowwise(
    aten=("logsumexp", "special_logsumexp"),
    conventions=("overflow",),
    dtypes=FLOATS + COMPLEX,
    integers_to_float=True,
    autocasts=True,
    reduces=True,
)
def logsumexp(input: Tensor, dim: Dims) -> Tensor:
    """`log(sum(exp(input)))` over `dim`, accurate at any offset and in the tails.

    A term of -inf gets a gradient of 0, even if the whole row is -inf. One of +inf gets NaN.
    """
    maximum = row_maximum(input, dim)
    finite = isfinite(maximum)

    # Shifted by its maximum, a row's exponentials sum to 1 + excess, and none overflows.
    # A row with an infinite maximum is masked first, since inf - inf would be NaN.
    masked = where(any_of(finite, isnan(input)), input, 0)
    row = shift_by_maximum(masked, where(finite, maximum, 0), dim)

    # Such a row is worth its maximum, unless it holds a NaN. The constant -inf has no gradient.
    limit = where(maximum == -inf, -inf, maximum)
    summed = any_of(finite, isnan(row.excess))
    return where(summed, row.shift + log1p(where(summed, row.excess, 0)), limit)


@elementwise(aten="logaddexp", conventions=("overflow",), dtypes=FLOATS + COMPLEX)
def logaddexp(input: Tensor, other: Tensor) -> Tensor:
    """`log(exp(input) + exp(other))`, with the edges of `logsumexp`."""
    return _add_in_log_space(input, other, lambda gap: _log1p(decay(gap)))


@elementwise(aten="logaddexp2", conventions=("overflow",))
def logaddexp2(input: Tensor, other: Tensor) -> Tensor:
    """`log2(2**input + 2**other)`, with the edges of `logsumexp`."""
    return _add_in_log_space(input, other, lambda gap: log1p(exp2(gap)) / _LN2)


def _add_in_log_space(a: Tensor, b: Tensor, correction: Callable[[Tensor], Tensor]) -> Tensor:
    """The larger operand plus `correction` of the gap, which is never positive."""
    size_a, size_b = (prims.real(x) if x.is_complex() else x for x in (a, b))
    high, low = where(size_a >= size_b, a, b), where(size_a >= size_b, b, a)
    # Two equal infinities have no gap. As in logsumexp, +inf share the gradient and -inf get none.
    infinite = all_of(size_a == size_b, isinf(size_a))
    limit = where(size_a > 0, (a + b) * 0.5, -inf)
    gap = _small_angle(low) - _small_angle(high)
    return where(infinite, limit, high + correction(where(infinite, 0, gap)))


@prims.lowerable
def exp2(x: Tensor) -> Tensor:
    """`2**x` for `x <= 0`. `exp(x * log(2))` would magnify the product's rounding by `abs(x)`."""
    x = where(x < -2000, -2000, x)
    whole = floor(x + 0.5)
    return exp(whole * _LN2_HEAD) * exp(whole * _LN2_TAIL + (x - whole) * _LN2)


@variant(logsumexp, when=shows_overflow)
def _logsumexp_showing_overflow(x: Tensor, dims: list[int]) -> Tensor:
    return logsumexp.definition(with_nan_slope(x, x == inf), dims)


@variant(logaddexp, logaddexp2, when=shows_overflow)
def _logaddexp_showing_overflow(a: Tensor, b: Tensor, *, call: Call) -> Tensor:
    both = all_of(a == inf, b == inf)
    add = logaddexp if call.name == logaddexp.name else logaddexp2
    return add.definition(with_nan_slope(a, both), with_nan_slope(b, both))


def _shares(
    upstream: Tensor, a: Tensor, b: Tensor, power: Callable[[Tensor], Tensor], call: Call
) -> list[Tensor]:
    """The larger operand weighs 1, and the smaller one `power` of the gap."""
    high, one = larger(a, b), prims.constant(1, a)
    gap = where_above(high, -inf, a - b if shows_overflow(call) else where(a == b, 0, a - b))
    tail = power(-prims.abs(gap))
    share = where_above(high, -inf, upstream / (tail + 1))
    return [share * larger(tail, where_above(lead, 0, one)) for lead in (gap, -gap)]


def _sum_in_base_2(a: Tensor, b: Tensor) -> Tensor:
    """aten multiplies by a rounded `1 / log(2)`, so that two equal terms do not add exactly 1."""
    high = larger(a, b)
    return high + log1p(exp2(where_above(-prims.abs(high), -inf, -prims.abs(a - b)))) / _LN2


@slope(logaddexp, ordinary=(-8, 8))
def _logaddexp_slope(upstream: Tensor, a: Tensor, b: Tensor, *, call: Call) -> list[Tensor]:
    return _shares(upstream, a, b, decay, call)


@slope(logaddexp2, value=_sum_in_base_2, ordinary=(-8, 8))
def _logaddexp2_slope(upstream: Tensor, a: Tensor, b: Tensor, *, call: Call) -> list[Tensor]:
    return _shares(upstream, a, b, exp2, call)


# Complex numbers.


@variant(logsumexp, when=lambda call: call.dtype.is_complex)
def _complex_logsumexp(x: Tensor, dims: list[int]) -> Tensor:
    maximum = frozen(row_maximum(prims.real(x), dims))
    shift = where(isinf(maximum), 0, maximum)
    # Beside +inf any other term counts for nothing, and its exponential could overflow.
    outweighed = all_of(maximum == inf, prims.real(x) < inf, isfinite(prims.imag(x)))
    total = prims.sum(exp(where(outweighed, 0, x - shift)), dims)
    # The terms may all be 0, or cancel.
    return where(total == 0, -inf, log(where(total == 0, 1, total)) + shift)


def _small_angle(x: Tensor) -> Tensor:
    """`x` less whole turns. A difference would round a large angle, and lose a small one."""
    if not x.is_complex():
        return x
    large = all_of(prims.abs(prims.imag(x)) > 4, isfinite(prims.real(x)), isfinite(prims.imag(x)))
    turning = where(large, x, 0)
    size = frozen(prims.real(turning))
    return where(large, log(exp(turning - size)) + size, x)


def _log1p(x: Tensor) -> Tensor:
    """aten's complex `log1p` divides by a small imaginary part, and gives NaN if that overflows."""
    if not x.is_complex():
        return log1p(x)
    small = prims.abs(x) < torch.finfo(x.dtype).eps ** 2
    return where(small, x, log1p(where(small, 0, x)))
