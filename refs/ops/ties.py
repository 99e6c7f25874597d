"""Ways to return one of two equal operands that differ only in their gradient."""

from torch import Tensor

from ..prims import floor, isinf, where


def shared(a: Tensor, b: Tensor) -> Tensor:
    """Where `a == b`: exactly `a`, with half of the gradient going to each."""
    # The plain mean would overflow, or lose a subnormal. Adding 1 makes the difference +0 even
    # for zeros of opposite signs, and subtracting +0 changes nothing.
    return where(isinf(a), (a + b) * 0.5, a - ((a + 1) - (b + 1)) * 0.5)


def constant_at_tie(a: Tensor, constant: Tensor) -> Tensor:
    """Where `a == constant`: exactly `a`, with no gradient."""
    # Only a zero's sign can differ. `floor` keeps that, and has no slope.
    return where(constant == 0, floor(a), constant)
