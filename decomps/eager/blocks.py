"""`use`: unmodified eager code on the refs."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch._ops import OpOverload

from ...refs.semantics import STABLE, Semantics, require_semantics
from ..catalog import Ops, select
from ..compat.dispatcher import (
    EagerHooks,
    Hook,
    Kernel,
    ThreadState,
    on_fake_tensors,
    tracing_context,
)
from ..overrides import Overrides, overrides, refs_take

in_force = ThreadState("primrefs.use")
"""The innermost `use` block that this thread is in."""


@dataclass
class _Block:
    kernels: Overrides
    warned: bool = False


_observers: list[Hook] = []


def _dispatch(op: OpOverload, stock: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    block: _Block | None = in_force.get()
    if block is None or op not in block.kernels or not refs_take(args):
        for observer in tuple(_observers):
            stock = functools.partial(_observed, observer, op, stock)
        return stock(*args, **kwargs)
    if on_fake_tensors() or tracing_context() is not None:
        # A traced graph outlives the block, and torch's caches would hand it to other callers.
        if not block.warned:
            block.warned = True
            warnings.warn(
                "decomps.use() does not reach compiled or exported code. Choose the semantics "
                "there, with backend='primrefs' or decomps.table().",
                stacklevel=1,
            )
        return stock(*args, **kwargs)
    # refs.pow calls aten's pow.
    with in_force.holding(None):
        return block.kernels[op](*args, **kwargs)


def _observed(observer: Hook, op: OpOverload, stock: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    return observer(op, stock, args, kwargs)


_hooks = EagerHooks(_dispatch)


@contextlib.contextmanager
def observing(ops: Mapping[OpOverload, object], observer: Hook) -> Iterator[None]:
    """Pass `observer` every thread's calls that no `use` block takes, to `ops` and maybe others.

    An op has room for one hook only, so an observer shares that of `use`.
    """
    with _hooks.installed(ops):
        _observers.append(observer)
        try:
            yield
        finally:
            _observers.remove(observer)


def use(
    semantics: Semantics = STABLE, *, ops: Ops | None = None
) -> contextlib.AbstractContextManager[None]:
    """Within the block, this thread's eager calls to `ops`, or to all our ops, run on the refs.

    That includes in-place and `out=` forms, and calls inside `torch.nn.functional` and composite
    ops, but not fused kernels or compiled code. Blocks nest, and the inner one wins for its ops.
    """
    require_semantics(semantics)
    return _using(overrides(select(ops), semantics))


@contextlib.contextmanager
def _using(kernels: Overrides) -> Iterator[None]:
    outer: _Block | None = in_force.get()
    block = _Block(kernels if outer is None else outer.kernels | kernels)
    with _hooks.installed(kernels), in_force.holding(block):
        yield
