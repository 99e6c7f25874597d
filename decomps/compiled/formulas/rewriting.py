"""The pass: walk a graph once, and replace each node that a rule has a safer way to compute."""

import copy
import inspect
import logging
import os
import re
from collections import defaultdict
from math import inf
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from ...compat.graphs import may_alias
from .nodes import Call, Term, aten, call_of, example, forget_reshaped, same_shape, tensor_of
from .rules import RULES
from .values import RANGE, Is, Site, Value

_log = logging.getLogger("primrefs.formulas")

_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_GRADIENT_READERS = {"grad", "backward", "register_hook", "retain_grad"}
_NUMBERS = {"ones": 1, "ones_like": 1, "new_ones": 1, "zeros": 0, "zeros_like": 0, "new_zeros": 0}
_NUMBER_PLACES = {"tensor": 0, "scalar_tensor": 0, "full": 1, "full_like": 1, "new_full": 2}


def stabilize(program: ExportedProgram) -> ExportedProgram:
    """A copy of `program` whose hand-written formulas, such as `log(1 + exp(x))`, do not overflow.

    It computes the same function, in ordinary aten ops, and shares the parameters of `program`.
    """
    if not isinstance(program, ExportedProgram):
        raise TypeError(
            "stabilize() takes the ExportedProgram that torch.export.export returns, "
            f"not {type(program).__name__}"
        )
    module = _copied(program.graph_module)
    rewrite_formulas(module)
    return ExportedProgram(
        module,
        module.graph,
        copy.deepcopy(program.graph_signature),
        dict(program.state_dict),
        dict(program.range_constraints),
        [copy.copy(entry) for entry in program.module_call_graph],
        program.example_inputs,
        dict(program.constants),
        verifiers=program.verifiers,
    )


def _copied(module: GraphModule) -> GraphModule:
    graph = copy.deepcopy(module.graph)
    for node, original in zip(graph.nodes, module.graph.nodes, strict=True):
        node.name = original.name  # The signature has it, and a copy would rename `input`.
    result = GraphModule(module, graph)
    result.meta.update(module.meta)
    for name, child in result.named_children():
        if isinstance(child, GraphModule):
            setattr(result, name, _copied(child))
    return result


def rewrite_formulas(module: GraphModule) -> None:
    """In place, and also in the graphs of its checkpoints and branches."""
    for part in module.modules():
        if isinstance(part, GraphModule) and _Walk(part.graph).run():
            part.recompile()


