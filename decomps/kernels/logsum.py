"""logsumexp, logaddexp and logaddexp2."""

import math
from collections.abc import Callable

from torch import Tensor

from ...refs.core import Call
from ...refs.ops.logsum import logaddexp, logaddexp2, logsumexp
from ...refs.ops.overflow import shows_overflow
from ...refs.prims import all_of, any_of, isnan, log1p, where
from .rows import excess, gaps, has_rows, showing_overflow
from .steps import Steps
from .traced import KeepingZeros, Traced, compiled


@compiled(logsumexp, accepts=has_rows)
def _logsumexp(steps: Steps, call: Call, x: Tensor, dims: list[int]) -> Traced:
    maximum = steps.amax(x, dims)
    rest = excess(steps, steps.exp(x - maximum), x == maximum, dims)

    def backward(upstream: Tensor, x: Tensor) -> list[Tensor]:
        top = maximum if steps.backward_reuses_forward else steps.amax(x, dims)
        # The terms are finite even in a row with a NaN, so that a share of 0 leaves 0.
        terms = steps.exp(where(x < top, x - top, 0), may_cancel=False)
        if steps.backward_reuses_forward:
            share = steps.stored(_share(upstream, top, rest + 1))
        else:
            terms = steps.stored_terms(terms, dims)
            share = _share(upstream, top, steps.sum(terms, dims))
        gradient = terms * share
        if shows_overflow(call):
            return [where(all_of(x == math.inf, upstream != 0), math.nan, gradient)]
        return [gradient]

    return KeepingZeros(maximum + log1p(rest), backward)


def _share(upstream: Tensor, maximum: Tensor, total: Tensor) -> Tensor:
    """What a term of 1 gets of a row's upstream."""
    share = where(isnan(maximum), maximum, upstream / total)
    return where(any_of(upstream == 0, maximum == -math.inf), 0, share)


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
