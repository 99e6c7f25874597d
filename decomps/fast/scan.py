"""logcumsumexp, by aten's scan in float64, where its roundings cannot pile up to a float32 ULP."""

import math

import torch
from torch import Tensor

from ...refs import prims
from ...refs.core import Call, fast_path
from ...refs.ops.scan import logcumsumexp
from ...refs.prims import cast, exp, log, where
from .route import Traced
from .rows import gaps, has_rows
from .steps import Steps

_CHASM = 256.0
"""A weight of `exp(-256)` is 0 in float32, even times the largest upstream gradient."""


def _has_wider_scan(call: Call) -> bool:
    return call.dtype != torch.float64 and call.device().type in ("cpu", "cuda") and has_rows(call)


def _scan(x: Tensor, dim: int) -> Tensor:
    return prims.stock(torch.logcumsumexp, x, dim)


@fast_path(logcumsumexp, kind="inductor", accepts=_has_wider_scan)
def _logcumsumexp(steps: Steps, call: Call, x: Tensor, dim: int) -> Traced:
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
        return [where(x == -math.inf, 0, cast(sums[0] - sums[1], torch.float32))]

    return Traced(cast(_scan(cast(x, torch.float64), dim), x.dtype), backward)


def _without_offsets(x: Tensor, level: Tensor, dim: int) -> Tensor:
    """A row with the same weights, whose running maximum is finite and rises in small steps."""
    before = prims.first(prims.pad(level, dim, 1, -math.inf), dim, x.shape[dim])
    rise = gaps(level, before)
    return gaps(x, level) + torch.cumsum(where(prims.abs(rise) > _CHASM, _CHASM, rise), dim)
