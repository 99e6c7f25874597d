"""Code that stands for aten packets: an op's own, or an adapter for a related kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...refs.core import Op

Ref = Callable[..., Any]
"""Takes an overload's arguments, and `semantics=`."""


@dataclass(frozen=True)
class Entry:
    name: str
    packets: tuple[str, ...]
    ref: Ref
    op: Op[...] | None
    part_of: str | None
    """Another op whose name selects this one too."""

    @property
    def is_backward(self) -> bool:
        """Only torch's own gradient formulas call this op."""
        return "_backward" in self.name

    @property
    def decomposes(self) -> bool:
        """False for code that calls the kernel that it stands for. No table holds that."""
        return self.op is None or not self.op.signature.guards_kernel


def adapter(packet: str, of: Op[...] | None = None) -> Callable[[Ref | Op[...]], Entry]:
    """Make the entry of an aten packet that has no `Op` of its own. It goes with the op `of`."""

    def entry(code: Ref | Op[...]) -> Entry:
        ref = code.kernel if isinstance(code, Op) else code
        return Entry(packet, (packet,), ref, of, None if of is None else of.name)

    return entry
