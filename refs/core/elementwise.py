"""The signature of an elementwise op."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .. import prims
from . import outputs, promotion
from .call import Call
from .op import Signature


@dataclass(frozen=True, kw_only=True)
class elementwise(Signature):
    """The definition's operands are tensors of one dtype on one device, rounded to the result's.

    They broadcast as they meet.
    """

    selects: bool = False
    """The definition only picks among its operands, so half types need no float32."""

    def is_selection(self) -> bool:
        return self.selects

    def evaluate(self, call: Call, compute: Callable[[dict[str, Any]], Tensor]) -> Tensor:
        device, given = call.device(), call.arguments
        dtype = call.dtype if self.selects else promotion.widened(call.dtype)
        converted = {
            name: promotion.convert(given[name], dtype, call.dtype, device, call.saturates)
            for name in call.operands
        }
        result = prims.cast(compute({**given, **converted}), call.dtype)
        if call.contiguous:
            return outputs.contiguous(result)
        shaped = [n for n in call.operands if isinstance(given[n], Tensor) and given[n].ndim > 0]
        if len(shaped) < 2:
            return result
        # CPU kernels copy an operand of another dtype first, and follow the copy's strides.
        copies = device.type == "cpu"
        followed = [
            converted[name] if copies and given[name].dtype != call.dtype else given[name]
            for name in shaped
        ]
        return outputs.strided_like(result, followed)
