"""kl_div and binary_cross_entropy_with_logits."""

from torch import Tensor

from ...refs import prims
from ...refs.core import Call
from ...refs.core.loss import working_dtype
from ...refs.core.promotion import widened
from ...refs.ops.losses import binary_cross_entropy_with_logits, kl_div, outcome_weights
from ...refs.prims import all_of, any_of, exp, isinf, isnan, log, log1p, where
from .steps import Steps
from .traced import KeepingZeros, Traced, compiled


def is_usual(call: Call) -> bool:
    """A weight of 0 wins, and the steps may be as coarse as the result."""
    return call.semantics.zero_weight == "wins" and working_dtype(call) == widened(call.dtype)


@compiled(kl_div, accepts=is_usual)
def _kl_div(steps: Steps, call: Call, x: Tensor, target: Tensor, log_target: bool) -> Traced:
    def backward(upstream: Tensor, x: Tensor, target: Tensor) -> list[Tensor]:
        p = exp(target) if log_target else target
        unused, weighted = any_of(all_of(p == 0, x == x), upstream == 0), upstream * p
        by_target = weighted * (target - x + 1) if log_target else upstream * (log(p) - x + 1)
        return [where(unused, 0, -weighted), where(unused, 0, by_target)]

    p = exp(target) if log_target else target
    terms = p * (target - x) if log_target else p * log(p) - p * x
    return KeepingZeros(where(p == 0, where(isnan(x), x, 0), terms), backward)


@compiled(binary_cross_entropy_with_logits, accepts=is_usual)
def _binary_cross_entropy(
    steps: Steps,
    call: Call,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    pos_weight: Tensor | None,
) -> Traced:
    """Both outcomes cost `log1p(tail)`, and the one that `x` speaks against `abs(x)` on top."""

    def backward(upstream: Tensor, x: Tensor, target: Tensor, *_: Tensor) -> list[Tensor | None]:
        yes, no = outcome_weights(target, weight, pos_weight)
        tail = steps.exp(-prims.abs(x))
        by_x = where(x < 0, no * tail - yes, no - yes * tail) / (tail + 1)
        by_target = -x
        if pos_weight is not None:
            by_target = where(x < 0, -x * pos_weight, -x) + (pos_weight - 1) * log1p(tail)
        by_target = by_target if weight is None else by_target * weight
        flat = all_of(isinf(x), where(x < 0, yes, no) == 0)
        return [
            where(upstream == 0, 0, upstream * by_x),
            where(any_of(upstream == 0, flat), 0, upstream * by_target),
            *[None] * len(_),
        ]

    yes, no = outcome_weights(target, weight, pos_weight)
    against, size = where(x < 0, yes, no), prims.abs(x)
    shared = (yes + no) * log1p(steps.exp(-size))
    return KeepingZeros(where(against == 0, shared, shared + against * size), backward)
