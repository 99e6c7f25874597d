"""logsumexp, logcumsumexp, logaddexp and logaddexp2."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
from sympy import Piecewise, exp, log, re
from torch import Tensor

from ... import refs
from ..differences import KnownDifference
from ..edges import ANY, Edge
from ..oracles.cases import Case, Scale, Situation, exponential_tail
from ..oracles.pointwise import Pointwise
from ..oracles.rowwise import Rowwise
from ..samples.draws import BOOL, COMPLEX, FLOATS, INTEGERS, Draws
from ..samples.regions import ElementwiseSamples, RowSamples, Sample
from ..spec import BadCall, Bounds, OpSpec
from .common import (
    CPU_SCALAR,
    DIM_OUT_OF_RANGE,
    FIND_THE_OVERFLOW,
    HALF_PRECISION_BACKWARD,
    NUMBER_OPERAND,
    SHAPE_MISMATCH,
    inf,
    is_half,
    nan,
    nan_operand,
    refuses,
    use_the_ref,
)


def row_maximum(rows: Tensor) -> Tensor:
    """NaN if the row holds one, and -inf if it is empty."""
    return rows.real.amax(-1) if rows.shape[-1] else rows.real.sum(-1) - inf


def derivative_scale(at: Situation) -> Scale:
    """Weights are exponentials of rounded gaps. A second derivative cancels where one is a half."""
    floor = at.slopes[at.quantity.by[-1]].abs() if at.quantity.kind == "second" else 0.0
    return Scale(floor, exponential_tail(at.exact))


def _scale(largest: Callable[[Situation], Tensor]) -> Callable[[Situation], Scale]:
    def scale(at: Situation) -> Scale:
        if at.exact.is_complex():
            # Terms can cancel, and then every weight grows.
            loss = (largest(at) - at.value.real).exp().clamp(min=1)
            if loss.shape != at.exact.shape:
                loss = loss.nan_to_num(1).amax(-1, keepdim=True)
            return Scale(1.0, loss * 4)
        if at.quantity.kind == "value":
            # The maximum plus a positive logarithm, which cancel if the maximum is negative.
            # Unless the maximum is 0, the gaps to it are rounded before their exponentials.
            maximum = largest(at)
            rise = at.exact - maximum
            return Scale(maximum.abs().fmax(rise * exponential_tail(rise) * (maximum != 0)))
        return derivative_scale(at)

    return scale


def _has_large_offset(rows: Tensor) -> Tensor:
    """From here on, rounding the result moves torch's weights by more than 1%."""
    spacing = row_maximum(rows).abs() * torch.finfo(rows.dtype).eps
    return spacing > (0.02 if rows.element_size() > 2 else 0.25)


def _loses_its_logarithm(rows: Tensor) -> Tensor:
    """Where one element has all the weight, the result is that element and nothing is lost."""
    total = (rows - row_maximum(rows)[..., None]).exp_().sum(-1)
    return _has_large_offset(rows) & (total > 1.01)


def _row_edges(name: str, spoilt_by_offset: Callable[[Tensor], Tensor]) -> list[Edge]:
    cure = use_the_ref(name)
    return [
        Edge(
            "the row holds NaN",
            lambda rows: row_maximum(rows).isnan(),
            ([1, nan], 0),
            "The value is NaN. Other rows keep their values and gradients.",
            value=nan,
            gradient=(ANY,),
        ),
        Edge(
            "the row is all -inf",
            lambda rows: row_maximum(rows) == -inf,
            ([-inf, -inf], 0),
            "The value is -inf, as for an empty row, with no gradient. torch's gradient is NaN.",
            value=-inf,
            gradient=(0,),
            cure=cure,
            harms=(0,),
        ),
        Edge(
            "the row holds +inf",
            lambda rows: row_maximum(rows) == inf,
            ([1, inf, inf], 0),
            "The value is inf. The gradient of each +inf is NaN, as in torch, and the others' 0.",
            value=inf,
            gradient=(lambda rows: torch.where(rows == inf, nan, 0).double(),),
            cure=FIND_THE_OVERFLOW,
            harms=(0,),
        ),
        Edge(
            "the row has a large offset",
            spoilt_by_offset,
            ([-1e9, -1e9], 0),
            "The gradient stays accurate. torch's is exp(x - result), which loses the logarithm.",
            cure=cure,
            harms=(0,),
        ),
        Edge(
            "a complex row has only real parts of -inf",
            lambda rows: row_maximum(rows) == -inf,
            ([-inf, -inf], 0),
            "The value is -inf, with no gradient.",
            value=-inf,
            gradient=(0,),
            dtype=torch.complex64,
        ),
    ]


def _near_zero(case: Case) -> Tensor:
    return case.expected_value_by_point().abs() < 1


