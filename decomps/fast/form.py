"""What a form is, and how it takes a formula's place under autograd."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...refs.compat.tracing import beyond_reverse_mode
from ...refs.core.promotion import FLOATS
from ...refs.semantics import Formula, Semantics
from ..compat.graphs import in_backward_graph, is_tracing_backward, is_wrapper_subclass
from .kit import Kit


class Traced(NamedTuple):
    value: Tensor
    backward: Callable[..., Sequence[Tensor | None]]
    """From the upstream gradient and the operands to a gradient for each operand.

    If `Kit.backward_reuses_forward`, it may use the value and a row's totals. Anything else would
    be saved at full size, so it computes that again.
    """


Form = Callable[..., Traced | None]
"""Takes a `Kit` and then the arguments of its formula, in a real float dtype. None declines."""


@dataclass(frozen=True, kw_only=True, repr=False)
class WithForms(Semantics):
    """Semantics that run forms. The ref still checks, promotes and lays out the call."""

    forms: Mapping[Formula, Form]
    kit: Callable[[torch.dtype, torch.device], Kit]
    differentiable: bool
    """False below autograd, where only the value matters."""

    def _formula(self, formula: Formula, dtype: torch.dtype) -> Formula:
        if formula in self.forms and dtype in FLOATS:
            return functools.partial(self._run, formula, dtype)
        return formula

    def _run(self, formula: Formula, dtype: torch.dtype, *args: Any, **parameters: Any) -> Tensor:
        operands = [x for x in args if isinstance(x, Tensor)]
        # torch.func and forward mode need derivatives that only the ref carries, and a subclass
        # such as DTensor may know no more than the primitives.
        if any(map(is_wrapper_subclass, operands)) or (
            self.differentiable and beyond_reverse_mode()
        ):
            return formula(*args, **parameters)

        def on_operands(function: Callable[..., Any], *tensors: Tensor) -> Any:
            given = iter(tensors)
            return function(
                *(next(given) if isinstance(x, Tensor) else x for x in args), **parameters
            )

        ref = functools.partial(on_operands, formula)
        kit = self.kit(dtype, operands[0].device)
        form = functools.partial(on_operands, functools.partial(self.forms[formula], kit))
        if not (self.differentiable and _need_gradient(operands)):
            traced = form(*(operands if self.differentiable else _apart_from_backward(operands)))
            return ref(*operands) if traced is None else traced.value  # type: ignore[no-any-return]
        # The graph may go on to overwrite an operand or the result. If not, the copies are dropped.
        copies = [x.clone() for x in operands]
        with torch.no_grad():
            traced = form(*copies)
        if traced is None:
            return ref(*operands)  # type: ignore[no-any-return]
        return _OwnBackward.apply(traced, ref, *copies)  # type: ignore[no-any-return, no-untyped-call]


def with_forms(semantics: Semantics, **fields: Any) -> WithForms:
    conventions = {f.name: getattr(semantics, f.name) for f in dataclasses.fields(Semantics)}
    return WithForms(**conventions, **fields)


def _need_gradient(operands: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in operands)


def _afresh(x: Tensor) -> Tensor:
    """`x` in disguise. AOTAutograd would merge a repeated step with the forward's, and save it."""
    return torch.neg(-x) if x.ndim else x


def _apart_from_backward(operands: list[Tensor]) -> list[Tensor]:
    """torch's own gradient formulas repeat a form's comparison of two operands."""
    if is_tracing_backward() or sum(x.ndim > 0 for x in operands) < 2:
        return operands
    return [operands[0], *map(_afresh, operands[1:])]


class _OwnBackward(torch.autograd.Function):
    """Only tracers meet this, so nothing need be saved: the partitioner chooses what to keep."""

    @staticmethod
    def forward(ctx: Any, traced: Traced, ref: Formula, *operands: Tensor) -> Tensor:
        ctx.traced, ctx.ref, ctx.operands = traced, ref, operands
        return traced.value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[2:]
        if torch.is_grad_enabled():
            # A second derivative will follow, and that is the ref's to give.
            inputs = [x for x, need in zip(ctx.operands, needed, strict=True) if need]
            found = iter(
                torch.autograd.grad(
                    ctx.ref(*ctx.operands), inputs, upstream, create_graph=True, allow_unused=True
                )
            )
            return None, None, *(next(found) if need else None for need in needed)
        with in_backward_graph():
            gradients = ctx.traced.backward(upstream, *map(_afresh, ctx.operands))
        return None, None, *(g if need else None for g, need in zip(gradients, needed, strict=True))
