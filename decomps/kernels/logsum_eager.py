"""logsumexp, logaddexp and logaddexp2."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...refs.core.promotion import HALVES
from ...refs.ops.logsum import logaddexp, logaddexp2, logsumexp
from ...refs.semantics import Semantics
from ..compat.aten_kernels import unhooked
from .steps_eager import (
    aten,
    exp_for,
    in_float32,
    in_slabs,
    replace_,
    rough_exp,
    surely_above,
    surely_finite,
    where_above,
)
from .untraced import Gradients, Solved, eager

_maximum = unhooked(aten.maximum.default)
_logaddexp = unhooked(aten.logaddexp.default)


def row_dims(x: Tensor, dims: Sequence[int]) -> list[int] | None:
    """`dims` counted from the front, if there are any and they are valid."""
    found = [dim % x.ndim for dim in dims if -x.ndim <= dim < x.ndim]
    return found if 0 < len(set(found)) == len(dims) else None


def gaps(x: Tensor, maximum: Tensor, is_finite: bool) -> Tensor:
    """`x - maximum`, and 0 at every maximum, even an infinite one. It is never NaN."""
    return x - maximum if is_finite else replace_(x - maximum, 0, 0, -math.inf)


def excess(terms: Tensor, dims: list[int]) -> Tensor:
    """`sum(terms) - 1`, without adding a small term to a maximum's 1. It overwrites `terms`."""
    total = terms.sum(dims, True)
    if surely_above(total, 2):
        return total.sub_(1)
    rest = terms.frac_().sum(dims, True)
    return total.sub_(rest).round_().sub_(1).add_(rest)


def totals(dims: list[int], dtype: torch.dtype, x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's maximum, and the `excess` of its shifted exponentials."""
    maximum = x.amax(dims, True)
    gap = gaps(x, maximum, surely_finite(maximum))
    return maximum, excess(exp_for(dtype)(gap, out=gap), dims)


def _in_limits(maximum: Tensor, share: Tensor) -> Tensor:
    """`share`, but 0 where the maximum is -inf, and NaN where it is NaN."""
    return where_above(maximum, -math.inf, share).where(maximum == maximum, math.nan)


@eager(logsumexp)
def _logsumexp(
    semantics: Semantics, x: Tensor, dim: Sequence[int], keepdim: bool = False
) -> Solved | None:
    dims = row_dims(x, dim)
    if dims is None:
        return None

    def gradient(x: Tensor, upstream: Tensor, maximum: Tensor, rest: Tensor) -> Gradients:
        share, is_finite = upstream / (rest + 1), surely_finite(maximum)
        gap = gaps(x, maximum, is_finite)
        result = rough_exp(gap, out=gap).mul_(share if is_finite else _in_limits(maximum, share))
        if semantics.overflow != "limit" and not is_finite:
            result.masked_fill_((x == math.inf) & (upstream != 0), math.nan)
        return [result]

    def backward(upstream: Tensor, x: Tensor, maximum: Tensor, rest: Tensor) -> Gradients:
        return in_float32(gradient, x, upstream.reshape(rest.shape), maximum, rest, dims=dims)

    maximum, rest = in_slabs(functools.partial(totals, dims, x.dtype), x, dims=dims)
    value = rest.log1p().add_(maximum).to(x.dtype).contiguous()
    return Solved(value if keepdim else value.squeeze_(dims), backward, (maximum, rest), dims)


def _add_in_log_space(
    kernel: Callable[..., Tensor],
    exponential_: Callable[[Tensor], Tensor],
    semantics: Semantics,
    a: Tensor,
    b: Tensor,
) -> Solved | None:
    def gradients(upstream: Tensor, a: Tensor, b: Tensor) -> Gradients:
        high = _maximum(a, b)
        is_finite = surely_finite(high)
        of_a, of_b = exponential_(gaps(a, high, is_finite)), exponential_(gaps(b, high, is_finite))
        share = upstream / (of_a + of_b)
        if not is_finite:
            share = _in_limits(high, share)
            if semantics.overflow != "limit":
                share.masked_fill_((a == math.inf) & (b == math.inf) & (upstream != 0), math.nan)
        return of_a.mul_(share), of_b.mul_(share)

    return Solved(kernel(a, b), lambda *given: in_slabs(gradients, *given))


def _logaddexp2(a: Tensor, b: Tensor) -> Tensor:
    """aten multiplies by a rounded `1 / log(2)`, so that two equal terms do not add exactly 1."""
    high: Tensor = _maximum(a, b)
    wide_a, wide_b = (a.float(), b.float()) if a.dtype in HALVES else (a, b)
    gap = replace_((wide_a - wide_b).abs_().neg_(), 0, 0, -math.inf)
    return high.add_(gap.exp2_().log1p_().div_(math.log(2)))


eager(logaddexp)(functools.partial(_add_in_log_space, _logaddexp, lambda x: rough_exp(x, out=x)))
eager(logaddexp2)(functools.partial(_add_in_log_space, _logaddexp2, Tensor.exp2_))
