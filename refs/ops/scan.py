"""logcumsumexp, by doubling: after step k, each position has seen the 2**k before it."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from .. import prims
from ..compat.dtensors import on_whole_rows
from ..compat.tracing import is_symbolic, known
from ..core import rowwise, variant
from ..core.promotion import COMPLEX, FLOATS
from ..prims import all_of, any_of, exp, floor, frozen, isfinite, isnan, log, log1p, real, where
from .overflow import magnified, shows_overflow, with_nan_slope

_LONGEST_ROW = 2**36
"""Where unrolling stops for a symbolic length with no upper bound. Such a row has 256 GiB."""


@rowwise(
    aten=("logcumsumexp", "_logcumsumexp"),
    dtypes=FLOATS + COMPLEX,
    conventions=("overflow",),
    exact_out_dtype=True,
)
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """The `logsumexp` of each prefix along `dim`, with its edges, in O(n log n)."""
    if input.ndim == 0:
        return input.clone()
    scan = _complex_logcumsumexp if input.is_complex() else _real_logcumsumexp
    # In torch 2.11 a padded DTensor may get the shape of an earlier one.
    return on_whole_rows(scan, input, dim)


def _real_logcumsumexp(x: Tensor, dim: int) -> Tensor:
    # As in `shift_by_maximum`, the maximum stays out of the sum. Each position adds the loser of
    # its own element and the maximum before it.
    maximum = running_maximum(x, dim)
    level, before = frozen(maximum), _earlier(maximum, dim, 1, -math.inf)
    rest = running_sum(weight(where(x > before, before, x), level), level, dim)

    finite = isfinite(maximum)
    peak, level = where(finite, maximum, 0), where(finite, level, 0)
    has_leader = rest < 0.5
    excess = where(has_leader, rest * exp(level - peak), rest + (exp(peak - level) - 1))
    # At a level of +inf, `rest` counts the other +inf. `floor` makes constants of these limits.
    # Unless the count is frozen, forward mode multiplies its tangent of 0 by that +inf.
    limit = where(maximum == math.inf, maximum / (frozen(floor(rest)) + 1), floor(maximum))
    # A result of NaN passes on the gradient inf - inf, so that an optimizer can tell.
    limit = where(isnan(maximum), magnified(maximum) + magnified(-maximum), limit)
    return where(finite, where(has_leader, peak, level) + log1p(excess), limit)


def _distances(length: int) -> Iterator[int]:
    distance = 1
    while distance < _LONGEST_ROW and not known(length <= distance):
        yield distance
        distance *= 2


def _earlier(x: Tensor, dim: int, distance: int, fill: float) -> Tensor:
    """At each position, the element `distance` before it, or `fill`."""
    length = x.shape[dim]
    if not is_symbolic(length):
        return prims.first(prims.pad(x, dim, distance, fill), dim, length)
    # The distance may dwarf the length, so padding by it could exhaust memory.
    source = prims.positions(x, dim) - distance
    return where(source < 0, fill, prims.take(x, dim, where(source < 0, 0, source)))


def running_maximum(x: Tensor, dim: int) -> Tensor:
    """NaN sticks. The gradient goes to one maximum, but to every +inf."""
    for distance in _distances(x.shape[dim]):
        before = _earlier(x, dim, distance, -math.inf)
        larger = where(any_of(x > before, isnan(x)), x, before)
        x = where(all_of(x == math.inf, before == math.inf), x + before, larger)
    return x


def weight(x: Tensor, level: Tensor) -> Tensor:
    """`exp(x - level)` for `x <= level`. At an infinite level it is the constant 1 or 0."""
    tie = where(x == level, 0, prims.constant(-math.inf, x))
    return exp(where(isfinite(level), x - level, tie))


def running_sum(terms: Tensor, level: Tensor, dim: int) -> Tensor:
    """The running sum of terms that are each scaled to the level of their own position."""
    for distance in _distances(terms.shape[dim]):
        rescale = weight(_earlier(level, dim, distance, -math.inf), level)
        terms = terms + _earlier(terms, dim, distance, 0) * rescale
    return terms


def _complex_logcumsumexp(x: Tensor, dim: int) -> Tensor:
    level = frozen(running_maximum(where(isnan(x), math.nan, real(x)), dim))
    shift, bounded = where(isfinite(level), level, 0), level < math.inf
    total = running_sum(exp(where(bounded, x - shift, 0)), level, dim)
    result = where(total == 0, -math.inf, log(where(total == 0, 1, total)) + shift)
    result = result + _windings(x, result, level, dim) * (2j * math.pi)
    return where(bounded, result, prims.cast(level, x.dtype))


def _windings(x: Tensor, principal: Tensor, level: Tensor, dim: int) -> Tensor:
    """The whole turns by which aten's imaginary part differs from the principal one.

    aten adds one term at a time, and stays nearest to the angle of the larger addend.
    """
    before = _earlier(principal, dim, 1, -math.inf)
    # The size of a sum that one term makes up is that term's, which rounding must not blur.
    alone = prims.abs(real(principal) - level) < 2 * torch.finfo(x.dtype).eps
    restarts = real(x) >= _earlier(where(alone, level, real(principal)), dim, 1, -math.inf)
    turns = floor(prims.imag(where(restarts, x, before) - principal) / math.tau + 0.5)
    turns = where(isfinite(turns), turns, 0)
    for distance in _distances(x.shape[dim]):
        turns = where(restarts, turns, turns + _earlier(turns, dim, distance, 0))
        restarts = any_of(restarts, _earlier(restarts, dim, distance, True))
    return turns


@variant(logcumsumexp, when=shows_overflow)
def _showing_overflow(x: Tensor, dim: int) -> Tensor:
    return logcumsumexp.definition(with_nan_slope(x, x == math.inf), dim)
