"""clamp_min, clamp_max and clamp."""

import math
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from . import probe, promotion
from .elementwise import Call, elementwise
from .prims import any_of, isnan, where
from .promotion import BOOL, FLOATS, INTEGERS, Operand
from .semantics import STABLE, Semantics
from .ties import constant_at_tie, shared

Beyond = Callable[[Tensor, Tensor], Tensor]
_BELOW: Beyond = operator.lt
_ABOVE: Beyond = operator.gt


def _has_number_bound(call: Call) -> bool:
    return any(call.is_number)


def _check(call: Call) -> None:
    if call.dtype == torch.bool and (len(call.operands) > 2 or _has_number_bound(call)):
        raise NotImplementedError(f"{call.name}(): torch.bool takes one bound only, as a tensor")
    if not call.semantics._stable:
        for bound in call.operands[1:]:
            if not isinstance(bound, Tensor):
                promotion.require_fit(bound, call.dtype)


@elementwise(
    dtypes=BOOL + INTEGERS + FLOATS,
    selects=True,
    scalars_together=True,
    check=_check,
    saturates=lambda call: call.semantics._stable,
    exact_out_dtype=_has_number_bound,
)
def _clamp(call: Call, x: Tensor, *bounds: Tensor, sides: Sequence[Beyond]) -> Tensor:
    for position, (bound, beyond) in enumerate(zip(bounds, sides, strict=True), start=1):
        x = _apply_bound(call, x, bound, beyond, call.is_number[position])
    return x


def _apply_bound(call: Call, x: Tensor, bound: Tensor, beyond: Beyond, number: bool) -> Tensor:
    result = where(beyond(x, bound), bound, x)
    if not call.dtype.is_floating_point:
        return result

    rule = call.semantics.clamp_tie
    if rule == "min_norm" or (rule == "aten" and not probe.clamp_tie_goes_to_input()):
        result = where(
            x == bound, constant_at_tie(x, bound) if number else shared(x, bound), result
        )

    # A constant NaN passes no gradient, and a sum passes it to both operands.
    passes = not (call.semantics._stable or number) and probe.clamp_passes_gradient_at_nan()
    return where(any_of(isnan(x), isnan(bound)), x + bound if passes else math.nan, result)


def _bounds(
    name: str, low: Operand | None, high: Operand | None
) -> tuple[list[Operand], list[Beyond]]:
    given = [(b, side) for b, side in ((low, _BELOW), (high, _ABOVE)) if b is not None]
    if not given:
        raise RuntimeError(f"{name}(): at least one of 'min' or 'max' must not be None")
    return [bound for bound, _ in given], [side for _, side in given]


def clamp(
    input: Tensor,
    min: Operand | None = None,
    max: Operand | None = None,
    *,
    out: Tensor | None = None,
    semantics: Semantics = STABLE,
) -> Tensor:
    """`clamp_max(clamp_min(input, min), max)`, so `max` wins where the bounds cross."""
    bounds, sides = _bounds("clamp", min, max)
    return _clamp("clamp", (input, *bounds), semantics, out, sides=sides)


def clamp_min(
    input: Tensor, min: Operand, *, out: Tensor | None = None, semantics: Semantics = STABLE
) -> Tensor:
    """`min` where `input < min`, NaN where either is NaN, and `input` elsewhere.

    Under `STABLE` the gradient goes to the operand that was returned, and to none at NaN.
    """
    return _clamp("clamp_min", (input, min), semantics, out, sides=[_BELOW])


def clamp_max(
    input: Tensor, max: Operand, *, out: Tensor | None = None, semantics: Semantics = STABLE
) -> Tensor:
    """`max` where `input > max`, NaN where either is NaN, and `input` elsewhere.

    Under `STABLE` the gradient goes to the operand that was returned, and to none at NaN.
    """
    return _clamp("clamp_max", (input, max), semantics, out, sides=[_ABOVE])


def clamp_(
    input: Tensor,
    min: Operand | None = None,
    max: Operand | None = None,
    *,
    semantics: Semantics = STABLE,
) -> Tensor:
    """`clamp`, in place."""
    bounds, sides = _bounds("clamp_", min, max)
    return _clamp.in_place("clamp_", (input, *bounds), semantics, sides=sides)


def clamp_min_(input: Tensor, min: Operand, *, semantics: Semantics = STABLE) -> Tensor:
    """`clamp_min`, in place."""
    return _clamp.in_place("clamp_min_", (input, min), semantics, sides=[_BELOW])


def clamp_max_(input: Tensor, max: Operand, *, semantics: Semantics = STABLE) -> Tensor:
    """`clamp_max`, in place."""
    return _clamp.in_place("clamp_max_", (input, max), semantics, sides=[_ABOVE])
