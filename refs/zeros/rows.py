"""The rules for nodes that mix the elements of a row, or of a matrix."""

import functools
import math

import torch
from torch import Tensor

from ..compat import nodes, operands
from ..compat.dtensors import is_dtensor
from ..compat.tensors import is_ordinary
from ..compat.tracing import known
from .marks import (
    Marks,
    Mask,
    any_over,
    both,
    either,
    filled,
    fits,
    in_use,
    onto,
    over_rows,
    settled,
    without,
)
from .pointwise import behind
from .repairs import Found, Visit, ending_doubt, may_hold_nan, seed, uneven
from .screening import EXEMPT


def of_rows(visit: Visit) -> Found:
    node, found = visit.node, {}
    given = [(g, m) for g, m in zip(visit.upstream, visit.marks, strict=True) if g is not None]
    for place, gradient in visit.given():
        marks, dims = Marks(), operands.row_dims(node, gradient.ndim)
        counts: Mask = EXEMPT in node.metadata or not visit.may_hold_nan
        for g, own in given:
            in_rows = functools.partial(over_rows, upstream=g, ndim=gradient.ndim, dims=dims)
            marks = marks.joined(behind(own, nodes.growth(node), g).map(in_rows))
            counts = counts is True or either(counts, in_rows(own.unclipped))
        if nodes.is_a(node, "amax", "amin", "aminmax") and visit.may_run_again:
            picked = visit.probe([True] * len(visit.upstream))[place] != 0
            marks, counts = marks.map(functools.partial(both, picked)), both(counts, picked)
        found[place] = marks.map(functools.partial(onto, shape=gradient.shape))
        visit.gradients[place] = visit.clear(gradient, without(True, onto(counts, gradient.shape)))
    if len(given) == len(visit.upstream) == 1 and given[0][1].doubtful is not False:
        _follow_doubt(visit, given[0][0], given[0][1].doubtful, found)
    return found


def _follow_doubt(visit: Visit, upstream: Tensor, doubtful: Mask, found: Found) -> None:
    """Keep a doubt's NaN only where it has a slope, which a masked softmax weight has not."""
    if not visit.may_run_again or is_dtensor(upstream):
        return
    # Equal probes would cancel, since the weights of a softmax sum to 1.
    with torch.no_grad():
        probes = visit.again(seed(upstream, doubtful) * uneven(upstream))
    rest = visit.again(filled(upstream, both(doubtful, ~upstream.isfinite()), 0))
    for place, gradient in visit.given():
        probe, value = probes[place], rest[place]
        if probe is not None and value is not None and fits(probe.shape, gradient.shape):
            reached = probe != 0
            visit.gradients[place] = ending_doubt(gradient, ~reached & gradient.isnan(), value)
            found[place] = found[place]._replace(doubtful=not visit.is_traced and settled(reached))


def of_matrices(visit: Visit) -> Found:
    """The first gradient is for the matrices. The results and other operands share their batch."""
    if visit.gradients[0] is None:
        return {}
    batch = visit.gradients[0].shape[:-2]

    def is_batched(x: Tensor) -> bool:
        pairs = zip(x.shape, batch, strict=False)
        return x.ndim >= len(batch) and all(known(m == n) for m, n in pairs)

    used: Mask = False
    for g, marks in zip(visit.upstream, visit.marks, strict=True):
        if g is not None and (marks.used is True or not is_batched(g)):
            return {}
        if g is not None and isinstance(marks.used, Tensor):
            inner = marks.used.expand(g.shape).reshape(*batch, math.prod(g.shape[len(batch) :]))
            used = either(used, inner.float().sum(-1) > 0)

    def beside(x: Tensor) -> Mask:
        return used if isinstance(used, bool) else used.view(*batch, *[1] * (x.ndim - len(batch)))

    return visit.clear_unused({p: in_use(beside(x)) for p, x in visit.given() if is_batched(x)})


def of_product(visit: Visit) -> Found:
    """The last two gradients are for the factors, and one before them is for a term to add.

    A NaN in a row of the left factor fills that row of the result, so only whole rows are dropped.
    """
    upstream, marks, left = visit.upstream[0], visit.marks[0], len(visit.gradients) - 2
    # In a graph the masks of each `relu` would cost a copy of both factors.
    used = marks.used if visit.is_traced else marks.unclipped
    assert upstream is not None
    if upstream.ndim == 1:
        upstream, used = upstream[:, None], used if isinstance(used, bool) else used[..., None]
    # A compiled graph pays for these reductions at every step, so it follows only a layer's batch.
    is_cheap = not visit.is_traced or known(upstream.shape[-2] <= 4)
    is_layer = any(nodes.is_input(factor) for factor, _ in visit.node.next_functions[-2:])
    rows = not (is_cheap or is_layer) or settled(any_over(used, [-1]))
    columns = not is_cheap or settled(any_over(used, [-2]))
    found = {}
    for place, gradient in visit.given():
        if place < left:
            found[place] = marks.map(functools.partial(onto, shape=gradient.shape))
            continue
        own, others = (rows, columns) if place == left else (columns, rows)
        own = both(own, _with_other_factor(visit, place, upstream, others))
        if gradient.ndim == 1 and isinstance(own, Tensor):
            own = own.reshape(-1)
        found[place] = in_use(onto(own, gradient.shape))
    return found if visit.is_traced else visit.clear_unused(found)


def _with_other_factor(visit: Visit, place: int, upstream: Tensor, used: Mask) -> Mask:
    """Multiply again without its unused lines. Returns what a constant factor's zeros leave."""
    is_left = place == len(visit.gradients) - 2
    gradient, its_gradient = visit.gradients[place], visit.gradients[-1 if is_left else -2]
    assert gradient is not None
    # In a graph, one mark for all only says that the loss is used, and is not worth a copy.
    is_uniform = isinstance(used, bool) or known(used.numel() == 1)
    drops = visit.cures and (not is_uniform if visit.is_traced else used is not True)
    is_spoilt = drops and may_hold_nan(gradient, waits=not visit.is_traced)
    is_constant = its_gradient is None and visit.is_thorough
    if not (visit.may_run_again and (is_spoilt or is_constant)):
        visit.is_stuck |= is_spoilt
        return True
    other, scale = operands.factor(visit.node, right=is_left)
    if not is_ordinary(other):
        return True
    other = other[:, None] if other.ndim == 1 else other
    if is_spoilt:
        kept = filled(other, without(True, used), 0)
        product = upstream @ kept.mH if is_left else kept.mH @ upstream
        product = (product if scale == 1 else product * scale).reshape(gradient.shape)
        visit.gradients[place] = product.to(gradient)
        visit.count(not visit.is_traced and gradient.isnan() & ~product.isnan())
    if not is_constant:
        return True
    inner = any_over(both(used, other != 0), [-1 if is_left else -2])
    return inner if isinstance(inner, bool) else inner.mT
