"""The exact oracle of an op over a dimension, whose result is a function of `sum(exp(x))`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import sympy
import torch
from torch import Tensor

from ..edges import ANY, Edge, Rule
from ..samples.draws import LENGTHS
from .cases import Arguments, Case, Scale, Situation, plain_scale, with_rule
from .directions import fractions, is_moderate, powers_of_two, second_occurrences, signs
from .expected import VALUE, Expected, Quantity, ulp, widest
from .multiprecision import Rounded
from .row_sums import GRADIENT, SECOND, TANGENT, solve_row


@dataclass(frozen=True, eq=False)
class Rowwise:
    """An op called as `op(x, dim, ...)`."""

    formula: Callable[[Any, Any], Any]
    """From the sympy symbols of one element and of the sum of the terms, to one result."""
    outputs: Literal["one", "each", "prefix"]
    """A row gives one result, one for each element, or one for each prefix."""
    term: Callable[[Any], Any] = sympy.exp
    scale: Callable[[Situation], Scale] = plain_scale

    @property
    def operand_names(self) -> list[str]:
        return ["x"]

    def describe(self) -> str:
        x, total = sympy.symbols("x total")
        scope = "the row so far" if self.outputs == "prefix" else "the row"
        return f"{self.formula(x, total)}, where total is the sum of {self.term(x)} over {scope}"

    def bind(self, call: Arguments, dtype: torch.dtype, edges: Sequence[Edge]) -> "RowwiseCase":
        return RowwiseCase(self, call, dtype, edges)

    def dims(self, args: Sequence[Any]) -> list[int]:
        ndim, dim = args[0].ndim, args[1]
        dims = [dim] if isinstance(dim, int) else list(dim) or list(range(ndim))
        return [d % ndim for d in dims] if ndim else []

    def rows(self, x: Tensor, dims: Sequence[int]) -> Tensor:
        """`x` as a matrix with one row for each sum."""
        others = [d for d in range(x.ndim) if d not in dims]
        shape = [math.prod(x.shape[d] for d in group) for group in (others, dims)]
        return x.permute([*others, *dims]).reshape(shape)


class RowwiseCase(Case):
    """In most rows the cotangent and the tangent pick one element each. The number compared is
    then one entry of the Jacobian or Hessian, so a lost tail shows.

    In every second short, moderate row they are dense, and a derivative has its terms' ULP.
    """

    def __init__(
        self, oracle: Rowwise, call: Arguments, dtype: torch.dtype, edges: Sequence[Edge]
    ) -> None:
        super().__init__(call, dtype, edges)
        self.oracle, self.dims = oracle, oracle.dims(call.args)
        x = widest(call.args[0].to(dtype))
        self.operands = [x]
        self.rows = oracle.rows(x, self.dims)
        count, length = self.rows.shape
        keeps = len(call.args) > 2 and call.args[2] is True
        self.shape = x.shape
        if oracle.outputs == "one":
            sizes = [1 if d in self.dims else n for d, n in enumerate(x.shape)]
            self.shape = torch.Size(n for d, n in enumerate(sizes) if keeps or d not in self.dims)

        # The largest element is the delicate one, so half of the picks go there.
        number = torch.arange(count)
        largest = self.rows.real.argmax(1) if length else number * 0
        other = (length - 1 - number // 4) % max(length, 1)
        last = max(length - 1, 0)
        delicate = last if oracle.outputs == "prefix" else largest
        self.picked_output = torch.where(number % 2 == 0, delicate, other)
        self.picked_output *= oracle.outputs != "one"
        picked_input = torch.where(number % 4 < 2, largest, number % max(length, 1))

        moderate = is_moderate(self.rows, least=0).all(1, keepdim=True)
        masked = (self.rows == -math.inf) & (not dtype.is_complex)
        regular = (self.rows.isfinite() | masked).all(1) & ~masked.all(1)
        # A very long row is there for its sum's roundings, which the ULP of many terms would hide.
        regular &= length <= max(LENGTHS)
        self.dense = moderate & (regular & (number % 2 == 0))[:, None] & bool(self.differentiable)
        outputs = 1 if oracle.outputs == "one" else length
        self.cotangent_rows = self._weights(self.picked_output, outputs, phase=0)
        self.tangent_rows = self._weights(picked_input, length, phase=4)
        # A power of two scales each row's cotangent, and so its answers, without a rounding.
        scales = powers_of_two((count, 1), self.gradient_dtypes).where(moderate, 1)
        self.factors = (scales * signs((count, 1))).masked_fill(
            second_occurrences(self.rows)[:, None], 0
        )
        self.cotangent = self._as_result(self.cotangent_rows * self.factors)

    def tangent(self, position: int) -> Tensor:
        return self._as_input(self.tangent_rows)

    def _weights(self, picks: Tensor, length: int, phase: int) -> Tensor:
        """For each row, a 1 at its pick, or dense weights up to 1 with a few zeros among them."""
        shape, dtypes = (len(picks), length), self.gradient_dtypes
        sizes = fractions(shape, dtypes, phase) * powers_of_two(shape, dtypes, phase).clamp(0.25, 1)
        column = torch.arange(length)
        gaps = ((column + torch.arange(len(picks))[:, None]) % 5 == 2) & (column < length - 1)
        dense = (sizes * signs(shape, phase + 1)).masked_fill(gaps, 0)
        return torch.where(self.dense, dense, (column == picks[:, None]).double())

    def _as_input(self, rows: Tensor) -> Tensor:
        shape = self.operands[0].shape
        order = [d for d in range(len(shape)) if d not in self.dims] + self.dims
        return rows.reshape([shape[d] for d in order]).permute(
            [order.index(d) for d in range(len(shape))]
        )

    def _as_result(self, rows: Tensor) -> Tensor:
        return rows.reshape(self.shape) if self.oracle.outputs == "one" else self._as_input(rows)

    def _solve(self) -> dict[Quantity, Expected]:
        form = (self.oracle.term, self.oracle.formula, self.oracle.outputs)
        matrices = (self.rows, self.cotangent_rows, self.tangent_rows)
        solved = [
            solve_row(*form, self.dtype, *map(tuple, rows), dense)
            for *rows, (dense,) in zip(*(x.tolist() for x in (*matrices, self.dense)), strict=True)
        ]
        count, length = self.rows.shape
        outputs = self.cotangent_rows.shape[1]
        exact, terms = {}, {}
        for quantity in (VALUE, TANGENT, GRADIENT, SECOND):
            shape = (count, outputs if quantity in (VALUE, TANGENT) else length)
            numbers = [number for row in solved for number in row.answers[quantity]]
            exact[quantity] = Rounded.stack(numbers, shape, self.dtype.is_complex)
            sizes = [row.sizes.get(quantity, [0.0] * shape[1]) for row in solved]
            terms[quantity] = torch.tensor(sizes, dtype=torch.float64).reshape(shape)
        answers = self._with_edges({q: self._near(q, exact, terms) for q in self._quantities()})
        for quantity, answer in answers.items():
            if quantity in (VALUE, TANGENT):
                answers[quantity] = answer.map(self._as_result)
            else:
                answer = replace(answer, value=answer.value.conj().resolve_conj())
                answers[quantity] = answer.times(self.factors).map(self._as_input)
        return answers

    def _quantities(self) -> list[Quantity]:
        if not self.differentiable:
            return [VALUE]
        return [VALUE, GRADIENT, TANGENT] + ([] if self.dtype.is_complex else [SECOND])

    def _near(
        self, quantity: Quantity, exact: dict[Quantity, Rounded], terms: dict[Quantity, Tensor]
    ) -> Expected:
        """In a dense row, the size of a derivative's terms stands for its own."""

        def size(of: Quantity) -> Tensor:
            return torch.where(terms[of] > 0, terms[of], exact[of].value)

        dtype = self.coarsest_dtype(quantity)
        tiny = torch.finfo(torch.promote_types(dtype, torch.float32)).smallest_normal
        at = Situation(quantity, size(quantity), size(VALUE), [size(GRADIENT)], [self.rows], tiny)
        scale = self.oracle.scale(at) if self.rows.numel() else Scale()
        floor = terms[quantity].fmax(torch.as_tensor(scale.floor))
        near = Expected.near(exact[quantity], dtype, floor, scale.amplification)
        return near.with_unit(terms[quantity] > 0, near.unit.fmax(ulp(terms[quantity], dtype)))

    def _scopes(self) -> Tensor:
        """For each row and result, the elements that it depends on, with -inf for the others."""
        length = self.rows.shape[1]
        if self.oracle.outputs != "prefix":
            return self.rows[:, None, :]
        return torch.where(torch.ones(length, length).tril() > 0, self.rows[:, None, :], -math.inf)

    def _with_edges(self, answers: dict[Quantity, Expected]) -> dict[Quantity, Expected]:
        scopes = self._scopes()
        if scopes.shape[1] == 0:
            return answers
        row_numbers = torch.arange(len(scopes))
        picked = self.picked_output if self.oracle.outputs == "prefix" else row_numbers * 0
        unclaimed = torch.ones(scopes.shape[:2], dtype=torch.bool)
        for edge in self.edges:
            where = edge.applies(scopes) & unclaimed
            unclaimed = unclaimed & ~where
            if not where.any():
                continue
            slope = edge.gradient_rule(0)
            rules = {
                VALUE: edge.value,
                GRADIENT: slope,
                TANGENT: self._along_tangent(slope, scopes),
                SECOND: edge.second_rule(0, 0),
            }
            for quantity, answer in answers.items():
                mask, rows = where, self.rows
                if quantity in (GRADIENT, SECOND):
                    mask, rows = where[row_numbers, picked, None], scopes[row_numbers, picked]
                mask = mask.expand(answer.value.shape)
                rule = rules[quantity]
                answer = with_rule(answer, mask, rule, [rows], is_value=not callable(rule))
                if edge.convention == "value" or (edge.convention and quantity != VALUE):
                    answer = answer.by_convention(mask)
                answers[quantity] = answer
        if SECOND in answers:  # Rule 5 holds for finite operands alone.
            answers[SECOND] = answers[SECOND].rough(self.rows == math.inf)
        return answers

    def _along_tangent(self, slope: Rule, scopes: Tensor) -> Rule:
        """From an edge's rule for the gradient to its rule for forward mode."""
        if callable(slope):
            moves = self.tangent_rows[:, None, :]
            return lambda rows: (slope(scopes) * moves).where(moves != 0, 0).sum(-1)
        return slope if slope in (None, 0) else ANY

    def touched(self, points: Tensor | bool, quantity: Quantity) -> Tensor:
        marked = self.oracle.rows(torch.as_tensor(points).expand(self.operands[0].shape), self.dims)
        rows = marked.any(1, keepdim=True) | (points is True)
        if quantity in (VALUE, TANGENT) and self.oracle.outputs == "one":
            return self._as_result(rows)
        return self._as_input(rows.expand(self.rows.shape))

    def lies_on(self, edge: Edge) -> bool:
        return bool(edge.applies(self.oracle.rows(self.call.args[0], self.dims)).any())

    def by_point(self, result: Tensor) -> Tensor:
        if self.oracle.outputs != "one":
            return result
        return self._as_input(result.reshape(-1, 1).expand(self.rows.shape))

    def excerpts(self, quantity: Quantity, index: tuple[int, ...]) -> list[Arguments]:
        if len(self.rows) < 2:
            return []
        numbers = torch.arange(len(self.rows))[:, None]
        if quantity in (VALUE, TANGENT) and self.oracle.outputs == "one":
            number = self._as_result(numbers)[index]
        else:
            number = self._as_input(numbers.expand(self.rows.shape))[index]
        row = self.oracle.rows(self.call.args[0].detach(), self.dims)[int(number)]
        # Six copies meet a zero upstream, and every way of picking an output and an input.
        return [
            Arguments((x, -1, *self.call.args[2:]), self.call.kwargs)
            for x in (row.clone(), row.repeat(6, 1))
        ]

    def abscissa(self) -> Tensor:
        if self.oracle.outputs != "one":
            return self.operands[0].real
        padded = torch.nn.functional.pad(self.rows.real, (0, 1), value=-math.inf)
        return self._as_result(padded.amax(1))
