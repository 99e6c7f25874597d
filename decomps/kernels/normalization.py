"""The norms: aten's kernels in eager code, and one pass for the moments in compiled code."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...refs import prims
from ...refs.compat.tensors import write_unseen
from ...refs.compat.tracing import beyond_reverse_mode, is_transformed
from ...refs.core import Call
from ...refs.core.promotion import HALVES
from ...refs.ops.moments import (
    Moments,
    Norm,
    affine,
    first_of,
    mean_of,
    measure,
    scale_for,
    standardize,
)
from ...refs.ops.normalization import batch_dims, channel_shape, grouped, laid_out, last_dims
from ...refs.prims import cast, constant, where
from ...refs.zeros.screening import exempt
from .fused import Ways, fused, seen_between, through_float32
from .interface import FastPath, Gradients, Result, fast_path
from .reading import FEW
from .tuning import Tuning

OFFSET = 8
"""The most deviations from 0 to a mean. aten's gradient loses the square of this, in ULP."""
REACH = 2.0**30
"""Between this deviation and its reciprocal, the cube in aten's gradient stays in range."""

_LONG = {torch.float32: 2**14, **dict.fromkeys(HALVES, 2**18)}
"""The most terms of a sum in sequence that pass with no look."""
_DRIFT = 2.0**-14
"""The most by which a longer one may then miss, in deviations."""

Statistics = Sequence[Tensor]
"""A result, and each row's mean and inverse deviation."""


def is_sound(mean: Tensor, inverse: Tensor) -> bool:
    if mean.numel() <= FEW and not is_transformed():
        rows = zip(mean.flatten().tolist(), inverse.flatten().tolist(), strict=True)
        return all(1 / REACH < r < REACH and -OFFSET < m * r < OFFSET for m, r in rows)
    return seen_between(inverse, 1 / REACH, REACH) and seen_between(mean * inverse, -OFFSET, OFFSET)


def is_kept(found: Statistics) -> bool:
    """Sound statistics also show that the input is finite, so strong zeros need not read it."""
    if is_fit := is_sound(found[1], found[2]):
        exempt(found[0].grad_fn)
    return is_fit


def recentred(
    kernel: Callable[[Tensor], Statistics], found: Statistics, x: Tensor, rows: Tensor, dims: Any
) -> tuple[Statistics, Tensor] | None:
    """What `kernel` gives once the rows that spoilt `found` are shifted, with that shift.

    `rows` is a view of `x`. None if that does not help. A row that is not finite is NaN either way.
    """
    first, shape = first_of(rows.detach(), dims), found[1].shape
    is_lost = prims.sum(rows.detach() * 0, dims).isnan()

    def statistics(of: Statistics) -> list[Tensor]:
        return [where(is_lost, 1, y.detach().reshape(first.shape)) for y in of[1:]]

    mean, inverse = statistics(found)
    if is_sound(mean, inverse):
        return found, torch.zeros_like(found[1])
    # By one of its elements, a constant row comes to exactly 0.
    shift = where((first - mean).abs() * inverse > 2, mean.to(x.dtype), first)
    shift = where((mean * inverse).abs() < OFFSET, 0, shift)
    found = kernel((rows - shift).reshape(x.shape))
    if not is_sound(*statistics(found)):
        return None
    return (found[0], found[1] + shift.reshape(shape), found[2]), shift.reshape(shape)


def _overwrite(running: Sequence[Any], new: Sequence[Any]) -> None:
    for old, value in zip(running, new, strict=True):
        if old is not None:
            write_unseen(old, value)


def with_float32_statistics(
    run: Callable[..., Statistics], x: Tensor, shape: Sequence[int], *parameters: Tensor | None
) -> Statistics:
    """`run(x, weight, bias, *running)`. Without float32 ones, aten rounds a half type's mean."""
    if x.dtype not in HALVES or any(y is not None and y.dtype != x.dtype for y in parameters):
        return run(x, *parameters)
    weight, *others = (None if y is None else y.float() for y in parameters)
    weight = x.new_ones(shape, dtype=torch.float32) if weight is None else weight
    # The rules of `vmap` and of forward mode take no mix of dtypes.
    found = run(x.float() if beyond_reverse_mode() else x, weight, *others)
    _overwrite(parameters[2:], others[1:])
    return tuple(y.to(x.dtype) for y in found)


