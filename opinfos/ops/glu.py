"""glu."""

import itertools
from collections.abc import Iterator
from math import inf, nan
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import refs
from ..differences import known
from ..edges import ANY, where
from ..oracles import Case, Rowwise, Scale, Situation
from ..oracles.rowwise import Rows
from ..samples import Draws, Sample, draws
from ..spec import BadCall
from .common import half_precision, refuses, spec


def _gated(pair: Any) -> Any:
    """a / (1 + exp(-b)), for each a of the first half and its b in the second."""
    return pair[0] / (1 + np.exp(-pair[1]))


def _pairs(x: Tensor, dim: int = -1) -> Rows:
    a, b = x.tensor_split(2, dim)
    pairs = torch.stack([a.flatten(), b.flatten()], 1)
    return Rows([pairs], shape=a.shape, excerpt=lambda n: (pairs[n], -1))


def _samples(draw: Draws) -> Iterator[Sample]:
    yield Sample("ordinary", (draw.ordinary((8, 4)), -1))
    yield Sample("ordinary", (draw.ordinary((2, 6, 2)), 1))
    for layout in (draws.reversed_dims, draws.with_gaps, draws.channels_last):
        yield Sample("non-contiguous", (draw.ordinary((2, 4, 1, 2)), 1), [layout])
    yield Sample("broadcast", (draw.ordinary((3, 4)), 1), [draws.expanded])
    yield Sample("empty", (draw.ordinary((2, 0)), 0))
    special = draws.special_values(draw.dtype)[:9]
    yield Sample("special values", (draw.tensor([*itertools.product(special, repeat=2)]), 1))
    gates = draw.magnitudes((33,), 2, 2 - np.log(draw.least))
    for region, a, b in (
        ("whole range", draw.magnitudes((33,), 1e-3, 1e3), gates),
        ("near overflow", draw.magnitudes((8,), draw.max / 4, draw.max), gates[:8]),
        ("large offsets", draw.offsets((8,)), draw.offsets((8,))),
        ("vector lengths", draw.ordinary((17,)), draw.ordinary((17,), (-20, 20))),
    ):
        yield Sample(region, (torch.cat([a, b]), 0))


def _scale(at: Situation) -> Scale:
    # A subnormal gate is multiplied by a. The second derivative by b changes sign at 0.
    a, b = at.operands[0].abs().split(1, 1)
    return Scale(a * (at.tiny + (b < 1).double() * 0.25 * (at.quantity.kind == "second")))


def _gates(case: Case) -> Tensor:
    """The input, with zeros for its first half."""
    x, dim = case.operands[0], (*case.call.args, -1)[1]
    return x.index_fill(dim, torch.arange(x.shape[dim] // 2), 0)


@known("value", "overflow of exp(-b)")
def _gate_is_lost(case: Case) -> Any:
    """aten's exp(-b) overflows while the result is still a normal number."""
    return _gates(case) < -88


@known("gradient", "gradient from the rounded gate", floor=1)
def _tail_is_lost(case: Case) -> Any:
    """aten's gradient has the factor s * (1 - s), which loses the upper tail of the gate s."""
    return (_gates(case) > 1) | (_gates(case) < -88)


def _limit(pairs: Tensor) -> Tensor:
    return pairs[:, :1] * pairs[:, 1:].sigmoid()


OPS = [
    spec(
        refs.glu,
        Rowwise(_gated, "one", _pairs, _scale),
        ulp=(4, 6, 10),
        samples=_samples,
        of_rows=lambda x: (
            torch.cat([x, x.narrow(-1, 1, x.shape[-1] - 1), x.narrow(-1, 0, 1)], -1),
            -1,
        ),
        edges=[
            where("a or b is NaN", lambda x: x.isnan().any(-1), [nan, 1]).gives(nan, ANY),
            where("a is infinite", lambda x: x[:, 0].isinf(), [inf, inf, 1, -inf]).gives(
                ANY, ANY, "The value is infinite, or NaN if the gate is 0, as in torch."
            ),
            where("b is infinite", lambda x: x[:, 1].isinf(), [2, 2, -inf, inf]).gives(
                _limit,
                lambda x: torch.stack([x[:, 1].sigmoid(), x[:, 0] * 0], 1),
                "The gate is 0 or 1, and b has no gradient.",
            ),
            where("a is 0", lambda x: x[:, 0] == 0, [-0.0, 1]).gives(
                _limit, note="The value keeps its sign."
            ),
        ],
        known=[_gate_is_lost, _tail_is_lost, half_precision],
        bad_calls=[
            BadCall(([1, 2, 3],), RuntimeError, "must be even"),
            BadCall(([1, 2], 1), IndexError, "out of range"),
            refuses(torch.int64, [1, 2]),
        ],
    )
]
