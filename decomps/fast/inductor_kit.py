"""The steps of a form for Inductor, which has more than the primitives."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ...refs import prims
from ...refs.internals import known
from ...refs.prims import cast, where
from ...refs.promotion import HALVES
from ..dispatcher import Kernel, ThreadState
from .internals import fma, realized
from .kit import Kit

Reduction = Callable[[Tensor, Sequence[int]], Tensor]

_native_call = ThreadState("primrefs.native")

# Minimax fits, lowest power first. The first is exp(r) for abs(r) <= log(2) / 2, off by 3e-9.
_EXP_SERIES = (1, 1, 0.49999994, 0.166665211, 0.041668389, 0.00836872403, 0.00138145837)
_EXPM1_OVER_R_SERIES = (1, 0.499965578, 0.166263387, 0.0401498079, 0.00600462547)
_LN2_HEAD = 0.693145751953125
_SHORT_CHAIN = 8
"""The most additions in a row that a float32 sum may take."""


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


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    *lower, second, first = coefficients
    total = fma(x, first, second)
    for coefficient in reversed(lower):
        total = fma(x, total, coefficient)
    return total


def _exp_by_squaring(x: Tensor, careful: int) -> Tensor:
    """`exp(x / 128) ** 128`, for half types.

    Each squaring doubles the error: to 1e-5 near 0, or to 1e-6 if the first three are `careful`
    and keep the 1 apart. Those cost up to 1e-3 at the underflow.
    """
    series = [c / 128 ** (power + 1) for power, c in enumerate(_EXPM1_OVER_R_SERIES)]
    less_one = x * _polynomial(x, series)
    for _ in range(careful):
        less_one = less_one * (less_one + 2)
    result = less_one + 1
    for _ in range(7 - careful):
        result = result * result
    return where(x < -104, 0, result)


def _exp_by_bits(x: Tensor) -> Tensor:
    """Float32 `exp` within 1 ULP: a polynomial, times a power of two built from its bits."""
    # The power is 2**64 too large, to stay normal where the result is not. At `lowest` it is 0.
    bias, rounder = 127 + 64, 1.5 * 2**23
    lowest = -bias * math.log(2)
    x = where(x < lowest, lowest, x)
    biased = fma(x, 1 / math.log(2), rounder + bias)
    binade = biased - (rounder + bias)
    rest = fma(binade, _LN2_HEAD - math.log(2), fma(binade, -_LN2_HEAD, x))
    power = torch.bitwise_left_shift(biased.view(torch.int32), 23).view(torch.float32)
    return _polynomial(rest, [math.ldexp(c, -64) for c in _EXP_SERIES]) * power


def kit_for(graph: GraphModule) -> type[Kit]:
    """Inductor reinterprets bits in a loop over the lanes, which only 8 lanes get for free.

    AVX-512 has 16, and so has a kernel that reads a half type.
    """
    values = (node.meta.get("example_value") for node in graph.graph.nodes)
    has_halves = any(getattr(value, "dtype", None) in HALVES for value in values)
    narrow = torch.backends.cpu.get_cpu_capability() == "AVX2" and not has_halves
    return _EightLaneKit if narrow else InductorKit


class InductorKit(Kit):
    """On CPU Inductor's `exp` is a library call for each vector. Saving it pays for our guards."""

    @property
    def _on_cpu(self) -> bool:
        return self.device.type == "cpu"

    def exp(self, x: Tensor, may_cancel: bool = True) -> Tensor:
        if self._on_cpu and self.dtype in HALVES:
            return _exp_by_squaring(x, careful=3 if may_cancel else 0)
        return prims.exp(x)

    def exp2(self, x: Tensor) -> Tensor:
        return torch.exp2(x)

    def stored(self, x: Tensor) -> Tensor:
        return realized(x) if self._on_cpu else x

    def _in_chunks(self, reduce: Reduction, x: Tensor, dims: Sequence[int]) -> Tensor:
        """Reduce a long outer dimension in part. Inductor would walk each column to its end,
        and miss the cache at every step."""
        dim, length = dims[0], x.shape[dims[0]]
        outer = self._on_cpu and len(dims) == 1 and known(x.stride(dim) >= 64)
        if not (outer and known(length >= 128) and known(length % _SHORT_CHAIN == 0)):
            return x
        return reduce(x.unflatten(dim, (-1, _SHORT_CHAIN)), [dim + 1]).squeeze(dim + 1)

    def amax(self, x: Tensor, dims: Sequence[int]) -> Tensor:
        return prims.amax(self._in_chunks(prims.amax, x, dims), dims)

    def sum(self, x: Tensor, dims: Sequence[int], exact: bool = False) -> Tensor:
        """On CPU Inductor adds up to 4,096 terms in a row, which would cost float32 several ULP."""
        x = self._in_chunks(prims.sum, x, dims)
        lanes = 8 if any(known(x.stride(dim) == 1) for dim in dims) else 1
        short = known(math.prod(x.shape[dim] for dim in dims) <= _SHORT_CHAIN * lanes)
        if exact or short or not (self._on_cpu and self.dtype == torch.float32):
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


class _EightLaneKit(InductorKit):
    def exp(self, x: Tensor, may_cancel: bool = True) -> Tensor:
        if self._on_cpu and self.dtype == torch.float32:
            return _exp_by_bits(x)
        return super().exp(x, may_cancel)
