"""What a compile replaces, above autograd and below it. Every backend of ours traces by a plan."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch._ops import OpOverload
from torch.fx import GraphModule

from ..refs.internals import is_symbolic
from ..refs.semantics import Semantics
from . import eager
from .catalog import Overload, Ref, select
from .compilers import sound_caches
from .dispatcher import Kernel, ThreadState, hooked_while_tracing, tracing_context
from .fingerprint import fingerprint
from .overrides import overrides, refs_take
from .pow_tracing import differentiable_pow, forward_pow
from .tables import bind

_in_force = ThreadState("primrefs.plan")


class Forms(NamedTuple):
    """The code that a compile traces for one op. Each takes the arguments of the op's ref."""

    differentiable: Ref
    """What autograd traces in place of the op. The table then lowers whatever this calls."""
    forward: Ref
    """What stands for the op once autograd has passed, so that only its value matters."""


_OWN_FORMS = {"pow": Forms(differentiable_pow, forward_pow)}
"""The entries that a compile does not take from the catalog as they are, by name."""


def _forms(overload: Overload) -> Forms:
    entry = overload.entry
    return _OWN_FORMS.get(entry.packets[0], Forms(entry.ref, entry.lowered or entry.ref))


def _differentiable_form(overload: Overload) -> Ref:
    return _forms(overload).differentiable


@dataclass(frozen=True)
class Plan:
    semantics: Semantics
    overloads: tuple[Overload, ...]

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.semantics, self.overloads)

    def table(self) -> dict[OpOverload, Kernel]:
        return {o.functional: bind(o, _forms(o).forward, self.semantics) for o in self.overloads}

    def _with_own_gradient(self) -> list[Overload]:
        """The overloads whose gradient, under these semantics, is not torch's own formula."""
        if self.semantics._stable:
            return list(self.overloads)
        clamps = [] if self.semantics.clamp_tie == "aten" else select("clamp")
        return [overload for overload in self.overloads if overload in clamps]

    @contextlib.contextmanager
    def tracing(self, graph: GraphModule) -> Iterator[None]:
        """The context for AOTAutograd to trace `graph` in."""
        always = overrides(self._with_own_gradient(), self.semantics, _differentiable_form)
        # torch's formulas for pow raise on a symbolic base or exponent.
        powers = [overload for overload in select("pow") if overload in self.overloads]
        kernels = overrides(powers, self.semantics, _differentiable_form) | always
        context = tracing_context()

        def hook(
            op: OpOverload, stock: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]
        ) -> Any:
            # Inductor traces its patterns in mid-compile, outside the graph's context, and keeps
            # them for later compiles, stock ones included.
            in_graph = context is None or tracing_context() is context
            wanted = op in always or any(is_symbolic(x) for x in args)
            if not (_in_force.get() is self and in_graph and wanted and refs_take(args)):
                return stock(*args, **kwargs)
            with _in_force.holding(None):
                return kernels[op](*args, **kwargs)

        with (
            sound_caches(graph, self.fingerprint),
            eager.in_force.holding(None),
            _in_force.holding(self),
            hooked_while_tracing(kernels, hook),
        ):
            yield
