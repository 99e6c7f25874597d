"""The norms of layers. Each arranges its rows for `standardize`."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .. import prims
from ..compat import probe
from ..compat.tracing import holds, known, require, suggested_format
from ..core import Call, composed, quirk, variant
from ..core.arguments import as_real_number
from ..core.outputs import contiguous
from ..core.promotion import COMPLEX, FLOATS, HALVES, autocast, scalar_like, widened
from ..prims import cast, frozen
from .guarding import is_complex
from .moments import Moments, Norm, affine, length_of, mean_of, standardize

Maybe = Tensor | None

_LEFT = (
    "On CPU, it runs aten's kernel, and again on shifted rows if a mean lies more than 8 "
    "deviations from 0. Deviations beyond 1e9 or below 1e-9 go to the definition. Off CPU, and for "
    "a DTensor, it leaves the op to aten."
)
_norm = partial(
    composed,
    group="norms",
    unpromoted=("weight", "bias", "running_mean", "running_var"),
    left_to_aten=_LEFT,
)


class Normed(NamedTuple):
    """A result, and the statistics that aten's kernels give with it."""

    value: Tensor
    moments: Moments
    norm: Norm

    @property
    def mean(self) -> Tensor:
        return frozen(self.moments.mean)

    @property
    def inverse_deviation(self) -> Tensor:
        root = self.moments.root(self.norm.eps, self.norm.spares_constants)
        return frozen(self.moments.scale / root)


def viewed(shape: Sequence[int], *parameters: Maybe) -> list[Maybe]:
    return [None if y is None else contiguous(y).view(shape) for y in parameters]


def _normed(x: Tensor, parameters: Sequence[Maybe], dims: list[int], norm: Norm) -> Normed:
    measured: list[Moments] = []
    value = standardize.kernel(x, *parameters, dims, norm, measured)
    return Normed(value, measured[0], norm)


def laid_out(result: Tensor, like: Tensor) -> Tensor:
    """A copy that is channels-last if `like` is."""
    return result.clone(memory_format=suggested_format(like))


# Over the last dimensions.


def last_dims(x: Tensor, shape: Sequence[int]) -> list[int]:
    return list(range(x.ndim - len(shape), x.ndim))


def by_layer(x: Tensor, shape: Sequence[int], weight: Maybe, bias: Maybe, norm: Norm) -> Normed:
    full = [*[1] * (x.ndim - len(shape)), *shape]
    return _normed(x, viewed(full, weight, bias), last_dims(x, shape), norm)


