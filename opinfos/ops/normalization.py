"""The norms of layers."""

import inspect
import math
from collections.abc import Callable, Iterator
from math import inf, nan
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ... import refs
from ..differences import known
from ..edges import ANY, Edge, Inputs, where
from ..oracles import Rows, Rowwise, Scale, Situation
from ..oracles.rowwise import rows_along
from ..samples import Draws, Sample, draws
from ..samples.draws import FLOATS
from ..samples.rows import hard_rows
from ..spec import BadCall, OpSpec
from .common import half_precision, refuses, spec

aten = torch.ops.aten


def _standardized(
    x: Any, weight: Any, bias: Any, eps: Any = 0, mean: Any = None, variance: Any = None
) -> Any:
    """(x - mean(x)) / sqrt(mean((x - mean(x))**2) + eps) * weight + bias"""
    centred = x - (x.mean() if mean is None else mean)
    variance = (centred * centred).mean() if variance is None else variance
    return centred / np.sqrt(variance + eps) * weight + bias


def _by_root_mean_square(x: Any, weight: Any, eps: Any = 0) -> Any:
    """x / sqrt(mean(x**2) + eps) * weight"""
    return x / np.sqrt((x * x).mean() + eps) * weight


def _affine_rows(x: Tensor, arranged: Callable[[Tensor], Tensor], weight: Any, bias: Any) -> Any:
    """The weight and the bias broadcast against `x`."""
    given = ((x, 0), (weight, 1), (bias, 0))
    return [arranged((x.new_full((), n) if y is None else y).expand(x.shape)) for y, n in given]


