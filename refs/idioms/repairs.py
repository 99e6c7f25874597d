"""The hooks of strong zeros: from a node's gradients and its upstream to mended gradients."""

import cmath
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ..compat import nodes
from ..compat.dtensors import is_partial
from ..compat.nodes import Gradients, Node
from ..compat.tracing import known
from ..core.promotion import COMPLEX, FLOATS

_DTYPES = frozenset(FLOATS + COMPLEX)

listeners: list[Callable[[Node, Tensor], None]] = []
"""Each is shown a node, and how many NaN were taken out of one of its gradients."""


def of_elements(gradients: Gradients, upstream: Gradients) -> Gradients | None:
    suspects = _suspects(gradients)
    if not suspects or upstream[0] is None or len(upstream) > 1 or is_partial(upstream[0]):
        return None
    node, unused, repaired = nodes.running_node(), upstream[0] == 0, list(gradients)
    unsummed = None
    for position, gradient in suspects:
        terms: Tensor | None = gradient
        if not _fits(unused, gradient) and nodes.may_read_twice(node):
            unsummed = unsummed or nodes.unsummed_gradients(node, upstream)
            terms = unsummed[position]
        repaired[position] = _without_nan(node, gradient, terms, unused, all_zero=True)
    return tuple(repaired)


def of_rows(gradients: Gradients, upstream: Gradients) -> Gradients | None:
    suspects = _suspects(gradients)
    given = [u for u in upstream if u is not None]
    if not suspects or not given or any(map(is_partial, given)):
        return None
    # Inductor sums floats in the loop that it has already, and is slow to reduce bools.
    sizes = [u.abs() for u in given]
    node, repaired = nodes.running_node(), list(gradients)
    for position, gradient in suspects:
        size = functools.reduce(torch.add, sizes)
        for dim in nodes.row_dims(node, gradient.ndim) if size.ndim else ():
            is_reduced = size.ndim < gradient.ndim
            size = size.unsqueeze(dim) if is_reduced else size.sum(dim, keepdim=True)
        if not is_partial(size):
            repaired[position] = _without_nan(node, gradient, gradient, size == 0, all_zero=True)
    return tuple(repaired)


def of_matrices(gradients: Gradients, upstream: Gradients) -> Gradients | None:
    """The first gradient is for the matrices. The results and other operands share their batch."""
    suspects, given = _suspects(gradients), [u for u in upstream if u is not None]
    if not suspects or not given or gradients[0] is None:
        return None
    node, repaired, batch = nodes.running_node(), list(gradients), gradients[0].shape[:-2]

    def is_batched(x: Tensor) -> bool:
        pairs = zip(x.shape, batch, strict=False)
        return x.ndim >= len(batch) and all(known(m == n) for m, n in pairs)

    if not all(map(is_batched, given)):
        return None
    sizes = (u.abs().unsqueeze(-1).flatten(len(batch)).sum(-1) for u in given)
    unused = functools.reduce(torch.add, sizes) == 0
    for position, gradient in suspects:
        if is_batched(gradient):
            mask = unused.view([*batch, *[1] * (gradient.ndim - len(batch))])
            repaired[position] = _without_nan(node, gradient, gradient, mask)
    return tuple(repaired)


def of_view(gradients: Gradients, upstream: Gradients) -> Gradients | None:
    """The first gradient is for the view's whole base, and the others for the op's operands."""
    suspects = _suspects(gradients)
    if not suspects or upstream[0] is None:
        return None
    node, repaired = nodes.running_node(), list(gradients)
    for position, gradient in suspects:
        if position == 0:
            repaired[0] = _without_nan(node, gradient, gradient, upstream[0] == 0)
            continue
        if not nodes.may_read_twice(node):
            break
        unsummed, part = nodes.run_on_view(node, upstream)
        if part is not None:
            terms = (unsummed or gradients)[position]
            repaired[position] = _without_nan(node, gradient, terms, part == 0)
    return tuple(repaired)


