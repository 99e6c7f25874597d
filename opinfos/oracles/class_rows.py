"""The exact oracle of a loss over rows of classes, `-sum(shares * log(softmax(x)))`, in mpmath.

Labels, probabilities, weights and smoothing only decide the shares.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mpmath
import numpy as np
import torch
from torch import Tensor

from ..edges import Edge
from .cases import Arguments, Case, with_rule
from .directions import fractions, is_moderate, powers_of_two, second_occurrences, signs
from .expected import VALUE, Expected, Quantity, widest
from .losses import Loss, Named, Reduction, working_dtype
from .multiprecision import Rounded, round_number, working_precision

Matrix = Any
"""A NumPy array of mpmath's numbers, with a row for each loss and a column for each class."""


class Rows(NamedTuple):
    """A call as matrices, in the dtype that arithmetic runs in."""

    x: Tensor
    target: Tensor
    """A label has become a 1 in its column."""
    weight: Tensor
    used: Tensor
    """The classes whose terms are in the sum: none in a row that is ignored."""
    smoothing: float
    reduction: Reduction

    def for_edges(self) -> list[Tensor]:
        """The logits, the shares, the classes used and the divisor. An edge answers by row."""
        even = self.smoothing / max(self.x.shape[1], 1)
        shares = self.weight * (self.target * (1 - self.smoothing) + even)
        return [self.x, shares.where(self.used, 0), self.used, self.reduction.divisor]


def _as_rows(x: Tensor) -> Tensor:
    x = x.movedim(min(x.ndim - 1, 1), -1)
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])


@dataclass(frozen=True, eq=False)
class ClassRows(Loss):
    @property
    def operand_names(self) -> list[str]:
        return ["x", "target"]

    def describe(self) -> str:
        return (
            "-sum(weight*(target*(1 - smoothing) + smoothing/classes)*log(exp(x)/sum(exp(x)))) "
            "over the classes of each row, where a label is a target of 1 for its class"
        )

    def bind(self, call: Arguments, dtype: torch.dtype, edges: Sequence[Edge]) -> "ClassRowsCase":
        return ClassRowsCase(self, call, dtype, edges)

    def rows(self, named: Named) -> Rows:
        dtype, input, target = working_dtype(named), named["input"], named["target"].detach()
        x = _as_rows(input.detach().to(dtype))
        smoothing = named["label_smoothing"] if named["label_smoothing"] > 0 else 0.0
        weight = x.new_ones(x.shape[1]) if named["weight"] is None else named["weight"].detach()
        weight, used = weight.to(dtype).expand(x.shape), torch.ones_like(x, dtype=torch.bool)
        count: Tensor | int = len(x)
        if target.is_floating_point():
            target = _as_rows(target)
        else:
            labels = target.reshape(-1, 1).long()
            counted = labels != named["ignore_index"]
            target = (labels == torch.arange(x.shape[1], device=x.device)) & counted
            used, count = used & counted if smoothing else target, weight[target].double().sum()
        terms = input.shape[:1] + input.shape[2:] if input.ndim > 1 else torch.Size()
        return Rows(x, target.to(dtype), weight, used, smoothing, Reduction.of(named, terms, count))


