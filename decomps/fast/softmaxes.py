"""softmax and log_softmax."""

import math

from torch import Tensor

from ...refs import softmaxes
from ...refs.prims import isinf, log1p, reciprocal, where
from ...refs.semantics import Formula, Semantics
from .form import Form, Traced
from .kit import Kit
from .rows import excess, gaps, has_rows

_LEADER = 0.6
"""A weight above this is the only one of its row, and 1 less that weight would cancel."""


def _softmax(kit: Kit, x: Tensor, dims: list[int], semantics: Semantics) -> Traced | None:
    if not has_rows(x, dims):
        return None
    maximum = kit.amax(x, dims)

    def exponentials(x: Tensor) -> Tensor:
        return kit.exp(gaps(x, maximum) if semantics._stable else x - maximum)

    terms = kit.stored(exponentials(x))
    rest = excess(kit, terms, terms == 1, dims)
    scale = reciprocal(rest + 1)
    value = terms * (where(maximum == -math.inf, 0, scale) if semantics._stable else scale)

    def backward(upstream: Tensor, x: Tensor) -> list[Tensor]:
        weights = value if kit.returns_value else kit.stored(exponentials(x) * scale)
        leader = weights > _LEADER
        own = kit.sum(where(leader, upstream, 0), dims, exact=True)
        others = kit.sum(where(leader, 0, upstream * weights), dims)
        # The leader's weight is `scale`, and 1 less that weight is `rest * scale`.
        of_leader = own * (rest * scale) - others
        gradient = weights * where(leader, of_leader, upstream - (own * scale + others))
        return [where(isinf(maximum), 0, gradient)]

    return Traced(value, backward)


def _log_softmax(kit: Kit, x: Tensor, dims: list[int], semantics: Semantics) -> Traced | None:
    if not has_rows(x, dims):
        return None
    maximum = kit.amax(x, dims)
    rest = excess(kit, kit.exp(x - maximum), x == maximum, dims)
    logarithm = log1p(rest)
    if semantics._stable:
        value = gaps(x, maximum) - where(maximum == -math.inf, math.inf, logarithm)
    else:
        value = (x - maximum) - where(isinf(maximum), math.nan, logarithm)

    def backward(upstream: Tensor, x: Tensor) -> list[Tensor]:
        log_weights = value if kit.returns_value else (x - maximum) - logarithm
        leader = log_weights > math.log(_LEADER)
        own = kit.sum(where(leader, upstream, 0), dims, exact=True)
        others = kit.sum(where(leader, 0, upstream), dims)
        # The leader's weight is 1 / (1 + rest), so 1 less that weight needs no subtraction.
        of_leader = (own * rest - others) / (rest + 1)
        gradient = where(leader, of_leader, upstream - kit.exp(log_weights) * (own + others))
        return [where(isinf(maximum), 0, gradient)]

    return Traced(value, backward)


FORMS: dict[Formula, Form] = {
    softmaxes._softmax.formula: _softmax,
    softmaxes._log_softmax.formula: _log_softmax,
}
