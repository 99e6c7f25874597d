"""A tie at a clamp bound passes its upstream gradient if that is finite, and 0 if not.

A clamp often guards the next op, as in `clamp(min=0).sqrt()`, whose slope on the bound is
infinite. torch 2.14 drops every gradient at a tie, and programs count on that. A bound that has
a gradient may move with the input, and there a NaN has to stay.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...refs.compat.engine import on_fake_tensors
from ...refs.compat.nodes import Gradients
from ...refs.compat.tensors import is_cheap_to_read
from ...refs.core import promotion
from ..compat.autograd import keeps_graph, saves_through_hooks
from ..compat.dispatcher import Kernel
from ..compat.graphs import in_backward_graph


def passing_finite_ties(clamp: Kernel) -> Kernel:
    @functools.wraps(clamp)
    def kernel(*args: Any, **kwargs: Any) -> Any:
        result = clamp(*args, **kwargs)
        if result is not NotImplemented and result.grad_fn is not None:
            input, *bounds = *args, *kwargs.values()
            fixed = [x for x in bounds if x is not None and not getattr(x, "requires_grad", False)]
            if fixed:
                result.grad_fn.register_prehook(_Guard([input, *fixed], result.dtype))
        return result

    return kernel


class _Guard:
    def __init__(self, operands: Sequence[Any], dtype: torch.dtype) -> None:
        if on_fake_tensors():
            # The graph may go on to overwrite an operand. If not, the copies are dropped.
            operands = [x.clone() if isinstance(x, Tensor) else x for x in operands]
        self._ties: Callable[[], Tensor] | None = functools.partial(_ties, dtype, *operands)
        if saves_through_hooks():
            # A checkpoint is there to free the operands, and the mask is smaller.
            self._ties = self._ties().detach

    def __call__(self, gradients: Gradients) -> Gradients | None:
        (upstream,), ties = gradients, self._ties
        if not keeps_graph() and not on_fake_tensors():
            self._ties = None  # As autograd frees what it has saved.
        if upstream is None or ties is None:
            return None
        if is_cheap_to_read(upstream) and math.isfinite(upstream.sum().item()):
            return None
        with in_backward_graph():
            return (torch.where((upstream.abs() < math.inf) | ~ties(), upstream, 0),)


def _ties(dtype: torch.dtype, input: Tensor, *bounds: Any) -> Tensor:
    x = input.to(dtype)
    ties = (x == promotion.convert(b, dtype, dtype, x.device) for b in bounds)
    return functools.reduce(torch.bitwise_or, ties)
