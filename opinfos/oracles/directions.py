"""The cotangents and tangents in which a sample is differentiated.

They have mixed signs, up to 24 bits of mantissa and a size from 2**-21 to 2**17, with a narrower
range in float16 and under broadcasting. At a point that is not `is_moderate` they are 1 or -1.

In most rows of an op over a dimension they pick one element, so that a lost tail shows. In every
second row of up to 65 moderate values they are dense, with a few zeros. A derivative in a dense
row is judged in the ULP of its terms' total size. A scaled direction scales the unit of error,
but never below the ULP of the product.
"""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

_BINADES = (1, -1, 0, 3, -2, 17, 0, -20, 2, -5, 9)
"""From a mean over a million elements to a loss scale. Their number is prime, to fit no shape."""
_GOLDEN = (5**0.5 - 1) / 2


def signs(shape: Sequence[int], phase: int = 0) -> Tensor:
    """Every third is negative. With no `phase` that includes the first."""
    return torch.where(_positions(shape, phase) % 3 == 0, -1.0, 1.0).double()


def powers_of_two(shape: Sequence[int], dtypes: Sequence[torch.dtype], phase: int = 0) -> Tensor:
    """Small and large, but with room left in the range of each dtype."""
    binades = torch.tensor(_BINADES, dtype=torch.float64)
    if torch.float16 in dtypes:
        binades = binades.clamp(-3, 3)
    return binades.exp2()[_positions(shape, phase) % len(_BINADES)]


def fractions(shape: Sequence[int], dtypes: Sequence[torch.dtype], phase: int = 0) -> Tensor:
    """From a half to 1, with every bit that float32 and each dtype can hold."""
    eps = max(torch.finfo(dtype).eps for dtype in (*dtypes, torch.float32))
    spread = (_positions(shape, phase) + 1).double() * _GOLDEN % 1
    return ((1 + spread) / eps).round() * (eps / 2)


def _positions(shape: Sequence[int], phase: int) -> Tensor:
    return torch.arange(phase, phase + torch.Size(shape).numel()).view(shape)


def is_moderate(x: Tensor, least: float = 2.0**-6) -> Tensor:
    """Where a scaled direction takes no step of a derivative out of range.

    Elsewhere a sound backward can overflow or underflow, by the order of its products alone.
    """
    size = x.abs()
    return ((size >= least) & (size <= 8)) | (size == 0) | ~x.isfinite()


def second_occurrences(rows: Tensor) -> Tensor:
    """The rows of a matrix that repeat one earlier row.

    They get an upstream of zero, which so hides no derivative: the first has shown it.
    """
    seen = Counter[bytes]()
    found = []
    for row in rows.contiguous().numpy():
        seen[key := row.tobytes()] += 1
        found.append(seen[key] == 2)
    return torch.tensor(found, dtype=torch.bool)
