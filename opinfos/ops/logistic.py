"""sigmoid, logsigmoid and softplus."""

import math
from collections.abc import Iterator

import torch
from sympy import Piecewise, exp
from sympy.codegen.cfunctions import log1p

from ... import refs
from ..differences import KnownDifference
from ..edges import Edge
from ..oracles.cases import Scale, Situation
from ..oracles.pointwise import Pointwise
from ..samples.draws import BOOL, COMPLEX, FLOATS, INTEGERS, Draws
from ..samples.regions import ElementwiseSamples, Sample
from ..spec import Bounds, OpSpec
from .common import HALF_PRECISION_BACKWARD, against_numbers, inf, nan, nan_operand, refuses


def _tails(draw: Draws) -> Iterator[Sample]:
    """Both sides, out to where `exp` underflows."""
    if draw.dtype.is_floating_point:
        limits = torch.finfo(draw.dtype)
        normal, end = (
            -math.log(limits.smallest_normal),
            -math.log(limits.smallest_normal * limits.eps),
        )
        yield Sample("whole range", (draw.magnitudes((64,), 2, end + 2),))
        yield Sample("subnormals", (draw.magnitudes((24,), normal, end),))


def _limit(x: float, value: float, slope: float) -> Edge:
    return Edge(
        f"the input is {x:+}",
        lambda operand: operand == x,
        ([x],),
        "Value and gradient are their limits.",
        value=value,
        gradient=(slope,),
    )


def _sigmoid_scale(at: Situation) -> Scale:
    if at.exact.is_complex():
        # 1 + exp(-x) cancels near the poles.
        return Scale(amplification=2 + 2 * at.value.abs())
    # The second derivative changes sign at 0.
    return Scale(at.slopes[0].abs() if at.quantity.kind == "second" else 0.0)


_SIGMOID = OpSpec(
    name="sigmoid",
    op=refs.sigmoid,
    inplace_variant=refs.sigmoid_,
    aten="torch.sigmoid",
    dtypes=BOOL + INTEGERS + FLOATS + COMPLEX,
    oracle=Pointwise(lambda x: 1 / (1 + exp(-x)), scale=_sigmoid_scale),
    samples=ElementwiseSamples([(-4, 4)], _tails),
    bounds=Bounds(value=3, gradient=6, second=8),
    edges=[nan_operand([nan]), _limit(-inf, 0, 0), _limit(inf, 1, 0)],
    known=[
        KnownDifference(
            "overflow of exp(-x)",
            "aten's exp(-x) overflows while the result is still a subnormal number.",
            "value",
            lambda case: case.operands[0].real < -88,
        ),
        KnownDifference(
            "complex reciprocal of infinity",
            "At a real part of -inf, aten's vector loop gives NaN and its scalar tail 0.",
            "value",
            lambda case: case.dtype.is_complex and case.operands[0].real == -inf,
            instead=lambda x: x.exp() / (1 + x.exp()),
            example=(torch.full((64,), complex(-inf, 0.5), device="cpu"),),
        ),
        KnownDifference(
            "gradient from the rounded result",
            "aten's gradient is y * (1 - y), which loses the upper tail and has y's errors.",
            "gradient",
            lambda case: (case.operands[0].real > 1) | (case.operands[0].real < -88),
            floor=1,
        ),
        HALF_PRECISION_BACKWARD,
    ],
)

_LOGSIGMOID = OpSpec(
    name="logsigmoid",
    op=refs.logsigmoid,
    aten="torch.nn.functional.logsigmoid",
    aten_name="log_sigmoid",
    kernel=lambda x: (torch.ops.aten.log_sigmoid_forward.default, (x,)),
    dtypes=FLOATS,
    oracle=Pointwise(lambda x: -log1p(exp(-x)), cancels=True),
    samples=ElementwiseSamples([(-4, 4)], _tails),
    bounds=Bounds(value=3, gradient=4, second=8),
    edges=[nan_operand([nan]), _limit(-inf, -inf, 1), _limit(inf, 0, 0)],
    bad_calls=[refuses(torch.int64, [1])],
)


def _softplus_samples(draw: Draws) -> Iterator[Sample]:
    yield from _tails(draw)
    yield from against_numbers(draw, (..., 2, 1), (..., -0.5, 20), (..., 3, inf), (..., 0, 20))
    yield Sample("large offsets", (draw.tensor([50, 100, 1000]), 1, inf))
    yield Sample("ties", (draw.tensor([19, 20, 21]),))
    yield Sample("ordinary", (draw.ordinary((3, 4), (-4, 4)), 1.5, 10))


def _softplus_scale(at: Situation) -> Scale:
    # Unless beta is a power of two, beta * x is rounded, and exp magnifies that.
    x, beta, _ = at.operands
    rounded = torch.frexp(beta).mantissa.abs() != 0.5
    gap = (x * beta).abs() if at.quantity.kind == "second" else (-x * beta).clamp(min=0)
    return Scale(at.tiny * (1 / beta).abs().maximum(beta.abs()), 1 + gap.clamp(max=750) * rounded)


_SOFTPLUS = OpSpec(
    name="softplus",
    op=refs.softplus,
    aten="torch.nn.functional.softplus",
    dtypes=FLOATS,
    oracle=Pointwise(
        lambda x, beta=1.0, threshold=20.0: Piecewise(
            (x, beta * x > threshold), (log1p(exp(beta * x)) / beta, True)
        ),
        scale=_softplus_scale,
        cancels=True,
    ),
    samples=ElementwiseSamples([(-4, 4)], _softplus_samples),
    bounds=Bounds(value=3, gradient=4, second=8),
    edges=[
        Edge(
            "beta * x is NaN",
            lambda x, beta, threshold: (x * beta).isnan(),
            ([nan],),
            "The value is NaN.",
            value=nan,
            gradient=nan_operand([nan]).gradient,
        ),
        Edge(
            "beta is 0",
            lambda x, beta, threshold: (x * 0 == beta) & (threshold >= 0),
            ([1], 0),
            "The value is inf, and the gradient its limit.",
            value=inf,
            gradient=(0.5,),
        ),
        Edge(
            "the input is infinite",
            lambda x, beta, threshold: x.isinf() | beta.isinf(),
            ([-inf, inf],),
            "Value and gradient are their limits, as they are for an infinite beta.",
            value=lambda x, beta, threshold: torch.where(x * beta > 0, x, 0 * beta.sign()),
            gradient=(lambda x, beta, threshold: (x * beta > 0).double(),),
            second=0,
        ),
    ],
    known=[
        KnownDifference(
            "overflow under a high threshold",
            "aten takes exp(beta * x) as it stands, and relies on the threshold against overflow.",
            "value",
            lambda case: len(case.call.args) > 2 and not case.call.args[2].real <= 88,
        ),
    ],
    bad_calls=[refuses(torch.int64, [1])],
)

OPS = [_SIGMOID, _LOGSIGMOID, _SOFTPLUS]
