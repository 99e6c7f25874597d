"""`decomps.backend` as checker targets, around a compiler that runs each graph as it stands."""

import torch

from primrefs import decomps, refs

OURS = {op.overloadpacket for op in decomps.table("all")}


def compiler(graph, example_inputs):
    left = {getattr(node.target, "overloadpacket", None) for node in graph.graph.nodes} & OURS
    assert not left, f"not decomposed: {left}"
    return graph


def under(semantics):
    def target(function, example_inputs):
        torch.compiler.reset()
        backend = decomps.backend(compiler, ops="all", semantics=semantics)
        return torch.compile(function, backend=backend, fullgraph=True, dynamic=False)

    return target


aten, stable = under(refs.ATEN), under(refs.STABLE)