def _layers(x: Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Rows:
    dims = range(-len(shape), 0)
    operands = _affine_rows(x, lambda y: rows_along(y, dims).operands[0], weight, bias)
    return Rows(operands, [eps], positions=(0, 2, 3))


def _squares(x: Tensor, shape: Any, weight: Any = None, eps: float | None = None) -> Rows:
    eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if eps is None else eps
    return Rows(_layers(x, shape, weight).operands[:2], [eps], positions=(0, 2))


def _per_channel(x: Tensor, *parameters: Any) -> list[Any]:
    return [y if y is None else y.view(-1, *[1] * (x.ndim - 2)) for y in parameters]


def _in_groups(x: Tensor, groups: int) -> Tensor:
    return x.reshape(len(x) * groups, x.shape[1:].numel() // groups)


def _groups(
    x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Rows:
    operands = _affine_rows(x, lambda y: _in_groups(y, groups), *_per_channel(x, weight, bias))
    return Rows(operands, [eps], positions=(0, 2, 3))


def _by_channel(x: Tensor) -> Tensor:
    return rows_along(x, [0, *range(2, x.ndim)]).operands[0]


def _named(like: Any, *args: Any, **kwargs: Any) -> list[Any]:
    """The arguments of `batch_norm` or `instance_norm`, in the order of aten's."""
    bound = inspect.signature(like).bind(*args, **kwargs)
    bound.apply_defaults()
    x, mean, variance, weight, bias, *options = bound.arguments.values()
    return [x, weight, bias, mean, variance, *options]


def _channels(like: Any, arranged: Callable[[Tensor], Tensor]) -> Callable[..., Rows]:
    def rows(*args: Any, **kwargs: Any) -> Rows:
        x, weight, bias, mean, variance, measures, _, eps = _named(like, *args, **kwargs)
        operands = _affine_rows(x, arranged, *_per_channel(x, weight, bias))
        running = () if measures else _per_channel(x, mean, variance)
        given = [arranged(y.expand(x.shape)).double() for y in running]
        return Rows(operands, [eps, *given], positions=(0, 3, 4))

    return rows


def _blur(x: Tensor, eps: float, tiny: float) -> Tensor:
    """A normed element has the ULP of 1, since a mean is taken from it, unless eps shrinks all."""
    return (x.abs().amax(1, keepdim=True).clamp(min=tiny) / math.sqrt(abs(eps))).clamp(max=1)


def _scale(at: Situation) -> Scale:
    (x, weight, bias, eps), by = at.operands[:4], at.quantity.by
    blur = _blur(x, eps, at.tiny)
    if not by:
        return Scale(blur * weight.abs() + bias.abs())
    if by == (0, 0):
        spread = x.amax(1, keepdim=True) - x.amin(1, keepdim=True)
        return Scale(blur * weight.abs().amax(1, keepdim=True) / (spread**2 + eps) / x.shape[1])
    return Scale(blur if len(by) == 1 and by != (0,) else 0.0)


def beside_subnormals(at: Situation) -> Scale:
    """A step of a second derivative may underflow or overflow there."""
    x = at.operands[0].abs()
    is_lost = ((x > 0) & (x < at.tiny)).any(1, True) & (at.quantity.kind == "second")
    return Scale(at.exact.abs() * is_lost / at.eps, overflows=is_lost)


def is_constant(x: Tensor) -> Tensor:
    return (x == x[:, :1]).all(1)


def squares_overflow(x: Tensor, *others: Any) -> Tensor:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return (x * x).sum(-1).isinf() & x.isfinite().all(-1)


def _edges(example: Callable[..., Any], flat: float | None = nan, **cure: Any) -> list[Edge]:
    """`example` makes the arguments from a row and an eps. `flat` is 0 / 0, if eps can be 0."""
    undefined = where(
        "the row is constant and eps is 0",
        lambda x, weight=1, bias=0, eps=1, *running: is_constant(x) & (eps == 0 and not running),
        *example([2, 2, 2], 0.0),
    )
    as_torch = undefined.gives(
        lambda x, weight, bias, *_: bias, 0, "As in torch, it gives the bias."
    )
    return [
        where(
            "the row holds NaN or an infinity",
            lambda x, *_: ~x.isfinite().all(1),
            *example([1, nan, inf], 1e-5),
        ).gives(nan, ANY, "Other rows keep their values and gradients."),
        *([] if flat is None else [as_torch if flat == 0 else undefined.gives(nan, ANY)]),
        _overflowing(example).gives(note=_AS_ANY_OTHER, **cure),
        where(
            "the row is constant", lambda x, *_: is_constant(x), *example([1e6 + 0.1] * 3, 1e-5)
        ).gives(note="The result is the bias, at any size."),
    ]


def _overflowing(example: Callable[..., Any]) -> Inputs:
    row = example([1e20, -1e20, 0, 0], 1e-5)
    return where("the squares of the row overflow", squares_overflow, *row)


_AS_ANY_OTHER = "The row is normed as any other. torch gives 0 or NaN."


@known("value", "squares out of range")
def out_of_range(case: Any) -> Tensor:
    """aten squares the elements as they stand, which overflows or underflows long before the
    result does."""
    size, limits = case.operands[0].abs(), torch.finfo(torch.promote_types(case.dtype, torch.float))
    return (size * size > limits.max / 64) | ((size * size < limits.tiny * 64) & (size > 0))  # type: ignore[no-any-return]


@known("gradient", "cubes out of range")
def cubes_out_of_range(case: Any) -> Tensor:
    """aten's gradient has the cube of the deviation in it."""
    size, limits = case.operands[0].abs(), torch.finfo(torch.promote_types(case.dtype, torch.float))
    return (size**3 * limits.tiny > 1e-6) | ((size**3 < limits.tiny * 1e6) & (size > 0))  # type: ignore[no-any-return]


@known("value", "rounded mean")
def rounded_mean(case: Any) -> Tensor:
    """aten takes the deviations from a mean that it has rounded, so a row that lies far from 0 for
    its spread loses digits."""
    rows = case.rows
    is_far = rows.mean(1).abs() > (rows - rows.mean(1, keepdim=True)).abs().mean(1) * 2
    return case.points_of(is_far | ~rows.sum(1).isfinite())  # type: ignore[no-any-return]


@known("value", "statistics in a half type")
def _half_statistics(case: Any) -> bool:
    """Unless its parameters are float32, aten rounds the mean and the deviation to the half type
    before it uses them."""
    return bool(half_precision.applies(case))


KNOWN = [
    out_of_range,
    cubes_out_of_range,
    rounded_mean,
    rounded_mean.counterpart("gradient from that mean", "aten's gradient loses still more."),
    half_precision,
]


def _norm(ref: Any, oracle: Rowwise, of_rows: Any, more: Any, **stated: Any) -> OpSpec:
    def samples(draw: Draws) -> Iterator[Sample]:
        yield from more(draw)
        yield from (Sample(region, of_rows(rows)) for region, rows in hard_rows(draw))

    name = f"torch.nn.functional.{ref.__name__}"
    usual: dict[str, Any] = {
        "ulp": (4, 4, 8),
        "aten_ulp": (16, 128, 256, 1),
        "known": KNOWN,
        "aten": name,
    }
    return spec(ref, oracle, samples=samples, of_rows=of_rows, **usual | stated)


def _parameters(draw: Draws, *shape: int, dtype: Any = None) -> tuple[Tensor, Tensor]:
    return draw.ordinary(shape, (0.5, 2), dtype), draw.ordinary(shape, (-1, 1), dtype)


def _wide(draw: Draws) -> torch.dtype:
    return torch.promote_types(draw.dtype, torch.float32)


def _layer_samples(draw: Draws) -> Iterator[Sample]:
    ordinary, (weight, bias) = draw.ordinary, _parameters(draw, 4)
    yield Sample("ordinary", (ordinary((3, 4)), (4,), weight, bias))
    yield Sample("ordinary", (ordinary((3, 1, 3)), (3,)))
    yield Sample("ordinary", (ordinary((2, 3)), (2, 3), *_parameters(draw, 2, 3), 0.0))
    yield Sample("non-contiguous", (ordinary((2, 2, 4)), (4,), weight), [draws.reversed_dims])
    yield Sample("broadcast", (ordinary((2, 4)), (4,), None, bias, 0.5), [draws.expanded])
    yield Sample("empty", (ordinary((0, 4)), (4,), weight, bias))
    yield Sample("empty", (ordinary((2, 0)), (0,)))
    yield Sample("mixed dtypes", (ordinary((2, 3)), (3,), *_parameters(draw, 3, dtype=_wide(draw))))


def _rms_samples(draw: Draws) -> Iterator[Sample]:
    ordinary, (weight, _) = draw.ordinary, _parameters(draw, 4)
    yield Sample("ordinary", (ordinary((3, 4)), (4,), weight))
    yield Sample("ordinary", (ordinary((3, 1, 3)), (3,)))
    yield Sample("ordinary", (ordinary((2, 3)), (2, 3), None, 0.0))
    yield Sample("non-contiguous", (ordinary((1, 2, 2, 4)), (4,), weight), [draws.channels_last])
    yield Sample("broadcast", (ordinary((2, 4)), (4,), None, 0.5), [draws.expanded])
    yield Sample("empty", (ordinary((0, 4)), (4,), weight))
    yield Sample("mixed dtypes", (ordinary((2, 3)), (3,), ordinary((3,), dtype=_wide(draw))))


def _takes_empty_groups() -> bool:
    try:
        refs.group_norm(torch.empty(1, 1, 0), 1)
    except RuntimeError:
        return False
    return True


def _channel_samples(*between: Any, after: tuple[Any, ...] = ()) -> Callable[[Draws], Any]:
    """For an op that is called as `op(x, *between, weight, bias, *after)`."""

    def samples(draw: Draws) -> Iterator[Sample]:
        def call(shape: Any, *parameters: Any) -> tuple[Any, ...]:
            return draw.ordinary(shape), *between, *parameters, *after

        (weight, bias), wide = _parameters(draw, 2), _parameters(draw, 2, dtype=_wide(draw))
        yield Sample("ordinary", call((2, 2, 3), weight, bias))
        yield Sample("non-contiguous", call((1, 4, 2, 2), None, None), [draws.channels_last])
        yield Sample("broadcast", call((2, 2, 3), weight, None), [draws.expanded])
        has_no_empty_rows = len(between) == 1 and not _takes_empty_groups()
        yield Sample("empty", call((0, 2, 3) if has_no_empty_rows else (2, 2, 0), None, None))
        yield Sample("mixed dtypes", call((1, 2, 4), *wide))
        if between == (None, None):
            # By keyword, nothing asks for their gradients.
            running = {"running_mean": draw.tensor([1, 100]), "running_var": weight}
            options = {
                "weight": weight,
                "bias": bias,
                **({} if after else {"use_input_stats": False}),
            }
            x = draw.ordinary((2, 2, 2)) + running["running_mean"][:, None]
            yield Sample("large offsets", (x,), kwargs=running | options)

    return samples


def _through(like: Any) -> Callable[..., Tensor]:
    return lambda kernel, *args, **kwargs: kernel(*_named(like, *args, **kwargs), False)


def _layer_kernel(
    x: Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Any:
    return aten.native_layer_norm.default, (x, shape, weight, bias, eps)


def _group_kernel(
    x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Any:
    sizes = (*x.shape[:2], x.shape[2:].numel())
    return aten.native_group_norm.default, (x, weight, bias, *sizes, groups, eps)


def _centred(arrange: Callable[..., Rows]) -> Rowwise:
    return Rowwise(_standardized, arrange=arrange, scale=_scale, cancels=True)


_BY_BATCH_NORM: dict[str, Any] = {
    "aten_ulp": (16, 128, 256, 2),
    "known": [*KNOWN, _half_statistics],
}

_LAST_SIZES = [
    BadCall(([1, 2], (3,)), RuntimeError, "sizes of normalized_shape"),
    BadCall(([1, 2], (2,), [1]), RuntimeError, "weight must have the sizes"),
    BadCall(([1, 2], ()), RuntimeError, "at least one element"),
    refuses(torch.int64, [1, 2], (2,)),
]

OPS = [
    _norm(
        refs.layer_norm,
        _centred(_layers),
        lambda x: (x, tuple(x.shape[1:])),
        _layer_samples,
        edges=_edges(lambda row, eps: ([row], (len(row),), None, None, eps), harms="value"),
        kernel=_layer_kernel,
        watched=lambda x, shape, *_: rows_along(x, range(-len(shape), 0)).operands[0],
        bad_calls=_LAST_SIZES,
    ),
    _norm(
        refs.rms_norm,
        Rowwise(_by_root_mean_square, arrange=_squares, scale=beside_subnormals, cancels=True),
        lambda x: (x, tuple(x.shape[1:])),
        _rms_samples,
        ulp=(3, 8, 12),
        aten_ulp=(4, 12, 24, 1),
        dtypes=FLOATS,
        edges=[
            where("the row holds NaN", lambda x, *_: x.isnan().any(1), [1, nan], (2,)).gives(
                nan, ANY
            ),
            where(
                "the row holds an infinity", lambda x, *_: x.isinf().any(1), [1, inf], (2,)
            ).gives(
                lambda x, weight, eps: x * 0 * weight,
                ANY,
                "As in torch, the infinite elements become NaN and the others 0.",
            ),
            where(
                "the row is all 0 and eps is 0",
                lambda x, weight, eps: (x == 0).all(1) & (eps == 0),
                *([0, 0], (2,), None, 0.0),
            ).gives(nan, ANY),
            _overflowing(lambda row, eps: (row, (len(row),))).gives(note=_AS_ANY_OTHER),
        ],
        known=[out_of_range, cubes_out_of_range],
        bad_calls=_LAST_SIZES,
    ),
    _norm(
        refs.group_norm,
        _centred(_groups),
        lambda x: (x, 1),
        _channel_samples(2),
        edges=_edges(lambda row, eps: ([[row]], 1, None, None, eps), harms="value"),
        through=lambda kernel, *args: kernel(*args),
        kernel=_group_kernel,
        watched=lambda x, *rest: _in_groups(x, rest[5]),
        bad_calls=[
            BadCall(([1, 2], 1), RuntimeError, "at least 2 dimensions"),
            BadCall(([[[1, 2]] * 3], 2), RuntimeError, "divisible by num_groups"),
            BadCall(([[1, 2]], 1, [1]), RuntimeError, "weight must have an element per channel"),
            refuses(torch.int64, [[1, 2]], 1),
        ],
    ),
    _norm(
        refs.batch_norm,
        _centred(_channels(F.batch_norm, _by_channel)),
        lambda x: (x.unsqueeze(0), None, None, None, None, True),
        _channel_samples(None, None, after=(True,)),
        edges=_edges(lambda row, eps: ([[row]], *[None] * 4, True), flat=None, harms="value"),
        **_BY_BATCH_NORM,
        through=_through(F.batch_norm),
        kernel=lambda *args, **kwargs: (aten.native_batch_norm.default, args[:8]),
        watched=lambda x, *rest: _by_channel(x) if rest[4] else x.new_empty(0, 0),
        bad_calls=[
            BadCall(([[1, 2]], None, None), RuntimeError, "needs both running statistics"),
            BadCall(([[1, 2]], *[None] * 4, True), ValueError, "more than 1 value"),
            BadCall(([[[1, 2]]], None, None, [1, 2], None, True), RuntimeError, "per channel"),
            refuses(torch.int64, [[[1, 2]]], *[None] * 4, True),
        ],
    ),
    _norm(
        refs.instance_norm,
        _centred(_channels(F.instance_norm, lambda x: _in_groups(x, x.shape[1]))),
        lambda x: (x.unsqueeze(0),),
        _channel_samples(None, None),
        edges=_edges(lambda row, eps: ([[row]], *[None] * 4, True, 0.1, eps), flat=0),
        **_BY_BATCH_NORM,
        through=_through(F.instance_norm),
        bad_calls=[
            BadCall(
                ([[[1, 2]]], *[None] * 4, False), RuntimeError, "needs both running statistics"
            ),
            BadCall(([[[1]]],), ValueError, "more than 1 value"),
            refuses(torch.int64, [[[1, 2]]]),
        ],
    ),
]
