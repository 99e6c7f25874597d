"""pow."""

import math
from collections.abc import Iterator
from dataclasses import replace
from math import inf, nan
from typing import Any

import torch
from sympy import Eq, Mod, Piecewise, exp, log
from torch import Tensor

from ... import refs
from ..differences import KnownDifference, KnownRefusal, known
from ..edges import ANY, any_nan, at, where
from ..oracles import Case, Pointwise, Scale, Situation
from ..samples import Draws, ElementwiseSamples, Sample
from ..spec import BadCall
from .common import against_numbers, half_precision, refuses, spec, without_bools


def _real_power(x: Any, y: Any) -> Any:
    mirrored = exp(y * log(-x))
    return Piecewise((exp(y * log(x)), x > 0), (mirrored, Eq(Mod(y, 2), 0)), (-mirrored, True))


def _integer_power(span: range, x: int, y: int) -> int:
    size = span.stop - span.start

    def wrapped(n: int) -> int:
        return (n - span.start) % size + span.start

    x, y = wrapped(x), wrapped(y)
    if y < 0:
        return int(x ** (y % 2)) if abs(x) == 1 else 0
    return wrapped(pow(x, y, size))


def _scale(at: Situation) -> Scale:
    x, y = at.operands
    size = x.abs()
    if x.is_complex():
        # As in aten, a complex power is exp(y * log(x)) in the result's own precision.
        return Scale(amplification=1 + (y.abs() + 1) * (size.log().abs() + math.pi))
    if at.quantity.kind == "value":
        return Scale()
    # The slope in x is y * x ** (y - 1). Rounding y - 1 is magnified by log(x), and either power
    # may leave the normal range while its product with y or log(x) stays inside it.
    logarithm = size.log().abs()
    in_x, in_y = at.quantity.by.count(0), at.quantity.by.count(1)
    floor = at.tiny * (1 + y.abs()) ** in_x * (1 + logarithm) ** in_y
    if in_x and in_y:
        floor = floor + (at.value.abs() + at.tiny) / size
    amplification = (1 + logarithm * (1 + y.abs())).clamp(max=2000) if in_x else torch.ones_like(x)
    largest_log = torch.maximum(size.log() * y, size.log() * (y - in_x)) + logarithm.log1p() * in_y
    return Scale(floor, amplification, overflows=largest_log > math.log(3.99) - math.log(at.tiny))


def _sign(x: Tensor, y: Tensor) -> Tensor:
    return torch.where(x.signbit() & (y.remainder(2) == 1), -1.0, 1.0).double()


def _zero(x: Tensor, y: Tensor) -> Tensor:
    return 0 * _sign(x, y)


def _infinite(x: Tensor, y: Tensor) -> Tensor:
    return inf * _sign(x, y)


def _zeroth_power(x: Tensor, y: Tensor) -> Tensor:
    return (y == 0) & ((x == 0) | ~x.isfinite())


def _at_limit(x: Tensor, y: Tensor) -> Tensor:
    return (x == 0) | x.isinf() | y.isinf()


def _infinite_slope_in_x(x: Tensor, y: Tensor) -> Tensor:
    outward = torch.where(x.isinf() & (y <= 1), (y == 1).double(), y * inf)
    return outward * _sign(x, y) * torch.where(x.signbit(), -1, 1)


