"""logsumexp, logaddexp and logaddexp2."""

import math
from collections.abc import Callable

from torch import Tensor

from ...refs.core import Call
from ...refs.ops.logsum import logaddexp, logaddexp2, logsumexp
from ...refs.prims import all_of, log1p, where
from .route import Traced, compiled
from .rows import excess, gaps, has_rows, showing_overflow
from .steps import Steps


@compiled(logsumexp, accepts=has_rows)
def _logsumexp(steps: Steps, call: Call, x: Tensor, dims: list[int]) -> Traced:
    maximum = steps.amax(x, dims)
    rest = excess(steps, steps.exp(x - maximum), x == maximum, dims)

    def backward(upstream: Tensor, x: Tensor) -> list[Tensor]:
        if steps.backward_reuses_forward:
            top, terms, total = maximum, steps.exp(gaps(x, maximum)), rest + 1
        else:
            top = steps.amax(x, dims)
            terms = steps.stored(steps.exp(gaps(x, top)))
            total = steps.sum(terms, dims)
        share = steps.stored(where(top == -math.inf, 0, upstream / total))
        return [showing_overflow(call, x, terms * share)]

    return Traced(maximum + log1p(rest), backward)


def _add_in_log_space(
    call: Call,
    a: Tensor,
    b: Tensor,
    exp: Callable[[Tensor], Tensor],
    log1p: Callable[[Tensor], Tensor],
) -> Traced:
    def high_and_tail(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        high = where(a > b, a, b)
        return high, exp(gaps(where(a > b, b, a), high))

    def backward(upstream: Tensor, a: Tensor, b: Tensor) -> list[Tensor]:
        _, tail = high_and_tail(a, b)
        larger = where(all_of(a == -math.inf, b == -math.inf), 0, upstream / (tail + 1))
        larger = showing_overflow(call, where(a > b, b, a), larger)
        smaller = larger * tail
        return [where(a > b, larger, smaller), where(a > b, smaller, larger)]

    high, tail = high_and_tail(a, b)
    return Traced(high + log1p(tail), backward)


@compiled(logaddexp)
def _logaddexp(steps: Steps, call: Call, a: Tensor, b: Tensor) -> Traced:
    return _add_in_log_space(call, a, b, steps.exp, log1p)


@compiled(logaddexp2)
def _logaddexp2(steps: Steps, call: Call, a: Tensor, b: Tensor) -> Traced:
    return _add_in_log_space(call, a, b, steps.exp2, lambda tail: log1p(tail) * (1 / math.log(2)))
