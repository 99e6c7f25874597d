"""Ops that keep aten's fused kernel under `use()`, with a look at whether it has gone wrong."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from ...refs.compat.engine import beneath_transforms, is_tracing
from ...refs.compat.tensors import values_of
from ...refs.compat.tracing import beyond_reverse_mode, is_transformed
from ...refs.core.promotion import FLOATS, HALVES
from ...refs.semantics import Semantics
from .reading import may_read, surely_between

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Ways(NamedTuple):
    """Both functions take the overload's arguments, and are seen by autograd."""

    aten: Callable[..., Any]
    definition: Callable[..., Any]
    semantics: Semantics


class Fused(NamedTuple):
    run: Callable[..., Any]
    off_cpu: bool

    def takes(self, x: Tensor) -> bool:
        """Given the first operand. The values of a `DTensor`, or the like, are out of sight."""
        if not (self.off_cpu or may_read(x)) or not x.numel():
            return False
        is_inexact = x.dtype in FLOATS or x.is_complex()
        return is_inexact and (type(x) is Tensor or values_of(x) is not None)


FUSED: dict[str, Fused] = {}


def fused(*overloads: str, off_cpu: bool = False) -> Callable[[_Function], _Function]:
    """Run this in place of overloads such as "var.correction", given `Ways` and their arguments.

    Their op states `left_to_aten`, and its other overloads are not replaced.
    """

    def attach(function: _Function) -> _Function:
        FUSED.update(dict.fromkeys(overloads, Fused(function, off_cpu)))
        return function

    return attach


def seen_between(x: Tensor, low: float, high: float) -> bool:
    """`surely_between`, for a tensor that autograd or `torch.func` may follow."""
    if not is_transformed():
        is_followed = x.requires_grad or beyond_reverse_mode()
        return surely_between(x.detach() if is_followed else x, low, high)
    values = values_of(x)
    return values is not None and beneath_transforms(
        lambda: surely_between(values.detach(), low, high)
    )


def is_in_sight(x: Tensor) -> bool:
    """Whether `seen_between` may be asked of it."""
    return x.dtype in FLOATS and not is_tracing() and values_of(x) is not None and x.numel() > 0


def through_float32(function: Callable[[Tensor], Any], x: Tensor) -> Any:
    """For an op whose gradient formula rounds each step to a half type. It may give a tuple."""
    if x.dtype not in HALVES:
        return function(x)
    found = function(x.float())
    return tuple(y.to(x.dtype) for y in found) if isinstance(found, tuple) else found.to(x.dtype)
