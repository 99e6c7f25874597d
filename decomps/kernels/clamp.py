"""The clamps and hardtanh."""

import operator
from collections.abc import Sequence

from torch import Tensor

from ...refs.core import Call
from ...refs.ops.clamp import (
    CORNERS,
    Side,
    clamp,
    clamp_max,
    clamp_min,
    hardtanh,
    has_unrounded_corners,
    sides,
)
from ...refs.prims import any_of, isnan, where
from .steps import Steps
from .traced import KeepingZeros, Traced, compiled


@compiled(clamp_min, clamp_max, clamp)
def _clamp(steps: Steps, call: Call, x: Tensor, *bounds: Tensor | None) -> Traced:
    return _clamped(call, sides(call), x, [bound for bound in bounds if bound is not None])


@compiled(hardtanh, accepts=lambda call: not has_unrounded_corners(call))
def _hardtanh(steps: Steps, call: Call, x: Tensor, *numbers: float) -> Traced:
    limits = [call.constant(number) for number in numbers]
    value, backward = _clamped(call, CORNERS, x, limits)
    return KeepingZeros(value, lambda upstream, x: backward(upstream, x, *limits)[:1])


def _clamped(call: Call, sides: Sequence[Side], x: Tensor, bounds: Sequence[Tensor]) -> Traced:
    def bounded(x: Tensor, bound: Tensor, side: Side) -> Tensor:
        takes_bound, literal = side.beyond(x, bound), call.literal(side.name)
        if literal is None or literal != literal:
            takes_bound = any_of(takes_bound, isnan(bound))
        return where(takes_bound, bound, x)

    def backward(upstream: Tensor, x: Tensor, *bounds: Tensor) -> list[Tensor]:
        by_bounds = []
        for step in reversed(range(len(bounds))):
            input = bounded(x, bounds[0], sides[0]) if step else x
            upstream, by_bound = _split(upstream, input, bounds[step], sides[step])
            by_bounds.append(by_bound)
        return [upstream, *reversed(by_bounds)]

    for bound, side in zip(bounds, sides, strict=True):
        x = bounded(x, bound, side)
    return KeepingZeros(x, backward)


def _split(upstream: Tensor, x: Tensor, bound: Tensor, side: Side) -> tuple[Tensor, Tensor]:
    """The gradients of the input and the bound. The input is returned where `low <= high`."""
    low, high = (bound, x) if side.beyond is operator.lt else (x, bound)
    if side.input_keeps_tie:
        inside, outside = low <= high, low > high
    elif side.is_number:
        inside, outside = low < high, low > high
    else:
        inside, outside = low <= high, low >= high
        upstream = where(low == high, upstream * 0.5, upstream)
    if side.passes_at_nan:
        unordered = any_of(isnan(low), isnan(high))
        inside, outside = any_of(inside, unordered), any_of(outside, unordered)
    return where(inside, upstream, 0), where(outside, upstream, 0)
