"""log1mexp."""

import math

from torch import Tensor

from ...refs.core import Call
from ...refs.ops.complement import log1mexp, log_of_mean_slope
from ...refs.prims import abs, exp, log, where
from .steps import Steps
from .traced import KeepingZeros, Traced, compiled


@compiled(log1mexp)
def _log1mexp(steps: Steps, call: Call, x: Tensor) -> Traced:
    def backward(upstream: Tensor, x: Tensor) -> list[Tensor]:
        likely = x > -math.log(2)
        tail = exp(where(likely, x - log_of_mean_slope(x), x))
        slope = tail / where(likely, -abs(x), tail - 1)
        slope = where(x > 0, math.nan, slope)
        return [where(upstream == 0, 0, upstream * slope)]

    # One logarithm serves both sides. What 1 - tail lost in rounding is added to it.
    likely, tail = x > -math.log(2), exp(x)
    rest = -tail + 1
    correction = where(likely, log_of_mean_slope(x), ((-rest + 1) - tail) / rest)
    value = -abs(log(where(likely, -x, rest)) + correction)
    return KeepingZeros(value, backward)
