"""xlogy, xlog1py and entr: products with a logarithm, in which a factor of 0 wins."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .. import prims
from ..core.elementwise import Call, elementwise
from ..core.promotion import FLOATS, Operand
from ..prims import all_of, any_of, log, log1p, where
from ..semantics import STABLE, Semantics


def _times_log(x: Tensor, y: Tensor, logarithm: Callable[[Tensor], Tensor], pole: int) -> Tensor:
    """`x * logarithm(y)`, for a logarithm that is -inf at `pole`."""
    unbounded = y == math.inf
    ignored = all_of(x == 0, any_of(y <= pole, unbounded))
    factor = logarithm(where(any_of(ignored, unbounded), pole + 1, y))
    product = x * where(ignored, 0, where(unbounded, math.inf, factor))
    # Going by way of 1 makes a zero +0, and keeps the slope in x, which is the logarithm.
    return where(ignored, 0, where(x == 0, (product + 1) - 1, product))


@elementwise(dtypes=FLOATS, integers_to_float=True, takes_number_first=True)
def _xlogy(call: Call, x: Tensor, y: Tensor) -> Tensor:
    return _times_log(x, y, log, pole=0)


def xlogy(
    input: Operand, other: Operand, *, out: Tensor | None = None, semantics: Semantics = STABLE
) -> Tensor:
    """`input * log(other)`, and 0 where `input` is 0 and `other` is not NaN.

    Where `input` is 0 and the logarithm is not finite, both gradients are 0.
    """
    return _xlogy("xlogy", (input, other), semantics, out)


def xlogy_(input: Tensor, other: Operand, *, semantics: Semantics = STABLE) -> Tensor:
    """`xlogy`, in place."""
    return _xlogy.in_place("xlogy_", (input, other), semantics)


def careful_log1p(y: Tensor) -> Tensor:
    """aten's vectorized `log1p` is inexact for subnormals, which a large factor would expose."""
    subnormal = all_of(y != 0, prims.abs(y) < torch.finfo(y.dtype).smallest_normal)
    return where(subnormal, y, log1p(y))


@elementwise(dtypes=FLOATS, integers_to_float=True, takes_number_first=True)
def _xlog1py(call: Call, x: Tensor, y: Tensor) -> Tensor:
    return _times_log(x, y, careful_log1p, pole=-1)


def xlog1py(
    input: Operand, other: Operand, *, out: Tensor | None = None, semantics: Semantics = STABLE
) -> Tensor:
    """`input * log1p(other)`, with the edges of `xlogy`."""
    return _xlog1py("xlog1py", (input, other), semantics, out)


@elementwise(dtypes=FLOATS, integers_to_float=True)
def _entr(call: Call, x: Tensor) -> Tensor:
    p = where(x <= 0, 1, x)
    return where(x < 0, -math.inf, where(x == 0, 0, -_times_log(p, p, log, pole=0)))


def entr(input: Tensor, *, out: Tensor | None = None, semantics: Semantics = STABLE) -> Tensor:
    """`-input * log(input)`: 0 at 0 and -inf below, in both cases with a gradient of 0."""
    return _entr("entr", (input,), semantics, out)