def _looked_at(by: Ways, x: Tensor, args: Sequence[Any], rows: Callable[[], Any]) -> Any:
    if is_kept(found := by.aten(x, *args)):
        return found
    again = recentred(lambda x: by.aten(x, *args), found, x, *rows())
    return again[0] if again else by.definition(x, *args)


@fused("native_layer_norm.default")
def _layer_norm(by: Ways, x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> Any:
    def run(x: Tensor, *parameters: Tensor | None) -> Any:
        return _looked_at(by, x, (shape, *parameters, eps), lambda: (x, last_dims(x, shape)))

    return with_float32_statistics(run, x, shape, weight, bias)


@fused("native_group_norm.default")
def _group_norm(by: Ways, x: Tensor, weight: Any, bias: Any, *options: Any) -> Any:
    if not x.is_contiguous() and beyond_reverse_mode():
        return by.definition(x, weight, bias, *options)  # aten's forward mode raises.

    def run(x: Tensor, *parameters: Tensor | None) -> Any:
        dims = range(2, x.ndim + 1)
        return _looked_at(by, x, (*parameters, *options), lambda: (grouped(x, options[3]), dims))

    return with_float32_statistics(run, x, options[1:2], weight, bias)


@fused("native_batch_norm.default")
def _batch_norm(by: Ways, x: Tensor, *args: Any) -> Any:
    *parameters, training, momentum, eps = args
    if not training:
        return _by_running_statistics(by, x, *args)

    def run(x: Tensor, weight: Any, bias: Any, *running: Any) -> Any:
        before = [None if y is None else y.clone() for y in running]

        def again(x: Tensor) -> Any:
            _overwrite(running, before)
            return by.aten(x, weight, bias, *running, *args[4:])

        def kernel(x: Tensor, found: Statistics | None = None) -> Any:
            found = found or again(x)
            if not _has_drifted(x, found, eps):
                return found
            value, *statistics = again(x.transpose(0, 1).contiguous().view(1, x.shape[1], -1))
            return laid_out(value.view(x.transpose(0, 1).shape).transpose(0, 1), x), *statistics

        if is_kept(found := kernel(x, by.aten(x, weight, bias, *running, *args[4:]))):
            return found
        if shifted := recentred(kernel, found, x, x, batch_dims(x)):
            if running[0] is not None:
                _overwrite(running[:1], [running[0] + shifted[1] * momentum])
            return shifted[0]
        found = by.definition(x, weight, bias, *before, *args[4:])
        _overwrite(running, before)
        return found

    return with_float32_statistics(run, x, x.shape[1:2], *parameters)


def _has_drifted(x: Tensor, found: Statistics, eps: float) -> bool:
    """If the channels lie side by side, aten adds up each in sequence, and roundings pile up."""
    length = x.numel() // x.shape[1]
    if length <= _LONG.get(x.dtype, math.inf) or x.stride(1) != 1:
        return False
    wide, (_, mean, inverse), dims = x.detach().float(), found, batch_dims(x)
    exact = wide.mean(dims)
    power = ((wide * wide).mean(dims) - exact * exact + eps) * inverse * inverse
    errors = torch.stack([(mean - exact) * inverse, (power - 1) / 2])
    return not seen_between(errors, -_DRIFT, _DRIFT)


def _by_running_statistics(
    by: Ways, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any
) -> Any:
    """aten scales the input and the mean apart, and then takes their difference."""
    if mean is not None and variance is not None:
        room = torch.addcmul(variance, mean, mean, value=-1 / OFFSET**2)
        if not seen_between(room, -options[-1], math.inf):
            shift = where((room < -options[-1]) & mean.to(x.dtype).isfinite(), mean, 0).to(x.dtype)
            x, mean = x - shift.view(channel_shape(x)), mean - shift
    return by.aten(x, weight, bias, mean, variance, *options)


@fused("rms_norm.default")
def _rms_norm(by: Ways, x: Tensor, shape: list[int], weight: Any = None, eps: Any = None) -> Any:
    has_eps = eps is None or eps * REACH**2 > 1
    is_atens = x.is_complex() or (has_eps and seen_between(x, -REACH, REACH))
    return (by.aten if is_atens else by.definition)(x, shape, weight, eps)


@fused("renorm.default")
def _renorm(by: Ways, x: Tensor, p: Any, dim: int, maxnorm: Any) -> Any:
    if isinstance(p + maxnorm, complex):
        return by.aten(x, p, dim, maxnorm)
    reach = REACH ** (2 / p if 2 < p < math.inf else 1)
    # aten adds up a slice in sequence.
    is_short = x.ndim < 2 or x.numel() <= x.size(dim) * _LONG.get(x.dtype, math.inf)
    is_fit = is_short and maxnorm * reach > 1
    if not (is_fit and seen_between(x.abs() if x.is_complex() else x, -reach, reach)):
        return by.definition(x, p, dim, maxnorm)
    if x.dtype == torch.float16:
        return through_float32(lambda x: by.aten(x, p, dim, maxnorm), x)
    result = by.aten(x, p, dim, maxnorm)
    exempt(result.grad_fn)
    return result


# Compiled code.


def through_rows(upstream: Tensor, normed: Tensor, dims: Sequence[int], centred: bool) -> Tensor:
    """The gradient of rows, times their deviation, from that of the `normed` rows."""
    along = normed * mean_of(upstream * normed, dims)
    return upstream - (along + mean_of(upstream, dims) if centred else along)


def moments_for(tuning: Tuning, x: Tensor, dims: Sequence[int], norm: Norm) -> Moments:
    if not (tuning.is_inductor and tuning.on_cpu and x.dtype == torch.float32):
        return measure(x, dims, norm.eps, norm.centred)[0]
    # In float64 no square leaves the range, and what cancels about one element is not missed.
    wide = cast(x, torch.float64)
    first = first_of(wide, dims) if norm.centred else constant(0, wide)
    moved = wide - first if norm.centred else wide
    move = mean_of(moved, dims) if norm.centred else first
    variance = mean_of(moved * moved, dims) - move * move
    pivot = cast(first + move, x.dtype)
    scale = scale_for(cast(prims.sqrt(variance), x.dtype), norm.eps)
    rest, power = (first - pivot + move) * scale, variance * scale * scale
    return Moments(pivot, scale, cast(rest, x.dtype), cast(power, x.dtype))


def stored(tuning: Tuning, moments: Moments) -> Moments:
    """Otherwise a row's numbers are worked out again for each of its vectors."""
    pivot, scale, rest = (tuning.stored(x) if x.ndim else x for x in moments[:3])
    return Moments(pivot, scale, rest, moments.power)


@fast_path(standardize)
class Standardize(FastPath):
    def traced(
        self,
        tuning: Tuning,
        call: Call,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        dims: list[int],
        norm: Norm,
        measured: list[Moments],
    ) -> Result:
        measured.append(moments := moments_for(tuning, x, dims, norm))
        inverse = tuning.stored(prims.reciprocal(moments.root(norm.eps, norm.spares_constants)))
        kept = stored(tuning, moments)

        def normed(x: Tensor) -> Tensor:
            return (kept.deviations(x) if norm.centred else x * kept.scale) * inverse

        def backward(upstream: Tensor, x: Tensor, *parameters: Tensor) -> Gradients:
            rows, weighted = normed(x), upstream if weight is None else upstream * parameters[0]
            of_input = through_rows(weighted, rows, dims, norm.centred) * inverse * kept.scale
            of_weight = [] if weight is None else [upstream * rows]
            return [of_input, *of_weight, *([] if bias is None else [upstream])]

        return Result(affine(normed(x), weight, bias), backward, dims=dims)
