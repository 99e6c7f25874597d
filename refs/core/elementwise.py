"""The decorator that makes an elementwise op out of a formula."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import prims
from ..compat.tracing import is_symbolic
from ..semantics import Semantics, require_semantics
from . import outputs, promotion
from .arguments import as_operand, common_device, require_dtype, require_tensor
from .promotion import Operand


@dataclass(frozen=True)
class Call:
    """What a formula may know about a call, besides the values of its operands."""

    name: str
    semantics: Semantics
    dtype: torch.dtype
    """The dtype of the result."""
    operands: Sequence[Operand]
    """The operands as the caller gave them."""
    is_number: Sequence[bool]

    def literal(self, position: int) -> complex | None:
        """The operand in the result's dtype, if it is a number that is known while tracing."""
        operand = self.operands[position]
        if isinstance(operand, (int, float, complex)) and not is_symbolic(operand):
            return promotion.fit_number(operand, self.dtype)
        return None


def _reads_as_number(operand: Operand) -> bool:
    return not isinstance(operand, Tensor) or (operand.ndim == 0 and not operand.requires_grad)


def _never(call: Call) -> bool:
    return False


@dataclass(frozen=True, kw_only=True)
class elementwise:
    """Declares all of an elementwise op but its mathematics.

    The formula is called as `formula(call, *operands, **parameters)`. Its operands are tensors
    of one dtype on one device, rounded to the result's dtype. They broadcast as they meet.
    """

    dtypes: Sequence[torch.dtype]
    """The result dtypes that aten has a kernel for."""
    integers_to_float: bool = False
    selects: bool = False
    """The formula only picks among its operands, so half types need no float32."""
    takes_numbers: bool = True
    takes_number_first: bool = False
    scalars_together: bool = False
    """After the input, aten takes all tensors or all numbers. Beside a number, torch reads a
    0-d tensor that needs no gradient as a number too."""
    check: Callable[[Call], None] | None = None
    """Raises the op's own argument errors."""
    saturates: Callable[[Call], bool] = _never
    contiguous: Callable[[Call], bool] = _never
    exact_out_dtype: Callable[[Call], bool] = _never

    def __call__(self, formula: Callable[..., Tensor]) -> "ElementwiseOp":
        return ElementwiseOp(self, formula)


@dataclass(frozen=True)
class ElementwiseOp:
    rules: elementwise
    formula: Callable[..., Tensor]

    def __call__(
        self,
        name: str,
        operands: Sequence[Operand],
        semantics: Semantics,
        out: Tensor | None = None,
        **parameters: Any,
    ) -> Tensor:
        call = self._describe(name, operands, semantics)
        result = self._evaluate(call, parameters)
        return outputs.write_out(name, result, out, self.rules.exact_out_dtype(call))

    def in_place(
        self, name: str, operands: Sequence[Operand], semantics: Semantics, **parameters: Any
    ) -> Tensor:
        input = operands[0]
        require_tensor(name, input)
        assert isinstance(input, Tensor)
        operands = outputs.kept_for_backward(operands)
        result = self._evaluate(self._describe(name, operands, semantics), parameters)
        return outputs.write_in_place(name, result, input)

    def _describe(self, name: str, given: Sequence[Operand], semantics: Semantics) -> Call:
        require_semantics(semantics)
        operands = [as_operand(name, x) for x in given]
        number_first = self.rules.takes_number_first and not isinstance(operands[0], Tensor)
        require_tensor(name, operands[1 if number_first else 0])
        for operand in () if self.rules.takes_numbers else operands:
            require_tensor(name, operand)
        is_number = [not isinstance(x, Tensor) for x in operands]
        if self.rules.scalars_together and any(is_number):
            is_number[1:] = [_reads_as_number(x) for x in operands[1:]]
        dtype = promotion.result_dtype(operands, is_number)
        if self.rules.integers_to_float:
            dtype = promotion.floating(dtype)
        require_dtype(name, dtype, self.rules.dtypes)
        call = Call(name, semantics, dtype, operands, is_number)
        if self.rules.check is not None:
            self.rules.check(call)
        return call

    def _evaluate(self, call: Call, parameters: dict[str, Any]) -> Tensor:
        tensors = [x for x in call.operands if isinstance(x, Tensor)]
        device = common_device(call.name, tensors)
        dtype = call.dtype if self.rules.selects else promotion.widened(call.dtype)
        saturate = self.rules.saturates(call)
        operands = [
            promotion.convert(x, dtype, call.dtype, device, saturate) for x in call.operands
        ]
        formula = call.semantics._formula(self.formula, call.dtype)
        result = prims.cast(formula(call, *operands, **parameters), call.dtype)
        if self.rules.contiguous(call):
            return outputs.contiguous(result)
        if len([x for x in tensors if x.ndim > 0]) < 2:
            return result
        if device.type == "cpu":
            # CPU kernels copy an operand of another dtype first, and follow the copy's strides.
            tensors = [
                given if given.dtype == call.dtype else converted
                for given, converted in zip(call.operands, operands, strict=True)
                if isinstance(given, Tensor)
            ]
        return outputs.strided_like(result, tensors)
