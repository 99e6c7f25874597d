"""logsumexp, logcumsumexp, logaddexp and logaddexp2."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from math import inf, nan
from typing import Any

import mpmath
import numpy as np
import torch
from sympy import Piecewise, exp, log, re
from torch import Tensor

from ... import refs
from ..differences import KnownDifference, known
from ..edges import Edge, at, where
from ..oracles import Case, Pointwise, Rowwise, Scale, Situation
from ..samples import Draws, Sample
from ..spec import BadCall, OpSpec
from .common import (
    CPU_SCALAR,
    FIND_THE_OVERFLOW,
    MASKED_ROW,
    NAN_IN_TORCH,
    ROW_HOLDS_INF,
    half_precision,
    nan_where,
    row_maximum,
    spec,
)
from .roots import any_infinite


def _exponential_tail(exact: Tensor, at: Situation) -> Tensor:
    """A result near `exp(-t)` carries the rounding of t, which is worth t ULP."""
    return 1 - exact.abs().clamp(at.tiny * at.eps, 1).log()


def weight_scale(at: Situation) -> Scale:
    """Weights are exponentials of rounded gaps. A second derivative cancels where one is a half,
    and may be NaN by an element of a row that has overflowed."""
    if at.quantity.kind != "second":
        return Scale(amplification=_exponential_tail(at.exact, at))
    overflows = at.direction is not None and at.operands[0] == inf
    return Scale(at.slopes[at.quantity.by[-1]].abs(), _exponential_tail(at.exact, at), overflows)


def _scale(largest: Callable[..., Tensor]) -> Callable[[Situation], Scale]:
    def scale(at: Situation) -> Scale:
        maximum = largest(*(x.real for x in at.operands))
        if at.exact.is_complex():
            # Terms can cancel, and then every weight grows.
            loss = (maximum - at.value.real).exp().clamp(min=1)
            if loss.shape != at.exact.shape:
                loss = loss.nan_to_num(1).amax(-1, keepdim=True)
            return Scale(1.0, loss * 4)
        if at.quantity.kind == "value":
            # The maximum plus a positive logarithm, which cancel if the maximum is negative.
            # Unless the maximum is 0, the gaps to it are rounded before their exponentials.
            rise = at.exact - maximum
            return Scale(maximum.abs().fmax(rise * _exponential_tail(rise, at) * (maximum != 0)))
        return weight_scale(at)

    return scale


def _has_large_offset(rows: Tensor) -> Tensor:
    """From here on, rounding the result moves torch's weights by more than 1%."""
    spacing = row_maximum(rows).abs() * torch.finfo(rows.dtype).eps
    return spacing > (0.02 if rows.element_size() > 2 else 0.25)


def _loses_its_logarithm(rows: Tensor) -> Tensor:
    """Where one element has all the weight, the result is that element and nothing is lost."""
    total = (rows - row_maximum(rows)[..., None]).exp_().sum(-1)
    return _has_large_offset(rows) & (total > 1.01)


def _row_edges(spoilt_by_offset: Callable[[Tensor], Tensor]) -> list[Edge]:
    complex_row = MASKED_ROW._replace(name="a complex row has only real parts of -inf")
    return [
        MASKED_ROW.gives(-inf, 0, f"So it is for an empty row. {NAN_IN_TORCH}", harms=(0,)),
        ROW_HOLDS_INF.gives(
            inf,
            lambda rows: nan_where(rows == inf),
            "The gradient of each +inf is NaN, as in torch, and the others' 0.",
            second=0,
            cure=FIND_THE_OVERFLOW,
            harms=(0,),
        ),
        where("the row has a large offset", spoilt_by_offset, [-1e9, -1e9], 0).gives(
            note="The gradient is accurate. torch's is exp(x - result), which loses the logarithm.",
            harms=(0,),
        ),
        complex_row.gives(-inf, 0, dtype=torch.complex64),
    ]


def lost_terms(applies: Any, name: str = "log of a sum near 1", floor: int = 1) -> KnownDifference:
    cause = "aten adds small terms to the maximum's 1 before the logarithm, and loses them."
    return KnownDifference(name, cause, "value", applies, floor=floor)


