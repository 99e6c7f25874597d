"""xlogy, xlog1py and entr."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from sympy import log
from sympy.codegen.cfunctions import log1p
from torch import Tensor

from ... import refs
from ..edges import ANY, Edge
from ..oracles.cases import Scale, Situation
from ..oracles.pointwise import Pointwise
from ..samples.draws import BOOL, FLOATS, INTEGERS, Draws
from ..samples.regions import ElementwiseSamples, Sample
from ..spec import BadCall, Bounds, OpSpec
from .common import (
    HALF_PRECISION_BACKWARD,
    SHAPE_MISMATCH,
    against_numbers,
    inf,
    nan,
    nan_operand,
    refuses,
    use_the_ref,
)


def _numbers(draw: Draws) -> Iterator[Sample]:
    yield from against_numbers(draw, (..., 0), (..., -1.0), (..., 2.5), (0, ...), (1.5, ...))


def _times_log(
    name: str,
    formula: Callable[[Any, Any], Any],
    logarithm: Callable[[Tensor], Tensor],
    pole: int,
    **options: Any,
) -> OpSpec:
    def scale(at: Situation) -> Scale:
        # 1 / y is subnormal for the largest y, and is then multiplied by x.
        return Scale(at.tiny * (at.operands[0].abs() if 1 in at.quantity.by else 0))

    def slope_in_y(x: Tensor, y: Tensor) -> Tensor:
        return torch.where(y == inf, 0, x / (y - pole if pole else y))

    return OpSpec(
        name=name,
        op=getattr(refs, name),
        dtypes=BOOL + INTEGERS + FLOATS,
        oracle=Pointwise(formula, scale=scale),
        samples=ElementwiseSamples([(-4, 4), (pole + 1.1, 5)], _numbers),
        bounds=Bounds(value=3, gradient=3, second=6),
        edges=[
            nan_operand([0], [nan]),
            Edge(
                f"x is 0 and y is {pole}",
                lambda x, y: (x == 0) & (y == pole),
                ([0], [pole]),
                "The value is 0, with no gradient. torch's gradient for y is NaN.",
                value=0,
                gradient=(0, 0),
                cure=use_the_ref(name),
                harms=(1,),
            ),
            Edge(
                f"x is 0, and y is below {pole} or infinite",
                lambda x, y: (x == 0) & ((y < pole) | (y == inf)),
                ([0, 0], [-2, inf]),
                "The value is 0, with no gradient.",
                value=0,
                gradient=(0, 0),
            ),
            Edge(
                "x is 0 and the logarithm finite",
                lambda x, y: x == 0,
                ([0], [3]),
                "The value is +0. The gradient for x is the logarithm.",
                value=0,
            ),
            Edge(
                "the product is undefined",
                lambda x, y: (x * logarithm(y)).isnan(),
                ([1, inf], [-2, pole + 1]),
                "The value is NaN.",
                value=nan,
                gradient=(ANY, ANY),
            ),
            Edge(
                f"y is {pole} and x is not 0",
                lambda x, y: (y == pole) & (x != 0),
                ([1], [pole]),
                "The value is infinite, and so are the gradients.",
                value=lambda x, y: x * -inf,
                gradient=(-inf, slope_in_y),
                second={(0, 0): 0},
                cure=f"keep y above {pole}, as with refs.clamp_min",
                harms=(0, 1),
            ),
            Edge(
                "an operand is infinite",
                lambda x, y: x.isinf() | y.isinf(),
                ([inf, 1], [2, inf]),
                "The value is infinite. The gradients are their limits, and 0 for an infinite y.",
                value=lambda x, y: x * logarithm(y),
                gradient=(lambda x, y: logarithm(y), slope_in_y),
                second={(0, 0): 0, (0, 1): lambda x, y: slope_in_y(torch.ones_like(x), y)},
            ),
        ],
        bad_calls=[
            SHAPE_MISMATCH,
            BadCall((1, 2), TypeError, "expected a Tensor"),
            refuses(torch.complex64, [1], [1]),
        ],
        **options,
    )


_ENTR = OpSpec(
    name="entr",
    op=refs.entr,
    aten="torch.special.entr",
    aten_name="special_entr",
    dtypes=BOOL + INTEGERS + FLOATS,
    # The slope, -1 - log(x), cancels near 1 / e.
    oracle=Pointwise(
        lambda x: -x * log(x), scale=lambda at: Scale(float(len(at.quantity.by) == 1))
    ),
    samples=ElementwiseSamples([(0.05, 3)]),
    bounds=Bounds(value=3, gradient=3, second=6),
    edges=[
        nan_operand([nan]),
        Edge(
            "the input is 0",
            lambda x: x == 0,
            ([0],),
            "The value is 0. Its slope is infinite, so the gradient is 0.",
            value=0,
            gradient=(0,),
            cure=use_the_ref("entr"),
            harms=(0,),
        ),
        Edge(
            "the input is negative",
            lambda x: x < 0,
            ([-1],),
            "The value is -inf, with no gradient. torch's gradient is NaN.",
            value=-inf,
            gradient=(0,),
        ),
        Edge(
            "the input is +inf",
            lambda x: x == inf,
            ([inf],),
            "Value and gradient are their limits.",
            value=-inf,
            gradient=(-inf,),
            second=0,
        ),
    ],
    known=[HALF_PRECISION_BACKWARD],
    bad_calls=[refuses(torch.complex64, [1])],
)

OPS = [
    _times_log(
        "xlogy",
        lambda x, y: x * log(y),
        torch.log,
        0,
        aten="torch.xlogy",
        inplace_variant=refs.xlogy_,
    ),
    _times_log(
        "xlog1py",
        lambda x, y: x * log1p(y),
        lambda y: torch.log1p(y).where(y.abs() > 1e-300, y),  # the kernel loses subnormals
        -1,
        aten="torch.special.xlog1py",
        aten_name="special_xlog1py",
    ),
    _ENTR,
]
