"""softmax and log_softmax."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from sympy import exp, log
from torch import Tensor

from ... import refs
from ..differences import KnownDifference
from ..edges import ANY, Edge
from ..oracles.cases import Case, Scale, Situation, exponential_tail
from ..oracles.rowwise import Rowwise
from ..samples.draws import FLOATS, Draws
from ..samples.regions import RowSamples, Sample
from ..spec import BadCall, Bounds, OpSpec
from .common import (
    DIM_OUT_OF_RANGE,
    FIND_THE_OVERFLOW,
    HALF_PRECISION_BACKWARD,
    inf,
    nan,
    no_complex_gradient,
    refuses,
    use_the_ref,
)
from .logsum import derivative_scale, row_maximum


def _scale(at: Situation) -> Scale:
    if at.quantity.kind == "value":
        return Scale(amplification=exponential_tail(at.exact))
    return derivative_scale(at)


def _with_dtype(draw: Draws) -> Iterator[Sample]:
    other = torch.float32 if draw.dtype == torch.float64 else torch.float64
    yield Sample("mixed dtypes", (draw.ordinary((4, 3), (-4, 4)), -1, other))


def _has_leader(case: Case) -> Tensor:
    """Marks the rows in which one element has over half of the weight."""
    x, dim = case.operands[0], case.call.args[1]
    return (x - x.amax(dim, keepdim=True)).exp().sum(dim, keepdim=True) < 2 if x.numel() else x < 0


def _softmax(
    name: str,
    formula: Callable[[Any, Any], Any],
    from_weight: Callable[[Tensor], Tensor],
    known: list[KnownDifference],
    edges: list[Edge],
) -> OpSpec:
    cure = use_the_ref(name)
    kernel = getattr(torch.ops.aten, f"_{name}").default
    return OpSpec(
        name=name,
        op=getattr(refs, name),
        aten=f"torch.{name}",
        kernel=lambda x, dim, dtype=None: (kernel, (x.to(dtype or x.dtype), dim, False)),
        dtypes=FLOATS,
        oracle=Rowwise(formula, "each", scale=_scale),
        samples=RowSamples(reduces=False, more=_with_dtype),
        bounds=Bounds(value=4, gradient=6, second=12),
        edges=[
            Edge(
                "the row holds NaN",
                lambda rows: row_maximum(rows).isnan(),
                ([1, nan], 0),
                "The whole row is NaN. Other rows keep their values and gradients.",
                value=nan,
                gradient=(ANY,),
            ),
            Edge(
                "the row is all -inf",
                lambda rows: row_maximum(rows) == -inf,
                ([-inf, -inf], 0),
                "Every weight is 0, with no gradient. torch gives NaN.",
                value=from_weight(torch.tensor(0.0)).item(),
                gradient=(0,),
                convention="value",
                cure=cure,
            ),
            Edge(
                "the row holds +inf",
                lambda rows: row_maximum(rows) == inf,
                ([1, inf, inf], 0),
                "The whole row is NaN, and so is its gradient, as in torch.",
                value=nan,
                gradient=(nan,),
                cure=FIND_THE_OVERFLOW,
            ),
            *edges,
        ],
        known=[
            *known,
            KnownDifference(
                "gradient of a weight near 1",
                "aten's backward forms 1 - p from the rounded weight p, and loses the tail.",
                "gradient",
                _has_leader,
                floor=1,
            ),
            HALF_PRECISION_BACKWARD,
        ],
        refusals=[no_complex_gradient("an empty complex input", [], 0, torch.complex64)],
        bad_calls=[
            DIM_OUT_OF_RANGE,
            BadCall(([1, 2], (0,)), TypeError, "must be an int"),
            refuses(torch.int64, [1], 0),
        ],
    )


def _masked_element(says: str) -> Edge:
    return Edge("some elements are -inf", lambda rows: (rows == -inf).any(-1), ([0, -inf], 0), says)


OPS = [
    _softmax(
        "softmax",
        lambda x, total: exp(x) / total,
        lambda weight: weight,
        known=[],
        edges=[_masked_element("Their weights and gradients are 0.")],
    ),
    _softmax(
        "log_softmax",
        lambda x, total: x - log(total),
        torch.log,
        known=[
            KnownDifference(
                "log of a sum near 1",
                "aten adds small terms to the maximum's 1 before the logarithm, and loses them.",
                "value",
                _has_leader,
                floor=1,
            )
        ],
        edges=[_masked_element("Their values are -inf, and their gradients the limit.")],
    ),
]
