"""The route of a compile: how a fast path takes a definition's place under a tracer's autograd."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...refs import prims
from ...refs.compat.tracing import beyond_reverse_mode
from ...refs.core import Call, fast_path
from ...refs.core.promotion import FLOATS
from ...refs.core.routes import Route
from ..compat.graphs import in_backward_graph, is_tracing_backward, is_wrapper_subclass
from .steps import Steps


class Traced(NamedTuple):
    value: Tensor
    backward: Callable[..., Sequence[Tensor | None]]
    """From the upstream gradient and the tensor operands to a gradient for each of them.

    If `Steps.backward_reuses_forward`, it may use the value and a row's totals. Anything else
    would be saved at full size, so it computes that again.
    """


class KeepingZeros(Traced):
    """Its backward gives 0 for an upstream of 0 by itself, so strong zeros need not test again."""


compiled = functools.partial(fast_path, kind="compiled")
"""Attaches a function from `Steps`, the `Call` and the definition's arguments to a `Traced`.

It sees real floats alone. The op still checks, promotes and lays out the call.
"""


@dataclass(frozen=True, kw_only=True)
class Compiled(Route):
    steps: type[Steps] = Steps
    differentiable: bool = True
    """False below autograd, where only the value matters."""

    @property
    def kinds(self) -> Sequence[str]:
        return self.steps.kinds

    def leaves_to_torch(self) -> bool:
        """A fast path may call any op that its compiler has."""
        called = prims.stock_call()
        return called is not None and called not in self.lowerings

    def run(
        self, path: Callable[..., Any], definition: Callable[..., Tensor], call: Call, *args: Any
    ) -> Tensor:
        operands = [x for x in args if isinstance(x, Tensor)]
        # torch.func and forward mode need derivatives that only the definition carries, and a
        # subclass such as DTensor may know no more than the primitives.
        if (
            call.dtype not in FLOATS
            or any(map(is_wrapper_subclass, operands))
            or (self.differentiable and beyond_reverse_mode())
        ):
            return definition(*args)

        def on_operands(function: Callable[..., Any], *tensors: Tensor) -> Any:
            given = iter(tensors)
            return function(*(next(given) if isinstance(x, Tensor) else x for x in args))

        steps = self.steps(call.dtype, operands[0].device)

        def trace(*tensors: Tensor) -> Traced:
            found = on_operands(functools.partial(path, steps, call), *tensors)
            return found if isinstance(found, Traced) else Traced(*found)

        if not self.differentiable:
            return trace(*_apart_from_backward(operands)).value
        if not (torch.is_grad_enabled() and any(x.requires_grad for x in operands)):
            return trace(*operands).value
        # The graph may go on to overwrite an operand or the result. If not, the copies are dropped.
        copies = [x.clone() for x in operands]
        with torch.no_grad():
            traced = trace(*copies)
        defined = functools.partial(on_operands, definition)
        dim = call.arguments.get("dim")
        function: type[_OwnBackward] = _OfElements if dim is None else _OfRows
        # A hook could not match a loss's upstream, which has fewer dimensions, to its gradient.
        if isinstance(traced, KeepingZeros) or (dim is None and traced.value.ndim < copies[0].ndim):
            function = _OwnBackward
        result: Tensor = function.apply(traced, defined, *copies)  # type: ignore[no-untyped-call]
        result.grad_fn.row_dims = dim  # type: ignore[union-attr]
        return result


def _afresh(x: Tensor) -> Tensor:
    """`x` as a new node. AOTAutograd would merge a repeated step with the forward's and save it."""
    return torch.neg(-x) if x.ndim and x.is_floating_point() else x


def _apart_from_backward(operands: list[Tensor]) -> list[Tensor]:
    """torch's own gradient formulas repeat a fast path's comparison of two operands."""
    if is_tracing_backward() or sum(x.ndim > 0 for x in operands) < 2:
        return operands
    return [operands[0], *map(_afresh, operands[1:])]


class _OwnBackward(torch.autograd.Function):
    """Only tracers meet this, so nothing need be saved: the partitioner chooses what to keep."""

    @staticmethod
    def forward(
        ctx: Any, traced: Traced, definition: Callable[..., Tensor], *operands: Tensor
    ) -> Tensor:
        ctx.traced, ctx.definition, ctx.operands = traced, definition, operands
        return traced.value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[2:]
        if torch.is_grad_enabled():
            # A second derivative will follow, and that is the definition's to give.
            inputs = [x for x, need in zip(ctx.operands, needed, strict=True) if need]
            result = ctx.definition(*ctx.operands)
            found = iter(
                torch.autograd.grad(result, inputs, upstream, create_graph=True, allow_unused=True)
            )
            return None, None, *(next(found) if need else None for need in needed)
        with in_backward_graph():
            gradients = ctx.traced.backward(upstream, *map(_afresh, ctx.operands))
        return None, None, *(g if need else None for g, need in zip(gradients, needed, strict=True))


# Strong zeros know a node by its class.


class _OfElements(_OwnBackward):
    elementwise = True


class _OfRows(_OwnBackward):
    rowwise = True
