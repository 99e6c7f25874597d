"""clamp_min, clamp_max, clamp and hardtanh."""

import operator
from collections.abc import Callable
from functools import partial
from math import inf, nan
from typing import NamedTuple

import torch
from torch import Tensor

from ..compat import probe
from ..compat.tracing import holds, is_symbolic, require
from ..core import Call, TensorOrNumber, elementwise, quirk, variant
from ..core.arguments import as_real_number
from ..core.promotion import BOOL, FLOATS, HALVES, INTEGERS, Number, require_fit, scalar_like
from ..prims import all_of, any_of, cast, isnan, where
from .ties import constant_at_tie, shared

_clamp = partial(
    elementwise,
    dtypes=BOOL + INTEGERS + FLOATS,
    selects=True,
    inplace=True,
    conventions=("clamp_tie", "clamp_nan_gradient"),
)


@_clamp(aten="clamp_min", part_of="clamp")
def clamp_min(input: Tensor, min: TensorOrNumber) -> Tensor:
    """The larger of the two. A tie keeps the input and its gradient; a NaN passes none."""
    bounded = where(input < min, min, input)
    return where(any_of(isnan(input), isnan(min)), nan, bounded)


@_clamp(aten="clamp_max", part_of="clamp")
def clamp_max(input: Tensor, max: TensorOrNumber) -> Tensor:
    """The smaller of the two. A tie keeps the input and its gradient; a NaN passes none."""
    bounded = where(input > max, max, input)
    return where(any_of(isnan(input), isnan(max)), nan, bounded)


@_clamp(aten=("clamp", "clip"))
def clamp(
    input: Tensor, min: TensorOrNumber | None = None, max: TensorOrNumber | None = None
) -> Tensor:
    """`clamp_max(clamp_min(input, min), max)`, so `max` wins where the bounds cross."""
    raised = input if min is None else clamp_min.definition(input, min)
    return raised if max is None else clamp_max.definition(raised, max)


@elementwise(
    aten="hardtanh",
    group="activations",
    dtypes=INTEGERS + FLOATS,
    selects=True,
    drops=lambda input, min_val=-1, max_val=1, **_: {
        "input": (input < min_val) | (input > max_val)
    },
    inplace=True,
    inplace_flag=True,
    conventions=("out_of_range",),
)
def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, *, call: Call) -> Tensor:
    """`input` clamped to two numbers, in its own dtype. The gradient at both corners is 0."""
    low, high = CORNERS
    return _bounded(_bounded(input, call.constant(min_val), low), call.constant(max_val), high)


# Other conventions, and integers.


class Side(NamedTuple):
    """How one bound acts."""

    name: str
    beyond: Callable[[Tensor, Tensor], Tensor]
    is_number: bool = True
    input_keeps_tie: bool = False
    passes_at_nan: bool = False


CORNERS = Side("min_val", operator.lt), Side("max_val", operator.gt)


def sides(call: Call) -> list[Side]:
    """One for each bound that a clamp was given."""
    tie, at_nan = call.semantics.clamp_tie, call.semantics.clamp_nan_gradient
    keeps_tie = tie == "input" or (tie == "aten" and probe.clamp_tie_goes_to_input())
    passes = at_nan == "aten" and probe.clamp_passes_gradient_at_nan()
    return [
        Side(name, beyond, name in call.numbers, keeps_tie, passes and name not in call.numbers)
        for name, beyond in (("min", operator.lt), ("max", operator.gt))
        if name in call.operands
    ]


def _bounded(x: Tensor, bound: Tensor, side: Side) -> Tensor:
    result = where(side.beyond(x, bound), bound, x)
    if not x.is_floating_point():
        return result
    if not side.input_keeps_tie:
        result = where(
            x == bound, (constant_at_tie if side.is_number else shared)(x, bound), result
        )
    # A constant NaN passes no gradient, and a sum passes it to both operands.
    return where(any_of(isnan(x), isnan(bound)), x + bound if side.passes_at_nan else nan, result)


def _departs(call: Call) -> bool:
    usual = call.semantics.clamp_tie == "input" and call.semantics.clamp_nan_gradient == "none"
    return not (usual and call.dtype.is_floating_point)


@variant(clamp_min, clamp_max, clamp, when=_departs)
def _side_by_side(input: Tensor, *bounds: Tensor | None, call: Call) -> Tensor:
    for side, bound in zip(sides(call), [b for b in bounds if b is not None], strict=True):
        input = _bounded(input, bound, side)
    return input


