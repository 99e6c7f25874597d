"""Clamp's relatives: maximum, minimum, relu and nan_to_num."""

from math import inf, nan

import torch
from torch import Tensor

from .. import prims
from ..core import Call, elementwise, quirk, variant
from ..core.arguments import UnorderedDtypeError, as_real_number
from ..core.promotion import BOOL, COMPLEX, FLOATS, INTEGERS, WIDE_UNSIGNED, scalar_like
from ..prims import any_of, isnan, where
from .ties import constant_at_tie, shared

_ORDERED = BOOL + INTEGERS + FLOATS


@elementwise(aten="maximum", dtypes=_ORDERED, selects=True)
def maximum(input: Tensor, other: Tensor) -> Tensor:
    """The larger operand, or NaN if either is. +0 is above -0. A tie splits the gradient."""
    larger = where(input > other, input, other)
    return _with_ties(larger, input, other, input + other) if input.is_floating_point() else larger


@elementwise(aten="minimum", dtypes=_ORDERED, selects=True)
def minimum(input: Tensor, other: Tensor) -> Tensor:
    """The smaller operand, or NaN if either is. -0 is below +0. A tie splits the gradient."""
    least = where(input < other, input, other)
    return (
        _with_ties(least, input, other, -(-input - other)) if input.is_floating_point() else least
    )


def _with_ties(winner: Tensor, a: Tensor, b: Tensor, total: Tensor) -> Tensor:
    """Of two zeros, the sum `total` prefers +0, or -0 if it is a negated sum of negations."""
    result = where(a == b, where(a == 0, total * 0.5, shared(a, b)), winner)
    return where(any_of(isnan(a), isnan(b)), nan, result)


@elementwise(
    aten="relu",
    group="activations",
    dtypes=INTEGERS + FLOATS,
    selects=True,
    drops=lambda input, **_: {"input": input < 0},
    inplace=True,
    inplace_flag=True,
)
def relu(input: Tensor) -> Tensor:
    """0 where `input < 0`, and `input` elsewhere. The gradient at the corner is 0."""
    zero = prims.constant(0, input)
    result = where(input < 0, zero, input)
    if not input.is_floating_point():
        return result
    return where(input == 0, constant_at_tie(input, zero), result)


@elementwise(
    aten="nan_to_num",
    dtypes=_ORDERED + WIDE_UNSIGNED + COMPLEX,
    selects=True,
    inplace=True,
    exact_out_dtype=True,
)
def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """`input` with NaN and infinities replaced, by default with 0 and the largest finite numbers.

    A replaced element gets a gradient of exactly 0, whatever arrives from upstream.
    """
    largest, result = torch.finfo(input.dtype).max, input
    for found, given, default in (
        (isnan(input), nan, 0.0),
        (input == inf, posinf, largest),
        (input == -inf, neginf, -largest),
    ):
        number = default if given is None else given
        result = where(found, scalar_like(number, input), result)
    return result


@variant(nan_to_num, when=lambda call: not call.dtype.is_floating_point)
def _part_by_part(input: Tensor, *replacements: float | None) -> Tensor:
    if not input.is_complex():
        return input.clone()
    return prims.from_parts(nan_to_num.definition(prims.parts(input), *replacements))


@quirk(maximum, minimum)
def _needs_an_order(call: Call) -> None:
    if call.dtype in COMPLEX:
        raise UnorderedDtypeError(f"{call.name}(): not implemented for {call.dtype}")
    call.saturates = call.semantics.out_of_range == "saturate"


@quirk(nan_to_num)
def _replacements_are_real(call: Call) -> None:
    for name in ("nan", "posinf", "neginf"):
        if call.arguments[name] is not None:
            call.arguments[name] = as_real_number(call.name, call.arguments[name])
