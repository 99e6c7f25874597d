"""sqrt and hypot, and the edges of a function whose real domain ends at a branch point."""

from collections.abc import Callable, Iterator
from math import inf, nan

import sympy
import torch
from torch import Tensor

from ... import refs
from ..differences import known
from ..edges import ANY, Edge, Rule, any_nan, at, where
from ..oracles import Case, Pointwise, Scale, Situation
from ..samples import Draws, Sample
from .common import NAN_IN_TORCH, half_precision, nan_operand, nan_where, outside_domain, spec


def infinite_slope(points: list[float], value: Rule = None) -> Edge:
    note = "The slope is infinite, so the gradient is 0."
    return at(points).gives(value, (0,), note, harms=(0,))


def complex_edges(points: list[float], on_cut: Callable[..., Tensor], example: float) -> list[Edge]:
    """`on_cut` takes the real part of a number on the real axis."""
    ends, dtype = f"{', '.join(map(str, points))} or infinite", torch.complex64
    is_end = at(points).applies
    return [
        where("a complex input is NaN", torch.isnan, [complex(nan, inf)]).gives(
            nan, ANY, convention="value", dtype=dtype
        ),
        where(f"a complex input is {ends}", lambda z: is_end(z) | z.isinf(), points).gives(
            ANY, 0, "The value is torch's, with no gradient.", dtype=dtype
        ),
        where(
            "a complex input is on the branch cut",
            lambda z: (z.imag == 0) & on_cut(z.real),
            [example],
            dtype=dtype,
        ).gives(ANY, ANY, "Value and gradient are torch's. The sign of the zero chooses the side."),
    ]


_SQRT = spec(
    refs.sqrt,
    Pointwise(lambda x: sympy.sqrt(x)),
    ulp=(2, 3, 6),
    spans=[(0.1, 4)],
    edges=[
        infinite_slope([0], value=lambda x: x),
        outside_domain("negative", lambda x: x < 0, -1),
        at([inf]).gives(inf, 0),
        *complex_edges([0], on_cut=lambda x: x < 0, example=-4),
    ],
)


def flat_triangles(draw: Draws) -> Iterator[Sample]:
    """Points at every distance, and at every angle to an axis that the dtype can tell from 0."""
    longer = draw.magnitudes((48,), draw.least, draw.max)
    shorter = longer * draw.magnitudes((48,), draw.eps, 1)
    yield Sample("whole range", (torch.cat([longer, shorter]), torch.cat([shorter, longer])))


def _hypot_scale(at: Situation) -> Scale:
    # A second derivative is a product of the sides' ratios, which may underflow, over the length.
    return Scale(at.tiny / at.value if at.quantity.kind == "second" else 0.0)


def any_infinite(x: Tensor, y: Tensor) -> Tensor:
    return x.isinf() | y.isinf()


@known("gradient", "gradient from the rounded result")
def _length_out_of_range(case: Case) -> Tensor:
    """aten divides by the length, which has overflowed or is subnormal."""
    length, limits = torch.hypot(*case.operands), torch.finfo(case.dtype)
    return (length < limits.smallest_normal) | (length > limits.max)


_HYPOT = spec(
    refs.hypot,
    Pointwise(lambda x, y: sympy.sqrt(x**2 + y**2), scale=_hypot_scale, cancels=True),
    ulp=(2, 4, 8),
    floats=flat_triangles,
    edges=[
        where(
            "one operand is NaN and the other infinite",
            lambda x, y: any_nan(x, y) & any_infinite(x, y),
            [inf],
            [nan],
        ).gives(nan, ANY, "torch's is inf, as in C.", convention="value"),
        nan_operand([nan], [1]),
        at([0], [0]).gives(0, 0, NAN_IN_TORCH, harms=(0, 1)),
        where("an operand is infinite", any_infinite, [-inf, inf], [1, inf]).gives(
            inf,
            (lambda x, y: nan_where(x.isinf()), lambda x, y: nan_where(y.isinf())),
            "The gradient of an infinite operand is NaN, as in torch.",
        ),
    ],
    known=[_length_out_of_range, half_precision],
)

OPS = [_SQRT, _HYPOT]