def has_unrounded_corners(call: Call) -> bool:
    return call.dtype in HALVES and call.semantics.out_of_range == "aten"


@variant(hardtanh, when=has_unrounded_corners)
def _hardtanh_of_a_half_type(x: Tensor, min_val: float, max_val: float, *, call: Call) -> Tensor:
    """aten's backward compares in float32, where a limit that was rounded inward is inside."""
    wide = cast(x, torch.float32)
    inside = all_of(wide > scalar_like(min_val, wide), wide < scalar_like(max_val, wide))
    return where(inside, x, hardtanh.definition(x, min_val, max_val, call=call))


# How aten reads the bounds.


@quirk(clamp_min, clamp_max, clamp)
def _bounds_are_all_numbers_or_none(call: Call) -> None:
    given, bounds = call.arguments, call.operands[1:]
    if not bounds:
        raise RuntimeError(f"{call.name}(): at least one of 'min' or 'max' must not be None")
    for name in bounds if call.numbers else ():
        bound = given[name]
        # Beside a number, torch reads a 0-d tensor that needs no gradient as a number too.
        if isinstance(bound, Tensor) and bound.ndim == 0 and not bound.requires_grad:
            call.numbers.append(name)
        # aten converts a number to a float input's dtype with no promotion, so a complex may fit.
        if isinstance(bound, complex) and bound.imag == 0 and given["input"].is_floating_point():
            given[name] = bound.real
    call.promote()
    if call.dtype == torch.bool and (len(bounds) > 1 or call.numbers):
        raise NotImplementedError(f"{call.name}(): torch.bool takes one bound only, as a tensor")
    call.exact_out_dtype = len(call.numbers) > 0
    _fit_bounds(call, bounds, has_number=len(call.numbers) > 0)


@quirk(hardtanh)
def _limits_take_the_inputs_dtype(call: Call) -> None:
    limits = {side.name: as_real_number(call.name, call.arguments[side.name]) for side in CORNERS}
    # aten's own op, which has no `inplace` argument, lets the limits cross.
    if "inplace" in call.arguments and holds(limits["min_val"] > limits["max_val"]):
        raise ValueError("hardtanh(): min_val cannot be greater than max_val")
    for name, limit in limits.items():
        call.arguments[name] = _truncated(call, limit) if call.dtype in INTEGERS else limit
    _fit_bounds(call, list(limits), has_number=True)


def _truncated(call: Call, limit: float) -> Number:
    as_aten = call.semantics.out_of_range == "aten"
    if not is_symbolic(limit) and not abs(limit) < inf:
        if limit != limit or as_aten:
            raise RuntimeError(
                f"{call.name}(): the limit {limit} cannot be converted to {call.dtype}"
            )
        return 2**64 if limit > 0 else -(2**64)
    whole: int = torch.sym_int(limit)
    if as_aten:
        require_fit(whole, torch.int64)
        if call.dtype == torch.uint8 and not probe.clamp_ignores_idle_bound():
            require(whole >= 0, f"{call.name}(): an unsigned type takes no negative limits")
    return whole


def _fit_bounds(call: Call, names: list[str], has_number: bool) -> None:
    """Saturate a bound that the dtype cannot hold, or refuse it where aten does."""
    if call.semantics.out_of_range == "saturate":
        call.saturates = True
        return
    call.saturates = call.dtype in INTEGERS and has_number and probe.clamp_ignores_idle_bound()
    for name in names:
        bound = call.arguments[name]
        if isinstance(bound, Tensor):
            continue
        if call.saturates:
            # A torch that ignores a bound which limits nothing still refuses one that none meets.
            limits = torch.iinfo(call.dtype)
            reachable = bound <= limits.max if name.startswith("min") else bound >= limits.min
            require(
                reachable,
                f"{call.name}(): {name} cannot be converted to {call.dtype} without overflow",
            )
        else:
            require_fit(bound, _read_as(call, bound))


def _read_as(call: Call, bound: float) -> torch.dtype:
    """The dtype that a number has to fit. CUDA's kernel reads a half type's bound as a float32."""
    if call.dtype not in HALVES:
        return call.dtype
    if not (is_symbolic(bound) or torch.finfo(call.dtype).max < abs(bound) < inf):
        return call.dtype
    return torch.float32 if probe.clamp_widens_half_bound(str(call.device())) else call.dtype
