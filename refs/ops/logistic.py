"""sigmoid, logsigmoid and softplus. Each takes `exp` of a number that is never positive."""

import math

import torch
from torch import Tensor

from .. import prims
from ..compat.tracing import is_symbolic, require
from ..core import promotion
from ..core.arguments import as_real_number
from ..core.autocasting import autocast
from ..core.elementwise import Call, elementwise
from ..core.promotion import COMPLEX, FLOATS, Number
from ..prims import all_of, exp, floor, isfinite, isnan, log1p, where
from ..semantics import STABLE, Semantics


def _fold(x: Tensor) -> tuple[Tensor, Tensor]:
    """Where `x` is negative, and `exp(-abs(x))`. `abs` itself would have a slope of 0 at 0."""
    # A complex number with no finite angle is left as aten has it.
    negative = all_of(prims.real(x) < 0, isfinite(prims.imag(x))) if x.is_complex() else x < 0
    return negative, exp(where(negative, x, -x))


def logistic(x: Tensor) -> Tensor:
    negative, tail = _fold(x)
    return where(negative, tail, 1) / (tail + 1)


@elementwise(dtypes=FLOATS + COMPLEX, integers_to_float=True)
def _sigmoid(call: Call, x: Tensor) -> Tensor:
    # exp(-inf + nan * 1j) is 0, which would hide the NaN.
    hides_nan = x.is_complex() and call.semantics._stable
    return where(isnan(x), math.nan, logistic(x)) if hides_nan else logistic(x)


def sigmoid(input: Tensor, *, out: Tensor | None = None, semantics: Semantics = STABLE) -> Tensor:
    """`1 / (1 + exp(-input))`. Value and gradient are accurate in both tails."""
    return _sigmoid("sigmoid", (input,), semantics, out)


def sigmoid_(input: Tensor, *, semantics: Semantics = STABLE) -> Tensor:
    """`sigmoid`, in place."""
    return _sigmoid.in_place("sigmoid_", (input,), semantics)


@elementwise(dtypes=FLOATS, contiguous=lambda call: True, exact_out_dtype=lambda call: True)
def _logsigmoid(call: Call, x: Tensor) -> Tensor:
    negative, tail = _fold(x)
    return where(negative, x, 0) - log1p(tail)


def logsigmoid(
    input: Tensor, *, out: Tensor | None = None, semantics: Semantics = STABLE
) -> Tensor:
    """`log(sigmoid(input))`. The gradient at -inf is its limit, 1."""
    return _logsigmoid("logsigmoid", (input,), semantics, out)


def softplus_parameter(name: str, value: object, dtype: torch.dtype) -> float:
    """aten converts a complex number as it does any other: if nothing is lost."""
    if isinstance(value, complex):
        require(value.imag == 0, f"{name}(): expected a real number, not complex")
        value = value.real
    number = as_real_number(name, value)
    promotion.require_fit(number, dtype)
    return number


def is_ordinary_beta(beta: float, dtype: torch.dtype) -> bool:
    return is_symbolic(beta) or torch.finfo(dtype).smallest_normal <= abs(beta) < math.inf


def _bent(x: Tensor, scaled: Tensor, scale: Tensor) -> Tensor:
    negative, tail = _fold(scaled)
    bend = log1p(tail) / scale
    return where(negative, bend, x + bend)


@elementwise(dtypes=FLOATS, exact_out_dtype=lambda call: True)
def _softplus(call: Call, x: Tensor, *, beta: Number, threshold: Number) -> Tensor:
    beta, threshold = (softplus_parameter(call.name, n, x.dtype) for n in (beta, threshold))
    scale, limit = (promotion.convert(n, x.dtype, x.dtype, x.device) for n in (beta, threshold))
    scaled = x * scale
    if is_ordinary_beta(beta, x.dtype):
        return where(scaled > limit, x, _bent(x, scaled, scale))

    # Autograd would overflow in beta or in 1 / beta.
    result = where(isnan(scaled), math.nan, where(scaled > 0, x, math.copysign(0, beta)))
    if abs(beta) < 1:
        # The value is too large for a fraction to show. So `floor` makes it a constant, and the
        # fraction carries the slope.
        whole = floor(x)
        level, slope = floor(_bent(whole, whole * scale, scale)), logistic(whole * scale)
        result = where(isfinite(x), level + slope * (x - whole), result)
    return where(scaled > limit, x, result)


def softplus(
    input: Tensor,
    beta: float = 1.0,
    threshold: float = 20.0,
    *,
    out: Tensor | None = None,
    semantics: Semantics = STABLE,
) -> Tensor:
    """`log(1 + exp(beta * input)) / beta`, and `input` itself where `beta * input > threshold`.

    Nothing overflows on the way, so `threshold=math.inf` gives the smooth function everywhere.
    """
    input = autocast(input, out)
    return _softplus("softplus", (input,), semantics, out, beta=beta, threshold=threshold)
