"""vector_norm."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ... import refs
from ..differences import KnownDifference
from ..edges import ANY, Edge
from ..oracles.cases import Case, Scale, Situation
from ..oracles.norms import Norm, NormCase
from ..samples.draws import COMPLEX, FLOATS, HALVES, Draws, special_values, twice
from ..samples.regions import RowSamples, Sample
from ..spec import BadCall, Bounds, OpSpec
from .common import HALF_PRECISION_BACKWARD, inf, nan

_ORDERS = (1, inf, 3, -1, 0.5, 0, -inf, 1.5, -2.5, 40)


def _samples(draw: Draws) -> Iterator[Sample]:
    """Each sample of rows under the order 2, and those of hard values under another order too."""
    others = itertools.cycle(_ORDERS[draw.seed % len(_ORDERS) :] + _ORDERS)
    for sample in RowSamples(reduces=True, longest=600)(draw):
        x, *rest = sample.args
        yield sample._replace(args=(x, 2, *rest))
        if sample.region not in ("ordinary", "broadcast", "empty", "special values"):
            yield sample._replace(args=(x, next(others), *rest))
    yield Sample("ordinary", (draw.ordinary((2, 3), (-4, 4)),))
    yield Sample("ordinary", (draw.ordinary((2, 3), (-4, 4)), 3, None, True))
    yield Sample("ordinary", (draw.ordinary((), (-4, 4)), -1, 0))
    yield Sample("empty", (draw.ordinary((2, 0), (-4, 4)), 3, 1))
    wider = torch.promote_types(draw.dtype, torch.float64)
    yield Sample("mixed dtypes", (draw.ordinary((4, 3), (-4, 4)), 2, 1), kwargs={"dtype": wider})

    if draw.dtype.is_floating_point:
        ends = [torch.finfo(draw.dtype).smallest_normal, 1, torch.finfo(draw.dtype).max]
        yield Sample("whole range", (draw.tensor(ends), -0.0625))

    few = [x for x in special_values(draw.dtype)[:9] if x != -1]
    pairs = twice(draw.tensor(list(itertools.combinations_with_replacement(few, 2))))
    for ord in (2, *_ORDERS):
        yield Sample("special values", (pairs, ord, 1))
        if draw.dtype.is_floating_point:
            limits = torch.finfo(draw.dtype)
            sizes = draw.magnitudes((8, 1), limits.smallest_normal, limits.max / 2)
            rows = sizes * draw.magnitudes((8, 3), limits.eps, 1)
            yield Sample("whole range", (torch.cat([rows, draw.ordinary((4, 3), (-4, 4))]), ord, 1))


def _extreme(rows: Tensor, ord: float) -> Tensor:
    """The magnitude that leads each row's norm."""
    padded = torch.nn.functional.pad(rows.abs(), (0, 1), value=inf if ord < 0 else 0)
    return padded.amin(-1) if ord < 0 else padded.amax(-1)


def _is_power(ord: float) -> bool:
    return ord not in (0, 1, 2, inf, -inf)


def _scale(at: Situation) -> Scale:
    size, ord, order = at.operands[0].abs(), at.operands[1].item(), len(at.quantity.by)
    if not _is_power(ord):
        # A second derivative is a product of slopes, which may underflow, over the norm.
        return Scale(at.tiny / at.value if order == 2 else 0.0)
    extreme = _extreme(size, ord)[:, None]
    unit = torch.ones_like(extreme) if 0 < ord < 1 else extreme

    def logarithm(x: Tensor) -> Tensor:
        return x.log().abs().nan_to_num(0, 0, 0)

    # A power magnifies the rounding of its base by the exponent, and that of the exponent by the
    # logarithm of the base.
    amplification = max(1, 1 / abs(ord)) + logarithm(at.value / unit)
    if not order:
        return Scale(amplification=amplification)
    # Derivatives pass through the unit, and through each size over it. Either may underflow.
    eps = next(x.eps for x in map(torch.finfo, FLOATS[2:]) if x.smallest_normal == at.tiny)
    slopes, reach = at.slopes[0].abs(), logarithm(size / at.value)
    floor = at.tiny / unit.clamp(max=1) ** order + slopes * (size / unit < at.tiny) / eps
    overflows = (at.value * at.tiny > abs(ord)) & (abs(ord) < 1)
    if at.quantity.kind == "gradient":
        return Scale(floor, (amplification + reach) * max(1, abs(ord)), overflows & (ord < 0))
    floor = floor.amax(1, keepdim=True) + at.tiny * unit * (at.value / unit) ** (1 - ord)
    if order == 2 and abs(ord) < 1:
        no_leader = (extreme * eps <= at.tiny) | (extreme * at.tiny >= eps)
        floor = floor + (no_leader * slopes / size).nan_to_num(0)
        overflows |= (((size / unit) ** (ord - 2) * at.tiny > eps) & (size > 0)).any(1, True)
    amplification = amplification + reach.amax(1, keepdim=True)
    return Scale(floor, amplification * max(1, abs(ord)), overflows)


def _shares(rows: Tensor) -> Tensor:
    infinite = rows.isinf()
    return torch.where(infinite, rows.sign() / infinite.sum(-1, keepdim=True), 0)


