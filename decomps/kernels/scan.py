"""logcumsumexp."""

import math

import torch
from torch import Tensor

from ...refs import prims
from ...refs.core import Call, fast_path
from ...refs.ops.scan import logcumsumexp, running_maximum, running_sum, weight
from ...refs.prims import cast, exp, log, where
from .rows import gaps, has_rows, showing_overflow
from .steps import Steps
from .traced import Traced, compiled

_CHASM = 256.0
"""A weight of `exp(-256)` is 0 in float32, even times the largest upstream gradient."""


@compiled(logcumsumexp, accepts=has_rows)
def _by_doubling(steps: Steps, call: Call, x: Tensor, dim: int) -> Traced:
    def backward(upstream: Tensor, x: Tensor) -> list[Tensor]:
        level = running_maximum(x, dim)
        # From a NaN on, the results pass no gradient, so that they spoil none of the earlier ones.
        live = level > -math.inf
        terms, level = weight(x, level), where(level == level, level, math.inf)
        shares = where(live, upstream / running_sum(terms, level, dim), 0)
        # An element's gradient sums the shares of the later results, each brought to its level.
        backwards = (x.shape[dim] - 1) + -prims.positions(x, dim)
        flipped = [prims.take(y, dim, backwards) for y in (shares, -level)]
        later = prims.take(running_sum(flipped[0], flipped[1], dim), dim, backwards)
        return [showing_overflow(call, x, where(terms > 0, terms * later, 0))]

    return Traced(logcumsumexp(x, dim), backward)


def _has_wider_scan(call: Call) -> bool:
    return call.dtype != torch.float64 and call.device().type in ("cpu", "cuda") and has_rows(call)


def _scan(x: Tensor, dim: int) -> Tensor:
    return prims.stock(torch.logcumsumexp, x, dim)


@fast_path(logcumsumexp, kind="inductor", accepts=_has_wider_scan)
def _by_atens_scan(steps: Steps, call: Call, x: Tensor, dim: int) -> Traced:
    """In float64, where the scan's roundings cannot pile up to a float32 ULP."""

    def backward(upstream: Tensor, x: Tensor) -> list[Tensor]:
        level = torch.cummax(x, dim).values
        # From a NaN on, the results pass no gradient, so that they spoil none of the earlier ones.
        live = level > -math.inf
        x, level = (cast(where(live, y, -math.inf), torch.float64) for y in (x, level))
        terms = _without_offsets(x, level, dim)
        result = _scan(terms, dim)
        upstream = cast(where(live, upstream, 0), torch.float64)
        # The gradient is the sum of upstream * exp(term - result) over the later results.
        sizes = log(prims.abs(upstream)) - result
        signed = torch.stack(
            [where(mask, -math.inf, sizes) for mask in (upstream <= 0, upstream >= 0)]
        )
        sums = exp(_scan(signed.flip(dim + 1), dim + 1).flip(dim + 1) + terms)
        gradient = where(x == -math.inf, 0, cast(sums[0] - sums[1], torch.float32))
        return [showing_overflow(call, x, gradient)]

    return Traced(cast(_scan(cast(x, torch.float64), dim), x.dtype), backward)


def _without_offsets(x: Tensor, level: Tensor, dim: int) -> Tensor:
    """A row with the same weights, whose running maximum is finite and rises in small steps."""
    before = prims.first(prims.pad(level, dim, 1, -math.inf), dim, x.shape[dim])
    rise = gaps(level, before)
    return gaps(x, level) + torch.cumsum(where(prims.abs(rise) > _CHASM, _CHASM, rise), dim)
