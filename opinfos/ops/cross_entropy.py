"""cross_entropy. An edge takes rows of logits, each class's share, those used, and the divisor."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import refs
from ..differences import KnownDifference, KnownRefusal
from ..edges import ANY, Edge
from ..oracles.cases import Case
from ..oracles.class_rows import ClassRows
from ..samples import draws
from ..samples.draws import FLOATS, LENGTHS, Draws, twice
from ..samples.regions import Sample
from ..spec import BadCall, Bounds, OpSpec
from .common import inf, nan, use_the_ref
from .logsum import row_maximum
from .losses import NARROW_STEPS, mean_of_nothing, through_aten, unreduced

_ORACLE = ClassRows(F.cross_entropy)


def _labels(labels: Any) -> Tensor:
    return torch.tensor(labels, dtype=torch.int64, device="cpu")


def _samples(draw: Draws) -> Iterator[Sample]:
    def logits(*shape: int) -> Tensor:
        return draw.ordinary(shape, (-4, 4))

    def labels(classes: int, *shape: int) -> Tensor:
        return draw.uniform(shape, (0, classes)).long()

    def probabilities(*shape: int) -> Tensor:
        return draw.ordinary(shape, (0, 2 / shape[min(len(shape) - 1, 1)]))

    weight, some = draw.ordinary((4,), (0.2, 2)), _labels([0, -100, 3, 1, 3])
    yield Sample("ordinary", (logits(8, 4), labels(4, 8)))
    yield Sample("ordinary", (logits(5, 4), some), kwargs={"weight": weight})
    yield Sample(
        "ordinary", (logits(5, 4), some), kwargs={"weight": weight, "label_smoothing": 0.1}
    )
    yield Sample(
        "ordinary", (logits(3, 4, 2), labels(4, 3, 2)), kwargs={"ignore_index": 1, "reduce": False}
    )
    yield Sample("ordinary", (logits(4), labels(4)), kwargs={"reduction": "sum"})
    yield Sample("ordinary", (logits(4), probabilities(4)))
    yield Sample("ordinary", (logits(2, 4, 2), probabilities(2, 4, 2), weight))
    yield unreduced("ordinary", logits(3, 4), probabilities(3, 4), weight, label_smoothing=0.25)
    yield unreduced(
        "non-contiguous", logits(2, 3, 2, 2), labels(3, 2, 2, 2), layouts=[draws.channels_last]
    )
    yield unreduced(
        "non-contiguous", logits(3, 4), probabilities(3, 4), layouts=[draws.reversed_dims] * 2
    )
    yield unreduced("broadcast", logits(3, 4), labels(4, 3), layouts=[draws.expanded] * 2)
    yield Sample("empty", (logits(0, 3), labels(3, 0)))
    yield Sample("empty", (logits(0, 3), probabilities(0, 3)), kwargs={"reduction": "sum"})
    other = torch.float64 if draw.dtype == torch.float32 else torch.float32
    yield unreduced("mixed dtypes", logits(3, 4), probabilities(3, 4).to(other))

    for region, x in _delicate_rows(draw):
        yield unreduced(region, x, labels(x.shape[1], len(x)))
        if region in ("large offsets", "whole range", "ties"):
            yield unreduced(region, x, probabilities(*x.shape))
        if region == "whole range":
            yield unreduced(region, x, labels(2, len(x)), label_smoothing=0.01)
    yield from _special_rows(draw)


def _delicate_rows(draw: Draws) -> Iterator[tuple[str, Tensor]]:
    limits = torch.finfo(draw.dtype)
    tiny, least = limits.smallest_normal, limits.smallest_normal * limits.eps
    yield "ties", draw.among((6, 4), draw.ordinary((2,), (-4, 4)))
    yield "subnormals", draw.magnitudes((4, 3), least, tiny * 2)
    yield "near overflow", draw.magnitudes((8, 3), limits.max / 4, limits.max)
    offsets = draw.magnitudes((6, 1), 8, min(limits.max / 2, 64 / limits.eps))
    yield "large offsets", draw.ordinary((6, 4), (-4, 4)) + offsets

    # Gaps of every size up to those whose weight underflows, below a maximum near 0.
    gaps = draw.uniform((16, 1), (0, 1)) ** 2 * math.log(least) + draw.uniform((16, 2), (-3, 0))
    gaps[:, 1] = draw.among((16,), torch.tensor([0, 0.3, -0.3]))
    yield "whole range", gaps.to(draw.dtype)
    for length in LENGTHS[2::2]:
        # The last element, which a kernel's tail handles, decides each result.
        rows = draw.ordinary((3, length), (-4, 4))
        rows[:, -1] = draw.tensor([7.0, nan, 0.5])
        yield "vector lengths", rows


def _special_rows(draw: Draws) -> Iterator[Sample]:
    x = draw.tensor([*itertools.product([inf, -inf, 1], repeat=3), (nan, 1, 1), (inf, -inf, nan)])
    first, weight = torch.zeros(len(x), dtype=torch.int64), draw.tensor([1, 0, 2])
    yield unreduced("special values", twice(x), first.repeat(2))
    yield unreduced("special values", x, first - 100)
    yield unreduced("special values", x, first + 1, weight=weight)
    yield unreduced("special values", x, first, weight=weight, label_smoothing=0.1)
    yield unreduced("special values", twice(x), first.repeat(2), label_smoothing=0.1)
    yield unreduced("special values", twice(x), draw.tensor([0.25, 0, 0.75]).repeat(len(x) * 2, 1))
    yield Sample("special values", (x[-4:-2], first[:2] + 1), kwargs={"weight": weight})


def _is_impossible(x: Tensor, used: Tensor) -> Tensor:
    """Also a class so far below the best that the dtype cannot hold the gap."""
    return used & (x - row_maximum(x)[..., None] == -inf)


def _has_leader(case: Case) -> Tensor:
    """Marks the rows in which one class has over half of the weight."""
    x = case.operands[0]
    return x.softmax(min(x.ndim - 1, 1)) > 0.5


def _is_all_smoothing(case: Case) -> bool:
    return bool(_ORACLE.named(case.call)["label_smoothing"] == 1)


_SMOOTHED = (None, None, -100, None, "mean", 0.1)

OPS = [
    OpSpec(
        name="cross_entropy",
        op=refs.cross_entropy,
        aten="torch.nn.functional.cross_entropy",
        aten_name="cross_entropy_loss",
        through=through_aten(_ORACLE, "input target weight reduction ignore_index label_smoothing"),
        supports_out=False,
        dtypes=FLOATS,
        oracle=_ORACLE,
        samples=_samples,
        bounds=Bounds(value=3, gradient=4, second=8),
        edges=[
            mean_of_nothing("the mean is over no counted label", [[1, 2]], _labels([-100])),
            Edge(
                "the label is ignored",
                lambda x, shares, used, _: ~used.any(-1),
                ([[nan, 2], [1, 2]], _labels([-100, 1])),
                "The row adds nothing and has no gradient, whatever it holds.",
                value=0,
                gradient=(0, 0, 0),
            ),
            Edge(
                "the row holds NaN",
                lambda x, shares, used, _: (x.isnan() | shares.isnan()).any(-1),
                ([[1, nan]], _labels([0])),
                "Its loss is NaN. Other rows keep their losses and gradients.",
                value=nan,
                gradient=(ANY, ANY, ANY),
            ),
            Edge(
                "a probability or a weight is infinite",
                lambda x, shares, used, _: shares.isinf().any(-1),
                ([[1, 2]], [[inf, 0]]),
                "Nothing is promised.",
                value=ANY,
                gradient=(ANY, ANY, ANY),
                convention="value",
            ),
            Edge(
                "the row is all -inf",
                lambda x, *others: row_maximum(x) == -inf,
                ([[-inf, -inf]], _labels([0])),
                "Every class is impossible, and the logits have no gradient. torch gives NaN.",
                gradient=(0, None, None),
                second={(0, 0): 0},
                convention="value",
            ),
            Edge(
                "a row of weight 0 holds +inf",
                lambda x, shares, *others: (row_maximum(x) == inf) & (shares == 0).all(-1),
                ([[inf, 0]], [[0, 0]]),
                "Its loss is NaN, as in torch.",
                value=nan,
                gradient=(ANY, ANY, ANY),
            ),
            Edge(
                "the row holds +inf",
                lambda x, *others: row_maximum(x) == inf,
                ([[inf, inf, 0]], _labels([1])),
                "Its loss is NaN, and so is its gradient, as in torch.",
                value=nan,
                gradient=(nan, ANY, ANY),
            ),
            Edge(
                "a class of weight 0 has a logit of -inf",
                lambda x, shares, used, _: (_is_impossible(x, used) & (shares == 0)).any(-1),
                ([-inf, 1], [0, 1]),
                "It adds nothing, and has no gradient. torch gives NaN.",
                convention="value",
                cure=use_the_ref("cross_entropy"),
            ),
            Edge(
                "a class that counts has a logit of -inf",
                lambda x, shares, used, _: _is_impossible(x, used).any(-1),
                ([-inf, 1], _labels(1), *_SMOOTHED),
                "The loss is inf, and the logits' gradients are the limit. Label smoothing makes "
                "every class count.",
            ),
        ],
        known=[
            KnownDifference(
                "loss of a probability near 1",
                "aten adds small terms to the maximum's 1 before the logarithm, and loses them.",
                "value",
                _has_leader,
                floor=2,
            ),
            KnownDifference(
                "gradient of a probability near 1",
                "aten's backward forms 1 - p from the rounded probability p, and loses the tail.",
                "gradient",
                _has_leader,
                floor=2,
            ),
            KnownDifference(
                "sign of an empty sum",
                "For class probabilities aten negates the sum, which makes -0 of no terms.",
                "value",
                lambda case: case.operands[0].numel() == 0,
            ),
            KnownDifference(
                "complete smoothing of an impossible label",
                "aten weighs the label's own infinite loss by 1 - label_smoothing, which is 0.",
                "value",
                lambda case: (case.operands[0] == -inf) & _is_all_smoothing(case),
                example=([-inf, 1], _labels(0), *_SMOOTHED[:-1], 1.0),
            ),
            *NARROW_STEPS,
        ],
        refusals=[
            KnownRefusal(
                "smoothing with one label in a list",
                "Without a batch, torch takes a label of the shape [1] unless it is to smooth it.",
                "doesn't match the broadcast shape",
                ([1, 2], _labels([0]), *_SMOOTHED),
            )
        ],
        bad_calls=[
            BadCall(
                ([[1, 2]], _labels([2])), IndexError, "target 2 is out of bounds", asserts=True
            ),
            BadCall(
                ([[1, 2]], _labels([-1])), IndexError, "target -1 is out of bounds", asserts=True
            ),
            BadCall(([[1, 2]], _labels([0, 1])), ValueError, r"expected labels of shape \[1\]"),
            BadCall(([[1, 2]], [0]), RuntimeError, "expected labels of torch.int64"),
            BadCall(([[1, 2]], _labels([[0, 1]])), RuntimeError, "must be floating point"),
            BadCall(([[1, 2]], [[0, 1]], [1]), RuntimeError, "a weight for each of 2 classes"),
            BadCall(([1, 2], [0, 1], None, None, 0), RuntimeError, "ignore_index is not supported"),
            BadCall(([1, 2], [0, 1], *_SMOOTHED[:-1], 2.0), RuntimeError, "between 0 and 1"),
        ],
    )
]
