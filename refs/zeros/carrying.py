"""A hook on every node of one backward pass, which hands the marks on and applies the rules."""

import collections
import functools
import threading
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat import nodes, operands, saved
from ..compat.nodes import Gradients, Kind, Node
from ..compat.tensors import is_cheap_to_read, is_ordinary
from ..prims import constant
from . import dropping, linear, pointwise, rows
from .calls import END, START, Operand, Record
from .marks import Marks, Mask, at, either, filled, in_use, settled
from .repairs import Found, Visit
from .screening import ARITHMETIC, Verdict

_RULES: dict[Kind, Callable[[Visit], Found]] = {
    Kind.SUM: linear.of_sum,
    Kind.MOVE: linear.of_move,
    Kind.SELECTION: linear.of_selection,
    Kind.IN_PLACE_ON_VIEW: linear.of_view,
    Kind.OTHER: dropping.of_other,
    Kind.ELEMENTWISE: pointwise.of_elements,
    Kind.ROWWISE: rows.of_rows,
    Kind.MATRIXWISE: rows.of_matrices,
    Kind.PRODUCT: rows.of_product,
}

Known = list[tuple[Tensor, Marks]]


class Carrier:
    def __init__(
        self, found: Mapping[Node, Kind], cured: Container[Node], verdict: Verdict, is_traced: bool
    ) -> None:
        self._found, self._cured, self._verdict, self._is_traced = found, cured, verdict, is_traced
        self._hides_nothing = all(map(saved.may_read_twice, found))
        self._lock = threading.Lock()
        self._marks: dict[tuple[Node, int], Marks] = {}
        self._ends: dict[Record, tuple[Tensor, Marks]] = {}
        self._waiting = collections.Counter(
            operand.call for node in found if (operand := _operand_at(node))
        )
        self.known: dict[Node, Known] = {}
        """For a running node that we cannot look into, the gradients whose marks are known."""
        self.is_stuck = False

    def start(self, edge: tuple[Node, int], seed: Tensor | None, known: Known | None) -> None:
        """`known` is given for a pass that runs inside a node of another."""
        if seed is None or not is_ordinary(seed) or seed.requires_grad:
            marks = in_use(True)
        elif self._is_traced:
            marks = _by_signs(seed)  # It may be any gradient of the eager code around the graph.
        else:
            marks = in_use(settled(seed != 0)) if known is None else _looked_up(seed, known)
        self._mark(edge, marks)

    def signed(self, input: Tensor, gradient: Tensor | None) -> Tensor | None:
        """The gradient that a traced graph gives for `input`, for the eager code before it."""
        for (node, place), marks in self._marks.items():
            if getattr(node, "variable", None) is input or (node, place) == (
                input.grad_fn,
                input.output_nr,
            ):
                return _signed(gradient, marks.used)
        return _signed(gradient, True)

    def of_leaves(self) -> Known:
        leaves = ((node, m) for (node, _), m in self._marks.items() if hasattr(node, "variable"))
        return [(leaf.variable.grad, marks) for leaf, marks in leaves]

    def _mark(self, edge: tuple[Node, int], marks: Marks) -> None:
        with self._lock:
            earlier = self._marks.get(edge)
            self._marks[edge] = marks if earlier is None else earlier.joined(marks)

    def before(self, upstream: Gradients) -> Gradients | None:
        node = nodes.running_node()
        if self._found[node] in _RULES:
            saved.keep(node)
            return None
        given = [(g, self._marks.get((node, place), Marks())) for place, g in enumerate(upstream)]
        if type(node) in nodes.with_strong_zeros:
            return tuple(_signed(g, marks.used) for g, marks in given)
        self.known[node] = [(g, marks) for g, marks in given if g is not None]
        return None

    def after(self, gradients: Gradients, upstream: Gradients) -> Gradients:
        node = nodes.running_node()
        edges = node.next_functions
        # A Python node may answer for an operand that wants no gradient.
        gradients = [x if child else None for x, (child, _) in zip(gradients, edges, strict=True)]
        tensors = [x for x in (*upstream, *gradients) if x is not None]
        is_hidden = self._found[node] is Kind.IN_PLACE_ON_VIEW and saved.is_hidden(node)
        visit = Visit(
            node,
            upstream,
            [self._marks.pop((node, place), Marks()) for place in range(len(upstream))],
            gradients,
            cures=node in self._cured,
            is_traced=self._is_traced,
            may_run_again=self._hides_nothing or (not is_hidden and saved.may_read_twice(node)),
            is_thorough=self._verdict is Verdict.SINGULAR or all(map(is_cheap_to_read, tensors)),
        )
        known = self.known.pop(node, [])
        is_plain = all(map(is_ordinary, tensors)) and any(g is not None for g in upstream)
        found = self._by_rule(visit, known) if is_plain and visit.given() else {}
        saved.release()
        self.is_stuck |= visit.is_stuck
        for place, x in visit.given():
            marks = found.get(place, in_use(True))
            self._mark(edges[place], marks.map(functools.partial(_beside, x)))
        return tuple(visit.gradients)

    def _by_rule(self, visit: Visit, known: Known) -> Found:
        node = visit.node
        kind = Kind.SUM if operands.scales_by_a_number(node) else self._found[node]
        calls = node.metadata.get(END, ())
        if calls or kind in ARITHMETIC or kind is Kind.OTHER or linear.multiplies(node):
            visit.marks = list(map(self._with_nonzero, visit.upstream, visit.marks))
        for call in calls:
            if (upstream := visit.upstream[call.output]) is not None:
                self._ends[call] = upstream, visit.marks[call.output]
        if operand := _operand_at(node):
            self._waiting[operand.call] -= 1
            end = (self._ends.get if self._waiting[operand.call] else self._ends.pop)(
                operand.call, None
            )
            if end:  # A second derivative goes through the call's own nodes, and not its result.
                return pointwise.of_operand(visit, operand, *end)
        if kind is Kind.MATRIXWISE and nodes.is_a(node, "linalgeigh", "linalgsvd"):
            dropping.without_dropped_vectors(visit)
        if kind in _RULES:
            found = _RULES[kind](visit)
            # Their own rules know only whole rows and matrices, and a scan may drop half of one.
            is_coarse = kind in (Kind.ROWWISE, Kind.MATRIXWISE) and not self._is_traced
            return (is_coarse and dropping.without_dropped_rows(visit)) or found
        if nodes.with_strong_zeros.get(type(node)):
            is_leaf = [hasattr(child, "variable") for child, _ in node.next_functions]
            return {p: _by_signs(x).map(settled) for p, x in visit.given() if not is_leaf[p]}
        return {place: _looked_up(x, known) for place, x in visit.given()}

    def _with_nonzero(self, upstream: Tensor | None, marks: Marks) -> Marks:
        """A tail that has not reached 0 is not saturated, and a hook may have added a gradient."""
        if upstream is None or marks.unsaturated is True:
            return marks
        if self._is_traced:
            is_apart = marks.unsaturated is not marks.unclipped
            return marks._replace(unsaturated=either(marks.unsaturated, is_apart and upstream != 0))
        return marks.joined(in_use(settled(upstream != 0))).map(settled)


def _operand_at(node: Node) -> Operand | None:
    return node.metadata.get(START) if nodes.is_a(node, "alias") else None


def _looked_up(gradient: Tensor, known: Sequence[tuple[Any, Marks]]) -> Marks:
    """A gradient that an unknown node has only handed on keeps its marks."""
    return next((marks for x, marks in known if x is gradient), in_use(True))


def _beside(x: Tensor, mask: Mask) -> Mask:
    return mask if isinstance(mask, bool) or mask.device == x.device else mask.to(x.device)


def _by_signs(gradient: Tensor) -> Marks:
    return in_use((gradient != 0) | (gradient.real.reciprocal() < 0))


def _signed(gradient: Tensor | None, used: Mask) -> Tensor | None:
    """No marks cross the edge of a compiled graph: a mask's zero is +0, and arithmetic's is -0."""
    if gradient is None or not is_ordinary(gradient) or at(gradient, 0) is False:
        return gradient
    # A compiler would merge the constants 0 and -0.
    sign = filled(constant(1, gradient.real), used, -1)
    return torch.where(gradient == 0, gradient.abs() * sign, gradient)
