"""softmax and log_softmax."""

import math
from typing import NamedTuple

from torch import Tensor

from ...refs.ops import softmax as softmaxes
from ...refs.prims import all_of, isinf, log1p, reciprocal, where
from ...refs.semantics import Formula, Semantics
from .form import Form, Traced
from .kit import Kit
from .rows import excess, gaps, has_rows

_LEADER = 0.6
"""A weight above this is the only one of its row, and 1 less that weight would cancel."""


class _Row(NamedTuple):
    maximum: Tensor
    terms: Tensor
    rest: Tensor
    """The sum of the terms, less 1."""


def _row(kit: Kit, x: Tensor, dims: list[int], ties_at_infinity: bool = False) -> _Row:
    maximum = kit.amax(x, dims)
    gap = gaps(x, maximum) if ties_at_infinity else x - maximum
    terms = kit.stored(kit.exp(gap))
    # In a half type, a sum that does not read `x` would halve the vector width of its whole loop.
    is_maximum = terms == 1 if kit.backward_reuses_forward else gap == 0
    return _Row(maximum, terms, excess(kit, terms, is_maximum, dims))


def _softmax(kit: Kit, x: Tensor, dims: list[int], semantics: Semantics) -> Traced | None:
    if not has_rows(x, dims):
        return None
    row = _row(kit, x, dims, ties_at_infinity=semantics._stable)
    scale = reciprocal(row.rest + 1)
    value = row.terms * (where(row.maximum == -math.inf, 0, scale) if semantics._stable else scale)

    def backward(upstream: Tensor, x: Tensor) -> list[Tensor]:
        maximum, terms, rest = row if kit.backward_reuses_forward else _row(kit, x, dims)
        scale = reciprocal(rest + 1)
        if kit.backward_reuses_forward:
            weights, top = value, value > _LEADER
            others = kit.sum(where(top, 0, upstream * weights), dims)
        else:
            # Sums that do not wait for `scale` share the pass that finds it.
            weights, top = terms * scale, x == maximum
            others = kit.sum(where(top, 0, upstream * terms), dims) * scale
        own = kit.sum(where(top, upstream, 0), dims, exact=True)
        # The weight at the top is `scale`, and 1 less that weight is `rest * scale`.
        of_leader = own * (rest * scale) - others
        gradient = weights * where(weights > _LEADER, of_leader, upstream - (own * scale + others))
        return [where(isinf(maximum), 0, gradient)]

    return Traced(value, backward)


def _log_softmax(kit: Kit, x: Tensor, dims: list[int], semantics: Semantics) -> Traced | None:
    if not has_rows(x, dims):
        return None
    maximum = kit.amax(x, dims)
    rest = excess(kit, kit.exp(x - maximum), x == maximum, dims)
    if semantics._stable:
        value = gaps(x, maximum) - where(maximum == -math.inf, math.inf, log1p(rest))
    else:
        value = (x - maximum) - where(isinf(maximum), math.nan, log1p(rest))

    def backward(upstream: Tensor, x: Tensor) -> list[Tensor]:
        reused = kit.backward_reuses_forward
        row = _Row(maximum, kit.exp(x - maximum), rest) if reused else _row(kit, x, dims)
        top, total = x == row.maximum, row.rest + 1
        own = kit.sum(where(top, upstream, 0), dims, exact=True)
        others = kit.sum(where(top, 0, upstream), dims)
        share = (own + others) / total
        # The leader's weight is 1 / (1 + rest), so 1 less that weight needs no subtraction.
        leads, of_leader = total < 1 / _LEADER, (own * row.rest - others) / total
        gradient = where(all_of(top, leads), of_leader, upstream - row.terms * share)
        return [where(isinf(row.maximum), 0, gradient)]

    return Traced(value, backward)


FORMS: dict[Formula, Form] = {
    softmaxes._softmax.formula: _softmax,
    softmaxes._log_softmax.formula: _log_softmax,
}
