"""maximum, minimum, relu and nan_to_num."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from sympy import Piecewise
from torch import Tensor

from ... import refs
from ..differences import KnownDifference
from ..edges import Edge, any_nan
from ..oracles.cases import Case
from ..oracles.pointwise import Pointwise
from ..samples.draws import BOOL, COMPLEX, FLOATS, INTEGERS, Draws
from ..samples.regions import ElementwiseSamples, Sample
from ..spec import BadCall, OpSpec
from .clamp import EXACT, ZERO_SIGN, ZERO_SIGN_OFF_CPU, outside_range, saturated
from .common import (
    NUMBER_OPERAND,
    SHAPE_MISMATCH,
    against_numbers,
    inf,
    nan,
    no_complex_gradient,
    refuses,
)


def _extremum(name: str, wins: Callable[[Any, Any], Any], pick: Callable[..., int]) -> OpSpec:
    def at_tie(a: Tensor, b: Tensor) -> Tensor:
        return torch.where(wins(b.signbit().int(), a.signbit().int()), a, b)

    return OpSpec(
        name=name,
        op=getattr(refs, name),
        aten=f"torch.{name}",
        dtypes=BOOL + INTEGERS + FLOATS,
        oracle=Pointwise(
            lambda a, b: Piecewise((a, wins(a, b)), (b, True)),
            on_integers=lambda span, a, b: saturated(span, pick(a, b)),
        ),
        samples=ElementwiseSamples([(-4, 4), (-4, 4)]),
        bounds=EXACT,
        edges=[
            Edge(
                "a 0-d integer is outside the dtype's range",
                lambda a, b: outside_range(a, b) & (not a.is_floating_point()),
                ([0, 9, 200], torch.tensor(-1)),
                "It saturates, like a clamp's bound. torch wraps it.",
                convention="value",
                dtype=torch.uint8,
                before_promotion=True,
            ),
            Edge(
                "an operand is NaN",
                any_nan,
                ([nan], [1]),
                "The value is NaN, and no operand gets a gradient.",
                value=nan,
                gradient=(0, 0),
            ),
            Edge(
                "the operands are equal",
                operator.eq,
                ([1, -0.0], [1, 0.0]),
                "Each gets half of the gradient. -0 counts as below +0.",
                value=at_tie,
                gradient=(0.5, 0.5),
            ),
        ],
        known=[ZERO_SIGN],
        bad_calls=[
            SHAPE_MISMATCH,
            NUMBER_OPERAND,
            refuses(torch.complex64, [1], [1], error=RuntimeError),
        ],
    )


_RELU = OpSpec(
    name="relu",
    op=refs.relu,
    inplace_variant=refs.relu_,
    aten="torch.relu",
    dtypes=INTEGERS + FLOATS,
    supports_out=False,
    oracle=Pointwise(
        lambda x: Piecewise((0, x < 0), (x, True)), on_integers=lambda span, x: max(x, 0)
    ),
    samples=ElementwiseSamples([(-4, 4)]),
    bounds=EXACT,
    edges=[
        Edge(
            "the input is NaN",
            any_nan,
            ([nan],),
            "The NaN is returned, and passes the gradient.",
            value=nan,
            gradient=(1,),
        ),
        Edge(
            "the input is on the corner",
            lambda x: x == 0,
            ([0.0, -0.0],),
            "The input is returned, with no gradient.",
            value=lambda x: x,
            gradient=(0,),
        ),
    ],
    known=[ZERO_SIGN_OFF_CPU],
    bad_calls=[refuses(torch.bool, [True], error=RuntimeError), refuses(torch.complex64, [1])],
)


def _replacements(draw: Draws) -> Iterator[Sample]:
    yield from against_numbers(draw, (..., 1.0, 2.0, -3.0), (..., inf, 0.5, -inf))


def _replaced(x: Tensor, for_nan: Tensor, posinf: Tensor, neginf: Tensor) -> Tensor:
    if x.is_complex():
        return torch.complex(
            *(_replaced(part, for_nan, posinf, neginf) for part in (x.real, x.imag))
        )
    return torch.where(x.isnan(), for_nan, torch.where(x.isinf(), posinf.where(x > 0, neginf), x))


def _not_finite(name: str, dtype: torch.dtype) -> Edge:
    return Edge(
        name,
        lambda x, *replacements: ~x.isfinite(),
        ([nan, inf, -inf],),
        "What is not finite is replaced, and gets no gradient.",
        value=_replaced,
        # Each part has its own slope, and the checker's directions are real.
        gradient=((lambda x, *_: x.real.isfinite().double()) if dtype.is_complex else 0,),
        dtype=dtype,
    )


def _one_part_replaced(case: Case) -> Tensor | bool:
    (x,) = case.operands
    return x.is_complex() and x.real.isfinite() != x.imag.isfinite()


_HALF_FINITE = (torch.tensor([complex(1, inf)], device="cpu"),)

_NAN_TO_NUM = OpSpec(
    name="nan_to_num",
    op=refs.nan_to_num,
    inplace_variant=refs.nan_to_num_,
    aten="torch.nan_to_num",
    dtypes=BOOL + INTEGERS + FLOATS + COMPLEX,
    oracle=Pointwise(
        lambda x, nan=0.0, posinf=lambda limits: limits.max, neginf=lambda limits: limits.min: x,
        on_integers=lambda span, x, *replacements: x,
        rounds_parameters=True,
    ),
    samples=ElementwiseSamples([(-4, 4)], _replacements),
    bounds=EXACT,
    edges=[
        _not_finite("the input is not finite", torch.float32),
        _not_finite("a complex input has a part that is not finite", torch.complex64),
    ],
    known=[
        KnownDifference(
            "gradient of a part that is kept",
            "From torch 2.16, a complex element with one part replaced gets no gradient for the "
            "other part either.",
            "gradient",
            _one_part_replaced,
            example=_HALF_FINITE,
        )
    ],
    refusals=[no_complex_gradient("before torch 2.16, a complex input", *_HALF_FINITE)],
    bad_calls=[BadCall(([1], "0"), TypeError, "expected a real number")],
)

OPS = [
    _extremum("maximum", operator.gt, max),
    _extremum("minimum", operator.lt, min),
    _RELU,
    _NAN_TO_NUM,
]
