"""The clamps and their relatives."""

import operator
from collections.abc import Sequence

from torch import Tensor

from ...refs.core.elementwise import Call
from ...refs.core.promotion import Number
from ...refs.ops import clamp as clamps
from ...refs.ops import selection as selections
from ...refs.prims import any_of, isfinite, isnan, where
from ...refs.semantics import Formula
from .form import Form, Traced
from .kit import Kit


def _clamp(
    kit: Kit, call: Call, x: Tensor, *bounds: Tensor, sides: Sequence[clamps.Beyond]
) -> Traced:
    def bounded(x: Tensor, bound: Tensor, step: int) -> Tensor:
        return clamps.bounded_value(call, x, bound, sides[step], step + 1)

    def backward(upstream: Tensor, x: Tensor, *bounds: Tensor) -> list[Tensor]:
        by_bounds = []
        for step in reversed(range(len(bounds))):
            input, bound = bounded(x, bounds[0], 0) if step else x, bounds[step]
            low, high = (bound, input) if sides[step] is operator.lt else (input, bound)
            upstream, by_bound = _split(call, upstream, low, high, call.is_number[step + 1])
            by_bounds.append(by_bound)
        return [upstream, *reversed(by_bounds)]

    for step, bound in enumerate(bounds):
        x = bounded(x, bound, step)
    return Traced(x, backward)


def _split(
    call: Call, upstream: Tensor, low: Tensor, high: Tensor, number: bool
) -> tuple[Tensor, Tensor]:
    """The gradients of the input and the bound. The input is returned where `low <= high`."""
    if clamps.tie_goes_to_input(call.semantics):
        inside, outside = low <= high, low > high
    elif number:
        inside, outside = low < high, low > high
    else:
        inside, outside = low <= high, low >= high
        upstream = where(low == high, upstream * 0.5, upstream)
    if clamps.passes_gradient_at_nan(call.semantics, number):
        unordered = any_of(isnan(low), isnan(high))
        inside, outside = any_of(inside, unordered), any_of(outside, unordered)
    return where(inside, upstream, 0), where(outside, upstream, 0)


def _extremum(kit: Kit, call: Call, a: Tensor, b: Tensor, *, larger: bool) -> Traced:
    def backward(upstream: Tensor, a: Tensor, b: Tensor) -> list[Tensor]:
        share = where(a == b, upstream * 0.5, upstream)
        wins = [a >= b, b >= a] if larger else [a <= b, b <= a]
        return [where(mask, share, 0) for mask in wins]

    return Traced(selections.extremum_value(a, b, larger), backward)


def _relu(kit: Kit, call: Call, x: Tensor) -> Traced:
    value = where(x < 0, 0, x)
    # The next layer saves the result anyway.
    return Traced(value, lambda upstream, x: [where(value <= 0, 0, upstream)])


def _nan_to_num(kit: Kit, call: Call, x: Tensor, *, values: tuple[Number | None, ...]) -> Traced:
    value = selections._nan_to_num.formula(call, x, values=values)
    return Traced(value, lambda upstream, x: [where(isfinite(x), upstream, 0)])


FORMS: dict[Formula, Form] = {
    clamps._clamp.formula: _clamp,
    selections._extremum.formula: _extremum,
    selections._relu.formula: _relu,
    selections._nan_to_num.formula: _nan_to_num,
}
