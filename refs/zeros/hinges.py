"""`relu(y - margin)`, which must drop what lies below its corner and not what lies on it.

The node of a `relu` saves only its result, in which the two look the same. So it counts as no mask
for a root, unless its call was recorded, or its operand was seen to hold no 0.
"""

import functools

from torch import Tensor

from ..compat.nodes import Kind, Node, is_a, kind_of, op_of
from ..compat.tensors import is_cheap_to_read
from ..compat.tracing import is_view

_NO_ZEROS = "primrefs.no_zeros"


def may_be_hinge(x: Tensor) -> bool:
    """Whether a constant was added to it in its last few sums, moves and products."""
    steps = [x.grad_fn]
    for _ in range(4):
        earlier: list[Node] = []
        for node in steps:
            if node is not None and _is_affine(node.__class__):
                children = [child for child, _ in node.next_functions if child is not None]
                if len(children) == 1 and is_a(node, "add", "sub", "rsub"):
                    return True
                earlier += children[:2]
        if not (steps := earlier):
            break
    return False


@functools.lru_cache(maxsize=2048)
def _is_affine(node_class: type) -> bool:
    return kind_of(node_class) in (Kind.SUM, Kind.MOVE) or op_of(node_class) in ("mul", "div")


def note_no_zeros(x: Tensor) -> bool:
    """Whether it surely holds none. If so, `misses_corner` will know."""
    node: Node = x.grad_fn
    # An op in place on a view gets another graph, and would lose the note.
    if node is None or is_view(x) or not (is_cheap_to_read(x) and x.numel()):
        return False
    has_none = x.detach().abs().amin().item() > 0
    node.metadata[_NO_ZEROS, x.output_nr] = has_none
    return has_none


def misses_corner(relu: Node) -> bool:
    operand, place = relu.next_functions[0]
    return bool(operand.metadata.get((_NO_ZEROS, place)))
