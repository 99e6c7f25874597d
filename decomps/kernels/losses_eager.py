"""kl_div and binary_cross_entropy_with_logits, where every loss is finite."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ...refs.core.outputs import strided_like
from ...refs.ops.losses import binary_cross_entropy_with_logits, kl_div, outcome_weights
from ...refs.semantics import Semantics
from .logistic_eager import times_logistic
from .steps_eager import (
    exp,
    in_slabs,
    may_read,
    replace_,
    surely_finite,
    where_above,
    widen,
    zero_unless_above_,
)
from .untraced import Gradients, Solved, eager


def _reduced(
    losses: Tensor, gradients: Callable[..., Gradients], reduction: str, layout: Sequence[Tensor]
) -> Solved | None:
    """`gradients` takes the input, each loss's upstream gradient, and the other operands."""
    total, dtype = losses.sum(), layout[0].dtype
    if not math.isfinite(total.item()):
        return None
    rows = losses.shape[0] if losses.ndim else 1
    count = {"mean": losses.numel(), "batchmean": rows}.get(reduction, 1)

    def backward(upstream: Tensor, x: Tensor, *others: Tensor) -> Gradients:
        return in_slabs(gradients, x, upstream if count == 1 else widen(upstream) / count, *others)

    if reduction == "none":
        return Solved(strided_like(losses.to(dtype), layout), backward)
    return Solved((total if count == 1 else total / count).to(dtype), backward)


@eager(kl_div)
def _kl_div(
    semantics: Semantics,
    x: Tensor,
    target: Tensor,
    size_average: Any,
    reduce: Any,
    reduction: str,
    log_target: bool,
) -> Solved | None:
    if not may_read(x) or x.shape != target.shape:
        return None
    needs_x, needs_target = x.requires_grad, target.requires_grad

    def gradients(x: Tensor, upstream: Tensor, target: Tensor) -> Gradients:
        p, by_x, by_target = target.exp() if log_target else target, None, None
        if needs_x:
            by_x = zero_unless_above_(p * -upstream, p, 0)
        if needs_target:
            gap, factor = (target - x, p * upstream) if log_target else (p.log().sub_(x), upstream)
            by_target = zero_unless_above_(gap.add_(1).mul_(factor), p, 0)
        return by_x, by_target

    wide_x, wide = widen(x), widen(target)
    if log_target:
        p = wide.exp()
        losses = (wide - wide_x).mul_(p)
    else:
        p = wide
        losses = replace_(p.log(), math.nan, math.inf, 0).mul_(p).sub_(p * wide_x)
    if semantics.zero_weight == "wins" and not surely_finite(losses) and x.max().item() < math.inf:
        losses = where_above(p.abs(), 0, losses)
    solved = _reduced(losses, gradients, reduction, (target, x))
    return None if solved is None else solved._replace(copies=[0, 1] if log_target else [0])


@eager(binary_cross_entropy_with_logits)
def _binary_cross_entropy(
    semantics: Semantics,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    size_average: Any,
    reduce: Any,
    reduction: str,
    pos_weight: Tensor | None,
) -> Solved | None:
    has_weight, has_pos_weight = weight is not None, pos_weight is not None
    needs_target = target.requires_grad
    if not may_read(x):
        return None

    def outcomes(target: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor]:
        return outcome_weights(
            target, weights[0] if has_weight else None, weights[-1] if has_pos_weight else None
        )

    def gradients(x: Tensor, upstream: Tensor, target: Tensor, *weights: Tensor) -> Gradients:
        yes, no = outcomes(target, *weights)
        by_x = times_logistic(no, x).sub_(times_logistic(yes, x, -1)).mul_(upstream)
        by_target = None
        if needs_target:
            if has_pos_weight:
                of_yes, of_no = _costs(x)
                by_target = of_yes.mul_(weights[-1]).sub_(of_no)
            else:
                by_target = -x
            by_target.mul_(upstream * weights[0] if has_weight else upstream)
        return by_x, by_target, *[None] * len(weights)

    yes, no = outcomes(*(widen(y) for y in (target, weight, pos_weight) if y is not None))
    of_yes, of_no = _costs(widen(x))
    return _reduced(of_yes.mul_(yes).addcmul_(of_no, no), gradients, reduction, (target,))


def _costs(x: Tensor) -> tuple[Tensor, Tensor]:
    """`-logsigmoid(x)` and `-logsigmoid(-x)`."""
    lower = x.abs().neg_()
    shared, above = exp(lower, out=lower).log1p_(), where_above(x, 0, x)
    return (above - x).add_(shared), above.add_(shared)
