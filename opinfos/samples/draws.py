"""Seeded and special values of a dtype, and the layouts to put them in."""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

BOOL = (torch.bool,)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)
COMPLEX = (torch.complex64, torch.complex128)

LENGTHS = (7, 16, 17, 31, 65)
"""Around the widths of vector registers, where kernels switch to a scalar tail."""

Span = tuple[float, float]


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def build_args(args: Sequence[Any], dtype: torch.dtype, device: Any = "cpu") -> tuple[Any, ...]:
    """Arguments from their notation in a table: each list becomes a tensor."""
    return tuple(
        torch.tensor(x, dtype=dtype, device=device) if isinstance(x, list) else x for x in args
    )


def special_values(dtype: torch.dtype) -> list[Any]:
    """The values at which ops change their behaviour. The first nine are the most telling."""
    if dtype == torch.bool:
        return [False, True]
    if not is_inexact(dtype):
        whole = torch.iinfo(dtype)
        ends = [whole.max, whole.min]
        values = [0, 1, -1, 2, *ends, 3, -2, 7, -3, whole.max - 1, whole.bits - 1, 39]
        return list(dict.fromkeys(x for x in values if x >= whole.min))
    inf, nan = math.inf, math.nan
    if dtype.is_complex:
        return [0j, 1 + 0j, -1 + 0j, 1j, 2 + 0j, 0.5 - 2j, *map(complex, (nan, inf, -inf))]
    limits = torch.finfo(dtype)
    tiny, least = limits.smallest_normal, limits.smallest_normal * limits.eps
    telling = [nan, inf, -inf, 0.0, -0.0, 1.0, -1.0, limits.max, least]
    return [*telling, 0.5, -0.5, 2.0, -2.0, 3.0, -3.0, -limits.max, tiny, -tiny, -least]


def twice(points: Tensor) -> Tensor:
    """The second occurrence of a point or a row meets an upstream gradient of zero."""
    return torch.cat([points, points]) if is_inexact(points.dtype) else points


class Draws:
    """Values of one dtype. They are drawn on the CPU, so that every device gets the same ones."""

    def __init__(self, name: str, dtype: torch.dtype, seed: int) -> None:
        self.dtype, self.seed = dtype, seed
        self._generator = torch.Generator().manual_seed(
            zlib.crc32(f"{name} {dtype} {seed}".encode())
        )
        limits = torch.finfo(dtype if is_inexact(dtype) else torch.float32)
        self.max, self.eps, self.tiny = limits.max, limits.eps, limits.smallest_normal
        self.least = self.tiny * self.eps
        """The smallest subnormal number."""

    def tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=self.dtype, device="cpu")

    def uniform(self, shape: Sequence[int], span: Span) -> Tensor:
        """Float64 draws."""
        unit = torch.rand(shape, dtype=torch.float64, generator=self._generator, device="cpu")
        return span[0] + unit * (span[1] - span[0])

    def ordinary(
        self, shape: Sequence[int], span: Span = (-4, 4), dtype: torch.dtype | None = None
    ) -> Tensor:
        dtype = dtype or self.dtype
        if dtype == torch.bool:
            return self.uniform(shape, (0, 1)) > 0.5
        x = self.uniform(shape, span)
        if dtype.is_complex:
            return torch.complex(x, self.uniform(shape, (-1.2, 1.2))).to(dtype)
        return (x if dtype.is_signed else x.abs()).to(dtype)

    def magnitudes(self, shape: Sequence[int], low: float, high: float) -> Tensor:
        """Spread evenly over the binades from `low` to `high`, with either sign."""
        sizes = self.uniform(shape, (math.log2(low), math.log2(high))).exp2().clamp(low, high)
        return (sizes * self.uniform(shape, (-0.6, 1)).sign()).to(self.dtype)

    def offsets(self, shape: Sequence[int]) -> Tensor:
        """Up to sizes that swallow an ordinary value."""
        return self.magnitudes(shape, 8, min(self.max / 2, 64 / self.eps))

    def gaps(self, count: int, length: int, tops: Sequence[float]) -> Tensor:
        """Rows with one of `tops`, and gaps below it up to those whose weight underflows."""
        rows = self.uniform((count, 1), (0, 1)) ** 2 * math.log(self.least)
        rows = rows + self.uniform((count, length), (-3, 0))
        rows[:, 1] = self.among((count,), torch.tensor(tops))
        return rows.to(self.dtype)

    def among(self, shape: Sequence[int], values: Tensor) -> Tensor:
        return values[self.uniform(shape, (0, len(values))).long()]


Layout = Callable[[Tensor], Tensor]


def reversed_dims(x: Tensor) -> Tensor:
    order = list(reversed(range(x.ndim)))
    return x.permute(order).contiguous().permute(order)


def with_gaps(x: Tensor) -> Tensor:
    return torch.stack([torch.zeros_like(x), x], dim=-1)[..., 1]


def expanded(x: Tensor) -> Tensor:
    return x[:1].expand(x.shape)


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)
