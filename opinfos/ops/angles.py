"""acos, asin, acosh and atan2."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from ... import refs
from ..differences import KnownDifference
from ..edges import Edge
from ..oracles.cases import Case, Scale, Situation
from ..oracles.pointwise import Pointwise
from ..samples.draws import BOOL, COMPLEX, FLOATS, INTEGERS, Draws, Span
from ..samples.regions import ElementwiseSamples, Sample
from ..spec import Bounds, OpSpec
from .branches import complex_edges, infinite_slope, outside_domain
from .common import (
    HALF_PRECISION_BACKWARD,
    NUMBER_OPERAND,
    SHAPE_MISMATCH,
    inf,
    nan,
    nan_operand,
    refuses,
)
from .roots import flat_triangles


def _near_one(draw: Draws) -> Iterator[Sample]:
    if draw.dtype.is_floating_point:
        x = 1 - draw.magnitudes((48,), torch.finfo(draw.dtype).eps, 0.75)
        yield Sample("whole range", (torch.cat([x, -x[:16]]),))


def _complex_scale(at: Situation) -> Scale:
    if not at.exact.is_complex():
        return Scale()
    # A complex gradient is aten's, from 1 - z * z, which cancels near -1 and 1.
    return Scale(amplification=2 + at.slopes[0].abs() ** 2 * len(at.quantity.by))


def _square_is_lost(case: Case) -> Tensor:
    size = case.operands[0].abs()
    return ((size > 0.9) & (size < 1.1)) | (size * size > torch.finfo(case.dtype).max)


def _inverse(
    name: str,
    formula: Callable[[Any], Any],
    ordinary: Span,
    edges: Sequence[Edge],
    on_cut: Callable[[Tensor], Tensor],
) -> OpSpec:
    return OpSpec(
        name=name,
        op=getattr(refs, name),
        inplace_variant=getattr(refs, f"{name}_"),
        aten=f"torch.{name}",
        dtypes=BOOL + INTEGERS + FLOATS + COMPLEX,
        oracle=Pointwise(formula, scale=_complex_scale, cancels=True),
        samples=ElementwiseSamples([ordinary], _near_one),
        bounds=Bounds(value=2, gradient=4, second=8),
        edges=[nan_operand([nan]), *edges, *complex_edges([-1, 1], on_cut, example=-2)],
        known=[
            KnownDifference(
                "gradient from the square",
                "aten's gradient is formed from x * x, whose difference from 1 cancels near -1 "
                "and 1, and which can overflow.",
                "gradient",
                _square_is_lost,
            ),
            HALF_PRECISION_BACKWARD,
        ],
    )


def _circular(name: str, formula: Callable[[Any], Any]) -> OpSpec:
    def beyond(x: Tensor) -> Tensor:
        return x.abs() > 1

    edges = [infinite_slope(name, [-1, 1]), outside_domain("beyond -1 or 1", beyond, 2)]
    if formula(0) == 0:
        says = "The value keeps the zero's sign."
        edges.append(Edge("the input is 0", lambda x: x == 0, ([-0.0],), says, lambda x: x))
    return _inverse(name, formula, (-0.9, 0.9), edges, beyond)


_ACOSH = _inverse(
    "acosh",
    lambda x: sympy.acosh(x),
    (1.1, 5),
    [
        infinite_slope("acosh", [1], value=0),
        outside_domain("below 1", lambda x: x < 1, 0),
        Edge(
            "the input is +inf",
            lambda x: x == inf,
            ([inf],),
            "Value and gradient are their limits.",
            value=inf,
            gradient=(0,),
        ),
    ],
    on_cut=lambda x: x < 1,
)


def _atan2_scale(at: Situation) -> Scale:
    if at.quantity.kind != "second":
        return Scale()
    # Each has terms of the size of the slopes' products. On a diagonal the mixed one's cancel.
    square = at.slopes[0] ** 2 + at.slopes[1] ** 2
    return Scale(square if at.quantity.by == (0, 1) else square * at.tiny)


def _signed_angle(y: Tensor, x: Tensor) -> Tensor:
    """On an axis or at infinity, in eighths of a turn."""
    diagonal, upright = y.isinf() & x.isinf(), y.isinf()
    eighths = torch.where(diagonal, 2 - x.sign(), torch.where(upright, 2, 4 * x.signbit()))
    return (eighths * (torch.pi / 4)).copysign(y)


def _squares_out_of_range(case: Case) -> Tensor:
    length, limits = torch.hypot(*case.operands), torch.finfo(case.dtype)
    least: float = limits.smallest_normal**0.5
    return (length < least) | (length > 1 / least)


def _at_unit_distance(y: Tensor, x: Tensor) -> Tensor:
    dtype = torch.atan2(y, x).dtype
    y, x = y.to(dtype).double(), x.to(dtype).double()
    size = torch.maximum(y.abs(), x.abs()).detach()
    flat = (size == 0) | (size == inf)
    y, x, size = (torch.where(flat, 1, operand) for operand in (y, x, size))
    return torch.atan2(y / size, x / size).to(dtype)


_ATAN2 = OpSpec(
    name="atan2",
    op=refs.atan2,
    inplace_variant=refs.atan2_,
    aten="torch.atan2",
    dtypes=BOOL + INTEGERS + FLOATS,
    oracle=Pointwise(lambda y, x: sympy.atan2(y, x), scale=_atan2_scale, cancels=True),
    samples=ElementwiseSamples([(-4, 4), (-4, 4)], flat_triangles),
    bounds=Bounds(value=2, gradient=4, second=8),
    edges=[
        nan_operand([nan], [1]),
        Edge(
            "both operands are 0",
            lambda y, x: (y == 0) & (x == 0),
            ([0, -0.0], [0, -0.0]),
            "The signs of the zeros give the angle. The slope is infinite, so the gradient is 0.",
            value=_signed_angle,
            gradient=(0, 0),
        ),
        Edge(
            "an operand is infinite",
            lambda y, x: y.isinf() | x.isinf(),
            ([1, inf], [inf, -inf]),
            "The value is its limit, with no gradient. torch's gradient is NaN.",
            value=_signed_angle,
            gradient=(0, 0),
        ),
        Edge(
            "y is 0",
            lambda y, x: y == 0,
            ([0, -0.0], [-1, -1]),
            "The value has the zero's sign.",
            value=_signed_angle,
        ),
    ],
    known=[
        KnownDifference(
            "gradient from the squares",
            "aten multiplies by 1 / (x * x + y * y), which overflows or underflows long before "
            "the gradient does.",
            "gradient",
            _squares_out_of_range,
            instead=_at_unit_distance,
        ),
        KnownDifference(
            "gradient in the operands' own dtypes",
            "aten's backward squares and negates each operand before promoting it, so a narrow "
            "float is rounded and an integer wraps.",
            "gradient",
            lambda case: any(x.dtype != case.dtype for x in case.call.args),
        ),
        HALF_PRECISION_BACKWARD,
    ],
    bad_calls=[SHAPE_MISMATCH, NUMBER_OPERAND, refuses(torch.complex64, [1], [1])],
)

OPS = [
    _circular("acos", lambda x: sympy.acos(x)),
    _circular("asin", lambda x: sympy.asin(x)),
    _ACOSH,
    _ATAN2,
]
