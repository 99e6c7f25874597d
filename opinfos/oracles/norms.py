"""The exact oracle of a vector norm of any order."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import mpmath
import torch
from torch import Tensor

from ..edges import Edge
from .cases import Arguments, Scale, Situation
from .directions import is_moderate
from .expected import VALUE, Expected, Quantity
from .multiprecision import Rounded, round_number
from .row_sums import GRADIENT, SECOND, TANGENT
from .rowwise import Rowwise, RowwiseCase

REDUCTION = Rowwise(lambda x, total: total, "one")
"""Says how a norm's elements fall into rows."""


@dataclass(frozen=True, eq=False)
class Norm:
    """An op called as `op(x, ord, dim, keepdim)`. Its edges apply to the rows and the order."""

    scale: Callable[[Situation], Scale]
    """Its operands are the rows and the order."""

    @property
    def operand_names(self) -> list[str]:
        return ["x"]

    def describe(self) -> str:
        return "total**(1/ord), where total is the sum of abs(x)**ord over the row"

    def bind(self, call: Arguments, dtype: torch.dtype, edges: Sequence[Edge]) -> "NormCase":
        return NormCase(self, call, dtype, edges)


class NormCase(RowwiseCase):
    def __init__(
        self, norm: Norm, call: Arguments, dtype: torch.dtype, edges: Sequence[Edge]
    ) -> None:
        defaults: tuple[Any, ...] = (2, None, False)
        x, ord, dim, keepdim = call.args + defaults[len(call.args) - 1 :]
        by_rows = Arguments((x, [] if dim is None else dim, keepdim), {})
        super().__init__(REDUCTION, by_rows, dtype.to_complex() if x.is_complex() else dtype, ())
        self.call, self.dtype, self.scale, self.ord = call, dtype.to_real(), norm.scale, ord
        # As for an elementwise op, a direction is scaled only where no step can leave the range.
        moderate = is_moderate(self.rows).all(1, keepdim=True)
        self.factors = self.factors.where(moderate, self.factors.sign())
        self.cotangent = self._as_result(self.cotangent_rows * self.factors)
        self.edges = [
            replace(edge, applies=functools.partial(edge.applies, ord=ord)) for edge in edges
        ]

    def _solve(self) -> dict[Quantity, Expected]:
        pairs = zip(self.rows.tolist(), self.tangent_rows.tolist(), strict=True)
        solved = [_solve_row(self.ord, tuple(row), tuple(tangent)) for row, tangent in pairs]

        def stacked(quantity: Quantity, part: int = 0) -> Rounded:
            is_complex = quantity == GRADIENT and self.rows.is_complex()
            dtype = self.dtype.to_complex() if is_complex else self.dtype
            numbers = [round_number(x, dtype) for row in solved for x in row[quantity][part]]
            width = 1 if quantity in (VALUE, TANGENT) else self.rows.shape[1]
            return Rounded.stack(numbers, (len(self.rows), width), is_complex)

        exact = {quantity: stacked(quantity) for quantity in (VALUE, GRADIENT, TANGENT, SECOND)}
        answers = {}
        for quantity in [
            q for q in self._quantities() if q != SECOND or not self.rows.is_complex()
        ]:
            dtype = self.coarsest_dtype(quantity)
            tiny = torch.finfo(torch.promote_types(dtype, torch.float32)).smallest_normal
            operands = [self.rows, torch.tensor(self.ord, dtype=torch.float64)]
            value, slopes = exact[VALUE].value, [exact[GRADIENT].value]
            at = Situation(quantity, exact[quantity].value, value, slopes, operands, tiny)
            scale = self.scale(at) if self.rows.numel() else Scale()
            floor = stacked(quantity, part=1).value.abs().fmax(torch.as_tensor(scale.floor))
            near = Expected.near(exact[quantity], dtype, floor, scale.amplification)
            answers[quantity] = near.rough(self._rough(exact, quantity) | scale.overflows)
        return {
            quantity: answer.map(self._as_result)
            if quantity in (VALUE, TANGENT)
            else answer.times(self.cotangent_rows * self.factors).map(self._as_input)
            for quantity, answer in self._with_edges(answers).items()
        }

    def _rough(self, exact: dict[Quantity, Rounded], quantity: Quantity) -> Tensor:
        """The rows with an element that is subnormal or not finite, or a result that overflows."""
        if quantity in (VALUE, GRADIENT):
            return torch.tensor(False)
        limits, size = torch.finfo(self.dtype), self.rows.abs()
        results = [exact[q].value.abs() for q in (VALUE, GRADIENT, quantity)]
        beyond = torch.cat([size, *results], 1) > limits.max
        subnormal = (size > 0) & (size < limits.smallest_normal)
        return beyond.any(1, keepdim=True) | subnormal.any(1, keepdim=True)

    def lies_on(self, edge: Edge) -> bool:
        return bool(edge.applies(self.rows, self.ord).any())

    def excerpts(self, quantity: Quantity, index: tuple[int, ...]) -> list[Arguments]:
        rows = super().excerpts(quantity, index)
        return [Arguments((args[0], self.ord, -1), kwargs) for args, kwargs in rows]


