"""Which blocks hold for the code that is running."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass

from torch._ops import OpOverload

from ...refs.compat.engine import ThreadState
from ..choices import Choice
from ..compat.dispatcher import Kernel


@dataclass(frozen=True, eq=False)
class Settings:
    kernels: Mapping[OpOverload, Kernel]
    strong_zeros: bool | None
    """None leaves it to the blocks further out."""
    by_name: bool = False
    """Whether the user asked for strong zeros, and so wants an error where they cannot be had."""
    hides_outer: bool = False
    choice: Choice | None = None
    """What the user asked for, which compiled code follows."""


STOCK = Settings({}, strong_zeros=False, hides_outer=True)


@dataclass(eq=False, slots=True)
class Scope:
    """One entry into a block. A task that was started inside still lists it after it has closed."""

    settings: Settings
    is_open: bool = True
    thread: int = 0
    first_node: int = 0


Stack = tuple[Scope, ...]
"""The innermost comes first."""

SUSPENDED: Stack = (Scope(STOCK),)


class InForce:
    def __init__(self) -> None:
        self.local: ContextVar[Stack] = ContextVar("primrefs.use", default=())
        """The blocks of this thread or asyncio task."""
        self.inherited = ThreadState("primrefs.use")
        """Those of the thread that started a backward pass, for autograd's device threads."""
        self.everywhere: Stack = ()

    def stack(self) -> Stack:
        return self.local.get() + (self.inherited.get() or ()) + self.everywhere

    def get(self) -> list[Settings]:
        """All that hold here, the innermost first."""
        found = []
        for scope in self.stack():
            if scope.is_open:
                found.append(scope.settings)
                if scope.settings.hides_outer:
                    break
        return found

    def kernel(self, op: OpOverload) -> Kernel | None:
        for scope in self.stack():
            if scope.is_open:
                kernel = scope.settings.kernels.get(op)
                if kernel is not None or scope.settings.hides_outer:
                    return kernel
        return None

    def on_strong_zeros(self) -> Settings | None:
        """The innermost that turns them on or off."""
        for scope in self.stack():
            if scope.is_open and scope.settings.strong_zeros is not None:
                return scope.settings
        return None

    @contextlib.contextmanager
    def holding(self, settings: Settings | None) -> Iterator[None]:
        """These settings, or stock torch, for a stretch of code that never yields."""
        token = self.local.set((Scope(settings or STOCK), *self.local.get()))
        try:
            yield
        finally:
            self.local.reset(token)


in_force = InForce()
