"""logsumexp, logaddexp and logaddexp2."""

import math
from collections.abc import Callable

from torch import Tensor

from ...refs.core.elementwise import Call
from ...refs.ops import logsum as logsums
from ...refs.prims import all_of, log1p, where
from ...refs.semantics import Formula, Semantics
from .form import Form, Traced
from .kit import Kit
from .rows import excess, gaps, has_rows


def _logsumexp(kit: Kit, x: Tensor, dims: list[int], semantics: Semantics) -> Traced | None:
    if not has_rows(x, dims):
        return None
    maximum = kit.amax(x, dims)
    rest = excess(kit, kit.exp(x - maximum), x == maximum, dims)

    def backward(upstream: Tensor, x: Tensor) -> list[Tensor]:
        if kit.backward_reuses_forward:
            top, terms, total = maximum, kit.exp(gaps(x, maximum)), rest + 1
        else:
            top = kit.amax(x, dims)
            terms = kit.stored(kit.exp(gaps(x, top), may_cancel=False))
            total = kit.sum(terms, dims)
        return [terms * where(top == -math.inf, 0, upstream / total)]

    return Traced(maximum + log1p(rest), backward)


def _add_in_log_space(
    a: Tensor, b: Tensor, exp: Callable[[Tensor], Tensor], log1p: Callable[[Tensor], Tensor]
) -> Traced:
    def high_and_tail(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        high = where(a > b, a, b)
        return high, exp(gaps(where(a > b, b, a), high))

    def backward(upstream: Tensor, a: Tensor, b: Tensor) -> list[Tensor]:
        _, tail = high_and_tail(a, b)
        larger = where(all_of(a == -math.inf, b == -math.inf), 0, upstream / (tail + 1))
        smaller = larger * tail
        return [where(a > b, larger, smaller), where(a > b, smaller, larger)]

    high, tail = high_and_tail(a, b)
    return Traced(high + log1p(tail), backward)


def _logaddexp(kit: Kit, call: Call, a: Tensor, b: Tensor) -> Traced:
    return _add_in_log_space(a, b, kit.exp, log1p)


def _logaddexp2(kit: Kit, call: Call, a: Tensor, b: Tensor) -> Traced:
    return _add_in_log_space(a, b, kit.exp2, lambda tail: log1p(tail) * (1 / math.log(2)))


FORMS: dict[Formula, Form] = {
    logsums._logsumexp.formula: _logsumexp,
    logsums._logaddexp.formula: _logaddexp,
    logsums._logaddexp2.formula: _logaddexp2,
}
