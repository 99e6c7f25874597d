"""xlogy, xlog1py and entr."""

from collections.abc import Callable
from math import inf, nan
from typing import Any

import torch
from sympy import log
from sympy.codegen.cfunctions import log1p
from torch import Tensor

from ... import refs
from ..edges import ANY, at, where
from ..oracles import Pointwise, Scale, Situation
from ..spec import OpSpec
from .common import NAN_IN_TORCH, against_numbers, half_precision, nan_operand, spec
from .roots import any_infinite, infinite_slope


def _scale(at: Situation) -> Scale:
    # 1 / y is subnormal for the largest y, and is then multiplied by x.
    return Scale(at.tiny * (at.operands[0].abs() if 1 in at.quantity.by else 0))


def _times_log(ref: Any, formula: Any, logarithm: Callable[[Tensor], Tensor], pole: int) -> OpSpec:
    def slope_in_y(x: Tensor, y: Tensor) -> Tensor:
        return torch.where(y == inf, 0, x / (y - pole if pole else y))

    edges = [
        nan_operand([0], [nan]),
        at([0], [pole], name=f"x is 0 and y is {pole}").gives(
            0, 0, "torch's gradient for y is NaN.", harms=(1,)
        ),
        where(
            f"x is 0, and y is below {pole} or infinite",
            lambda x, y: (x == 0) & ((y < pole) | (y == inf)),
            [0, 0],
            [-2, inf],
        ).gives(0, 0),
        where("x is 0 and the logarithm finite", lambda x, y: x == 0, [0], [3]).gives(
            0, note="It is never -0. The gradient for x is the logarithm."
        ),
        where(
            "the product is undefined",
            lambda x, y: (x * logarithm(y)).isnan(),
            [1, inf],
            [-2, pole + 1],
        ).gives(nan, ANY),
        where(
            f"y is {pole} and x is not 0", lambda x, y: (y == pole) & (x != 0), [1], [pole]
        ).gives(
            lambda x, y: x * -inf,
            (-inf, slope_in_y),
            "The value is infinite, and so are the gradients.",
            second={(0, 0): 0},
            cure=f"keep y above {pole}, as with refs.clamp_min",
            harms=(0, 1),
        ),
        where("an operand is infinite", any_infinite, [inf, 1], [2, inf]).gives(
            lambda x, y: x * logarithm(y),
            (lambda x, y: logarithm(y), slope_in_y),
            "The value is infinite. The gradients are their limits, and 0 for an infinite y.",
            second={(0, 0): 0, (0, 1): lambda x, y: slope_in_y(torch.ones_like(x), y)},
        ),
    ]
    return spec(
        ref,
        Pointwise(formula, scale=_scale),
        ulp=(3, 3, 6),
        spans=[(-4, 4), (pole + 1.1, 5)],
        more=against_numbers((..., 0), (..., -1.0), (..., 2.5), (0, ...), (1.5, ...)),
        edges=edges,
    )


def _log1p(y: Tensor) -> Tensor:
    return torch.log1p(y).where(y.abs() > 1e-300, y)  # the kernel loses subnormals


OPS = [
    _times_log(refs.xlogy, lambda x, y: x * log(y), torch.log, pole=0),
    _times_log(refs.xlog1py, lambda x, y: x * log1p(y), _log1p, pole=-1),
    spec(
        refs.entr,
        # The slope, -1 - log(x), cancels near 1 / e.
        Pointwise(lambda x: -x * log(x), scale=lambda at: Scale(float(len(at.quantity.by) == 1))),
        ulp=(3, 3, 6),
        spans=[(0.05, 3)],
        edges=[
            infinite_slope([0], value=0),
            where("the input is negative", lambda x: x < 0, [-1]).gives(-inf, 0, NAN_IN_TORCH),
            at([inf]).gives(-inf, -inf, second=0),
        ],
        known=[half_precision],
    ),
]
