"""Arithmetic with no limit of range: a number is kept as `factor * exp(exponent)`.

A logarithm alone would cost up to 32 ULP in a quotient, and has no room for a sign. So this does
the arithmetic that was written, on numbers that an exact shift has brought near 1. Between
`exp(-16)` and `exp(16)` that shift is 0.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from math import inf

import torch

from ....refs.compat.tracing import known
from .nodes import Term, aten, broadcast, emit, where

_STEP = 16


class Order(IntEnum):
    NONE = 0
    WHOLE = 1
    """The exponent is a multiple of `_STEP`, so that a shift changes it exactly."""
    SETTLED = 2
    """And the factor lies between the value and 1, within about `_STEP` of 1 in its logarithm."""


@dataclass(frozen=True, eq=False)
class Scaled:
    factor: Term | None
    """None stands for 1."""
    exponent: Term
    order: Order = Order.NONE
    known_log: Term | None = None
    complement: "Scaled | None" = None
    """1 less the value, where that is known without subtracting."""
    negation_of: "Scaled | None" = None
    terms: "tuple[Scaled, ...]" = ()
    is_one: bool = False

    def map(self, change: Callable[[Term], Term]) -> "Scaled":
        """After a view or a cast."""
        parts = [x for x in (self.factor, self.exponent, self.known_log) if x is not None]
        changed = dict(zip(parts, map(change, broadcast(*parts)), strict=True))
        return Scaled(
            self.factor and changed[self.factor],
            changed[self.exponent],
            self.order,
            self.known_log and changed[self.known_log],
            self.complement and self.complement.map(change),
        )

    def parts(self) -> tuple[Term, Term]:
        factor, exponent = broadcast(self.factor or self.exponent.constant(1), self.exponent)
        return factor, exponent

    def size(self) -> Term:
        """Roughly `log(abs(value))`, with no gradient."""
        if self.factor is None:
            return self.exponent.apply("detach")
        # `run_decompositions` drops a `detach`. The `where` then keeps out the 0 / 0 of the log.
        magnitude = where(self.factor.equals(0), 0, self.factor).apply("abs")
        return (self.exponent + magnitude.apply("log")).apply("detach")

    def shifted(self, shift: Term | None = None) -> Term:
        """The value times `exp(-shift)`."""
        gap = self.exponent - shift if shift else self.exponent
        is_exact = shift is None or self.order is not Order.NONE
        rounding = 1 if shift is None or is_exact else _rounded_off(self.exponent - (gap + shift))
        if self.factor is None:
            return gap.apply("exp") if is_exact else gap.apply("exp") * rounding
        # The factor may bring an exponential back into range, so a large one comes in halves.
        # Beside a factor of 0 they must be finite, while the factor's gradient still overflows.
        # No choice has a gradient, since strong zeros would have to follow each as a mask.
        limit, fixed = 0.9 * math.log(torch.finfo(gap.fake.dtype).max), gap.apply("detach")
        is_idle = self.factor.equals(0) & (fixed > 2 * limit) & (fixed < inf)
        is_far = (fixed.apply("abs") > limit) & (fixed.apply("abs") < 2.2 * limit)
        part = (gap - where(is_idle, fixed, where(is_far, fixed * 0.5, 0))).apply("exp")
        large = gap.constant(math.exp(limit))
        rest = where(is_idle, large, where(is_far, part.apply("detach"), 1))
        return self.factor * rest * where(is_idle, large, rounding) * part

    def settled(self) -> "Scaled":
        if self.order is Order.SETTLED:
            return self
        shift = _shift_for(self.size())
        return Scaled(self.shifted(shift), shift, Order.SETTLED)

    def log(self) -> Term:
        if self.known_log or self.factor is None:
            return self.known_log or self.exponent
        factor, exponent = (self if self.order else self.settled()).parts()
        return factor.apply("log") + exponent

    def __neg__(self) -> "Scaled":
        factor = -(self.factor or self.exponent.constant(1))
        return Scaled(factor, self.exponent, self.order, negation_of=self)

    def times(self, weight: Term) -> "Scaled":
        if self.factor is None:
            return Scaled(weight, self.exponent)
        factor, exponent = self.settled().parts()
        return Scaled(factor * weight, exponent)


def _truncated(x: Term, step: float) -> Term:
    return (x * (1 / step)).apply("trunc") * step


def _shift_for(size: Term, step: float = _STEP) -> Term:
    """Towards 0, so that no step over- or underflows unless it does as written."""
    shift = _truncated(size, step)
    return where(shift.apply("abs") < inf, shift, 0)


def _rounded_off(error: Term) -> Term:
    """`exp(error)`, for what an exponent lost in rounding. A huge exponent has nothing to mend."""
    error = error.apply("detach")
    return where(error.apply("abs") < 2**-12, error, 0) + 1


def plain(x: Term) -> Scaled:
    return Scaled(x, x.constant(0), Order.WHOLE)


def number(x: float, like: Term) -> Scaled:
    if x in (0, 1):
        return Scaled(None, like.constant(0 if x else -inf), Order.WHOLE, is_one=x == 1)
    return plain(like.constant(x))


def _softplus(x: Term) -> Term:
    # aten's `log_sigmoid` would reach ONNX as `log(sigmoid(x))`, and `abs` has the slope 0 at 0.
    is_positive = x > 0
    return where(is_positive, x, 0) + where(is_positive, -x, x).apply("exp").apply("log1p")


def sigmoid(x: Term) -> Scaled:
    return Scaled(None, -_softplus(-x), complement=Scaled(None, -_softplus(x)))


def add(a: Scaled, b: Scaled) -> Scaled:
    a, b = (b, a) if b.is_one else (a, b)
    if a.is_one and b.negation_of and b.negation_of.complement:
        return replace(b.negation_of.complement, complement=b.negation_of)
    shift = _shift_for(a.size().apply("maximum", b.size()))
    first, second = a.shifted(shift), b.shifted(shift)
    log = None
    if a.is_one and b.factor is None:
        log = _softplus(b.exponent)
    elif a.is_one:
        log = (second + (first - 1)).apply("log1p") + shift
    return Scaled(first + second, shift, Order.SETTLED, log, terms=(a, b))


def _without_zeros(x: Scaled) -> tuple[Scaled, Term]:
    """Set an exponent of -inf aside. As a factor of 0 it would give a logarithm a NaN gradient."""
    if x.factor:
        return x, x.exponent.constant(0)
    is_zero = x.exponent.equals(-inf)
    return Scaled(None, where(is_zero, 0, x.exponent)), where(is_zero, x.exponent, 0)


def product(a: Scaled, b: Scaled, sign: int = 1) -> Scaled:
    """`a * b ** sign`."""
    log = None if a.factor or b.factor else a.exponent + b.exponent * sign
    (a, a_zeros), (b, b_zeros) = _without_zeros(a), _without_zeros(b)
    size, (factor, exponent) = a.size(), b.settled().parts()
    # A term that takes the shift of its sum is rounded as it was there, so its share is at most 1.
    is_near = ((size + b.size() * sign).apply("abs") < _STEP) | size.equals(-inf)
    shift = where(is_near, exponent * -sign, _shift_for(size))
    factor = a.shifted(shift) * factor if sign > 0 else a.shifted(shift) / factor
    return Scaled(factor, shift + a_zeros + (exponent + b_zeros) * sign, Order.WHOLE, log)


def quotient(a: Scaled | Term, b: Scaled) -> Scaled:
    if isinstance(a, Term):
        inverse = b if b.factor is None else b.settled()
        return Scaled(a / inverse.factor if inverse.factor else a, -inverse.exponent)
    result = quotient(a.exponent.constant(1), b) if a.is_one else product(a, b, -1)
    if a.is_one:
        result = replace(result, known_log=-b.log())
    for term, other in (b.terms, b.terms[::-1]) if b.terms else ():
        if term is a or (term.is_one and a.is_one):
            return replace(result, complement=product(other, b, -1))
    return result


def exp_of_product(x: Term, y: Term | float) -> Scaled:
    """`exp(x * y)`. The leading digits multiply exactly, and so show what the product lost."""
    if not isinstance(y, Term) and abs(math.frexp(y)[0]) == 0.5:
        return Scaled(None, x * y)
    x_head = _truncated(x, 2**-4)
    y_head = _truncated(y, 2**-8) if isinstance(y, Term) else math.trunc(y * 2**8) / 2**8
    exponent = x * y
    error = (x_head * y_head - exponent) + x_head * (y - y_head) + (x - x_head) * y  # type: ignore[operator]
    return Scaled(_rounded_off(error), exponent)


def power(x: Scaled, y: Term | float) -> Scaled:
    log = None if x.factor or isinstance(y, Term) else x.exponent * y
    if log and abs(math.frexp(y)[0]) == 0.5:  # type: ignore[arg-type]
        return Scaled(None, log)
    # So fine a shift leaves a factor that a power of 20,000 keeps in range.
    shift = _shift_for(x.size(), 2**-8)
    overload = "pow.Tensor_Tensor" if isinstance(y, Term) else "pow.Tensor_Scalar"
    factor, scale = (
        replace(x, order=Order.NONE).shifted(shift).apply(overload, y),
        exp_of_product(shift, y),
    )
    return Scaled(factor * scale.factor if scale.factor else factor, scale.exponent, known_log=log)


def joined(join: Callable[[Sequence[Term]], Term], pieces: Sequence[Scaled]) -> Scaled:
    """For `where`, `cat` and the like, which take each element from one of the pieces."""
    if not any(x.factor for x in pieces):
        return Scaled(None, join([x.exponent for x in pieces]))
    factors, exponents = zip(*(x.parts() for x in pieces), strict=True)
    return Scaled(join(factors), join(exponents), min(Order.WHOLE, *(x.order for x in pieces)))


def select(condition: Term, a: Scaled, b: Scaled) -> Scaled:
    return joined(lambda pair: where(condition, *pair), [a, b])


def reduced(x: Scaled, name: str, dims: list[int], keepdim: bool, may_be_empty: bool) -> Scaled:
    """`name` is aten's sum or mean."""
    # A logarithm of each weight would cost as much as the sum, so only the total has one taken.
    size = (where(x.factor.equals(0), -inf, x.exponent) if x.factor else x.exponent).apply("detach")
    if may_be_empty:  # which `amax` refuses
        padding = [n for dim in reversed(range(size.fake.ndim)) for n in (0, int(dim in dims))]
        size = size.apply("constant_pad_nd", padding, -inf)
    shift = _shift_for(size.apply("amax", dims, True))
    factor = x.shifted(shift).apply(name, dims, keepdim)
    shift = shift if keepdim else shift.apply("squeeze.dims", dims)
    if x.factor:
        rest = _shift_for(plain(factor).size(), 2 * _STEP)
        factor, shift = plain(factor).shifted(rest), shift + rest
    return Scaled(factor, shift, Order.SETTLED)


def segment_sums(start: Scaled, dim: int, index: Term, x: Scaled) -> Scaled:
    """`start.scatter_add(dim, index, x)`, with a shift for each segment."""
    for d, length in enumerate(index.fake.shape):
        if not known(length == x.parts()[0].fake.shape[d]):  # What lies past the index is ignored.
            x = x.map(operator.methodcaller("apply", "slice.Tensor", d, 0, index.length(d)))
    shift = _shift_for(start.size().apply("scatter_reduce.two", dim, index, x.size(), "amax"))
    terms = x.shifted(emit(aten.gather.default, shift, dim, index))
    return Scaled(
        start.shifted(shift).apply("scatter_add", dim, index, terms), shift, Order.SETTLED
    )
