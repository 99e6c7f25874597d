"""Small float32 calls on CPU, whose time is that of their Python.

Far from every edge, aten's kernels and aten's autograd are within our bounds at every order: as
they are, or else in float64. A look at the operands costs less than a closed form would.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...refs.core import Op, fast_path
from ...refs.idioms import zeros
from ...refs.ops import angles, clamp, entropy, logistic, logsum, losses, roots, selection, softmax
from ...refs.ops.cross_entropy import cross_entropy
from ...refs.ops.norm import vector_norm
from ...refs.ops.power import pow
from ..compat.aten_kernels import are_plain
from ..compat.autograd import saves_through_hooks
from .steps_eager import ZERO_KEEPS_ITS_SIGN, rounded, surely_between

SMALL = 4096
_FEW = 64
"""Up to this size, Python's own list is the quicker way to look at the values."""

# Each attaches a test of the aten op's arguments.
as_it_is = functools.partial(fast_path, kind="small")
in_float64 = functools.partial(fast_path, kind="small, in float64")


def is_small(args: Sequence[Any], widens: bool) -> bool:
    tensors = [x for x in args if isinstance(x, Tensor)]
    if not are_plain(*tensors):
        return False
    for x in tensors:
        is_fit = x.dtype is torch.float32 or (x.dtype is torch.int64 and x is not args[0])
        # A copy in float64 would lose the gaps and repeats that decide the result's strides.
        if not (is_fit and 0 < x.numel() <= SMALL and x.is_cpu and x.is_contiguous()):
            return False
    # A hook that compresses saved tensors would not expect float64.
    return not (widens and saves_through_hooks())


def test_of(op: Op[...]) -> tuple[Callable[..., bool] | None, bool]:
    """The op's test, and whether a call that passes it needs float64."""
    path = op.fast_paths.get("small") or op.fast_paths.get("small, in float64")
    return None if path is None else path.function, "small" not in op.fast_paths


def by_aten(args: Sequence[Any], widens: bool, kernel: Callable[..., Tensor]) -> Tensor:
    if widens:
        args = [
            x.double() if isinstance(x, Tensor) and x.dtype.is_floating_point else x for x in args
        ]
    result = kernel(*args)
    zeros.exempt(result.grad_fn)
    return result.float() if widens else result


def _within(x: Any, low: float, high: float) -> bool:
    if not isinstance(x, Tensor):
        return bool(rounded(x, torch.float32) == x and low < x < high)
    if x.numel() > _FEW:
        return x.dtype.is_floating_point and surely_between(x.detach(), low, high)
    values = _values(x)
    return bool(values) and low < min(values) and max(values) < high


def _values(x: Tensor) -> list[float]:
    """Those of a float tensor, if they are all finite. Otherwise none."""
    # Python joins a few rows sooner than torch makes a flat view.
    values: list[Any] = [x.tolist()] if x.dtype.is_floating_point else []
    for _ in range(x.ndim):
        values = [*itertools.chain(*values)]
    return values if math.isfinite(sum(values)) else []


def _avoids(x: Tensor, *numbers: Any) -> bool:
    """Whether all of `x` is finite, and none of it one of these."""
    if x.numel() > _FEW:
        return _within(x, -math.inf, math.inf) and not any(n in x for n in numbers)
    values = _values(x)
    return bool(values) and set(values).isdisjoint(numbers)


@as_it_is(clamp.clamp, clamp.clamp_min, clamp.clamp_max)
def _has_no_tie(x: Tensor, *bounds: Any) -> bool:
    bounds = tuple(bound for bound in bounds if bound is not None)
    if len(bounds) == 1 and isinstance(bounds[0], Tensor):
        values = _values(bounds[0]) if max(x.numel(), bounds[0].numel()) <= _FEW else []
        return bool(values) and _avoids(x, *values)
    given = [rounded(bound, x.dtype) for bound in bounds]
    return None not in given and given == sorted(given) and _avoids(x, *given)  # type: ignore[type-var]