def _offset(case: Case) -> Tensor:
    return case.expected_value_by_point().abs() > 4


_GRADIENT_FROM_RESULT = KnownDifference(
    "gradient from the rounded result",
    "aten's gradient is exp(x - result), so the rounding of a large result becomes its error.",
    "gradient",
    _offset,
)


def _complex(*values: complex) -> Tensor:
    return torch.tensor(values, dtype=torch.complex128, device="cpu")


def _added_by_ratio(a: Tensor, b: Tensor) -> Tensor:
    """A complex logaddexp that never subtracts one angle from another."""
    high, low = a.where(a.real >= b.real, b), b.where(a.real >= b.real, a)
    return high + (1 + (low - high.real).exp() / (high - high.real).exp()).log()


def _accumulated_by_ratio(x: Tensor, dim: int) -> Tensor:
    return torch.stack([*itertools.accumulate(x.unbind(dim), _added_by_ratio)], dim)


def _large_angle(
    kind: Literal["value", "gradient"], *example: Any, instead: Callable[..., Tensor] | None = None
) -> KnownDifference:
    return KnownDifference(
        f"{kind} at a large angle",
        "aten takes the exponential of a difference, in which an imaginary part far beyond pi "
        "rounds or overflows.",
        kind,
        lambda case: (
            case.dtype.is_complex
            and torch.stack([x.imag.abs() > 2 * math.tau for x in case.operands]).any(0)
        ),
        instead=instead,
        example=example,
    )


def _subnormal_angle(addends: Callable[[Case], Sequence[Tensor]], *example: Any) -> KnownDifference:
    def applies(case: Case) -> Tensor | bool:
        if not case.dtype.is_complex:
            return False
        a, b = addends(case)
        weight = (-(a.real - b.real).abs()).exp()
        return weight * (a.imag - b.imag).sin().abs() < torch.finfo(case.dtype).smallest_normal

    return KnownDifference(
        "log1p of a subnormal angle",
        "aten's complex log1p divides by the imaginary part, and gives NaN if that is subnormal.",
        "value",
        applies,
        example=example,
    )


def _running_addends(case: Case) -> Sequence[Tensor]:
    """Each element, and the result before it. A first element gets NaN, which marks nothing."""
    results, dim = torch.atleast_1d(case.expected_value_by_point()), case.call.args[1]
    before = results.roll(1, dim)
    before.narrow(dim, 0, 1).fill_(nan)
    return case.operands[0], before.reshape(case.operands[0].shape)


_TURNING = (_complex(1e15j, 1 + 0.3j), 0)

_LOGSUMEXP = OpSpec(
    name="logsumexp",
    op=refs.logsumexp,
    aten="torch.logsumexp",
    dtypes=BOOL + INTEGERS + FLOATS + COMPLEX,
    oracle=Rowwise(
        lambda x, total: log(total),
        "one",
        scale=_scale(lambda at: row_maximum(at.operands[0])[:, None]),
    ),
    samples=RowSamples(reduces=True),
    bounds=Bounds(value=3, gradient=4, second=8),
    edges=_row_edges("logsumexp", _loses_its_logarithm),
    known=[
        KnownDifference(
            "log of a sum near 1",
            "aten adds small terms to the maximum's 1 before the logarithm, and loses them.",
            "value",
            _near_zero,
            floor=1,
        ),
        KnownDifference(
            "half-precision sum",
            "aten rounds the shifted terms and their sum to the half type.",
            "value",
            is_half,
        ),
        _GRADIENT_FROM_RESULT,
        _large_angle("gradient", *_TURNING),
        HALF_PRECISION_BACKWARD,
    ],
    bad_calls=[
        DIM_OUT_OF_RANGE,
        BadCall(([1, 2], (0, -1)), RuntimeError, "appears multiple times"),
        BadCall(([1, 2], ()), RuntimeError, "needs keepdim"),
        BadCall(([1, 2], None), TypeError, "must be an int"),
    ],
)


def _small_terms_first(draw: Draws) -> Iterator[Sample]:
    if draw.dtype.is_floating_point:
        rows = draw.ordinary((16, 4), (-36, -33))
        rows[:, -1] = 0
        yield Sample("whole range", (rows, -1))