class ClassRowsCase(Case):
    """Every direction is dense, and an answer has the ULP of its terms, one for each class."""

    def __init__(
        self, oracle: ClassRows, call: Arguments, dtype: torch.dtype, edges: Sequence[Edge]
    ) -> None:
        super().__init__(call, dtype, edges)
        self.named = oracle.named(call)
        on_cpu = {k: x.cpu() if isinstance(x, Tensor) else x for k, x in self.named.items()}
        self.rows = rows = oracle.rows(on_cpu)
        self.reduction, self.operands = rows.reduction, [widest(call.args[0])]
        given, shape = torch.cat([rows.x, rows.target, rows.weight], 1), rows.reduction.terms
        sizes = powers_of_two(shape, self.gradient_dtypes) * fractions(shape, self.gradient_dtypes)
        sizes = sizes.where(is_moderate(given, least=0).all(1).view(shape), 1) * signs(shape)
        sizes = sizes.masked_fill(second_occurrences(given).view(shape), 0)
        self.cotangent = self.reduction.cotangent(sizes, self.gradient_dtypes)

    def tangent(self, position: int) -> Tensor:
        shape = self.call.args[position].shape
        return signs(shape, 4) * fractions(shape, self.gradient_dtypes, 4)

    def _as_operand(self, rows: Tensor) -> Tensor:
        x = self.operands[0]
        return rows.reshape(*self.reduction.terms, rows.shape[1]).movedim(-1, min(x.ndim - 1, 1))

    def _solve(self) -> dict[Quantity, Expected]:
        rows, x = self.rows, self.rows.x
        directions = {
            i: self.tangent(i).expand(x.shape) if i == 2 else _as_rows(self.tangent(i))
            for i in self.differentiable
        }
        with mpmath.workprec(working_precision((), x.dtype, cancels=True)):
            exact, sizes = _answers(rows, directions)
            terms = {q: self._near(q, exact[q], sizes[q]) for q in exact}

        upstream, answers = self.reduction.upstream(self.cotangent).reshape(-1, 1), {}
        for quantity, answer in self._with_edges(terms).items():
            if quantity.kind in ("value", "tangent"):
                answer = answer.map(lambda y: y.reshape(self.reduction.terms))
                answers[quantity] = self.reduction(answer, quantity == VALUE)
            elif quantity.by[-1] == 2:
                answers[quantity] = answer.times(upstream).summed_to(x.shape[1:])
            else:
                answers[quantity] = answer.times(upstream).map(self._as_operand)
        return answers

    def _near(self, quantity: Quantity, exact: Matrix, sizes: Matrix) -> Expected:
        numbers = [round_number(mpmath.mpf(number), self.rows.x.dtype) for number in exact.flat]
        rounded = Rounded.stack(numbers, exact.shape, is_complex=False)
        floor = torch.tensor(sizes.astype(float)).nan_to_num(0, 0)
        near = Expected.near(rounded, self.coarsest_dtype(quantity), floor)
        if quantity.kind in ("value", "gradient"):
            return near
        # Rule 5 holds for finite operands alone, and for partial derivatives that fit the dtype.
        spread = (self.rows.x.double() * 2).to(near.dtype)
        return near.rough(~spread.isfinite().all(1, keepdim=True))

    def _with_edges(self, answers: dict[Quantity, Expected]) -> dict[Quantity, Expected]:
        operands = self.rows.for_edges()
        unclaimed = torch.ones(len(self.rows.x), 1, dtype=torch.bool)
        for edge in self.edges:
            where = edge.applies(*operands).reshape(-1, 1) & unclaimed
            unclaimed = unclaimed & ~where
            for quantity, answer in answers.items() if where.any() else ():
                if quantity.kind == "second":
                    rule = edge.second_rule(*quantity.by)
                else:
                    rule = edge.gradient_rule(*quantity.by) if quantity.by else edge.value
                mask = where.expand(answer.value.shape)
                answer = with_rule(answer, mask, rule, operands, is_value=quantity == VALUE)
                answers[quantity] = answer.by_convention(mask) if edge.convention else answer
        return answers

    def touched(self, points: Tensor | bool, quantity: Quantity) -> Tensor:
        marked = _as_rows(torch.as_tensor(points).expand(self.operands[0].shape))
        rows = marked.any(1, keepdim=True) | (points is True)
        if quantity.kind in ("value", "tangent"):
            return self.reduction.touched(rows.reshape(self.reduction.terms)) | (points is True)
        if quantity.by[-1] == 2:
            return rows.any().expand(marked.shape[1])
        return self._as_operand(rows.expand(marked.shape))

    def lies_on(self, edge: Edge) -> bool:
        return bool(edge.applies(*self.rows.for_edges()).any())

    def by_point(self, result: Tensor) -> Tensor:
        by_row = self.reduction.by_term(result).reshape(-1, 1)
        return self._as_operand(by_row.expand(self.rows.x.shape))

    def excerpts(self, quantity: Quantity, index: tuple[int, ...]) -> list[Arguments]:
        x, target, *others = self.call.args
        if self.reduction.sums or x.ndim < 2 or len(x) < 2 or quantity.by[-1:] == (2,):
            return []
        # The second of two copies meets a zero upstream.
        return [
            Arguments((x.detach()[rows], target.detach()[rows], *others), self.call.kwargs)
            for rows in ([index[0]], [index[0]] * 2)
        ]

    def abscissa(self) -> Tensor:
        largest = torch.nn.functional.pad(self.rows.x.double(), (0, 1), value=-math.inf).amax(1)
        return largest.mean() if self.reduction.sums else largest.view(self.reduction.terms)


