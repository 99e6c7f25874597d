"""log1mexp."""

import math
from collections.abc import Iterator

import torch
from sympy import Piecewise, exp, log
from sympy.codegen.cfunctions import expm1, log1p

from ... import refs
from ..edges import Edge
from ..oracles.pointwise import Pointwise
from ..samples.draws import BOOL, FLOATS, INTEGERS, Draws
from ..samples.regions import ElementwiseSamples, Sample
from ..spec import Bounds, OpSpec
from .branches import outside_domain
from .common import inf, nan, nan_operand, refuses


def _both_ends(draw: Draws) -> Iterator[Sample]:
    """From the smallest number out to where `exp` underflows, and around the change of formula."""
    if draw.dtype.is_floating_point:
        limits = torch.finfo(draw.dtype)
        least = limits.smallest_normal * limits.eps
        for low, high in ((least, 1), (2**-12, 2), (1, 2 - math.log(least))):
            yield Sample("whole range", (-draw.magnitudes((48,), low, high).abs(),))
        yield Sample("ties", (draw.ordinary((24,), (-0.72, -0.67)),))


_LOG1MEXP = OpSpec(
    name="log1mexp",
    op=refs.log1mexp,
    inplace_variant=refs.log1mexp_,
    dtypes=BOOL + INTEGERS + FLOATS,
    oracle=Pointwise(lambda x: Piecewise((log(-expm1(x)), x > -1), (log1p(-exp(x)), True))),
    samples=ElementwiseSamples([(-4, -0.1)], _both_ends),
    bounds=Bounds(value=3, gradient=4, second=8),
    edges=[
        nan_operand([nan]),
        Edge(
            "the input is 0",
            lambda x: x == 0,
            ([0],),
            "Value and gradient are their limits.",
            value=-inf,
            gradient=(-inf,),
        ),
        outside_domain("positive", lambda x: x > 0, 1),
        Edge(
            "the input is -inf",
            lambda x: x == -inf,
            ([-inf],),
            "Value and gradient are their limits.",
            value=-0.0,
            gradient=(0,),
        ),
    ],
    bad_calls=[refuses(torch.complex64, [-1])],
)

OPS = [_LOG1MEXP]
