"""The rules for elementwise nodes, and for the start of a call of one of our own ops."""

import functools

import torch
from torch import Tensor

from ..compat import nodes, operands
from ..compat.dtensors import is_partial
from ..compat.nodes import Gradients, Growth
from ..prims import isfinite, isnan
from .calls import Operand
from .linear import at_ties
from .marks import Marks, Mask, both, either, fits, onto, over_rows, settled, without
from .repairs import Found, Visit, ending_doubt, may_hold_nan, summed, with_nan
from .screening import EXEMPT, MODERATE, may_hide_a_pole

_DIVISOR = "primrefs.divisor"
"""In the metadata of an `exp` that is a term of one."""


def behind(marks: Marks, growth: Growth, upstream: Tensor) -> Marks:
    """The marks of an op's operand, from those of its result."""
    used, unclipped, unsaturated, _ = marks
    if growth is Growth.LINEAR:
        return Marks(used, unclipped, unsaturated)
    # An infinite operand may give this op a 0, and then a `relu` has not dropped it.
    unsaturated = either(unsaturated, without(used, unclipped))
    if growth is Growth.EXPONENTIAL:
        return Marks(used, used, both(unsaturated, upstream == 0))
    return Marks(used, used, used if growth is Growth.OTHER else unsaturated)


def of_elements(visit: Visit) -> Found:
    if len(visit.upstream) > 1:
        return {}
    elements = _Elements(visit)
    return {place: elements.repair(place, gradient) for place, gradient in visit.given()}


