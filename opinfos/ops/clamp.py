"""clamp_min, clamp_max, clamp and hardtanh."""

import itertools
import operator
from collections.abc import Callable, Iterator
from math import inf, nan
from typing import Any

import torch
from sympy import Piecewise
from torch import Tensor

from ... import refs
from ..differences import KnownRefusal, known
from ..edges import Edge, Inputs, any_nan, where
from ..oracles import Case, Pointwise
from ..samples import Draws, ElementwiseSamples, Sample
from ..samples.draws import FLOATS, INTEGERS
from ..spec import BadCall, OpSpec
from .common import CPU_SCALAR, against_numbers, refuses, spec, without_bools

EXACT = (0, 0, 0)


def saturated(span: range, x: float) -> int:
    return int(min(max(x, span[0]), span[-1]))


def outside_range(what: str, of: torch.dtype, example: Any, says: str, cure: Any = None) -> Edge:
    """Where a 0-d operand does not fit the dtype that it is cast to, which is of this kind."""

    def applies(x: Tensor, *bounds: Tensor) -> Tensor:
        found = torch.tensor(False, device="cpu")
        for bound, operand in ((b, each) for b in bounds for each in (x, b)):
            dtype = torch.result_type(x, bound.real)
            if operand.ndim == 0 and dtype not in (operand.dtype, torch.bool):
                limits = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
                wide = operand.real.double() if dtype.is_floating_point else operand.long()
                found = found | (((wide < limits.min) | (wide > limits.max)) & wide.isfinite())
        return found & (x.is_floating_point() == of.is_floating_point)

    inputs = where(f"{what} is outside the dtype's range", applies, *example)
    return inputs.gives(note=says, convention="value", dtype=of, before_promotion=True, cure=cure)


def _range_edges(*float_bounds: Any) -> Iterator[Edge]:
    says = "The bound saturates. torch wraps it or raises."
    cure = "call refs.{name}, or keep the bound inside the dtype's range"
    yield outside_range("an integer bound", torch.uint8, ([0, 9, 200], -1), says, cure)
    says = "The bound rounds to infinity. torch raises if it is a number."
    yield outside_range("a float bound", torch.float16, ([1, inf], *float_bounds), says)


def _out_of_range_bounds(draw: Draws) -> list[Any]:
    if draw.dtype in INTEGERS[:-1]:
        limits = torch.iinfo(draw.dtype)
        return [limits.min - 1, limits.max + 45, torch.tensor(limits.min - 3)]
    return [1e39, -1e39] if draw.dtype in FLOATS[:-1] else []


def _one_bound_samples(draw: Draws) -> Iterator[Sample]:
    numbers = [0, 1, 0.1, nan] + ([-0.0, inf] if draw.dtype.is_floating_point else [])
    yield from against_numbers(*((..., b) for b in numbers + _out_of_range_bounds(draw)))(draw)
    yield Sample("ordinary", (draw.ordinary((3, 4)), 0.7))


@known("value", "sign of a tied zero")
def zero_sign(case: Case) -> Tensor:
    """Of two zeros, aten's vector loop returns the second and its scalar tail the first."""
    zeros = torch.stack([x == 0 for x in case.operands])
    negative = torch.stack([x.signbit() for x in case.operands])
    return (zeros & negative).any(0) & (zeros & ~negative).any(0)


@known("value", "sign of a zero on the corner", on_cpu=False)
def zero_sign_off_cpu(case: Case) -> Tensor | bool:
    """CUDA's kernel takes the larger of -0 and a limit of 0 to be +0. The ref returns its input."""
    x, limits = case.operands[0], case.call.args[1:]
    return not case.call.args[0].is_cpu and (not limits or 0 in limits) and (x == 0) & x.signbit()


