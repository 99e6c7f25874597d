"""sigmoid, logsigmoid and softplus."""

from torch import Tensor

from ...refs import prims
from ...refs.core.elementwise import Call
from ...refs.core.promotion import Number, convert
from ...refs.ops import logistic
from ...refs.prims import log1p, where
from ...refs.semantics import Formula
from .form import Form, Traced
from .kit import Kit


def _tail(kit: Kit, x: Tensor) -> Tensor:
    return kit.exp(-prims.abs(x), may_cancel=False)


def _logistic(kit: Kit, x: Tensor) -> Tensor:
    tail = _tail(kit, x)
    return where(x < 0, tail, 1) / (tail + 1)


def _sigmoid(kit: Kit, call: Call, x: Tensor) -> Traced:
    def backward(upstream: Tensor, x: Tensor) -> list[Tensor]:
        tail = _tail(kit, x)
        total = tail + 1
        return [upstream * (tail / (total * total))]

    return Traced(_logistic(kit, x), backward)


def _logsigmoid(kit: Kit, call: Call, x: Tensor) -> Traced:
    value = where(x < 0, x, 0) - log1p(_tail(kit, x))
    return Traced(value, lambda upstream, x: [upstream * _logistic(kit, -x)])


def _softplus(kit: Kit, call: Call, x: Tensor, *, beta: Number, threshold: Number) -> Traced | None:
    beta, threshold = (
        logistic.softplus_parameter(call.name, n, x.dtype) for n in (beta, threshold)
    )
    if not logistic.is_ordinary_beta(beta, x.dtype):
        return None
    scale, limit = (convert(n, x.dtype, x.dtype, x.device) for n in (beta, threshold))
    scaled = x * scale
    bend = log1p(_tail(kit, scaled)) / scale
    # Spelled as in torch's backward, these masks would be shared with it, and saved.
    value = where(limit < scaled, x, where(scaled >= 0, x + bend, bend))

    def backward(upstream: Tensor, x: Tensor) -> list[Tensor]:
        scaled = x * scale
        return [where(scaled > limit, upstream, upstream * _logistic(kit, scaled))]

    return Traced(value, backward)


FORMS: dict[Formula, Form] = {
    logistic._sigmoid.formula: _sigmoid,
    logistic._logsigmoid.formula: _logsigmoid,
    logistic._softplus.formula: _softplus,
}
