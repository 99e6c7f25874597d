"""The data that says what an op does where its formula is silent."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal

import torch
from torch import Tensor


class Unstated(Enum):
    ANY = "any"


ANY = Unstated.ANY
"""In an edge: nothing is promised."""

Rule = float | Callable[..., Tensor] | Unstated | None
"""A constant, a function of the operands, `ANY`, or None for whatever the formula gives."""


@dataclass(frozen=True)
class Edge:
    """One line of an edge table: what `STABLE` gives on a set of inputs. The first match rules.

    `applies` and the rules take the operands as broadcastable tensors. For an op over a dimension
    they take one tensor with a row along its last dimension, and `applies` answers for each row.
    """

    name: str
    applies: Callable[..., Tensor]
    example: tuple[Any, ...]
    """Arguments that lie on the edge. A list stands for a tensor of `dtype`."""
    says: str
    value: Rule = None
    gradient: tuple[Rule, ...] | None = None
    """One rule for each operand."""
    second: Mapping[tuple[int, int], Rule] | float = field(default_factory=dict)
    """By pair of operands, or one constant for all. Constant, finite gradients imply 0."""
    convention: Literal["gradient", "value"] | None = None
    """From where on `ATEN` follows the installed torch instead: the gradient, or the value too."""
    dtype: torch.dtype = torch.float32
    """The dtype of the example. The edge holds for the results of its kind, real or complex."""
    before_promotion: bool = False
    """`applies` sees the operands in their own dtypes, with numbers as 0-d tensors."""
    cure: str | None = None
    """Marks an edge that harms programs, and says what to write instead."""
    harms: Literal["value"] | tuple[int, ...] = "value"
    """What torch's answer spoils there: the value, or the gradients of these operands."""

    @property
    def is_stated(self) -> bool:
        return self.value is not ANY

    def gradient_rule(self, operand: int) -> Rule:
        return None if self.gradient is None else self.gradient[operand]

    def second_rule(self, first: int, other: int) -> Rule:
        if not isinstance(self.second, Mapping):
            return self.second
        rules = [self.gradient_rule(first), self.gradient_rule(other)]
        flat = all(isinstance(rule, (int, float)) and math.isfinite(rule) for rule in rules)
        return self.second.get(
            (first, other), None if self.gradient is None else 0 if flat else ANY
        )


def apply_rule(rule: float | Callable[..., Tensor], *operands: Tensor) -> Tensor:
    return rule(*operands) if callable(rule) else torch.tensor(rule, dtype=torch.float64)


def any_nan(*operands: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*(x.isnan() for x in operands))).any(0)
