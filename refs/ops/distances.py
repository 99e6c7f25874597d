"""dist, cdist, pdist and cosine_similarity."""

import math
from functools import partial

import torch
from torch import Tensor

from .. import prims
from ..compat.dtensors import replicated_beside
from ..compat.tracing import is_transformed, known, larger, require
from ..core import Call, composed, mixing, quirk, variant
from ..core.arguments import as_real_number, require_dtype, wrap_dim
from ..core.outputs import unviewed
from ..core.promotion import COMPLEX, FLOATS, HALVES, autocast, convert, widened
from ..prims import cast, constant, floor, frozen, isnan, positions, sqrt, transposed, where
from .guarding import differentiated_as
from .norm import vector_norm
from .rescaling import normalize
from .shifting import row_maximum

MODES = (
    "use_mm_for_euclid_dist_if_necessary",
    "use_mm_for_euclid_dist",
    "donot_use_mm_for_euclid_dist",
)
"""In the order of the numbers that aten knows them by."""

MOST_DIFFERENCES = 2**22
"""Beyond this, a definition's differences would take too much memory."""

_distance = partial(composed, group="distances", autocasts=True, conventions=("overflow",))
_ON_CPU = "On CPU it runs aten's kernel, unless a power may leave the range or a NaN may be hidden."
_OFF_CPU = "Off CPU it leaves the op to aten."


@_distance(
    aten="dist",
    dtypes=FLOATS + COMPLEX,
    left_to_aten=f"{_ON_CPU} Long tensors go to `vector_norm` if p is 1 or 2. {_OFF_CPU}",
)
def dist(input: Tensor, other: Tensor, p: float = 2, *, call: Call) -> Tensor:
    """`vector_norm(input - other, p)` over all elements."""
    a, b = (convert(x, widened(call.dtype), call.dtype, call.device()) for x in (input, other))
    norm = vector_norm.kernel(a - b, p, semantics=call.semantics)
    return cast(norm, call.dtype) if call.dtype in HALVES else norm


@_distance(
    left_to_aten=f"{_ON_CPU} A large call with p = 2 takes the matrix product in float64, and "
    "subtracts the points that lie too near for it. Of float64 points it may lose 8 bits. "
    + _OFF_CPU
)
def cdist(
    x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = MODES[0], *, call: Call
) -> Tensor:
    """`vector_norm(a - b, p)` for each row `a` of `x1` and each row `b` of `x2`.

    Beyond four million differences, or 65,536 under `torch.func`, p = 2 takes matrix products in
    float64 unless `compute_mode` forbids it. So does a call whose dynamic sizes may be that large.
    An infinite element then gives NaN, and a distance below 2e-10 of the norms is 0.
    """
    rank = max(x1.ndim, x2.ndim)
    a, b = (_with_rank(x, rank) for x in (x1, x2))
    a, b = a.view([*a.shape[:-1], 1, a.shape[-1]]), b.view([*b.shape[:-2], 1, *b.shape[-2:]])
    return distances.kernel(a, b, p, compute_mode != MODES[2], False, semantics=call.semantics)


@_distance(
    aten=("pdist", "_pdist_forward"),
    left_to_aten=f"{_ON_CPU} Then it takes the way of `cdist`. {_OFF_CPU}",
)
def pdist(input: Tensor, p: float = 2.0, *, call: Call) -> Tensor:
    """The part of `cdist(input, input, p)` above the diagonal, row by row."""
    count, width = input.shape
    # A point's two gradients must meet before they are rounded to a half type.
    points = cast(input, widened(input.dtype))
    a, b = points.view([count, 1, width]), points.view([1, count, width])
    square = distances.kernel(a, b, p, True, True, semantics=call.semantics)
    # Counted from the end, the rows have 1, 2, 3... pairs, so a root finds a pair's row.
    total = count * (count - 1) // 2
    left = -torch.arange(0, total, 1, device=input.device) + (total - 1)
    row = cast(floor(sqrt(cast(left * 2, torch.float32))), torch.int64)
    row = where(triangular(row) > left, row - 1, row)
    from_end = (row + 1) * count + (left - triangular(row))
    places = replicated_beside(-from_end + (count * count - 1), square)
    return cast(torch.gather(square.view([count * count]), 0, places), input.dtype)


def triangular(n: Tensor) -> Tensor:
    """`n * (n + 1) / 2`, with no division of integers."""
    half = cast(floor(cast(n, torch.float32) * 0.5), n.dtype)
    return (n - half) * (half * 2 + 1)


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x if x.ndim == rank else x.expand([*[1] * (rank - x.ndim), *x.shape])


@mixing(exported=False, dims=lambda x1, **others: [x1.ndim - 1])
def distances(
    x1: Tensor, x2: Tensor, p: float, may_multiply: bool, upper: bool, *, call: Call
) -> Tensor:
    """From points of the shapes (..., n, 1, d) and (..., 1, m, d) to distances (..., n, m).

    If `upper`, only those above the diagonal will be used.
    """
    differences, last = x1 - x2, x1.ndim - 1
    if upper:
        # An infinite point is NaN away from itself.
        differences = where(positions(x1, last - 2) < positions(x2, last - 1), differences, 0)
    # Unlike aten's norm, its distances count no NaN as an element.
    norm = vector_norm(differences, p, [last], call=call if p else None)  # type: ignore[arg-type]
    if not p:
        # And their gradient is 0, where the norm has none.
        norm = norm + prims.sum(floor(where(differences == 0, differences, 0)), [last])
    return unviewed(norm.squeeze(last))


def count_of_differences(x1: Tensor, x2: Tensor) -> int:
    return math.prod([larger(m, n) for m, n in zip(x1.shape, x2.shape, strict=True)])


