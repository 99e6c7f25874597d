"""Exponentials of a row, shifted by its maximum: the heart of logsumexp and softmax."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .. import prims
from ..compat.dtensors import is_dtensor
from ..compat.tracing import is_symbolic
from ..prims import all_of, exp, frozen, where


class Shifted(NamedTuple):
    """With `w = exp(x - shift)`, a row sums to `1 + excess`."""

    shift: Tensor
    excess: Tensor
    leader: Tensor
    """Marks an element that outweighs the rest of its row. There `w` is the constant 1."""
    others: Tensor
    """`w`, but 0 at a leader."""


def row_maximum(x: Tensor, dims: Sequence[int]) -> Tensor:
    """The maximum over `dims`, and -inf for a row with no elements.

    ONNX Runtime and gloo may overlook a NaN here, so a formula must find that in its sum.
    """
    for dim in dims if x.ndim else ():
        # Padding would gather a DTensor, and its sizes are compared anyway.
        if (is_symbolic(x.shape[dim]) and not is_dtensor(x)) or x.shape[dim] == 0:
            x = prims.pad(x, dim, 1, -math.inf)
    return prims.amax(x, dims)


def shift_by_maximum(x: Tensor, maximum: Tensor, dims: Sequence[int]) -> Shifted:
    """Sum `exp(x)` without overflow, in a form whose derivatives do not cancel.

    The shift is the maximum either way, but autograd sees it in one of two ways. If a leader has
    nearly all of the weight p, it is the shift and leaves the sum, so that `1 - p` is never formed.
    In any other row the shift is a constant, so that a small p is never formed as 1 less the rest.
    """
    level = frozen(maximum)
    terms = exp(x - level)
    has_leader = prims.sum(terms, dims) < 1.5
    leader = all_of(has_leader, x == maximum)
    shift = where(has_leader, maximum, level)
    others = where(leader, 0, terms) * exp(level - shift)
    rest = prims.sum(others, dims)
    return Shifted(shift, where(has_leader, rest, rest - 1), leader, others)
