"""Where a call of one of our ops begins and ends in the autograd graph.

A definition masks its own edges, and gives 0 at an infinite slope. From outside both would look
like a program's mask, so the call tells the backward pass what it really does with each element.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat.nodes import Growth, Node
from .marks import Mask, ties_among

START, END = "primrefs.start", "primrefs.end"
"""Keys of a node's metadata."""


@dataclass(eq=False)
class Record:
    growth: Growth | None
    """None if the op only selects, so that its masks are real ones."""
    dims: Sequence[int] | None
    """Those of a row, or None if the op is elementwise."""
    output: int = 0


class Operand(NamedTuple):
    call: Record
    steep: Mask
    """The slope is infinite, and the op gives 0 for it."""
    unused: Mask
    """A constant weight of 0, or the like, drops the element."""
    ties: Mask
    """A selection finds it equal to another operand that has a gradient."""


def recorded(
    compute: Callable[[dict[str, Any]], Tensor | None],
    arguments: Mapping[str, Any],
    call: Record,
    steep: Mask,
    unused: Mapping[str, Mask],
) -> Any:
    """`compute(arguments)`, with each operand behind a node of its own. `steep` is for `input`."""
    arguments = dict(arguments)
    tracked = {name: x for name, x in arguments.items() if getattr(x, "requires_grad", False)}
    ties = {} if call.growth else ties_among(tracked)
    for name, x in tracked.items():
        arguments[name] = alias = torch.ops.aten.alias.default(x)
        masks = name == "input" and steep, unused.get(name, False), ties.get(name, False)
        if alias.grad_fn is not None:
            alias.grad_fn.metadata[START] = Operand(call, *masks)
    result = compute(arguments)
    node: Node = None if result is None else result.grad_fn
    if result is not None and node is not None:
        call.output = result.output_nr
        node.metadata.setdefault(END, []).append(call)
    return result
