"""xlogy, xlog1py and entr."""

import functools
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...refs.core.outputs import strided_like
from ...refs.core.promotion import HALVES
from ...refs.ops.entropy import entr, xlog1py, xlogy
from ...refs.semantics import Semantics
from ..compat.aten_kernels import unhooked
from .steps_eager import aten, in_slabs, rounded, surely_above, surely_finite, where_above
from .untraced import Gradients, Solved, eager

_xlogy, _xlog1py = unhooked(aten.xlogy.Tensor), unhooked(aten.special_xlog1py.default)
_entr = unhooked(aten.special_entr.default)


def _times_log(
    kernel: Callable[..., Tensor], pole: int, semantics: Semantics, x: Any, y: Any
) -> Solved | None:
    like = x if isinstance(x, Tensor) else y
    numbers = [None if isinstance(z, Tensor) else rounded(z, like.dtype) for z in (x, y)]
    given = [z if n is None else like.new_full((), n) for z, n in zip((x, y), numbers, strict=True)]
    if not all(isinstance(z, Tensor) for z in given):
        return None
    x, y = given
    needs_x, needs_y = x.requires_grad, y.requires_grad

    def gradients(upstream: Tensor, x: Tensor, y: Tensor) -> Gradients:
        by_x = kernel(upstream, y) if needs_x else None
        by_y = (upstream * x).div_(y - pole if pole else y) if needs_y else None
        if not all(g is None or surely_finite(g) for g in (by_x, by_y)):
            unbounded = y == math.inf
            unused = (upstream == 0) | ((x == 0) & ((y <= pole) | unbounded))
            by_x = by_x if by_x is None else by_x.masked_fill_(unused, 0)
            by_y = by_y if by_y is None else by_y.masked_fill_(unused | unbounded, 0)
        return by_x, by_y

    if x.dtype in HALVES:
        # aten would round the logarithm, and then the product.
        value = strided_like(kernel(x.float(), y.float()).to(x.dtype), [x, y])
    else:
        value = kernel(x, y)

    def backward(upstream: Tensor, *tensors: Tensor) -> Gradients:
        if len(tensors) == 2:
            return in_slabs(gradients, upstream, *tensors)
        both = [tensors[0] if n is None else upstream.new_full((), n) for n in numbers]
        return [in_slabs(gradients, upstream, *both)[numbers.index(None)]]

    return Solved(value, backward)


eager(xlogy)(functools.partial(_times_log, _xlogy, 0))
eager(xlog1py)(functools.partial(_times_log, _xlog1py, -1))


@eager(entr)
def _entropy(semantics: Semantics, x: Tensor) -> Solved:
    def value(x: Tensor) -> Gradients:
        return [x.log().mul_(x).neg_() if surely_above(x, 0) else _entr(x)]

    def gradient(upstream: Tensor, x: Tensor) -> Gradients:
        result = where_above(x, 0, x.log().neg_().sub_(1).mul_(upstream))
        return [result if surely_finite(result) else result.masked_fill_(upstream == 0, 0)]

    return Solved(in_slabs(value, x)[0], lambda *given: in_slabs(gradient, *given))
