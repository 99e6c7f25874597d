"""The exact oracle of an op over a dimension, whose result is a function of `sum(exp(x))`."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import mpmath
import sympy
import torch
from torch import Tensor

from ..edges import ANY, Edge
from .cases import Arguments, Case, Scale, Situation, alternating_signs, plain_scale, with_rule
from .expected import VALUE, Expected, Quantity, widest
from .multiprecision import NO_ANSWER, Rounded, in_mpmath, round_number, working_precision

_GRADIENT, _TANGENT, _SECOND = (
    Quantity("gradient", (0,)),
    Quantity("tangent", (0,)),
    Quantity("second", (0, 0)),
)
_Answers = dict[Quantity, list[tuple[complex, float]]]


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


@functools.cache
def _compiled(oracle: Rowwise) -> tuple[Any, Any, Any]:
    x, s = sympy.symbols("x s")
    h, g = oracle.term(x), oracle.formula(x, s)
    return (
        in_mpmath([x], [h, h.diff(x), h.diff(x, 2)], cse=True),
        in_mpmath([x, s], [g, g.diff(x), g.diff(s)], cse=True),
        in_mpmath([x, s], [g.diff(x, 2), g.diff(x, s), g.diff(s, 2)], cse=True),
    )


@functools.lru_cache(maxsize=1 << 10)
def _solve_row(
    oracle: Rowwise, dtype: torch.dtype, row: tuple[complex, ...], i: int, j: int
) -> _Answers:
    """The results, the gradient of result `i`, and the derivatives of both by element `j`.

    sympy differentiates the term and the formula. Only the chain rule through the sum is ours.
    """
    term, first, second = _compiled(oracle)
    count = 1 if oracle.outputs == "one" else len(row)
    answers: _Answers = {
        VALUE: [NO_ANSWER] * count,
        _TANGENT: [NO_ANSWER] * count,
        _GRADIENT: [NO_ANSWER] * len(row),
        _SECOND: [NO_ANSWER] * len(row),
    }
    if not row:
        return answers
    with mpmath.workprec(working_precision(row, dtype, cancels=True)):
        x = [mpmath.mpmathify(element) for element in row]
        terms = {element: term(element) for element in set(x) if element == element}
        h, dh, ddh = zip(*(terms.get(element, [mpmath.nan] * 3) for element in x), strict=True)
        totals = list(itertools.accumulate(h))
        before = mpmath.ninf
        for out in range(count):
            last = out if oracle.outputs == "prefix" else len(row) - 1
            if totals[last] == 0 or not mpmath.isfinite(totals[last]):
                continue
            g, g_x, g_s = first(x[out], totals[last])
            slope_j = dh[j] if j <= last else 0
            if oracle.outputs == "prefix" and dtype.is_complex:
                g = before = _on_branch_of(x[out] if x[out].real >= before.real else before, g)
            answers[VALUE][out] = round_number(g, dtype)
            answers[_TANGENT][out] = round_number(g_x * (out == j) + g_s * slope_j, dtype)
            if out != i:
                continue
            g_xx, g_xs, g_ss = second(x[out], totals[last])
            for k in range(len(row)):
                slope, curve = (dh[k], ddh[k]) if k <= last else (0, 0)
                mixed = g_ss * slope_j * slope + g_s * curve * (j == k)
                mixed += g_xs * (slope * (i == j) + slope_j * (i == k)) + g_xx * (i == j == k)
                answers[_GRADIENT][k] = round_number(g_x * (i == k) + g_s * slope, dtype)
                answers[_SECOND][k] = round_number(mixed, dtype)
    return answers


def _on_branch_of(larger: Any, logarithm: Any) -> Any:
    """A running logarithm stays nearest to the angle of the larger of its two addends."""
    turn = 2 * mpmath.pi
    return logarithm + 1j * turn * mpmath.nint((larger.imag - logarithm.imag) / turn)


class RowwiseCase(Case):
    """The cotangent and the tangent pick one element of each row.

    So each number compared is one entry of the Jacobian or Hessian, and nothing cancels in it.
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
        self.picked_output = torch.where(number % 2 == 0, largest, other) * (
            oracle.outputs != "one"
        )
        if oracle.outputs == "prefix":
            self.picked_output = torch.where(number % 2 == 0, max(length - 1, 0), other)
        self.picked_input = torch.where(number % 4 < 2, largest, number % max(length, 1))
        self.signs = alternating_signs((count, 1), 3)
        outputs = 1 if oracle.outputs == "one" else length
        self.cotangent = self._as_result(_one_hot(self.picked_output, outputs) * self.signs)

    def tangent(self, position: int) -> Tensor:
        return self._as_input(_one_hot(self.picked_input, self.rows.shape[1]))

    def _as_input(self, rows: Tensor) -> Tensor:
        shape = self.operands[0].shape
        order = [d for d in range(len(shape)) if d not in self.dims] + self.dims
        return rows.reshape([shape[d] for d in order]).permute(
            [order.index(d) for d in range(len(shape))]
        )

    def _as_result(self, rows: Tensor) -> Tensor:
        return rows.reshape(self.shape) if self.oracle.outputs == "one" else self._as_input(rows)

    def _solve(self) -> dict[Quantity, Expected]:
        picks = zip(self.picked_output.tolist(), self.picked_input.tolist(), strict=True)
        solved = [
            _solve_row(self.oracle, self.dtype, tuple(row), i, j)
            for row, (i, j) in zip(self.rows.tolist(), picks, strict=True)
        ]
        count, length = self.rows.shape
        outputs = 1 if self.oracle.outputs == "one" else length
        widths = {VALUE: outputs, _TANGENT: outputs, _GRADIENT: length, _SECOND: length}
        exact = {
            quantity: Rounded.stack(
                [number for row in solved for number in row[quantity]],
                (count, width),
                self.dtype.is_complex,
            )
            for quantity, width in widths.items()
        }
        answers = self._with_edges({q: self._near(q, exact) for q in self._quantities()})
        for quantity, answer in answers.items():
            if quantity in (VALUE, _TANGENT):
                answers[quantity] = answer.map(self._as_result)
            else:
                answer = replace(answer, value=answer.value.conj().resolve_conj())
                answers[quantity] = answer.times(self.signs).map(self._as_input)
        return answers

    def _quantities(self) -> list[Quantity]:
        if not self.differentiable:
            return [VALUE]
        return [VALUE, _GRADIENT, _TANGENT] + ([] if self.dtype.is_complex else [_SECOND])

    def _near(self, quantity: Quantity, exact: dict[Quantity, Rounded]) -> Expected:
        dtype = self.coarsest_dtype(quantity)
        value, slopes = exact[VALUE].value, [exact[_GRADIENT].value]
        tiny = torch.finfo(torch.promote_types(dtype, torch.float32)).smallest_normal
        at = Situation(quantity, exact[quantity].value, value, slopes, [self.rows], tiny)
        scale = self.oracle.scale(at) if self.rows.numel() else Scale()
        return Expected.near(exact[quantity], dtype, scale.floor, scale.amplification)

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
            beyond_first = None if edge.gradient is None else ANY
            for quantity, answer in answers.items():
                mask, rows = where, self.rows
                if quantity in (_GRADIENT, _SECOND):
                    mask, rows = where[row_numbers, picked, None], scopes[row_numbers, picked]
                rules = {VALUE: edge.value, _GRADIENT: edge.gradient_rule(0)}
                mask = mask.expand(answer.value.shape)
                rule = rules.get(quantity, beyond_first)
                answer = with_rule(answer, mask, rule, [rows], is_value=not callable(rule))
                if edge.convention == "value" or (edge.convention and quantity != VALUE):
                    answer = answer.by_convention(mask)
                answers[quantity] = answer
        return answers

    def touched(self, points: Tensor | bool, quantity: Quantity) -> Tensor:
        marked = self.oracle.rows(torch.as_tensor(points).expand(self.operands[0].shape), self.dims)
        rows = marked.any(1, keepdim=True) | (points is True)
        if quantity in (VALUE, _TANGENT) and self.oracle.outputs == "one":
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
        if quantity in (VALUE, _TANGENT) and self.oracle.outputs == "one":
            number = self._as_result(numbers)[index]
        else:
            number = self._as_input(numbers.expand(self.rows.shape))[index]
        row = self.oracle.rows(self.call.args[0].detach(), self.dims)[int(number)]
        # Four copies meet every way of picking an output and an input.
        return [
            Arguments((x, -1, *self.call.args[2:]), self.call.kwargs)
            for x in (row.clone(), row.repeat(4, 1))
        ]

    def abscissa(self) -> Tensor:
        if self.oracle.outputs != "one":
            return self.operands[0].real
        padded = torch.nn.functional.pad(self.rows.real, (0, 1), value=-math.inf)
        return self._as_result(padded.amax(1))


def _one_hot(index: Tensor, length: int) -> Tensor:
    return (torch.arange(length) == index[:, None]).double()
