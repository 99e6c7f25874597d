"""softmax and log_softmax."""

import math
from typing import NamedTuple

from torch import Tensor

from ...refs.core import Call
from ...refs.ops.softmax import log_softmax, softmax, takes_limits
from ...refs.prims import all_of, constant, isinf, log1p, reciprocal, where
from .rows import excess, gaps, has_rows
from .steps import Steps
from .traced import Traced, compiled

_LEADER = 0.6
"""A weight above this is the only one of its row, and 1 less that weight would cancel."""


class _Row(NamedTuple):
    maximum: Tensor
    terms: Tensor
    rest: Tensor
    """The sum of the terms, less 1."""


def _row(steps: Steps, x: Tensor, dims: list[int], ties_at_infinity: bool = False) -> _Row:
    maximum = steps.amax(x, dims)
    gap = gaps(x, maximum) if ties_at_infinity else x - maximum
    terms = steps.stored_terms(steps.exp(gap), dims)
    # In a half type, a sum that does not read `x` would halve the vector width of its whole loop.
    is_maximum = terms == 1 if steps.backward_reuses_forward else gap == 0
    return _Row(maximum, terms, excess(steps, terms, is_maximum, dims))


def _in_infinite_rows(call: Call, maximum: Tensor, masked: float, by_row: Tensor) -> Tensor:
    """`by_row`, or `masked` where all is -inf, or NaN as the semantics say."""
    semantics = call.semantics
    if not takes_limits(semantics):
        return where(isinf(maximum), math.nan, by_row)
    by_row = where(
        maximum == -math.inf, masked if semantics.masked_row == "zeros" else math.nan, by_row
    )
    return by_row if semantics.overflow == "limit" else where(maximum == math.inf, math.nan, by_row)


def _flat_in_limits(call: Call, maximum: Tensor, gradient: Tensor) -> Tensor:
    """A row that is given its limit has no gradient, and one that is NaN has NaN."""
    by_row = _in_infinite_rows(call, maximum, 0, constant(0, maximum))
    return where(isinf(maximum), by_row, gradient)


@compiled(softmax, accepts=has_rows)
def _softmax(steps: Steps, call: Call, x: Tensor, dim: int) -> Traced:
    dims = [dim]
    row = _row(steps, x, dims, ties_at_infinity=takes_limits(call.semantics))
    scale = reciprocal(row.rest + 1)
    value = row.terms * _in_infinite_rows(call, row.maximum, 0, scale)

    def backward(upstream: Tensor, x: Tensor) -> list[Tensor]:
        maximum, terms, rest = row if steps.backward_reuses_forward else _row(steps, x, dims)
        scale = reciprocal(rest + 1)
        if steps.backward_reuses_forward:
            weights, top = value, value > _LEADER
            others = steps.sum(where(top, 0, upstream * weights), dims)
        else:
            # Sums that do not wait for `scale` share the pass that finds it.
            weights, top = terms * scale, x == maximum
            others = steps.sum(where(top, 0, upstream * terms), dims) * scale
        own = steps.sum(where(top, upstream, 0), dims, exact=True)
        # The weight at the top is `scale`, and 1 less that weight is `rest * scale`.
        of_leader = own * (rest * scale) - others
        gradient = weights * where(weights > _LEADER, of_leader, upstream - (own * scale + others))
        return [_flat_in_limits(call, maximum, gradient)]

    return Traced(value, backward)


@compiled(log_softmax, accepts=has_rows)
def _log_softmax(steps: Steps, call: Call, x: Tensor, dim: int) -> Traced:
    dims = [dim]
    maximum = steps.amax(x, dims)
    rest = excess(steps, steps.exp(x - maximum), x == maximum, dims)
    gap = gaps(x, maximum) if takes_limits(call.semantics) else x - maximum
    value = gap - _in_infinite_rows(call, maximum, math.inf, log1p(rest))

    def backward(upstream: Tensor, x: Tensor) -> list[Tensor]:
        reused = steps.backward_reuses_forward
        row = _Row(maximum, steps.exp(x - maximum), rest) if reused else _row(steps, x, dims)
        top, total = x == row.maximum, row.rest + 1
        own = steps.sum(where(top, upstream, 0), dims, exact=True)
        others = steps.sum(where(top, 0, upstream), dims)
        share = (own + others) / total
        # The leader's weight is 1 / (1 + rest), so 1 less that weight needs no subtraction.
        leads, of_leader = total < 1 / _LEADER, (own * row.rest - others) / total
        gradient = where(all_of(top, leads), of_leader, upstream - row.terms * share)
        return [_flat_in_limits(call, row.maximum, gradient)]

    return Traced(value, backward)
