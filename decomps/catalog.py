"""Which ref stands for which aten overloads, and how `ops=` and `exclude=` choose among them."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket

from .. import refs
from .internals import dispatched_overloads
from .pow_lowering import lowered_pow

Ref = Callable[..., Any]
"""Takes an overload's arguments, and `semantics=`."""

OpName = str | OpOverloadPacket | OpOverload
Ops = OpName | Iterable[OpName]


@dataclass(frozen=True)
class Entry:
    """One op: the names of its aten packets, its own first, and the code that stands for them."""

    packets: tuple[str, ...]
    ref: Ref
    lowered: Ref | None = None
    """What a table uses instead, if the ref calls more than the primitives."""
    part_of: str | None = None
    """Another op whose name selects this one too."""


def _squaring(pow: Ref) -> Ref:
    def square(input: Tensor, *, semantics: refs.Semantics) -> Any:
        return pow(input, 2, semantics=semantics)

    return square


ENTRIES = (
    Entry(("clamp", "clip"), refs.clamp),
    Entry(("clamp_min",), refs.clamp_min, part_of="clamp"),
    Entry(("clamp_max",), refs.clamp_max, part_of="clamp"),
    Entry(("logsumexp", "special_logsumexp"), refs.logsumexp),
    Entry(("pow",), refs.pow, lowered=lowered_pow),
    Entry(("square",), _squaring(refs.pow), part_of="pow"),
)


@dataclass(frozen=True)
class Overload:
    """A functional aten overload, with its in-place twin if it has one."""

    functional: OpOverload
    in_place: OpOverload | None
    entry: Entry


@functools.cache
def _overloads() -> tuple[Overload, ...]:
    found = []
    for entry in ENTRIES:
        for packet in entry.packets:
            in_place = {_argument_types(op): op for op in dispatched_overloads(packet + "_")}
            for op in dispatched_overloads(packet):
                found.append(Overload(op, in_place.get(_argument_types(op)), entry))
    return tuple(found)


def _argument_types(op: OpOverload) -> tuple[str, ...]:
    return tuple(str(argument.type) for argument in op._schema.arguments)


def select(ops: Ops | None = None, exclude: Ops = ()) -> list[Overload]:
    """The overloads that `ops` names, or all, less those that `exclude` names."""
    chosen = set(_overloads()) if ops is None else _resolve(ops)
    chosen -= _resolve(exclude)
    return [overload for overload in _overloads() if overload in chosen]


def _resolve(ops: Ops) -> set[Overload]:
    single = isinstance(ops, (str, OpOverloadPacket, OpOverload)) or not isinstance(ops, Iterable)
    resolved: set[Overload] = set()
    for op in [ops] if single else ops:  # type: ignore[union-attr]
        matches = _matches(op)
        if not matches:
            names = ", ".join(sorted(entry.packets[0] for entry in ENTRIES))
            raise ValueError(f"primrefs has no decomposition for {op!r}; choose from {names}")
        resolved.update(matches)
    return resolved


def _matches(op: object) -> list[Overload]:
    if isinstance(op, str):
        named = {entry.packets[0] for entry in ENTRIES if op.removesuffix("_") in entry.packets}
        return [o for o in _overloads() if named & {o.entry.packets[0], o.entry.part_of}]
    if isinstance(op, (OpOverloadPacket, OpOverload)):
        return [
            overload
            for overload in _overloads()
            for form in (overload.functional, overload.in_place)
            if form is not None and op in (form, form.overloadpacket)
        ]
    raise TypeError(
        f"an op is a name such as 'clamp', or a packet or overload of torch.ops.aten, not {op!r}"
    )
