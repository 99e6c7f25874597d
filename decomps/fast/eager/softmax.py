"""softmax and log_softmax.

A gradient of either sums to 0 over its row. aten's formula misses that by a rounding error, which
at a weight near 1 is the whole answer. Taking the miss out again makes it accurate.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ....refs.core.promotion import HALVES
from ....refs.ops.softmax import log_softmax, softmax
from ....refs.semantics import Semantics
from ...compat.kernels import unhooked
from .logsum import excess, gaps
from .route import Gradients, Solved, eager
from .steps import aten, exp_, in_slabs, replace_, surely_finite

_softmax = unhooked(aten._softmax.default)
_softmax_backward = unhooked(aten._softmax_backward_data.default)

_SHORT_ROW = 16
"""aten adds up a row in sequence, and in a longer one the roundings pile up."""


def weights_of(semantics: Semantics, dim: int, x: Tensor) -> tuple[Tensor, Tensor]:
    """The result, and for each row a mark that is not finite if its maximum is not."""
    maximum = x.amax(dim, keepdim=True)
    is_finite = surely_finite(maximum)
    weights = _softmax(x if is_finite else gaps(x, maximum, False), dim, False)
    if x.shape[dim] > _SHORT_ROW:
        weights /= weights.sum(dim, keepdim=True)
    return weights if is_finite else weights.mul_(_row_factor(semantics, maximum)), maximum


def logs_of(semantics: Semantics, dim: int, x: Tensor) -> tuple[Tensor, Tensor]:
    maximum = x.amax(dim, keepdim=True)
    is_finite = surely_finite(maximum)
    gap = gaps(x, maximum, is_finite)
    shift = excess(exp_(gap.clone()), [dim]).log1p_()
    return gap.sub_(shift if is_finite else shift - _row_factor(semantics, maximum).log()), maximum


def _row_factor(semantics: Semantics, maximum: Tensor) -> Tensor:
    """1, or 0 for a row that is all -inf, or NaN as the semantics say."""
    overflowed = 1 if semantics.overflow == "limit" else math.nan
    masked = 0 if semantics.masked_row == "zeros" else math.nan
    return replace_(maximum.masked_fill(maximum.isfinite(), 1), math.nan, overflowed, masked)


def _by_weights(dim: int, upstream: Tensor, weights: Tensor) -> Tensor:
    return _summing_to_zero(_softmax_backward(upstream, weights, dim, weights.dtype), weights, dim)


def _by_logs(dim: int, upstream: Tensor, logs: Tensor) -> Tensor:
    weights = exp_(logs.clone())
    gradient = upstream.addcmul(weights, upstream.sum(dim, keepdim=True), value=-1)
    return _summing_to_zero(gradient, weights, dim)


def _summing_to_zero(gradient: Tensor, weights: Tensor, dim: int) -> Tensor:
    miss = replace_(gradient.sum(dim, keepdim=True), 0, 0, 0)
    return gradient.addcmul_(weights, miss, value=-1)


def _logarithm(weights: Tensor) -> Tensor:
    return weights.masked_fill(weights == 0, 1).log().masked_fill(weights == 0, -math.inf)


def _normalized(
    forward: Callable[..., tuple[Tensor, Tensor]],
    backward: Callable[..., Tensor],
    to_input: Callable[[Tensor], Tensor],
    semantics: Semantics,
    x: Tensor,
    dim: int,
    dtype: Any = None,
) -> Solved | None:
    if dtype not in (None, x.dtype) or not -x.ndim <= dim < x.ndim:
        return None
    dim %= x.ndim
    dims = [dim]

    def from_result(upstream: Tensor, result: Tensor, maximum: Tensor) -> Gradients:
        gradient = backward(dim, upstream, result)
        if not surely_finite(maximum):
            # A row that is given its limit has no gradient, and one that is NaN has NaN.
            by_row = _row_factor(semantics, maximum) * 0
            torch.where(maximum.isfinite(), gradient, by_row, out=gradient)
        return [gradient]

    def from_input(upstream: Tensor, x: Tensor) -> Gradients:
        return from_result(upstream, *forward(semantics, dim, x))

    def stand_ins(upstream: Tensor, result: Tensor, maximum: Tensor) -> Sequence[Tensor]:
        """The result stands for an input, as the two differ by a constant in each row."""
        return upstream, to_input(result).masked_fill(maximum.isinf(), 0) + maximum.where(
            maximum.isinf(), 0
        )

    value, maximum = in_slabs(functools.partial(forward, semantics, dim), x.contiguous(), dims=dims)
    if x.dtype in HALVES:
        # The rounded result is too coarse for the gradient.
        gradients = functools.partial(in_slabs, from_input, dims=dims)
        return Solved(value, gradients, dims=dims, copies_operands=True)
    gradients = functools.partial(in_slabs, from_result, dims=dims)
    return Solved(value, gradients, (value, maximum), dims, stand_ins=stand_ins)


eager(softmax)(functools.partial(_normalized, weights_of, _by_weights, _logarithm))
eager(log_softmax)(functools.partial(_normalized, logs_of, _by_logs, lambda logs: logs))