class _Walk:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.values: dict[Node, Value] = {}
        self.bases: dict[Node, Node] = {}
        self.aliases: dict[Node, list[Node]] = defaultdict(list)
        self.modes: dict[Node, int] = {}
        self.epochs: dict[Node, int] = {}
        self.mode = self.epoch = 0
        self.private: set[Node] = set()
        """The in-place calls whose write is seen through their result alone."""
        self.rewritten: set[Node] = set()

    def run(self) -> bool:
        """Whether it changed the graph."""
        forget_reshaped(self.graph)
        before = {node: (node.args, node.kwargs) for node in self.graph.nodes}
        idle = {node for node in before if not node.users}
        for node in before:
            self._visit(node)
        if not self.rewritten:
            for node in before if self.private else ():
                node.args, node.kwargs = before[node]
            return False
        for node in reversed(self.graph.nodes):
            call = call_of(node)
            is_pure = node in self.private or (call and not call.writes and node not in idle)
            if is_pure and not node.users and not node.meta.get("unbacked_bindings"):
                self.graph.erase_node(node)
                self.rewritten.discard(node)
        for line in dict.fromkeys(map(_source_line, sorted(self.rewritten))):
            _log.info("Rewrote the formula at %s", line)
        return True

    def _visit(self, node: Node) -> None:
        call, inputs = call_of(node), node.all_input_nodes
        is_watched = any(_name(user) in _GRADIENT_READERS for user in node.users)
        self.modes[node], self.epochs[node] = self.mode, -1 if is_watched else self.epoch
        if call and call.writes and self._is_private(node, call):
            self.private.add(node)
            for user in [user for user in node.args[0].users if user > node]:  # type: ignore[union-attr]
                user.replace_input_with(node.args[0], node)  # type: ignore[arg-type]
        shared = [] if node in self.private else [x for x in inputs if may_alias(node, x)]
        self.bases[node] = base = self.bases[shared[0]] if shared else node
        self.aliases[base].append(node)

        is_plain = call and (node in self.private or not call.writes) and not is_watched
        # Whether a view stops the gradient under `no_grad` depends on its op.
        is_plain = is_plain and self.modes[base] == self.mode
        value = (call and is_plain and self._by_rule(node, call)) or self._unknown(node)
        if any(_name(user) == "exp" for user in node.users):
            value.traits |= Is.LOGARITHM
        self.values[node] = value

        if value.rewrite and value.site:
            with value.site.writing():
                _become(node, value.rewrite())
            self.rewritten.add(node)
        elif node.op.startswith("call") and (call is None or call.writes):
            self.epoch += 1
            if _name(node) == "_set_grad_enabled":
                self.mode ^= 1
            elif call is None and tensor_of(node) is None and "autocast" not in _name(node):
                self.mode += 2
            written = inputs if call is None or "out" in call.kwargs else tree_leaves(call.args[:1])
            for x in () if node in self.private else written:
                for alias in self.aliases[self.bases[x]] if isinstance(x, Node) else ():
                    self.values[alias] = self._unknown(alias)

    def _is_private(self, node: Node, call: Call) -> bool:
        target = call.args[0] if call.name in RULES and "out" not in call.kwargs else None
        if not isinstance(target, Node):
            return False
        base = self.bases[target]
        return (
            call_of(base) is not None
            and base.target is not getattr
            and self.modes[base] == self.mode
            and all(self.epochs[x] >= 0 for x in self.aliases[base])
            and not any(u > node for x in self.aliases[base] if x is not target for u in x.users)
        )

    def _unknown(self, node: Node) -> Value:
        fake = tensor_of(node)
        return Value(node, Is.MASK if fake is not None and fake.dtype == torch.bool else Is(0))

    def _by_rule(self, node: Node, call: Call) -> Value | None:
        fakes = tree_leaves([example(x) for x in (node, *node.all_input_nodes)])
        dtypes = {x.dtype for x in fakes if isinstance(x, torch.Tensor)} - _FLOATS
        result = tensor_of(node)
        if result is None or result.dtype == torch.bool or any(x is None for x in fakes):
            return None
        if any(dtype.is_complex or dtype.is_floating_point for dtype in dtypes):
            return None
        if call.name in _NUMBERS | _NUMBER_PLACES and not call.kwargs.get("requires_grad"):
            place = _NUMBER_PLACES.get(call.name, 0)
            number = _NUMBERS.get(call.name, next(iter(call.args[place:]), None))
            return Value(node, Is(0), number=number if number in (0, 1, -inf) else None)
        if call.name not in RULES:
            return None

        inputs = [self.values[x] for x in node.all_input_nodes]
        exponentials = [x for x in inputs if Is.EXPONENTIAL in x.traits]
        site = Site(node, call, exponentials, self.mode, self.epochs)
        # A constant tensor counts as its number, unless the result owes its shape to it.
        varying = [x.fake for x in inputs if x.number is None and x.fake is not None]
        takes_numbers = call.name in ("add", "sub", "mul", "div", "where") and any(
            same_shape(x.shape, result.shape) for x in varying
        )

        def operand(x: Node) -> Any:
            value = self.values[x]
            return value.number if takes_numbers and value.number is not None else value

        args, kwargs = map_arg((call.args, call.kwargs), operand)
        try:
            bound = inspect.signature(RULES[call.name]).bind(site, *args, **kwargs)
        except TypeError:  # an argument that the rule does not cover
            return None
        value = RULES[call.name](*bound.args, **bound.kwargs)
        if value and node.meta.get("unbacked_bindings"):
            value.traits &= ~RANGE  # Its parts would each have a length of their own.
        return value


def _name(node: Node) -> str:
    call = call_of(node)
    return call.name if call else getattr(node.target, "__name__", "")


def _become(node: Node, result: Term) -> None:
    """Make `node` a copy of `result`. It keeps its name, users, dtype and layout."""
    old = example(node)
    order, copying = (
        [*old.dim_order()],
        {"dtype": old.dtype, "memory_format": torch.contiguous_format},
    )
    node.op = "call_function"
    if order == sorted(order):
        node.target, node.args, node.kwargs = aten._to_copy.default, (result.node,), copying
    else:
        result = result.apply("permute", order).apply("_to_copy", **copying)
        node.target, node.kwargs = aten.permute.default, {}
        node.args = (result.node, [order.index(dim) for dim in range(len(order))])


def _source_line(node: Node) -> str:
    frames = re.findall(r'File "(.*)", line (\d+), in .*(?:\n {4}(.*))?', node.stack_trace or "")
    theirs = [x for x in frames if not x[0].startswith(os.path.dirname(torch.__file__) + os.sep)]
    return "{}:{}: {}".format(*theirs[-1]) if theirs else f"the node {node.name}"
