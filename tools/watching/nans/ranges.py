"""Whether a tensor is finite, found without making the host wait for an accelerator."""

import cmath
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...compat import every_op

READ_AT_ONCE = {"cpu"}
"""On other devices a read would stall the host, so results wait, and are read in batches."""


def has_range(x: Tensor) -> bool:
    """Whether `x` could hold a NaN that we can read."""
    is_real_enough = x.is_floating_point() or x.is_complex()
    return is_real_enough and x.itemsize > 1 and every_op.is_dense(x) and x.numel() > 0


def is_read_at_once(x: Tensor) -> bool:
    return x.device.type in READ_AT_ONCE


def is_plainly_finite(x: Tensor) -> bool:
    """The quickest test that there is. A sum may overflow, so False says nothing."""
    return is_read_at_once(x) and cmath.isfinite(x.detach().sum().item())


def extremes(x: Tensor) -> Tensor:
    """The least and the greatest element, which are NaN if any is."""
    x = x.detach()
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    if not x.is_contiguous():  # `aminmax` would copy it.
        x = x.permute(sorted(range(x.ndim), key=x.stride, reverse=True))
    return torch.stack(x.aminmax())


def non_finite(ranges: Sequence[Tensor]) -> list[set[float]]:
    """Which of NaN, inf and -inf each of `extremes` shows. This waits once for each device."""
    found: list[set[float]] = [set() for _ in ranges]
    for device, dtype in {(x.device, x.dtype) for x in ranges}:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)  # They may come from several streams.
        places = [i for i, x in enumerate(ranges) if (x.device, x.dtype) == (device, dtype)]
        for i, ends in zip(places, torch.stack([ranges[i] for i in places]).tolist(), strict=True):
            found[i] = {math.nan if math.isnan(v) else v for v in ends if not math.isfinite(v)}
    return found
