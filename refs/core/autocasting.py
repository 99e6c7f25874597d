"""Autocast, for the ops that torch runs in float32 under it. On the CPU that is none of ours."""

from typing import TypeVar, cast

import torch
from torch import Tensor

from .. import prims
from .promotion import HALVES

_Operand = TypeVar("_Operand")


def autocast(x: _Operand, out: Tensor | None = None) -> _Operand:
    """`x` as autocast hands it to a float32 op. A call with `out=` is left alone, as in torch."""
    if out is not None or not isinstance(x, Tensor) or x.dtype not in HALVES:
        return x
    if x.device.type in ("cuda", "xpu") and torch.is_autocast_enabled(x.device.type):
        return cast(_Operand, prims.cast(x, torch.float32))
    return x