def most_differences() -> int:
    """Under `torch.func` no kernel stands in for the definition, and `vmap` multiplies its size."""
    return MOST_DIFFERENCES // 64 if is_transformed() else MOST_DIFFERENCES


def takes_products(call: Call) -> bool:
    given = call.arguments
    is_small = known(count_of_differences(given["x1"], given["x2"]) <= most_differences())
    has_float64 = call.device().type != "mps"
    return given["may_multiply"] and given["p"] == 2 and has_float64 and not is_small


@variant(distances, when=takes_products)
def _by_products(x1: Tensor, x2: Tensor, *options: object) -> Tensor:
    """`a * a + b * b - 2 * a * b` is exact for the leading 20 bits. Only the rest can cancel."""
    a, b = cast(x1.squeeze(-2), torch.float64), cast(x2.squeeze(-3), torch.float64)
    # Rounding to the grid of a far larger number keeps the leading bits of each point.
    grids = [frozen(row_maximum(prims.abs(x), [x.ndim - 1])) * 2.0**33 for x in (a, b)]
    head_a, head_b = (frozen(x) + grid - grid for x, grid in zip((a, b), grids, strict=True))
    tail_a, tail_b = a - head_a, b - head_b

    def sums(of_a: Tensor, of_b: Tensor) -> Tensor:
        return prims.sum(of_a, [-1]) + transposed(prims.sum(of_b, [-1]))

    def twice(of_a: Tensor, of_b: Tensor) -> Tensor:
        return prims.matmul(of_a * 2, transposed(of_b))

    sizes = sums(head_a * head_a, head_b * head_b)
    rest = sums(tail_a * (a + head_a), tail_b * (b + head_b)) - twice(tail_a, b)
    squares = (sizes - twice(head_a, head_b)) + (rest - twice(head_a, tail_b))
    coincide = squares <= sizes * 2.0**-66
    return where(coincide, 0, cast(sqrt(where(coincide, 1, squares)), x1.dtype))


@variant(distances, when=lambda call: known(call.arguments["x1"].shape[-1] == 0))
def _in_no_dimensions(x1: Tensor, x2: Tensor, *options: object) -> Tensor:
    return unviewed(prims.sum(x1 - x2, [-1]).squeeze(-1))


@mixing(
    aten="cosine_similarity",
    group="distances",
    autocasts=True,
    dims=lambda dim, **others: [dim],
    left_to_aten="On CPU it divides the dot product by aten's norms, if those lie between eps and "
    f"1e9. {_OFF_CPU}",
)
def cosine_similarity(
    x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8, *, call: Call
) -> Tensor:
    """The dot product along `dim`, over `max(vector_norm(x), eps)` for each operand `x`.

    It is accurate at any size, and never beyond -1 or 1. `eps` does not vanish in a half type.
    """
    a, b = (normalize(x, 2.0, [dim], eps, call=call) for x in (x1, x2))
    cosine = prims.sum(a * b, [dim])
    # Beside an infinite element, the others would get a gradient of 0.
    cosine = cosine * where(isnan(cosine), math.nan, constant(1, cosine))
    cosine = differentiated_as(within_one(cosine), cosine)
    return unviewed(cosine.squeeze(dim)) if cosine.ndim else cosine


def within_one(x: Tensor) -> Tensor:
    return where(x > 1, 1, where(x < -1, -1, x))


# How aten reads the arguments.


@quirk(cosine_similarity)
def _broadcasts_before_the_norms(call: Call) -> None:
    """Only `dim` is expanded, so that a row which meets many others is measured once."""
    given, shapes = call.arguments, [x.shape for x in call.tensors()]
    for m, n in zip(*map(reversed, shapes), strict=False):
        require((m == n) | (m == 1) | (n == 1), f"{call.name}(): x1 must match the size of x2")
    whole = torch.broadcast_shapes(*shapes)
    given["eps"] = as_real_number(call.name, given["eps"])
    require(given["eps"] >= 0, f"{call.name}(): eps must be non-negative")
    given["dim"] = dim = wrap_dim(call.name, given["dim"], len(whole))
    for name in call.operands if whole else ():
        x = _with_rank(given[name], len(whole))
        shape = [*x.shape[:dim], whole[dim], *x.shape[dim + 1 :]]
        given[name] = x if known(x.shape[dim] == whole[dim]) else x.expand(shape)


@quirk(cdist, pdist)
def _takes_matrices_of_points(call: Call) -> None:
    name, given = call.name, call.arguments
    given["p"] = as_real_number(name, given["p"])
    require(given["p"] >= 0, f"{name}(): p must be non-negative")
    for x in call.tensors():
        require_dtype(name, x.dtype, FLOATS)
        is_matrix = x.ndim == 2 or (x.ndim > 2 and name == "cdist")
        require(is_matrix, f"{name}(): takes a matrix of points, not a {x.ndim}-d tensor")


@quirk(cdist)
def _points_are_alike(call: Call) -> None:
    name, given = call.name, call.arguments
    mode, (x1, x2) = given["compute_mode"], (autocast(x, ("cpu",)) for x in call.tensors())
    if mode not in MODES:
        choices = ", ".join(map(repr, MODES))
        raise ValueError(f"{name}(): {mode!r} is not a valid compute_mode; choose from {choices}")
    require(x1.shape[-1] == x2.shape[-1], f"{name}(): x1 and x2 must have as many columns")
    require(x1.dtype == x2.dtype, f"{name}(): x1 is {x1.dtype}, but x2 is {x2.dtype}")
    given["x1"], given["x2"], call.dtype = x1, x2, x1.dtype
