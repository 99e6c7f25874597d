"""The recorded ways in which aten and a ref part, each with its cause."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import Tensor

from .oracles.cases import Case


@dataclass(frozen=True)
class KnownDifference:
    """Inputs on which aten is inexact or disagrees with itself, so the exact answer decides.

    It excuses a difference from aten only where the other judge agrees with the result.
    """

    name: str
    cause: str
    kind: Literal["value", "gradient"]
    applies: Callable[[Case], Tensor | bool]
    """Marks the points of a sample, or all of it."""
    instead: Callable[..., Tensor] | None = None
    """Torch code that judges in place of the kernel where the oracle defers to torch."""
    floor: float = 0.0
    """aten's formula cancels terms of this size, so an outside target may lose their ULP too."""
    example: tuple[Any, ...] | None = None
    """Arguments that show it, if no sample does. A list stands for a float32 tensor."""
    on_cpu: bool = True
    """False if only another device's kernel shows it."""

    def counterpart(self, name: str, cause: str) -> "KnownDifference":
        """On the same inputs: a difference of the gradient for one of the value, or the reverse."""
        kind: Any = "gradient" if self.kind == "value" else "value"
        return replace(self, name=name, cause=cause, kind=kind)


def known(kind: Any, name: str, **options: Any) -> Callable[[Any], KnownDifference]:
    """Makes a known difference of the function that marks it, whose docstring is the cause."""
    return lambda f: KnownDifference(name, " ".join((f.__doc__ or "").split()), kind, f, **options)


@dataclass(frozen=True)
class KnownRefusal:
    """A call that only one side takes. If that is the ref, the exact answer is its only judge."""

    name: str
    cause: str
    message: str
    """A regular expression that the error matches."""
    example: tuple[Any, ...] | None
    """A list stands for a float32 tensor. It is None if only a mix of devices shows the refusal."""
    applies: Callable[..., bool] = lambda *args: True
    """Takes the call's arguments."""
    only_stable: bool = False
    by: Literal["aten", "ref"] = "aten"
    """The side that refuses."""