def of_product(gradients: Gradients, upstream: Gradients) -> Gradients | None:
    """The last two gradients are for the factors. Mending one takes two more products.

    So where no cheap test can show that it is needed, only a product with two short sides is
    mended, such as a rotation.
    """
    suspects = _suspects(gradients[-2:])
    if not suspects or upstream[0] is None or not nodes.may_read_twice(nodes.running_node()):
        return None
    node, repaired = nodes.running_node(), list(gradients)
    is_vector = upstream[0].ndim == 1
    seed = upstream[0].unsqueeze(1) if is_vector else upstream[0]
    for position, gradient in suspects:
        is_left = position == 0
        inner = gradient.shape[-1 if is_left or is_vector else -2]
        short_sides = sum(known(side <= 4) for side in (*seed.shape[-2:], inner))
        if short_sides < 2 and not nodes.is_cheap_to_read(gradient):
            continue
        other, scale = nodes.factor(node, right=is_left)
        if other.layout is not torch.strided or nodes.has_own_rules(other):
            continue
        other = other.unsqueeze(1) if other.ndim == 1 else other
        finite = other.isfinite()

        def product(seed: Tensor, other: Tensor, is_left: bool = is_left) -> Tensor:
            return seed @ other.mH if is_left else other.mH @ seed

        mended = product(seed, other.masked_fill(~finite, 0)).reshape(gradient.shape) * scale
        meetings = product((seed != 0).float(), (~finite).float()).reshape(gradient.shape)
        spurious = _counted(node, (gradient != gradient) & (meetings == 0))
        repaired[position - 2] = torch.where(spurious, mended.to(gradient.dtype), gradient)
    return tuple(repaired)


def _suspects(gradients: Gradients) -> list[tuple[int, Tensor]]:
    """Those that may hold a NaN, with their positions. Off CPU that is all of them."""
    found = []
    for position, x in enumerate(gradients):
        if x is None or x.dtype not in _DTYPES or x.layout is not torch.strided or x.is_nested:
            continue
        if not nodes.is_cheap_to_read(x):
            is_suspect = not nodes.has_own_rules(x)
        elif x.numel() < 4096:  # `equal` starts sooner than `sum`, and runs slower.
            is_suspect = not x.equal(x)
        else:
            is_suspect = cmath.isnan(x.sum().item())
        if is_suspect:
            found.append((position, x))
    return found


def _fits(mask: Tensor, x: Tensor) -> bool:
    """Whether `mask` broadcasts to the shape of `x`."""
    sizes = zip(reversed(mask.shape), reversed(x.shape), strict=False)
    return mask.ndim <= x.ndim and all(known(m == n) or known(m == 1) for m, n in sizes)


def _without_nan(
    node: Node, gradient: Tensor, terms: Tensor | None, unused: Tensor, all_zero: bool = False
) -> Tensor:
    """`gradient`, summed anew from `terms`, less those that are NaN and `unused`.

    `all_zero` says that every other unused term is 0.
    """
    if terms is None or is_partial(terms) or not _fits(unused, terms):
        return gradient
    # A term that is 0 has a derivative by the upstream gradient, so it stays if one may follow.
    # Otherwise the test for NaN is left out where it would be paid for in every pass.
    is_tested = not all_zero or torch.is_grad_enabled() or nodes.is_cheap_to_read(terms)
    if is_tested or listeners:
        spurious = _counted(node, terms.isnan() & unused)
    repaired = terms.masked_fill(spurious if is_tested else unused, 0)
    if terms is gradient:
        return repaired
    if repaired.is_complex() and not gradient.is_complex():
        repaired = repaired.real
    return repaired.sum_to_size(gradient.shape).to(gradient)


def _counted(node: Node, spurious: Tensor) -> Tensor:
    for listener in listeners:
        listener(node, spurious.sum())
    return spurious
