"""The Euclidean vector_norm. Other orders run the definition, with the fast path of pow."""

import math

import torch
from torch import Tensor

from ...refs import prims
from ...refs.core import Call, fast_path
from ...refs.ops.norm import vector_norm
from ...refs.ops.overflow import shows_overflow
from ...refs.prims import any_of, cast, isinf, where
from .roots import scales_for
from .rows import has_rows
from .steps import Steps
from .traced import KeepingZeros, Traced, compiled

_HUGE = 2.0**900


def _is_euclidean(call: Call) -> bool:
    return call.arguments["ord"] == 2 and has_rows(call)


@compiled(vector_norm, accepts=_is_euclidean)
def _in_two_passes(steps: Steps, call: Call, x: Tensor, ord: float, dims: list[int]) -> Traced:
    up, down = scales_for(steps.amax(prims.abs(x), dims))
    y = x * (up * down)
    infinities = steps.sum(where(isinf(x), 1, prims.constant(0, x)), dims, exact=True)
    return _traced(steps, call, prims.sqrt(steps.sum(y * y, dims)), up, down, infinities)


def _fits_in_float64(call: Call) -> bool:
    return _is_euclidean(call) and call.dtype != torch.float64 and call.device().type == "cpu"


@fast_path(vector_norm, kind="inductor", accepts=_fits_in_float64)
def _in_one_pass(steps: Steps, call: Call, x: Tensor, ord: float, dims: list[int]) -> Traced:
    """An infinite square is a number so large that the sum counts those alone."""
    square = cast(x, torch.float64) * cast(x, torch.float64)
    # Unless it is stored, a short row is summed again in the backward pass, from a saved mask.
    total = steps.stored(steps.sum(where(square > _HUGE, _HUGE, square), dims))
    length = prims.sqrt(total)
    up, down = scales_for(cast(length, x.dtype))
    scaled, infinities = (cast(y, x.dtype) for y in (length * (up * down), total / _HUGE))
    return _traced(steps, call, scaled, up, down, infinities)


def _traced(
    steps: Steps, call: Call, scaled: Tensor, up: Tensor, down: Tensor, infinities: Tensor
) -> Traced:
    """`scaled` is the norm times `up` and `down`, and is infinite only if an element is."""

    def backward(upstream: Tensor, x: Tensor) -> list[Tensor]:
        factor = where(any_of(scaled == 0, scaled == math.inf), 0, upstream / scaled)
        of_infinity = math.nan if shows_overflow(call) else upstream / infinities
        share = where(scaled == math.inf, of_infinity, factor)
        # Unless they are stored, a row's numbers are worked out again for each of its vectors.
        share, factor, first, last = map(steps.stored, (share, factor, up, down))
        slope = where(
            x == math.inf, share, where(x == -math.inf, -share, x * first * factor * last)
        )
        return [where(upstream == 0, 0, slope)]

    return KeepingZeros(scaled / (up * down), backward)
