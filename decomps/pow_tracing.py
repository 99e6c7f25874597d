"""pow for a compile that replaces it both ahead of autograd and in the table.

The ref guards its operands and calls aten's pow. If the table guarded
that call again, Inductor would inline one guard into every use of the other, and take minutes.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..refs import prims
from ..refs.elementwise import Call
from ..refs.internals import beyond_reverse_mode
from ..refs.powers import Kernel as PowerKernel
from ..refs.powers import power, real_power
from ..refs.prims import all_of, any_of, isfinite, isnan, log, none_of, signbit, where
from ..refs.promotion import Operand
from ..refs.semantics import Semantics
from .dispatcher import Kernel, ThreadState
from .pow_lowering import SHORT_FORMS, lowered_kernel, lowered_pow

_guarded_call = ThreadState("primrefs.pow")


def differentiable_pow(input: Operand, exponent: Operand, *, semantics: Semantics) -> Tensor:
    # torch.func and forward mode need derivatives that only the ref itself carries.
    on_reals = real_power if beyond_reverse_mode() else _RealPower.apply
    return power("pow", (input, exponent), semantics, kernel=_announced_kernel, on_reals=on_reals)


class _RealPower(torch.autograd.Function):
    """The ref's gradient in closed form. Autograd through its guards compiles for many seconds."""

    @staticmethod
    def forward(ctx: Any, call: Call, x: Tensor, y: Tensor, kernel: PowerKernel) -> Tensor:
        result = real_power(call, x, y, kernel)
        ctx.save_for_backward(x, y, result)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, y, result = ctx.saved_tensors
        base = prims.abs(x)
        flat = all_of(
            isfinite(result), any_of(base == 0, none_of(all_of(isfinite(x), isfinite(y))))
        )
        by_x = by_y = None
        if ctx.needs_input_grad[1]:
            slope = y * torch.pow(base, y - 1)
            slope = where(signbit(result) != signbit(x), -slope, slope)
            slope = where(all_of(isnan(result), x < 0), math.nan, slope)
            by_x = where(any_of(y == 0, all_of(flat, y != 1)), 0, upstream * slope)
        if ctx.needs_input_grad[2]:
            by_y = where(flat, 0, upstream * (result * log(base)))
        return None, by_x, by_y, None


def _announced_kernel(call: Call, x: Tensor, y: Tensor) -> Tensor:
    with _guarded_call.holding(call):
        return torch.pow(x, y)


def forward_pow(input: Operand, exponent: Operand, *, semantics: Semantics) -> Tensor:
    call: Call | None = _guarded_call.get()
    if call is None or not (isinstance(input, Tensor) and isinstance(exponent, Tensor)):
        return lowered_pow(input, exponent, semantics=semantics)
    # Only the first power is the announced one. Forward mode goes on to take others.
    _guarded_call.set(None)
    return lowered_kernel(call, input, exponent)


def keeping_float_pow(decomposition: Kernel) -> Kernel:
    """The entry for `pow.Tensor_Tensor` under Inductor, whose own float pow follows C's.

    Lowering the pows of a backward graph would multiply its compile time.
    """

    def entry(input: Tensor, exponent: Tensor) -> Any:
        call: Call | None = _guarded_call.get()
        dtypes = {getattr(x, "dtype", None) for x in (input, exponent)}
        has_short_form = call is not None and call.literal(1) in SHORT_FORMS
        if has_short_form or dtypes not in ({torch.float32}, {torch.float64}):
            return decomposition(input, exponent)
        _guarded_call.set(None)
        return NotImplemented

    return entry
