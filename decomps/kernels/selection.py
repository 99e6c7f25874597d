"""maximum, minimum, relu and nan_to_num."""

from torch import Tensor

from ...refs import prims
from ...refs.core import Call
from ...refs.ops.selection import maximum, minimum, nan_to_num, relu
from ...refs.prims import isfinite, where
from .steps import Steps
from .traced import KeepingZeros, Traced, compiled


@compiled(maximum)
def _maximum(steps: Steps, call: Call, a: Tensor, b: Tensor) -> Traced:
    # The sum passes a NaN on, and of two zeros it prefers +0.
    value = where(prims.abs(a) + prims.abs(b) > 0, where(a > b, a, b), a + b)
    return KeepingZeros(value, _to_the_larger)


@compiled(minimum)
def _minimum(steps: Steps, call: Call, a: Tensor, b: Tensor) -> Traced:
    value = where(prims.abs(a) + prims.abs(b) > 0, where(a < b, a, b), -(-a - b))
    return KeepingZeros(value, lambda upstream, a, b: _to_the_larger(upstream, b, a))


def _to_the_larger(upstream: Tensor, a: Tensor, b: Tensor) -> list[Tensor]:
    share = where(a == b, upstream * 0.5, upstream)
    return [where(a >= b, share, 0), where(b >= a, share, 0)]


@compiled(relu)
def _relu(steps: Steps, call: Call, x: Tensor) -> Traced:
    value = steps.relu(x)
    # The next layer saves the result anyway.
    return KeepingZeros(value, lambda upstream, x: [where(value <= 0, 0, upstream)])


@compiled(nan_to_num)
def _nan_to_num(steps: Steps, call: Call, x: Tensor, *replacements: float | None) -> Traced:
    value = nan_to_num(x, *replacements)
    return KeepingZeros(value, lambda upstream, x: [where(isfinite(x), upstream, 0)])
