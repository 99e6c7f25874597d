"""var and std: aten's kernel where a row is well conditioned, and a closed form elsewhere."""

import functools
from typing import Any

from torch import Tensor

from ...refs import prims
from ...refs.compat.tracing import holds, known
from ...refs.core import Call
from ...refs.core.promotion import widened
from ...refs.ops.moments import Moments, Norm, length_of, measure
from ...refs.ops.variance import spread, spread_of
from ...refs.prims import cast, where
from ...refs.semantics import Semantics
from ...refs.zeros.screening import exempt
from .fused import Ways, fused, through_float32
from .interface import FastPath, Gradients, Result, fast_path
from .normalization import is_sound, moments_for, stored
from .tuning import Tuning


def _with_a_look(is_root: bool, by: Ways, x: Tensor, dim: Any = None, **options: Any) -> Any:
    def run(x: Tensor) -> Any:
        found = by.aten(x, dim, **options)
        value, *given = found if isinstance(found, tuple) else (found,)
        mean = given[0] if given else x.detach().mean(dim, options.get("keepdim", False))
        inverse = value.detach().reciprocal() if is_root else value.detach().rsqrt()
        if not is_sound(mean.abs() if mean.is_complex() else mean, inverse):
            return by.definition(x, dim, **options)
        exempt(value.grad_fn)
        return found

    return through_float32(run, x)


fused("var.correction", "var_mean.correction")(functools.partial(_with_a_look, False))
fused("std.correction", "std_mean.correction")(functools.partial(_with_a_look, True))


def _gradient(
    upstream: Tensor, x: Tensor, moments: Moments, sizes: tuple[int, float], is_root: bool
) -> Tensor:
    (length, freedom), power = sizes, moments.power
    if not is_root:
        return moments.deviations(x) * (upstream * 2 / freedom) / moments.scale
    factor = upstream / prims.sqrt(power * length * freedom)
    return moments.deviations(x) * where(power == 0, 0, factor)


@fast_path(spread)
class Spread(FastPath):
    def eager(
        self,
        semantics: Semantics,
        x: Tensor,
        dims: list[int],
        correction: float,
        is_root: bool,
        keepdim: bool,
    ) -> Result | None:
        length, wide = length_of(x, dims), widened(x.dtype)
        if length <= correction or not x.ndim:
            return None

        def backward(upstream: Tensor, x: Tensor, *kept: Tensor) -> Gradients:
            upstream, sizes = (
                cast(upstream, wide).reshape(kept[0].shape),
                (length, length - correction),
            )
            return [
                cast(_gradient(upstream, cast(x, wide), Moments(*kept), sizes, is_root), x.dtype)
            ]

        moments, _ = measure(cast(x, wide), dims)
        value = cast(spread_of(moments, length, correction, is_root), x.dtype).contiguous()
        return Result(value if keepdim else value.squeeze_(dims), backward, (*moments,), dims)

    def traced(
        self,
        tuning: Tuning,
        call: Call,
        x: Tensor,
        dims: list[int],
        correction: float,
        is_root: bool,
    ) -> Result | None:
        length = length_of(x, dims)
        if holds(length <= correction) or known(x.numel() == 0) or not x.ndim:
            return None
        moments, sizes = moments_for(tuning, x, dims, Norm(0)), (length, length - correction)

        def backward(upstream: Tensor, x: Tensor) -> Gradients:
            return [_gradient(upstream, x, stored(tuning, moments), sizes, is_root)]

        return Result(spread_of(moments, length, correction, is_root), backward, dims=dims)
