"""Keeping Inductor's compile time linear in the length of a chain of elementwise ops.

Inductor walks an expression once for each use. A guard such as `where(x < 0, 0, x)` uses its
operand twice, so a chain of them would take exponential time.
"""

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import GraphModule, Node

_LONG_WALK, _SHORT_WALK = 5000, 30
"""In steps. No single op of ours has a long one, and so none is cut."""


def cut_long_expressions(graph: GraphModule) -> None:
    """Have Inductor name the steps that lead to a long walk. Named steps still fuse in one loop."""
    inlined = [node for node in graph.graph.nodes if _is_inlined(node)]
    walks: dict[Node, int] = {}
    for node in inlined:
        walks[node] = _walk(node, walks)
    in_chains: set[Node] = set()
    for node in reversed(inlined):
        if walks[node] > _LONG_WALK or not in_chains.isdisjoint(node.users):
            in_chains.add(node)
    for node in inlined:
        walks[node] = _walk(node, walks)
        if node in in_chains and len(node.users) > 1 and walks[node] > _SHORT_WALK:
            node.meta["inductor_realize_to_strides"], walks[node] = True, 1


def _walk(node: Node, walks: dict[Node, int]) -> int:
    return 1 + sum(walks.get(x, 1) for x in node.args if isinstance(x, Node))


def _is_inlined(node: Node) -> bool:
    op = node.target
    if not (isinstance(op, OpOverload) and isinstance(node.meta.get("val"), Tensor)):
        return False
    return torch.Tag.pointwise in op.tags or op.is_view or op.namespace == "prims"
