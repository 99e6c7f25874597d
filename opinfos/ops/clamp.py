"""clamp_min, clamp_max, clamp and hardtanh."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from sympy import Piecewise
from torch import Tensor

from ... import refs
from ..differences import KnownDifference, KnownRefusal
from ..edges import Edge, any_nan
from ..oracles.cases import Case
from ..oracles.pointwise import Pointwise
from ..samples.draws import BOOL, FLOATS, INTEGERS, Draws
from ..samples.regions import ElementwiseSamples, Sample, Sampler
from ..spec import BadCall, Bounds, OpSpec
from .common import CPU_SCALAR, SHAPE_MISMATCH, against_numbers, inf, nan, refuses, use_the_ref

EXACT = Bounds(value=0, gradient=0, second=0)


def saturated(span: range, x: float) -> int:
    return int(min(max(x, span[0]), span[-1]))


def outside_range(x: Tensor, *bounds: Tensor) -> Tensor:
    """Whether a 0-d operand does not fit the dtype that it is cast to."""
    found = torch.tensor(False, device="cpu")
    for bound, operand in ((b, each) for b in bounds for each in (x, b)):
        dtype = torch.result_type(x, bound.real)
        if operand.ndim == 0 and dtype not in (operand.dtype, torch.bool):
            limits = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
            wide = operand.real.double() if dtype.is_floating_point else operand.long()
            found = found | (((wide < limits.min) | (wide > limits.max)) & wide.isfinite())
    return found


def range_edges(
    name: str,
    integer_example: tuple[Any, ...],
    float_example: tuple[Any, ...],
) -> list[Edge]:
    return [
        Edge(
            "an integer bound is outside the dtype's range",
            lambda x, *bounds: outside_range(x, *bounds) & (not x.is_floating_point()),
            integer_example,
            "The bound saturates. torch wraps it or raises.",
            convention="value",
            dtype=torch.uint8,
            before_promotion=True,
            cure=f"call refs.{name}, or keep the bound inside the dtype's range",
        ),
        Edge(
            "a float bound is outside the dtype's range",
            lambda x, *bounds: outside_range(x, *bounds) & x.is_floating_point(),
            float_example,
            "The bound rounds to infinity. torch raises if it is a number.",
            convention="value",
            dtype=torch.float16,
            before_promotion=True,
        ),
    ]


def out_of_range_bounds(draw: Draws) -> list[Any]:
    if draw.dtype in INTEGERS[:-1]:
        limits = torch.iinfo(draw.dtype)
        return [limits.min - 1, limits.max + 45, torch.tensor(limits.min - 3)]
    return [1e39, -1e39] if draw.dtype in FLOATS[:-1] else []


def _one_bound_samples(draw: Draws) -> Iterator[Sample]:
    numbers = [0, 1, 0.1, nan] + ([-0.0, inf] if draw.dtype.is_floating_point else [])
    yield from against_numbers(draw, *((..., b) for b in numbers + out_of_range_bounds(draw)))
    yield Sample("ordinary", (draw.ordinary((3, 4), (-4, 4)), 0.7))


def _zeros_of_both_signs(case: Case) -> Tensor:
    zeros = torch.stack([x == 0 for x in case.operands])
    negative = torch.stack([x.signbit() for x in case.operands])
    return (zeros & negative).any(0) & (zeros & ~negative).any(0)


ZERO_SIGN = KnownDifference(
    "sign of a tied zero",
    "Of two zeros, aten's vector loop returns the second and its scalar tail the first.",
    "value",
    _zeros_of_both_signs,
)


def _negative_zero_off_cpu(case: Case) -> Tensor | bool:
    x, limits = case.operands[0], case.call.args[1:]
    return not case.call.args[0].is_cpu and (not limits or 0 in limits) and (x == 0) & x.signbit()


ZERO_SIGN_OFF_CPU = KnownDifference(
    "sign of a zero on the corner",
    "CUDA's kernel takes the larger of -0 and a limit of 0 to be +0. The ref returns its input.",
    "value",
    _negative_zero_off_cpu,
    on_cpu=False,
)


def _one_bound(name: str, beyond: Callable[[Any, Any], Any], pick: Callable[..., int]) -> OpSpec:
    def tie(title: str, applies: Callable[..., Tensor], at: float, cure: str | None) -> Edge:
        return Edge(
            title,
            applies,
            ([at], [at]),
            "The input is returned, and gets the gradient. torch 2.14 gives each half, "
            "or the input none if the bound is a number.",
            value=lambda x, bound: x,
            gradient=(1, 0),
            convention="gradient",
            cure=cure,
            harms=(0, 1),
        )

    return OpSpec(
        name=name,
        op=getattr(refs, name),
        inplace_variant=getattr(refs, name + "_"),
        aten=f"torch.{name}",
        dtypes=BOOL + INTEGERS + FLOATS,
        oracle=Pointwise(
            lambda x, bound: Piecewise((bound, beyond(x, bound)), (x, True)),
            on_integers=lambda span, x, bound: saturated(span, pick(x, bound)),
        ),
        samples=ElementwiseSamples([(-4, 4), (-2, 2)], _one_bound_samples),
        bounds=EXACT,
        edges=[
            *range_edges(name, ([0, 9, 200], -1), ([1, inf], 1e5)),
            Edge(
                "an operand is NaN",
                any_nan,
                ([nan], [1]),
                "The value is NaN, and no operand gets a gradient. "
                "torch 2.14 gives it to both if the bound is a tensor.",
                value=nan,
                gradient=(0, 0),
                convention="gradient",
            ),
            tie(
                "the input is on its bound",
                lambda x, b: (x == b) & b.isfinite(),
                1,
                use_the_ref(name, "clamp"),
            ),
            tie("the input is on an infinite bound", operator.eq, inf, None),
        ],
        known=[ZERO_SIGN],
        refusals=[CPU_SCALAR],
        bad_calls=[
            SHAPE_MISMATCH,
            refuses(torch.complex64, [1], 0),
            BadCall(([True], True), NotImplementedError, "one bound only", torch.bool),
        ],
    )


def _clamped(x: Any, low: Any, high: Any) -> Any:
    return Piecewise((high, low > high), (low, x < low), (high, x > high), (x, True))


def _returned(position: int) -> Callable[..., Tensor]:
    """1 where this operand is the one returned, for bounds that do not cross."""

    def rule(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
        return [(low <= x) & (x <= high), x < low, x > high][position].double()

    return rule


def _tie(
    title: str, applies: Callable[..., Tensor], example: tuple[Any, ...], cure: str | None
) -> Edge:
    return Edge(
        title,
        applies,
        example,
        "The input is returned before min, and min before max. The one returned gets the gradient. "
        "torch 2.14 gives an input on its bound half, or none if the bound is a number.",
        value=lambda x, low, high: torch.where(x < low, low, torch.where(x > high, high, x)),
        gradient=(_returned(0), _returned(1), _returned(2)),
        second=0,
        convention="gradient",
        cure=cure,
        harms=(0, 1, 2),
    )


def _two_bound_samples(draw: Draws) -> Iterator[Sample]:
    pairs: list[tuple[Any, Any]] = [(0, 1), (3, 1), (1, 1), (0.5, None), (None, 2), (nan, 1)]
    pairs += [(b, None) for b in out_of_range_bounds(draw)[:1]]
    pairs += [(b, b) for b in out_of_range_bounds(draw)[1:]]
    yield from against_numbers(draw, *((..., *pair) for pair in pairs))
    x, bound = draw.ordinary((2, 6), (-4, 4))
    yield Sample("ordinary", (x, bound, None))
    yield Sample("ordinary", (x, None, bound))
    yield Sample("ordinary", (x, -0.7, 1.3))


def _without_three_bools(sampler: Sampler) -> Sampler:
    """aten has no kernel for them. A bad call covers that."""
    return lambda draw: (
        sample
        for sample in sampler(draw)
        if sum(getattr(x, "dtype", None) == torch.bool for x in sample.args) < 3
    )


def _composed(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    x = x if low is None else torch.clamp_min(x, low)
    return x if high is None else torch.clamp_max(x, high)


def _ordered_otherwise(case: Case) -> Tensor:
    """Where two operands have another order in the dtype that they alone promote to."""
    found = torch.tensor(False, device="cpu")
    pairs = zip(case.call.args, case.operands, strict=False)
    tensors = [(x.cpu(), promoted) for x, promoted in pairs if isinstance(x, Tensor)]
    for (a, promoted_a), (b, promoted_b) in itertools.combinations(tensors, 2):
        found = (
            found | ((a < b) != (promoted_a < promoted_b)) | ((a > b) != (promoted_a > promoted_b))
        )
    return found


def _promoted_first(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    dtype = torch.clamp(x, low, high).dtype
    return _composed(*(b.to(dtype) if isinstance(b, Tensor) else b for b in (x, low, high)))


_CLAMP = OpSpec(
    name="clamp",
    op=refs.clamp,
    inplace_variant=refs.clamp_,
    aten="torch.clamp",
    dtypes=BOOL + INTEGERS + FLOATS,
    oracle=Pointwise(
        _clamped,
        on_integers=lambda span, x, low, high: saturated(span, min(max(x, low), high)),
        absent={1: -math.inf, 2: math.inf},
    ),
    samples=_without_three_bools(
        ElementwiseSamples([(-4, 4), (-3, -0.1), (0.1, 3)], _two_bound_samples)
    ),
    bounds=EXACT,
    edges=[
        *range_edges("clamp", ([0, 9, 200], -1), ([1, inf], None, 1e5)),
        Edge(
            "an operand is NaN",
            any_nan,
            ([nan], [0], [1]),
            "The value is NaN, and no operand gets a gradient.",
            value=nan,
            gradient=(0, 0, 0),
            convention="gradient",
        ),
        Edge(
            "the bounds cross",
            lambda x, low, high: low > high,
            ([0, 5], 3, 1),
            "max is returned, and gets the gradient.",
            value=lambda x, low, high: high,
            gradient=(0, 0, 1),
        ),
        _tie(
            "the input is on its bound",
            lambda x, low, high: ((x == low) & low.isfinite()) | ((x == high) & high.isfinite()),
            ([0, 0.5, 1], 0, 1),
            use_the_ref("clamp"),
        ),
        _tie("the bounds are equal", lambda x, low, high: low == high, ([0], [1], [1]), None),
        _tie(
            "the input is on an infinite bound",
            lambda x, low, high: (x == low) | (x == high),
            ([inf], [0], [inf]),
            None,
        ),
    ],
    known=[
        ZERO_SIGN,
        KnownDifference(
            "clamp is not clamp_max of clamp_min",
            "Where the bounds are not in order, or at NaN, aten's gradient for clamp is not that "
            "of its own two one-sided clamps.",
            "gradient",
            lambda case: ~(case.operands[1] < case.operands[2]) | case.operands[0].isnan(),
            instead=_composed,
        ),
        KnownDifference(
            "comparison in another dtype",
            "aten's backward compares two operands in the dtype that they alone promote to, which "
            "with three dtypes can be another than its forward's.",
            "gradient",
            _ordered_otherwise,
            instead=_promoted_first,
            example=(
                torch.tensor(1.001, dtype=torch.float32, device="cpu"),
                [0],
                torch.ones(1, dtype=torch.bfloat16, device="cpu"),
            ),
        ),
    ],
    refusals=[
        KnownRefusal(
            "a tensor bound beside a number",
            "aten has one overload for two numbers and one for two tensors. The ref takes a mix.",
            "invalid combination of arguments",
            ([1, 2], [0, 3], 2.5),
            lambda x, *bounds: (
                sorted(torch.is_tensor(b) for b in bounds if b is not None) == [False, True]
            ),
        ),
        CPU_SCALAR,
    ],
    bad_calls=[
        SHAPE_MISMATCH,
        BadCall(([1],), RuntimeError, "must not be None"),
        refuses(torch.complex64, [1], 0, 1),
        BadCall(([True], [True], [True]), NotImplementedError, "one bound only", torch.bool),
    ],
)


def _hardtanh_samples(draw: Draws) -> Iterator[Sample]:
    yield from against_numbers(draw, (..., 0, 6), (..., 0.5, 2.5), (..., 1, 1))
    if draw.dtype.is_floating_point:
        yield Sample("ties", (draw.tensor([0.1, -0.1]), -0.1, 0.1))
        yield Sample("ties", (draw.tensor([0.9, -0.9]), -0.9, 0.9))


def _with_unsigned_limits(sampler: Sampler) -> Sampler:
    """aten refuses the default limit of -1 for uint8."""
    return lambda draw: (
        sample._replace(args=(*sample.args, 0, 2))
        if draw.dtype == torch.uint8 and len(sample.args) == 1
        else sample
        for sample in sampler(draw)
    )


_HARDTANH = OpSpec(
    name="hardtanh",
    op=refs.hardtanh,
    inplace_variant=refs.hardtanh_,
    aten="torch.nn.functional.hardtanh",
    dtypes=INTEGERS + FLOATS,
    supports_out=False,
    oracle=Pointwise(
        lambda x, low=-1.0, high=1.0: Piecewise((low, x < low), (high, x > high), (x, True)),
        on_integers=lambda span, x, low, high: min(
            max(x, saturated(span, low)), saturated(span, high)
        ),
        rounds_parameters=True,
    ),
    samples=_with_unsigned_limits(ElementwiseSamples([(-3, 3)], _hardtanh_samples)),
    bounds=EXACT,
    edges=[
        Edge(
            "the input is NaN",
            any_nan,
            ([nan],),
            "The value is NaN, with no gradient. So it is everywhere if a limit is NaN.",
            value=nan,
            gradient=(0,),
        ),
        Edge(
            "the input is on a corner",
            lambda x, low, high: (x == low) | (x == high),
            ([-1, 1],),
            "The input is returned, with no gradient. In a half type torch does give one, if the "
            "limit was rounded inward.",
            value=lambda x, low, high: x,
            gradient=(0,),
            convention="gradient",
        ),
    ],
    known=[ZERO_SIGN_OFF_CPU],
    refusals=[
        KnownRefusal(
            "a limit outside the dtype's range",
            "aten refuses it. Under STABLE it saturates or rounds to infinity, as clamp's does.",
            "without overflow|unsigned type with negative limits|outside the representable range",
            ([1, 2], 0, 1e39),
            only_stable=True,
        )
    ],
    bad_calls=[
        BadCall(([1], 2, 1), ValueError, "cannot be greater"),
        refuses(torch.bool, [True], error=RuntimeError),
    ],
)

OPS = [
    _CLAMP,
    _one_bound("clamp_min", operator.lt, max),
    _one_bound("clamp_max", operator.gt, min),
    _HARDTANH,
]
