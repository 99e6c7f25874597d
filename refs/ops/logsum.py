"""Sums in log space."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import prims
from ..core.autocasting import autocast
from ..core.elementwise import Call, elementwise
from ..core.promotion import COMPLEX, FLOATS
from ..core.rowwise import rowwise
from ..prims import all_of, any_of, exp, floor, frozen, isfinite, isinf, isnan, log, log1p, where
from ..semantics import STABLE, Semantics
from .shifting import row_maximum, shift_by_maximum

_LN2 = math.log(2)
_LN2_HEAD = 2839 / 4096  # so short that its product with an exponent is exact in float32
_LN2_TAIL = 3.1946184945309415e-05


@rowwise(dtypes=FLOATS + COMPLEX, integers_to_float=True)
def _logsumexp(x: Tensor, dims: list[int], semantics: Semantics) -> Tensor:
    if x.is_complex():
        return _complex_logsumexp(x, dims)
    maximum = row_maximum(x, dims)
    finite = isfinite(maximum)
    row = shift_by_maximum(where(any_of(finite, isnan(x)), x, 0), where(finite, maximum, 0), dims)
    # Any other row is worth its maximum. Several +inf share the gradient, and -inf gets none.
    limit = where(maximum == -math.inf, -math.inf, maximum)
    summed = any_of(finite, isnan(row.excess))
    return where(summed, row.shift + log1p(where(summed, row.excess, 0)), limit)


def _complex_logsumexp(x: Tensor, dims: list[int]) -> Tensor:
    maximum = frozen(row_maximum(prims.real(x), dims))
    shift = where(isinf(maximum), 0, maximum)
    # Beside +inf any other term counts for nothing, and its exponential could overflow.
    outweighed = all_of(maximum == math.inf, prims.real(x) < math.inf, isfinite(prims.imag(x)))
    total = prims.sum(exp(where(outweighed, 0, x - shift)), dims)
    # The terms may all be 0, or cancel.
    return where(total == 0, -math.inf, log(where(total == 0, 1, total)) + shift)


def logsumexp(
    input: Tensor,
    dim: int | Sequence[int],
    keepdim: bool = False,
    *,
    out: Tensor | None = None,
    semantics: Semantics = STABLE,
) -> Tensor:
    """`log(sum(exp(input)))` over `dim`, accurate at any offset and in the tails.

    A term of -inf gets a gradient of 0, even if the whole row is -inf. Terms of +inf share it.
    """
    return _logsumexp("logsumexp", autocast(input, out), dim, semantics, out, keepdim=keepdim)


def _add_in_log_space(a: Tensor, b: Tensor, correction: Callable[[Tensor], Tensor]) -> Tensor:
    """The larger operand plus `correction` of the gap, which is never positive."""
    size_a, size_b = (prims.real(x) if x.is_complex() else x for x in (a, b))
    high, low = where(size_a >= size_b, a, b), where(size_a >= size_b, b, a)
    # Two equal infinities have no gap. As in logsumexp, +inf share the gradient and -inf get none.
    infinite = all_of(size_a == size_b, isinf(size_a))
    limit = where(size_a > 0, (a + b) * 0.5, -math.inf)
    gap = _small_angle(low) - _small_angle(high)
    return where(infinite, limit, high + correction(where(infinite, 0, gap)))


def _small_angle(x: Tensor) -> Tensor:
    """`x` less whole turns. A difference would round a large angle, and lose a small one."""
    if not x.is_complex():
        return x
    large = all_of(prims.abs(prims.imag(x)) > 4, isfinite(prims.real(x)), isfinite(prims.imag(x)))
    turning = where(large, x, 0)
    size = frozen(prims.real(turning))
    return where(large, log(exp(turning - size)) + size, x)


@elementwise(dtypes=FLOATS + COMPLEX, takes_numbers=False)
def _logaddexp(call: Call, a: Tensor, b: Tensor) -> Tensor:
    return _add_in_log_space(a, b, lambda gap: _log1p(exp(gap)))


def _log1p(x: Tensor) -> Tensor:
    """aten's complex `log1p` divides by a small imaginary part, and gives NaN if that overflows."""
    if not x.is_complex():
        return log1p(x)
    small = prims.abs(x) < torch.finfo(x.dtype).eps ** 2
    return where(small, x, log1p(where(small, 0, x)))


def logaddexp(
    input: Tensor, other: Tensor, *, out: Tensor | None = None, semantics: Semantics = STABLE
) -> Tensor:
    """`log(exp(input) + exp(other))`, with the edges of `logsumexp`."""
    return _logaddexp("logaddexp", (input, other), semantics, out)


@elementwise(dtypes=FLOATS, takes_numbers=False)
def _logaddexp2(call: Call, a: Tensor, b: Tensor) -> Tensor:
    return _add_in_log_space(a, b, lambda gap: log1p(exp2(gap)) / _LN2)


def exp2(x: Tensor) -> Tensor:
    """`2**x` for `x <= 0`. `exp(x * log(2))` would magnify the product's rounding by `abs(x)`."""
    x = where(x < -2000, -2000, x)
    whole = floor(x + 0.5)
    return exp(whole * _LN2_HEAD) * exp(whole * _LN2_TAIL + (x - whole) * _LN2)


def logaddexp2(
    input: Tensor, other: Tensor, *, out: Tensor | None = None, semantics: Semantics = STABLE
) -> Tensor:
    """`log2(2**input + 2**other)`, with the edges of `logsumexp`."""
    return _logaddexp2("logaddexp2", (input, other), semantics, out)
