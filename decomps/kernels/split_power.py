"""A power from exp and log, with no wider dtype to lean on.

An error in `y * log(x)` becomes a relative error of the result, and that product reaches 104
in float32 and 745 in float64. So the logarithm needs up to ten bits more than its dtype has. It is
carried as a short head, whose products are exact, and a tail. Every product that must be exact is
exact with or without fused multiply-add.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...refs import prims
from ...refs.prims import exp, floor, log, where

_LN2 = math.log(2)


class _Format(NamedTuple):
    bits: int
    reach: int
    """No finite result but 0 has a logarithm of this size."""
    ln2_head: float
    """So short that its product with an exponent is exact."""
    ln2_tail: float
    log_head_bits: int
    third_bits: int
    last_denominator: int
    """Of the series for atanh."""
    surplus: float
    """More than the error of `exp(n * log(2))`, and less than its tenth bit."""


_FORMATS = {
    torch.float32: _Format(24, 110, 2839 / 4096, 3.1946184945309415e-05, 11, 7, 11, 2.0**-14),
    torch.float64: _Format(
        53,
        750,
        float.fromhex("0x1.62e42fep-1"),
        float.fromhex("0x1.f473de6af278fp-30"),
        26,
        15,
        27,
        2.0**-20,
    ),
}


def split_power(x: Tensor, y: Tensor) -> Tensor:
    """`x ** y` for `x >= 0`, within 4 ULP."""
    format = _FORMATS[x.dtype]
    rough = y * log(x)
    # Elsewhere the result is 0, inf or NaN, or x is 1, and the rough product gives that.
    in_range = prims.all_of(prims.abs(rough) < format.reach, prims.abs(y) < 2.0**70)
    x, y = where(in_range, x, 1), where(in_range, y, 0)

    log_head, log_tail = _long_log(x)
    y_head = _leading_bits(y, format.bits - format.log_head_bits - 2)
    head, tail = y_head * log_head, (y - y_head) * log_head + y * log_tail

    # Taking out the power of two keeps 2 ** n exact, and rounds a subnormal result only once.
    n = _nearest_integer(head * (1 / _LN2))
    fraction = (head - n * format.ln2_head) + (tail - n * format.ln2_tail)
    return where(in_range, _times_power_of_two(exp(fraction), n), exp(rough))


def _long_log(x: Tensor) -> tuple[Tensor, Tensor]:
    """`log(x)` as a short head and a tail, together good to about 2**-31 or 2**-63."""
    format = _FORMATS[x.dtype]
    k = _nearest_integer(log(x) * (1 / _LN2))
    u = _times_power_of_two(x, -k) - 1

    # log(1 + u) = 2 atanh(u / (2 + u)) = 2 atanh(s) + 2 atanh(d), for a short s and a tiny d.
    # As s is three times a short number, the series' second term, s**3 / 3, is exact.
    third = _leading_bits(u / (u * 3 + 6), format.third_bits)
    s = third * 3
    u_head = _leading_bits(u, format.bits // 2)
    d = ((u - s * 2) - s * u_head - s * (u - u_head)) / (u + 2 - s * u)

    square = s * s
    series = square * (1 / format.last_denominator)
    for denominator in range(format.last_denominator - 2, 3, -2):
        series = (series + 1 / denominator) * square
    first, second, third_term = k * format.ln2_head, s * 2, square * third * 2
    small = (series * square * s + (d + d * d * d * (1 / 3))) * 2 + k * format.ln2_tail

    head = _leading_bits(first + second + third_term + small, format.log_head_bits)
    return head, first - head + second + third_term + small


def _leading_bits(x: Tensor, bits: int) -> Tensor:
    """`x` rounded to `bits` significant bits, give or take one."""
    large = x * 2.0 ** (_FORMATS[x.dtype].bits - bits)
    return (large + x) - large


def _nearest_integer(x: Tensor) -> Tensor:
    return floor(x + 0.5)


def _times_power_of_two(x: Tensor, n: Tensor) -> Tensor:
    """`x * 2**n` in two steps, since `2**n` itself may be out of range."""
    half = floor(n * 0.5)
    for step in (half, n - half):
        # Land just above the power of two, and round the surplus away.
        x = x * _leading_bits(exp(step * _LN2 + _FORMATS[x.dtype].surplus), 10)
    return x
