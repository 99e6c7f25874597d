"""sqrt and hypot."""

from torch import Tensor

from .. import prims
from ..core import Call, elementwise, variant
from ..prims import all_of, any_of, floor, frozen, isfinite, isinf, isnan, where
from .guarding import at_points, has_branch_points, larger_size, step, unary, unit_for
from .overflow import shows_overflow, with_nan_slope


@unary(aten="sqrt", steep=at_points(0), saves_result=True)
def sqrt(input: Tensor) -> Tensor:
    """The square root. Its slope at 0 is infinite, so the gradient there is 0."""
    zero = input == 0
    # `floor` has no slope, and keeps the sign of a zero.
    return where(zero, floor(input), prims.sqrt(where(zero, 1, input)))


@elementwise(aten="hypot", guards_kernel=True, inplace=True, conventions=("overflow",))
def hypot(input: Tensor, other: Tensor, *, call: Call) -> Tensor:
    """`sqrt(input**2 + other**2)`, with no overflow on the way. At (0, 0) the gradient is 0."""
    origin, infinite = all_of(input == 0, other == 0), any_of(isinf(input), isinf(other))
    x, y = (where(any_of(origin, infinite), 1, side) for side in (input, other))
    length = frozen(prims.hypot(x, y))
    length = length + _lengthening(x, y, length)
    return where(origin, 0, where(infinite, _infinite_length(input, other, call), length))


def _lengthening(x: Tensor, y: Tensor, length: Tensor) -> Tensor:
    """How the length grows with a step from `(x, y)`, split along that direction and across it."""
    unit = unit_for(larger_size(x, y))
    a, b = frozen(x / unit), frozen(y / unit)
    moderate = prims.hypot(a, b)
    cos, sin = a / moderate, b / moderate
    dx, dy = step(x), step(y)
    along, across = cos * dx + sin * dy, cos * dy - sin * dx
    return growth(length, along, across * (across / unit / moderate))


def growth(length: Tensor, along: Tensor, bend: Tensor) -> Tensor:
    """`hypot(length + along, across) - length`, given `bend = across**2 / length`.

    In this form no second derivative is 1 less a number near 1.
    """
    stretch = along / length + 1
    return along + bend / (prims.sqrt(stretch * stretch + bend / length) + stretch)


def _infinite_length(x: Tensor, y: Tensor, call: Call) -> Tensor:
    """In the limit, the infinite sides share the gradient. A NaN stays."""
    total = where(isfinite(x), 0, prims.abs(x)) + where(isfinite(y), 0, prims.abs(y))
    if shows_overflow(call):
        return with_nan_slope(total, any_of(isinf(x), isinf(y)))
    return where(all_of(isinf(x), isinf(y)), total * 0.5, total)


@variant(hypot, when=lambda call: call.semantics.hidden_nan == "aten")
def _infinity_hides_a_nan(x: Tensor, y: Tensor, *, call: Call) -> Tensor:
    sides = where(all_of(isnan(x), isinf(y)), 0, x), where(all_of(isnan(y), isinf(x)), 0, y)
    return hypot.definition(*sides, call=call)


has_branch_points(sqrt, prims.sqrt, 0)
