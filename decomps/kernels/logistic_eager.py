"""sigmoid, logsigmoid and softplus."""

import functools
import math

import torch
from torch import Tensor

from ...refs.core.promotion import FLOATS, HALVES, widened
from ...refs.ops.logistic import logsigmoid, sigmoid, softplus
from ...refs.semantics import Semantics
from ..compat.aten_kernels import unhooked
from .steps_eager import aten, in_float32, in_slabs, rounded, surely_above
from .untraced import Gradients, Solved, eager

_sigmoid = unhooked(aten.sigmoid.default)
_sigmoid_backward_into = unhooked(aten.sigmoid_backward.grad_input)
_log_sigmoid = unhooked(aten.log_sigmoid_forward.default)
_softplus = unhooked(aten.softplus.default)
_softplus_backward = unhooked(aten.softplus_backward.default)
_softplus_backward_into = unhooked(aten.softplus_backward.grad_input)

_STRAIGHT = 40
"""Beyond this the bend of softplus is too small for any dtype to show."""

_SUBNORMAL_BELOW = {dtype: math.log(torch.finfo(widened(dtype)).tiny) for dtype in FLOATS}


def times_logistic(factor: Tensor, x: Tensor, sign: int = 1, out: Tensor | None = None) -> Tensor:
    """`factor * sigmoid(sign * x)` in one pass, if `factor * exp(sign * x)` cannot overflow."""
    out = torch.empty_like(x) if out is None else out
    result: Tensor = _softplus_backward_into(factor, x, sign, _STRAIGHT, grad_input=out)
    return result


@eager(sigmoid)
def _logistic(semantics: Semantics, x: Tensor) -> Solved:
    def from_result(upstream: Tensor, x: Tensor, value: Tensor) -> Gradients:
        product = upstream * value
        return [times_logistic(product, x, -1, out=product)]

    def from_size(upstream: Tensor, size: Tensor) -> Gradients:
        # The slope is even, and 1 less the sigmoid of a negative number does not cancel.
        lower = times_logistic(size.new_ones(()), size, -1, out=size)
        return [_sigmoid_backward_into(upstream, lower, grad_input=lower)]

    value, limit = _sigmoid(x), _SUBNORMAL_BELOW[x.dtype]
    is_tame = surely_above(x, limit)
    if not is_tame:
        # aten's `exp(-x)` overflows while the result is still a subnormal number. A GPU's autocast
        # would widen an `exp` that is not in place.
        torch.where(x < limit, x.clone().exp_(), value, out=value)
    solved = functools.partial(Solved, value, copies=[0], has_finite_slopes=is_tame)
    if x.dtype in HALVES:
        return solved(lambda upstream, x: in_slabs(from_size, upstream, x.abs()))
    return solved(from_result, (value,))


@eager(logsigmoid)
def _logsigmoid(semantics: Semantics, x: Tensor) -> Solved:
    def gradient(upstream: Tensor, x: Tensor) -> Gradients:
        return [times_logistic(x.new_ones(()), x, -1).mul_(upstream)]

    return Solved(_log_sigmoid(x)[0], functools.partial(in_float32, gradient))


@eager(softplus)
def _bent(semantics: Semantics, x: Tensor, beta: float = 1, threshold: float = 20) -> Solved | None:
    dtype = widened(x.dtype)
    scale, limit = rounded(beta, dtype), rounded(threshold, dtype)
    if scale is None or limit is None or not 1e-30 < abs(scale) < 1e30:
        return None
    limit = min(limit, _STRAIGHT)

    def gradient(upstream: Tensor, x: Tensor) -> Gradients:
        # aten multiplies the upstream gradient by `exp(x)` first, which can overflow.
        return [_softplus_backward(x.new_ones(()), x, scale, limit).mul_(upstream)]

    return Solved(_softplus(x, scale, limit), functools.partial(in_float32, gradient))