_EDGES = [
    where(
        "the exponent is 0, and the base is 0 or not finite", _zeroth_power, [0, inf, nan], [0]
    ).gives(1, 0, "The second derivative is 0 too."),
    where(
        "the base is 1 and the exponent not finite, or -1 and infinite",
        lambda x, y: ((x == 1) & y.isnan()) | ((x.abs() == 1) & y.isinf()),
        [1, -1],
        [nan, inf],
    ).gives(1, 0),
    where("any other NaN operand", any_nan, [nan], [2]).gives(
        nan,
        (lambda x, y: torch.where(y == 1, 1, nan), nan),
        "So are the gradients, but for the slope 1 of a first power.",
        second={(0, 1): nan, (1, 1): nan},
    ),
    where(
        "the base is negative and the exponent not whole",
        lambda x, y: (x < 0) & x.isfinite() & (y != y.floor()),
        [-2],
        [0.5],
    ).gives(nan, nan, second=nan),
    where(
        "the base is 0 and the exponent between 0 and 1",
        lambda x, y: (x == 0) & (y > 0) & (y < 1),
        [0],
        [0.5],
    ).gives(_zero, 0, "The value is 0. Its slope is infinite, so the gradient is 0.", harms=(0,)),
    at([0], [1], name="the base is 0 and the exponent 1").gives(_zero, (1, 0), "The slope is 1."),
    at([0], [2], name="the base is 0 and the exponent 2").gives(
        _zero, 0, "The second derivative is 2.", second={(0, 0): 2}
    ),
    where(
        "any other power that tends to 0",
        lambda x, y: _at_limit(x, y) & ((x.abs() - 1).sign() * y < 0),
        [0, -inf, 0.5],
        [3, -0.5, inf],
    ).gives(
        _zero, 0, "The value is 0, or -0 for an odd power of a negative base, with no gradient."
    ),
    where(
        "the base is 0 and the exponent negative", lambda x, y: (x == 0) & (y < 0), [0], [-1]
    ).gives(
        _infinite,
        (_infinite_slope_in_x, lambda x, y: -_infinite(x, y)),
        "The value is infinite, and the gradients are their infinite limits.",
        second={(0, 0): _infinite, (1, 1): _infinite},
        cure="keep the base away from 0, as with refs.clamp_min",
        harms=(0, 1),
    ),
    where("any other power that tends to infinity", _at_limit, [-inf, 2], [0.5, inf]).gives(
        _infinite,
        (_infinite_slope_in_x, lambda x, y: _infinite(x, y) * (x.abs() - 1).sign()),
        "The value is infinite, and the gradients are their limits.",
        second={(1, 1): _infinite},
    ),
    where(
        "the base is negative and the exponent whole",
        lambda x, y: (x < 0) & (y == y.floor()),
        [-2],
        [2],
    ).gives(
        note="The exponent's gradient is that of abs(x) ** y, signed. torch's is NaN.", harms=(1,)
    ),
]

_COMPLEX_EDGES = [
    where("a complex base has the exponent 0", _zeroth_power, [0], [0]).gives(1, 0),
    where(
        "a complex base is 0, and the exponent has a positive real part",
        lambda x, y: (x == 0) & (y.real > 0) & y.isfinite(),
        [0],
        [0.5 + 1j],
    ).gives(0, (lambda x, y: y == 1, 0), "The only gradient is the base's 1, for the exponent 1."),
    where(
        "a complex base is 1, and the exponent not finite",
        lambda x, y: (x == 1) & ~y.isfinite(),
        [1],
        [inf],
    ).gives(1, 0, "torch agrees only if the base is a number.", convention="value"),
    where(
        "any other complex power at 0, or with an operand that is not finite",
        lambda x, y: (x == 0) | ~x.isfinite() | ~y.isfinite(),
        [0],
        [-1],
    ).gives(ANY, ANY, "aten's kernel decides which parts are infinite or NaN."),
]


def _samples(draw: Draws) -> Iterator[Sample]:
    exponents: list[Any] = [0, 1, 2, 3, 39, 0.5]
    bases: list[Any] = [2, -1]
    if draw.dtype.is_floating_point:
        exponents += [4, -1, -2, -0.5, 1.5, -1.5, 2.5, -3, 1.1, inf, nan]
        bases += [0, 1, 1.1]
    elif draw.dtype.is_complex:
        exponents = [0, 1, 2, 3, -1, 0.5, 1.1, 0.5 - 1j]
    yield from against_numbers(*((..., y) for y in exponents), *((x, ...) for x in bases))(draw)
    yield Sample("ordinary", (draw.ordinary((3, 4), (0.2, 4)), 1.7))
    yield Sample("ordinary", (1.7, draw.ordinary((3, 4), (-3, 3)).T))
    if not draw.dtype.is_floating_point:
        return

    # Exponents chosen so that the results spread over the dtype's whole range, and just beyond.
    near_one = 1 + draw.magnitudes((40,), draw.eps, 0.5)
    x = torch.cat([draw.magnitudes((40,), draw.least, draw.max).abs(), near_one])
    y = draw.uniform((80,), (math.log(draw.least) - 1, math.log(draw.max) + 1)) / x.double().log()
    yield Sample("whole range", (x, y.to(draw.dtype)))
    yield Sample("ordinary", (draw.ordinary((16,), (-4, -0.2)), -2))
    yield Sample("near overflow", (draw.tensor([draw.max**0.9]), 1.1))
    whole = draw.ordinary((24,), (-5, 5)).round()
    yield Sample("whole range", (draw.ordinary((24,)), whole))