def _one_bound(ref: Any, beyond: Callable[[Any, Any], Any], pick: Callable[..., int]) -> OpSpec:
    def tie(inputs: Inputs, **harm: Any) -> Edge:
        note = (
            "The input is returned, and gets the gradient. torch 2.14 gives each half, "
            "or the input none if the bound is a number."
        )
        return inputs.gives(lambda x, bound: x, (1, 0), note, convention="gradient", **harm)

    on_bound = where("the input is on its bound", lambda x, b: (x == b) & b.isfinite(), [1], [1])
    return spec(
        ref,
        Pointwise(
            lambda x, bound: Piecewise((bound, beyond(x, bound)), (x, True)),
            on_integers=lambda span, x, bound: saturated(span, pick(x, bound)),
        ),
        ulp=EXACT,
        spans=[(-4, 4), (-2, 2)],
        more=_one_bound_samples,
        edges=[
            *_range_edges(1e5),
            where("an operand is NaN", any_nan, [nan], [1]).gives(
                nan,
                0,
                "torch 2.14 gives it to both if the bound is a tensor.",
                convention="gradient",
            ),
            tie(on_bound, harms=(0, 1)),
            tie(where("the input is on an infinite bound", operator.eq, [inf], [inf])),
        ],
        known=[zero_sign],
        refusals=[CPU_SCALAR],
        bad_calls=[
            refuses(torch.complex64, [1], 0),
            BadCall(([True], True), NotImplementedError, "one bound only", torch.bool),
        ],
    )


def _tie(name: str, applies: Callable[..., Tensor], *example: Any, **harm: Any) -> Edge:
    return where(name, applies, *example).gives(
        lambda x, low, high: torch.where(x < low, low, torch.where(x > high, high, x)),
        (
            lambda x, low, high: (low <= x) & (x <= high),
            lambda x, low, high: x < low,
            lambda x, low, high: x > high,
        ),
        "The input is returned before min, and min before max. The one returned gets the gradient. "
        "torch 2.14 gives an input on its bound half, or none if the bound is a number.",
        second=0,
        convention="gradient",
        **harm,
    )


