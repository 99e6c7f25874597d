"""cross_entropy."""

import itertools
import math
from collections.abc import Iterator
from math import inf, nan
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ... import refs
from ..differences import KnownDifference, KnownRefusal
from ..edges import ANY, Inputs, where
from ..oracles import Rows, Rowwise, Scale, Situation
from ..oracles.losses import Loss, working_dtype
from ..oracles.rowwise import sums_of_others
from ..samples import Draws, Sample, draws
from ..samples.draws import LENGTHS, twice
from ..spec import BadCall
from .common import MASKED_ROW, ROW_HOLDS_INF, row_maximum, spec
from .logsum import lost_terms
from .losses import NARROW_STEPS, mean_of_nothing, unreduced


def _rows(input: Tensor, target: Tensor, weight: Tensor | None, **named: Any) -> Rows:
    """A label becomes a 1 in its column. `used` marks the classes whose terms are in the sum."""

    def by_class(x: Tensor) -> Tensor:
        x = x.movedim(min(x.ndim - 1, 1), -1)
        return x.reshape(x.shape[:-1].numel(), x.shape[-1])

    x, smoothing, count = by_class(input), max(0, named["label_smoothing"]), None
    weights = (x.new_ones(x.shape[1]) if weight is None else weight).expand(x.shape)
    given = targets = by_class(target) if target.is_floating_point() else target.reshape(-1)
    used = torch.ones(x.shape, dtype=torch.bool)
    if not target.is_floating_point():
        counted = given[:, None].long() != named["ignore_index"]
        hot = (given[:, None] == torch.arange(x.shape[1])) & counted
        targets, count = hot.double(), weights[hot].double().sum()
        used = used & counted if smoothing else hot
    parameters = [used, smoothing, torch.finfo(working_dtype(input, target, weight)).max]
    shape = input.shape[:1] + input.shape[2:] if input.ndim > 1 else ()
    return Rows([x, targets, weights], parameters, shape, lambda n: (x[n], given[n]), count)


def _shares(x: Any, target: Any, weight: Any, smoothing: Any) -> Any:
    even = smoothing / max(x.shape[-1], 1)
    return weight * (target * (1 - smoothing) + even if smoothing != 0 else target)


def _loss(x: Any, target: Any, weight: Any, used: Any, smoothing: Any, largest: Any) -> Any:
    """-sum(weight*(target*(1 - smoothing) + smoothing/classes)*log(exp(x)/sum(exp(x)))) over the
    classes of each row, where a label is a target of 1 for its class"""
    total, shares = np.exp(x).sum(), _shares(x, target[used], weight[used], smoothing)
    costs = (np.log(total) if total != 0 else 0) - x[used]
    # A class whose cost the dtype cannot hold is impossible. With no share it is left out.
    impossible = costs > largest + largest * 2**-54
    costs[impossible] += inf
    return (shares * costs)[~impossible | (shares != 0)].sum()


def _scale(at: Situation) -> Scale:
    """Each class is a term: a product of its cost, target and weight, or of their derivatives."""
    (x, target, weight, used, smoothing, largest, _), (kind, by) = at.operands, at.quantity
    cost = -x.log_softmax(1).nan_to_num(-inf, 0, -inf)
    live = used & ((cost <= largest) | (_shares(x, target, weight, smoothing) != 0))
    # A weight near exp(-t) carries the rounding of t, which is worth t ULP.
    tail = ((-cost).exp() * (1 + cost)).nan_to_num(0) + at.tiny
    rest, slopes = sums_of_others(tail), {1: 1 - smoothing, 2: 1}
    factors = {0: cost + rest, 1: _shares(x, target.abs(), 1, smoothing), 2: weight.abs()}
    lost: Tensor | bool = False
    if kind in ("tangent", "second"):
        move, lost = at.direction.abs(), ~(x * 2).to(at.dtype).isfinite().all(1, keepdim=True)
        factors[by[0]] = (
            move * slopes[by[0]] if by[0] else move * rest + sums_of_others(tail * move)
        )
    last = None if at.quantity.is_like_result else by[-1]
    size: Any = math.prod(factor.where(live, 0) for i, factor in factors.items() if i != last)
    if last is None or by == (0, 0):
        size = size.sum(1, keepdim=True) * (1 if last is None else tail * factors[0])
    elif last == 0:
        size = size * rest + tail * sums_of_others(size)
    else:
        size = size * slopes[last] * (by != (last, last))
    return Scale(size.nan_to_num(0, 0), overflows=lost)


_ORACLE = Loss(F.cross_entropy, Rowwise(_loss, "one", _rows, _scale, True, moderate_from=0))


def _labels(labels: Any) -> Tensor:
    return torch.tensor(labels, dtype=torch.int64, device="cpu")


def _samples(draw: Draws) -> Iterator[Sample]:
    def logits(*shape: int) -> Tensor:
        return draw.ordinary(shape)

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
    yield "ties", draw.among((6, 4), draw.ordinary((2,)))
    yield "subnormals", draw.magnitudes((4, 3), draw.least, draw.tiny * 2)
    yield "near overflow", draw.magnitudes((8, 3), draw.max / 4, draw.max)
    yield "large offsets", draw.offsets((6, 1)) + draw.ordinary((6, 4))
    yield "whole range", draw.gaps(16, 2, [0, 0.3, -0.3])
    for length in LENGTHS[2::2]:
        # The last element, which a kernel's tail handles, decides each result.
        rows = draw.ordinary((3, length))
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


def _where(name: str, applies: Any, *example: Any) -> Inputs:
    """`applies` takes the logits, the classes' shares, those used, and the impossible of those."""

    def by_row(x: Tensor, target: Tensor, weight: Tensor, used: Tensor, *numbers: Any) -> Any:
        shares = _shares(x, target, weight, numbers[0]).where(used, 0)
        return applies(x, shares, used, used & (row_maximum(x)[:, None] - x > numbers[1]))

    return where(name, by_row, *example)


