"""Decomposition tables."""

from collections.abc import Callable, Iterable
from typing import Any

from torch._ops import OpOverload

from ..refs.semantics import ATEN, Semantics, require_semantics
from .catalog import Ops, Overload, Ref, select
from .compat.operators import arguments


def table(
    ops: Ops | None = None, *, exclude: Ops = (), semantics: Semantics = ATEN
) -> dict[OpOverload, Callable[..., Any]]:
    """A fresh dict from functional aten overloads to code that traces to `refs.PRIMITIVES`.

    `ops` and `exclude` take names, packets or overloads. A name brings its aliases, and
    `"clamp"` brings `clamp_min` and `clamp_max`.
    """
    require_semantics(semantics)
    return table_of(select(ops, exclude), semantics)


def table_of(
    overloads: Iterable[Overload], semantics: Semantics
) -> dict[OpOverload, Callable[..., Any]]:
    return {o.functional: bind(o, o.entry.lowered or o.entry.ref, semantics) for o in overloads}


def bind(overload: Overload, ref: Ref, semantics: Semantics) -> Callable[..., Any]:
    """`ref` under these semantics, with the signature of the functional overload."""
    names = [a.name for a in arguments(overload.functional) if not a.kwarg_only]

    def decomposition(*args: Any, **kwargs: Any) -> Any:
        # The schema's names, such as `self`, are not the refs'.
        while len(args) < len(names) and names[len(args)] in kwargs:
            args = (*args, kwargs.pop(names[len(args)]))
        return ref(*args, **kwargs, semantics=semantics)

    decomposition.__name__ = decomposition.__qualname__ = overload.entry.packets[0]
    return decomposition
