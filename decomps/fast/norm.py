"""The Euclidean vector_norm. Other orders run the definition, with the fast path of pow."""

import math

import torch
from torch import Tensor

from ...refs import prims
from ...refs.core import Call, fast_path
from ...refs.ops.norm import vector_norm
from ...refs.prims import any_of, cast, isinf, where
from .roots import scales_for
from .route import Traced, compiled
from .rows import has_rows
from .steps import Steps


def _is_euclidean(call: Call) -> bool:
    return call.arguments["ord"] == 2 and has_rows(call)


@compiled(vector_norm, accepts=_is_euclidean)
def _in_two_passes(steps: Steps, call: Call, x: Tensor, ord: float, dims: list[int]) -> Traced:
    up, down = scales_for(steps.amax(prims.abs(x), dims))
    y = x * (up * down)
    return _traced(steps, x, dims, prims.sqrt(steps.sum(y * y, dims)), up, down)


def _fits_in_float64(call: Call) -> bool:
    return _is_euclidean(call) and call.dtype != torch.float64 and call.device().type == "cpu"


@fast_path(vector_norm, kind="inductor", accepts=_fits_in_float64)
def _in_one_pass(steps: Steps, call: Call, x: Tensor, ord: float, dims: list[int]) -> Traced:
    wide = cast(x, torch.float64)
    length = prims.sqrt(prims.sum(wide * wide, dims))
    up, down = scales_for(cast(length, x.dtype))
    return _traced(steps, x, dims, cast(length * (up * down), x.dtype), up, down)


def _traced(
    steps: Steps, x: Tensor, dims: list[int], scaled: Tensor, up: Tensor, down: Tensor
) -> Traced:
    """`scaled` is the norm times `up` and `down`, and is infinite only if an element is."""

    def backward(upstream: Tensor, x: Tensor) -> list[Tensor]:
        infinite = where(isinf(x), 1, prims.constant(0, x))
        share = upstream / steps.sum(infinite, dims, exact=True)
        limit = where(x == math.inf, share, where(x == -math.inf, -share, 0))
        flat = any_of(scaled == 0, scaled == math.inf, upstream == 0)
        return [where(flat, limit, x * up * (upstream / scaled) * down)]

    return Traced(scaled / (up * down), backward)