def _on_bound(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return (x == low) | (x == high)


def _two_bound_samples(draw: Draws) -> Iterator[Sample]:
    pairs: list[tuple[Any, Any]] = [(0, 1), (3, 1), (1, 1), (0.5, None), (None, 2), (nan, 1)]
    pairs += [(b, b if n else None) for n, b in enumerate(_out_of_range_bounds(draw))]
    yield from against_numbers(*((..., *pair) for pair in pairs))(draw)
    x, bound = draw.ordinary((2, 6))
    for bounds in ((bound, None), (None, bound), (-0.7, 1.3)):
        yield Sample("ordinary", (x, *bounds))


def _composed(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    x = x if low is None else torch.clamp_min(x, low)
    return x if high is None else torch.clamp_max(x, high)


@known("gradient", "clamp is not clamp_max of clamp_min", instead=_composed)
def _out_of_order(case: Case) -> Tensor:
    """Where the bounds are not in order, or at NaN, aten's gradient for clamp is not that of its
    own two one-sided clamps."""
    return ~(case.operands[1] < case.operands[2]) | case.operands[0].isnan()


def _promoted_first(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    dtype = torch.clamp(x, low, high).dtype
    return _composed(*(b.to(dtype) if isinstance(b, Tensor) else b for b in (x, low, high)))


_THREE_DTYPES = (
    torch.tensor(1.001, dtype=torch.float32, device="cpu"),
    [0],
    torch.ones(1, dtype=torch.bfloat16, device="cpu"),
)


@known("gradient", "comparison in another dtype", instead=_promoted_first, example=_THREE_DTYPES)
def _ordered_otherwise(case: Case) -> Tensor:
    """aten's backward compares two operands in the dtype that they alone promote to, which with
    three dtypes can be another than its forward's."""
    found = torch.tensor(False, device="cpu")
    pairs = zip(case.call.args, case.operands, strict=False)
    tensors = [(x.cpu(), promoted) for x, promoted in pairs if isinstance(x, Tensor)]
    for (a, wide_a), (b, wide_b) in itertools.combinations(tensors, 2):
        found = found | ((a < b) != (wide_a < wide_b)) | ((a > b) != (wide_a > wide_b))
    return found


def _clamped(x: Any, low: Any, high: Any) -> Any:
    return Piecewise((high, low > high), (low, x < low), (high, x > high), (x, True))


_CLAMP = spec(
    refs.clamp,
    Pointwise(
        _clamped,
        on_integers=lambda span, x, low, high: saturated(span, min(max(x, low), high)),
        absent={1: -inf, 2: inf},
    ),
    ulp=EXACT,
    samples=without_bools(
        3, ElementwiseSamples([(-4, 4), (-3, -0.1), (0.1, 3)], _two_bound_samples)
    ),
    edges=[
        *_range_edges(None, 1e5),
        where("an operand is NaN", any_nan, [nan], [0], [1]).gives(nan, 0, convention="gradient"),
        where("the bounds cross", lambda x, low, high: low > high, [0, 5], 3, 1).gives(
            lambda x, low, high: high, (0, 0, 1), "max is returned, and gets the gradient."
        ),
        _tie(
            "the input is on its bound",
            lambda x, *bounds: _on_bound(x, *bounds) & x.isfinite(),
            *([0, 0.5, 1], 0, 1),
            harms=(0, 1, 2),
        ),
        _tie("the bounds are equal", lambda x, low, high: low == high, [0], [1], [1]),
        _tie("the input is on an infinite bound", _on_bound, [inf], [0], [inf]),
    ],
    known=[zero_sign, _out_of_order, _ordered_otherwise],
    refusals=[
        KnownRefusal(
            "a tensor bound beside a number",
            "aten has one overload for two numbers and one for two tensors. The ref takes a mix.",
            "invalid combination of arguments",
            ([1, 2], [0, 3], 2.5),
            lambda x, *bounds: len({torch.is_tensor(b) for b in bounds if b is not None}) == 2,
        ),
        CPU_SCALAR,
    ],
    bad_calls=[
        BadCall(([1],), RuntimeError, "must not be None"),
        refuses(torch.complex64, [1], 0, 1),
        BadCall(([True], [True], [True]), NotImplementedError, "one bound only", torch.bool),
    ],
)


def _hardtanh_samples(draw: Draws) -> Iterator[Sample]:
    numbers = against_numbers((..., 0, 6), (..., 0.5, 2.5), (..., 1, 1))
    for sample in ElementwiseSamples([(-3, 3)], numbers)(draw):
        # aten refuses the default limit of -1 for uint8.
        unsigned = draw.dtype == torch.uint8 and len(sample.args) == 1
        yield sample._replace(args=(*sample.args, 0, 2)) if unsigned else sample
    for limit in (0.1, 0.9) if draw.dtype.is_floating_point else ():
        yield Sample("ties", (draw.tensor([limit, -limit]), -limit, limit))


_HARDTANH = spec(
    refs.hardtanh,
    Pointwise(
        lambda x, low=-1.0, high=1.0: Piecewise((low, x < low), (high, x > high), (x, True)),
        on_integers=lambda span, x, low, high: min(
            max(x, saturated(span, low)), saturated(span, high)
        ),
        rounds_parameters=True,
    ),
    ulp=EXACT,
    samples=_hardtanh_samples,
    edges=[
        where("the input is NaN", any_nan, [nan]).gives(nan, 0, "So it is if a limit is NaN."),
        where("the input is on a corner", _on_bound, [-1, 1]).gives(
            lambda x, low, high: x,
            0,
            "The input is returned, with no gradient. In a half type torch does give one, if the "
            "limit was rounded inward.",
            convention="gradient",
        ),
    ],
    known=[zero_sign_off_cpu],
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
    _one_bound(refs.clamp_min, operator.lt, max),
    _one_bound(refs.clamp_max, operator.gt, min),
    _HARDTANH,
]
