"""The distances: aten's kernels, wherever no power leaves the range."""

from collections.abc import Sequence
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor

from ...refs import prims
from ...refs.compat import nodes, operands
from ...refs.compat.tracing import is_transformed
from ...refs.core import Call
from ...refs.core.outputs import kept_for_backward
from ...refs.core.promotion import HALVES
from ...refs.ops.distances import cosine_similarity, most_differences, within_one
from ...refs.prims import cast, where
from ..compat.aten_kernels import are_plain
from ..compat.autograd import saves_through_hooks
from .eager_math import widen
from .fused import Ways, fused, seen_between
from .interface import FastPath, Gradients, Result, by_autograd, fast_path
from .pairs import FEW_DIFFERENCES
from .reading import SMALL, may_read
from .tuning import Tuning

_REACH = 2.0**30
"""Between this norm and its reciprocal, a product of four stays in range."""


def _by_aten(by: Ways, points: Sequence[Tensor], size: int, p: float, *options: Any) -> Any:
    """aten's result if that is right, and else None. The definition would hold `size` numbers."""
    is_hidden = not are_plain(*points) or saves_through_hooks()
    if (is_hidden and size <= most_differences()) or any(x.dtype in HALVES for x in points):
        return None
    result = by.aten(*points, p, *options)
    if not _is_sound(result, points, p):
        return None

    def differentiable(gradients: Gradients, upstream: Gradients) -> Gradients | None:
        """aten has no second derivative, or one that is NaN at 0. Its rule for `vmap` is wrong."""
        if not (torch.is_grad_enabled() or is_transformed()) or upstream[0] is None:
            return None
        saved, needed = operands.points(nodes.running_node()), [x is not None for x in gradients]
        if not any(needed):
            return None
        return tuple(by_autograd(by.definition, [*saved, p, *options], saved, needed, upstream[0]))

    if result.grad_fn is not None and size <= most_differences():
        result.grad_fn.register_hook(differentiable)
    return result


def _is_sound(result: Tensor, points: Sequence[Tensor], p: float) -> bool:
    if p in (0, inf):
        return all(seen_between(x, -inf, inf) for x in points)
    if p <= 1:
        return seen_between(result, -1, inf)
    limits = torch.finfo(result.dtype)
    low, high = (limits.tiny / limits.eps) ** (1 / p), (limits.max * limits.eps) ** (1 / p)
    if seen_between(result, low, high):
        return True
    # A distance of 0 is true if no element is so small that a difference could vanish.
    return (
        seen_between(result, -1, high)
        and are_plain(*points)
        and all(x.equal(x.detach().hardshrink(2 * low / limits.eps)) for x in points)
    )


def _splits_ties(points: Sequence[Tensor], p: float) -> bool:
    """For p = inf, `cdist` and `pdist` give each of the largest differences the whole gradient."""
    return p == inf and torch.is_grad_enabled() and any(x.requires_grad for x in points)


@fused("dist.default", off_cpu=True)
def _dist(by: Ways, x: Tensor, other: Tensor, p: Any = 2) -> Any:
    if not may_read(x):
        return (by.definition if p == 0 else by.aten)(x, other, p)  # aten's backward raises at 0.
    # aten adds in sequence, and loses digits in a long tensor.
    is_long = p in (1, 2) and max(x.numel(), other.numel()) > SMALL
    is_usual = x.dtype == other.dtype and x.is_floating_point() and other.numel() > 0
    takes = is_usual and not is_long and not isinstance(p, complex) and p > 0
    result = _by_aten(by, (x, other), 0, p) if takes else None
    return by.definition(x, other, p) if result is None else result


@fused("cdist.default", "_cdist_forward.default")
def _cdist(by: Ways, x1: Tensor, x2: Tensor, p: float = 2.0, mode: int | None = None) -> Any:
    if min(x1.ndim, x2.ndim) < 2 or not x2.numel() or mode not in (None, 0, 1, 2):
        return by.aten(x1, x2, p, mode)
    # aten's products save copies of broadcast or strided points, which a program may overwrite.
    x1, x2 = kept_for_backward((x1, x2))
    size = max(x1.numel() * x2.shape[-2], x2.numel() * x1.shape[-2])
    multiplies = p == 2 and mode != 2 and size > min(FEW_DIFFERENCES, most_differences())
    takes = x1.dtype == x2.dtype and not (multiplies or _splits_ties((x1, x2), p))
    result = _by_aten(by, (x1, x2), size, p, 2) if takes else None
    if result is None:
        return by.definition(x1, x2, p, mode)
    if result.grad_fn is not None and size > most_differences():
        result.grad_fn.register_hook(partial(_under_vmap, p))
    return result


