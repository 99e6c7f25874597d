"""Export a model to ONNX with primrefs' decompositions, and run it on ONNX Runtime.

    pip install "primrefs[onnx]"
    python examples/onnx_export.py

The table alone gets the special values right. The translations here keep the last digits too,
where torch's ONNX exporter would lose them in translating a primitive.
"""

import math
from typing import Any

import torch
from onnxscript import ir
from onnxscript import opset18 as op
from onnxscript.function_libs.torch_lib.ops import common as common_ops

from primrefs import decomps, refs

aten = torch.ops.aten


def _constant(number: float, dtype: ir.DataType) -> Any:
    """The exporter's own constants pass through float32, whatever their dtype."""
    if not isinstance(number, (int, float)):
        return op.Cast(number, to=dtype)
    exact = ir.DataType.DOUBLE if isinstance(number, float) else ir.DataType.INT64
    return op.Cast(op.Constant(value=ir.tensor(number, dtype=exact)), to=dtype)


def scalar_tensor(
    s: float, dtype: int = 1, layout: str = "", device: str = "", pin_memory: bool = False
) -> Any:
    return _constant(s, ir.DataType(dtype))


def log1p(self: Any) -> Any:
    """ONNX has no log1p, and `log(1 + x)` forgets a small `x`. Scale by what the sum lost."""
    one = _constant(1, self.dtype)
    total = op.Add(self, one)
    kept = op.Sub(total, one)
    scaled = op.Mul(op.Log(total), op.Div(self, kept))
    inexact = op.Where(op.Equal(kept, self), op.Log(total), scaled)
    return op.Where(op.Not(op.Equal(total, one)), inexact, self)


def isinf(self: Any) -> Any:
    """The exporter's own casts to float32 first, where a large float64 overflows."""
    return op.Equal(
        op.Abs(op.Cast(self, to=ir.DataType.DOUBLE)), _constant(math.inf, ir.DataType.DOUBLE)
    )


def full(
    size: Any,
    fill_value: float,
    dtype: int = 1,
    layout: str = "",
    device: str = "",
    pin_memory: bool = False,
) -> Any:
    return op.Expand(_constant(fill_value, ir.DataType(dtype)), common_ops.merge_dims(size))


TRANSLATIONS = {
    aten.full.default: full,
    aten.isinf.default: isinf,
    aten.log1p.default: log1p,
    aten.scalar_tensor.default: scalar_tensor,
}


def to_onnx(
    model: torch.nn.Module, inputs: tuple[Any, ...], semantics: refs.Semantics = refs.ATEN
) -> Any:
    program = torch.export.export(model, inputs)
    program = program.run_decompositions(decomps.table(semantics=semantics))
    return torch.onnx.export(program, custom_translation_table=TRANSLATIONS, verbose=False)


def main() -> None:
    x = torch.tensor([-100.0, 0.0, 20.0])
    (result,) = to_onnx(torch.nn.LogSigmoid().eval(), (x,))(x)
    print(
        result
    )  # Without the table the first is -inf, and without the translations the last is 0.


if __name__ == "__main__":
    main()
