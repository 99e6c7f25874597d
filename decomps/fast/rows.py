"""The exponentials of a row, which logsumexp and the softmaxes share."""

from collections.abc import Sequence

from torch import Tensor

from ...refs import prims
from ...refs.internals import known
from ...refs.prims import where
from .kit import Kit


def has_rows(x: Tensor, dims: Sequence[int]) -> bool:
    """Whether each row is sure to have a maximum."""
    return x.ndim > 0 and all(known(x.shape[dim] > 0) for dim in dims)


def gaps(x: Tensor, maximum: Tensor) -> Tensor:
    """`x - maximum`, and 0 at every maximum, even an infinite one."""
    return where(x == maximum, 0, x - maximum)


def excess(kit: Kit, x: Tensor, maximum: Tensor, dims: Sequence[int]) -> Tensor:
    """`sum(exp(x - maximum)) - 1`, without adding a small term to the 1 of the maximum."""
    is_maximum = x == maximum
    rest = kit.sum(where(is_maximum, 0, kit.exp(x - maximum)), dims)
    count = prims.sum(where(is_maximum, 1, prims.constant(0, x)), dims)
    return rest + (count - 1)