@known("gradient", "gradient from the rounded result")
def _large_result(case: Case) -> Tensor:
    """aten's gradient is exp(x - result), so the rounding of a large result becomes its error."""
    return case.expected_value_by_point().abs() > 4


def _complex(*values: complex) -> Tensor:
    return torch.tensor(values, dtype=torch.complex128, device="cpu")


def _added_by_ratio(a: Tensor, b: Tensor) -> Tensor:
    """A complex logaddexp that never subtracts one angle from another."""
    high, low = a.where(a.real >= b.real, b), b.where(a.real >= b.real, a)
    return high + (1 + (low - high.real).exp() / (high - high.real).exp()).log()


def _accumulated_by_ratio(x: Tensor, dim: int) -> Tensor:
    return torch.stack([*itertools.accumulate(x.unbind(dim), _added_by_ratio)], dim)


def _large_angle(kind: str, *example: Any, instead: Any = None) -> KnownDifference:
    @known(kind, f"{kind} at a large angle", instead=instead, example=example)
    def applies(case: Case) -> Tensor | bool:
        """aten takes the exponential of a difference, in which an imaginary part far beyond pi
        rounds or overflows."""
        operands = torch.stack(list(case.operands))
        return case.dtype.is_complex and (operands.imag.abs() > 2 * math.tau).any(0)

    return applies


def _subnormal_angle(addends: Callable[[Case], Sequence[Tensor]], *example: Any) -> KnownDifference:
    @known("value", "log1p of a subnormal angle", example=example)
    def applies(case: Case) -> Tensor | bool:
        """aten's complex log1p divides by the imaginary part, and gives NaN if that is
        subnormal."""
        if not case.dtype.is_complex:
            return False
        a, b = addends(case)
        weight = (-(a.real - b.real).abs()).exp()
        return weight * (a.imag - b.imag).sin().abs() < torch.finfo(case.dtype).smallest_normal

    return applies


def _log_sum(x: Any) -> Any:
    """log(sum(exp(x)))"""
    return np.log(np.exp(x).sum())


_TURNING = (_complex(1e15j, 1 + 0.3j), 0)

_LOGSUMEXP = spec(
    refs.logsumexp,
    Rowwise(_log_sum, "one", scale=_scale(lambda x: x.amax(1, keepdim=True)), moderate_from=0),
    ulp=(3, 4, 8),
    edges=_row_edges(_loses_its_logarithm),
    known=[
        lost_terms(lambda case: case.expected_value_by_point().abs() < 1),
        half_precision.counterpart(
            "half-precision sum", "aten rounds the shifted terms and their sum to the half type."
        ),
        _large_result,
        _large_angle("gradient", *_TURNING),
        half_precision,
    ],
    bad_calls=[
        BadCall(([1, 2], (0, -1)), RuntimeError, "appears multiple times"),
        BadCall(([1, 2], ()), RuntimeError, "needs keepdim"),
        BadCall(([1, 2], None), TypeError, "must be an int"),
    ],
)


def _running_log_sum(x: Any) -> Any:
    """log(cumsum(exp(x))). A complex one stays nearest to the angle of its larger addend."""
    results, before, turn = np.log(np.exp(x).cumsum()), mpmath.ninf, 2 * mpmath.pi
    for n, element in enumerate(x if isinstance(x[0].value, mpmath.mpc) else ()):
        larger = element.value if element.value.real >= before.real else before
        results[n] += 1j * turn * mpmath.nint((larger.imag - results[n].value.imag) / turn)
        before = before if mpmath.isnan(results[n].value) else results[n].value
    return results


def _small_terms_first(draw: Draws) -> Iterator[Sample]:
    rows = draw.ordinary((16, 4), (-36, -33))
    rows[:, -1] = 0
    yield Sample("whole range", (rows, -1))


def _running_addends(case: Case) -> Sequence[Tensor]:
    """Each element, and the result before it. A first element gets NaN, which marks nothing."""
    results, dim = torch.atleast_1d(case.expected_value_by_point()), case.call.args[1]
    before = results.roll(1, dim)
    before.narrow(dim, 0, 1).fill_(nan)
    return case.operands[0], before.reshape(case.operands[0].shape)