class _Elements:
    def __init__(self, visit: Visit) -> None:
        (upstream,), (marks,) = visit.upstream, visit.marks
        assert upstream is not None
        self.visit, self.node, self.upstream, self.marks = visit, visit.node, upstream, marks
        self.growth = nodes.growth(self.node)
        # In float16 a moderate `exp` overflows, and its reciprocal is not small.
        is_logistic = _DIVISOR in self.node.metadata and upstream.dtype != torch.float16
        outrun = self.growth in (Growth.LINEAR, Growth.POWER) or is_logistic
        self.counts = marks.unsaturated if outrun else marks.unclipped
        """Where an infinite slope counts. A root's is at a value of 0, which a `relu` may pass."""
        if self.growth is Growth.ROOT:
            self.counts = marks.used
        self.may_hide = may_hide_a_pole(self.node) and both(self.counts, self.is_zero) is not False
        self.is_wave = nodes.is_a(self.node, "sin", "cos") and visit.may_run_again

    @functools.cached_property
    def is_zero(self) -> Mask:
        return settled(self.upstream == 0)

    @functools.cached_property
    def unsummed(self) -> Gradients:
        return self.visit.again(self.upstream)

    @functools.cached_property
    def slopes(self) -> Gradients:
        return self.visit.probe([True])

    def repair(self, place: int, gradient: Tensor) -> Marks:
        visit, node = self.visit, self.node
        factor = (
            operands.constant_factor(node, place, visit.gradients) if visit.may_run_again else 1
        )
        dropped = settled(factor == 0)
        growth = Growth.LINEAR if place == 0 and nodes.is_a(node, "div") else self.growth
        found = behind(self.marks, growth, self.upstream)
        if (tail := self._logistic_tail(place)) is not False:
            found = found._replace(unsaturated=without(found.unsaturated, tail))
        found = found.map(lambda mask: onto(without(mask, dropped), gradient.shape))
        has_doubts = self.marks.doubtful is not False
        found = found._replace(doubtful=self._overflows(place, gradient))
        if not (visit.may_hold_nan or self.may_hide or has_doubts or self.is_wave):
            return found

        # The upstream of a reduced loss is one number for all its terms.
        shapes = [x.shape for x in (self.upstream, dropped) if isinstance(x, Tensor)]
        is_whole = all(fits(shape, gradient.shape) for shape in shapes)
        if not (is_whole or visit.may_run_again):
            visit.is_stuck = visit.cures and self.counts is not True
            return found
        terms = gradient if is_whole else self.unsummed[place]
        if terms is None or is_partial(terms):
            return found
        keeps_zeros = self.counts is True or EXEMPT in node.metadata
        # An element that no one uses has an upstream of 0 for certain.
        is_zero = self.counts is self.marks.used or self.is_zero
        idle = either(not keeps_zeros and without(is_zero, self.counts), dropped)
        repaired, doubtful = self._with_slopes(place, visit.clear(terms, idle))
        if repaired is not terms:
            visit.gradients[place] = summed(repaired, gradient)
        doubtful = either(either(doubtful, found.doubtful), self._new_doubts(repaired))
        return found._replace(doubtful=settled(onto(doubtful, gradient.shape)))

    def _logistic_tail(self, place: int) -> Mask:
        """Where it is a sigmoid's tail by another name, as `x / (1 + exp(-x))` is."""
        visit, node = self.visit, self.node
        divides = nodes.is_a(node, "div" if place else "reciprocal") and not nodes.is_python(node)
        if visit.is_traced or not (divides and visit.may_run_again):
            return False
        if not (exponentials := operands.exponentials_in(node.next_functions[place][0])):
            return False
        for each in exponentials:
            each.metadata[_DIVISOR] = True
        # Beside a huge dividend the quotient is not small, though the divisor has overflowed.
        dividend, divisor = operands.fraction(node)
        return settled(divisor.isinf() & ((self.upstream * dividend).abs() < MODERATE))

    def _overflows(self, place: int, gradient: Tensor) -> Mask:
        """Where a weight of 0 times a huge number has a gradient too large for its dtype.

        `Categorical.entropy` multiplies so, and the softmax before it has a slope of 0 there.
        """
        visit = self.visit
        if visit.is_traced or not (visit.may_run_again and visit.cures):
            return False
        factors = operands.trained_factors(self.node)
        if not factors or not may_hold_nan(gradient * 0):
            return False
        is_finite = isfinite(self.upstream) & isfinite(factors[1 - place])
        return settled(onto(is_finite & (factors[place] == 0) & gradient.isinf(), gradient.shape))

    def _with_slopes(self, place: int, terms: Tensor) -> tuple[Tensor, Mask]:
        """With the NaN that our own node has hidden, and without the doubts that end here."""
        doubtful = self.marks.doubtful
        if (doubtful is False and not self.may_hide) or not self.visit.may_run_again:
            return terms, False
        slope = self.slopes[place]
        assert slope is not None
        slope = slope if fits(slope.shape, terms.shape) else slope.sum_to_size(terms.shape)
        if self.may_hide:
            terms = with_nan(terms, both(both(self.counts, self.is_zero), ~isfinite(slope)))
        if doubtful is False:
            return terms, False
        # Once a sigmoid has rounded to 1, its slope is lost as if it had underflowed.
        least = torch.finfo(slope.dtype).eps / 2 if nodes.is_a(self.node, "sigmoid") else 0
        is_flat = slope.abs() <= least
        terms = ending_doubt(
            terms, both(doubtful, is_flat & terms.isnan()), torch.zeros_like(terms)
        )
        # A compiled graph pays for each mark at every step, so there a doubt gets one chance.
        return terms, not self.visit.is_traced and without(doubtful, is_flat)

    def _new_doubts(self, terms: Tensor) -> Mask:
        if self.is_wave:
            # The angle that `acos(-1)` gives is rounded, so here a slope of 0 is only nearly so.
            rounding = operands.operand(self.node).abs() * torch.finfo(terms.dtype).eps
            return terms.abs() < self.upstream.abs() * rounding
        if self.growth is Growth.OTHER and self.marks.unsaturated is not True:
            # Unless an `exp` follows, a logarithm grows without bound as its operand underflows.
            return both(without(self.is_zero, self.marks.unsaturated), isnan(terms))
        # The call of our own root has a record, which finds these.
        is_root = self.growth is Growth.ROOT and not nodes.is_python(self.node)
        if is_root or (self.growth is Growth.POWER and not nodes.is_smooth(self.node)):
            return both(self.is_zero, isnan(terms))
        return False


def of_operand(visit: Visit, operand: Operand, upstream: Tensor, marks: Marks) -> Found:
    """For the node that `calls` puts before an operand. The rest is of the call's result."""
    (gradient,), dims, edges = visit.gradients, operand.call.dims, operand.call.edges()
    assert gradient is not None
    shape, doubtful = gradient.shape, visit.marks[0].doubtful

    def inward(mask: Mask) -> Mask:
        mask = mask if dims is None else over_rows(mask, upstream, len(shape), dims)
        return onto(without(mask, edges.unused.get(operand.name, False)), shape)

    if operand.call.growth is None:
        if edges.unused:
            return {0: marks._replace(doubtful=False).map(inward)._replace(doubtful=doubtful)}
        ties = both(marks.used, edges.ties.get(operand.name, False))
        return {0: at_ties(visit.marks[0], ties, shape)}

    found = behind(marks, operand.call.growth, upstream).map(inward)
    if (steep := both(operand.steep(), marks.used)) is not False:
        # Rule 3 gives 0 only to an upstream that is known, finite and not 0.
        is_open = either(upstream == 0, marks.doubtful)
        unknown = onto(both(steep, either(is_open, ~isfinite(upstream))), shape)
        visit.gradients[0] = with_nan(gradient, unknown)
        doubtful = either(doubtful, settled(onto(both(steep, is_open), shape)))
    return {0: found._replace(doubtful=doubtful)}
