"""log1mexp."""

import math

import torch
from torch import Tensor

from ..core import elementwise
from ..prims import constant, exp, log, log1p, where

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
_SERIES = [b / (2 * n * math.factorial(2 * n)) for n, b in enumerate(_BERNOULLI, 1)]


@elementwise(integers_to_float=True, inplace=True)
def log1mexp(input: Tensor) -> Tensor:
    """`log(1 - exp(input))`, the complement of a log-probability. Accurate on all of `input <= 0`.

    At 0 the value and the gradient are -inf. Above 0 the value is NaN.
    """
    likely = input > -math.log(2)
    near, far = where(likely, input, -1), where(likely, -1, input)
    # Unlike a negation, this difference is +0 for either zero.
    distance = constant(0, near) - near
    result = where(likely, log(distance) + _log_of_mean_slope(near), log1p(-exp(far)))
    return result * where(input > 0, math.nan, constant(1, input))


def _log_of_mean_slope(x: Tensor) -> Tensor:
    """`log(expm1(x) / x)` for `abs(x) <= log(2)`. Compilers are apt to cancel in `expm1`."""
    square, total = x * x, constant(0, x)
    for coefficient in reversed(_SERIES if x.dtype == torch.float64 else _SERIES[:4]):
        total = (total + coefficient) * square
    return total + x * 0.5
