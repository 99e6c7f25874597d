"""xlogy, xlog1py and entr. An upstream of 0 passes 0, even where the slope is infinite."""

import math
from collections.abc import Callable

from torch import Tensor

from ...refs.core import Call
from ...refs.ops.entropy import careful_log1p, entr, xlog1py, xlogy
from ...refs.prims import all_of, any_of, isnan, log, where
from .steps import Steps
from .traced import KeepingZeros, Traced, compiled


def _times_log(x: Tensor, y: Tensor, logarithm: Callable[[Tensor], Tensor], pole: int) -> Traced:
    def backward(upstream: Tensor, x: Tensor, y: Tensor) -> list[Tensor]:
        unbounded, vanishes = y == math.inf, x == 0
        ignored = any_of(upstream == 0, all_of(vanishes, any_of(y <= pole, unbounded)))
        by_y = upstream * x / (y - pole if pole else y)
        return [
            where(ignored, 0, upstream * logarithm(y)),
            where(any_of(ignored, unbounded), 0, by_y),
        ]

    # IREE takes `y == y` for true, so it cannot be the test for NaN.
    return KeepingZeros(where(x == 0, where(isnan(y), y, 0), x * logarithm(y)), backward)


@compiled(xlogy)
def _xlogy(steps: Steps, call: Call, x: Tensor, y: Tensor) -> Traced:
    return _times_log(x, y, log, pole=0)


@compiled(xlog1py)
def _xlog1py(steps: Steps, call: Call, x: Tensor, y: Tensor) -> Traced:
    return _times_log(x, y, careful_log1p, pole=-1)


@compiled(entr)
def _entr(steps: Steps, call: Call, x: Tensor) -> Traced:
    def backward(upstream: Tensor, x: Tensor) -> list[Tensor]:
        return [where(any_of(upstream == 0, x <= 0), 0, upstream * (-log(x) - 1))]

    return KeepingZeros(where(x < 0, -math.inf, where(x == 0, 0, -(x * log(x)))), backward)