_Answers = dict[Quantity, tuple[list[Any], list[Any]]]
"""For each quantity its numbers, and the same with all of their terms taken as positive."""


@functools.lru_cache(maxsize=1 << 12)
def _solve_row(ord: float, row: tuple[complex, ...], tangent: tuple[float, ...]) -> _Answers:
    """With `s = abs(x) / norm`, the slope is `sign(x) * s**(ord - 1)`."""
    with mpmath.workprec(160):
        x = [mpmath.mpmathify(element) for element in row]
        sizes = [abs(element) for element in x]
        signs = [mpmath.sign(element) for element in x]
        norm, weights, bends = _norm(mpmath.mpf(ord), sizes)
        slopes = [sign * weight for sign, weight in zip(signs, weights, strict=True)]
        moves = [slope.real * t if t else 0 for slope, t in zip(slopes, tangent, strict=True)]
        factor = (ord - 1) / norm if any(bends) else 0

        def second(take: Callable[[Any], Any], minus: int) -> list[Any]:
            columns = zip(bends, tangent, slopes, _others([*map(take, moves)]), strict=True)
            return [
                take(factor) * (take(bend * t) + minus * take(slope.real) * moved)
                for bend, t, slope, moved in columns
            ]

        return {
            VALUE: ([norm], [norm]),
            GRADIENT: (slopes, slopes),
            TANGENT: ([mpmath.fsum(moves)], [mpmath.fsum(moves, absolute=True)]),
            SECOND: (second(mpmath.mpf, -1), second(abs, 1)),
        }


def _norm(p: Any, sizes: list[Any]) -> tuple[Any, list[Any], list[Any]]:
    """The norm, its slope in each size, and that slope's own times `norm / (p - 1)`."""
    zeros = [0] * len(sizes)
    if p == 0:
        return mpmath.mpf(sum(size != 0 for size in sizes)), zeros, zeros
    if p == 1:
        return mpmath.fsum(sizes), [1] * len(sizes), zeros
    extreme = (max if p > 0 else min)(sizes, default=0)
    if any(map(mpmath.isnan, [p, *sizes])) or not 0 < extreme < math.inf:
        return mpmath.nan, [mpmath.nan] * len(sizes), [mpmath.nan] * len(sizes)
    if mpmath.isinf(p):
        return extreme, [mpmath.mpf(s == extreme) / sizes.count(extreme) for s in sizes], zeros
    terms = [(size / extreme) ** p for size in sizes]
    total = mpmath.fsum(terms)
    norm = extreme * total ** (1 / p)

    def share(size: Any, exponent: Any) -> Any:
        """An infinite slope counts as 0."""
        return 0 if size == 0 and exponent < 0 else (size / norm) ** exponent

    rests = _others(terms)
    bends = [share(size, p - 2) * rest / total for size, rest in zip(sizes, rests, strict=True)]
    return norm, [share(size, p - 1) for size in sizes], bends


def _others(numbers: list[Any]) -> list[Any]:
    """For each number the sum of the others, found with no subtraction."""
    before = itertools.accumulate(numbers, initial=0)
    after = list(itertools.accumulate(reversed(numbers), initial=0))[-2::-1]
    return [a + b for a, b in zip(before, after, strict=False)]
