"""logcumsumexp, in float64, whose range holds the exponentials of most rows as they are."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...refs.ops.scan import logcumsumexp
from ...refs.semantics import Semantics
from .steps_eager import in_slabs, may_read, replace_, surely_above, surely_finite, where_above
from .traced import Traced
from .untraced import Gradients, Solved, as_compiled, eager

_REACH = 600
"""Within it, any float32 number times or over `exp(x)` is a normal float64 number."""
_NEAR_ZERO = 1e-7
"""A result below this would show the rounding of a sum near 1."""


@eager(logcumsumexp)
def _logcumsumexp(semantics: Semantics, x: Tensor, dim: int) -> Solved | None:
    if x.dtype == torch.float64 or not -x.ndim <= dim < x.ndim or not (x.is_cpu or x.is_cuda):
        return None
    dim %= x.ndim
    backward = functools.partial(scan_gradients, semantics, dim)
    return Solved(scanned(semantics, dim, x), backward, dims=[dim])


def scanned(semantics: Semantics, dim: int, x: Tensor) -> Tensor:
    def value(x: Tensor) -> Gradients:
        if _is_within_reach(x):
            result = x.double().exp_().cumsum_(dim).log_().float()
            if surely_above(result.abs(), _NEAR_ZERO):
                return [result]
        return [_in_log_space(semantics, dim, x).value]

    result: Tensor = in_slabs(value, x.contiguous(), dims=[dim])[0]
    return result


def scan_gradients(semantics: Semantics, dim: int, upstream: Tensor, x: Tensor) -> Sequence[Tensor]:
    def gradient(upstream: Tensor, x: Tensor) -> Gradients:
        if not (_is_within_reach(x) and surely_finite(upstream)):
            return _in_log_space(semantics, dim, x).backward(upstream, x)
        terms = x.double().exp_()
        totals = terms.cumsum(dim)
        shares = where_above(totals, 0, upstream / totals)
        return [terms.mul_(shares.flip(dim).cumsum_(dim).flip(dim)).float()]

    return in_slabs(gradient, upstream, x, dims=[dim])


def _in_log_space(semantics: Semantics, dim: int, x: Tensor) -> Traced:
    return as_compiled(logcumsumexp, semantics, x, dim, kind="inductor")


def _is_within_reach(x: Tensor) -> bool:
    """-inf is, as it adds an exact 0."""
    return may_read(x) and replace_(x.clone(), math.inf, math.inf, 0).abs_().max().item() < _REACH
