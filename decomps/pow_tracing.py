"""pow for a compile that replaces it both ahead of autograd and in the table.

The ref guards its operands and calls aten's pow, for torch's gradient formula. If the table guarded
that call again, Inductor would inline one guard into every use of the other, and take minutes.
"""

import torch
from torch import Tensor

from ..refs.elementwise import Call
from ..refs.powers import power
from ..refs.promotion import Operand
from ..refs.semantics import Semantics
from .dispatcher import ThreadState
from .pow_lowering import lowered_kernel, lowered_pow

_guarded_call = ThreadState("primrefs.pow")


def differentiable_pow(input: Operand, exponent: Operand, *, semantics: Semantics) -> Tensor:
    return power("pow", (input, exponent), semantics, kernel=_announced_kernel)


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
