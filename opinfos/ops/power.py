"""pow."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from sympy import Eq, Mod, Piecewise, exp, log
from torch import Tensor

from ... import refs
from ..differences import KnownDifference, KnownRefusal
from ..edges import ANY, Edge, any_nan
from ..oracles.cases import Case, Scale, Situation
from ..oracles.pointwise import Pointwise
from ..samples.draws import BOOL, COMPLEX, FLOATS, INTEGERS, Draws
from ..samples.regions import ElementwiseSamples, Sample
from ..spec import BadCall, Bounds, OpSpec
from .common import (
    HALF_PRECISION_BACKWARD,
    SHAPE_MISMATCH,
    against_numbers,
    inf,
    nan,
    refuses,
    use_the_ref,
)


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


def _is_odd(y: Tensor) -> Tensor:
    return y.remainder(2) == 1


def _sign(x: Tensor, y: Tensor) -> Tensor:
    return torch.where(x.signbit() & _is_odd(y), -1.0, 1.0).double()


def _vanishes(x: Tensor, y: Tensor) -> Tensor:
    return ((x.abs() < 1) & (y > 0)) | ((x.abs() > 1) & (y < 0))


def _at_limit(x: Tensor, y: Tensor) -> Tensor:
    return (x == 0) | x.isinf() | y.isinf()


def _infinite_slope_in_x(x: Tensor, y: Tensor) -> Tensor:
    outward = torch.where(x.isinf() & (y <= 1), (y == 1).double(), y * inf)
    return outward * _sign(x, y) * torch.where(x.signbit(), -1, 1)


def _zero_base(
    name: str,
    applies: Any,
    y: float,
    says: str,
    slope: float,
    curve: float,
    cure: str | None = None,
) -> Edge:
    return Edge(
        name,
        lambda x, y: (x == 0) & applies(y),
        ([0], [y]),
        says,
        value=lambda x, y: 0 * _sign(x, y),
        gradient=(slope, 0),
        second={(0, 0): curve},
        cure=cure,
        harms=(0,),
    )


_CURE = use_the_ref("pow")

_EDGES = [
    Edge(
        "the exponent is 0, and the base is 0 or not finite",
        lambda x, y: (y == 0) & ((x == 0) | ~x.isfinite()),
        ([0, inf, nan], [0]),
        "The value is 1, with no gradient and no second derivative.",
        value=1,
        gradient=(0, 0),
        second={(0, 0): 0},
    ),
    Edge(
        "the base is 1 and the exponent not finite, or -1 and infinite",
        lambda x, y: ((x == 1) & y.isnan()) | ((x.abs() == 1) & y.isinf()),
        ([1, -1], [nan, inf]),
        "The value is 1, with no gradient.",
        value=1,
        gradient=(0, 0),
    ),
    Edge(
        "any other NaN operand",
        any_nan,
        ([nan], [2]),
        "The value is NaN, and so are the gradients, but for the slope 1 of a first power.",
        value=nan,
        gradient=(lambda x, y: torch.where(y == 1, 1, nan), nan),
        second={(0, 1): nan, (1, 1): nan},
    ),
    Edge(
        "the base is negative and the exponent not whole",
        lambda x, y: (x < 0) & x.isfinite() & (y != y.floor()),
        ([-2], [0.5]),
        "The value is NaN, and so are the gradients.",
        value=nan,
        gradient=(nan, nan),
        second=nan,
    ),
    _zero_base(
        "the base is 0 and the exponent between 0 and 1",
        lambda y: (y > 0) & (y < 1),
        0.5,
        "The value is 0. Its slope is infinite, so the gradient is 0.",
        slope=0,
        curve=0,
        cure=_CURE,
    ),
    _zero_base("the base is 0 and the exponent 1", lambda y: y == 1, 1, "The slope is 1.", 1, 0),
    _zero_base(
        "the base is 0 and the exponent 2", lambda y: y == 2, 2, "The second derivative is 2.", 0, 2
    ),
    Edge(
        "any other power that tends to 0",
        lambda x, y: _at_limit(x, y) & _vanishes(x, y),
        ([0, -inf, 0.5], [3, -0.5, inf]),
        "The value is 0, negative for an odd power of a negative base, with no gradient.",
        value=lambda x, y: 0 * _sign(x, y),
        gradient=(0, 0),
    ),
    Edge(
        "the base is 0 and the exponent negative",
        lambda x, y: (x == 0) & (y < 0),
        ([0], [-1]),
        "The value is infinite, and the gradients are their infinite limits.",
        value=lambda x, y: inf * _sign(x, y),
        gradient=(_infinite_slope_in_x, lambda x, y: -inf * _sign(x, y)),
        second={(0, 0): lambda x, y: inf * _sign(x, y), (1, 1): lambda x, y: inf * _sign(x, y)},
        cure="keep the base away from 0, as with refs.clamp_min",
        harms=(0, 1),
    ),
    Edge(
        "any other power that tends to infinity",
        _at_limit,
        ([-inf, 2], [0.5, inf]),
        "The value is infinite, and the gradients are their limits.",
        value=lambda x, y: inf * _sign(x, y),
        gradient=(_infinite_slope_in_x, lambda x, y: inf * _sign(x, y) * (x.abs() - 1).sign()),
        second={(1, 1): lambda x, y: inf * _sign(x, y)},
    ),
    Edge(
        "the base is negative and the exponent whole",
        lambda x, y: (x < 0) & (y == y.floor()),
        ([-2], [2]),
        "The exponent's gradient is that of abs(x) ** y, signed. torch's is NaN.",
        cure=_CURE,
        harms=(1,),
    ),
    Edge(
        "a complex base has the exponent 0",
        lambda x, y: (y == 0) & ((x == 0) | ~x.isfinite()),
        ([0], [0]),
        "The value is 1, with no gradient.",
        value=1,
        gradient=(0, 0),
        dtype=torch.complex64,
    ),
    Edge(
        "a complex base is 0, and the exponent has a positive real part",
        lambda x, y: (x == 0) & (y.real > 0) & y.isfinite(),
        ([0], [0.5 + 1j]),
        "The value is 0. The only gradient is the base's 1, for the exponent 1.",
        value=0,
        gradient=(lambda x, y: (y == 1).double(), 0),
        dtype=torch.complex64,
    ),
    Edge(
        "a complex base is 1, and the exponent not finite",
        lambda x, y: (x == 1) & ~y.isfinite(),
        ([1], [inf]),
        "The value is 1, with no gradient. torch agrees only if the base is a number.",
        value=1,
        gradient=(0, 0),
        convention="value",
        dtype=torch.complex64,
    ),
    Edge(
        "any other complex power at 0, or with an operand that is not finite",
        lambda x, y: (x == 0) | ~x.isfinite() | ~y.isfinite(),
        ([0], [-1]),
        "aten's kernel decides which parts are infinite or NaN.",
        value=ANY,
        gradient=(ANY, ANY),
        dtype=torch.complex64,
    ),
]


def _samples(draw: Draws) -> Iterator[Sample]:
    exponents: list[Any] = [0, 1, 2, 3, 39, 0.5]
    bases: list[Any] = [2, -1]
    if draw.dtype.is_floating_point:
        exponents += [4, -1, -2, -0.5, 1.5, -1.5, 2.5, -3, 1.1, inf, nan]
        bases += [0, 1, 1.1]
    elif draw.dtype.is_complex:
        exponents = [0, 1, 2, 3, -1, 0.5, 1.1, 0.5 - 1j]
    yield from against_numbers(draw, *((..., y) for y in exponents), *((x, ...) for x in bases))
    yield Sample("ordinary", (draw.ordinary((3, 4), (0.2, 4)), 1.7))
    yield Sample("ordinary", (1.7, draw.ordinary((3, 4), (-3, 3)).T))
    if not draw.dtype.is_floating_point:
        return

    # Exponents chosen so that the results spread over the dtype's whole range, and just beyond.
    limits = torch.finfo(draw.dtype)
    least = limits.smallest_normal * limits.eps
    near_one = 1 + draw.magnitudes((40,), limits.eps, 0.5)
    x = torch.cat([draw.magnitudes((40,), least, limits.max).abs(), near_one])
    y = draw.uniform((80,), (math.log(least) - 1, math.log(limits.max) + 1)) / x.double().log()
    yield Sample("whole range", (x, y.to(draw.dtype)))
    yield Sample("ordinary", (draw.ordinary((16,), (-4, -0.2)), -2))
    yield Sample("near overflow", (draw.tensor([limits.max**0.9]), 1.1))
    whole = draw.ordinary((24,), (-5, 5)).round()
    yield Sample("whole range", (draw.ordinary((24,), (-4, 4)), whole))


def _without_two_bools(draw: Draws) -> Iterator[Sample]:
    """aten has no kernel for them. A bad call covers that."""
    for sample in ElementwiseSamples([(0.2, 4), (-3, 3)], _samples)(draw):
        if any(getattr(x, "dtype", None) != torch.bool for x in sample.args):
            yield sample


def _number_exponent(case: Case, *values: float) -> bool:
    exponent = case.call.args[1]
    return not isinstance(exponent, Tensor) and (not values or exponent in values)


def _unrounded_number(case: Case) -> bool:
    numbers = [x for x in case.call.args if isinstance(x, float)]
    return any(torch.tensor(x, dtype=case.dtype).item() != x for x in numbers)


def _inexact_decrement(case: Case) -> Tensor | bool:
    y = case.call.args[1]
    if not isinstance(y, Tensor) or y.dtype in (case.dtype, torch.bool):
        return False
    return (y.cpu() - 1).to(case.dtype) != y.cpu().to(case.dtype) - 1


_KNOWN = [
    KnownDifference(
        "square root for a power of a half",
        "For the numbers 0.5 and -0.5 aten takes a square root, which differs from C's pow at -0 "
        "and -inf.",
        "value",
        lambda case: _number_exponent(case, 0.5, -0.5) and case.operands[0].real.signbit(),
    ),
    KnownDifference(
        "unrounded number",
        "aten's float32 vector loop rounds a number exponent, and its scalar tail does not.",
        "value",
        _unrounded_number,
    ),
    KnownDifference(
        "complex power of zero or to zero",
        "With a tensor exponent aten takes exp(y * log(x)) even at x = 0 or y = 0.",
        "value",
        lambda case: case.dtype.is_complex and (case.operands[0] == 0) | (case.operands[1] == 0),
    ),
    KnownDifference(
        "parity of a huge exponent",
        "aten's gradient is y * x ** (y - 1), whose sign is wrong for a negative base once y - 1 "
        "rounds to an even number.",
        "gradient",
        lambda case: (case.operands[0].real < 0) & (case.operands[1].abs() >= 2**24),
    ),
    KnownDifference(
        "exponent of a narrower dtype",
        "aten's gradient forms y - 1 in the exponent's own dtype, where it rounds or wraps.",
        "gradient",
        _inexact_decrement,
        example=(torch.tensor([3.0], dtype=torch.float64, device="cpu"), [0.1]),
    ),
    HALF_PRECISION_BACKWARD,
]

OPS = [
    OpSpec(
        name="pow",
        op=refs.pow,
        inplace_variant=refs.pow_,
        aten="torch.pow",
        dtypes=BOOL + INTEGERS + FLOATS + COMPLEX,
        oracle=Pointwise(
            _real_power,
            complex_formula=lambda x, y: exp(y * log(x)),
            on_integers=_integer_power,
            scale=_scale,
        ),
        samples=_without_two_bools,
        bounds=Bounds(value=3, gradient=4, second=8),
        edges=_EDGES,
        harmless=lambda x, y: isinstance(y, (int, float)) and y >= 1,
        known=_KNOWN,
        refusals=[
            KnownRefusal(
                "a half-precision complex result",
                "aten has no kernel for it, but needs none for the numbers 0 and 1 as exponent or "
                "1 as base. The refs take no such dtype.",
                "not implemented for torch.b?complex32",
                (torch.ones(1, dtype=torch.float16, device="cpu"), 0j),
                lambda x, y: (
                    (not torch.is_tensor(y) and y in (0, 1)) or (not torch.is_tensor(x) and x == 1)
                ),
                by="ref",
            )
        ],
        bad_calls=[
            SHAPE_MISMATCH,
            BadCall(([1, 2], -1), RuntimeError, "negative integer powers", torch.int64),
            BadCall(([1, 2], 200), RuntimeError, "without overflow", torch.int8),
            BadCall((2, 3), TypeError, "expected a Tensor"),
            refuses(torch.bool, [True], [True]),
        ],
    )
]
