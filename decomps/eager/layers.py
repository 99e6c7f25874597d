"""torch's transformer layers, which in `eval()` switch to fused kernels with other answers.

Those make NaN of a fully masked row, and read every nonzero number of a float mask as -inf.
"""

import functools
from collections.abc import Callable
from math import inf
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._ops import OpOverload

from ...refs import prims
from ...refs.compat.tensors import is_cheap_to_read
from ...refs.compat.tracing import dynamo_reads_instance_dicts
from ..compat.dispatcher import Kernel
from ..kernels.reading import surely_finite
from .scopes import in_force

ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
"""Whoever chooses this op chooses the layers too."""


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`MultiheadAttention`, as it trains. A mask of type 1 marks the padding."""
    # Self-attention has one projection, if it is given one tensor three times.
    turned = {id(x): x.transpose(0, 1) for x in (query, key, value)}
    padding, pairs = (mask, None) if mask_type == 1 else (None, mask)
    if pairs is not None and pairs.ndim == 4:
        pairs = pairs.expand(len(query), heads, -1, -1)
        pairs = pairs[0, 0] if pairs.stride()[:2] == (0, 0) else pairs.flatten(0, 1)
    projected: Any = (
        *(turned[id(x)] for x in (query, key, value)),
        width,
        heads,
        in_weight,
        in_bias,
    )
    options: Any = (
        None,
        None,
        False,
        0.0,
        out_weight,
        out_bias,
        False,
        padding,
        need_weights,
        pairs,
    )
    result, weights = F.multi_head_attention_forward(  # type: ignore[misc]
        *projected, *options, average_attn_weights=average
    )
    return result.transpose(0, 1).contiguous(), weights


def _encoder_layer(x: Tensor, *args: Any) -> Tensor:
    """`TransformerEncoderLayer`, as it trains. aten leaves out the mask if there is none."""
    attention, (gelu, norm_first, eps), weights = args[:6], args[6:9], args[9:17]
    mask, mask_type = (*args[17:], None, None)[:2]

    def attend(y: Tensor) -> Tensor:
        return _attention(y, y, y, *attention, mask, False, False, mask_type)[0]  # type: ignore[call-arg]

    def feed(y: Tensor) -> Tensor:
        return F.linear((F.gelu if gelu else F.relu)(F.linear(y, *weights[4:6])), *weights[6:])

    for step, (weight, bias) in ((attend, weights[:2]), (feed, weights[2:4])):
        norm = functools.partial(F.layer_norm, weight=weight, bias=bias, eps=eps)
        x = x + step(norm(x, x.shape[-1:])) if norm_first else norm(x + step(x), x.shape[-1:])
    return x


def _only_hides(mask: Tensor) -> bool:
    """Whether it holds just 0 and -inf, and leaves each query a key."""
    if not (is_cheap_to_read(mask) and mask.is_floating_point() and mask.numel()):
        return False
    mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
    least, greatest = mask.nan_to_num(1, inf, 0).aminmax()
    return least.item() == greatest.item() == mask.amax(-1).amin().item() == 0


def _fused_if_right(unfused: Kernel, place: int, fused: Kernel, *args: Any) -> Any:
    mask = args[place] if place < len(args) else None
    if mask is None or prims.stock(_only_hides, mask):
        result = prims.stock(fused, *args)
        values = result if isinstance(result, Tensor) else result[0]
        # A NaN in the padding spreads there, and so does a score that overflows a half type.
        if not is_cheap_to_read(values) or surely_finite(values):
            return result
    return unfused(*args)


UNFUSED: dict[OpOverload, tuple[Kernel, int]] = {
    torch.ops.aten._native_multi_head_attention.default: (_attention, 9),
    torch.ops.aten._transformer_encoder_layer_fwd.default: (_encoder_layer, 18),
}
"""With the place of the mask among the arguments."""

LAYERS: dict[OpOverload, Kernel] = {
    op: functools.partial(_fused_if_right, *unfused) for op, unfused in UNFUSED.items()
}
"""Each takes torch's kernel first, and calls other ops, for which the blocks must still hold."""


class _Switch:
    """A module's own flag for a fast path. In a block it reads as off where that is `wrong`."""

    def __init__(self, name: str, wrong: Callable[[Any], bool]) -> None:
        self._name, self._wrong = name, wrong

    def __set__(self, module: nn.Module, value: object) -> None:
        module.__dict__[self._name] = value

    def __delete__(self, module: nn.Module) -> None:
        del module.__dict__[self._name]

    def __get__(self, module: nn.Module | None, owner: object = None) -> Any:
        if module is None:
            return self
        if self._name not in module.__dict__:
            raise AttributeError(self._name)
        if torch.compiler.is_dynamo_compiling() and not dynamo_reads_instance_dicts():
            return False  # Reading the flag would come back here. The slow path is always right.
        if torch.compiler.is_compiling() or in_force.kernel(ATTENTION) is None:
            return module.__dict__[self._name]
        return not self._wrong(module) and module.__dict__[self._name]


def follow_layers() -> None:
    """No kernel is told of these faults. `torch.backends.mha` would switch every thread."""
    switches: list[tuple[type, str, Callable[[Any], bool]]] = [
        # Nested tensors leave zeros at the padded positions.
        (nn.TransformerEncoder, "use_nested_tensor", lambda encoder: True),
        (
            nn.TransformerEncoderLayer,
            "activation_relu_or_gelu",
            lambda layer: getattr(layer.activation, "approximate", "none") != "none",
        ),
    ]
    for owner, name, wrong in switches:
        setattr(owner, name, _Switch(name, wrong))
