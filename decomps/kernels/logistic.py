"""sigmoid, logsigmoid and softplus."""

from torch import Tensor

from ...refs import prims
from ...refs.core import Call
from ...refs.core.promotion import scalar_like
from ...refs.ops.logistic import has_extreme_beta, logsigmoid, sigmoid, softplus
from ...refs.prims import log1p, where
from .steps import Steps
from .traced import Traced, compiled


def _tail(steps: Steps, x: Tensor) -> Tensor:
    return steps.exp(-prims.abs(x))


def _logistic(steps: Steps, x: Tensor) -> Tensor:
    tail = _tail(steps, x)
    return where(x < 0, tail, 1) / (tail + 1)


@compiled(sigmoid)
def _sigmoid(steps: Steps, call: Call, x: Tensor) -> Traced:
    def backward(upstream: Tensor, x: Tensor) -> list[Tensor]:
        tail = _tail(steps, x)
        total = tail + 1
        return [upstream * (tail / (total * total))]

    return Traced(_logistic(steps, x), backward)


@compiled(logsigmoid)
def _logsigmoid(steps: Steps, call: Call, x: Tensor) -> Traced:
    value = where(x < 0, x, 0) - log1p(_tail(steps, x))
    return Traced(value, lambda upstream, x: [upstream * _logistic(steps, -x)])


@compiled(softplus, accepts=lambda call: not has_extreme_beta(call))
def _softplus(steps: Steps, call: Call, x: Tensor, beta: float, threshold: float) -> Traced:
    scale, limit = scalar_like(beta, x), scalar_like(threshold, x)
    scaled = x * scale
    bend = log1p(_tail(steps, scaled)) / scale
    # Spelled as in torch's backward, these masks would be shared with it, and saved.
    value = where(limit < scaled, x, where(scaled >= 0, x + bend, bend))

    def backward(upstream: Tensor, x: Tensor) -> list[Tensor]:
        scaled = x * scale
        return [where(scaled > limit, upstream, upstream * _logistic(steps, scaled))]

    return Traced(value, backward)
