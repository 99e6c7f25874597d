"""Putting a table into `torch._decomp`, and taking it out again."""

import threading
from collections.abc import Callable
from typing import Any, Self

from torch._ops import OpOverload

from ..compat.operators import forget_global_table, global_table
from .catalog import Ops
from .tables import table

_lock = threading.Lock()
_active: list["Registration"] = []
_displaced: dict[OpOverload, Callable[..., Any] | None] = {}
"""torch's own entry, or None, for each overload that an active registration covers."""


class Registration:
    """Entries in torch's global table. Leave the `with` block or call `remove()` to undo them."""

    def __init__(self, entries: dict[OpOverload, Callable[..., Any]]) -> None:
        self._entries = entries
        with _lock:
            torch_table = global_table()
            for op in entries:
                _displaced.setdefault(op, torch_table.get(op))
            torch_table.update(entries)
            _active.append(self)
            forget_global_table()

    def remove(self) -> None:
        """Undo this registration. Others stay, in whatever order they are removed."""
        with _lock:
            if self not in _active:
                return
            _active.remove(self)
            torch_table = global_table()
            for op in self._entries:
                remaining = [other._entries[op] for other in _active if op in other._entries]
                entry = remaining[-1] if remaining else _displaced.pop(op)
                if entry is None:
                    torch_table.pop(op, None)
                else:
                    torch_table[op] = entry
            forget_global_table()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def register(ops: Ops | None = None) -> Registration:
    """Put `table(ops)` into `torch._decomp`, at once and for the whole process.

    `get_decompositions`, export tables built afterwards and fake tensors then see it.
    """
    return Registration(table(ops))
