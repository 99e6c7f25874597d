"""Which ref stands for which aten overloads, and how `ops=` and `exclude=` choose among them."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket

from .. import refs
from ..refs.ops.clamp import unchecked_hardtanh
from . import adapters, backwards
from .compat.operators import arguments, dispatched_overloads
from .lowering.power import lowered_pow

Ref = Callable[..., Any]
"""Takes an overload's arguments, and `semantics=`."""

OpName = str | OpOverloadPacket | OpOverload
Ops = OpName | Iterable[OpName]


@dataclass(frozen=True)
class Entry:
    """One op: its name, then its other aten packets, and the code that stands for them."""

    packets: tuple[str, ...]
    ref: Ref
    lowered: Ref | None = None
    """What a table uses instead, if the ref calls more than the primitives."""
    part_of: str | None = None
    """Another op whose name selects this one too."""

    @property
    def is_backward(self) -> bool:
        """Only torch's own gradient formulas call this op."""
        return "_backward" in self.packets[0]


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
    Entry(("softmax", "special_softmax"), refs.softmax),
    Entry(("_softmax",), adapters.softmax, part_of="softmax"),
    Entry(("_safe_softmax",), adapters.safe_softmax, part_of="softmax"),
    Entry(("_softmax_backward_data",), backwards.softmax, part_of="softmax"),
    Entry(("log_softmax", "special_log_softmax"), refs.log_softmax),
    Entry(("_log_softmax",), adapters.log_softmax, part_of="log_softmax"),
    Entry(("_log_softmax_backward_data",), backwards.log_softmax, part_of="log_softmax"),
    Entry(("logaddexp",), refs.logaddexp),
    Entry(("logaddexp2",), refs.logaddexp2),
    Entry(("logcumsumexp", "_logcumsumexp"), refs.logcumsumexp),
    Entry(("logsigmoid", "log_sigmoid"), refs.logsigmoid),
    Entry(("log_sigmoid_forward",), adapters.log_sigmoid_forward, part_of="logsigmoid"),
    Entry(("log_sigmoid_backward",), backwards.log_sigmoid, part_of="logsigmoid"),
    Entry(("sigmoid", "special_expit"), refs.sigmoid),
    Entry(("sigmoid_backward",), backwards.sigmoid, part_of="sigmoid"),
    Entry(("softplus",), refs.softplus),
    Entry(("softplus_backward",), backwards.softplus, part_of="softplus"),
    Entry(("xlogy", "special_xlogy"), refs.xlogy),
    Entry(("xlog1py", "special_xlog1py"), refs.xlog1py),
    Entry(("entr", "special_entr"), refs.entr),
    Entry(("maximum",), refs.maximum),
    Entry(("minimum",), refs.minimum),
    Entry(("relu",), refs.relu),
    Entry(("threshold_backward",), backwards.threshold, part_of="relu"),
    Entry(("hardtanh",), unchecked_hardtanh),
    Entry(("relu6",), adapters.relu6, part_of="hardtanh"),
    Entry(("hardtanh_backward",), backwards.hardtanh, part_of="hardtanh"),
    Entry(("nan_to_num",), refs.nan_to_num),
    Entry(("exponential",), adapters.exponential),
)


@dataclass(frozen=True)
class Overload:
    """A functional aten overload, with its in-place and `out=` twins if it has them."""

    functional: OpOverload
    in_place: OpOverload | None
    out: OpOverload | None
    entry: Entry

    @property
    def variants(self) -> list[OpOverload]:
        return [op for op in (self.functional, self.in_place, self.out) if op is not None]


@functools.cache
def _overloads() -> tuple[Overload, ...]:
    found = []
    for entry in ENTRIES:
        for packet in entry.packets:
            in_place = {_argument_types(op): op for op in dispatched_overloads(packet + "_")}
            out = {_argument_types(op)[:-1]: op for op in dispatched_overloads(packet, outputs=1)}
            for op in dispatched_overloads(packet):
                types = _argument_types(op)
                found.append(Overload(op, in_place.get(types), out.get(types), entry))
    return tuple(found)


def _argument_types(op: OpOverload) -> tuple[str, ...]:
    return tuple(str(argument.type) for argument in arguments(op))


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
            names = ", ".join(sorted(e.packets[0] for e in ENTRIES if e.part_of is None))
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
            for variant in (overload.functional, overload.in_place)
            if variant is not None and op in (variant, variant.overloadpacket)
        ]
    raise TypeError(
        f"an op is a name such as 'clamp', or a packet or overload of torch.ops.aten, not {op!r}"
    )
