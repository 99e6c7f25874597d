"""All that the refs need from torch's private and experimental APIs."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from .missing_api import uses_private_api

_Function = TypeVar("_Function", bound=Callable[..., object])


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_symbolic(number: object) -> bool:
    """Whether a tracer stands behind this number, so that reading it would specialize the graph."""
    if torch.compiler.is_dynamo_compiling() and isinstance(number, (int, float)):
        # Dynamo presents its symbols as plain numbers.
        return not _has_static_value(number)
    return isinstance(number, (torch.SymInt, torch.SymFloat, torch.SymBool))


@uses_private_api
def _has_static_value(number: float) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return has_static_value(number)


def known(condition: bool | torch.SymBool) -> bool:
    """Whether a condition on sizes holds for certain. Adds no guard to a traced graph."""
    if isinstance(condition, bool) and not torch.compiler.is_dynamo_compiling():
        return condition
    return _statically_true(condition)


@uses_private_api
def _statically_true(condition: bool | torch.SymBool) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


@uses_private_api
def require(condition: bool | torch.SymBool, message: str) -> None:
    """Raise a RuntimeError unless `condition` holds: at run time, if it depends on data."""
    torch._check(condition, lambda: message)


# From torch 2.16, torch's own function for the order calls this builtin, which Dynamo cannot trace.
_ORDER_NEEDS_A_BUILTIN = hasattr(torch._C, "_is_contiguous_or_false")


@uses_private_api
def elementwise_dim_order(operands: Sequence[Tensor]) -> list[int]:
    """The dimensions of aten's result for these equally shaped operands, outermost first."""
    if _ORDER_NEEDS_A_BUILTIN and torch.compiler.is_dynamo_compiling():
        return _traceable_dim_order(operands)
    from torch._prims_common import compute_elementwise_output_logical_to_physical_perm

    order, _ = compute_elementwise_output_logical_to_physical_perm(*operands, _skip_checks=True)
    return order


def _traceable_dim_order(operands: Sequence[Tensor]) -> list[int]:
    """The first operand that strides along both of two dimensions decides which is outside."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    def is_outside(a: int, b: int) -> bool | None:
        for x in operands:
            if guard_or_false(x.stride(a) == 0) or guard_or_false(x.stride(b) == 0):
                continue
            if guard_or_false(x.stride(a) < x.stride(b)):
                return False
            if guard_or_false(x.stride(a) > x.stride(b)) or guard_or_false(x.size(a) > x.size(b)):
                return True
        return None

    order = list(range(operands[0].ndim))
    for start in reversed(range(len(order) - 1)):
        moving = start
        for other in range(start + 1, len(order)):
            swaps = is_outside(order[other], order[moving])
            if swaps:
                order[other], order[moving] = order[moving], order[other]
                moving = other
            elif swaps is not None:
                break
    return order


@uses_private_api
def require_all(condition: Tensor, message: str) -> None:
    """Raise a RuntimeError unless every element is true, without the host reading the tensor."""
    if not torch._C._are_functorch_transforms_active():  # it has no batching rule
        torch._assert_async(condition.all(), message)


_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")


def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, which Dynamo in torch 2.11 takes to be always true."""
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()


@uses_private_api
def beyond_reverse_mode() -> bool:
    """Whether a `torch.func` transform or forward-mode AD is in progress."""
    in_forward_mode = torch.autograd.forward_ad._current_level >= 0
    return in_forward_mode or torch._C._are_functorch_transforms_active()


def across_devices(reduced: Tensor) -> Tensor:
    """Finish a DTensor's reduction now. Left pending, it costs a collective at every use."""
    placements = getattr(reduced, "placements", ())
    if not any(placement.is_partial() for placement in placements):
        return reduced
    from torch.distributed.tensor import DTensor, Replicate

    assert isinstance(reduced, DTensor)
    return reduced.redistribute(
        placements=[Replicate() if p.is_partial() else p for p in placements]
    )
