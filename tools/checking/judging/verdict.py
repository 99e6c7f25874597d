"""What a target must give, and what the judge found."""

import math
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from torch import Tensor

from ....opinfos.oracles.expected import VALUE, Quantity

KINDS = (
    *("error", "dtype", "shape", "strides", "mutation", "aliasing"),
    *("value", "nan-inf", "zero-sign", "gradient", "forward-mode", "second-order"),
)


class Standard(Enum):
    REFERENCE = "the exact answer, and aten's too unless the difference is a recorded one"
    EXACT = "the exact answer"
    KERNEL = "the exact answer, unless the difference is a recorded one"
    DIFFERENTIAL = "aten's answer, and where it is another, all that REFERENCE asks"
    BACKEND = "aten's answer or the exact one"


@dataclass(frozen=True)
class Mismatch:
    kind: str
    got: Any
    wanted: Any
    judge: str = "aten"
    quantity: Quantity = VALUE
    index: tuple[int, ...] = ()
    tolerance: float = 0.0
    """The distance from `wanted` that would have passed."""
    ulp: float = math.inf
    elements: int = 1
    is_exact: bool = False
    """The result is within its bound of the exact answer, so the fault is aten's."""


@dataclass
class Verdict:
    mismatches: list[Mismatch] = field(default_factory=list)
    worst: dict[str, float] = field(default_factory=dict)
    """The largest finite distance from the exact answer, by kind of quantity."""
    known: Counter[str] = field(default_factory=Counter)
    """The elements that each known difference excused."""
    passes: Counter[str] = field(default_factory=Counter)
    """Each element that passed, counted once, by its quantity and the way in which it did."""
    value_errors: Tensor | None = None
