"""`softshrink` and `hardshrink`, which torch's tracers take apart before autograd sees them."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from ..compat.dispatcher import Kernel


def _with_corners(stock: Kernel, x: Tensor, lambd: Any = 0.5) -> Tensor:
    """torch's `where` would pass for a mask at the corners. `hardtanh` shows that it is none."""
    result: Tensor = stock(x, lambd)
    if not (torch.is_grad_enabled() and x.requires_grad):
        return result
    gap = torch.where(x < 0, -x, x) - lambd
    zeros: Tensor = torch.ops.aten.hardtanh.default(torch.where(gap == 0, gap, 1), 0, 0)
    return result - zeros


SHRINKS: dict[OpOverload, Kernel] = dict.fromkeys(
    (torch.ops.aten.softshrink.default, torch.ops.aten.hardshrink.default), _with_corners
)
"""Each takes torch's kernel first."""
