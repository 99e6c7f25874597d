"""aten overloads that are a ref under another signature."""

import math

import torch
from torch import Tensor

from .. import refs
from ..refs import prims
from ..refs.core import outputs
from ..refs.ops.clamp import unchecked_hardtanh
from ..refs.semantics import Semantics


def _widened_dtype(x: Tensor, half_to_float: bool) -> torch.dtype | None:
    if half_to_float and x.device.type == "cpu":
        raise RuntimeError("softmax with half to float conversion is not supported on CPU")
    return torch.float32 if half_to_float else None


def softmax(x: Tensor, dim: int, half_to_float: bool, *, semantics: Semantics) -> Tensor:
    return refs.softmax(x, dim, _widened_dtype(x, half_to_float), semantics=semantics)


def log_softmax(x: Tensor, dim: int, half_to_float: bool, *, semantics: Semantics) -> Tensor:
    return refs.log_softmax(x, dim, _widened_dtype(x, half_to_float), semantics=semantics)


def safe_softmax(
    x: Tensor, dim: int, dtype: torch.dtype | None = None, *, semantics: Semantics
) -> Tensor:
    """Attention's softmax, which gives zeros for a fully masked row under either preset."""
    if semantics._stable:
        return refs.softmax(x, dim, dtype, semantics=semantics)
    masked = prims.sum(prims.cast(x != -math.inf, torch.float32), [dim]) == 0
    weights = refs.softmax(prims.where(masked, 0, x), dim, dtype, semantics=semantics)
    return outputs.contiguous(prims.where(masked, 0, weights))


def log_sigmoid_forward(x: Tensor, *, semantics: Semantics) -> tuple[Tensor, Tensor]:
    """The result, and the buffer that aten's own backward kernel reads on CPU."""
    result = refs.logsigmoid(x, semantics=semantics)
    if x.device.type in ("cuda", "xpu"):
        return result, torch.full((0,), 0, dtype=x.dtype, device=x.device)
    return result, outputs.contiguous(prims.exp(-prims.abs(prims.frozen(x))))


def relu6(x: Tensor, *, semantics: Semantics) -> Tensor:
    return unchecked_hardtanh(x, 0, 6, semantics=semantics)


def exponential(
    x: Tensor, lambd: float = 1.0, *, generator: torch.Generator | None = None, semantics: Semantics
) -> Tensor:
    return refs.exponential_like(x, lambd, generator=generator)
