"""The rules for nodes that move and select."""

import functools
import math
from collections.abc import Sequence

import torch

from ..compat import nodes, operands
from ..compat.dtensors import is_partial
from ..compat.nodes import Node
from ..compat.tensors import is_ordinary
from .hinges import misses_corner
from .marks import Marks, Mask, both, fits, in_use, onto, settled, ties_among, without
from .repairs import Found, Visit, seed, summed


def of_sum(visit: Visit) -> Found:
    marks = visit.marks[0]
    return {p: marks.map(functools.partial(onto, shape=x.shape)) for p, x in visit.given()}


def of_move(visit: Visit) -> Found:
    marks, *others = visit.marks
    is_uniform = all(isinstance(mask, bool) or not mask.ndim for mask in marks)
    if is_uniform and all(a is b for other in others for a, b in zip(marks, other, strict=True)):
        return {place: marks for place, _ in visit.given()}
    return as_it_runs(visit) if visit.may_run_again else {}


def of_selection(visit: Visit) -> Found:
    if not visit.may_run_again:
        return {}
    found, used = as_it_runs(visit), visit.marks[0].used
    # An element that lies on a bound is not dropped for every nearby value, whatever torch passes.
    hides_bounds = nodes.is_python(visit.node) and nodes.is_a(visit.node, "hardtanh")
    hides_bounds |= nodes.is_a(visit.node, "relu") and not misses_corner(visit.node)
    if 0 in found and hides_bounds:
        found[0] = found[0]._replace(used=used)
    for x, bound in operands.bounds(visit.node) if 0 in found else ():
        found[0] = found[0].joined(in_use(onto(both(used, settled(x == bound)), x.shape)))
    rivals = operands.rivals(visit.node) if len(found) > 1 else []
    for place, ties in ties_among({p: rivals[p] for p in found} if rivals else {}).items():
        found[place] = at_ties(found[place], both(used, ties), rivals[place].shape)
    return visit.clear_unused(found) if multiplies(visit.node) else found


def multiplies(node: Node) -> bool:
    """Whether it selects by multiplying."""
    return nodes.is_a(node, "nativedropout", "nansum", "nantonum")


def at_ties(marks: Marks, ties: Mask, shape: Sequence[int]) -> Marks:
    """Where two operands tie, an infinite slope behind one of them says nothing of the result's."""
    ties = settled(onto(ties, shape))
    return marks.joined(in_use(ties, doubtful=ties))


def as_it_runs(visit: Visit, value: float = 1) -> Found:
    """The marks go through the node itself, in place of a gradient."""
    runs: dict[tuple[int, ...], dict[int, Mask]] = {}

    def run(masks: tuple[Mask, ...]) -> dict[int, Mask]:
        if all(mask is False for mask in masks):
            return {place: False for place, _ in visit.given()}
        found: dict[int, Mask] = {}
        terms = visit.probe(masks, value)
        for place, x in visit.given():
            term = terms[place]
            is_plain = term is not None and is_ordinary(term) and not is_partial(term)
            found[place] = settled(onto(term != 0, x.shape)) if is_plain else True
        return found

    columns = list(zip(*visit.marks, strict=True))
    for masks in columns:
        if (key := tuple(map(id, masks))) not in runs:
            runs[key] = run(masks)
    results = [runs[tuple(map(id, masks))] for masks in columns]
    return {place: Marks(*(result[place] for result in results)) for place, _ in visit.given()}


def of_view(visit: Visit) -> Found:
    """An op in place on a view. The first gradient is for the whole base, the rest for operands.

    Up to torch 2.13 the node does not say which op it was, so every slope counts.
    """
    upstream, used, found = visit.upstream[0], visit.marks[0].used, {}
    assert upstream is not None
    if not visit.may_run_again:
        visit.is_stuck = visit.cures and used is not True and visit.may_hold_nan
        return {}
    with torch.no_grad():
        spread, part, has_corners = nodes.run_on_view(visit.node, [seed(upstream, used, math.nan)])
    singular = unsummed = None
    if visit.may_hold_nan and spread is not None:
        singular, unsummed = visit.probe([False]), visit.again(upstream)
    for place, gradient in visit.given():
        terms = gradient if unsummed is None or place == 0 else unsummed[place]
        own = used if place == 0 or part is None else part != 0
        if terms is None or not (isinstance(own, bool) or fits(own.shape, terms.shape)):
            continue
        idle = without(singular is None or singular[place] != 0, own)
        if spread is not None:
            reached = without(spread[place] != 0, singular is not None and idle)
            found[place] = in_use(onto(reached, gradient.shape))
            if has_corners:
                found[place] = found[place]._replace(used=used)
        if visit.may_hold_nan:
            visit.gradients[place] = summed(visit.clear(terms, idle), gradient)
    return found
