"""Table entries that several ops share."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..differences import KnownDifference, KnownRefusal
from ..edges import ANY, Edge, any_nan
from ..oracles.cases import Case
from ..samples.draws import HALVES, Draws, special_values, twice
from ..samples.regions import Sample
from ..spec import BadCall

inf, nan = math.inf, math.nan


def use_the_ref(name: str, selected_by: str | None = None) -> str:
    """The usual cure. `selected_by` is the name that `use` should be given, if another."""
    return f'call refs.{name}, or run the code under decomps.use(ops=["{selected_by or name}"])'


FIND_THE_OVERFLOW = "an earlier op overflowed: compute it in a wider dtype, or scale its input down"


def nan_operand(*example: Any) -> Edge:
    gradient = (ANY,) * len(example)
    return Edge("an operand is NaN", any_nan, example, "The value is NaN.", nan, gradient)


def refuses(
    dtype: torch.dtype, *args: Any, error: type[Exception] = NotImplementedError
) -> BadCall:
    return BadCall(args, error, "not implemented for", dtype)


def no_complex_gradient(what: str, *example: Any) -> KnownRefusal:
    return KnownRefusal(
        f"{what} that requires a gradient",
        "torch computes the value, but has no complex derivative for this op. The ref takes it.",
        "automatic differentiation for outputs with complex dtype",
        example,
    )


CPU_SCALAR = KnownRefusal(
    "a 0-d CPU tensor beside one on another device",
    "Most of aten's elementwise ops take that, but this one refuses it. The ref takes it.",
    "same device",
    None,
    lambda *args: {x.is_cpu for x in args if isinstance(x, Tensor)} == {False, True},
)

SHAPE_MISMATCH = BadCall(([1, 2], [1, 2, 3]), RuntimeError, "must match the size")
NUMBER_OPERAND = BadCall(([1, 2], 1.0), TypeError, "expected a Tensor")
DIM_OUT_OF_RANGE = BadCall(([1, 2], 1), IndexError, "out of range")


def against_numbers(draw: Draws, *argument_lists: Sequence[Any]) -> Iterator[Sample]:
    """Special and ordinary values of the tensor operand, which `...` stands for, beside numbers."""
    x = torch.cat([twice(draw.tensor(special_values(draw.dtype))), draw.ordinary((16,), (-4, 4))])
    for args in argument_lists:
        yield Sample("special values", tuple(x if arg is ... else arg for arg in args))


def is_half(case: Case) -> bool:
    dtypes = [case.dtype, *(x.dtype for x in case.call.args if isinstance(x, Tensor))]
    return any(dtype in HALVES for dtype in dtypes)


HALF_PRECISION_BACKWARD = KnownDifference(
    "half-precision backward",
    "aten's backward rounds each step to the half type, where it can also overflow or underflow.",
    "gradient",
    is_half,
)
