"""One call of an op, and what can be learnt from it once its result has turned out not finite."""

import cmath
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from torch._ops import OpOverload

from ....refs.compat.nodes import Node
from ...compat import autograd, every_op
from ..advice.recording import Op, mapped
from ..advice.replay import widened
from ..blame import Site
from ..report import Phase


class Formula(NamedTuple):
    """A backward node as it runs."""

    node: Node
    upstream: Tensor | None


@dataclass(eq=False)
class Call:
    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operands: list[Tensor]
    before: Sequence[Tensor | None]
    """Each operand as the op read it, or None if the op has overwritten it."""
    site: Site
    step: int
    phase: Phase
    formula: Formula | None
    forward: Site | None
    """For a line that runs in a backward pass, the forward line that it serves."""
    written: list[Tensor]
    recorded: Op | None = None

    def as_read(self) -> dict[int, Any]:
        """`before`, by each operand's id."""
        return dict(zip(map(id, self.operands), self.before, strict=True))


def constants(call: Call) -> list[float]:
    """The infinities and NaN among the call's Python numbers."""
    numbers = [x for x in (*call.args, *call.kwargs.values()) if isinstance(x, float)]
    return [x for x in numbers if not math.isfinite(x)]


def broadcasts(x: Tensor, to: Tensor) -> bool:
    sizes = zip(reversed(x.shape), reversed(to.shape), strict=False)
    return x.ndim <= to.ndim and all(m in (1, n) for m, n in sizes)


def wide_enough(call: Call, dtype: torch.dtype) -> torch.dtype | None:
    """Found by running the op again."""
    schema = every_op.schema(call.op)
    if schema.is_input or call.op.namespace != "aten" or any(x is None for x in call.before):
        return None
    as_read = call.as_read()

    for wide in (torch.float32, torch.float64):
        if dtype.is_floating_point and wide.itemsize > dtype.itemsize:
            given = mapped(lambda x: as_read.get(id(x), x), (call.args, call.kwargs))
            given = mapped(lambda x: x.clone() if isinstance(x, Tensor) else x, given)
            args, kwargs = mapped(functools.partial(widened, wide=wide), given)
            try:
                again = call.op(*args, **kwargs)
            except (RuntimeError, TypeError):
                return None
            results = every_op.tensors_in([args if again is None else again])
            if all(x.isfinite().all() for x in results):
                return wide
    return None


def show(call: Call, result: Tensor, where: Tensor) -> tuple[float, str]:
    """The result at the first element of `where`, and the call as it was made there."""
    index = tuple(int(i) for i in numpy.unravel_index(int(where.byte().argmax()), result.shape))
    as_read = call.as_read()

    def operand(x: Tensor | None, lines_up: bool) -> str:
        if x is None:
            return "overwritten"
        if x.numel() == 1 or (lines_up and broadcasts(x, result)):
            return _number((x if x.numel() == 1 else x.expand(result.shape)[index]).item())
        if x.numel() <= 4 or x.is_complex():
            first = ", ".join(map(_number, x.flatten()[:4].tolist()))
            return f"{_shape(x)} holding {first or 'nothing'}"
        if x.isnan().any():
            return f"{_shape(x)} with {int(x.isnan().sum())} nan"
        there = f", here {_number(x[index].item())}" if x.shape == result.shape else ""
        return f"{_shape(x)} from {_number(x.min().item())} to {_number(x.max().item())}{there}"

    schema = every_op.schema(call.op)
    operands = [
        operand(as_read[id(x)], schema.is_pointwise) if isinstance(x, Tensor) else _number(x)
        for argument in call.args
        for x in (argument if isinstance(argument, list) else [argument])
        if id(x) in as_read or (schema.is_pointwise and isinstance(x, int | float))
    ]
    value = result[index].item()
    text = f"{schema.name}({'; '.join(operands[:6])}) = {_number(value)}"
    given: dict[str, Tensor | None] = {}
    if call.formula is not None and call.forward is None:
        # The ops of torch's own formula would mean nothing to the reader.
        node, upstream = call.formula
        given = {**({} if call.site.is_derived else autograd.saved_by(node)), "upstream": upstream}
        order = "a higher derivative" if call.site.is_derived else "the gradient"
        text = f"{order} of {call.site.op or autograd.op_of(node)} meets {_number(value)}"
    text += f" at {list(index)} of {_shape(result)}" if index else f" in {_shape(result)}"
    shown = [
        f"{name} {operand(x, schema.is_pointwise)}"
        for name, tensor in given.items()
        if tensor is not None and (x := every_op.elements_of(tensor)) is not None
    ]
    text += f", with {'; '.join(shown[-4:])}" * bool(shown)
    return math.nan if cmath.isnan(value) else math.copysign(math.inf, value.real), text


def _number(x: complex) -> str:
    return f"{x:.9g}" if 0 < abs(abs(x) - 1) < 1e-5 else f"{x:.6g}"


def _shape(x: Tensor) -> str:
    return str(x.dtype).removeprefix("torch.") + str(list(x.shape)) * bool(x.ndim)
