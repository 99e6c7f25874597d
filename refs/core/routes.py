"""How the refs that a thread calls are computed: by their definitions, or by a faster route."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .. import prims
from .call import Call


@dataclass(frozen=True)
class Route:
    """The definitions, with some primitives lowered. A subclass adds fast paths."""

    lowerings: Mapping[str, Callable[..., Tensor]] = field(default_factory=dict)
    """What replaces a primitive, by its name in `prims`."""

    @property
    def kinds(self) -> Sequence[str]:
        """The kinds of fast path that it takes, best first."""
        return ()

    def leaves_to_torch(self) -> bool:
        """Whether a table's entry is being called as a primitive that this route does not lower."""
        primitive = prims.stock_call()
        return primitive is not None and primitive != "" and primitive not in self.lowerings

    def run(
        self, path: Callable[..., Any], definition: Callable[..., Tensor], call: Call, *args: Any
    ) -> Tensor:
        """The result of a call that the fast path `path` has accepted."""
        return definition(*args)

    def shortcut(self, op: Any, call: Call) -> Tensor | None:
        """The finished result of a valid call of the `Op`, if this route needs no conversions."""
        return None

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        outer, _thread.route = _thread.route, self
        try:
            with prims.lowered(self.lowerings):
                yield
        finally:
            _thread.route = outer


class _Thread(threading.local):
    route: Route | None = None


_thread = _Thread()


def current_route() -> Route | None:
    return _thread.route


finders: list[Callable[[Any], Route | None]] = []
"""Each is given an `Op` that was called by no route, and names that of the block it is in."""


def shortcut(op: Any, call: Call) -> Tensor | None:
    if torch.compiler.is_dynamo_compiling():
        return None
    route = _thread.route
    for find in finders:
        route = route or find(op)
    return None if route is None else route.shortcut(op, call)
