"""The exponentials of a row, which logsumexp and the softmaxes share."""

import math
from collections.abc import Sequence

from torch import Tensor

from ...refs import prims
from ...refs.compat.tracing import known
from ...refs.core import Call
from ...refs.ops.overflow import shows_overflow
from ...refs.prims import all_of, where
from .steps import Steps


def has_rows(call: Call) -> bool:
    """Whether each row is sure to have a maximum."""
    x, dim = call.arguments["input"], call.arguments["dim"]
    dims = dim if isinstance(dim, list) else [dim]
    return x.ndim > 0 and all(known(x.shape[dim] > 0) for dim in dims)


def showing_overflow(call: Call, x: Tensor, gradient: Tensor) -> Tensor:
    """`gradient`, with NaN where `x` is +inf and it is not 0, unless the limit is asked for."""
    if not shows_overflow(call):
        return gradient
    return where(all_of(x == math.inf, gradient != 0), math.nan, gradient)


def gaps(x: Tensor, maximum: Tensor) -> Tensor:
    """`x - maximum`, and 0 at every maximum, even an infinite one."""
    return where(x == maximum, 0, x - maximum)


def excess(steps: Steps, terms: Tensor, is_maximum: Tensor, dims: Sequence[int]) -> Tensor:
    """`sum(terms) - 1`, without adding a small term to a maximum's, which counts as 1."""
    rest = steps.sum(where(is_maximum, 0, terms), dims)
    count = steps.sum(where(is_maximum, 1, prims.constant(0, terms)), dims, exact=True)
    return rest + (count - 1)
