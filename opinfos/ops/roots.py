"""sqrt and hypot."""

from collections.abc import Iterator

import sympy
import torch
from torch import Tensor

from ... import refs
from ..differences import KnownDifference
from ..edges import ANY, Edge, any_nan
from ..oracles.cases import Case, Scale, Situation
from ..oracles.pointwise import Pointwise
from ..samples.draws import BOOL, COMPLEX, FLOATS, INTEGERS, Draws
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
    use_the_ref,
)

_SQRT = OpSpec(
    name="sqrt",
    op=refs.sqrt,
    inplace_variant=refs.sqrt_,
    aten="torch.sqrt",
    dtypes=BOOL + INTEGERS + FLOATS + COMPLEX,
    oracle=Pointwise(lambda x: sympy.sqrt(x)),
    samples=ElementwiseSamples([(0.1, 4)]),
    bounds=Bounds(value=2, gradient=3, second=6),
    edges=[
        nan_operand([nan]),
        infinite_slope("sqrt", [0], value=lambda x: x),
        outside_domain("negative", lambda x: x < 0, -1),
        Edge(
            "the input is +inf",
            lambda x: x == inf,
            ([inf],),
            "Value and gradient are their limits.",
            value=inf,
            gradient=(0,),
        ),
        *complex_edges([0], on_cut=lambda x: x < 0, example=-4),
    ],
)


def flat_triangles(draw: Draws) -> Iterator[Sample]:
    """Points at every distance, and at every angle to an axis that the dtype can tell from 0."""
    if draw.dtype.is_floating_point:
        limits = torch.finfo(draw.dtype)
        longer = draw.magnitudes((48,), limits.smallest_normal * limits.eps, limits.max)
        shorter = longer * draw.magnitudes((48,), limits.eps, 1)
        yield Sample("whole range", (torch.cat([longer, shorter]), torch.cat([shorter, longer])))


def _hypot_scale(at: Situation) -> Scale:
    # A second derivative is a product of the sides' ratios, which may underflow, over the length.
    return Scale(at.tiny / at.value if at.quantity.kind == "second" else 0.0)


def _lost(x: Tensor) -> Tensor:
    return torch.where(x.isinf(), nan, 0).double()


def _length_out_of_range(case: Case) -> Tensor:
    length, limits = torch.hypot(*case.operands), torch.finfo(case.dtype)
    return (length < limits.smallest_normal) | (length > limits.max)


_HYPOT = OpSpec(
    name="hypot",
    op=refs.hypot,
    inplace_variant=refs.hypot_,
    aten="torch.hypot",
    dtypes=FLOATS,
    oracle=Pointwise(lambda x, y: sympy.sqrt(x**2 + y**2), scale=_hypot_scale, cancels=True),
    samples=ElementwiseSamples([(-4, 4), (-4, 4)], flat_triangles),
    bounds=Bounds(value=2, gradient=4, second=8),
    edges=[
        Edge(
            "one operand is NaN and the other infinite",
            lambda x, y: any_nan(x, y) & (x.isinf() | y.isinf()),
            ([inf], [nan]),
            "The value is NaN. torch's is inf, as in C.",
            value=nan,
            gradient=(ANY, ANY),
            convention="value",
        ),
        nan_operand([nan], [1]),
        Edge(
            "both operands are 0",
            lambda x, y: (x == 0) & (y == 0),
            ([0], [0]),
            "The value is 0, with no gradient. torch's gradient is NaN.",
            value=0,
            gradient=(0, 0),
            cure=use_the_ref("hypot"),
            harms=(0, 1),
        ),
        Edge(
            "an operand is infinite",
            lambda x, y: x.isinf() | y.isinf(),
            ([-inf, inf], [1, inf]),
            "The value is inf. The gradient of an infinite operand is NaN, as in torch.",
            value=inf,
            gradient=(lambda x, y: _lost(x), lambda x, y: _lost(y)),
        ),
    ],
    known=[
        KnownDifference(
            "gradient from the rounded result",
            "aten divides by the length, which has overflowed or is subnormal.",
            "gradient",
            _length_out_of_range,
        ),
        HALF_PRECISION_BACKWARD,
    ],
    bad_calls=[SHAPE_MISMATCH, NUMBER_OPERAND, refuses(torch.int64, [1], [1])],
)

OPS = [_SQRT, _HYPOT]
