"""Clamp's relatives: maximum, minimum, relu and nan_to_num."""

import math

import torch
from torch import Tensor

from .. import prims
from ..compat.tracing import may_be_differentiated
from ..core import promotion
from ..core.arguments import as_real_number
from ..core.elementwise import Call, elementwise
from ..core.promotion import BOOL, COMPLEX, FLOATS, INTEGERS, WIDE_UNSIGNED, Number
from ..prims import any_of, isnan, where
from ..semantics import STABLE, Semantics
from .ties import constant_at_tie, shared


class UnorderedDtypeError(NotImplementedError, TypeError):
    """torch raises a RuntimeError for this up to 2.14, and a TypeError in 2.16."""


def _require_order(call: Call) -> None:
    if call.dtype.is_complex:
        raise UnorderedDtypeError(f"{call.name}(): not implemented for {call.dtype}")


@elementwise(
    dtypes=BOOL + INTEGERS + FLOATS + COMPLEX,
    check=_require_order,
    selects=True,
    takes_numbers=False,
    saturates=lambda call: call.semantics._stable,
)
def _extremum(call: Call, a: Tensor, b: Tensor, *, larger: bool) -> Tensor:
    if call.dtype.is_floating_point and not may_be_differentiated(a, b):
        return extremum_value(a, b, larger)
    result = where(a > b if larger else a < b, a, b)
    if not call.dtype.is_floating_point:
        return result
    total = _sum_of_zeros(a, b, larger)
    result = where(a == b, where(a == 0, total * 0.5, shared(a, b)), result)
    return where(any_of(isnan(a), isnan(b)), math.nan, result)


def extremum_value(a: Tensor, b: Tensor, larger: bool) -> Tensor:
    """For floats, with no care for the gradient. The sum passes a NaN on."""
    plain = prims.abs(a) + prims.abs(b) > 0
    return where(plain, where(a > b if larger else a < b, a, b), _sum_of_zeros(a, b, larger))


def _sum_of_zeros(a: Tensor, b: Tensor, larger: bool) -> Tensor:
    """Of two zeros, a sum prefers +0 and a negated sum of negations prefers -0."""
    return a + b if larger else -(-a - b)


def maximum(
    input: Tensor, other: Tensor, *, out: Tensor | None = None, semantics: Semantics = STABLE
) -> Tensor:
    """The larger operand, or NaN if either is. +0 is above -0. A tie splits the gradient."""
    return _extremum("maximum", (input, other), semantics, out, larger=True)


def minimum(
    input: Tensor, other: Tensor, *, out: Tensor | None = None, semantics: Semantics = STABLE
) -> Tensor:
    """The smaller operand, or NaN if either is. -0 is below +0. A tie splits the gradient."""
    return _extremum("minimum", (input, other), semantics, out, larger=False)


@elementwise(dtypes=INTEGERS + FLOATS, selects=True)
def _relu(call: Call, x: Tensor) -> Tensor:
    zero = prims.constant(0, x)
    result = where(x < 0, zero, x)
    if not (x.is_floating_point() and may_be_differentiated(x)):
        return result
    return where(x == 0, constant_at_tie(x, zero), result)


def relu(input: Tensor, inplace: bool = False, *, semantics: Semantics = STABLE) -> Tensor:
    """0 where `input < 0`, and `input` elsewhere. The gradient at the corner is 0."""
    return relu_(input, semantics=semantics) if inplace else _relu("relu", (input,), semantics)


def relu_(input: Tensor, *, semantics: Semantics = STABLE) -> Tensor:
    """`relu`, in place."""
    return _relu.in_place("relu_", (input,), semantics)


@elementwise(
    dtypes=BOOL + INTEGERS + WIDE_UNSIGNED + FLOATS + COMPLEX,
    selects=True,
    exact_out_dtype=lambda call: True,
)
def _nan_to_num(call: Call, x: Tensor, *, values: tuple[Number | None, ...]) -> Tensor:
    values = tuple(None if n is None else as_real_number(call.name, n) for n in values)
    if x.is_complex():
        return prims.from_parts(_replace_non_finite(prims.parts(x), *values))
    return _replace_non_finite(x, *values) if x.is_floating_point() else x.clone()


def _replace_non_finite(
    x: Tensor,
    nan: Number | None = None,
    posinf: Number | None = None,
    neginf: Number | None = None,
) -> Tensor:
    largest = torch.finfo(x.dtype).max
    result = x
    for found, value, default in (
        (isnan(x), nan, 0.0),
        (x == math.inf, posinf, largest),
        (x == -math.inf, neginf, -largest),
    ):
        number = default if value is None else value
        result = where(found, promotion.convert(number, x.dtype, x.dtype, x.device), result)
    return result


def nan_to_num(
    input: Tensor,
    nan: float | None = 0.0,
    posinf: float | None = None,
    neginf: float | None = None,
    *,
    out: Tensor | None = None,
    semantics: Semantics = STABLE,
) -> Tensor:
    """`input` with NaN and infinities replaced, by default with 0 and the largest finite numbers.

    A replaced element gets a gradient of exactly 0, whatever arrives from upstream.
    """
    return _nan_to_num("nan_to_num", (input,), semantics, out, values=(nan, posinf, neginf))


def nan_to_num_(
    input: Tensor,
    nan: float | None = 0.0,
    posinf: float | None = None,
    neginf: float | None = None,
    *,
    semantics: Semantics = STABLE,
) -> Tensor:
    """`nan_to_num`, in place."""
    return _nan_to_num.in_place("nan_to_num_", (input,), semantics, values=(nan, posinf, neginf))
