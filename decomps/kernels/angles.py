"""acos, asin, acosh and atan2."""

from torch import Tensor

from ...refs import prims
from ...refs.core import Call
from ...refs.ops.angles import acos, acosh, asin, atan2
from ...refs.ops.guarding import larger_size
from ...refs.prims import all_of, any_of, isinf, sqrt, where
from .roots import scales_for
from .steps import Steps
from .traced import KeepingZeros, Traced, compiled


def _over(upstream: Tensor, divisor: Tensor) -> Tensor:
    return where(any_of(divisor == 0, upstream == 0), 0, upstream / divisor)


def _cosine(sine: Tensor) -> Tensor:
    return sqrt((sine + 1) * -(sine - 1))


@compiled(acos)
def _acos(steps: Steps, call: Call, x: Tensor) -> Traced:
    return KeepingZeros(prims.acos(x), lambda upstream, x: [_over(-upstream, _cosine(x))])


@compiled(asin)
def _asin(steps: Steps, call: Call, x: Tensor) -> Traced:
    return KeepingZeros(prims.asin(x), lambda upstream, x: [_over(upstream, _cosine(x))])


@compiled(acosh)
def _acosh(steps: Steps, call: Call, x: Tensor) -> Traced:
    def backward(upstream: Tensor, x: Tensor) -> list[Tensor]:
        return [_over(upstream, sqrt(x + 1) * sqrt(x - 1))]

    # Inductor's vector kernel overflows in x * x, so a huge x goes by half its angle.
    huge = x > 2.0**60
    angle = prims.acosh(where(huge, sqrt(x * 0.5), x))
    return KeepingZeros(where(huge, angle * 2, angle), backward)


@compiled(atan2)
def _atan2(steps: Steps, call: Call, y: Tensor, x: Tensor) -> Traced:
    def backward(upstream: Tensor, y: Tensor, x: Tensor) -> list[Tensor]:
        up, down = scales_for(larger_size(y, x))
        scale = up * down
        a, b = y * scale, x * scale
        inverse = prims.reciprocal(a * a + b * b)
        flat = any_of(all_of(y == 0, x == 0), isinf(y), isinf(x), upstream == 0)
        return [where(flat, 0, upstream * (side * inverse) * scale) for side in (b, -a)]

    return KeepingZeros(prims.atan2(y, x), backward)
