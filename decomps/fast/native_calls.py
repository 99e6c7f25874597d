"""Calls that must reach the compiler's own op, past our hooks and tables."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..compat.dispatcher import Kernel, ThreadState

_native_call = ThreadState("primrefs.native")


def is_native_call() -> bool:
    return _native_call.get() is not None


def declining_native_calls(decomposition: Kernel) -> Kernel:
    def entry(*args: Any, **kwargs: Any) -> Any:
        return NotImplemented if is_native_call() else decomposition(*args, **kwargs)

    return entry


def native(op: Callable[..., Tensor], *args: Any) -> Tensor:
    with _native_call.holding(True):
        return op(*args)
