"""maximum, minimum, relu and nan_to_num."""

import operator
from collections.abc import Callable
from math import inf, nan
from typing import Any

import torch
from sympy import Piecewise
from torch import Tensor

from ... import refs
from ..differences import known
from ..edges import any_nan, at, where
from ..oracles import Case, Pointwise
from ..spec import BadCall, OpSpec
from .clamp import EXACT, outside_range, saturated, zero_sign, zero_sign_off_cpu
from .common import against_numbers, no_complex_gradient, refuses, spec


def _extremum(ref: Any, wins: Callable[[Any, Any], Any], pick: Callable[..., int]) -> OpSpec:
    return spec(
        ref,
        Pointwise(
            lambda a, b: Piecewise((a, wins(a, b)), (b, True)),
            on_integers=lambda span, a, b: saturated(span, pick(a, b)),
        ),
        ulp=EXACT,
        edges=[
            outside_range(
                "a 0-d integer",
                torch.uint8,
                ([0, 9, 200], torch.tensor(-1)),
                "It saturates, like a clamp's bound. torch wraps it.",
            ),
            where("an operand is NaN", any_nan, [nan], [1]).gives(nan, 0),
            where("the operands are equal", operator.eq, [1, -0.0], [1, 0.0]).gives(
                lambda a, b: torch.where(wins(b.signbit().int(), a.signbit().int()), a, b),
                0.5,
                "Each gets half of the gradient. -0 counts as below +0.",
            ),
        ],
        known=[zero_sign],
        bad_calls=[refuses(torch.complex64, [1], [1], error=RuntimeError)],
    )


_RELU = spec(
    refs.relu,
    Pointwise(lambda x: Piecewise((0, x < 0), (x, True)), on_integers=lambda span, x: max(x, 0)),
    ulp=EXACT,
    edges=[
        at([nan]).gives(nan, 1),
        at([0.0, -0.0], name="the input is on the corner").gives(
            lambda x: x, 0, "The input is returned, with no gradient."
        ),
    ],
    known=[zero_sign_off_cpu],
    bad_calls=[refuses(torch.bool, [True], error=RuntimeError)],
)


def _replaced(x: Tensor, *replacements: Tensor) -> Tensor:
    if x.is_complex():
        return torch.complex(_replaced(x.real, *replacements), _replaced(x.imag, *replacements))
    for_nan, posinf, neginf = replacements
    return torch.where(x.isnan(), for_nan, torch.where(x.isinf(), posinf.where(x > 0, neginf), x))


_HALF_FINITE = (torch.tensor([complex(1, inf)], device="cpu"),)


@known("gradient", "gradient of a part that is kept", example=_HALF_FINITE)
def _one_part_replaced(case: Case) -> Tensor | bool:
    """From torch 2.16, a complex element with one part replaced gets no gradient for the other
    part either."""
    (x,) = case.operands
    return x.is_complex() and x.real.isfinite() != x.imag.isfinite()


_NAN_TO_NUM = spec(
    refs.nan_to_num,
    Pointwise(
        lambda x, nan=0.0, posinf=lambda limits: limits.max, neginf=lambda limits: limits.min: x,
        on_integers=lambda span, x, *replacements: x,
        rounds_parameters=True,
    ),
    ulp=EXACT,
    more=against_numbers((..., 1.0, 2.0, -3.0), (..., inf, 0.5, -inf)),
    edges=[
        where(f"{what} not finite", lambda x, *_: ~x.isfinite(), [nan, inf, -inf]).gives(
            _replaced, slope, "What is not finite is replaced, and gets no gradient.", dtype=dtype
        )
        for what, dtype, slope in (
            ("the input is", torch.float32, 0),
            # Each part has its own slope, and the checker's directions are real.
            (
                "a complex input has a part that is",
                torch.complex64,
                lambda x, *_: x.real.isfinite(),
            ),
        )
    ],
    known=[_one_part_replaced],
    refusals=[no_complex_gradient("before torch 2.16, a complex input", *_HALF_FINITE)],
    bad_calls=[BadCall(([1], "0"), TypeError, "expected a real number")],
)

OPS = [
    _extremum(refs.maximum, operator.gt, max),
    _extremum(refs.minimum, operator.lt, min),
    _RELU,
    _NAN_TO_NUM,
]
