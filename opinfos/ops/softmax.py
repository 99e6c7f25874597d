"""softmax and log_softmax."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import inf, nan
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import refs
from ..differences import known
from ..edges import where
from ..oracles import Case, Rowwise, Scale, Situation
from ..samples import Draws, Sample
from ..spec import BadCall, OpSpec
from .common import (
    FIND_THE_OVERFLOW,
    MASKED_ROW,
    ROW_HOLDS_INF,
    half_precision,
    no_complex_gradient,
    spec,
)
from .logsum import lost_terms, weight_scale


def _softmax(x: Any) -> Any:
    """exp(x) / sum(exp(x))"""
    return (terms := np.exp(x)) / terms.sum()


def _log_softmax(x: Any) -> Any:
    """x - log(sum(exp(x)))"""
    return x - np.log(np.exp(x).sum())


def _scale(at: Situation) -> Scale:
    overflowed = (at.operands[0] == inf).any(1, keepdim=True) & (at.quantity.kind == "second")
    return replace(weight_scale(at), overflows=overflowed)


def _with_dtype(draw: Draws) -> Iterator[Sample]:
    other = torch.float32 if draw.dtype == torch.float64 else torch.float64
    yield Sample("mixed dtypes", (draw.ordinary((4, 3)), -1, other))


@known("gradient", "gradient of a weight near 1", floor=1)
def _has_leader(case: Case) -> Tensor:
    """aten's backward forms 1 - p from the rounded weight p, and loses the tail."""
    x, dim = case.operands[0], case.call.args[1]
    return (x - x.amax(dim, keepdim=True)).exp().sum(dim, keepdim=True) < 2 if x.numel() else x < 0


def _spec(ref: Any, formula: Callable[[Any], Any], masked: float, says: str, *more: Any) -> OpSpec:
    """`masked` is the value for a weight of 0."""
    kernel = getattr(torch.ops.aten, f"_{ref.__name__}").default
    return spec(
        ref,
        Rowwise(formula, scale=_scale, moderate_from=0),
        ulp=(4, 6, 12),
        more=_with_dtype,
        kernel=lambda x, dim, dtype=None: (kernel, (x.to(dtype or x.dtype), dim, False)),
        edges=[
            MASKED_ROW.gives(masked, 0, "torch gives NaN.", convention="value", harms="value"),
            ROW_HOLDS_INF.gives(nan, nan, "torch agrees.", second=0, cure=FIND_THE_OVERFLOW),
            where("some elements are -inf", lambda x: (x == -inf).any(-1), [0, -inf], 0).gives(
                note=says
            ),
        ],
        known=[*more, _has_leader, half_precision],
        refusals=[no_complex_gradient("an empty complex input", [], 0, torch.complex64)],
        bad_calls=[BadCall(([1, 2], (0,)), TypeError, "must be an int")],
    )


OPS = [
    _spec(refs.softmax, _softmax, 0, "Their weights and gradients are 0."),
    _spec(
        refs.log_softmax,
        _log_softmax,
        -inf,
        "Their values are -inf, and their gradients the limit.",
        lost_terms(_has_leader.applies),
    ),
]
