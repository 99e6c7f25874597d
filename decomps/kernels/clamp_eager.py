"""The clamps and hardtanh."""

from typing import Any

import torch
from torch import Tensor

from ...refs.compat import probe
from ...refs.core.promotion import FLOATS, HALVES, INTEGERS
from ...refs.ops.clamp import clamp, clamp_max, clamp_min, hardtanh
from ...refs.semantics import Semantics
from ..compat.aten_kernels import unhooked
from .selection_eager import to_the_larger
from .steps_eager import (
    ZERO_KEEPS_ITS_SIGN,
    aten,
    rounded,
    surely_above,
    surely_finite,
    where_marked,
)
from .untraced import Gradients, Solved, eager, left_to_aten

_between_numbers = unhooked(aten.clamp.default)
_between_tensors = unhooked(aten.clamp.Tensor)
_hardtanh_backward = unhooked(aten.hardtanh_backward.default)


@eager(clamp)
def _clamp(semantics: Semantics, x: Tensor, min: Any = None, max: Any = None) -> Solved | None:
    tie = semantics.clamp_tie
    keeps_tie = tie == "input" or (tie == "aten" and probe.clamp_tie_goes_to_input())
    if not (isinstance(min, Tensor) or isinstance(max, Tensor)):
        return _by_numbers(x, min, max, keeps_tie)
    if semantics.clamp_nan_gradient == "aten" and probe.clamp_passes_gradient_at_nan():
        return None
    return _by_tensors(x, min, max, keeps_tie)


@eager(clamp_min)
def _clamp_min(semantics: Semantics, x: Tensor, min: Any) -> Solved | None:
    return _clamp(semantics, x, min, None)


@eager(clamp_max)
def _clamp_max(semantics: Semantics, x: Tensor, max: Any) -> Solved | None:
    return _clamp(semantics, x, None, max)


@eager(hardtanh)
def _hardtanh(semantics: Semantics, x: Tensor, min: Any = -1.0, max: Any = 1.0) -> Solved | None:
    compares_unrounded = x.dtype in HALVES and semantics.out_of_range == "aten"
    if compares_unrounded and (rounded(min, x.dtype), rounded(max, x.dtype)) != (min, max):
        return None
    return _by_numbers(x, min, max, keeps_tie=False)


def _by_numbers(x: Tensor, min: Any, max: Any, keeps_tie: bool) -> Solved | None:
    bounds = _numbers(x, min, max)
    if bounds is None:
        return None
    low, high = bounds

    def backward(upstream: Tensor, x: Tensor) -> Gradients:
        if keeps_tie:
            inside = _between_numbers(x, low, high).eq_(x)
        elif low is None or high is None:
            test, bound = (torch.lt, high) if low is None else (torch.gt, low)
            inside = test(x, bound, out=torch.empty_like(x))
        elif surely_finite(x):
            return [_hardtanh_backward(upstream, x, low, high)]
        else:
            inside = torch.gt(x, low, out=torch.empty_like(x))
            inside *= torch.lt(x, high, out=torch.empty_like(x))
        return [where_marked(inside, upstream)]

    value = _between_numbers(x, low, high)
    return Solved(value if _keeps_zeros(x, low, high) else x.where(value == x, value), backward)


def _numbers(x: Tensor, min: Any, max: Any) -> tuple[Any, Any] | None:
    """The bounds in the input's dtype, if they fit it and are in order."""
    low, high = rounded(min, x.dtype), rounded(max, x.dtype)
    if low is None:
        return (low, high) if min is None and high is not None else None
    if high is None:
        return (low, high) if max is None else None
    return (low, high) if low < high else None


def _keeps_zeros(x: Tensor, low: float | None, high: float | None) -> bool:
    return (ZERO_KEEPS_ITS_SIGN and x.is_cpu) or 0 not in (low, high)


def _by_tensors(x: Tensor, min: Any, max: Any, keeps_tie: bool) -> Solved | None:
    bounds = [bound for bound in (min, max) if bound is not None]
    if not all(isinstance(bound, Tensor) for bound in bounds):
        return None
    has_min, has_max = min is not None, max is not None
    needs_min, needs_max = has_min and min.requires_grad, has_max and max.requires_grad

    def backward(upstream: Any, x: Tensor, *bounds: Tensor) -> Gradients:
        by_bounds = []
        if has_max:
            raised = _between_tensors(x, bounds[0]) if has_min else x
            by_max, upstream = _split(upstream, raised, bounds[-1], (needs_max, True), keeps_tie, 1)
            by_bounds.append(by_max)
        if has_min:
            upstream, by_min = _split(upstream, x, bounds[0], (True, needs_min), keeps_tie, 0)
            by_bounds.insert(0, by_min)
        return [upstream, *by_bounds]

    value = _between_tensors(x, min, max)
    # Of two zeros, aten may return either.
    if not all(surely_above(bound.abs(), 0) for bound in bounds):
        value.copy_(clamp(x, min, max))
    return Solved(value, backward)


def _split(
    upstream: Tensor, a: Tensor, b: Tensor, needed: tuple[bool, bool], keeps_tie: bool, input: int
) -> Gradients:
    """The gradient goes to `a` where that is larger. `input` says which of the two keeps a tie."""
    if not keeps_tie:
        return to_the_larger(upstream, a, b, needed)
    tests = (torch.gt, torch.le) if input else (torch.ge, torch.lt)
    a = a.expand_as(upstream)
    return [
        where_marked(test(a, b, out=torch.empty_like(upstream)), upstream) if need else None
        for test, need in zip(tests, needed, strict=True)
    ]


@left_to_aten(clamp, clamp_min)
def _is_atens(
    semantics: Semantics, tracked: bool, x: Tensor, min: Any = None, max: Any = None
) -> bool:
    if x.dtype in INTEGERS and (isinstance(min, Tensor) or isinstance(max, Tensor)):
        # CUDA's kernel refuses a bound on the CPU.
        given = [b for b in (min, max) if b is not None]
        return all(torch.is_tensor(b) and (b.dtype, b.device) == (x.dtype, x.device) for b in given)
    bounds = None if tracked or x.dtype not in FLOATS + INTEGERS else _numbers(x, min, max)
    return bounds is not None and (x.dtype in INTEGERS or _keeps_zeros(x, *bounds))


@left_to_aten(clamp_max)
def _is_atens_above(semantics: Semantics, tracked: bool, x: Tensor, max: Any) -> bool:
    return _is_atens(semantics, tracked, x, None, max)


@left_to_aten(hardtanh)
def _is_atens_hardtanh(
    semantics: Semantics, tracked: bool, x: Tensor, min: Any = -1.0, max: Any = 1.0
) -> bool:
    return _is_atens(semantics, tracked, x, min, max)
