"""clamp_min, clamp_max, clamp and hardtanh."""

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..compat import probe
from ..compat.tracing import holds, is_symbolic, may_be_differentiated, require
from ..core import promotion
from ..core.arguments import as_real_number, require_tensor
from ..core.elementwise import Call, elementwise
from ..core.promotion import BOOL, FLOATS, INTEGERS, Operand
from ..prims import any_of, isnan, where
from ..semantics import STABLE, Semantics, require_semantics
from .ties import constant_at_tie, shared

Beyond = Callable[[Tensor, Tensor], Tensor]
_BELOW: Beyond = operator.lt
_ABOVE: Beyond = operator.gt


def _has_number_bound(call: Call) -> bool:
    return any(call.is_number)


def _check(call: Call) -> None:
    if call.dtype == torch.bool and (len(call.operands) > 2 or _has_number_bound(call)):
        raise NotImplementedError(f"{call.name}(): torch.bool takes one bound only, as a tensor")
    if not _saturates(call):
        for bound in call.operands[1:]:
            if not isinstance(bound, Tensor):
                promotion.require_fit(bound, call.dtype)


def _saturates(call: Call) -> bool:
    if call.semantics._stable:
        return True
    return call.dtype in INTEGERS and _has_number_bound(call) and probe.clamp_ignores_idle_bound()


def _require_reachable(call: Call, bound: Operand, beyond: Beyond) -> None:
    """A torch that ignores a bound which limits nothing still refuses one that no value meets."""
    if isinstance(bound, int) and not is_symbolic(bound):
        limits = torch.iinfo(call.dtype)
        if bound > limits.max if beyond is _BELOW else bound < limits.min:
            raise RuntimeError(
                f"value {bound} cannot be converted to type {call.dtype} without overflow"
            )


@elementwise(
    dtypes=BOOL + INTEGERS + FLOATS,
    selects=True,
    scalars_together=True,
    check=_check,
    saturates=_saturates,
    exact_out_dtype=_has_number_bound,
)
def _clamp(call: Call, x: Tensor, *bounds: Tensor, sides: Sequence[Beyond]) -> Tensor:
    for position, (bound, beyond) in enumerate(zip(bounds, sides, strict=True), start=1):
        if not call.semantics._stable and _saturates(call):
            _require_reachable(call, call.operands[position], beyond)
        x = _apply_bound(call, x, bound, beyond, position)
    return x


def bounded_value(call: Call, x: Tensor, bound: Tensor, beyond: Beyond, position: int) -> Tensor:
    """With no care for the gradient. `position` is the bound's among the operands."""
    takes_bound, literal = beyond(x, bound), call.literal(position)
    if call.dtype.is_floating_point and (literal is None or literal != literal):
        takes_bound = any_of(takes_bound, isnan(bound))
    return where(takes_bound, bound, x)


def _apply_bound(call: Call, x: Tensor, bound: Tensor, beyond: Beyond, position: int) -> Tensor:
    if not (call.dtype.is_floating_point and may_be_differentiated(x, bound)):
        return bounded_value(call, x, bound, beyond, position)

    result = where(beyond(x, bound), bound, x)
    number = call.is_number[position]
    if not tie_goes_to_input(call.semantics):
        result = where(
            x == bound, constant_at_tie(x, bound) if number else shared(x, bound), result
        )

    # A constant NaN passes no gradient, and a sum passes it to both operands.
    passes = passes_gradient_at_nan(call.semantics, number)
    return where(any_of(isnan(x), isnan(bound)), x + bound if passes else math.nan, result)


def tie_goes_to_input(semantics: Semantics) -> bool:
    rule = semantics.clamp_tie
    return rule == "input" or (rule == "aten" and probe.clamp_tie_goes_to_input())


def passes_gradient_at_nan(semantics: Semantics, number_bound: bool) -> bool:
    return not (semantics._stable or number_bound) and probe.clamp_passes_gradient_at_nan()


def _bounds(
    name: str, input: Tensor, low: Operand | None, high: Operand | None
) -> tuple[list[Operand], list[Beyond]]:
    require_tensor(name, input)
    if input.is_floating_point():
        # Here aten converts a number with no promotion, and a complex one may fit.
        low, high = (b.real if isinstance(b, complex) and b.imag == 0 else b for b in (low, high))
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
    bounds, sides = _bounds("clamp", input, min, max)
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
    bounds, sides = _bounds("clamp_", input, min, max)
    return _clamp.in_place("clamp_", (input, *bounds), semantics, sides=sides)


def clamp_min_(input: Tensor, min: Operand, *, semantics: Semantics = STABLE) -> Tensor:
    """`clamp_min`, in place."""
    return _clamp.in_place("clamp_min_", (input, min), semantics, sides=[_BELOW])


def clamp_max_(input: Tensor, max: Operand, *, semantics: Semantics = STABLE) -> Tensor:
    """`clamp_max`, in place."""
    return _clamp.in_place("clamp_max_", (input, max), semantics, sides=[_ABOVE])


def _hardtanh_call(
    name: str, input: Tensor, limits: Sequence[float], semantics: Semantics
) -> tuple[str, list[Operand], Semantics]:
    """hardtanh is the clamp that keeps its input's dtype and has no gradient at its corners."""
    require_tensor(name, input)
    require_semantics(semantics)
    limits = [as_real_number(name, limit) for limit in limits]
    bounds: list[Operand] = [*limits]
    if input.dtype == torch.bool:
        raise NotImplementedError(f"{name}(): not implemented for {input.dtype}")
    if not input.dtype.is_floating_point:
        bounds = [_truncated(name, bound, input.dtype, semantics) for bound in limits]
    return name, [input, *bounds], dataclasses.replace(semantics, clamp_tie="min_norm")


def _truncated(name: str, bound: float, dtype: torch.dtype, semantics: Semantics) -> Operand:
    if not is_symbolic(bound) and not abs(bound) < math.inf:
        if bound != bound or not semantics._stable:
            raise RuntimeError(f"{name}(): the limit {bound} cannot be converted to {dtype}")
        return 2**64 if bound > 0 else -(2**64)
    whole: int = torch.sym_int(bound)
    if not semantics._stable:
        promotion.require_fit(whole, torch.int64)
        if dtype == torch.uint8 and not probe.clamp_ignores_idle_bound():
            require(whole >= 0, f"{name}(): an unsigned type takes no negative limits")
    return whole


def unchecked_hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, *, semantics: Semantics
) -> Tensor:
    """aten's own hardtanh, which lets the limits cross."""
    call = _hardtanh_call("hardtanh", input, (min_val, max_val), semantics)
    return _clamp(*call, sides=[_BELOW, _ABOVE])


def hardtanh(
    input: Tensor,
    min_val: float = -1.0,
    max_val: float = 1.0,
    inplace: bool = False,
    *,
    semantics: Semantics = STABLE,
) -> Tensor:
    """`input` clamped to two numbers, in its own dtype. The gradient at both corners is 0."""
    if holds(as_real_number("hardtanh", min_val) > as_real_number("hardtanh", max_val)):
        raise ValueError("hardtanh(): min_val cannot be greater than max_val")
    variant = hardtanh_ if inplace else unchecked_hardtanh
    return variant(input, min_val, max_val, semantics=semantics)


def hardtanh_(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, *, semantics: Semantics = STABLE
) -> Tensor:
    """`hardtanh`, in place."""
    call = _hardtanh_call("hardtanh_", input, (min_val, max_val), semantics)
    return _clamp.in_place(*call, sides=[_BELOW, _ABOVE])
