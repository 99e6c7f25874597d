"""`exp(x)` for `x <= 0`, in steps that Inductor inlines."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...refs.prims import where
from ..compat.graphs import fma

# A minimax fit, lowest power first, of exp(r) for abs(r) <= log(2) / 2, off by 3e-9.
_EXP_SERIES = (1, 1, 0.49999994, 0.166665211, 0.041668389, 0.00836872403, 0.00138145837)
# And one of 2**r for abs(r) <= 1 / 2, off by 3e-6.
_COARSE_EXP2_SERIES = (1, 0.693124175, 0.240240991, 0.0559064299, 0.00958285574)
_LN2_HEAD = 0.693145751953125


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    *lower, second, first = coefficients
    total = fma(x, first, second)
    for coefficient in reversed(lower):
        total = fma(x, total, coefficient)
    return total


def exp_by_bits(x: Tensor, coarse: bool = False) -> Tensor:
    """Float32 `exp`: a polynomial, times a power of two built from its bits.

    It is within 1 ULP, or if `coarse` within a fiftieth of a half type's.
    """
    # The power is 2**64 too large, to stay normal where the result is not. At `lowest` it is 0.
    bias, rounder = 127 + 64, 1.5 * 2**23
    lowest = -bias * math.log(2)
    x = where(x < lowest, lowest, x)
    biased = fma(x, 1 / math.log(2), rounder + bias)
    if coarse:
        rest = fma(x, 1 / math.log(2), (rounder + bias) - biased)
    else:
        binade = biased - (rounder + bias)
        rest = fma(binade, _LN2_HEAD - math.log(2), fma(binade, -_LN2_HEAD, x))
    series = _COARSE_EXP2_SERIES if coarse else _EXP_SERIES
    power = torch.bitwise_left_shift(biased.view(torch.int32), 23).view(torch.float32)
    return _polynomial(rest, [math.ldexp(c, -64) for c in series]) * power