_SMOOTHED = (None, None, -100, None, "mean", 0.1)

_EDGES = [
    mean_of_nothing("no counted label", [[1, 2]], _labels([-100])),
    _where(
        "the label is ignored",
        lambda x, shares, used, _: ~used.any(-1),
        [[nan, 2], [1, 2]],
        _labels([-100, 1]),
    ).gives(0, 0, "So it is whatever the row holds."),
    _where(
        "the row holds NaN",
        lambda x, shares, *_: (x.isnan() | shares.isnan()).any(-1),
        [[1, nan]],
        _labels([0]),
    ).gives(nan, ANY, "Other rows keep their losses and gradients."),
    _where(
        "a probability or a weight is infinite",
        lambda x, shares, *_: shares.isinf().any(-1),
        [[1, 2]],
        [[inf, 0]],
    ).gives(ANY, ANY, "Nothing is promised.", convention="value"),
    MASKED_ROW._replace(example=([[-inf, -inf]], _labels([0]))).gives(
        gradient=(0, None, None),
        note="Every class is impossible, and the logits have no gradient. torch gives NaN.",
        second={(0, 0): 0},
        convention="value",
    ),
    _where(
        "a row of weight 0 holds +inf",
        lambda x, shares, *_: (row_maximum(x) == inf) & (shares == 0).all(-1),
        [[inf, 0]],
        [[0, 0]],
    ).gives(nan, ANY, "torch agrees."),
    ROW_HOLDS_INF._replace(example=([[inf, inf, 0]], _labels([1]))).gives(
        nan, (nan, ANY, ANY), "So is the gradient, as in torch."
    ),
    _where(
        "a class of weight 0 has a logit of -inf",
        lambda x, shares, used, impossible: (impossible & (shares == 0)).any(-1),
        [-inf, 1],
        [0, 1],
    ).gives(
        note="It adds nothing, and has no gradient. torch gives NaN.",
        convention="value",
        harms="value",
    ),
    _where(
        "a class that counts has a logit of -inf",
        lambda x, shares, used, impossible: impossible.any(-1),
        *([-inf, 1], _labels(1), *_SMOOTHED),
    ).gives(
        note="The loss is inf, and the logits' gradients are the limit. Label smoothing makes "
        "every class count."
    ),
]

_LEADER = lost_terms(
    lambda case: (x := case.operands[0]).softmax(min(x.ndim - 1, 1)) > 0.5,
    "loss of a probability near 1",
    floor=2,
)
_KNOWN = [
    _LEADER,
    _LEADER.counterpart(
        "gradient of a probability near 1",
        "aten's backward forms 1 - p from the rounded probability p, and loses the tail.",
    ),
    KnownDifference(
        "sign of an empty sum",
        "For class probabilities aten negates the sum, which makes -0 of no terms.",
        "value",
        lambda case: case.operands[0].numel() == 0,
    ),
    KnownDifference(
        "overflow in the smoothing term",
        "aten adds up the costs of all classes before it scales them, and that sum overflows.",
        "value",
        lambda case: (
            (case.operands[0].abs() * case.operands[0].numel() > torch.finfo(case.dtype).max / 2)
            & case.operands[0].isfinite()
            & (_ORACLE.named(case.call)["label_smoothing"] > 0)
        ),
        # At this size the loss is linear in the logits.
        instead=lambda x, *args, **kwargs: F.cross_entropy(x / 256, *args, **kwargs) * 256,
        example=([3e38, 0, 0], _labels(0), *_SMOOTHED),
    ),
    KnownDifference(
        "complete smoothing of an impossible label",
        "aten weighs the label's own infinite loss by 1 - label_smoothing, which is 0.",
        "value",
        lambda case: (
            (case.operands[0] == -inf) & (_ORACLE.named(case.call)["label_smoothing"] == 1)
        ),
        example=([-inf, 1], _labels(0), *_SMOOTHED[:-1], 1.0),
    ),
    *NARROW_STEPS,
]
_LISTED_LABEL = KnownRefusal(
    "smoothing with one label in a list",
    "Without a batch, torch takes a label of the shape [1] unless it is to smooth it.",
    "doesn't match the broadcast shape",
    ([1, 2], _labels([0]), *_SMOOTHED),
)
_BAD_CALLS = [
    BadCall(([[1, 2]], _labels([2])), IndexError, "target 2 is out of bounds", asserts=True),
    BadCall(([[1, 2]], _labels([-1])), IndexError, "target -1 is out of bounds", asserts=True),
    BadCall(([[1, 2]], _labels([0, 1])), ValueError, r"expected labels of shape \[1\]"),
    BadCall(([[1, 2]], [0]), RuntimeError, "expected labels of torch.int64"),
    BadCall(([[1, 2]], _labels([[0, 1]])), RuntimeError, "must be floating point"),
    BadCall(([[1, 2]], [[0, 1]], [1]), RuntimeError, "a weight for each of 2 classes"),
    BadCall(([1, 2], [0, 1], None, None, 0), RuntimeError, "ignore_index is not supported"),
    BadCall(([1, 2], [0, 1], *_SMOOTHED[:-1], 2.0), RuntimeError, "between 0 and 1"),
]

OPS = [
    spec(
        refs.cross_entropy,
        _ORACLE,
        ulp=(3, 4, 8),
        aten_name="cross_entropy_loss",
        through=_ORACLE.through("input target weight reduction ignore_index label_smoothing"),
        samples=_samples,
        edges=_EDGES,
        known=_KNOWN,
        refusals=[_LISTED_LABEL],
        bad_calls=_BAD_CALLS,
    )
]