@_norm(autocasts=True)
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`(input - mean) / sqrt(variance + eps) * weight + bias`, over the last dimensions.

    It is accurate at any offset and size of the input. In every norm, a weight that is infinite
    or near the dtype's largest number may overflow in the gradient, which is then NaN.
    """
    return contiguous(by_layer(input, normalized_shape, weight, bias, Norm(eps)).value)


@_norm(
    aten="rms_norm",
    dtypes=FLOATS + COMPLEX,
    left_to_aten="On CPU, it keeps aten's op unless an element is beyond 1e9, or eps is below "
    "1e-18. Off CPU, and for a DTensor, it leaves the op to aten.",
)
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """`input / sqrt(mean(input ** 2) + eps) * weight`, over the last dimensions, at any size.

    `eps` defaults to that of the dtype that arithmetic runs in.
    """
    return laid_out(by_layer(input, normalized_shape, weight, None, rms(input, eps)).value, input)


def rms(x: Tensor, eps: float | None) -> Norm:
    return Norm(torch.finfo(widened(x.dtype)).eps if eps is None else eps, centred=False)


def complex_inverse_rms(z: Tensor, shape: Sequence[int], eps: float | None) -> Tensor:
    """As in torch, of the squares and not of the squared moduli."""
    power = mean_of(z * z, last_dims(z, shape)) + scalar_like(rms(z, eps).eps, z)
    return prims.reciprocal(prims.sqrt(power))


@variant(rms_norm, when=is_complex)
def _complex(z: Tensor, shape: Sequence[int], weight: Maybe, eps: float | None) -> Tensor:
    return laid_out(cast(affine(z * complex_inverse_rms(z, shape, eps), weight, None), z.dtype), z)


# Over groups of channels.


def grouped(x: Tensor, groups: int) -> Tensor:
    return x.view(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])


def ungrouped(rows: Tensor, like: Tensor) -> Tensor:
    rows = rows if known(rows.stride(1) == rows.stride(2) * rows.shape[2]) else contiguous(rows)
    whole = rows.view(like.shape)
    # Only the CPU's kernel keeps channels last.
    return laid_out(whole, like) if like.device.type == "cpu" else contiguous(whole).clone()


def group_shape(x: Tensor, groups: int) -> list[int]:
    return [1, groups, x.shape[1] // groups, *[1] * (x.ndim - 2)]


def by_group(x: Tensor, groups: int, weight: Maybe, bias: Maybe, eps: float) -> Normed:
    parameters = viewed(group_shape(x, groups), weight, bias)
    normed = _normed(grouped(x, groups), parameters, list(range(2, x.ndim + 1)), Norm(eps))
    return normed._replace(value=ungrouped(normed.value, x))


@_norm(autocasts=True)
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`layer_norm` of each group of channels in each sample, with a weight and bias per channel."""
    _require_several(input.numel() // num_groups, "group_norm", input)
    return by_group(input, num_groups, weight, bias, eps).value


# Over each channel, with running statistics.


class Running(NamedTuple):
    mean: Maybe
    variance: Maybe
    momentum: float


def channel_shape(x: Tensor) -> list[int]:
    return [1, x.shape[1], *[1] * (x.ndim - 2)]


def batch_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _updated(running: Running, normed: Normed, length: int) -> list[Tensor]:
    """The running statistics after this call. Those of several instances are averaged."""
    unbiased = normed.moments.variance * (length / scalar_like(length - 1, normed.moments.power))
    found = []
    for old, new in ((running.mean, normed.mean), (running.variance, frozen(unbiased))):
        if old is not None:
            new, share = mean_of(new, [0]).view(old.shape), running.momentum
            found.append(cast(new * share + cast(old, new.dtype) * (1 - share), old.dtype))
    return found


def by_channel(
    x: Tensor, weight: Maybe, bias: Maybe, running: Running, eps: float, dims: list[int] | None
) -> tuple[Normed, list[Tensor]]:
    """With the new running statistics. With no `dims` to measure over, it norms by the old ones."""
    shape, norm = channel_shape(x), Norm(eps, spares_constants=True)
    if dims is not None:
        normed = _normed(x, viewed(shape, weight, bias), dims, norm)
        return normed, [] if known(x.numel() == 0) else _updated(
            running, normed, length_of(x, dims)
        )
    given = viewed(shape, weight, bias, running.mean, running.variance)
    weight, bias, mean, variance = (y if y is None else cast(y, widened(x.dtype)) for y in given)
    assert mean is not None
    assert variance is not None
    moments = Moments(mean, prims.constant(1, mean), prims.constant(0, mean), variance)
    factor = affine(prims.reciprocal(moments.root(eps)), weight, None)
    value = affine(cast(x, mean.dtype) - mean, factor, bias)
    return Normed(cast(value, x.dtype), moments, Norm(eps)), []


def update(running: Running, statistics: Sequence[Tensor]) -> None:
    for old, new in zip([y for y in running[:2] if y is not None], statistics, strict=False):
        old.copy_(new)


def by_instance(
    x: Tensor, weight: Maybe, bias: Maybe, running: Running, eps: float, measures: bool
) -> Tensor:
    rows = x.view(*x.shape, 1)  # So that there is a dimension to measure over.
    dims = list(range(2, rows.ndim)) if measures else None
    normed, statistics = by_channel(rows, weight, bias, running, eps, dims)
    update(running, statistics)
    return contiguous(normed.value).view(x.shape).clone()


@_norm(
    left_to_aten=f"{_LEFT} In a matrix or a channels-last batch, aten's roundings grow with the "
    "length of a channel, beyond the bounds below. They stay up to 16,384 float32 values, where "
    "they can reach 4e-4, and in a longer channel up to 6e-5."
)
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`layer_norm` of each channel over the whole batch, or if not `training`, by the running
    statistics.

    In training, each of those moves by `momentum` towards the mean or the unbiased variance.
    """
    if training:
        _require_several(length_of(input, batch_dims(input)), "batch_norm", input)
    if eps < 0 or (training and eps == 0):
        raise ValueError(f"batch_norm(): eps must be positive, or 0 if not training, but is {eps}")
    running, dims = Running(running_mean, running_var, momentum), batch_dims(input)
    normed, statistics = by_channel(input, weight, bias, running, eps, dims if training else None)
    update(running, statistics)
    return laid_out(normed.value, input)


def _is_nothing(call: Call) -> bool:
    x = call.arguments["input"]
    return x.ndim == 1 and known(x.numel() == 0)


@variant(batch_norm, when=_is_nothing)
def _of_no_channels(input: Tensor, *others: object) -> Tensor:
    return input.clone()


@_norm(built_on="batch_norm")
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`batch_norm` of each sample by itself. The running statistics follow the samples' average."""
    if use_input_stats:
        _require_several(length_of(input, range(2, input.ndim)), "instance_norm", input)
    running = Running(running_mean, running_var, momentum)
    return by_instance(input, weight, bias, running, eps, use_input_stats)


# The calls that torch refuses.


def _require_several(length: int, name: str, x: Tensor) -> None:
    if holds(length == 1):
        raise ValueError(f"{name}(): expected more than 1 value to norm over, in {list(x.shape)}")


@quirk(group_norm, batch_norm, instance_norm)
def _parameters_are_per_channel(call: Call) -> None:
    name, given, x = call.name, call.arguments, call.arguments["input"]
    if name == "batch_norm" and _is_nothing(call):
        return
    require(x.ndim > 1, f"{name}(): the input needs at least 2 dimensions")
    groups = given.get("num_groups", 1)
    require(groups > 0, f"{name}(): num_groups must be positive")
    require(x.shape[1] % groups == 0, f"{name}(): the channels must be divisible by num_groups")
    for key in ("running_mean", "running_var", "weight", "bias"):
        if (y := given.get(key)) is not None:
            require(y.numel() == x.shape[1], f"{name}(): {key} must have an element per channel")


@quirk(group_norm)
def _groups_are_not_empty(call: Call) -> None:
    if any(holds(size == 0) for size in call.arguments["input"].shape[1:]):
        is_taken = probe.group_norm_takes_empty_groups()
        require(is_taken, "group_norm(): a group must have at least one element")


@quirk(batch_norm, instance_norm)
def _statistics_come_together(call: Call) -> None:
    name, given = call.name, call.arguments
    running = [y for y in (given["running_mean"], given["running_var"]) if y is not None]
    measures = given["training" if "training" in given else "use_input_stats"]
    require(measures or len(running) == 2, f"{name}(): evaluation needs both running statistics")
    if len(running) == 1:
        raise ValueError(f"{name}(): running_mean and running_var must both be None, or neither")
    is_tracked = torch.is_grad_enabled() and any(y.requires_grad for y in running)
    require(not is_tracked, f"{name}(): the running statistics cannot have requires_grad=True")
    given["momentum"] = as_real_number(name, given["momentum"])


@quirk(layer_norm, group_norm, batch_norm, instance_norm)
def _parameters_share_a_dtype(call: Call) -> None:
    given = call.arguments
    given["eps"] = as_real_number(call.name, given["eps"])
    dtypes = [x.dtype for name, x in given.items() if name != "input" and isinstance(x, Tensor)]
    allowed = (call.dtype, torch.float32) if call.dtype in HALVES else (call.dtype,)
    # Other devices' kernels differ, and some take any mix.
    if call.device().type == "cpu" and any(x != dtypes[0] or x not in allowed for x in dtypes):
        raise RuntimeError(
            f"{call.name}(): mixed dtypes: the parameters must all have the input's dtype, "
            f"or float32 beside a half type, but the input has {call.dtype} and they have {dtypes}"
        )


@quirk(rms_norm)
def _follows_autocast(call: Call) -> None:
    if probe.autocast_widens_rms_norm():
        call.arguments.update({name: autocast(call.arguments[name]) for name in call.operands})
        call.promote()


@quirk(layer_norm, rms_norm)
def _shapes_are_the_last_sizes(call: Call) -> None:
    name, given = call.name, call.arguments
    shape, x = given["normalized_shape"], given["input"]
    if not isinstance(shape, (list, tuple)):
        raise TypeError(f"{name}(): normalized_shape must be a tuple of ints, not {shape!r}")
    require(len(shape) > 0, f"{name}(): normalized_shape must have at least one element")
    if name == "rms_norm" and x.ndim < len(shape):
        raise ValueError(f"{name}(): the input must have at least {len(shape)} dimensions")
    sizes = {key: y.shape for key in ("weight", "bias") if (y := given.get(key)) is not None}
    for key, own in {**sizes, "the end of the input": x.shape[-len(shape) :]}.items():
        message = f"{name}(): {key} must have the sizes of normalized_shape"
        require(len(own) == len(shape), message)
        for size, wanted in zip(own, shape, strict=True):
            require(size == wanted, message)
