"""The steps of a form for Inductor, which has more than the primitives."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...refs import prims
from ...refs.prims import cast, where
from ...refs.promotion import HALVES
from ..dispatcher import Kernel, ThreadState
from .internals import fma
from .kit import Kit

_native_call = ThreadState("primrefs.native")

# exp(r) for |r| <= log(2) / 2, lowest power first: minimax fits, off by 3e-9 and by 5e-6.
_FLOAT32_SERIES = (1, 1, 0.49999994, 0.166665211, 0.041668389, 0.00836872403, 0.00138145837)
_HALF_SERIES = (1, 1, 0.5000512, 0.167535484, 0.0412775949)
_LN2_HEAD = 0.693145751953125
_UNDERFLOW = -110.0
_HEADROOM = 64
"""The power of two is built this much too large, so that it is normal where the result is not."""


def is_native_call() -> bool:
    """Whether the kit is asking for Inductor's own op, so that no hook or table may replace it."""
    return _native_call.get() is not None


def declining_native_calls(decomposition: Kernel) -> Kernel:
    def entry(*args: Any, **kwargs: Any) -> Any:
        return NotImplemented if is_native_call() else decomposition(*args, **kwargs)

    return entry


def _native(op: Callable[..., Tensor], *args: Any) -> Tensor:
    with _native_call.holding(True):
        return op(*args)


class InductorKit(Kit):
    @property
    def _on_cpu(self) -> bool:
        return self.device.type == "cpu"

    def exp(self, x: Tensor) -> Tensor:
        """Written out, because on CPU Inductor's `exp` is a call into a library for each vector.

        The call costs more than the arithmetic, and the saving pays for our guards.
        """
        if not (self._on_cpu and x.dtype == torch.float32):
            return prims.exp(x)
        x = where(x < _UNDERFLOW, _UNDERFLOW, x)
        binade = torch.round(x * (1 / math.log(2)))
        if self.dtype in HALVES:
            series, rest = _HALF_SERIES, fma(binade, -math.log(2), x)
        else:
            series = _FLOAT32_SERIES  # type: ignore[assignment]
            rest = fma(binade, _LN2_HEAD - math.log(2), fma(binade, -_LN2_HEAD, x))
        *lower, second, first = (math.ldexp(c, -_HEADROOM) for c in series)
        total = fma(rest, first, second)
        for coefficient in reversed(lower):
            total = fma(rest, total, coefficient)
        bits = fma(binade, 2.0**23, (127 + _HEADROOM) * 2.0**23)
        return total * cast(bits, torch.int32).view(torch.float32)

    def exp2(self, x: Tensor) -> Tensor:
        return torch.exp2(x)

    def sum(self, x: Tensor, dims: Sequence[int]) -> Tensor:
        """On CPU Inductor adds up to 4,096 terms in a row, which would cost float32 several ULP."""
        if not (self._on_cpu and self.dtype == torch.float32):
            return prims.sum(x, dims)
        return cast(prims.sum(cast(x, torch.float64), dims), x.dtype)

    def pow(self, x: Tensor, y: Tensor, base: complex | None) -> Tensor | None:
        if base == 2:
            return torch.exp2(y)
        # For a half type, exp and log are accurate enough and twice as fast.
        return None if self.dtype in HALVES else _native(torch.pow, x, y)

    @property
    def has_scans(self) -> bool:
        return self.device.type in ("cpu", "cuda")

    def logcumsumexp(self, x: Tensor, dim: int) -> Tensor:
        return _native(torch.logcumsumexp, x, dim)
