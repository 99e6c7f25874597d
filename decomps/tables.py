"""Decomposition tables."""

from collections.abc import Callable, Iterable
from typing import Any

from torch._ops import OpOverload

from ..refs.core.routes import Route
from ..refs.semantics import ATEN, Semantics, require_semantics
from .catalog import Ops, Overload, select
from .compat.operators import arguments
from .lowering import LOWERINGS


def table(
    ops: Ops | None = None, *, exclude: Ops = (), semantics: Semantics = ATEN
) -> dict[OpOverload, Callable[..., Any]]:
    """A fresh dict from functional aten overloads to code that traces to `refs.PRIMITIVES`.

    `ops` and `exclude` take names, packets or overloads. A name brings its aliases, and
    `"clamp"` brings `clamp_min` and `clamp_max`. `"all"` names more ops than the default has.
    """
    require_semantics(semantics)
    return table_of(select(ops, exclude), semantics, Route(LOWERINGS))


def table_of(
    overloads: Iterable[Overload], semantics: Semantics, route: Route
) -> dict[OpOverload, Callable[..., Any]]:
    return {overload.functional: bind(overload, semantics, route) for overload in overloads}


def bind(overload: Overload, semantics: Semantics, route: Route) -> Callable[..., Any]:
    """The overload's ref under these semantics and by this route, with the overload's signature."""
    names = [a.name for a in arguments(overload.functional) if not a.kwarg_only]

    def decomposition(*args: Any, **kwargs: Any) -> Any:
        if route.leaves_to_torch():
            return NotImplemented
        # The schema's names, such as `self`, are not the refs'.
        while len(args) < len(names) and names[len(args)] in kwargs:
            args = (*args, kwargs.pop(names[len(args)]))
        with route.taken():
            return overload.entry.ref(*args, **kwargs, semantics=semantics)

    decomposition.__name__ = decomposition.__qualname__ = overload.entry.name
    return decomposition