def _powers_out_of_range(case: Case) -> Tensor:
    assert isinstance(case, NormCase)
    dtype = torch.float32 if case.dtype in HALVES else case.dtype
    size, limits = case.operands[0].abs(), torch.finfo(dtype)
    reach = size.log2().abs() * max(abs(case.ord), abs(case.ord - 1), abs(case.ord - 2))
    return torch.logical_and(reach > -0.9 * math.log2(limits.smallest_normal), size != 0)


def _takes_a_root(case: Case) -> Tensor:
    assert isinstance(case, NormCase)
    return (case.operands[0].abs().log().abs() > 3) & _is_power(case.ord)


_VECTOR_NORM = OpSpec(
    name="vector_norm",
    op=refs.vector_norm,
    aten="torch.linalg.vector_norm",
    aten_name="linalg_vector_norm",
    dtypes=FLOATS + COMPLEX,
    oracle=Norm(_scale),
    samples=_samples,
    bounds=Bounds(value=3, gradient=4, second=8),
    edges=[
        Edge(
            "the row holds a NaN and ord is 0",
            lambda x, ord: x.isnan().any(-1) & (ord == 0),
            ([nan, 1], 0),
            "The value is NaN. torch counts the NaN as an element that is not 0.",
            value=nan,
            gradient=(ANY,),
            convention="value",
        ),
        Edge(
            "the row holds a NaN",
            lambda x, ord: x.isnan().any(-1),
            ([nan, inf],),
            "The value is NaN.",
            value=nan,
            gradient=(ANY,),
        ),
        Edge(
            "the row is all 0 or empty, or it holds a 0 and ord is negative",
            lambda x, ord: _extreme(x, ord) == 0,
            ([0, 0],),
            "The value is 0, and so is every derivative. torch's second derivative is NaN.",
            value=0,
            gradient=(0,),
        ),
        Edge(
            "infinite complex elements decide the norm",
            lambda x, ord: (_extreme(x, ord) == inf) & (ord != 0 and x.is_complex()),
            ([inf, 1],),
            "The value is inf.",
            value=inf,
            gradient=(ANY,),
            dtype=torch.complex64,
        ),
        Edge(
            "infinite elements decide the norm, and ord is finite and above 1",
            lambda x, ord: (_extreme(x, ord) == inf) & (1 < ord < inf),
            ([-inf, inf, 1],),
            "The value is inf. Their gradient is NaN, as in torch, and the others' 0.",
            value=inf,
            gradient=(lambda rows: torch.where(rows.isinf(), nan, 0).double(),),
        ),
        Edge(
            "infinite elements decide the norm, and ord is finite, below 1 and not 0",
            lambda x, ord: (_extreme(x, ord) == inf) & (-inf < ord < 1 and ord != 0),
            ([inf, 1], 0.5),
            "The value is inf, and the whole row's gradient is NaN.",
            value=inf,
            gradient=(nan,),
        ),
        Edge(
            "infinite elements decide the norm, and ord is infinite",
            lambda x, ord: (_extreme(x, ord) == inf) & (abs(ord) == inf),
            ([-inf, inf, 1], inf),
            "The value is inf. The infinite elements share the gradient.",
            value=inf,
            gradient=(_shares,),
            second=0,
        ),
        Edge(
            "an element is 0 and ord is between 0 and 2",
            lambda x, ord: (x == 0).any(-1) & (0 < ord < 2),
            ([0, 4], 0.5),
            "A derivative by that element that is infinite, or has two sides, is 0.",
        ),
        Edge(
            "elements tie and ord is infinite",
            lambda x, ord: (
                ((x.abs() == _extreme(x, ord)[..., None]).sum(-1) > 1) & (abs(ord) == inf)
            ),
            ([-2, 2, 1], inf),
            "They share the gradient.",
        ),
    ],
    known=[
        KnownDifference(
            "powers out of range",
            "aten raises each element to the order as it stands, which overflows or underflows "
            "long before the norm does.",
            "value",
            _powers_out_of_range,
        ),
        KnownDifference(
            "gradient from powers out of range",
            "aten's gradient divides by a power of that norm.",
            "gradient",
            _powers_out_of_range,
        ),
        KnownDifference(
            "root by a rounded exponent",
            "aten raises the sum to a rounded 1 / ord, which costs as many ULP as the logarithm "
            "of the norm.",
            "value",
            _takes_a_root,
        ),
        KnownDifference(
            "gradient from that root",
            "aten's gradient has the errors of its value, times the order.",
            "gradient",
            _takes_a_root,
        ),
        HALF_PRECISION_BACKWARD,
    ],
    bad_calls=[
        BadCall(([1, 2], 2, 1), IndexError, "out of range"),
        BadCall(([1, 2], 2, (0, 0)), RuntimeError, "multiple times"),
        BadCall(([1, 2], 1j), RuntimeError, "real number"),
        BadCall(([], inf), RuntimeError, "empty"),
        BadCall(([1, 2],), RuntimeError, "not implemented for", torch.int64),
    ],
)

OPS = [_VECTOR_NORM]
