"""cross_entropy. Its backward pass needs a copy of the logits, and two numbers for each row."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...refs.core.loss import mean
from ...refs.ops.cross_entropy import (
    along_classes,
    class_dim,
    cross_entropy,
    in_rows,
    labelled,
    smoothed,
)
from ...refs.ops.losses import surprise
from ...refs.semantics import Semantics
from .logsum_eager import gaps, totals
from .softmax_eager import flat_in_limits, gradient_of_logs, logs_of, row_factor
from .steps_eager import in_float32, in_slabs, rough_exp, surely_above, surely_finite, widen
from .untraced import Gradients, Solved, eager


@eager(cross_entropy)
def _cross_entropy(
    semantics: Semantics,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    size_average: Any,
    ignore_index: int,
    reduce: Any,
    reduction: str,
    smoothing: float,
) -> Solved:
    needs_weight = weight is not None and weight.requires_grad
    weight = None if weight is None else widen(weight)
    dim, others = class_dim(x), 1 if weight is None else 2
    count: Tensor | int = x.numel() // x.shape[dim]
    if target.is_floating_point():
        rows = [target] if weight is None else [target, along_classes(weight, x)]
    elif weight is None and not smoothing and ignore_index < 0 and surely_above(target, -1):
        rows = [in_rows(target, x)]
    else:
        counted, label, share = labelled(x, target, weight, ignore_index)
        rows, count = [label, widen(share), counted], widen(share).sum()
        rows += [along_classes(weight, x)] if smoothing and weight is not None else []

    is_dense = target.is_floating_point() or smoothing > 0
    form = (
        _Dense(semantics, dim, x.dtype, smoothing, target.requires_grad or needs_weight)
        if is_dense
        else _OneLabel(semantics, dim, x.dtype)
    )
    losses, maximum, rest = in_slabs(form.losses, x, *rows, dims=[dim])

    def backward(upstream: Tensor, x: Tensor, *saved: Tensor) -> Gradients:
        divisor, *kept = saved[others:]
        upstream = in_rows(upstream.contiguous(), x) if reduction == "none" else upstream / divisor
        by_x, by_target, by_weight = (in_slabs if is_dense else in_float32)(
            form.gradients, x, upstream, *kept, dims=[dim]
        )
        by_weight = by_weight.movedim(dim, -1) if needs_weight else None
        return [by_x, by_target, by_weight][: others + 1]

    divisor = count if reduction == "mean" else 1
    if reduction == "none":
        value = losses.contiguous().squeeze_(dim)
    else:
        value = mean(losses.sum(), divisor, semantics)
    if isinstance(divisor, Tensor):
        divisor = divisor.masked_fill(divisor == 0, math.inf)
    kept = (rest.new_full((), divisor) if isinstance(divisor, int) else divisor, maximum, rest)
    copies = [0, 1] if smoothing and target.is_floating_point() else [0]
    return Solved(value.to(x.dtype), backward, (*kept, *rows), copies=copies)


@dataclass
class _OneLabel:
    """Each row has a label, and maybe a weight that is 0 if the row does not count."""

    semantics: Semantics
    dim: int
    dtype: torch.dtype

    def losses(self, x: Tensor, label: Tensor, share: Any = None, counted: Any = None) -> Gradients:
        maximum, rest = totals([self.dim], self.dtype, x)
        is_finite = surely_finite(maximum)
        losses = rest.log1p().sub_(gaps(x.gather(self.dim, label), maximum, is_finite))
        if not is_finite:
            losses -= row_factor(self.semantics, maximum).log()
        if share is not None:
            zero_wins = self.semantics.zero_weight == "wins"
            losses = surprise(share, -losses, zero_wins).masked_fill_(~counted, 0)
        return losses, maximum, rest

    def gradients(
        self, x: Tensor, upstream: Tensor, maximum: Tensor, rest: Tensor, label: Tensor, *more: Any
    ) -> Gradients:
        scale, is_finite = upstream / (rest + 1), surely_finite(maximum)
        if not is_finite:
            scale = flat_in_limits(self.semantics, scale, maximum).masked_fill_(upstream == 0, 0)
        if more:
            scale = scale.mul_(more[0]).masked_fill_(more[0] == 0, 0)
        gap = gaps(x, maximum, is_finite)
        # The label's probability less 1, times the row's total. In this form it does not cancel.
        own = gap.gather(self.dim, label).expm1_().sub_(rest).mul_(scale)
        return [rough_exp(gap, out=gap).mul_(scale).scatter_(self.dim, label, own), None, None]


@dataclass
class _Dense:
    """Each class has a share of the loss: from probabilities, or from a smoothed label."""

    semantics: Semantics
    dim: int
    dtype: torch.dtype
    smoothing: float
    needs_shares: bool

    def _shares(self, x: Tensor, target: Tensor, *more: Tensor) -> tuple[Tensor, Tensor | None]:
        """Also the rows that count, if some may not."""
        if target.is_floating_point():
            shares = smoothed(target, self.smoothing)
            return shares * more[0] if more else shares, None
        share, counted, *weight = more
        shares = torch.full_like(x, self.smoothing / x.shape[self.dim])
        shares = shares.mul_(weight[0]) if weight else shares
        return shares.scatter_add_(self.dim, target, share * (1 - self.smoothing)), counted

    def losses(self, x: Tensor, *rows: Tensor) -> Gradients:
        shares, counted = self._shares(x, *rows)
        logs, rest, maximum = logs_of(self.semantics, self.dim, self.dtype, x)
        zero_wins = self.semantics.zero_weight == "wins" and not surely_above(logs, -math.inf)
        losses = surprise(shares, logs, zero_wins).sum(self.dim, True)
        return losses if counted is None else losses.masked_fill_(~counted, 0), maximum, rest

    def gradients(
        self, x: Tensor, upstream: Tensor, maximum: Tensor, rest: Tensor, *rows: Tensor
    ) -> Gradients:
        (shares, counted), is_finite = self._shares(x, *rows), surely_finite(maximum)
        result = gradient_of_logs(shares * -upstream, gaps(x, maximum, is_finite), rest, self.dim)
        if not is_finite:
            result = flat_in_limits(self.semantics, result, maximum).masked_fill_(upstream == 0, 0)
        if not self.needs_shares:
            return result if counted is None else result.masked_fill_(~counted, 0), None, None
        logs = logs_of(self.semantics, self.dim, self.dtype, x)[0]
        by_shares = logs * -upstream
        if not surely_finite(by_shares):
            by_shares.masked_fill_((upstream == 0) | ((shares == 0) & logs.isinf()), 0)
        if len(rows) == 1:
            return result, by_shares * (1 - self.smoothing), None
        by_target = by_shares * (rows[1] * (1 - self.smoothing))
        return result, by_target, by_shares * smoothed(rows[0], self.smoothing)