def _under_vmap(p: float, gradients: Gradients, upstream: Gradients) -> Gradients | None:
    """aten's rule is wrong unless the distances have the upstream gradient's batch dimensions."""
    if not is_transformed() or (given := upstream[0]) is None:
        return None
    node, zero = nodes.running_node(), given.new_zeros(())
    x1, x2, result = (x + zero for x in (*operands.points(node), operands.saved_result(node)))
    sides = (given, x1, x2, result), (given.mT, x2, x1, result.mT)
    backward = torch.ops.aten._cdist_backward
    return tuple(
        None if old is None else backward(g, a, b, p, found).sum_to_size(a.shape)
        for old, (g, a, b, found) in zip(gradients, sides, strict=True)
    )


@fused("_euclidean_dist.default")
def _euclidean(by: Ways, x1: Tensor, x2: Tensor) -> Any:
    """`vmap` takes `cdist` apart before a block sees it."""
    return by.definition(x1, x2)


@fused("pdist.default", "_pdist_forward.default")
def _pdist(by: Ways, x: Tensor, p: float = 2.0) -> Any:
    takes = x.ndim == 2 and len(x) > 1 and not _splits_ties([x], p)
    result = _by_aten(by, [x], x.numel() * len(x), p) if takes else None
    return by.definition(x, p) if result is None else result


@fused("cosine_similarity.default")
def _cosine(by: Ways, x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Any:
    """aten's own steps divide each element, and give no sign of a norm that has overflowed."""
    is_usual = x1.dtype == x2.dtype and x1.is_floating_point() and x2.numel() > 0 and eps >= 0
    if is_usual and x1.ndim == x2.ndim and -x1.ndim <= dim < x1.ndim:
        # aten does not save a constant operand, such as a queue that the program then overwrites.
        is_tracked = torch.is_grad_enabled() and (x1.requires_grad or x2.requires_grad)
        a, b = (widen(x.clone() if is_tracked and not x.requires_grad else x) for x in (x1, x2))
        norms = [torch.linalg.vector_norm(x, dim=dim) for x in (a, b)]
        is_sound = all(seen_between(x, max(eps, 1 / _REACH), _REACH) for x in norms)
        if is_sound and a.shape[dim] == b.shape[dim]:
            cosine = (a * b).sum(dim) / (norms[0] * norms[1])
            if not seen_between(cosine, -1, 1):
                cosine = cosine + (within_one(cosine) - cosine).detach()
            return cosine.to(x1.dtype).contiguous()
    return by.definition(x1, x2, dim, eps)


@fast_path(cosine_similarity)
class Cosine(FastPath):
    is_rowwise = True

    def traced(
        self, tuning: Tuning, call: Call, x1: Tensor, x2: Tensor, dim: int, eps: float
    ) -> Result | None:
        """In float64 no square leaves the range, so one pass finds all three sums."""
        if not (tuning.is_inductor and tuning.on_cpu and x1.dtype == torch.float32 and x1.ndim):
            return None
        a, b = cast(x1, torch.float64), cast(x2, torch.float64)
        norms = [prims.sqrt(prims.sum(x * x, [dim])) for x in (a, b)]
        inverses = [prims.reciprocal(where(norm < eps, eps, norm)) for norm in norms]
        both = tuning.stored(inverses[0] * inverses[1])
        cosine = prims.sum(a * b, [dim]) * both
        pulls = [
            tuning.stored(where(norm < eps, 0, cosine * inverse * inverse))
            for norm, inverse in zip(norms, inverses, strict=True)
        ]

        def backward(upstream: Tensor, x1: Tensor, x2: Tensor) -> Gradients:
            a, b = cast(x1, torch.float64), cast(x2, torch.float64)
            slopes = b * both - a * pulls[0], a * both - b * pulls[1]
            return [cast(x * upstream.unsqueeze(dim), x1.dtype) for x in slopes]

        return Result(within_one(cast(cosine, x1.dtype)).squeeze(dim), backward, dims=[dim])
