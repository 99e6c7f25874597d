"""maximum, minimum, relu and nan_to_num."""

import math
from typing import Any

import torch
from torch import Tensor

from ...refs.core import fast_path
from ...refs.core.promotion import BOOL, FLOATS, INTEGERS
from ...refs.ops.selection import maximum, minimum, nan_to_num, relu
from ...refs.semantics import Semantics
from ..compat.aten_kernels import unhooked
from .steps_eager import ZERO_KEEPS_ITS_SIGN, aten, surely_above, where_above, where_marked
from .untraced import Gradients, Solved, eager, left_to_aten

_maximum, _minimum = unhooked(aten.maximum.default), unhooked(aten.minimum.default)
_nan_to_num_into = unhooked(aten.nan_to_num.out)


@eager(maximum)
def _larger(semantics: Semantics, a: Tensor, b: Tensor) -> Solved:
    value, needed = _maximum(a, b), (a.requires_grad, b.requires_grad)
    _sign_zeros(value, a, b, torch.bitwise_and)
    return Solved(value, lambda upstream, a, b: to_the_larger(upstream, a, b, needed))


@eager(minimum)
def _smaller(semantics: Semantics, a: Tensor, b: Tensor) -> Solved:
    value, needed = _minimum(a, b), (a.requires_grad, b.requires_grad)
    _sign_zeros(value, a, b, torch.bitwise_or)
    return Solved(value, lambda upstream, a, b: to_the_larger(upstream, b, a, needed))


def _sign_zeros(value: Tensor, a: Tensor, b: Tensor, join: Any) -> None:
    """A maximum has the sign bit if both operands do, and a minimum if either does."""
    if not surely_above((a if a.numel() < b.numel() else b).abs(), 0):
        bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}[a.element_size()]
        value.copysign_(join(a.view(bits), b.view(bits)).view(a.dtype))


def to_the_larger(upstream: Tensor, a: Tensor, b: Tensor, needed: tuple[bool, bool]) -> Gradients:
    """The gradients of `maximum(a, b)`."""
    a = a.expand_as(upstream)
    wins = [test(a, b, out=torch.empty_like(upstream)) for test in (torch.ge, torch.le)]
    share = torch.add(*wins)
    torch.div(upstream, share, out=share)
    return [where_marked(w, share) if need else None for w, need in zip(wins, needed, strict=True)]


@left_to_aten(maximum, minimum)
def _have_one_integer_dtype(semantics: Semantics, tracked: bool, a: Tensor, b: Tensor) -> bool:
    return (a.dtype, a.device) == (b.dtype, b.device) and a.dtype in BOOL + INTEGERS


@left_to_aten(relu)
def _keeps_zeros(semantics: Semantics, tracked: bool, x: Tensor) -> bool:
    return (ZERO_KEEPS_ITS_SIGN and x.is_cpu) or x.dtype in INTEGERS


# With no accelerator that is every call, and a hook would cost more than the op.
fast_path(relu, kind="unhooked")(
    lambda: ZERO_KEEPS_ITS_SIGN and torch.accelerator.current_accelerator() is None
)


@eager(relu)
def _relu(semantics: Semantics, x: Tensor) -> Solved:
    value = torch.where(x < 0, 0, x)
    return Solved(
        value,
        lambda upstream, value: [where_above(value, 0, upstream)],
        kept=(value,),
        stand_in=lambda value: value,
    )


@eager(nan_to_num)
def _nan_to_num(
    semantics: Semantics, x: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None
) -> Solved:
    value = _nan_to_num_into(x, nan, posinf, neginf, out=torch.empty_like(x))
    return Solved(value, lambda upstream, x: [where_marked(x.abs().lt_(math.inf), upstream)])


@left_to_aten(nan_to_num)
def _needs_no_gradient(semantics: Semantics, tracked: bool, x: Tensor, *replacements: Any) -> bool:
    return not tracked and x.dtype in FLOATS + INTEGERS
