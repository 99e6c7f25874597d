"""The data that says what an op does where its formula is silent."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal, NamedTuple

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
    gradient: tuple[Rule, ...] | Rule = None
    """One rule for each operand, or one for all."""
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
        return self.gradient[operand] if isinstance(self.gradient, (tuple, list)) else self.gradient

    def rule(self, by: tuple[int, ...]) -> Rule:
        """For the value, or for its derivative by these operands."""
        if len(by) < 2:
            return self.gradient_rule(*by) if by else self.value
        if not isinstance(self.second, Mapping):
            return self.second
        slopes = map(self.gradient_rule, by)
        flat = all(isinstance(rule, (int, float)) and math.isfinite(rule) for rule in slopes)
        return self.second.get(
            (by[0], by[1]), None if self.gradient is None else 0 if flat else ANY
        )


USE_THE_REF = 'call refs.{name}, or run the code under decomps.use(ops=["{selected_by}"])'
"""The usual cure. `spec` fills in the names."""


class Inputs(NamedTuple):
    """The left half of an edge: a set of inputs, with a call that lies in it."""

    name: str
    applies: Callable[..., Tensor]
    example: tuple[Any, ...]
    options: dict[str, Any]

    def gives(self, value: Rule = None, gradient: Any = None, note: str = "", **more: Any) -> Edge:
        """Constant answers are put in words, before the `note`. `harms=` implies the usual cure."""
        more = {**self.options, "cure": USE_THE_REF if "harms" in more else None, **more}
        says = f"{_in_words(value, gradient)} {note}".strip()
        return Edge(self.name, self.applies, self.example, says, value, gradient, **more)


def where(name: str, applies: Callable[..., Tensor], *example: Any, **options: Any) -> Inputs:
    """The options are `dtype` and `before_promotion`."""
    return Inputs(name, applies, example, options)


def at(*example: list[float], name: str | None = None) -> Inputs:
    """Just the points of the example, which has a list for each operand."""

    def applies(*operands: Tensor) -> Tensor:
        def is_at(point: tuple[float, ...]) -> Tensor:
            pairs = zip(operands, point, strict=False)
            return functools.reduce(operator.and_, (x == y if y == y else x != x for x, y in pairs))

        return functools.reduce(operator.or_, map(is_at, zip(*example, strict=True)))

    points = " or ".join("+inf" if x == math.inf else _number(x) for x in example[0])
    subject = "the input is" if len(example) == 1 else "both operands are"
    return where(name or f"{subject} {points}", applies, *example)


def _number(x: float) -> str:
    return "NaN" if math.isnan(x) else f"{x:g}"


def _in_words(value: Rule, gradient: Any) -> str:
    if not isinstance(value, (int, float)):
        return ""
    if not isinstance(gradient, (int, float)):
        return f"The value is {_number(value)}."
    slope = f"and the gradient {_number(gradient)}" if gradient else "with no gradient"
    return f"The value is {_number(value)}, {slope}."


def any_nan(*operands: Tensor) -> Tensor:
    return functools.reduce(operator.or_, (x.isnan() for x in operands))
