"""sigmoid, logsigmoid and softplus."""

import math

import torch
from torch import Tensor

from ....refs.core.promotion import FLOATS, widened
from ....refs.ops.logistic import logsigmoid, sigmoid, softplus
from ....refs.semantics import Semantics
from ...compat.kernels import unhooked
from .route import Gradients, Solved, eager
from .steps import aten, in_slabs, rounded, surely_above

_sigmoid = unhooked(aten.sigmoid.default)
_sigmoid_backward = unhooked(aten.sigmoid_backward.default)
_log_sigmoid = unhooked(aten.log_sigmoid_forward.default)
_softplus = unhooked(aten.softplus.default)
_softplus_backward = unhooked(aten.softplus_backward.default)

_SUBNORMAL_BELOW = {dtype: math.log(torch.finfo(widened(dtype)).tiny) for dtype in FLOATS}


def logistic(x: Tensor) -> Tensor:
    """aten's `exp(-x)` overflows while the result is still a subnormal number."""
    value: Tensor = _sigmoid(x)
    limit = _SUBNORMAL_BELOW[x.dtype]
    return value if surely_above(x, limit) else torch.where(x < limit, x.exp(), value, out=value)


@eager(sigmoid)
def _logistic(semantics: Semantics, x: Tensor) -> Solved:
    def gradient(upstream: Tensor, x: Tensor) -> Gradients:
        # The slope is even, and 1 less the sigmoid of a negative number does not cancel.
        return [_sigmoid_backward(upstream, logistic(x.abs().neg_()))]

    return Solved(logistic(x), lambda *given: in_slabs(gradient, *given), copies_input=True)


@eager(logsigmoid)
def _logsigmoid(semantics: Semantics, x: Tensor) -> Solved:
    def gradient(upstream: Tensor, x: Tensor) -> Gradients:
        return [logistic(-x).mul_(upstream)]

    return Solved(_log_sigmoid(x)[0], lambda *given: in_slabs(gradient, *given))


@eager(softplus)
def _bent(semantics: Semantics, x: Tensor, beta: float = 1, threshold: float = 20) -> Solved | None:
    dtype = widened(x.dtype)
    scale, limit = rounded(beta, dtype), rounded(threshold, dtype)
    if scale is None or limit is None or not 1e-30 < abs(scale) < 1e30:
        return None
    # Beyond 40 the bend is too small for any dtype to show, and aten's `exp` could overflow.
    limit = min(limit, 40)

    def gradient(upstream: Tensor, x: Tensor) -> Gradients:
        # aten multiplies the upstream gradient by `exp(x)` first, which can overflow.
        return [_softplus_backward(x.new_ones(()), x, scale, limit).mul_(upstream)]

    return Solved(_softplus(x, scale, limit), lambda *given: in_slabs(gradient, *given))
