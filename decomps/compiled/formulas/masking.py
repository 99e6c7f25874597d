"""Dropping elements before they are computed, so that any autograd gives them the gradient 0."""

from math import inf

import torch
from torch import Tensor
from torch.fx import Node

from .nodes import Term, call_of, example, has_tag, repeated, same_shape, term_of, where
from .values import Site, Value

_POLES = {"log": 0, "log2": 0, "log10": 0, "log1p": -1}
_LINEAR = {"add", "sub", "rsub", "neg", "clone", "to", "to_copy", "float", "double"}


def _floats_of(node: Node) -> list[Node]:
    found = ((x, example(x)) for x in node.all_input_nodes)
    return [x for x, fake in found if isinstance(fake, Tensor) and fake.is_floating_point()]


def _repeatable(at: Site, node: Node) -> str | None:
    """The name of the call, if at this site it would give the same again, at the site's size."""
    call, fake = call_of(node), example(node)
    if not call or call.writes or not isinstance(fake, Tensor):
        return None
    operands = [example(x) for x in node.all_input_nodes]
    is_moved = any(x is None or getattr(x, "device", fake.device) != fake.device for x in operands)
    is_current = at.epochs[node] == at.epochs[at.node] and not is_moved
    return call.name if is_current and same_shape(fake.shape, at.fake.shape) else None


def finite(at: Site, idle: Term, node: Node, depth: int = 8) -> Term:
    """A logarithm, or a sum of some, in which each -inf is 0 where `idle`. A NaN stays."""
    name, operands, result = depth and _repeatable(at, node), _floats_of(node), term_of(node)
    dtype = result.fake.dtype
    if name in _POLES and operands:
        x, pole = term_of(operands[0]), _POLES[name]
        return repeated(node, {x.node: where(idle & x.equals(pole), pole + 1, x)})
    is_scaled = name in ("mul", "div") and node.args[0] is not node.args[-1] and len(operands) == 1
    if operands and (name in _LINEAR or is_scaled):
        result = repeated(node, {x: finite(at, idle, x, depth - 1) for x in operands}).to(dtype)
        if name != "neg":
            return result
    return where(idle & result.equals(-inf), 0, result)


def without(at: Site, dropped: Term, x: Value) -> Term:
    """`x`, with the pointwise steps that only it needs run on ones where it is `dropped`."""
    steps: list[Node] = []
    pending = {x.node}
    while pending:
        pending.remove(node := max(pending))
        name = _repeatable(at, node)
        is_pointwise = name and (name in _LINEAR or has_tag(name, torch.Tag.pointwise))
        if is_pointwise and (not steps or set(node.users) <= set(steps)):
            steps.append(node)
            pending.update(_floats_of(node))
    done: dict[Node, Term] = {}
    for node in reversed(steps):
        inputs = [term_of(source) for source in _floats_of(node) if source not in done]
        # With dimensions, a 0-d tensor would count for more in type promotion.
        dtype, is_fill = example(node).dtype, "masked_fill" in str(node.target)
        gated = [y for y in inputs if y.fake.ndim or (y.fake.dtype == dtype and not is_fill)]
        done[node] = repeated(node, done | {y.node: where(dropped, 1, y) for y in gated})
    return done.get(x.node, x.term).to(at.dtype)