def _exactly(x: Tensor) -> Matrix:
    return np.frompyfunc(mpmath.mpf, 1, 1)(x.double().numpy().astype(object))


def _total(x: Matrix) -> Matrix:
    return x.sum(1, keepdims=True)


def _answers(
    rows: Rows, directions: dict[int, Tensor]
) -> tuple[dict[Quantity, Matrix], dict[Quantity, Matrix]]:
    """Each quantity for an upstream of 1, and the same with all of its terms taken as positive."""
    p, cost = _softmax(rows.x)
    used, smoothing = rows.used.numpy(), mpmath.mpf(rows.smoothing)
    kept, even = 1 - smoothing, smoothing / max(rows.x.shape[1], 1)
    target, spread = (_exactly(x) * kept + even for x in (rows.target, rows.target.abs()))
    weight = np.where(used, _exactly(rows.weight), 0)
    # An impossible class of no weight is left out. So is any whose cost the dtype cannot hold.
    cost = np.where(cost > torch.finfo(rows.x.dtype).max, mpmath.inf, cost)
    live = used & ~((target * weight == 0) & (cost == mpmath.inf))
    cost, target, weight = (np.where(live, x, 0) for x in (cost, target, weight))
    moves = {i: _exactly(x) for i, x in directions.items()}
    exact = _derivatives(p, p - 1, cost, target, weight, kept, moves)

    # A weight near exp(-t) carries the rounding of t, which is worth t ULP.
    tail = np.frompyfunc(lambda w: w and w * (1 - mpmath.log(w)), 1, 1)(p)
    tail = tail + torch.finfo(rows.x.dtype).smallest_normal
    rest = _total(tail) - tail
    sizes = (cost + np.where(live, rest, 0), spread, abs(weight), kept)
    return exact, _derivatives(tail, rest, *sizes, {i: abs(x) for i, x in moves.items()}, abs)


def _softmax(x: Tensor) -> tuple[Matrix, Matrix]:
    """The weights and their negative logarithms. A row that holds +inf has those of its limit."""
    x = x.double()
    x = torch.where((x == math.inf).any(1, keepdim=True), (x == math.inf).double().log(), x)
    top = torch.nn.functional.pad(x, (0, 1), value=-math.inf).amax(1, keepdim=True)
    gaps = _exactly(top.nan_to_num(0, 0, 0)) - _exactly(x)
    # No dtype can tell a smaller weight from 0, and mpmath is slow to find it.
    terms = np.frompyfunc(lambda gap: 0 if gap > 2000 else mpmath.exp(-gap), 1, 1)(gaps)
    totals = np.where(_total(terms) == 0, 1, _total(terms))
    return terms / totals, gaps + np.frompyfunc(mpmath.log, 1, 1)(totals)


def _derivatives(
    p: Matrix,
    own: Matrix,
    cost: Matrix,
    target: Matrix,
    weight: Matrix,
    kept: Any,
    moves: dict[int, Matrix],
    sign: Callable[[Matrix], Matrix] = lambda x: x,
) -> dict[Quantity, Matrix]:
    """Of `sum(weight * target * cost)`, by the logits (0), the given target (1) and the weight (2).

    The slope of a class's cost is `own` in its own logit, and that class's `p` in another's.
    Smoothing has `kept` this part of the given target.
    """

    def pulled(shares: Matrix) -> Matrix:
        return shares * own + p * (_total(shares) - shares)

    def pushed(move: Matrix) -> Matrix:
        return move * own + (_total(p * move) - p * move)

    shares, partners = target * weight, {1: weight * kept, 2: target}
    slopes = {0: pulled(shares), 1: partners[1] * cost, 2: partners[2] * cost}
    answers = {VALUE: _total(shares * cost)}
    for i, move in moves.items():
        answers[Quantity("gradient", (i,))] = slopes[i]
        answers[Quantity("tangent", (i,))] = _total(slopes[i] * move)
    for i, j in itertools.product(moves, repeat=2):
        if i == j == 0:
            second = sign(-_total(shares) * p * pushed(moves[0]))
        elif i == 0 or j == 0:
            second = pulled(partners[i] * moves[i]) if i else partners[j] * pushed(moves[0])
        else:
            second = moves[i] * kept * cost if i != j else moves[i] * 0
        answers[Quantity("second", (i, j))] = second
    return answers
