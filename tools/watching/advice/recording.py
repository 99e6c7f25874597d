"""The ops that made each live tensor in the last two training steps. It keeps only their inputs.

It follows memory and not tensors, so a view needs no record: it is a layout on that memory.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ...compat import autograd, every_op
from ..blame import Site

_BUDGET, _BYTES_PER_OP = 1 << 28, 1 << 12
"""A program that runs no backward pass is cut into stretches that keep so many bytes alive."""


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    is_conj: bool

    @classmethod
    def of(cls, x: Tensor) -> "Layout":
        return cls(x.dtype, x.shape, x.stride(), int(x.storage_offset()), x.is_conj())


@dataclass(eq=False)
class Memory:
    """What a storage held at one time: an input, or else output `slot` of `op`."""

    layout: Layout
    storage: UntypedStorage | None = None
    is_leaf: bool = False
    op: "Op | None" = None
    slot: int = 0
    before: "Memory | None" = None
    """What `op` wrote into."""


@dataclass(slots=True)
class Operand:
    memory: Memory
    layout: Layout
    is_tracked: bool


@dataclass(eq=False, slots=True)
class Op:
    """One call, with an `Operand` in place of each tensor."""

    function: Callable[..., Any]
    name: str
    site: Site
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operands: list[Operand]
    written: list[Operand]
    has_grad: bool
    since: int
    """The earliest stretch that it needs."""
    gives_floats: bool = True
    fault: Any = None
    order: int = field(default_factory=itertools.count().__next__)


def mapped(function: Callable[[Any], Any], x: Any) -> Any:
    if isinstance(x, list | tuple):
        return [mapped(function, each) for each in x]
    return {key: mapped(function, x[key]) for key in x} if isinstance(x, dict) else function(x)


class Recording:
    def __init__(self) -> None:
        self._made = weakref.WeakKeyDictionary[UntypedStorage, Memory]()
        self._made_before = self._made.copy()
        self._inputs = weakref.WeakValueDictionary[tuple[int, bool], Memory]()
        self._stretch = self._bytes = 0

    def cut(self) -> None:
        """Start a new stretch. Only a graph that awaits its backward pass reaches into the last."""
        self._made_before, self._made = self._made, weakref.WeakKeyDictionary()
        self._stretch, self._bytes = self._stretch + 1, 0

    def forget(self, tensors: Sequence[Tensor]) -> None:
        for storage in (x.untyped_storage() for x in tensors if every_op.is_dense(x)):
            self._made.pop(storage, None)
            self._made_before.pop(storage, None)

    def begin(
        self,
        function: Callable[..., Any],
        name: str,
        site: Site,
        arguments: tuple[Sequence[Any], dict[str, Any]],
        written: Sequence[Tensor] = (),
    ) -> Op | None:
        """None for a call that cannot be run again. Its results will count as inputs."""
        tensors = every_op.tensors_in([*arguments[0], *arguments[1].values()])
        if not all(map(_is_plain, tensors)) or any(map(_is_state, written)):
            return None
        # The forward of an autograd.Function, such as a checkpoint's, stands in for its backward.
        is_wrapped = autograd.is_in_function_forward()
        has_grad = is_wrapped or torch.is_grad_enabled()
        seen = {id(x): self._operand(x, has_grad and x.requires_grad, is_wrapped) for x in tensors}
        args, kwargs = mapped(lambda x: seen.get(id(x), x), arguments)
        for storage in (x.untyped_storage() for x in written):
            if (given := self._inputs.pop((id(storage), False), None)) is not None:
                given.storage = storage.clone()
                self._bytes += storage.nbytes()
        operands, changed = list(seen.values()), [seen[id(x)] for x in written]
        since = min((x.memory.op.since for x in operands if x.memory.op), default=self._stretch)
        return Op(function, name, site, tuple(args), kwargs, operands, changed, has_grad, since)

    def _operand(self, x: Tensor, is_tracked: bool, is_wrapped: bool) -> Operand:
        storage, layout, base = x.untyped_storage(), Layout.of(x), autograd.base_of(x)
        memory = self._made.get(storage) or (self._made_before.get(storage) if is_tracked else None)
        is_too_old = memory and memory.op and memory.op.since < self._stretch - 1
        if memory is None or is_too_old or (is_tracked and base.is_leaf):
            memory = self._inputs.get(key := (id(storage), is_tracked))
            if memory is None:
                memory = self._inputs[key] = Memory(layout, storage, is_tracked)
                self._bytes += 0 if isinstance(base, torch.nn.Parameter) else x.nbytes
        # torch resolves a lazy conjugate below autograd, in a copy that shows no gradient.
        sources = memory.op.operands if memory.op and memory.op.name == "clone" else ()
        is_resolved = any(source.is_tracked and source.layout.is_conj for source in sources)
        return Operand(memory, layout, is_tracked or is_wrapped or is_resolved)

    def finish(self, op: Op, result: Any, operands: list[Tensor], written: list[Tensor]) -> None:
        outputs = every_op.tensors_in([result, written])
        op.gives_floats = any(x.is_floating_point() or x.is_complex() for x in outputs)
        before = {id(x): old.memory for x, old in zip(written, op.written, strict=True)}
        shared = [x.untyped_storage() for x in operands]
        for slot, x in reversed(list(enumerate(outputs))):
            is_new = _is_plain(x) and x.untyped_storage() not in shared and not x.storage_offset()
            if is_new or id(x) in before:
                memory = Memory(Layout.of(x), op=op, slot=slot, before=before.get(id(x)))
                self._made[x.untyped_storage()] = memory
        self._bytes += _BYTES_PER_OP
        if self._bytes > _BUDGET:
            self.cut()


def _is_plain(x: Tensor) -> bool:
    return every_op.elements_of(x) is x


def is_parameter(x: Tensor) -> bool:
    return x.requires_grad and autograd.base_of(x).is_leaf


def _is_state(x: Tensor) -> bool:
    """Whether `x` is a parameter, or else too large to copy before it is written."""
    return is_parameter(x) or x.untyped_storage().nbytes() > _BUDGET // 4
