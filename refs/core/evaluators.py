"""How the refs that a thread calls are computed: by their definitions, or by fast paths."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .. import prims
from .call import Call


@dataclass(frozen=True)
class Evaluator:
    """Runs the definitions, with some primitives lowered. A subclass adds fast paths."""

    lowerings: Mapping[str, Callable[..., Tensor]] = field(default_factory=dict)
    """What replaces a primitive, by its name in `prims`."""

    def leaves_to_torch(self) -> bool:
        """Whether a table's entry is being called as a primitive that is not lowered here."""
        primitive = prims.stock_call()
        return primitive is not None and primitive != "" and primitive not in self.lowerings

    def shortcut(self, op: Any, call: Call) -> Tensor | None:
        """The finished result of a valid call of the `Op`, if that needs no conversions."""
        return None

    def run(self, op: Any, call: Call, *args: Any) -> Tensor:
        """Otherwise, what the definition gives for the converted arguments."""
        result: Tensor = op.define(call, *args)
        return result

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        outer, _thread.evaluator = _thread.evaluator, self
        try:
            with prims.lowered(self.lowerings):
                yield
        finally:
            if _thread.evaluator is self:  # Not after `forget`.
                _thread.evaluator = outer


class _Thread(threading.local):
    evaluator: Evaluator | None = None


_thread, _DEFINITIONS = _Thread(), Evaluator()


def forget() -> None:
    """Back to the plain definitions, after an interruption."""
    _thread.evaluator = None
    prims.forget()


def current_evaluator() -> Evaluator:
    return _thread.evaluator or _DEFINITIONS


finders: list[Callable[[Any], Evaluator | None]] = []
"""Each is given an `Op` that was called with no evaluator, and names that of the `use` block."""


def shortcut(op: Any, call: Call) -> Tensor | None:
    if torch.compiler.is_dynamo_compiling():
        return None
    evaluator = _thread.evaluator
    for find in finders:
        evaluator = evaluator or find(op)
    return None if evaluator is None else evaluator.shortcut(op, call)