_LOGCUMSUMEXP = OpSpec(
    name="logcumsumexp",
    op=refs.logcumsumexp,
    aten="torch.logcumsumexp",
    dtypes=FLOATS + COMPLEX,
    oracle=Rowwise(
        lambda x, total: log(total),
        "prefix",
        scale=_scale(lambda at: at.operands[0].real.cummax(1).values),
    ),
    samples=RowSamples(reduces=False, longest=300, more=_small_terms_first),
    bounds=Bounds(value=4, gradient=8, second=16),
    edges=_row_edges("logcumsumexp", _has_large_offset),
    known=[
        KnownDifference(
            "rounded running result",
            "aten adds each term to the rounded logarithm so far, so the roundings pile up.",
            "value",
            lambda case: (
                case.operands[0].ndim > 0 and case.operands[0].shape[case.call.args[1]] > 2
            ),
        ),
        _GRADIENT_FROM_RESULT,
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
        HALF_PRECISION_BACKWARD,
    ],
    bad_calls=[DIM_OUT_OF_RANGE, refuses(torch.int64, [1], 0)],
)


def _complex_logaddexp(a: Any, b: Any) -> Any:
    """The branch that aten takes: the one nearest to the larger operand."""
    return Piecewise((a + log(1 + exp(b - a)), re(a) >= re(b)), (b + log(1 + exp(a - b)), True))


def _gaps(draw: Draws) -> Iterator[Sample]:
    if draw.dtype.is_floating_point:
        binades = -math.log2(torch.finfo(draw.dtype).smallest_normal)
        gaps = draw.magnitudes((48,), 1, binades + 60).abs()
        yield Sample("whole range", (draw.among((48,), draw.tensor([0, 0.3, -0.3, 1e-5])), -gaps))
        # Weights just below the normal range, in base 2 and in base e.
        gaps = draw.uniform((2, 8), (binades, binades + 8)) * torch.tensor([[1], [math.log(2)]])
        yield Sample("subnormals", (draw.tensor([0] * 16), -gaps.flatten().to(draw.dtype)))


_COMPLEX_PAIR = [
    _large_angle("value", _complex(1e15j), _complex(1 + 0.3j), instead=_added_by_ratio),
    _large_angle("gradient", _complex(1e15j), _complex(1 + 0.3j)),
    _subnormal_angle(lambda case: case.operands, _complex(-720 + 1j), _complex(2)),
]


def _pair(name: str, formula: Callable[[Any, Any], Any], dtypes: tuple[torch.dtype, ...]) -> OpSpec:
    cure = use_the_ref(name)
    return OpSpec(
        name=name,
        op=getattr(refs, name),
        aten=f"torch.{name}",
        dtypes=dtypes,
        oracle=Pointwise(
            formula,
            complex_formula=_complex_logaddexp,
            cancels=True,
            scale=_scale(lambda at: torch.maximum(at.operands[0].real, at.operands[1].real)),
        ),
        samples=ElementwiseSamples([(-4, 4), (-4, 4)], _gaps),
        bounds=Bounds(value=4, gradient=4, second=8),
        edges=[
            nan_operand([nan], [1]),
            Edge(
                "both operands are -inf",
                lambda a, b: (a == -inf) & (b == -inf),
                ([-inf], [-inf]),
                "The value is -inf, with no gradient. torch's gradient is NaN.",
                value=-inf,
                gradient=(0, 0),
                cure=cure,
                harms=(0, 1),
            ),
            Edge(
                "both operands are +inf",
                lambda a, b: (a == inf) & (b == inf),
                ([inf], [inf]),
                "The value is inf. Both gradients are NaN, as in torch.",
                value=inf,
                gradient=(nan, nan),
                cure=FIND_THE_OVERFLOW,
                harms=(0, 1),
            ),
            Edge(
                "one operand is infinite",
                lambda a, b: a.isinf() | b.isinf(),
                ([-inf, 1], [1, inf]),
                "The larger operand is returned, and gets the gradient.",
                value=lambda a, b: torch.maximum(a, b) + 0.0,
                gradient=(lambda a, b: (a > b).double(), lambda a, b: (b > a).double()),
                second=0,
            ),
        ],
        known=[
            KnownDifference(
                "overflow in the gradient",
                "aten's gradient is 1 / (1 + exp(gap)), whose exponential overflows while the "
                "result is still a subnormal number.",
                "gradient",
                lambda case: (case.operands[0] - case.operands[1]).abs() > 88,
            ),
            HALF_PRECISION_BACKWARD,
            *(_COMPLEX_PAIR if torch.complex64 in dtypes else ()),
        ],
        refusals=[CPU_SCALAR],
        bad_calls=[SHAPE_MISMATCH, NUMBER_OPERAND, refuses(torch.int64, [1], [1])],
    )


OPS = [
    _LOGSUMEXP,
    _LOGCUMSUMEXP,
    _pair("logaddexp", lambda a, b: log(exp(a) + exp(b)), FLOATS + COMPLEX),
    _pair(
        "logaddexp2",
        lambda a, b: (
            log(exp(a * log(2), evaluate=False) + exp(b * log(2), evaluate=False)) / log(2)
        ),
        FLOATS,
    ),
]
