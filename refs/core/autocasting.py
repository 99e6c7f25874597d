"""Autocast, for the ops that torch runs in float32 on a GPU. The losses' rule is in `loss.py`."""

import torch
from torch import Tensor

from .. import prims
from .promotion import HALVES


def autocast(x: Tensor) -> Tensor:
    """`x` as autocast hands it to a float32 op."""
    on_gpu = x.dtype in HALVES and x.device.type in ("cuda", "xpu")
    return (
        prims.cast(x, torch.float32) if on_gpu and torch.is_autocast_enabled(x.device.type) else x
    )