@known("value", "square root for a power of a half")
def _takes_a_root(case: Case) -> Tensor | bool:
    """For the numbers 0.5 and -0.5 aten takes a square root, which differs from C's pow at -0 and
    -inf."""
    y = case.call.args[1]
    return not isinstance(y, Tensor) and y in (0.5, -0.5) and case.operands[0].real.signbit()


@known("value", "unrounded number")
def _unrounded_number(case: Case) -> bool:
    """aten's float32 vector loop rounds a number exponent, and its scalar tail does not."""
    numbers = [x for x in case.call.args if isinstance(x, float)]
    return any(torch.tensor(x, dtype=case.dtype).item() != x for x in numbers)


_NARROWER = (torch.tensor([3.0], dtype=torch.float64, device="cpu"), [0.1])


@known("gradient", "exponent of a narrower dtype", example=_NARROWER)
def _inexact_decrement(case: Case) -> Tensor | bool:
    """aten's gradient forms y - 1 in the exponent's own dtype, where it rounds or wraps."""
    y = case.call.args[1]
    if not isinstance(y, Tensor) or y.dtype in (case.dtype, torch.bool):
        return False
    return (y.cpu() - 1).to(case.dtype) != y.cpu().to(case.dtype) - 1


_AT_ZERO = KnownDifference(
    "complex power of zero or to zero",
    "With a tensor exponent aten takes exp(y * log(x)) even at x = 0 or y = 0.",
    "value",
    lambda case: case.dtype.is_complex and (case.operands[0] == 0) | (case.operands[1] == 0),
)
_PARITY = KnownDifference(
    "parity of a huge exponent",
    "aten's gradient is y * x ** (y - 1), whose sign is wrong for a negative base once y - 1 "
    "rounds to an even number.",
    "gradient",
    lambda case: (case.operands[0].real < 0) & (case.operands[1].abs() >= 2**24),
)
_COMPLEX_HALF = KnownRefusal(
    "a half-precision complex result",
    "aten has no kernel for it, but needs none for the numbers 0 and 1 as exponent or 1 as base. "
    "The refs take no such dtype.",
    "not implemented for torch.b?complex32",
    (torch.ones(1, dtype=torch.float16, device="cpu"), 0j),
    lambda x, y: (not torch.is_tensor(y) and y in (0, 1)) or (not torch.is_tensor(x) and x == 1),
    by="ref",
)

OPS = [
    spec(
        refs.pow,
        Pointwise(_real_power, lambda x, y: exp(y * log(x)), _integer_power, scale=_scale),
        ulp=(3, 4, 8),
        samples=without_bools(2, ElementwiseSamples([(0.2, 4), (-3, 3)], _samples)),
        edges=[*_EDGES, *(replace(edge, dtype=torch.complex64) for edge in _COMPLEX_EDGES)],
        harmless=lambda x, y: isinstance(y, (int, float)) and y >= 1,
        known=[
            _takes_a_root,
            _unrounded_number,
            _AT_ZERO,
            _PARITY,
            _inexact_decrement,
            half_precision,
        ],
        refusals=[_COMPLEX_HALF],
        bad_calls=[
            BadCall(([1, 2], -1), RuntimeError, "negative integer powers", torch.int64),
            BadCall(([1, 2], 200), RuntimeError, "without overflow", torch.int8),
            refuses(torch.bool, [True], [True]),
        ],
    )
]
