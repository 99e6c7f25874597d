"""A sample bound to its op: the operands, the directions to differentiate in, and the answers."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..edges import ANY, Edge, Rule, apply_rule
from ..samples.draws import HALVES
from .expected import VALUE, Expected, Quantity


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Scale:
    """Where an op's errors are counted, for the formulas whose own conditioning needs it."""

    floor: Tensor | float = 0.0
    """A result smaller than this comes from cancellation, and has the ULP of this."""
    amplification: Tensor | float = 1.0
    """How many ULP of the result one rounding of an intermediate is worth."""
    overflows: Tensor | bool = False
    """Where an intermediate overflows, so that an elementwise result may be infinite."""


@dataclass(frozen=True)
class Situation:
    """What an op's `scale` function is given. The tensors broadcast against each other."""

    quantity: Quantity
    exact: Tensor
    value: Tensor
    slopes: Sequence[Tensor]
    operands: Sequence[Tensor]
    tiny: float
    """The smallest normal number. An intermediate below it has lost precision."""


def plain_scale(at: Situation) -> Scale:
    return Scale()


def exponential_tail(exact: Tensor) -> Tensor:
    """A result near `exp(-t)` carries the rounding of t, which is worth t ULP."""
    return 1 - exact.abs().log().clamp(-750, 0)


class Case(ABC):
    """One call of an op. `dtype` is that of its result."""

    def __init__(self, call: Arguments, dtype: torch.dtype, edges: Sequence[Edge]) -> None:
        self.call, self.dtype = call, dtype
        self.edges = [edge for edge in edges if edge.dtype.is_complex == dtype.is_complex]

    @property
    def differentiable(self) -> list[int]:
        """The positions of the arguments that have a gradient."""
        if not (self.dtype.is_floating_point or self.dtype.is_complex):
            return []
        return [
            position
            for position, x in enumerate(self.call.args)
            if isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())
        ]

    @property
    def gradient_dtypes(self) -> list[torch.dtype]:
        """The dtypes that must each be able to hold a direction."""
        positions = self.differentiable
        return [self.dtype, *(self.call.args[i].dtype for i in positions)] if positions else []

    def coarsest_dtype(self, quantity: Quantity) -> torch.dtype:
        """The least precise dtype that this quantity passes through."""
        dtypes = [self.dtype, *(self.call.args[position].dtype for position in quantity.by)]
        return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)

    @functools.cached_property
    def expected(self) -> dict[Quantity, Expected]:
        answers = {quantity: answer.overflowed() for quantity, answer in self._solve().items()}
        for quantity, answer in answers.items():
            if set(HALVES) <= {self.dtype, *(self.call.args[i].dtype for i in quantity.by)}:
                answers[quantity] = answer.through_float16()
        return answers

    operands: Sequence[Tensor]
    """The operands on the CPU in the widest dtype, rounded to the result's and broadcast."""

    cotangent: Tensor
    """The upstream gradient, shaped like the result. Float32 and each gradient's dtype hold it."""

    @abstractmethod
    def tangent(self, position: int) -> Tensor:
        """The direction of forward mode, and of the second derivative, for one operand."""

    @abstractmethod
    def _solve(self) -> dict[Quantity, Expected]: ...

    @abstractmethod
    def touched(self, points: Tensor | bool, quantity: Quantity) -> Tensor:
        """The elements of a quantity that depend on any of the marked points."""

    def lies_on(self, edge: Edge) -> bool:
        """False for an op that has no edge table."""
        return False

    @abstractmethod
    def by_point(self, result: Tensor) -> Tensor:
        """For each point, its own element of something shaped like the result."""

    def expected_value_by_point(self) -> Tensor:
        return self.by_point(self.expected[VALUE].value)

    @abstractmethod
    def excerpts(self, quantity: Quantity, index: tuple[int, ...]) -> list[Arguments]:
        """Smaller calls that compute this element too, smallest first."""

    @abstractmethod
    def abscissa(self) -> Tensor:
        """For each element of the result, the input to plot its error against."""


def with_rule(
    expected: Expected, where: Tensor, rule: Rule, operands: Sequence[Tensor], is_value: bool
) -> Expected:
    """Apply one rule of an edge. A computed gradient may be rounded; all else is exact."""
    if rule is None:
        return expected
    if rule is ANY:
        return expected.only(~where)
    answer = apply_rule(rule, *operands)
    if is_value and expected.dtype.is_floating_point:
        answer = answer.to(expected.dtype)
    return expected.ruled(where, answer, is_value or not callable(rule))
