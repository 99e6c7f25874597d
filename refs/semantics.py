"""The conventions that a ref follows at its edges."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

import torch

ClampTie = Literal["input", "min_norm", "aten"]
Formula = Callable[..., torch.Tensor]


@dataclass(frozen=True, kw_only=True, repr=False)
class Semantics:
    """A set of conventions. Start from `STABLE` or `ATEN`, and vary it by `dataclasses.replace`.

    `clamp_tie` says where the gradient goes when an input lies exactly on a clamp bound:

    - `"input"`: all of it goes to the input.
    - `"min_norm"`: the input and a tensor bound get half each. With a number bound it is 0.
    - `"aten"`: whatever the installed torch does.
    """

    clamp_tie: ClampTie = "input"
    _stable: bool = True

    def __post_init__(self) -> None:
        if self.clamp_tie not in get_args(ClampTie):
            choices = ", ".join(map(repr, get_args(ClampTie)))
            raise ValueError(f"unknown clamp_tie {self.clamp_tie!r}; choose from {choices}")

    def _formula(self, formula: Formula, dtype: torch.dtype) -> Formula:
        """What computes an op whose result has `dtype`. A compile overrides this, for speed."""
        return formula

    def __repr__(self) -> str:
        name, preset = ("STABLE", STABLE) if self._stable else ("ATEN", ATEN)
        return name if self == preset else f"replace({name}, clamp_tie={self.clamp_tie!r})"


STABLE = Semantics()
"""The same answers on every torch release and device, and no NaN born in a gradient."""

ATEN = Semantics(clamp_tie="aten", _stable=False)
"""The conventions of the installed torch."""

PRESETS = {"stable": STABLE, "aten": ATEN}


def require_semantics(semantics: object) -> None:
    if not isinstance(semantics, Semantics):
        raise TypeError(
            f"semantics must be refs.STABLE, refs.ATEN or another Semantics, not {semantics!r}"
        )
