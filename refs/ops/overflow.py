"""An infinite operand of a log-sum or a norm has lost its size, and so its share of the slope."""

import torch
from torch import Tensor

from ..core import Call
from ..core.promotion import scalar_like
from ..prims import log, lowerable, where


def shows_overflow(call: Call) -> bool:
    return call.semantics.overflow != "limit" and call.dtype.is_floating_point


@lowerable
def with_nan_slope(x: Tensor, overflowed: Tensor) -> Tensor:
    """`x`. At the +inf that are marked, a derivative becomes NaN unless it is exactly 0."""
    # On its way to the logarithm, in either mode, a derivative overflows. inf / inf is NaN.
    return where(overflowed, magnified(log(magnified(where(overflowed, x, 1)))), x)


def magnified(x: Tensor) -> Tensor:
    """0 or infinite, even for a subnormal `x`."""
    largest = scalar_like(torch.finfo(x.dtype).max, x)
    return x * largest * largest * largest