@as_it_is(clamp.hardtanh)
def _has_no_nan(x: Tensor, low: Any = -1, high: Any = 1) -> bool:
    is_usual = _within(low, -math.inf, high) and _within(high, -math.inf, math.inf)
    return is_usual and ZERO_KEEPS_ITS_SIGN and _within(x, -math.inf, math.inf)


@as_it_is(selection.nan_to_num)
def _is_finite(x: Tensor, *replacements: Any) -> bool:
    return _within(x, -math.inf, math.inf)


@as_it_is(selection.maximum, selection.minimum)
def _has_no_two_zeros(a: Tensor, b: Tensor) -> bool:
    return _avoids(a, 0) and _avoids(b)


@as_it_is(pow)
def _has_a_positive_base(x: Any, y: Any) -> bool:
    # At an exponent of 0, aten has no mixed derivative.
    least = 1e-3 if isinstance(x, Tensor) and isinstance(y, Tensor) else -8
    return _within(y, least, 8) and _within(x, 1e-3, 1e3)


@as_it_is(roots.sqrt, entropy.entr)
def _is_positive(x: Tensor) -> bool:
    return _within(x, 1e-12, 1e12)


@as_it_is(entropy.xlogy, entropy.xlog1py)
def _has_a_logarithm(x: Any, y: Any) -> bool:
    return _within(y, 1e-6, 1e6) and _within(x, -1e6, 1e6)


@in_float64(logistic.sigmoid, logistic.logsigmoid)
def _has_no_far_tail(x: Tensor) -> bool:
    return _within(x, -16, 16)


@in_float64(logistic.softplus)
def _is_the_usual_bend(x: Tensor, beta: Any = 1, threshold: Any = 20) -> bool:
    return beta == 1 and threshold == 20 and _within(x, -16, 16)


@in_float64(softmax.softmax, softmax.log_softmax)
def _has_moderate_rows(x: Tensor, dim: int, dtype: Any = None) -> bool:
    return dtype is None and _within(x, -8, 8)


@in_float64(logsum.logsumexp)
def _has_moderate_terms(x: Tensor, *options: Any) -> bool:
    return _within(x, -8, 8)


@in_float64(logsum.logaddexp, logsum.logaddexp2)
def _are_moderate(a: Tensor, b: Tensor) -> bool:
    return _within(a, -8, 8) and _within(b, -8, 8)


@in_float64(angles.acos, angles.asin)
def _is_inside(x: Tensor) -> bool:
    return _within(x, -1, 1)


@in_float64(angles.acosh)
def _is_outside(x: Tensor) -> bool:
    return _within(x, 1, 1e12)


@in_float64(roots.hypot, angles.atan2)
def _are_of_like_size(a: Tensor, b: Tensor) -> bool:
    return all(_within(x.detach().abs(), 1e-3, 10) for x in (a, b))


@in_float64(vector_norm)
def _has_terms_of_like_size(x: Tensor, ord: Any = 2, *options: Any) -> bool:
    # The norm of one element has a second derivative of exactly 0.
    return ord == 2 and min(x.shape, default=1) > 1 and _within(x.detach().abs(), 1e-3, 10)


@in_float64(losses.kl_div)
def _has_every_class(x: Tensor, target: Tensor, reduction: int = 1) -> bool:
    return _within(x, -1e6, 1e6) and _within(target, 0, 1e6)


@in_float64(losses.binary_cross_entropy_with_logits)
def _has_moderate_logits(x: Tensor, target: Tensor, *options: Any) -> bool:
    is_weighted = any(isinstance(option, Tensor) for option in options)
    return not is_weighted and _within(x, -12, 12) and _within(target, -2, 2)


@in_float64(cross_entropy)
def _counts_every_label(
    x: Tensor, target: Tensor, weight: Any = None, reduction: int = 1, ignored: int = -100, *_: Any
) -> bool:
    if weight is not None or ignored >= 0 or target.is_floating_point():
        return False
    return _within(x, -8, 8) and surely_between(target, -1, math.inf)
