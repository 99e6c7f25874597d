"""acos, asin, acosh and atan2."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ...refs.core.promotion import FLOATS
from ...refs.ops.angles import acos, acosh, asin, atan2
from ...refs.semantics import Semantics
from ..compat.aten_kernels import unhooked
from .roots_eager import square_root
from .small import is_small
from .steps_eager import aten, in_slabs, may_read, surely_between, surely_finite, zero_unless_above_
from .untraced import Gradients, Solved, as_compiled, eager, left_to_aten

_atan2 = unhooked(aten.atan2.default)


def _of_asin(upstream: Tensor, x: Tensor) -> Gradients:
    square = (1 - x).mul_(x + 1)
    return [zero_unless_above_(square.rsqrt().mul_(upstream), square.abs_(), 0)]


def _of_acos(upstream: Tensor, x: Tensor) -> Gradients:
    square = (1 - x).mul_(x + 1)
    return [zero_unless_above_(square.rsqrt().neg_().mul_(upstream), square.abs_(), 0)]


def _of_acosh(upstream: Tensor, x: Tensor) -> Gradients:
    divisor = square_root(x + 1).mul_(square_root(x - 1))
    return [zero_unless_above_(upstream / divisor, divisor, 0)]


def _inverse(
    kernel: Callable[..., Tensor], gradient: Callable[..., Gradients], _: Semantics, x: Tensor
) -> Solved:
    return Solved(kernel(x), functools.partial(in_slabs, gradient))


eager(acos)(functools.partial(_inverse, unhooked(aten.acos.default), _of_acos))
eager(asin)(functools.partial(_inverse, unhooked(aten.asin.default), _of_asin))
eager(acosh)(functools.partial(_inverse, unhooked(aten.acosh.default), _of_acosh))


@eager(atan2)
def _angle(semantics: Semantics, y: Tensor, x: Tensor) -> Solved | None:
    def gradients(upstream: Tensor, y: Tensor, x: Tensor) -> Gradients:
        square, limits = torch.addcmul(y * y, x, x), torch.finfo(x.dtype)
        if surely_between(square, limits.tiny / limits.eps, limits.max):
            return (x / square).mul_(upstream), (y / square).neg_().mul_(upstream)
        return as_compiled(atan2, semantics, y, x).backward(upstream, y, x)

    value = _atan2(y, x)
    if may_read(x) and not surely_finite(value):
        return None
    return Solved(value, lambda *given: in_slabs(gradients, *given))


@left_to_aten(acos, asin, acosh, atan2)
def _is_untracked(semantics: Semantics, tracked: bool, x: Tensor, *other: Tensor) -> bool:
    # A small call runs in float64, and must give the same value with no gradient.
    if tracked or (x.dtype == torch.float32 and is_small((x, *other), widens=True)):
        return False
    return x.dtype in FLOATS and all(y.dtype == x.dtype for y in other)