_LOGCUMSUMEXP = spec(
    refs.logcumsumexp,
    Rowwise(_running_log_sum, "prefix", scale=_scale(lambda x: x.cummax(1)[0]), moderate_from=0),
    ulp=(4, 8, 16),
    floats=_small_terms_first,
    edges=_row_edges(_has_large_offset),
    known=[
        KnownDifference(
            "rounded running result",
            "aten adds each term to the rounded logarithm so far, so the roundings pile up.",
            "value",
            lambda case: torch.atleast_1d(case.operands[0]).shape[case.call.args[1]] > 2,
        ),
        _large_result,
        KnownDifference(
            "logarithm of the upstream",
            "aten's backward sums the upstream in log space, so the rounding of a large logarithm "
            "becomes its error.",
            "gradient",
            lambda case: (case.cotangent != 0) & (case.cotangent.abs().log().abs() > 4),
        ),
        _subnormal_angle(_running_addends, _complex(2, -720 + 1j), 0),
        _large_angle("value", *_TURNING, instead=_accumulated_by_ratio),
        _large_angle("gradient", *_TURNING),
        half_precision,
    ],
)


def _complex_logaddexp(a: Any, b: Any) -> Any:
    """The branch that aten takes: the one nearest to the larger operand."""
    return Piecewise((a + log(1 + exp(b - a)), re(a) >= re(b)), (b + log(1 + exp(a - b)), True))


def _gaps(draw: Draws) -> Iterator[Sample]:
    binades = -math.log2(draw.tiny)
    gaps = draw.magnitudes((48,), 1, binades + 60).abs()
    yield Sample("whole range", (draw.among((48,), draw.tensor([0, 0.3, -0.3, 1e-5])), -gaps))
    # Weights just below the normal range, in base 2 and in base e.
    gaps = draw.uniform((2, 8), (binades, binades + 8)) * torch.tensor([[1], [math.log(2)]])
    yield Sample("subnormals", (draw.tensor([0] * 16), -gaps.flatten().to(draw.dtype)))


@known("gradient", "overflow in the gradient")
def _wide_gap(case: Case) -> Tensor:
    """aten's gradient is 1 / (1 + exp(gap)), whose exponential overflows while the result is still
    a subnormal number."""
    return (case.operands[0] - case.operands[1]).abs() > 88


def _pair(ref: Any, formula: Callable[[Any, Any], Any], *more: KnownDifference) -> OpSpec:
    return spec(
        ref,
        Pointwise(formula, _complex_logaddexp, scale=_scale(torch.maximum), cancels=True),
        ulp=(4, 4, 8),
        floats=_gaps,
        edges=[
            at([-inf], [-inf]).gives(-inf, 0, NAN_IN_TORCH, harms=(0, 1)),
            at([inf], [inf]).gives(
                inf, nan, "torch agrees.", second=0, cure=FIND_THE_OVERFLOW, harms=(0, 1)
            ),
            where("one operand is infinite", any_infinite, [-inf, 1], [1, inf]).gives(
                lambda a, b: torch.maximum(a, b) + 0.0,
                (torch.gt, torch.lt),
                "The larger operand is returned, and gets the gradient.",
                second=0,
            ),
        ],
        known=[_wide_gap, half_precision, *more],
        refusals=[CPU_SCALAR],
    )


def _exp2(x: Any) -> Any:
    return exp(x * log(2), evaluate=False)


OPS = [
    _LOGSUMEXP,
    _LOGCUMSUMEXP,
    _pair(
        refs.logaddexp,
        lambda a, b: log(exp(a) + exp(b)),
        _large_angle("value", _complex(1e15j), _complex(1 + 0.3j), instead=_added_by_ratio),
        _large_angle("gradient", _complex(1e15j), _complex(1 + 0.3j)),
        _subnormal_angle(lambda case: case.operands, _complex(-720 + 1j), _complex(2)),
    ),
    _pair(refs.logaddexp2, lambda a, b: log(_exp2(a) + _exp2(b)) / log(2)),
]
